"""Where a margin first turns positive, and the results that say so."""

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
        margins = self._line(side, (self.ratios.searchsorted(ratio), slice(None)))
        value, outcome, _, _ = first_crossing(
            dict(zip(self.steps, margins)).__getitem__, self.steps
        )
        return Detachment(value, outcome, self.steps, _stacked(margins), "step", side, self.status)

    def critical_ratio(self, side: str, step: int) -> Detachment:
        """The first crossing as the ratio grows, at one of the steps."""
        check_choice("step", step, self.steps.tolist())
        margins = self._line(side, (slice(None), self.steps.searchsorted(step)))
        logs = np.log(self.ratios)
        value, outcome, _, _ = first_crossing(dict(zip(logs, margins)).__getitem__, logs)
        value = exponential(*value)
        return Detachment(
            value, outcome, self.ratios, _stacked(margins), "ratio", side, self.status
        )

    def _line(self, side: str, index: tuple) -> list[Estimate]:
        check_choice("side", side, self.margins)
        return list(map(Estimate, *(part[index] for part in self.margins[side])))


def first_crossing(
    margins: Callable[..., Estimate], grid: Iterable[float], refinements: int = 0
) -> tuple[Estimate, str, np.ndarray, Estimate]:
    """Where the margin first turns positive, the outcome, and all that was computed."""
    seen: dict[float, Estimate] = {}

    def visit(point: float) -> None:
        with one_lapack_thread():
            seen[point] = margins(point)

    low = high = None
    for point in grid:
        visit(point)
        if seen[point].mean > 0:
            high = point
            break
        low = point
    value, outcome = Estimate(np.nan, np.nan), "never" if high is None else "already"
    if low is not None and high is not None:
        rise = seen[high].mean - seen[low].mean
        slope, outcome = rise / (high - low), "detaches"
        for left in range(refinements, -1, -1):
            share = seen[low].mean / (seen[low].mean - seen[high].mean)
            error = (1 - share) * seen[low].error + share * seen[high].error
            nearest = min(-seen[low].mean, seen[high].mean)
            if not left or nearest < np.fmax(error / 2, _PRECISION * rise):
                break
            point = low + np.clip(share, 0.1, 0.9) * (high - low)
            visit(point)
            low, high = (low, point) if seen[point].mean > 0 else (point, high)
        # Between two points of a fixed grid, the margin may bend or jump anywhere.
        unresolved = 0 if refinements else (high - low) / 12**0.5
        value = Estimate(low + share * (high - low), np.hypot(error / slope, unresolved))
    points = sorted(seen)
    return value, outcome, np.array(points), _stacked([seen[x] for x in points])


def _stacked(estimates: list[Estimate]) -> Estimate:
    return Estimate(*np.array(estimates).T)


def exponential(log: float, error: float) -> Estimate:
    return Estimate(np.exp(log), np.exp(log) * error)
