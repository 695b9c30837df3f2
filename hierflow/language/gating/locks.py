"""One writer at a time for an output path."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Hold the right to write `path`. The system frees it if the process is killed."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    file = path.with_name(f".{path.name}.lock")
    try:
        held = filelock.FileLock(file).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another command is writing {path}. Give another path.") from None
    with held:
        try:
            yield
        finally:
            with contextlib.suppress(PermissionError):  # On Windows, the release removes it.
                file.unlink()
