"""How a tuned optimizer's risk falls with its number of steps, and how it compares there."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from ..._core.results import AbstractResult, Evidence, Status, listing
from .resampling import Interval, fit_exponent
from .sweeps import Sweep, interval_of


class ScalingLaw(AbstractResult):
    """Sweeps on the same seeds at rising numbers of steps, from `Tuning.over_budgets`.

    Intervals cover the seeds and the tuning, and say nothing of budgets beyond these.

    Attributes:
        floor: The risk that no budget removes, if it was given.
    """

    budgets: Int[np.ndarray, " budgets"]
    sweeps: tuple[Sweep, ...] = eqx.field(repr=False)
    floor: float | None = None
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)

    @property
    def risks(self) -> tuple[Interval, ...]:
        """The median final risk at each budget."""
        return tuple(sweep.risk for sweep in self.sweeps)

    @property
    def exponent(self) -> Interval:
        """Minus the slope of the risk's excess over `floor` against the budget, in logarithms."""
        return self._interval(-fit_exponent(self.budgets, self._excess(self.floor)))

    @property
    def exponent_name(self) -> str:
        """Without a floor the slope flattens as the risk nears it, and is no scaling exponent."""
        return "local slope" if self.floor is None else "exponent"

    @property
    def status(self) -> Status:
        """The first reason at any budget to give no verdict."""
        return Status.first(sweep.objection for sweep in self.sweeps)

    def speedup(self, baseline: "ScalingLaw") -> tuple[Interval, ...]:
        """At each budget, the steps that the baseline needs for the same risk, over the budget.

        It is NaN where that lies outside the baseline's budgets, so run a baseline further.
        """
        return tuple(self._interval(each, baseline) for each in self._speedups(baseline))

    def trend(self, baseline: "ScalingLaw") -> Interval:
        """The slope of `speedup` against the budget, in logarithms.

        At zero, the optimizer changes only the constant. It needs a speed-up at two budgets.
        """
        draws = self._speedups(baseline)
        known = np.isfinite(draws[:, 0])
        if known.sum() < 2:
            return self._interval(np.full(draws.shape[1], np.nan))
        return self._interval(fit_exponent(self.budgets[known], draws[known]), baseline)

    def __repr__(self) -> str:
        risks, exponent = ", ".join(map(format, self.risks)), f"{self.exponent:.2f}"
        lines = [f"budgets={self.budgets.tolist()}", f"risks=({risks})"]
        return listing(self, [*lines, f"{self.exponent_name}={exponent}", f"status={self.status}"])

    def _interval(self, draws: np.ndarray, other: "ScalingLaw | None" = None) -> Interval:
        return interval_of(draws, [*self.sweeps, *(other or self).sweeps])

    def _excess(self, floor: float | None) -> Float[np.ndarray, "budgets draws"]:
        return np.stack([sweep.medians(sweep.risks) for sweep in self.sweeps]) - (floor or 0)

    def _speedups(self, baseline: "ScalingLaw") -> Float[np.ndarray, "budgets draws"]:
        if self.sweeps[0].seeds != baseline.sweeps[0].seeds:
            raise ValueError("A speed-up needs equal numbers of seeds, which it pairs.")
        with np.errstate(all="ignore"):
            ours, theirs = (np.log(each._excess(self.floor)) for each in (self, baseline))
        # A longer run that does worse does not take back what a shorter one reached.
        theirs, logs = np.minimum.accumulate(theirs), np.log(baseline.budgets)
        needed = [np.interp(-a, -b, logs, -np.inf, np.inf) for a, b in zip(ours.T, theirs.T)]
        draws = np.exp(needed).T / self.budgets[:, None]
        # A resample beyond the baseline's range still tells on which side it lies.
        draws[~np.isfinite(needed[0])] = np.nan
        return draws
