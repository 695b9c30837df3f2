"""The user's files that a study depends on, so that a resume can tell when one was edited.

They are the recipe or script, the modules that are not installed, the files that the options name,
and the files that Python opens while the study runs.
"""

import contextlib
import contextvars
import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ... import __version__
from ..specs import SOURCES, is_loaded_by_path
from .folder import CHECKPOINTS, CONFIG, SUMMARY

_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
_SYSTEM = ["/proc", "/sys", "/dev/pts", "/etc"]
_NOT_THE_USERS = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (*_INSTALLED, *_SYSTEM, str(Path(__file__).parents[2]))
)
_FOLDERS_OF_LIBRARIES = {"site-packages", "dist-packages", "__pycache__", "matplotlib", "fonts"}
_WATCHING: list["Inputs"] = []
_IS_HASHING = contextvars.ContextVar("is_hashing", default=False)


class Inputs:
    """The files that one attempt at a study has read so far. It watches within its `with`."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._out = Path(out).expanduser().resolve()
        self._digests: dict[str, str] = {}  # As each file was first seen.
        self._written: set[str] = set()
        self._modules: set[str] = set()
        self._inherited: dict[str, str] = {}

    def __enter__(self) -> "Inputs":
        _install_hook()
        _WATCHING.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _WATCHING.remove(self)

    def begin(self, options: Any) -> None:
        """Note the files that options name, and the modules before anything can edit them."""
        for value in jax.tree.leaves(options):
            if isinstance(value, str) and os.path.isfile(os.path.expanduser(value)):
                self.opened(os.path.expanduser(value), writing=False)
        self.digests()

    def opened(self, path: str, writing: bool) -> None:
        """Note a file. One that the study writes itself is an output, and no input."""
        file = os.path.realpath(path)
        if writing:
            self._written.add(file)
        elif file not in self._digests and self._is_the_users(file):
            self._digests[file] = file_digest(file)

    def record(self) -> dict[str, Any]:
        """What a checkpoint stores about its inputs."""
        sources = self.digests() | self._inherited
        return {"sources": sources, "folder": os.getcwd(), "release": __version__}

    def inherit(self, file: str, record: Mapping[str, Any]) -> None:
        """What is computed from a restored result depends on the content that made that result."""
        self._inherited.setdefault(file, record["sources"][file])

    def digests(self) -> dict[str, str]:
        """The digest of each input by absolute path."""
        for name, module in list(sys.modules.items()):
            if name not in self._modules:
                self._modules.add(name)
                file = getattr(module, "__dict__", {}).get("__file__")
                if isinstance(file, str) and not (is_loaded_by_path(name) or is_installed(file)):
                    self.opened(file, writing=False)
        read = list(self._digests.items())
        return {file: x for file, x in read if x and file not in self._written} | SOURCES

    def edited_since(self, record: Mapping[str, Any]) -> list[str]:
        """The files of an earlier `record` whose content is now another."""
        now, edited = self.digests(), []
        # A release gives a stage of its own recipes a new name when its meaning changes.
        built_in = _built_in_recipes() if record.get("release") != __version__ else set()
        for file, digest in record["sources"].items():
            versions = self._present_versions(file, record, now)
            if any(x != digest for path, x in versions.items() if path not in built_in):
                edited.append(file)
        return edited

    def _present_versions(
        self, file: str, record: Mapping[str, Any], now: dict[str, str]
    ) -> dict[str, str]:
        """The digests of the files that now stand for `file`. The project may have moved."""
        if file in now:
            return {file: now[file]}
        name = os.path.basename(file)
        moved = {
            other: digest
            for other, digest in now.items()
            if os.path.basename(other) == name and other not in record["sources"]
        }
        if moved:
            same = {other: x for other, x in moved.items() if x == record["sources"][file]}
            return same or moved
        # A file that only a skipped stage would read has not been read yet.
        places = [Path(file)]
        if "folder" in record and Path(file).is_relative_to(record["folder"]):
            places.insert(0, Path.cwd() / Path(file).relative_to(record["folder"]))
        for place in places:
            if place.is_file():
                self.opened(str(place), writing=False)
                return {os.path.realpath(place): file_digest(str(place))}
        return {}

    def _is_the_users(self, file: str) -> bool:
        cache = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
        path = Path(file)
        return not (
            is_installed(file)
            or (cache and path.parent == Path(os.path.realpath(cache)))
            or path.parent == self._out / CHECKPOINTS
            or path in (self._out / CONFIG, self._out / SUMMARY)
        )


@functools.cache  # Python cannot remove a hook, so there is one, which rests outside a study.
def _install_hook() -> None:
    """Replacing `open` would miss a library that holds its own, as `np.loadtxt` does."""
    sys.addaudithook(_note_opening)


def _note_opening(event: str, arguments: tuple) -> None:
    if event != "open" or _IS_HASHING.get() or isinstance(arguments[0], int):
        return
    path, _, flags = arguments
    for inputs in _WATCHING:
        with contextlib.suppress(OSError, ValueError):  # The user's `open` reports what is wrong.
            inputs.opened(os.fsdecode(path), writing=bool(flags & (os.O_WRONLY | os.O_CREAT)))


@functools.cache  # A process has thousands of modules, and resolving a path is slow.
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python, a library or the system."""
    path = os.path.realpath(file)
    folders = os.path.dirname(path).split(os.sep)
    return path.startswith(_NOT_THE_USERS) or not _FOLDERS_OF_LIBRARIES.isdisjoint(folders)


def file_digest(file: str) -> str:
    """As `specs.digest`, without holding the file in memory. It is empty if there is no file."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return ""
    status = os.stat(file)
    return _digest_in_state(os.path.realpath(file), (status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=256)  # Each stage may name the same large file.
def _digest_in_state(file: str, state: tuple[int, int]) -> str:
    token = _IS_HASHING.set(True)  # This does not count as the study's own reading.
    try:
        with open(file, "rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:16]
    finally:
        _IS_HASHING.reset(token)


def _built_in_recipes() -> set[str]:
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("hierflow.recipes")]
    return {os.path.realpath(module.__file__) for module in modules if module.__file__}
