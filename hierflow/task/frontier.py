"""The least loss at each compute, over models of several sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float

from .._core.checks import check_positive
from .._core.results import AbstractResult, Status, earliest
from ..dynamics.comparison.resampling import Interval, mean_draws
from .evolution import Evolution

_POINTS = 400  # Curves are compared at this many computes, evenly spaced in the logarithm.
_DRIFT_REACH = 4  # In e-folds of size. It covers corrections that fall as size^(-1/4) or faster.
_HIDDEN = 0.1  # A drift vanishes where it turns, so the constant may also change by this share.


class Frontier(AbstractResult):
    """The compute-optimal test loss and size, and the powers of compute that they follow.

    The exponents are fitted where one size takes over from the last for good, since the ends of
    the envelope would bias them. Their intervals cover the seeds and the drift with the size.

    Attributes:
        loss_exponent: The loss falls as compute to minus this power. NaN if there is none.
        size_exponent: The best size grows with this power.
        summary: The exponents in a sentence, or why there are none.
        curves: By size, the mean loss at each `compute`, or NaN outside its run.
        loss: The least of those at each `compute`, which `size` has.
        takeovers: The compute, the loss and the geometric mean of the two sizes at each.
    """

    loss_exponent: Interval
    size_exponent: Interval
    summary: str = eqx.field(static=True)
    compute: Float[np.ndarray, " points"]
    curves: dict[float, Float[np.ndarray, " points"]]
    loss: Float[np.ndarray, " points"]
    size: Float[np.ndarray, " points"]
    takeovers: Float[np.ndarray, "3 takeovers"]
    status: Status

    @classmethod
    def of(cls, evolutions: Mapping[Any, Evolution], cost: Callable | None = None) -> "Frontier":
        """From simulated or predicted runs by size. Each record counts as a run that ends there.

        The compute is `cost(size, steps)`, or by default the size times the samples seen.
        """
        sizes, runs = sorted(evolutions), [evolutions[size] for size in sorted(evolutions)]
        if not runs or not all(isinstance(x, Evolution) and x.steps and x.test_loss for x in runs):
            raise ValueError("A frontier needs, by size, results of hf.evolve with a test loss.")
        computes = [np.log(_compute(size, run, cost)) for size, run in zip(sizes, runs)]
        grid = np.linspace(min(x[0] for x in computes), max(x[-1] for x in computes), _POINTS)
        with np.errstate(all="ignore"):
            curves = np.broadcast_arrays(*(_draws(*pair, grid) for pair in zip(runs, computes)))
            found = [_takeover(grid, *pair) for pair in zip(curves, curves[1:])]
        kept = np.flatnonzero([np.isfinite(each[0, 0]) for each in found])
        compute, loss = np.reshape(found, (-1, 2, len(curves[0])))[kept].swapaxes(0, 1)
        between = (np.log(sizes)[kept] + np.log(sizes)[kept + 1]) / 2

        status = earliest(*(run.status for run in runs))
        exponents = [Interval._make([np.nan] * 3)] * 2
        if not status:
            summary = f"There is no exponent, since an evolution failed ({status.message})."
        elif len(kept) < 3:  # Two give a slope, and the third shows its drift.
            summary = f"There is no exponent from {len(kept)} takeovers. Add sizes, or steps."
        elif np.any(np.diff(compute[:, 0]) <= 0) or np.any(np.diff(kept) > 1):
            summary = "There is no exponent, since the sizes do not take over in their order."
        else:
            seeds = min((run.method.runs for run in runs if not run.method.is_mean), default=0)
            exponents = [_exponent(compute, y, between, seeds) for y in (-loss, between[:, None])]
            of_loss, of_size = exponents
            summary = f"The loss exponent is {of_loss:.3f}, and the size exponent {of_size:.3f}."
        means = np.exp([draws[0] for draws in curves])
        best = np.fmin.reduce(means), np.take(sizes, np.nan_to_num(means, nan=np.inf).argmin(0))
        points = np.exp([compute[:, 0], loss[:, 0], between])
        by_size, (of_loss, of_size) = dict(zip(sizes, means)), exponents
        return cls(of_loss, of_size, summary, np.exp(grid), by_size, *best, points, status)


def _compute(size: float, run: Evolution, cost: Callable | None) -> np.ndarray:
    steps, data = run.record_steps[1:].astype(float), run.task.data
    samples = getattr(data, "batch_size", None) or getattr(data, "samples", None) or np.nan
    compute = size * samples * steps if cost is None else np.asarray(cost(size, steps), float)
    check_positive("The rise of cost(size, steps) at each record", np.diff(compute, prepend=0))
    return compute


def _draws(run: Evolution, compute: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Draws of the logarithm of the mean loss, at the logarithms of compute in `grid`."""
    losses = np.asarray(run.runs["test_loss"], float)[:, 1:]
    means = losses.mean(0, keepdims=True) if run.method.is_mean else mean_draws(losses)
    place = np.interp(grid, compute, np.arange(len(compute)))
    before, after = (np.log(means[:, f(place).astype(int)]) for f in (np.floor, np.ceil))
    is_inside = (compute[0] <= grid) & (grid <= compute[-1])
    return np.where(is_inside, before + place % 1 * (after - before), np.nan)


def _takeover(grid: np.ndarray, small: np.ndarray, large: np.ndarray) -> np.ndarray:
    """Draws of the compute and the loss from which the larger size stays ahead, or NaN."""
    gap, draws = large - small, np.arange(len(small))
    last = (len(grid) - 1 - np.argmax(gap[:, ::-1] > 0, axis=1)).clip(max=len(grid) - 2)
    before, after = gap[draws, last], gap[draws, last + 1]
    share = np.where((before > 0) & (after <= 0), before / (before - after), np.nan)
    loss = (1 - share) * small[draws, last] + share * small[draws, last + 1]
    return np.stack([grid[last] + share * (grid[1] - grid[0]), loss])


def _exponent(compute: np.ndarray, values: np.ndarray, sizes: np.ndarray, seeds: int) -> Interval:
    """The slope of logarithms of the shape `(takeovers, draws)`. No `seeds` means no sampling."""
    centred = compute - compute.mean(0)
    slopes = (centred * values).sum(0) / (centred**2).sum(0)
    value, low, high = Interval.of(slopes, seeds) if seeds else [slopes[0]] * 3
    local = np.diff(values[:, 0]) / np.diff(compute[:, 0])
    drift = np.polyfit((sizes[1:] + sizes[:-1]) / 2, local, 1)[0]
    room = np.abs(local - value).max() + _DRIFT_REACH * abs(drift) + _HIDDEN / np.ptp(compute[:, 0])
    return Interval(value, low - room, high + room)
