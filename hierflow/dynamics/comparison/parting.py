"""When one learning curve leaves another behind."""

import numpy as np
from jaxtyping import Float, Int

from ..._core.checks import ArrayOrList, check_positive
from ..._core.results import AbstractResult, Evidence, Status
from .resampling import Interval, independent_runs, mean_draws


class Parting(AbstractResult):
    """The point from which one mean loss stays above another by a share of it, on paired runs.

    The arrays are draws: the data first, and then bootstrap resamples of the seeds.

    Attributes:
        steps: Read between the records. It is infinite if the curves end within the margin.
        losses: The lower curve's value there, which compares optimizers of different speeds. If
            they do not part it is the last value, and so only an upper bound.
        gaps: The difference of the two at the last record.
        seeds: Their number, or one if they all gave the same curves.
    """

    steps: Float[np.ndarray, " draws"]
    losses: Float[np.ndarray, " draws"]
    gaps: Float[np.ndarray, " draws"]
    seeds: int
    status: Status
    evidence = Evidence.MEASUREMENT

    @classmethod
    def of(
        cls,
        upper: Float[ArrayOrList, "seeds time"],
        lower: Float[ArrayOrList, "seeds time"],
        record_steps: Int[ArrayOrList, " time"],
        margin: float = 0.1,
    ) -> "Parting":
        """From each run's curves, such as `evolution.runs["test_loss"]`, and that share."""
        check_positive("margin", margin)
        steps = np.asarray(record_steps, float)
        if np.shape(upper) != np.shape(lower) or np.shape(lower)[1:] != steps.shape:
            raise ValueError(
                f"Both sets of curves must be (seeds, {len(steps)}), but they are "
                f"{np.shape(upper)} and {np.shape(lower)}."
            )
        loss, gap = mean_draws(lower), mean_draws(np.subtract(upper, lower, dtype=float))
        places = [_last_crossing(each) for each in gap - margin * np.abs(loss)]
        records = np.arange(len(steps))
        at_step = np.interp(places, records, steps, right=np.inf)
        at_loss = [np.interp(place, records, each) for place, each in zip(places, loss)]
        status = Status.of("diverged", where=not np.isfinite(gap[0]).all())
        seeds = independent_runs(np.hstack([upper, lower]))
        status = status.then(Status.of("one_run", where=seeds < np.shape(lower)[0]))
        return cls(at_step, np.array(at_loss), gap[:, -1], seeds, status)

    def against(self, other: "Parting") -> int:
        """1 if these curves clearly part at a higher loss than the other two, -1 if lower, or 0."""
        for side, high, low in ((1, self, other), (-1, other, self)):
            at_least = np.where(np.isfinite(high.steps), high.losses, -np.inf)
            if Interval.of(at_least - low.losses, min(self.seeds, other.seeds)).side() > 0:
                return side
        return 0

    @property
    def step(self) -> Interval:
        """The step at which they part."""
        return Interval.of(self.steps, self.seeds)

    @property
    def loss(self) -> Interval:
        """The lower curve's loss at that step."""
        return Interval.of(self.losses, self.seeds)

    @property
    def gap(self) -> Interval:
        """The gap at the end."""
        return Interval.of(self.gaps, self.seeds)


def _last_crossing(excess: Float[np.ndarray, " time"]) -> float:
    """The fractional index after which `excess` stays positive."""
    if not np.isfinite(excess).all():
        return np.nan
    if excess[-1] <= 0:
        return np.inf
    if (excess > 0).all():
        return 0.0
    last = np.flatnonzero(excess <= 0)[-1]
    return last + excess[last] / (excess[last] - excess[last + 1])
