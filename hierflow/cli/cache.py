"""JAX's compilation cache, kept between commands in the user's cache folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .._core.files import write_bytes

_MAX_BYTES = 128 * 2**20  # Some thousands of programs.


@contextlib.contextmanager
def keeping_compiled_programs(wanted: bool = True) -> Iterator[None]:
    """Turn the cache on or off, before anything is compiled. A folder given to JAX itself stands.

    JAX writes an entry in place, so a kill can leave half of one, and it never overwrites any. So a
    command lists the entries with their sizes as it ends, and the next one deletes all others.
    """
    import jax

    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "hierflow", "compiled")
    listed = folder / "whole.txt"
    if not wanted:
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):  # A folder that cannot be written leaves the cache off.
            folder.mkdir(parents=True, exist_ok=True)
            listed.touch()
            whole = set(listed.read_bytes().splitlines())
            for line, entry in _entries(folder).items():
                if line not in whole:
                    entry.unlink(missing_ok=True)
            trim(folder, _MAX_BYTES)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        yield
    finally:
        if jax.config.jax_compilation_cache_dir == str(folder):  # type: ignore[attr-defined]
            with contextlib.suppress(OSError):
                write_bytes(listed, b"\n".join(_entries(folder)))


def _entries(folder: Path) -> dict[bytes, Path]:
    return {f"{path.name} {path.stat().st_size}".encode(): path for path in folder.glob("*-cache")}


def trim(folder: Path, size: int) -> None:
    """Delete the programs that were used longest ago, until the rest fit in `size` bytes.

    JAX's own bound reads the whole folder for each program that it adds, which costs a short run
    about 15 seconds for every thousand programs that are already there.
    """
    with contextlib.suppress(OSError):  # Another command is at it.
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            size -= status.st_size
            if size < 0:
                path.unlink()
