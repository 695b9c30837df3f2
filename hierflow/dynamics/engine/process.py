"""What the engine advances: a process, for some runs, along a schedule."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..._core.checks import check_count

Records = dict[str, PyTree]
Stride = int | Literal["log"]

_RECORDS_PER_DECADE = 20


class Cost(NamedTuple):
    """Estimates for one run: the numbers that a step touches, and the bytes that it holds."""

    step: float
    held: float

    def plus(self, other: "Cost") -> "Cost":
        """Both together."""
        return Cost(self.step + other.step, self.held + other.held)


class AbstractProcess(eqx.Module):
    """One run, as pure functions of a state that holds arrays only.

    The engine loops over the steps, keeps the records, batches the runs, spreads them over devices,
    and saves and replays them.
    """

    @property
    def jumps(self) -> bool:
        """Whether `step` goes from one record to the next at once, however far that is."""
        return False

    @property
    def cost(self) -> Cost | None:
        """An estimate for a step whose traced shapes mislead. By default they are used."""
        return None

    @abc.abstractmethod
    def begin(self, *start: Any) -> PyTree:
        """The state before the first step."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, step: Array, until: Array
    ) -> tuple[PyTree, Callable[[], Records]]:
        """The state at `until`, and a function that gives the records of the state at `step`.

        `until` is `step + 1`, or the next record if the process `jumps`. At the end of the run it
        is `step`, and the model must stay. The function is run only where a record is due.
        """

    @abc.abstractmethod
    def end(self, state: PyTree) -> PyTree:
        """What is kept of the last state."""


class Runs(NamedTuple):
    """Independent runs of one process.

    Attributes:
        draw: Maps a run's index to the arguments of `process.begin`.
        measure: `measure(records, start, run)` completes many records of one run at once. Like
            `draw` it is compiled apart, so that all optimizers share the work of compiling it.
    """

    process: AbstractProcess
    draw: Callable[[Array], tuple]
    number: int
    measure: Callable[[Records, tuple, Array], Records] | None = None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The steps from `first` to `last`, and those of them that are recorded."""

    last: int
    stride: Stride = 1
    first: int = 0

    def __post_init__(self) -> None:
        if check_count("steps", self.last - self.first, 0) + self.first >= np.iinfo(np.int32).max:
            raise ValueError(f"steps must be below 2^31, but it is {self.last:,}.")
        if self.stride != "log":
            check_count("stride", self.stride)

    @property
    def record_steps(self) -> Int[np.ndarray, " records"]:
        """The multiples of the stride, or twenty steps in each decade; and the last step."""
        if self.stride == "log":
            powers = np.arange(_RECORDS_PER_DECADE * math.log10(self.last + 1))
            steps = np.unique([0, *np.round(10 ** (powers / _RECORDS_PER_DECADE))]).astype(int)
            return np.append(steps[(self.first <= steps) & (steps < self.last)], self.last)
        return np.append(np.arange(self._multiples.start, self.last, self.stride), self.last)

    @property
    def records(self) -> int:
        """The length of `record_steps`, which may be too long to make."""
        return len(self.record_steps) if self.stride == "log" else len(self._multiples) + 1

    @property
    def _multiples(self) -> range:
        stride = int(self.stride)
        return range(self.first + -self.first % stride, self.last, stride)
