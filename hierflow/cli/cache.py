"""JAX's compilation cache, kept between commands in the user's cache folder."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

_MAX_BYTES = 128 * 2**20  # Some thousands of programs.
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


def keep_compiled_programs(wanted: bool = True) -> None:
    """Turn the cache on or off. Call it before anything is compiled.

    JAX compiles again if it cannot read or write an entry. A folder that the user gave to JAX keeps
    their settings.
    """
    import jax

    if not wanted:
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(home, "hierflow", "compiled")
        trim(folder, _MAX_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        _replace_damaged_entries(folder)


def _replace_damaged_entries(folder: Path) -> None:
    """Delete an entry that JAX cannot read, so that the program it then compiles is stored.

    JAX writes entries in place, so a kill can leave half of one, and it never overwrites any. Its
    warning names only the function, so the other entries of that function go too.
    """
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **named: Any) -> None:
        unreadable = re.match(_UNREADABLE, str(message))
        if unreadable is None:
            return show(message, *details, **named)
        with contextlib.suppress(OSError):  # The folder is read-only, or another command is at it.
            for entry in folder.glob(f"{glob.escape(unreadable[1])}-*-cache"):
                entry.unlink()

    warnings.filterwarnings("always", _UNREADABLE)
    warnings.showwarning = delete_or_show


def trim(folder: Path, size: int) -> None:
    """Delete the programs that were used longest ago, until the rest fit in `size` bytes.

    JAX's own bound reads the whole folder for each program that it adds, which costs a short run
    about 15 seconds for every thousand programs that are already there.
    """
    with contextlib.suppress(OSError):  # The folder is read-only, or another command is at it.
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            size -= status.st_size
            if size < 0:
                path.unlink()
