"""What a `hierflow gates` command shows, and what it holds, while it works."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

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
