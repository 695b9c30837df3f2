"""From a spec (`module:name` or `file.py:name`) to the object that it names, and back."""

import contextlib
import hashlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_FILE_PREFIX = "_hierflow_file_"

SOURCES: dict[str, str] = {}
"""The digest of each Python file that was loaded by a spec, by absolute path."""

# Lambdas and partial functions do not know their own names, so their specs are kept here by id.
# The object is kept too, so that Python cannot give its id to another.
_LOADED: dict[int, tuple[Any, str]] = {}


def load_object(spec: str) -> Any:
    """The object that `module:name` or `path/to/file.py:name` names. This runs the module's code.

    Modules in the current folder are found too. A file may import the files beside it, and it
    runs again only after it, or JAX's precision, has changed. `name` may be dotted.
    """
    source, _, name = str(spec).rpartition(":")
    if not source or not name:
        raise ValueError(f"Expected 'module:name' or 'file.py:name', but got {spec!r}.")
    module = load_file(source) if source.endswith(".py") else _import(source)
    found = _attribute(module, name)
    if found is None:
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and not key.startswith("_")
        ]
        hint = f" It defines: {', '.join(defined[:20])}." if defined else ""
        raise ValueError(f"{source} has nothing named {name!r}.{hint}")
    _LOADED[id(found)] = found, f"{_source_of(module)}:{name}"
    return found


def load_file(path: str | os.PathLike[str]) -> ModuleType:
    """Import a Python file by its path, under a name that cannot shadow another module."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise FileNotFoundError(f"There is no Python file at {path}.")
    code = file.read_bytes()
    # The arrays that a file creates as it loads have the precision of that moment.
    wide = "jax" in sys.modules and sys.modules["jax"].config.jax_enable_x64
    name = _FILE_PREFIX + digest(os.fsencode(file) + code + bytes([wide]))
    SOURCES[str(file)] = digest(code)
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        # Cached bytecode is keyed by whole seconds and size, and would miss a quick edit.
        with _searching(file.parent):
            exec(compile(code, str(file), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def spec_of(value: Any) -> str | None:
    """A spec that loads this very function or class in another process, if there is one."""
    name = getattr(value, "__qualname__", None)
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    if module is not None and isinstance(name, str) and _attribute(module, name) is value:
        # The shortest path is the public one, which outlives a library's private layout.
        parts = module.__name__.split(".")
        parents = (sys.modules.get(".".join(parts[:end])) for end in range(1, len(parts) + 1))
        home = next((p for p in parents if p and _attribute(p, name) is value), module)
        return f"{_source_of(home)}:{name}"
    return _LOADED[id(value)][1] if id(value) in _LOADED else None


def source_digest(spec: str) -> str | None:
    """The digest of the user's file behind a loaded spec; `None` for an installed module."""
    source = spec.rpartition(":")[0]
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    file = script if source == "__main__" else Path(source)
    return digest(file.read_bytes()) if file.suffix == ".py" and file.is_file() else None


def loaded_module(source: str) -> ModuleType | None:
    """The module or file of that name, if this process has already run it."""
    if not source.endswith(".py"):
        return sys.modules.get(source)
    for module in reversed(list(sys.modules.values())):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.abspath(file) == source:
            return module
    return None


def is_loaded_by_path(name: str) -> bool:
    """Whether the module of this name comes from `load_file`."""
    return name.startswith(_FILE_PREFIX)


def digest(content: bytes) -> str:
    """A short fingerprint."""
    return hashlib.sha256(content).hexdigest()[:16]


def _import(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name!r} is neither a module's name nor a path that ends in .py.")
    try:
        with _searching(Path.cwd()):
            module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"There is no module {name!r}, installed or in the current folder. "
            "For a file elsewhere, write path/to/file.py:name."
        ) from None
    if (file := _local_file(module)) is not None:
        SOURCES.setdefault(str(file), digest(file.read_bytes()))
    return module


def _local_file(module: ModuleType) -> Path | None:
    """The file of a module that was found in the current folder, and is not installed."""
    file = Path(getattr(module, "__file__", None) or "").resolve()
    return file if file == Path.cwd().resolve() / f"{module.__name__}.py" else None


def _source_of(module: ModuleType) -> str:
    by_path = is_loaded_by_path(module.__name__)
    return str(module.__file__ if by_path else _local_file(module) or module.__name__)


def _attribute(module: ModuleType, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """Let imports look in `folder`, last, so that a stray `optax.py` shadows nothing."""
    sys.path.append(str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.reverse()
        sys.path.remove(str(folder))
        sys.path.reverse()
