"""The user's files that a study depends on, so that a resume can tell when one was edited.

They are the recipe or script, the modules that are not installed, the files that the options name,
and the files that are read through Python's `open` while the study runs.
"""

import builtins
import contextlib
import functools
import hashlib
import io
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


class Inputs:
    """The files that one attempt at a study has read so far. It watches within its `with`."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._out = Path(out).expanduser().resolve()
        self._digests: dict[str, str] = {}  # As each file was first seen.
        self._written: set[str] = set()
        self._modules: set[str] = set()
        self._inherited: dict[str, str] = {}
        self._is_watching = False

    def __enter__(self) -> "Inputs":
        # An audit hook would see more, but Python can never remove one.
        self._plain_open, self._plain_io_open, self._is_watching = builtins.open, io.open, True
        builtins.open = io.open = self._open  # type: ignore[assignment]
        return self

    def __exit__(self, *error: object) -> None:
        builtins.open, io.open, self._is_watching = self._plain_open, self._plain_io_open, False

    def begin(self, options: Any) -> None:
        """Note the files that options name, and the modules before anything can edit them."""
        for value in jax.tree.leaves(options):
            if isinstance(value, str) and os.path.isfile(os.path.expanduser(value)):
                self._opened(os.path.expanduser(value), writing=False)
        self.digests()

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if self._is_watching and isinstance(file, str | bytes | os.PathLike):
            with contextlib.suppress(OSError, ValueError):  # `open` reports what is wrong.
                self._opened(os.fsdecode(file), writing="r" not in mode)
        return self._plain_open(file, mode, *arguments, **keywords)

    def _opened(self, path: str, writing: bool) -> None:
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
                    self._opened(file, writing=False)
        read = {
            file: x for file, x in list(self._digests.items()) if x and file not in self._written
        }
        return read | SOURCES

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
                self._opened(str(place), writing=False)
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
    with io.FileIO(file) as content:  # This does not count as the study's own reading.
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def _built_in_recipes() -> set[str]:
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("hierflow.recipes")]
    return {os.path.realpath(module.__file__) for module in modules if module.__file__}
