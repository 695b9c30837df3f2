"""`evolve`, and its result."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from .._core.checks import check_count, is_traced, numpy_for
from .._core.random import as_threefry
from .._core.results import AbstractResult, Estimate, Evidence, Status, earliest
from .._core.sharding import memory_budget
from .._core.tracing import arrays_of, jit_anew, one_trace, with_arrays
from ..dynamics.calling import Observables, check_observables
from ..dynamics.engine.job import Job
from ..dynamics.engine.process import Records, Runs, Schedule, Stride
from ..models import Teacher, ThreeLayer
from .data.base import Examples
from .gaussian import verdicts
from .gaussian.kinks import without_derivative_at_kinks
from .gaussian.measure import Extra, Measure
from .method import AbstractMethod, FinalState, Request
from .observables import SampleMean
from .simulate import Simulate
from .task import Task
from .training import Training

_OPTIONAL_CURVES = ("validation_loss", "test_loss", "overlap", "gram")
_BUILT_IN = ("train_loss", *_OPTIONAL_CURVES, "sector_errors", "effective_samples", "moments")


class Evolving:
    """A call of `evolve`, traced and ready to run. It is no pytree, so no checkpoint stores it."""

    def __init__(
        self,
        request: Request,
        method: AbstractMethod,
        key: PRNGKeyArray,
        mesh: Mesh | None,
        extra: Extra = None,
    ) -> None:
        self.request, self.method, self.key, self.mesh = request, method, key, mesh
        key, process = as_threefry(key), method.prepare(request)
        task, self.measure = request.task, None
        if getattr(process, "reports_moments", False):
            self.measure = Measure.of(request, method, key, extra)
            task = self.measure.task
        runs = Runs(process, eqx.Partial(_start, task, key), method.runs, self.measure)
        self.job = Job(runs, request.schedule, mesh, request.max_bytes)

    def __call__(self, progress: bool = True) -> tuple[Records, FinalState]:
        """The records and the endings of all runs."""
        label = type(self.method).__name__ if progress else None
        return self.job(label, (self.request.task, self.request.optimizer, self.key))

    def again(self, method: AbstractMethod, extra: Extra = None, progress: bool = True) -> Records:
        """The built-in records of another method, or with an `extra`, on the same keys."""
        request = self.request._replace(observables={})
        return Evolving(request, method, self.key, self.mesh, extra)(progress)[0]

    @functools.cached_property
    def step_seconds(self) -> float:
        """Measured once."""
        return self.job.step_seconds()

    @functools.cached_property
    def with_all_sectors(self) -> Records:
        """The records again, with the sector errors that need quadrature."""
        return self.again(self.method, "sectors")


def _start(task: Task, key: PRNGKeyArray, run: Array) -> tuple:
    """A run's start and key do not depend on the method."""
    own = jax.random.fold_in(key, run)
    return *task.draw(jax.random.fold_in(own, 0)), jax.random.fold_in(own, 1)


class Evolution(AbstractResult):
    """The course of training, measured or predicted. Entry `i` is at step `record_steps[i]`.

    Each `Estimate` is a mean over independent runs with its standard error, which is NaN for a
    single run. A run that diverges has NaN from then on, and so has the mean.

    Attributes:
        record_steps: `0..steps`, unless a stride was given.
        train_loss: On the samples of the next step. For a `Dataset` that is its minibatch.
        validation_loss: On a `Dataset`'s validation examples, or `None` without any.
        test_loss: On new inputs, label noise included, or on a `Dataset`'s test examples.
        overlap: `E[h z^T]` on a new Gaussian input, with `h = W x`. Like `gram`, it is `None`
            unless the first layer is narrow or the method has `moments=True`.
        gram: `E[h h^T]`.
        observables: The user's, by name.
        runs: Each run's own curves by name, with the leading axes `(runs, time)`.
        kernels: The two-time kernels, from `dmft.Closure` on reused data.
        status: The first trouble of any run, or that of the method as a whole.
    """

    record_steps: Int[np.ndarray, " time"]
    train_loss: Estimate
    # These can be `None`. With `Any`, a type checker asks for no test where they cannot.
    validation_loss: Estimate | Any
    test_loss: Estimate | Any
    overlap: Estimate | Any
    gram: Estimate | Any
    observables: dict[str, PyTree]
    runs: Records = eqx.field(repr=False)
    kernels: PyTree
    status: Status
    evidence: Evidence = eqx.field(static=True)
    _final: list[np.ndarray] = eqx.field(repr=False)
    _call: Evolving = eqx.field(repr=False, static=True)

    @property
    def task(self) -> Task:
        """The task that was evolved."""
        return self._call.request.task

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Its optimizer."""
        return self._call.request.optimizer

    @property
    def method(self) -> AbstractMethod:
        """Its method."""
        return self._call.method

    @property
    def key(self) -> PRNGKeyArray:
        """The key that fixed all its runs."""
        return self._call.key

    @property
    def steps(self) -> int:
        """Its number of updates."""
        return self._call.request.steps

    @property
    def step_seconds(self) -> float:
        """The time of one step of one run, without compiling or records. Its first use measures it.

        It is the least of three timings of fifty steps or more, with the run alone on its device.
        """
        return self._call.step_seconds

    @property
    def diverged(self) -> Bool[np.ndarray, " runs"]:
        """Which runs reached a value that is not finite."""
        return _lost(self._call.request, self.runs)[:, -1]

    @property
    def sector_errors(self) -> Estimate | None:
        """`E_0 .. E_4` of a `ThreeLayer`, in white coordinates, or `None` for another task.

        With `he2` links they are exact, and also in `runs`. Other links need quadrature, as in
        `PopulationRisk`, so the first use of this property repeats the runs to compute them.
        """
        if type(self.task.parameters) is not ThreeLayer or self._call.measure is None:
            return None
        runs = self.runs if "sector_errors" in self.runs else self._call.with_all_sectors
        return _estimate(runs["sector_errors"])

    def model(self, run: int = 0, step: int | None = None) -> PyTree:
        """One run's model, of the user's own type, at the end or replayed to `step`.

        From `Limit` it is the first copy. From a closure it is a model with the solve's overlap,
        Gram matrix and head. A run that has diverged by then is refused.
        """
        if self.method.is_mean:
            raise ValueError(f"{type(self.method).__name__} gives a mean over runs, and no model.")
        run, step = self._checked(run, step)
        job = self._call.job
        ending = with_arrays(job.ending_shapes, [jnp.asarray(leaf[run]) for leaf in self._final])
        if step < self.steps:
            ending = job.ending(job.state(run, step))
        fixed = job.start(run)[1].fixed if ending.fixed is None else ending.fixed
        return self.task.rebuild_of(fixed)(ending.parameters)

    def teacher(self, run: int = 0) -> Teacher:
        """One run's teacher, whose `basis` the run drew if the task has a random frame."""
        if self.task.teacher is None:
            raise ValueError("Only a task on hf.Gaussian data has a teacher.")
        frame = self._call.job.start(self._checked(run, 0)[0])[1].frame
        return self.task.data.in_frame(frame).teacher

    def training_samples(self, run: int = 0, step: int | None = None) -> Examples:
        """`(x, y)` on which a run of `Simulate` trains at `step`, before a minibatch is picked.

        A lazy matrix is completed with new draws where training never looked. For the population
        risk and for lazy fresh batches, these are new samples.
        """
        run, step = self._checked(run, step)
        process = self._call.job.process
        if not isinstance(process, Training) or process.copies > 1:
            name = type(self.method).__name__
            raise ValueError(f"{name} has no samples of one run. Evolve with hf.Simulate().")
        # Only a lazy matrix learns anything about its samples from the steps.
        state = self._call.job.state(run, 0 if process.source.dense else step)
        return jit_anew(Training.examples)(process, state, jnp.int32(step))

    def replay(self, run: int = 0, step: int | None = None) -> tuple[Any, PyTree]:
        """The method's process and its whole state for one run at `step`. Instruments use this."""
        return self._call.job.process, self._call.job.state(*self._checked(run, step))

    def _checked(self, run: int, step: int | None) -> tuple[int, int]:
        """Refuse a run or a step that does not exist, or one after the run diverged."""
        runs, last = self.method.runs, self._call.request.steps
        run = check_count("run", run, 0)
        step = last if step is None else check_count("step", step, 0)
        if run >= runs or step > last:
            raise ValueError(
                f"There are the runs 0 to {runs - 1} and the steps 0 to {last}, but run {run} at "
                f"step {step} was asked for."
            )
        next_record = np.searchsorted(self.record_steps, step)
        if step and _lost(self._call.request, self.runs)[run, next_record]:
            raise ValueError(f"Run {run} had diverged by step {self.record_steps[next_record]}.")
        return run, step


@one_trace()
def evolve(
    task: Task,
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    key: PRNGKeyArray,
    method: AbstractMethod | None = None,
    observables: Observables | None = None,
    stride: Stride = 1,
    mesh: Mesh | None = None,
    max_bytes: float | None = None,
    progress: bool = True,
) -> Evolution:
    """Train the task's model with any Optax optimizer, in simulation or in theory.

    Within `Study.stage` a long call stores its progress, and a resumed study continues it. Under
    `jax.jit`, `vmap` or `grad` it is one loop with traced curves, so a function that returns one of
    them can be differentiated, for instance in the learning rate.

    Args:
        task: The problem.
        optimizer: It sees the model's own parameters and gradients, unchanged and unscaled.
        steps: The number of updates, possibly zero.
        key: Fixes all runs. Run `i` has the same start and frame under every method and optimizer.
        method: `Simulate()`, the default, `Limit()`, `dmft.Closure()` or `dmft.ClosureFlow()`.
        observables: By name, a `SampleMean` such as an accuracy, or a function of the model. A
            function may name the keywords `step`, `key` and `teacher`; under `Simulate` and `Limit`
            also `gradient`, `update` and `optimizer_state`; and under `Simulate` `batch` (the
            training samples), `objective` (a model's loss on them) and `point`.
        stride: Record every `stride` steps, or with "log" twenty times a decade; and the last.
        mesh: Devices that share the runs. The result depends on them only through rounding.
        max_bytes: A request that would need more memory on one device is refused before any work.
            By default it is an accelerator's memory, or half of the machine's for a CPU.
        progress: Whether a call that has lasted ten seconds shows its progress.
    """
    method = Simulate() if method is None else method
    if not isinstance(task, Task):
        raise TypeError(f"task must be a hf.Task, but it is a {type(task).__name__}.")
    if not isinstance(method, AbstractMethod):
        raise TypeError(f"method must be like hf.Simulate() or hf.Limit(), but it is {method!r}.")
    observables = check_observables(observables, _BUILT_IN)
    schedule = Schedule(check_count("steps", steps, 0), stride)
    request = Request(task, optimizer, observables, schedule, memory_budget(max_bytes, mesh))
    call = Evolving(request, method, key, mesh)
    for name in sorted({"train_loss", *observables} - set(call.job.record_shapes)):
        if isinstance(mean := observables.get(name), SampleMean):
            raise ValueError(
                f'A SampleMean needs hf.Dataset(..., {mean.samples}=), or samples="training".'
            )
        raise ValueError(f"{type(method).__name__} does not record {name!r}.")
    runs, ending = call(progress)
    if call.measure is not None:
        sampled = functools.partial(call.again, method, "sampled loss")
        runs = call.measure.mend_small_losses(runs, task, sampled)
    if is_traced(runs) and (method.evidence is Evidence.CONJECTURE or task.data.is_population):
        runs = without_derivative_at_kinks(task, runs)

    diverged = verdicts.first_failure("diverged", _lost(request, runs).any(0), request.record_steps)
    judged = method.judge(request, runs, functools.partial(call.again, progress=progress))
    status = earliest(diverged, judged, ending.status)
    runs.pop("effective_samples", None)
    return Evolution(
        request.record_steps,
        _estimate(runs["train_loss"]),
        **{name: _estimate(runs[name]) if name in runs else None for name in _OPTIONAL_CURVES},
        observables={name: jax.tree.map(_estimate, runs[name]) for name in observables},
        runs=runs,
        kernels=method.kernels(request, ending.extras),
        status=status,
        evidence=method.evidence_on(task),
        _final=arrays_of(ending),
        _call=call,
    )


def _lost(request: Request, runs: Records) -> Bool[np.ndarray, "runs time"]:
    """Where a run has diverged. A batch that the optimizer skips spoils only its train loss."""
    xp, names = numpy_for(runs), {"train_loss", "validation_loss", "test_loss"} & set(runs)
    # Asking the optimizer costs a trace, which finite records do not need.
    is_spoiled = is_traced(runs) or not np.isfinite(runs["train_loss"]).all()
    if len(names) > 1 and is_spoiled and request.optimizer_traits.skips_bad_batches:
        names.remove("train_loss")
    return functools.reduce(xp.logical_or, [~xp.isfinite(runs[name]) for name in names])


def _estimate(values: np.ndarray | Array) -> Estimate:
    """The mean over runs and its standard error, in the type of the values."""
    if is_traced(values):
        return Estimate(values.mean(0), values.std(0, ddof=1) / len(values) ** 0.5)
    values = np.asarray(values)
    # One run at a time, since all of them in float64 would take several times the records.
    with np.errstate(all="ignore"):
        mean = values.mean(0, dtype=np.result_type(values, float))
        squares = sum(np.abs(run - mean) ** 2 for run in values)
        error = np.sqrt(squares / np.float64(len(values) * (len(values) - 1)))
        return Estimate(mean.astype(values.dtype), error.astype(values.real.dtype))
