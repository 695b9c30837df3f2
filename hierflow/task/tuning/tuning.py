"""Tuning an optimizer's rate on a task, and searching over samples, sizes or settings with it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from ..._core.checks import check_choice, check_count, check_key, check_positive
from ..._core.results import Status
from ..._core.sharding import memory_budget
from ..._core.tracing import one_trace
from ...dynamics import SampleThreshold, Sweep, Transfer
from ...dynamics.calling import Observables
from ...dynamics.comparison.factories import Factory, at_rate
from ...dynamics.comparison.sweeps import Goal
from ...dynamics.comparison.transfer import best_rate_draws
from ...dynamics.engine.process import Schedule
from ..evolution import Evolution, Evolving, evolve
from ..method import AbstractMethod, Request
from ..simulate import Simulate
from ..task import Task
from .errors import Curves, Errors, check_errors, observables_for, read_curves
from .matching import matched, unmatched

_STRAGGLERS = 0.2
"""With a smaller share of runs on the other side of a threshold, their median hardly crosses it."""

_OTHER_SEEDS = 2**31 - 1
"""Folded into the key for runs that must not share the tuning's seeds. No run has this index."""

_FEWEST_EXTENSIONS = 6


class Pilot(eqx.Module):
    """A first round of `Tuning`, which drops poor rates after a few runs on seeds of its own.

    Args:
        method: Its runs at every rate.
        keep: This many of the best rates go on to the tuning's own seeds. Intervals include the
            choice among these alone, so keeping one gives the result at that rate.
    """

    method: AbstractMethod = Simulate(4)
    keep: int = eqx.field(static=True, default=2)

    def __check_init__(self) -> None:
        check_count("keep", self.keep)


class _RunsAtRate(NamedTuple):
    rate: np.ndarray
    curves: Curves
    record_steps: Int[np.ndarray, " time"]
    trouble: Status


class Tuning(eqx.Module):
    """What is the same for every optimizer in a comparison. Calling it tunes one on a task.

    All rates share one compiled program, unless the factory needs its rate as a Python number.

    Args:
        steps: The length of every run.
        rates: The rates to try. A row of several numbers is handed to the factory whole.
        thresholds: Only for learning times: an error counts as learned while it is at most this.
            `-inf` leaves one out. `hf.dynamics.SectorCrossings(risk).feature_thresholds` are a
            tenth of the energies of a teacher's sectors.
        key: Fixes the seeds, and so pairs the runs of all optimizers and rates.
        method: Its runs are the seeds.
        errors: What should be small: the name of a record, a list of names, an observable of
            `evolve`, or a dict of observables by name. The risk is the sum of all their entries.
            By default it is the test loss, or the train loss if there are no test data, and
            thresholds refer to it or to the sector errors of a `ThreeLayer`.
        goal: Whether the best rate is that of the earliest learning, "time", or the least final
            "risk". By default it is "time" if there are thresholds.
        extend: While the best rate lies at an end, try up to this many more beyond it.
        pilot: Drops poor rates early, which leaves time for more seeds at the others.
        stride: How often the errors are recorded, and so the resolution of a learning time.
        mesh: Devices that share the seeds.
    """

    steps: int
    rates: Sequence[float] | Float[np.ndarray, " rates *settings"]
    thresholds: Float[ArrayLike, " sectors"] | None = None
    key: PRNGKeyArray = None  # type: ignore[assignment]  # Required, but follows `thresholds`.
    method: AbstractMethod = eqx.field(default=Simulate(), kw_only=True)
    errors: Errors = eqx.field(default=None, kw_only=True)
    goal: Goal | None = eqx.field(default=None, kw_only=True)
    extend: int = eqx.field(default=0, kw_only=True)
    pilot: Pilot | None = eqx.field(default=None, kw_only=True)
    stride: int = eqx.field(default=1, kw_only=True)
    mesh: Mesh | None = eqx.field(default=None, kw_only=True)
    max_bytes: float | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.key is None:
            raise TypeError("Tuning needs a key, as in Tuning(steps, rates, key=key).")
        check_key(self.key)
        rates = np.asarray(self.rates, float)
        if not rates.ndim or not rates.size:
            raise ValueError(f"rates must list at least one rate, but it is {self.rates!r}.")
        if rates.ndim == 1:
            check_positive("rates", rates)
        if check_count("extend", self.extend, 0) and (rates.ndim > 1 or len(set(rates)) < 2):
            raise ValueError("extend continues a list of at least two different rates.")
        check_errors(self.errors)
        check_choice("goal", self.goal, ("time", "risk", None))
        if self.goal == "time" and self.thresholds is None:
            raise ValueError('The goal "time" needs thresholds. Give them, or goal="risk".')

    @one_trace()
    def __call__(self, task: Task, factory: Factory) -> Sweep:
        """Run `factory(rate)`, such as `optax.adam` or `Aids().muon`, at each rate."""
        if self.pilot is None:
            return self._sweep(self._search(task, factory))
        key = jax.random.fold_in(self.key, _OTHER_SEEDS)
        first_round = dataclasses.replace(self, key=key, method=self.pilot.method)
        # Any rate that is kept may win the second round, so all of them must be enclosed.
        pilot = self._sweep(first_round._search(task, factory, enclosed=self.pilot.keep))
        kept = np.sort(_ranking(pilot)[: self.pilot.keep])
        sweep = self._sweep([self._run(task, factory, rate) for rate in pilot.rates[kept]])
        return dataclasses.replace(sweep, pilot=pilot)

    def evolve(
        self,
        task: Task,
        factory: Factory,
        rate: ArrayLike,
        *,
        observables: Observables | None = None,
    ) -> Evolution:
        """The runs at one rate, such as `sweep.rate`, with their models and any `observables`."""
        return evolve(
            task,
            at_rate(factory, rate),
            self.steps,
            key=self.key,
            method=self.method,
            observables={**observables_for(self.errors), **(observables or {})},
            stride=self.stride,
            mesh=self.mesh,
            max_bytes=self.max_bytes,
        )

    def over_samples(
        self, task_of: Callable[[int], Task], factory: Factory, sizes: Sequence[int]
    ) -> SampleThreshold:
        """Search for the number of samples at which each sector is learned.

        The search starts in the middle of `sizes`, and tunes anew at each. It goes up until four
        fifths of the runs learn every sector and the intervals have an upper end, and down until
        at most a fifth learn any.

        Args:
            task_of: The task with a given number of samples.
            factory: The optimizer as a function of its rate.
            sizes: The numbers that may be tried, such as a doubling series.
        """
        if self.thresholds is None:
            raise ValueError("A search over samples needs thresholds, which say what is learned.")
        ordered = _rising(sizes)
        low = high = len(ordered) // 2
        sweeps = {low: self(task_of(ordered[low]), factory)}

        def found() -> SampleThreshold:
            tried = sorted(sweeps)
            return SampleThreshold(np.array(ordered)[tried], tuple(sweeps[i] for i in tried))

        while high + 1 < len(ordered) and not _has_enough_samples(found()):
            high += 1
            sweeps[high] = self(task_of(ordered[high]), factory)
        while low > 0 and _shares_learned(sweeps[low]).max() > _STRAGGLERS:
            low -= 1
            sweeps[low] = self(task_of(ordered[low]), factory)
        return found()

    @one_trace()
    def over_sizes(
        self,
        task_of: Callable[[int], Task],
        factory: Factory,
        sizes: Sequence[int],
        *,
        match: bool = False,
    ) -> Transfer:
        """Tune at each size, to see whether the best rate carries from the smallest to the others.

        At each size the search goes up to six rates beyond `rates`, or `extend` if that is more,
        until the best is enclosed. It then halves the spacing around the best. No pilot is run.

        Args:
            task_of: The task at a size, such as a width or a batch size.
            factory: The optimizer as a function of its rate.
            sizes: Two or more.
            match: Whether each larger size gets the optimizer `matched` to the smallest.
        """
        rates = np.asarray(self.rates, float)
        if rates.ndim > 1 or len(set(rates)) < 2:
            raise ValueError("A search over sizes needs a list of at least two different rates.")
        ordered = _rising(sizes)
        base = task_of(ordered[0])
        sweeps = [self._enclose(base, factory, rates)]
        # Every rate that the smallest size may choose is run at the others too.
        rates = np.union1d(rates, sweeps[0].rates[sweeps[0].choices()])
        for size in ordered[1:]:
            task, best = task_of(size), float(sweeps[0].rate)
            if match:
                key = jax.random.fold_in(self.key, _OTHER_SEEDS)
                own: Factory = matched(factory, base=base, task=task, key=key, rate=best)
            else:
                own = unmatched(factory, task, best)
            sweeps.append(self._enclose(task, own, rates))
        return Transfer(np.array(ordered), tuple(sweeps))

    def refine(
        self, task: Task, factory: Factory, rounds: int
    ) -> Float[np.ndarray, "best settings"]:
        """Search among rows of settings by the cross-entropy method, starting from `rates`.

        Each round runs as many rows as `rates` has, on seeds of its own, and draws the next rows
        around its best quarter. The result is the best quarter of the last round.
        """
        rows = np.asarray(self.rates, float)
        if rows.ndim != 2 or len(rows) < 8:
            raise ValueError(f"rates must hold 8 or more rows of settings, but it is {rows.shape}.")
        spread = rows.std(0)
        for index in range(check_count("rounds", rounds)):
            run_key, draw_key = jax.random.split(jax.random.fold_in(self.key, index))
            sweep = dataclasses.replace(self, rates=rows, key=run_key, pilot=None)(task, factory)
            best = rows[_ranking(sweep)[: len(rows) // 4]]
            # A few rows underestimate the spread, so half of the old one is kept.
            spread = (spread + best.std(0, ddof=1)) / 2
            rows = best.mean(0) + spread * np.asarray(jax.random.normal(draw_key, rows.shape))
        return best

    def check(self, task: Task, factories: Mapping[str, Factory]) -> None:
        """Refuse at once, by its name, an optimizer that cannot train the task. Nothing is run."""
        rate = np.asarray(self.rates, float)[0]
        for name, factory in factories.items():
            try:
                schedule, budget = (
                    Schedule(self.steps, self.stride),
                    memory_budget(self.max_bytes, self.mesh),
                )
                request = Request(task, at_rate(factory, rate), {}, schedule, budget)
                Evolving(request, self.method, self.key, self.mesh)
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                raise ValueError(f"The optimizer {name} cannot train this task: {error}") from error

    def _search(self, task: Task, factory: Factory, enclosed: int = 1) -> list[_RunsAtRate]:
        """The runs at the given rates, and beyond while one of the `enclosed` best is at an end."""
        rates = np.asarray(self.rates, float)
        rates = np.unique(rates) if self.extend else rates
        found = [self._run(task, factory, rate) for rate in rates]
        for _ in range(self.extend):
            leaders = _ranking(self._sweep(found))[:enclosed]
            at_ends = [index for index in leaders if index in (0, len(found) - 1)]
            if not at_ends:
                break
            # The next rate keeps the ratio of the last two.
            if at_ends[0] == 0:
                found.insert(0, self._run(task, factory, found[0].rate ** 2 / found[1].rate))
            else:
                found.append(self._run(task, factory, found[-1].rate ** 2 / found[-2].rate))
        return found

    def _enclose(self, task: Task, factory: Factory, rates: np.ndarray) -> Sweep:
        """A sweep whose best rate lies inside it on every resample, between close neighbours."""
        spacing = np.exp(np.median(np.diff(np.log(np.unique(self.rates)))))
        found = [self._run(task, factory, rate) for rate in np.unique(rates)]
        spare = max(self.extend, _FEWEST_EXTENSIONS)
        while True:
            sweep = self._sweep(found)
            draws, near = best_rate_draws(sweep), sweep.rates[max(sweep.best - 1, 0) :][:3]
            ratios = near[1:] / near[:-1]
            too_low, too_high = np.mean(draws == np.inf), np.mean(draws == 0)
            if spare and too_high > too_low:
                rate, spare = sweep.rates[0] / spacing, spare - 1
            elif spare and too_low:
                rate, spare = sweep.rates[-1] * spacing, spare - 1
            elif ratios.max() > spacing**0.75 and not sweep.at_edge:
                rate = near[ratios.argmax()] * np.sqrt(ratios.max())
            else:
                return sweep
            found.insert(np.searchsorted(sweep.rates, rate), self._run(task, factory, rate))

    def _run(self, task: Task, factory: Factory, rate: np.ndarray) -> _RunsAtRate:
        evolution = self.evolve(task, factory, rate)
        curves = read_curves(self.errors, evolution, timed=self.thresholds is not None)
        # A sweep counts divergence run by run.
        trouble = Status.of() if evolution.status.name == "diverged" else evolution.status
        return _RunsAtRate(rate, curves, evolution.record_steps, trouble)

    def _sweep(self, found: list[_RunsAtRate]) -> Sweep:
        sweep = Sweep.of(
            [each.rate for each in found],
            [each.curves.errors for each in found],
            self.thresholds,
            found[0].record_steps,
            risks=[each.curves.risks for each in found],
            goal=self.goal or ("risk" if self.thresholds is None else "time"),
            names=found[0].curves.names,
        )
        return dataclasses.replace(sweep, statuses=tuple(each.trouble for each in found))


def _rising(sizes: Sequence[int]) -> list[int]:
    ordered = sorted({check_count("Each size", size) for size in sizes})
    if len(ordered) < 2:
        raise ValueError(f"A search needs at least two different sizes, but got {sizes}.")
    return ordered


def _ranking(sweep: Sweep) -> Int[np.ndarray, " rates"]:
    """The indices of the rates, the best first."""
    return np.argsort(sweep.scores.mean(1), kind="stable")


def _has_enough_samples(found: SampleThreshold) -> bool:
    """Whether a larger size would add nothing."""
    largest = found.sweeps[-1]
    is_bounded = np.isfinite(found.samples.high[np.isfinite(largest.thresholds)]).all()
    return bool(is_bounded and _shares_learned(largest).min() >= 1 - _STRAGGLERS)


def _shares_learned(sweep: Sweep) -> np.ndarray:
    return sweep.learned[np.isfinite(sweep.thresholds)] / sweep.seeds
