"""Where a margin first turns positive, and the results that say so."""

import dataclasses
from collections.abc import Callable, Iterable

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from ..._core.checks import check_choice
from ..._core.jaxlib import one_lapack_thread
from ..._core.results import AbstractResult, Estimate, Evidence, Status

_PRECISION = 2e-3
"""Refining stops once the margin is this share of its change over the first bracket."""


class Detachment(AbstractResult):
    """Where an outlier aligned with the teacher first appears on one side of the bulk.

    Attributes:
        value: The critical ratio, or the step, interpolated between recorded ones. It is NaN unless
            the outcome is "detaches". On a fixed grid its error includes the spacing.
        outcome: "detaches", "already" if the outlier is there at the first point, or "never".
        points: The ratios or steps that were solved, ascending.
        margins: `Spectrum.margins` at each.
        varied: "ratio" or "step".
    """

    value: Estimate
    outcome: str = eqx.field(static=True)
    points: Float[np.ndarray, " points"]
    margins: Estimate
    varied: str = eqx.field(static=True)
    side: str = eqx.field(static=True)
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.CONJECTURE)


class Region(AbstractResult):
    """Where an outlier aligned with the teacher exists, on a grid of ratios and steps.

    Attributes:
        margins: `Spectrum.margins` by ratio and step, for each side that has an edge.
    """

    ratios: Float[np.ndarray, " ratios"]
    steps: Int[np.ndarray, " steps"]
    margins: dict[str, Estimate]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.CONJECTURE)

    def critical_step(self, side: str, ratio: float) -> Detachment:
        """The first crossing along training, at one of the ratios."""
        check_choice("ratio", ratio, self.ratios.tolist())
        return self._crossing("step", self.steps, side, (self.ratios.searchsorted(ratio), ...))

    def critical_ratio(self, side: str, step: int) -> Detachment:
        """The first crossing as the ratio grows, at one of the steps."""
        check_choice("step", step, self.steps.tolist())
        return self._crossing("ratio", self.ratios, side, (..., self.steps.searchsorted(step)))

    def _crossing(self, varied: str, grid: np.ndarray, side: str, line: tuple) -> Detachment:
        check_choice("side", side, self.margins)
        margins = Estimate(*(part[line] for part in self.margins[side]))
        known = dict(zip(grid, map(Estimate, *margins)))
        found = first_crossing(known.__getitem__, grid, varied, side)
        return dataclasses.replace(found, points=grid, margins=margins, status=self.status)


def first_crossing(
    margins: Callable[..., Estimate],
    grid: Iterable[float],
    varied: str,
    side: str,
    refinements: int = 0,
) -> Detachment:
    """Where the margin first turns positive. Ratios are interpolated in their logarithm."""
    seen: dict[float, Estimate] = {}

    def is_detached(point: float) -> bool:
        with one_lapack_thread():
            seen[point] = margins(point)
        return seen[point].mean > 0

    def between(low: float, high: float, share: float) -> float:
        return low * (high / low) ** share if varied == "ratio" else low + share * (high - low)

    low = high = None
    for point in grid:
        if is_detached(point):
            high = point
            break
        low = point
    value, outcome = Estimate(np.nan, np.nan), "never" if high is None else "already"
    if low is not None and high is not None:
        outcome, first = "detaches", (low, high)
        rise = seen[high].mean - seen[low].mean
        for left in range(refinements, -1, -1):
            share = seen[low].mean / (seen[low].mean - seen[high].mean)
            error = (1 - share) * seen[low].error + share * seen[high].error
            nearest = min(-seen[low].mean, seen[high].mean)
            if not left or nearest < np.fmax(error / 2, _PRECISION * rise):
                break
            point = between(low, high, np.clip(share, 0.1, 0.9))
            low, high = (low, point) if is_detached(point) else (point, high)
        place = between(low, high, share)
        span = place * np.log(first[1] / first[0]) if varied == "ratio" else first[1] - first[0]
        # Between two points of a fixed grid, the margin may bend or jump anywhere.
        value = Estimate(place, span * np.hypot(error / rise, 0 if refinements else 12**-0.5))
    points = np.array(sorted(seen))
    found = Estimate(*np.array([seen[point] for point in points]).T)
    return Detachment(value, outcome, points, found, varied, side, Status.of())
