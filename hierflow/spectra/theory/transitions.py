"""The ratio or the step at which an outlier aligned with the teacher leaves the bulk.

An outlier's distance from the edge grows only quadratically, so waiting for a visible gap is far
too late. The outlier equation at the edge changes sign linearly, and that is what is followed.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.checks import check_positive
from ..._core.jaxlib import one_lapack_thread
from ..._core.results import Estimate, Status
from ..._core.sharding import memory_budget
from ..._core.tracing import one_trace
from ..._core.trees import replaced
from ...task import Evolution, evolve
from ..request import Determinant, Request, Which
from ..spectrum import SIDES, sign_of
from .one_run import RunPrediction
from .transition_results import Detachment, Region, first_crossing

_REFINEMENTS = 10
_ROUNDING = 10
"""Beside an edge the equation goes as a square root, so a critical ratio keeps only about half of
the digits. Its relative error is at least this many times the root of the precision."""


@one_trace()
def critical_ratio(
    evolution: Evolution,
    between: tuple[float, float] = (0.25, 64.0),
    *,
    side: str = "left",
    samples: Which = "training",
    step: int | None = None,
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float | None = None,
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
    request = Request(evolution, samples, key, Determinant(), clip, memory_budget(max_bytes))
    step = request.as_step(step)
    sign, trained, statuses = _with_edge(side, request, step), request.is_trained(step), []
    fixed = [] if trained else list(_solves(request, step))

    def margins(ratio: float) -> Estimate:
        if not trained:
            return Estimate.of([solve.margin(sign, ratio) for solve in fixed])
        again = _at_ratio(request, ratio, step)
        statuses.append(again.status(step))
        return Estimate.of([solve.margin(sign) for solve in _solves(again, step)])

    ratios = np.geomspace(*between, 1 + math.ceil(round(np.log2(between[1] / between[0]), 9)))
    found, task = first_crossing(margins, ratios, "ratio", side, _REFINEMENTS), evolution.task
    ratio, error = found.value
    error = np.hypot(error, ratio * _ROUNDING * np.finfo(task.dtype).eps ** 0.5)
    if trained:  # The number of samples is rounded to a whole one.
        error = np.hypot(error, 0.5 / task.dimension)
    # Before the first step the threshold is the limit's own, whatever the task's dimension.
    status = (
        functools.reduce(Status.then, statuses or [request.status(step)]) if step else found.status
    )
    return dataclasses.replace(found, value=Estimate(ratio, error), status=status)


@one_trace()
def critical_step(
    evolution: Evolution,
    *,
    side: str = "left",
    samples: Which = "training",
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float | None = None,
) -> Detachment:
    """The first step at which the Hessian has an outlier aligned with the teacher.

    The recorded steps are solved in turn until it appears. If the history outgrows the determinant
    before then, the call is refused. The arguments are those of `critical_ratio`.
    """
    request = Request(evolution, samples, key, Determinant(), clip, memory_budget(max_bytes))
    sign = _with_edge(side, request, 0)

    def margins(step: int) -> Estimate:
        return Estimate.of([solve.margin(sign) for solve in _solves(request, step)])

    found = first_crossing(margins, evolution.record_steps, "step", side)
    return dataclasses.replace(found, status=request.status(int(found.points[-1])))


@one_trace()
def outlier_region(
    evolution: Evolution,
    ratios: Sequence[float],
    steps: Sequence[int] | None = None,
    *,
    samples: Which = "training",
    key: PRNGKeyArray | None = None,
    clip: float | None = None,
    max_bytes: float | None = None,
) -> Region:
    """The margins of both edges at each ratio and step, by default at every recorded one.

    An outlier may fall back into the bulk, which a first crossing alone does not show. Ratios are
    varied as in `critical_ratio`, whose other arguments these are.
    """
    check_positive("ratios", ratios)
    if not np.size(ratios) or (steps is not None and not np.size(steps)):
        raise ValueError("Give at least one ratio and one step.")
    request = Request(evolution, samples, key, Determinant(), clip, memory_budget(max_bytes))
    wanted = evolution.record_steps if steps is None else steps
    grid = np.unique(np.asarray(ratios, float)), np.unique([request.as_step(t) for t in wanted])
    sides, last, statuses = _bounded_sides(request, 0), int(grid[1][-1]), []

    def table(request: Request, ratios: Iterable[float | None]) -> np.ndarray:
        """Margins by step, run, ratio and side."""
        statuses.append(request.status(last))

        def of_run(solve: RunPrediction) -> list[list[float]]:
            return [[solve.margin(SIDES[side], ratio) for side in sides] for ratio in ratios]

        with one_lapack_thread():
            return np.array([list(map(of_run, _solves(request, t))) for t in grid[1]])

    if request.is_trained(last):
        tables = [table(_at_ratio(request, ratio, last), [None]) for ratio in grid[0]]
        found = np.concatenate(tables, axis=2)
    else:
        found = table(request, grid[0])
    margins = dict(zip(sides, map(Estimate.of, found.transpose(3, 1, 2, 0))))
    return Region(*grid, margins, functools.reduce(Status.then, statuses))


def _solves(request: Request, step: int) -> Iterator[RunPrediction]:
    if request.is_measured:
        raise ValueError(
            "A transition is sharp only in the limit, so this needs an evolution from hf.Limit()."
        )
    return (RunPrediction(run, request, key) for run, key in request.runs(request.as_step(step)))


def _bounded_sides(request: Request, step: int) -> list[str]:
    endless = next(_solves(request, step)).sides_without_edge()
    return [side for side in SIDES if side not in endless]


def _with_edge(side: str, request: Request, step: int) -> int:
    """The sign of a side, which must have an edge."""
    sign = sign_of(side)
    if side not in _bounded_sides(request, step):
        raise ValueError(
            f"The blocks are unbounded on the {side}, so the bulk has no edge there from which an "
            "outlier could detach. Use the other side, a bounded link, or a clip."
        )
    return sign


def _at_ratio(request: Request, ratio: float, steps: int) -> Request:
    """The same training, from the same starts, on another number of samples."""
    old, data = request.evolution, request.evolution.task.data
    count = max(round(ratio * old.task.dimension), 1)
    batch_size = data.batch_size if (data.batch_size or count) < count else None
    data = replaced(data, samples=count, batch_size=batch_size)
    same: dict = {"key": old.key, "method": old.method, "max_bytes": request.max_bytes}
    again = evolve(replaced(old.task, data=data), old.optimizer, steps, **same)
    return dataclasses.replace(request, evolution=again)
