"""What a `hierflow gates` command shows, and what it holds, while it works."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._core import display


class Console:
    """Progress and notes on standard error, which leaves standard output to the result.

    Attributes:
        held: Locks to keep until the result is printed.
        obsolete: Files to remove once it is, so that a kill before then can be resumed.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.held = contextlib.ExitStack()
        self.obsolete: list[Path] = []
        self._task = contextlib.ExitStack()
        self._advance: Callable[[], None] = lambda: None

    def __call__(self, label: str, done: int, total: int) -> None:
        if done == 0:
            self.close()
            self._advance = self._task.enter_context(display.task(label, total))
        else:
            self._advance()
        if done == total:
            self.close()

    def close(self) -> None:
        """End the task that is showing."""
        self._task.close()

    @contextlib.contextmanager
    def keeping_warnings(self) -> Iterator[None]:
        """Show the library's warnings as plain notes, and keep them for the result."""

        def note(message: object, *_: object, **__: object) -> None:
            if str(message) not in self.notes:
                self.notes.append(str(message))
                display.say(f"Note: {message}")

        with warnings.catch_warnings(action="always", category=UserWarning):
            warnings.showwarning = note
            yield


def rows_of(**columns: object) -> list[dict[str, Any]]:
    """Columns of equal length as rows of plain values."""
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()))
    return [dict(zip(columns, row)) for row in rows]


def table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """The rows as aligned text."""
    names = list(columns or rows[0])
    cells = [names, *([_cell(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
