"""What a `hierflow gates` command shows, and what it holds, while it works."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tabulate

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
            self._task.close()
            self._advance = self._task.enter_context(display.task(label, total))
        else:
            self._advance()
        if done == total:
            self._task.close()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Show and keep the library's warnings as notes, and end any task with the block."""

        def note(message: object, *_: object, **__: object) -> None:
            if str(message) not in self.notes:
                self.notes.append(str(message))
                display.say(f"Note: {message}")

        with self._task, warnings.catch_warnings(action="always", category=UserWarning):
            warnings.showwarning = note
            yield


def rows_of(**columns: object) -> list[dict[str, Any]]:
    """Columns of equal length as rows of plain values."""
    rows = zip(*(np.asarray(column, object).tolist() for column in columns.values()))
    return [dict(zip(columns, row)) for row in rows]


def table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """The rows as aligned text."""
    names = list(columns or rows[0])
    values = ([row[name] for name in names] for row in rows)
    cells = [[f"{x:.4g}" if isinstance(x, float) else str(x) for x in row] for row in values]
    return tabulate.tabulate([names, *cells], (), "plain", stralign="right", disable_numparse=True)
