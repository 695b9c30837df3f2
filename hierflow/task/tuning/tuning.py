"""Tuning an optimizer on a task, and searching over budgets, samples or sizes with it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray

from ..._core.checks import ArrayOrList, check_choice, check_count, check_key, check_positive
from ..._core.sharding import memory_budget
from ..._core.stepping import Stepper, schedules
from ..._core.tracing import one_trace
from ...dynamics import SampleThreshold, ScalingLaw, Sweep, Transfer
from ...dynamics.calling import Observables
from ...dynamics.comparison.aids import PerRow
from ...dynamics.comparison.factories import Factory, at_rate, built, names_steps, with_steps
from ...dynamics.comparison.sweeps import Goal
from ...dynamics.comparison.transfer import best_rate_draws
from ...dynamics.engine.job import Job
from ...dynamics.engine.process import Schedule, Stride
from ..evolution import Evolution, Evolving, evolve
from ..method import AbstractMethod, Request
from ..simulate import Simulate
from ..task import Task
from .errors import Errors, check_errors, observables_for, on_validation, reported
from .matching import matched, unmatched
from .search import MOST_EXTENSIONS, Axis, Choices, Point, Search
from .trials import Trials

_STRAGGLERS = 0.2
"""With a smaller share of runs on the other side of a threshold, their median hardly crosses it."""

# Folded into the key for runs that must not share the tuning's seeds, and for the validation set.
# No run has these indices.
_OTHER_SEEDS, _SPLIT = 2**31 - 1, 2**31 - 2

_FEWEST_EXTENSIONS = 6
_RECORDS = 25
_TIMED_ROUNDS = 7


class Pilot(eqx.Module):
    """A first round of `Tuning`, which searches with a few runs on seeds of its own.

    Args:
        method: Its runs at every setting.
        keep: This many of the best go on to the tuning's own seeds. Intervals include the choice
            among these alone, so keeping one gives the result at that setting.
    """

    method: AbstractMethod = Simulate(4)
    keep: int = eqx.field(static=True, default=2)

    def __check_init__(self) -> None:
        check_count("keep", self.keep)


class Tuning(eqx.Module):
    """What is the same for every optimizer in a comparison. Calling it tunes one on a task.

    Where all runs share a test set, settings are chosen on the validation set and results are read
    on the test set. Without a validation set, the search holds out a tenth of the training
    examples. All settings share one compiled program, unless the factory needs Python numbers.

    Args:
        steps: The length of every run. A factory that names `steps` gets it.
        rates: The settings. A dict gives the factory's keywords: a list of numbers starts a
            geometric series, which `Bounded` limits; `Choices` lists all that is allowed; and one
            value is fixed. A list alone is the rate. Rows of numbers are candidates, each of which
            is handed to the factory whole.
        thresholds: Only for learning times: an error counts as learned while it is at most this.
            `-inf` leaves one out. `hf.dynamics.SectorCrossings(risk).feature_thresholds` are a
            tenth of the energies of a teacher's sectors.
        key: Fixes the seeds, and so pairs the runs of all optimizers and settings.
        method: Its runs are the seeds.
        errors: What should be small: the name of a record, a list of names, an observable of
            `evolve`, or a dict of observables by name. The risk is the sum of all their entries.
            By default it is the test loss, or the train loss if there are no test data, and
            thresholds refer to it or to the sector errors of a `ThreeLayer`.
        report: Further observables by name, such as an accuracy, whose last values become
            `Sweep.reported`. A plain `function(output, label)` is averaged over the test examples.
        goal: Whether the best setting is that of the earliest learning, "time", or the least final
            "risk". By default it is "time" if there are thresholds.
        extend: The most values that a series gains beyond its ends. By default it grows until the
            best is enclosed or the loss is flat, by at most twenty.
        pilot: Searches on few seeds, which leaves time for more at the best settings.
        stride: How often the errors are recorded, and so the resolution of a learning time. By
            default at every step, or 25 times for named settings without thresholds.
        mesh: Devices that share the seeds.
        max_bytes: As in `evolve`.
    """

    steps: int
    rates: Mapping[str, Any] | Sequence[float] | Float[np.ndarray, " rates *settings"]
    thresholds: Float[ArrayOrList, " sectors"] | None = None
    key: PRNGKeyArray = None  # type: ignore[assignment]  # Required, but follows `thresholds`.
    method: AbstractMethod = eqx.field(default=Simulate(), kw_only=True)
    errors: Errors = eqx.field(default=None, kw_only=True)
    report: Observables | None = eqx.field(default=None, kw_only=True)
    goal: Goal | None = eqx.field(default=None, kw_only=True)
    extend: int | None = eqx.field(default=None, kw_only=True)
    pilot: Pilot | None = eqx.field(default=None, kw_only=True)
    stride: Stride | None = eqx.field(default=None, kw_only=True)
    mesh: Mesh | None = eqx.field(default=None, kw_only=True)
    max_bytes: float | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.key is None:
            raise TypeError("Tuning needs a key, as in Tuning(steps, rates, key=key).")
        check_key(self.key)
        if self.extend is not None:
            check_count("extend", self.extend, 0)
        if not any(axis.bounds for axis in self._axes()) and self.extend:
            raise ValueError("extend continues a list of at least two different rates.")
        check_errors(self.errors)
        check_choice("goal", self.goal, ("time", "risk", None))
        if self.goal == "time" and self.thresholds is None:
            raise ValueError('The goal "time" needs thresholds. Give them, or goal="risk".')

    def __call__(self, task: Task, factory: Factory) -> Sweep:
        """Search for the best settings of `factory`, such as `optax.adamw` or `Aids().muon`."""
        return self._tuned(task, factory, self._axes(), None)[0]

    def evolve(
        self,
        task: Task,
        factory: Factory,
        rate: ArrayOrList | Mapping[str, Any],
        *,
        observables: Observables | None = None,
    ) -> Evolution:
        """The runs at `sweep.settings` or at one rate, with their models and any `observables`.

        They train on all of the task's training examples, even if the search held some out.
        """
        if isinstance(self.rates, Mapping) and not isinstance(rate, Mapping):
            raise TypeError(
                f"These settings have names, so give a dict such as sweep.settings, not {rate!r}."
            )
        recorded = {**observables_for(self.errors), **reported(self.report), **(observables or {})}
        return evolve(
            task,
            self._optimizer(factory, rate),
            self.steps,
            key=self.key,
            method=self.method,
            observables=recorded,
            stride=self._stride,
            mesh=self.mesh,
            max_bytes=self.max_bytes,
        )

    def over_budgets(
        self, task: Task, factory: Factory, budgets: Sequence[int], *, floor: float | None = None
    ) -> ScalingLaw:
        """Tune at each number of steps, starting from the best settings of the one before.

        Args:
            task: The same at every budget.
            factory: If it has a schedule, it must name `steps`, so that each run completes it.
            budgets: Two or more numbers of steps, which take the place of `steps`.
            floor: The risk that no budget removes. Without it the exponent is only a local slope.
        """
        ordered, axes = _rising(budgets), self._axes()
        setting = self._setting(tuple(axis.values[0] for axis in axes))
        optimizers = (Stepper(built(with_steps(factory, steps), setting)) for steps in ordered[:2])
        short, long = (
            schedules(eqx.filter_eval_shape(x.init, task.parameters)) for x in optimizers
        )
        # A schedule that does not tell its length is trusted if the factory is told the budget.
        if (short & long) - ({None} if names_steps(factory) else set()):
            raise ValueError(
                "This optimizer has the same schedule at every budget, so most runs would stop in "
                "the middle of it. Let the factory name steps, as in lambda rate, steps: "
                "hf.dynamics.Aids(decay_steps=steps).adam(rate)."
            )
        sweeps, best = [], None
        for steps in ordered:
            sweep, best = dataclasses.replace(self, steps=steps)._tuned(task, factory, axes, best)
            sweeps.append(sweep)
            for axis, first in zip(axes, self._axes()):  # Each budget may extend them anew.
                axis.spare = first.spare
        return ScalingLaw(np.array(ordered), tuple(sweeps), floor)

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
        if isinstance(self.rates, Mapping) or np.ndim(self.rates) > 1 or len(set(self.rates)) < 2:
            raise ValueError("A search over sizes needs a list of at least two different rates.")
        ordered, rates = _rising(sizes), np.asarray(self.rates, float)
        factory, base = with_steps(factory, self.steps), task_of(ordered[0])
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
        rows = np.asarray(() if isinstance(self.rates, Mapping) else self.rates, float)
        if rows.ndim != 2 or len(rows) < 8:
            raise ValueError(f"rates must hold 8 or more rows of settings, but it is {rows.shape}.")
        spread = rows.std(0)
        for index in range(check_count("rounds", rounds)):
            run_key, draw_key = jax.random.split(jax.random.fold_in(self.key, index))
            sweep = dataclasses.replace(self, rates=rows, key=run_key, pilot=None)(task, factory)
            best = rows[np.argsort(sweep.scores.mean(1), kind="stable")[: len(rows) // 4]]
            # A few rows underestimate the spread, so half of the old one is kept.
            spread = (spread + best.std(0, ddof=1)) / 2
            rows = best.mean(0) + spread * np.asarray(jax.random.normal(draw_key, rows.shape))
        return best

    @one_trace()
    def check(self, task: Task, factories: Mapping[str, Factory]) -> None:
        """Refuse at once, by its name, an optimizer that cannot train the task. Nothing is run."""
        setting = self._setting(tuple(axis.values[-1] for axis in self._axes()))
        for name, factory in factories.items():
            try:
                self._job(task, factory, setting)
            except (TypeError, ValueError, AttributeError, KeyError) as error:
                raise ValueError(f"The optimizer {name} cannot train this task: {error}") from error

    @one_trace()
    def timed(
        self, task: Task, factories: Mapping[str, Factory], sweeps: Mapping[str, Sweep]
    ) -> dict[str, Sweep]:
        """The sweeps, with `step_seconds` measured again in turn, so that they can be compared.

        A machine's speed can drift by a third between two searches. Here it is alike for all.
        """
        jobs = [self._job(task, factories[name], sweep.settings) for name, sweep in sweeps.items()]
        rounds = np.array([[job.step_seconds() for job in jobs] for _ in range(_TIMED_ROUNDS)])
        pace = rounds.mean(1, keepdims=True)  # Of the machine, in each round.
        seconds = np.median(rounds / pace, axis=0) * np.median(pace)
        pairs = zip(sweeps.items(), seconds.tolist())
        return {name: dataclasses.replace(sweep, step_seconds=x) for (name, sweep), x in pairs}

    def _job(self, task: Task, factory: Factory, setting: Any) -> Job:
        """The runs at one setting, traced and not yet run."""
        schedule = Schedule(self.steps, self._stride)
        budget = memory_budget(self.max_bytes, self.mesh)
        request = Request(task, self._optimizer(factory, setting), {}, schedule, budget)
        return Evolving(request, self.method, self.key, self.mesh).job

    def _optimizer(self, factory: Factory, setting: Any) -> optax.GradientTransformation:
        if isinstance(setting, Mapping) and not isinstance(self.rates, Mapping):
            setting = np.reshape(list(setting.values()), np.shape(self.rates)[1:])
        return at_rate(with_steps(factory, self.steps), setting)

    @property
    def _stride(self) -> Stride:
        if self.stride is not None:
            return self.stride
        is_for_curves = isinstance(self.rates, Mapping) and self.thresholds is None
        return max(1, self.steps // _RECORDS) if is_for_curves else 1

    def _axes(self) -> list[Axis]:
        """One for each named setting, or one for a list of rates or of rows."""
        spare = MOST_EXTENSIONS if self.extend is None else self.extend
        if isinstance(self.rates, Mapping) and self.rates:
            return [Axis.of(name, given, spare) for name, given in self.rates.items()]
        rates = np.asarray(() if isinstance(self.rates, Mapping) else self.rates, float)
        if not rates.ndim or not rates.size:
            raise ValueError(f"rates must list at least one rate, but it is {self.rates!r}.")
        if rates.ndim > 1:
            return [Axis.of("row", Choices(range(len(rates))), 0)]
        check_positive("rates", rates)
        return [Axis.of("learning_rate", rates, spare)]

    def _setting(self, point: Point) -> Any:
        """What the factory gets at a point of the search."""
        if isinstance(self.rates, Mapping):
            return dict(zip(self.rates, point))
        rates = np.asarray(self.rates, float)
        return rates[point[0]].tolist() if rates.ndim > 1 else point[0]

    def _trials(self, task: Task, factory: Factory, split_key: PRNGKeyArray) -> Trials:
        key = jax.random.fold_in(split_key, _SPLIT)
        task, observables = on_validation(self.errors, task, key)
        evolve_at = functools.partial(self.evolve, task, factory, observables=observables)
        goal = self.goal or ("risk" if self.thresholds is None else "time")
        return Trials(evolve_at, self.errors, tuple(self.report or ()), self.thresholds, goal)

    @one_trace()
    def _tuned(
        self, task: Task, factory: Factory, axes: list[Axis], start: Point | None
    ) -> tuple[Sweep, Point]:
        """The sweep, and its best point."""
        trials = searched = self._trials(task, factory, self.key)
        if self.pilot is not None:
            other_key = jax.random.fold_in(self.key, _OTHER_SEEDS)
            piloting = dataclasses.replace(self, key=other_key, method=self.pilot.method)
            searched = piloting._trials(task, factory, self.key)

        def sweep_of(trials: Trials, points: list[Point]) -> Sweep:
            return trials.sweep([self._setting(point) for point in points])

        leaders = 1 if self.pilot is None else self.pilot.keep
        search = Search(axes, lambda points: sweep_of(searched, points).scores, leaders)
        search.run(start)
        points, pilot = search.points, None
        if self.pilot is not None:
            pilot = sweep_of(searched, points)
            points = [point for point in points if point in search.ranked[:leaders]]
        sweep = sweep_of(trials, points)
        best = trials.at(self._setting(points[sweep.best]))
        setting = np.asarray(best.setting) if isinstance(best.setting, list) else best.setting
        found: dict = {
            "pilot": pilot,
            "edges": search.edges(points[sweep.best]),
            # A lazy matrix is no real cost, so its time is not worth a program of its own.
            "step_seconds": best.job.step_seconds(alone=not task.data.has_first_layer),
            "per_row": isinstance(built(with_steps(factory, self.steps), setting), PerRow),
        }
        return dataclasses.replace(sweep, **found), points[sweep.best]

    def _enclose(self, task: Task, factory: Factory, rates: np.ndarray) -> Sweep:
        """A sweep whose best rate lies inside it on every resample, between close neighbours."""
        spacing = np.exp(np.median(np.diff(np.log(np.unique(np.asarray(self.rates))))))
        trials, tried = self._trials(task, factory, self.key), np.unique(rates).tolist()
        spare = max(self.extend or 0, _FEWEST_EXTENSIONS)
        while True:
            sweep = trials.sweep(tried)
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
            tried = sorted([*tried, float(rate)])


def _rising(sizes: Sequence[int]) -> list[int]:
    ordered = sorted({check_count("Each size", size) for size in sizes})
    if len(ordered) < 2:
        raise ValueError(f"A search needs at least two different sizes, but got {sizes}.")
    return ordered


def _has_enough_samples(found: SampleThreshold) -> bool:
    """Whether a larger size would add nothing."""
    largest = found.sweeps[-1]
    is_bounded = np.isfinite(found.samples.high[np.isfinite(largest.thresholds)]).all()
    return bool(is_bounded and _shares_learned(largest).min() >= 1 - _STRAGGLERS)


def _shares_learned(sweep: Sweep) -> np.ndarray:
    return sweep.learned[np.isfinite(sweep.thresholds)] / sweep.seeds
