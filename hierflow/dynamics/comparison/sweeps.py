"""One optimizer's runs at several rates, and a comparison of two that allows for their tuning."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from ..._core.checks import ArrayOrList, check_choice
from ..._core.results import AbstractResult, Evidence, Status
from ..crossings import learning_times
from .resampling import Interval, independent_runs, picks

Goal = Literal["time", "risk"]

_TIE_BREAK = 1e-3
"""The weight of the log risk beside the log times. It decides where nothing is learned."""

_WORST_LOG_RISK = 50.0
"""A run that diverges counts as this, which rules its rate out."""

_BLOWN_UP = 10
"""A risk that ends at this many times its start is a failure, though it is finite."""


class Sweep(AbstractResult):
    """The runs of one optimizer on the same seeds at each of several rates.

    The best of several noisy results is better than its rate deserves. So `time`, `risk` and
    `learned` read each seed at the rate that is best on the *other* seeds. Their intervals repeat
    that choice on resamples of the seeds, and so include the luck of the tuning.

    Attributes:
        rates: One rate, or one row of settings, for each set of runs. `named` has them by name.
        scores: What the choice goes by, on the validation set if there is one. Lower is better. For
            the goal "time", the mean over the sectors of the log learning time, where never counts
            as twice the steps. For "risk", the log of the final risk, or its rank among all runs if
            some risk is not positive.
        times: The step from which each sector stays learned, or `inf`.
        risks: The final risk, or `inf` for a run that diverged.
        final_errors: Likewise, the final error of each sector.
        errors: The records at the best rate.
        thresholds: `-inf` for a sector that has no learning time.
        names: Of the sectors. `None` stands for "order 0", "order 1" and so on.
        risk_name: What reports call the risk.
        statuses: For each rate, any trouble of its runs other than divergence.
        pilot: The sweep on other seeds from which `rates` were picked, if there was one.
        validation_risks: As `risks`, on the validation set if the choice was made on one.
        reports: The last value of each observable of `report=`, by rate and seed.
        edges: The settings in which the search ended at an edge.
        step_seconds: The time of one step of one run at the best setting, as in `Evolution`. On
            Gaussian data through a first layer it is a run's share of the time of its batch.
        per_row: Whether the rate is the length of a row's step, as with `Aids`.
    """

    rates: Float[np.ndarray, " rates *settings"]
    scores: Float[np.ndarray, "rates seeds"]
    times: Float[np.ndarray, "rates seeds sectors"]
    risks: Float[np.ndarray, "rates seeds"]
    final_errors: Float[np.ndarray, "rates seeds sectors"]
    errors: Float[np.ndarray, "seeds time sectors"]
    thresholds: Float[np.ndarray, " sectors"]
    record_steps: Int[np.ndarray, " time"]
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    goal: Goal = eqx.field(static=True, default="time")
    names: tuple[str, ...] | None = eqx.field(static=True, default=None)
    risk_name: str = eqx.field(static=True, default="risk")
    statuses: tuple[Status, ...] = eqx.field(default=(), repr=False)
    pilot: "Sweep | None" = eqx.field(default=None, repr=False)
    named: tuple[dict[str, Any], ...] = eqx.field(default=(), repr=False)
    validation_risks: Float[np.ndarray, "rates seeds"] | None = eqx.field(default=None, repr=False)
    reports: dict[str, PyTree] | None = eqx.field(default=None, repr=False)
    edges: tuple[str, ...] | None = eqx.field(static=True, default=None)
    step_seconds: float = np.nan
    per_row: bool = eqx.field(static=True, default=False, repr=False)

    @classmethod
    def of(
        cls,
        rates: Float[ArrayOrList, " rates *settings"],
        errors: Float[ArrayOrList, "rates seeds time sectors"],
        thresholds: Float[ArrayOrList, " sectors"] | None,
        record_steps: Int[ArrayOrList, " time"],
        *,
        risks: Float[ArrayOrList, "rates seeds"] | None = None,
        goal: Goal = "time",
        names: Sequence[str] | None = None,
    ) -> "Sweep":
        """From the records of any runs. The final `risks` are by default the sums of the errors."""
        check_choice("goal", goal, ("time", "risk"))
        rates, steps = np.asarray(rates), np.asarray(record_steps)
        errors = np.asarray(errors, float)
        if errors.ndim != 4 or len(errors) != len(rates):
            raise ValueError(
                f"errors must have shape (rates, seeds, time, sectors) with {len(rates)} rates, "
                f"but it has shape {errors.shape}."
            )
        if names is not None and len(names) != errors.shape[-1]:
            raise ValueError(f"There are {errors.shape[-1]} errors, but the names are {names}.")
        thresholds = np.asarray(-np.inf if thresholds is None else thresholds, float)
        times = learning_times(errors, thresholds, steps)
        thresholds = np.broadcast_to(thresholds, errors.shape[-1:])
        final = _inf_if_diverged(errors[:, :, -1])
        risks = final.sum(-1) if risks is None else _inf_if_diverged(risks)
        if goal == "time":
            scores = _time_scores(times[..., np.isfinite(thresholds)], risks, steps[-1])
        else:
            scores = _risk_scores(risks)
        best_errors = errors[scores.mean(1).argmin()]
        return cls(
            *(rates, scores, times, risks, final, best_errors, thresholds, steps),
            goal=goal,
            names=None if names is None else tuple(names),
            risk_name=names[0] if names is not None and len(names) == 1 else "risk",
        )

    @property
    def best(self) -> int:
        """The index of the rate with the lowest mean score on all seeds."""
        return int(self.scores.mean(1).argmin())

    @property
    def rate(self) -> np.ndarray:
        """The best rate."""
        return self.rates[self.best]

    @property
    def tried(self) -> Float[np.ndarray, " tried *settings"]:
        """All rates that were run, in a pilot too."""
        return self.rates if self.pilot is None else self.pilot.rates

    @property
    def settings(self) -> dict[str, Any]:
        """The best setting, by name."""
        return self.settings_at(self.best)

    def settings_at(self, index: int) -> dict[str, Any]:
        """One of the settings, by name."""
        if self.named:
            return dict(self.named[index])
        if self.rates.ndim == 1:
            return {"learning_rate": self.rates[index].item()}
        return {f"setting {i + 1}": x for i, x in enumerate(self.rates[index].ravel().tolist())}

    @property
    def at_edge(self) -> bool:
        """Whether a better setting may lie beyond those tried. Rows and flat ends have no edge."""
        if self.edges is not None:
            return bool(self.edges)
        ends = self.tried.min(), self.tried.max()
        return bool(self.rates.ndim == 1 and ends[0] < ends[1] and self.rate in ends)

    @property
    def independent(self) -> int:
        """The number of seeds, or one if they all gave the same run."""
        return independent_runs(self.errors)

    @property
    def objection(self) -> Status:
        """The first reason why these runs support no verdict."""
        start, end = np.median(self.errors[:, [0, -1]].sum(-1), axis=0)
        return (
            Status.of("diverged", where=2 * self.diverged.sum() >= self.seeds)
            .then(self.trouble)
            .then(Status.of("blown_up", where=end > _BLOWN_UP * start > 0))
            .then(Status.of("at_edge", where=self.at_edge))
            .then(Status.of("one_run", where=self.independent < self.seeds))
        )

    @property
    def seeds(self) -> int:
        """The number of runs at each rate."""
        return self.scores.shape[1]

    @property
    def labels(self) -> tuple[str, ...]:
        """What reports call each sector."""
        return self.names or tuple(f"order {r}" for r in range(len(self.thresholds)))

    @property
    def diverged(self) -> Bool[np.ndarray, " seeds"]:
        """Which runs diverged at the best rate."""
        return np.isinf(self.risks[self.best])

    @property
    def trouble(self) -> Status:
        """The first of `statuses` among the rates at which a result is read."""
        read = np.union1d(self.held_out(np.indices(self.scores.shape)[0]), self.best)
        return Status.first(self.statuses[index] for index in read if self.statuses)

    @property
    def status(self) -> Status:
        """One entry for each seed: whether it diverged at the best rate, or else `trouble`."""
        return Status.of("diverged", where=self.diverged).then(self.trouble)

    @property
    def learned(self) -> Int[np.ndarray, " sectors"]:
        """How many runs end with each sector learned."""
        return np.isfinite(self.held_out(self.times)).sum(0)

    @property
    def time(self) -> Interval:
        """The median learning time of each sector. It is `inf` where too few runs learn."""
        return self._median(self.times)

    @property
    def risk(self) -> Interval:
        """The median final risk."""
        return self._median(self.risks)

    @property
    def reported(self) -> dict[str, Interval]:
        """The median last value of each observable of `Tuning`'s `report=`."""
        return jax.tree.map(self._median, self.reports or {})

    def held_out(
        self, values: Float[ArrayOrList, "rates seeds *shape"]
    ) -> Float[np.ndarray, " seeds *shape"]:
        """Each seed's value at the rate that is best on the other seeds."""
        chosen = self._best_without_each(np.ones((1, self.seeds)))[0]
        return np.asarray(values)[chosen, np.arange(self.seeds)]

    def resample(
        self, values: Float[ArrayOrList, "rates seeds *shape"]
    ) -> Float[np.ndarray, "draws seeds *shape"]:
        """As `dynamics.resample` of `held_out`, with the rates chosen again for each draw."""
        return np.asarray(values)[self.choices(), picks(self.seeds)]

    def medians(self, values: np.ndarray) -> Float[np.ndarray, " draws *shape"]:
        """Draws of the median over the seeds."""
        return np.median(self.resample(values), axis=1)

    def choices(self) -> Int[np.ndarray, "draws seeds"]:
        """The index of the rate at which `resample` reads each entry."""
        # One resample of the seeds chooses, and an independent one is read.
        chosen = self._best_without_each(_choosing_counts(self.seeds))
        return np.take_along_axis(chosen, picks(self.seeds), axis=1)

    def against(self, baseline: "Sweep") -> "Contrast":
        """This optimizer's times and risk relative to those of another, on the same seeds."""
        last = self.record_steps[-1]
        # Final risks compare at any lengths, as at equal seconds. Censored times do not.
        are_cut_alike = last == baseline.record_steps[-1] or np.isinf(self.thresholds).all()
        if self.times.shape[1:] != baseline.times.shape[1:] or not are_cut_alike:
            raise ValueError("A comparison needs equal numbers of seeds, sectors and steps.")
        both = self, baseline
        our_times, their_times = (each.resample(each.times).clip(max=last).mean(1) for each in both)
        delay = interval_of(our_times - their_times, both)

        ours, theirs = (each.medians(each.risks) for each in both)
        with np.errstate(all="ignore"):
            difference = interval_of(ours - theirs, both)
            ratio = interval_of(np.where((ours >= 0) & (theirs >= 0), ours / theirs, np.nan), both)

        status = self.objection.then(baseline.objection)
        mostly_learned = 2 * np.minimum(self.learned, baseline.learned) > self.seeds
        verdicts = tuple(
            _verdict(delay.at(r), "earlier", "later") if status and learned else "no verdict"
            for r, learned in enumerate(mostly_learned)
        )
        verdict = _verdict(difference, "lower", "higher") if status else "no verdict"
        return Contrast(delay, verdicts, ratio, verdict, risk_difference=difference, status=status)

    def _median(self, values: np.ndarray) -> Interval:
        return interval_of(self.medians(values), [self])

    def _best_without_each(
        self, counts: Float[np.ndarray, "draws seeds"]
    ) -> Int[np.ndarray, "draws seeds"]:
        """Entry `(i, s)` is the best rate without seed `s`, if the others count `counts[i]`."""
        if self.seeds == 1:
            return np.full(counts.shape, self.best)
        weighted = self.scores[:, None, :] * counts
        return (weighted.sum(-1, keepdims=True) - weighted).argmin(0)


class Contrast(AbstractResult):
    """One tuned optimizer against another. Each interval is 95%, for its own comparison alone.

    Attributes:
        delay: By sector, the mean of the paired differences in learning time. A run that never
            learns counts as learning at the last step.
        verdicts: By sector, "earlier", "later" or "unresolved". It is "no verdict" unless most runs
            of both optimizers learn the sector.
        risk_ratio: Of the median final risks. It is NaN if one is negative.
        risk_verdict: "lower", "higher" or "unresolved".
        risk_difference: Of the median final risks.
        status: The `objection` to either optimizer. Unless it is ok, every verdict is "no verdict".
    """

    delay: Interval
    verdicts: tuple[str, ...] = eqx.field(static=True)
    risk_ratio: Interval
    risk_verdict: str = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    risk_difference: Interval | None = None
    status: Status = Status.of()


def interval_of(draws: np.ndarray, sweeps: Iterable[Sweep]) -> Interval:
    """From draws that rest on these sweeps. It is unbounded if the seeds of one are all one run."""
    return Interval.of(draws, min(sweep.independent for sweep in sweeps))


@functools.lru_cache(maxsize=4)
def _choosing_counts(seeds: int) -> Float[np.ndarray, "draws seeds"]:
    """How often each seed occurs in the resamples that choose the rate."""
    drawn = picks(seeds, stream=1)
    # Every seed keeps a slight weight, which decides where a resample holds one seed alone.
    counts = np.full(drawn.shape, 1e-3)
    np.add.at(counts, (np.arange(len(drawn))[:, None], drawn), 1)
    return counts


def _verdict(difference: Interval, if_negative: str, if_positive: str) -> str:
    return {-1: if_negative, 0: "unresolved", 1: if_positive}[difference.side()]


def _inf_if_diverged(values: ArrayOrList) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values, np.inf)


def _log_risks(risks: np.ndarray) -> np.ndarray:
    return np.log(risks.clip(np.exp(-_WORST_LOG_RISK), np.exp(_WORST_LOG_RISK)))


def _time_scores(
    times: Float[np.ndarray, "rates seeds counted"], risks: np.ndarray, last_step: int
) -> Float[np.ndarray, "rates seeds"]:
    if not times.shape[-1]:
        raise ValueError('The goal "time" needs a finite threshold. Give one, or goal="risk".')
    never = 2 * max(last_step, 1)
    return np.log(times.clip(1, never)).mean(-1) + _TIE_BREAK * _log_risks(risks)


def _risk_scores(risks: Float[np.ndarray, "rates seeds"]) -> Float[np.ndarray, "rates seeds"]:
    if (risks > 0).all():
        return _log_risks(risks)
    # An error rate can be zero and a log-likelihood negative, and neither has a logarithm.
    ranks = np.searchsorted(np.sort(risks, axis=None), risks) / risks.size
    return np.where(np.isinf(risks), _WORST_LOG_RISK, ranks)
