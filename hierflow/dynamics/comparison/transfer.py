"""How the best rate moves with the size of a problem, and what it costs not to follow it."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from ..._core.results import AbstractResult, Evidence, Status, listing
from .resampling import Interval, fit_exponent, picks
from .sweeps import Sweep


class Transfer(AbstractResult):
    """Sweeps on the same seeds at rising sizes, from `Tuning.over_sizes`.

    Each sweep has rising rates, among them all at which the first sweep reads a result.
    """

    sizes: Int[np.ndarray, " sizes"]
    sweeps: tuple[Sweep, ...] = eqx.field(repr=False)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)

    @property
    def rates(self) -> tuple[Interval, ...]:
        """The best rate at each size, read between the rates that were tried.

        An interval covers the seeds and the spacing of those rates. Zero and `inf` lie beyond them.
        """
        return tuple(map(self._interval, self._rate_draws()))

    @property
    def exponent(self) -> Interval:
        """The slope of the best rate against the size, in logarithms. At zero the rate carries."""
        return self._interval(fit_exponent(self.sizes, self._rate_draws()))

    @property
    def carried(self) -> tuple[Interval, ...]:
        """The median final risk at each size, at the rate that is best for the smallest."""
        return tuple(map(self._interval, self._carried_draws()))

    @property
    def given_up(self) -> tuple[Interval, ...]:
        """How much `carried` exceeds the risk at each size's own best rate.

        On a flat optimum the best rate is poorly defined, and this is the number that matters.
        """
        tuned = [sweep.medians(sweep.risks) for sweep in self.sweeps]
        with np.errstate(invalid="ignore"):
            return tuple(map(self._interval, self._carried_draws() - tuned))

    @property
    def status(self) -> Status:
        """The first trouble at any size. It is "not_converged" if a best rate is at an edge."""
        one_run = Status.of("one_run", where=all(x.independent < x.seeds for x in self.sweeps))
        return Status.first(
            Status.of("diverged", where=sweep.diverged.any())
            .then(sweep.trouble)
            .then(Status.of("not_converged", where=sweep.at_edge))
            for sweep in self.sweeps
        ).then(one_run)

    def __repr__(self) -> str:
        lines = [f"sizes={self.sizes.tolist()}", f"rates=({', '.join(map(format, self.rates))})"]
        return listing(self, [*lines, f"exponent={self.exponent:.2f}", f"status={self.status!r}"])

    def _interval(self, draws: np.ndarray) -> Interval:
        return Interval.of(draws, max(sweep.independent for sweep in self.sweeps))

    def _rate_draws(self) -> Float[np.ndarray, "sizes draws"]:
        return np.stack([best_rate_draws(sweep, i) for i, sweep in enumerate(self.sweeps)])

    def _carried_draws(self) -> Float[np.ndarray, "sizes draws"]:
        smallest = self.sweeps[0]
        rates, seeds = smallest.rates[smallest.choices()], picks(smallest.seeds)
        risks = [sweep.risks[np.searchsorted(sweep.rates, rates), seeds] for sweep in self.sweeps]
        return np.median(risks, axis=-1)


def best_rate_draws(sweep: Sweep, stream: int = 0) -> Float[np.ndarray, " draws"]:
    """The lowest point of a parabola through the best score and its neighbours, in the log rate.

    It is zero or `inf` where the best score is at an end. Each `stream` errs independently.
    """
    scores = sweep.scores[:, picks(sweep.seeds)].mean(-1)
    logs, best = np.log(sweep.rates), scores.argmin(0)
    around = np.clip(best + np.array([[-1], [0], [1]]), 0, len(logs) - 1)
    (left, middle, right), heights = logs[around], np.take_along_axis(scores, around, 0)
    with np.errstate(all="ignore"):
        # A parabola's slope is linear, and equals that of each chord at the chord's midpoint.
        falling, rising = np.diff(heights, axis=0) / np.diff(logs[around], axis=0)
        lowest = (left + middle) / 2 + (right - left) / 2 * falling / (falling - rising)
    # Beside a rate that diverges, the score is a cliff and no parabola.
    beside_cliff = np.isinf(sweep.risks).any(1)[around].any(0)
    lowest = np.where(beside_cliff | np.isnan(lowest), middle, lowest)

    # Three points fix the optimum only to about half their spacing, even without any noise.
    doubt = np.random.default_rng([stream, len(logs)]).uniform(-0.5, 0.5, len(best))
    lowest[1:] += (doubt * (right - left) / 2)[1:]
    return np.select([best == 0, best == len(logs) - 1], [0, np.inf], np.exp(lowest))
