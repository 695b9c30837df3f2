"""The ratio or the step at which an outlier aligned with the teacher leaves the bulk.

An outlier's distance from the edge grows only quadratically, so waiting for a visible gap is far
too late. The outlier equation at the edge changes sign linearly, and that is what is followed.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.checks import MAX_BYTES, check_positive
from ..._core.jaxlib import one_lapack_thread
from ..._core.results import Estimate, Evidence, Status
from ...task import Evolution, Gaussian, evolve
from ..along_training import Which, as_options, as_step, depends_on_samples, replayed, status_by
from ..routes import Determinant
from ..spectrum import SIDES, sign_of
from .one_run import RunPrediction
from .transition_results import Detachment, Region, exponential, first_crossing

_REFINEMENTS = 10
_ROUNDING = 10
"""Beside an edge the equation goes as a square root, so a critical ratio keeps only about half of
the digits. Its relative error is at least this many times the root of the precision."""


def critical_ratio(
    evolution: Evolution,
    between: tuple[float, float] = (0.25, 64.0),
    *,
    side: str = "left",
    samples: Which = "training",
    step: int | None = None,
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float = MAX_BYTES,
) -> Detachment:
    """The least ratio `n/d` at which the Hessian has an outlier aligned with the teacher.

    The ratio is doubled until the outlier appears, and that bracket is then narrowed. For training
    samples the evolution is repeated at each ratio, about ten times in all. For fresh samples the
    model stays as the evolution trained it, and only the Hessian's samples change.

    Args:
        evolution: From `Limit`, with a history short enough for the determinant.
        between: The range of ratios to search.
        side: "left" for the lowest eigenvalues, or "right" for the highest.
        samples: As in `hessian_spectrum`, like the arguments that follow.
    """
    check_positive("between", between)
    if np.shape(between) != (2,) or not between[0] < between[1]:
        raise ValueError(f"between must be (lowest, highest) ratio, but it is {between}.")
    sign, search = sign_of(side), _Search(samples, key, clip, max_bytes)
    search.check(evolution, side, step)
    step, statuses = as_step(evolution, step), []
    trained = depends_on_samples(evolution, samples, step)
    fixed = [] if trained else list(search.solves(evolution, step))

    def margins(log_ratio: float) -> Estimate:
        if not trained:
            return Estimate.of([solve.margin(sign, float(np.exp(log_ratio))) for solve in fixed])
        again = _with_ratio(evolution, float(np.exp(log_ratio)), step, max_bytes)
        statuses.append(again.status)
        return Estimate.of([solve.margin(sign) for solve in search.solves(again, step)])

    low, high = np.log(between)
    logs = np.linspace(low, high, 1 + math.ceil(round((high - low) / np.log(2), 9)))
    value, outcome, points, found = first_crossing(margins, logs, _REFINEMENTS)
    error = np.hypot(value.error, _ROUNDING * np.finfo(evolution.task.dtype).eps ** 0.5)
    if trained:  # The number of samples is rounded to a whole one.
        error = np.hypot(error, 0.5 / (np.exp(value.mean) * evolution.task.dimension))
    ratio = exponential(value.mean, error)
    status = functools.reduce(Status.then, statuses or [status_by(evolution, step)])
    return Detachment(ratio, outcome, np.exp(points), found, "ratio", side, status)


def critical_step(
    evolution: Evolution,
    *,
    side: str = "left",
    samples: Which = "training",
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float = MAX_BYTES,
) -> Detachment:
    """The first step at which the Hessian has an outlier aligned with the teacher.

    The recorded steps are solved in turn until it appears. If the history outgrows the determinant
    before then, the call is refused. The arguments are those of `critical_ratio`.
    """
    sign, search = sign_of(side), _Search(samples, key, clip, max_bytes)
    search.check(evolution, side, 0)

    def margins(step: int) -> Estimate:
        return Estimate.of([solve.margin(sign) for solve in search.solves(evolution, step)])

    value, outcome, points, found = first_crossing(margins, evolution.record_steps)
    status = status_by(evolution, int(points[-1]))
    return Detachment(value, outcome, points, found, "step", side, status)


def outlier_region(
    evolution: Evolution,
    ratios: Sequence[float],
    steps: Sequence[int] | None = None,
    *,
    samples: Which = "training",
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float = MAX_BYTES,
) -> Region:
    """The margins of both edges at each ratio and step, by default at every recorded one.

    An outlier may fall back into the bulk, which a first crossing alone does not show. Ratios are
    varied as in `critical_ratio`, whose other arguments these are.
    """
    check_positive("ratios", ratios)
    if not np.size(ratios) or (steps is not None and not np.size(steps)):
        raise ValueError("Give at least one ratio and one step.")
    wanted = evolution.record_steps if steps is None else steps
    grid = np.unique(np.asarray(ratios, float)), np.unique([as_step(evolution, t) for t in wanted])
    search, last = _Search(samples, key, clip, max_bytes), int(grid[1][-1])
    sides, statuses = search.bounded_sides(evolution, 0), []

    def table(evolution: Evolution, ratios: Iterable[float | None]) -> np.ndarray:
        """Margins by step, run, ratio and side."""
        statuses.append(status_by(evolution, last))

        def of_run(solve: RunPrediction) -> list[list[float]]:
            return [[solve.margin(SIDES[side], ratio) for side in sides] for ratio in ratios]

        with one_lapack_thread():
            return np.array([list(map(of_run, search.solves(evolution, t))) for t in grid[1]])

    if depends_on_samples(evolution, samples, last):
        again = (_with_ratio(evolution, ratio, last, max_bytes) for ratio in grid[0])
        found = np.concatenate([table(each, [None]) for each in again], axis=2)
    else:
        found = table(evolution, grid[0])
    margins = dict(zip(sides, map(Estimate.of, found.transpose(3, 1, 2, 0))))
    return Region(*grid, margins, functools.reduce(Status.then, statuses))


class _Search(NamedTuple):
    """The arguments that stay the same at every ratio and step."""

    samples: Which
    key: PRNGKeyArray | None
    clip: float | None
    max_bytes: float

    def solves(self, evolution: Evolution, step: int | None) -> Iterator[RunPrediction]:
        """One run at a time, since each holds all that its training revealed."""
        options = as_options(evolution, Determinant(), self.clip, self.max_bytes)
        if evolution.evidence is Evidence.MEASUREMENT:
            raise ValueError(
                "A transition is sharp only in the limit, so this needs an evolution from "
                "hf.Limit()."
            )
        runs = replayed(evolution, self.samples, as_step(evolution, step), self.key)
        return (RunPrediction(run, options, key) for run, key in runs)

    def bounded_sides(self, evolution: Evolution, step: int | None) -> list[str]:
        """The sides that have an edge."""
        endless = next(self.solves(evolution, step)).sides_without_edge()
        return [side for side in SIDES if side not in endless]

    def check(self, evolution: Evolution, side: str, step: int | None) -> None:
        """Refuse a side that has no edge."""
        if side not in self.bounded_sides(evolution, step):
            raise ValueError(
                f"The blocks are unbounded on the {side}, so the bulk has no edge there from which "
                "an outlier could detach. Use the other side, a bounded link, or a clip."
            )


def _with_ratio(evolution: Evolution, ratio: float, steps: int, max_bytes: float) -> Evolution:
    """The same training, from the same starts, on another number of samples."""
    task, old = evolution.task, evolution.task.data
    count = max(round(ratio * task.dimension), 1)
    batch = old.batch_size and min(old.batch_size, count)
    task = task.with_data(Gaussian(count, True, old.variances, old.noise, batch_size=batch))
    key, method = evolution.key, evolution.method
    return evolve(task, evolution.optimizer, steps, key=key, method=method, max_bytes=max_bytes)
