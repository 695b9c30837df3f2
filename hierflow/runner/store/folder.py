"""The run folder: who may write it, which of its files are ours, and whether it can be resumed.

`config.json` lists each file before that file is written. Nothing outside the list is ever
replaced or deleted, and nothing at all is touched until the study has something to store. If
that list was damaged, `--overwrite` replaces whatever has the name of one of the new run's files.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ..._core.files import check_version, load_metadata, write_bytes
from .values import from_json, to_json

VERSION = 1
FORMAT = "hierflow run"
CONFIG, SUMMARY, ARRAYS, REPORT = "config.json", "summary.json", "arrays.npz", "report.html"
CHECKPOINTS, MODELS = "checkpoints", "models"

_FIELDS = {
    **dict.fromkeys(("name", "dtype"), str),
    **dict.fromkeys(("options", "versions", "device", "tables"), dict),
    **dict.fromkeys(("files", "resumed"), list),
    **dict.fromkeys(("seed", "quick"), int),
}
_LOCK = ".hierflow.lock"
_LEFTOVER = re.compile(r"\.[0-9a-f]{32}\.partial(\.\w+)?")


class DamagedConfig(ValueError):
    """A folder holds a run, but its `config.json` cannot be read."""


def read_config(folder: Path) -> dict[str, Any] | None:
    """The folder's `config.json`, or `None` where there is none that hierflow wrote."""
    try:
        content = (folder / CONFIG).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        config = from_json(content)
    except (ValueError, LookupError, TypeError):
        config = {}
    if config.get("format") == FORMAT:
        check_version(folder / CONFIG, config.get("format_version"), VERSION)
        if all(isinstance(config.get(name), kind) for name, kind in _FIELDS.items()):
            return config
    elif f'"{FORMAT}"'.encode() not in content and not _holds_outputs(folder):
        return None
    raise DamagedConfig(
        f"{folder / CONFIG} is damaged, so the run in that folder cannot be opened or resumed. "
        "Restore the file, or replace the run with --overwrite."
    )


def _holds_outputs(folder: Path) -> bool:
    """Whether a summary, a checkpoint or a model shows that the folder is a run's."""
    with contextlib.suppress(OSError, ValueError):
        if {"format_version", "answer", "notes"} <= set(from_json((folder / SUMMARY).read_bytes())):
            return True
    return bool(_stored_trees(folder))


def _stored_trees(folder: Path) -> list[str]:
    files = [*folder.glob(f"{CHECKPOINTS}/*.safetensors"), *folder.glob(f"{MODELS}/*.safetensors")]
    return [f"{file.parent.name}/{file.name}" for file in files if load_metadata(file) is not None]


class RunFolder:
    """A folder that one study is writing. Hold `locked(path)` for as long as it is in use.

    Attributes:
        platform_changes: The versions and devices that differ from an earlier attempt's, in words.
    """

    def __init__(self, path: Path, config: Mapping[str, Any], *, resume: bool, overwrite: bool):
        self.path = path
        self.config = {"format": FORMAT, "format_version": VERSION, **config}
        self.config.update(resumed=[], files=[], tables={})
        self.platform_changes = ""
        self._written: set[str] = set()
        self._stale: list[str] = []
        try:
            earlier = read_config(path)
        except DamagedConfig:
            if not overwrite:
                raise
            earlier = {"files": [SUMMARY, ARRAYS, REPORT, *_stored_trees(path)]}
            self.config["lost_file_list"] = True
        self.is_resumed = resume and earlier is not None
        if earlier is None:
            for name in (CONFIG, SUMMARY, ARRAYS, REPORT):
                self._refuse_foreign(name)
        elif resume:
            self._resume(earlier)
        elif overwrite:
            self._stale = earlier["files"]
        else:
            state = "a finished" if (path / SUMMARY).exists() else "an unfinished"
            raise FileExistsError(
                f"{path} already holds {state} run of {earlier['name']}. Continue it with "
                "--resume, replace it with --overwrite, or choose another --out."
            )

    def claim(self, name: str) -> Path:
        """List `name` as ours, and give the path to write it to."""
        if not self._written:
            self._clear()
        if is_new := name not in self.config["files"]:
            self._refuse_foreign(name)
            self.config["files"].append(name)
        if is_new or not self._written:
            self.save_config()
        self._written.add(name)
        (self.path / name).parent.mkdir(exist_ok=True)
        return self.path / name

    @property
    def checkpoints(self) -> list[str]:
        """The checkpoints that this or an earlier attempt at the run has completed."""
        listed = [name for name in self.config["files"] if name.startswith(f"{CHECKPOINTS}/")]
        return [name for name in listed if (self.path / name).is_file()]

    def release(self, names: list[str]) -> None:
        """Delete files of ours that are no longer needed."""
        if owned := [name for name in names if name in self.config["files"]]:
            self._remove(owned)
            self.config["files"] = [name for name in self.config["files"] if name not in owned]
            self.save_config()

    def save_config(self) -> None:
        """Write `config.json`."""
        write_bytes(self.path / CONFIG, to_json(self.config))

    def drop_unwritten(self) -> None:
        """Remove the outputs of an earlier attempt that this one did not write again."""
        kept = {*self.checkpoints, *self._written}
        self.release([name for name in self.config["files"] if name not in kept])

    def _resume(self, earlier: dict[str, Any]) -> None:
        def settings(config: Mapping[str, Any]) -> dict[str, Any]:
            named = {"recipe": config["name"], **config["options"]}
            return named | {key: config[key] for key in ("seed", "dtype", "quick")}

        if changes := _differences(settings(earlier), settings(self.config)):
            raise ValueError(
                f"Cannot resume {self.path} with other options: {'; '.join(changes)}. Repeat the "
                "first run's options, or choose another --out."
            )
        now = {key: self.config[key] for key in ("started", "versions", "device", "source")}
        attempts = map(_platform, (earlier, *earlier["resumed"]))
        changes = [change for then in attempts for change in _differences(then, _platform(now))]
        self.platform_changes = "; ".join(dict.fromkeys(changes))
        self.config = {**earlier, "resumed": [*earlier["resumed"], now]}

    def _clear(self) -> None:
        """Make room for the first write. Without `summary.json` a folder counts as unfinished."""
        finished = [n for n in (SUMMARY, REPORT) if n in (*self._stale, *self.config["files"])]
        self._remove([*finished, *self._stale])
        for folder in (self.path, self.path / CHECKPOINTS, self.path / MODELS):
            for file in folder.glob(".*.partial*"):
                if _LEFTOVER.fullmatch(file.name):
                    file.unlink()

    def _remove(self, names: list[str]) -> None:
        for name in names:
            # The list comes from a file, so it is not trusted to stay inside the folder.
            if Path(name).parent.as_posix() in (".", CHECKPOINTS, MODELS):
                (self.path / name).unlink(missing_ok=True)

    def _refuse_foreign(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self.config.get("lost_file_list"):
            raise FileExistsError(
                f"{self.path / name} is in the way, and it is not part of a hierflow run, so it "
                "is left alone. Move it, or choose another --out."
            )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create the folder and keep other studies out. The system frees the lock of a killed one."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"The run folder {path} is a file. Choose another --out.")
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another process is writing {path}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (path / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in created:
                folder.rmdir()  # Succeeds only if the study stored nothing.


def _platform(attempt: Mapping[str, Any]) -> dict[str, Any]:
    return attempt["versions"] | {f"device {k}": value for k, value in attempt["device"].items()}


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def shown(values: Mapping[str, Any], key: str) -> str:
        return repr(values[key]) if key in values else "absent"

    return [
        f"{key} was {shown(before, key)} and is now {shown(after, key)}"
        for key in {**before, **after}
        if before.get(key, ...) != after.get(key, ...)
    ]
