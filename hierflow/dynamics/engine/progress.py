"""How far a job has come: as a checkpoint, and as a bar on the screen."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._core import display, journal

_QUIET_SECONDS = 10.0


class Identity(NamedTuple):
    """What a checkpoint must share with an evolution, to be part of it.

    Attributes:
        problem: A digest of the user's arrays, the key, and the numbers of steps and runs.
        layout: How the work was split, and by which versions. This depends on the machine.
        program: A digest of the traced step, which can be compared only within one layout.
    """

    problem: str
    layout: str
    program: str


class SavedProgress:
    """The finished part of an evolution, in plain lists of arrays that a checkpoint can hold.

    Attributes:
        groups: The records and final states of each finished group of runs.
        pieces: The records of each finished chunk of the current group.
        position: The number of those chunks.
        states: The current group's states after them.
    """

    def __init__(self, identify: Callable[[], Identity]) -> None:
        """Take the next slot of the running stage, if there is one, and what it holds."""
        self._slot, stored = journal.next_slot(), {}
        if self._slot is not None:
            self._identity = identify()
            stored = _usable(self._slot.stored or {}, self._identity)
        self.groups: list[list[np.ndarray]] = stored.get("groups", [])
        self.pieces: list[list[np.ndarray]] = stored.get("pieces", [])
        self.position: int = stored.get("position", 0)
        self.states: list | None = stored.get("states")

    def close_group(self, ending: list[np.ndarray]) -> None:
        """Join the current group's pieces along time, and start the next group."""
        self.groups.append([np.concatenate(parts, axis=1) for parts in zip(*self.pieces)] + ending)
        self.pieces, self.position, self.states = [], 0, None

    def save(self, states: list | None) -> None:
        """Write a checkpoint, if a stage is running."""
        if self._slot is not None:
            progress = {"groups": self.groups, "pieces": self.pieces, "position": self.position}
            self._slot.save({"job": list(self._identity), "states": states, **progress})


def _usable(stored: dict, identity: Identity) -> dict:
    """The stored progress if it can be continued, and nothing if it must be computed again."""
    if "job" not in stored:  # Nothing, or the progress of an earlier engine.
        return {}
    old = Identity(*stored["job"])
    if old.problem != identity.problem:
        changed = "its model, data, key, or number of steps or runs"
    elif old.layout != identity.layout:
        return {}
    elif old.program != identity.program:
        changed = "its optimizer, its loss, an observable or the model's code"
    else:
        return stored
    raise ValueError(
        f"This evolution is not the one that was stored: {changed} has changed. Resuming would mix "
        "two problems. Undo the change, or start again with --overwrite."
    )


@contextlib.contextmanager
def progress_bar(label: str | None, total: int, done: int) -> Iterator[Callable[[], None]]:
    """Count chunks, and show the count once the call has proved to be a long one."""
    start, advance = None, None
    with contextlib.ExitStack() as shown:

        def tick() -> None:
            nonlocal done, advance, start
            done += 1
            start = start or time.monotonic()  # The first chunk is mostly compiling.
            if advance is not None:
                advance()
            elif label and time.monotonic() - start > _QUIET_SECONDS and done < total:
                advance = shown.enter_context(display.task(label, total, done))

        yield tick
