"""Finding the class or function that a stored file names, without running a stranger's code."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
from typing import Any

from ..specs import load_object, loaded_module

_LIBRARIES = {
    *("hierflow", "jax", "jaxlib", "equinox", "optax", "lineax", "diffrax", "optimistix"),
    *("numpy", "scipy"),
}
"""Any stored file may import these."""

_RENAMED = {
    "hierflow.spectra.dyson:Law": "hierflow.spectra.theory.equation:Law",
    "hierflow.spectra.dyson:Variances": "hierflow.spectra.theory.equation:Variances",
    "hierflow.spectra.spikes:Tail": "hierflow.spectra.theory.single_samples:Tail",
}
"""Stored names, and where they are now. A move within a package, under one name, needs no entry."""


def find(spec: str, trusted: bool) -> Any:
    """The object that a stored spec names, or `None` if only an earlier hierflow had it.

    Unless the file is `trusted`, only hierflow and its dependencies are imported. A name from
    anywhere else is found only if the program has already imported it.
    """
    source, _, name = spec.rpartition(":")
    package = source.partition(".")[0]
    is_library = package in _LIBRARIES and not source.endswith(".py")
    if not is_library:
        return load_object(spec) if trusted else _already_imported(source, name)
    if "__" in spec:  # Importing a package's `__main__` would run it.
        raise ImportError(f"{spec} is no name of a library")
    found = _in_hierflow(spec) if package == "hierflow" else load_object(spec)
    # A library's modules also hold what they imported themselves, such as `os.system`.
    if found is not None and not trusted and _package_of(found) not in _LIBRARIES:
        raise _untrusted(source)
    return found


def _in_hierflow(spec: str) -> Any:
    """By the stored path, by `_RENAMED`, or by name among the modules of the same package."""
    for candidate in (spec, _RENAMED.get(spec, spec)):
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            return load_object(candidate)
    source, _, name = spec.rpartition(":")
    for module in _modules_of(".".join(source.split(".")[:2])):
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            found = load_object(f"{module}:{name}")
            if getattr(found, "__module__", None) == module:
                return found
    return None


@functools.cache
def _modules_of(package: str) -> list[str]:
    try:
        folders = getattr(importlib.import_module(package), "__path__", [])
    except ModuleNotFoundError:
        return []
    names = [module.name for module in pkgutil.walk_packages(folders, f"{package}.")]
    return [name for name in names if "__" not in name]


def _already_imported(source: str, name: str) -> Any:
    found: Any = loaded_module(source)
    for part in name.split("."):
        # A module's own `__getattr__` could import more.
        found = None if found is None else inspect.getattr_static(found, part, None)
    found = found.__func__ if isinstance(found, staticmethod) else found
    if found is None or _package_of(found) in sys.stdlib_module_names - {"functools"}:
        raise _untrusted(source)
    return found


def _package_of(value: Any) -> str:
    return (getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]


def _untrusted(source: str) -> ImportError:
    return ImportError(
        f"it needs code from {source}, which is run only after load_run(folder, trusted=True)"
    )
