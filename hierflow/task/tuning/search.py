"""The search for the best settings: along one at a time, until the best is enclosed in each."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..._core.results import Estimate

Point = tuple
"""One value for each setting."""

MOST_EXTENSIONS = 20
"""Of one setting, by default. A best value that runs away for longer is reported as an edge."""

# Two scores, which are logarithms, count as equal within their paired standard error. Less than
# 0.3% is not worth a run, and noise of more than 2% must not hide a real difference.
_FLAT = (0.003, 0.02)

_FLAT_RUN = 6
"""A setting such as weight decay is flat while it is far too small, so the search goes up through
this many values before it believes that the setting does nothing."""
# On that way it turns back only at a score that is clearly worse: by three paired standard errors,
# kept within these limits. A false alarm would leave an optimizer untuned, while a late one costs
# only a run.
_CLEARLY_WORSE = (0.05, 0.15)


class Bounded(NamedTuple):
    """A setting of `Tuning` whose series may be extended only from `low` to `high`."""

    values: Sequence[float]
    low: float = 0.0
    high: float = math.inf


class Choices(NamedTuple):
    """A setting of `Tuning` that takes only these values, which may be of any type."""

    values: Sequence[Any]


@dataclasses.dataclass
class Axis:
    """The values of one setting so far. A series is rising, and may grow `spare` more times."""

    name: str
    values: list
    bounds: tuple[float, float] | None = None
    spare: int = 0

    @classmethod
    def of(cls, name: str, given: Any, spare: int) -> "Axis":
        """From any form that `Tuning` takes."""
        if isinstance(given, Choices | Bounded):
            values = list(given.values)
        else:
            is_list = isinstance(given, list | tuple | range) or np.ndim(given) == 1
            values = [getattr(x, "item", lambda x=x: x)() for x in given] if is_list else [given]
        if not values:
            raise ValueError(f"The setting {name} needs at least one value.")
        are_numbers = all(isinstance(x, Real) and not isinstance(x, bool) for x in values)
        if are_numbers and not np.isfinite(values).all() and not isinstance(given, Choices):
            raise ValueError(f"The setting {name} must be finite, but it is {values}.")
        is_series = are_numbers and min(values) >= 0 and len(set(values)) > 1
        if not isinstance(given, Bounded):
            if isinstance(given, Choices) or not is_series:
                return cls(name, values)
            given = Bounded(values)
        if not is_series or min(values) < given.low or max(values) > given.high:
            raise ValueError(
                f"The setting {name} needs two or more numbers within its bounds, none "
                f"negative, but it is {given}."
            )
        return cls(name, sorted(set(map(float, values))), (given.low, given.high), spare)

    def ends_at_bound(self, side: int) -> bool:
        """Whether no value lies beyond its least (`side` -1) or its greatest (1)."""
        return self.bounds is None or self.values[-(side > 0)] == self.bounds[side > 0]

    def extended(self, side: int) -> float:
        """A new value on that side, at the ratio of the last two."""
        end, inner = self.values[::-side][:2]
        value = float(np.clip(end**2 / inner if inner else 3 * end, *self.bounds or ()))
        value = float(f"{value:.12g}")  # Tables show 0.0003, and not its rounding.
        self.values, self.spare = sorted([*self.values, value]), self.spare - 1
        return value


class Search:
    """Tries points until none is wanted. It knows nothing of training but a function that scores.

    Args:
        axes: They are extended in place. The rate is the one named "learning_rate", or the first.
        scores_of: Gives `(points, seeds)` scores, the lower the better, and runs what is new.
        leaders: This many of the best must lie inside the series, if more than one may yet win.
    """

    def __init__(
        self, axes: list[Axis], scores_of: Callable[[list[Point]], np.ndarray], leaders: int = 1
    ) -> None:
        self.axes, self._scores_of, self._leaders = axes, scores_of, leaders
        names = [axis.name for axis in axes]
        self._rate = names.index("learning_rate") if "learning_rate" in names else 0
        self.points: list[Point] = []
        self._scores: Float[np.ndarray, "points seeds"] = np.zeros((0, 1))

    def run(self, start: Point | None = None) -> None:
        """From `start`, or else after a pass through all the given values of each setting."""
        self._try([start or tuple(axis.values[(len(axis.values) - 1) // 2] for axis in self.axes)])
        for index, axis in enumerate(self.axes if start is None else []):
            self._try([_moved(self.ranked[0], index, value) for value in axis.values])
        # One setting is followed to its end before the next, until a whole round wants nothing.
        count = 0
        while count < len(self.points):
            count = len(self.points)
            for index in range(len(self.axes)):
                while (point := next(self._wanted(index), None)) is not None:
                    self._try([point])

    @property
    def ranked(self) -> list[Point]:
        """The best first."""
        return [self.points[i] for i in np.argsort(self._scores.mean(1), kind="stable")]

    def edges(self, point: Point) -> tuple[str, ...]:
        """The settings in which a better value may lie beyond all that were tried."""
        sides = [(index, side) for index in range(len(self.axes)) for side in (1, -1)]
        return tuple(self.axes[i].name for i, side in sides if self._is_at_edge(point, i, side))

    def _try(self, points: list[Point]) -> None:
        self.points += [point for point in points if point not in self.points]
        self.points.sort(key=lambda p: [axis.values.index(x) for axis, x in zip(self.axes, p)])
        self._scores = self._scores_of(self.points)

    def _wanted(self, index: int) -> Iterator[Point]:
        axis, (best, *others) = self.axes[index], self.ranked[: self._leaders]
        for side in (1, -1):
            if (point := self._next_beside(best, index, side)) is not None:
                yield point
        for point, side in itertools.product(others, (1, -1)):
            if axis.spare and self._is_at_edge(point, index, side):
                yield _moved(point, index, axis.extended(side))

    def _next_beside(self, best: Point, index: int, side: int) -> Point | None:
        """The next point on one side of the best, unless that side is closed."""
        axis = self.axes[index]
        beyond = axis.values[::side][axis.values[::side].index(best[index]) + 1 :]
        for passed, value in enumerate(beyond, start=2):
            point = _moved(best, index, value)
            if point not in self.points:
                return point
            may_rise = side > 0 and index != self._rate and passed < _FLAT_RUN
            if axis.bounds is not None and (not may_rise or self._is_clearly_worse(point, best)):
                return None
        if not axis.spare or axis.ends_at_bound(side):
            return None
        if side < 0 and not self._is_at_edge(best, index, side):
            return None
        if side > 0 and self._is_flat_below(best, index):
            return None
        return _moved(best, index, axis.extended(side))

    def _is_flat_below(self, best: Point, index: int) -> bool:
        top = [_moved(best, index, value) for value in self.axes[index].values[-_FLAT_RUN:]]
        are_equal = all(point in self.points and self._are_equal(point, best) for point in top)
        return index != self._rate and len(top) == _FLAT_RUN and are_equal

    def _is_at_edge(self, point: Point, index: int, side: int) -> bool:
        axis = self.axes[index]
        if axis.ends_at_bound(side) or point[index] != axis.values[-(side > 0)]:
            return False
        # Rates that are all far too small or too large are flat too, so that excuses no rate.
        inner = _moved(point, index, axis.values[::-side][1])
        return index == self._rate or inner not in self.points or not self._are_equal(point, inner)

    def _are_equal(self, one: Point, other: Point) -> bool:
        gap, error = self._gap(one, other)
        return bool(abs(gap) <= np.clip(error, *_FLAT))

    def _is_clearly_worse(self, point: Point, best: Point) -> bool:
        gap, error = self._gap(point, best)
        return bool(gap > np.clip(3 * error, *_CLEARLY_WORSE))

    def _gap(self, one: Point, other: Point) -> tuple[float, float]:
        """The mean paired difference of two scores, and its error, which one seed leaves zero."""
        gap = Estimate.of(np.subtract(*(self._scores[self.points.index(p)] for p in (one, other))))
        return gap.mean, np.nan_to_num(gap.error)


def _moved(point: Point, index: int, value: Any) -> Point:
    return (*point[:index], value, *point[index + 1 :])
