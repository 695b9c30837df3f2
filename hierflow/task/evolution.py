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

from .._core.checks import MAX_BYTES, check_count, check_key, check_positive, is_traced, numpy_for
from .._core.results import AbstractResult, Estimate, Evidence, Status, earliest
from ..dynamics.calling import check_observables
from ..models import Teacher, ThreeLayer
from .data.base import Dataset, Examples
from .gaussian import verdicts
from .gaussian.kinks import without_derivative_at_kinks
from .gaussian.measure import NAMES
from .job import Job
from .method import AbstractMethod, AbstractProcess, Observables, Records, Request
from .observables import means_over
from .simulate import Simulate
from .task import Task
from .training import Training

_OPTIONAL_CURVES = ("test_loss", "overlap", "gram")


class Evolution(AbstractResult):
    """The course of training, measured or predicted. Entry `i` is at step `record_steps[i]`.

    Each `Estimate` is a mean over independent runs with its standard error, which is NaN for a
    single run. A run that diverges has NaN from then on, and so has the mean.

    Attributes:
        record_steps: `0..steps`, unless a stride was given.
        train_loss: On the samples of the next step. For a `Dataset` that is its minibatch.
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
    test_loss: Estimate | Any
    overlap: Estimate | Any
    gram: Estimate | Any
    observables: dict[str, PyTree]
    runs: Records = eqx.field(repr=False)
    kernels: PyTree
    status: Status
    evidence: Evidence = eqx.field(static=True)
    _final: list[np.ndarray] = eqx.field(repr=False)
    _job: Job = eqx.field(repr=False, static=True)

    @property
    def task(self) -> Task:
        """The task that was evolved."""
        return self._job.request.task

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Its optimizer."""
        return self._job.request.optimizer

    @property
    def method(self) -> AbstractMethod:
        """Its method."""
        return self._job.method

    @property
    def key(self) -> PRNGKeyArray:
        """The key that fixed all its runs."""
        return self._job.key

    @property
    def steps(self) -> int:
        """Its number of updates."""
        return self._job.request.steps

    @property
    def diverged(self) -> Bool[np.ndarray, " runs"]:
        """Which runs reached a value that is not finite."""
        return _lost(self._job.request, self.runs)[:, -1]

    @property
    def sector_errors(self) -> Estimate | None:
        """`E_0 .. E_4` of a `ThreeLayer`, in white coordinates, or `None` for another task.

        With `he2` links they are exact, and also in `runs`. Other links need quadrature, as in
        `PopulationRisk`, so the first use of this property repeats the runs to compute them.
        """
        if type(self.task.parameters) is not ThreeLayer or not self._job.process.reports_moments:
            return None
        runs = self.runs if "sector_errors" in self.runs else self._job.with_all_sectors
        return _estimate(runs["sector_errors"])

    def model(self, run: int = 0, step: int | None = None) -> PyTree:
        """One run's model, of the user's own type, at the end or replayed to `step`.

        From `Limit` it is the first copy. From a closure it is a model with the solve's overlap,
        Gram matrix and head. A run that has diverged by then is refused.
        """
        run, step = self._checked(run, step)
        job, structure = self._job, jax.tree.structure(self.task.parameters)
        parameters = jax.tree.unflatten(structure, [jnp.asarray(leaf[run]) for leaf in self._final])
        if step < job.request.steps:
            parameters = job.process.end(job.state(run, step)).parameters
        return self.task.rebuild_of(job.instance(run).fixed)(parameters)

    def teacher(self, run: int = 0) -> Teacher:
        """One run's teacher, whose `basis` the run drew if the task has a random frame."""
        teacher = self.task.teacher_of(self._job.instance(self._checked(run, 0)[0]))
        if teacher is None:
            raise ValueError("Only a task on hf.Gaussian data has a teacher.")
        return teacher

    def training_samples(self, run: int = 0, step: int | None = None) -> Examples:
        """`(x, y)` on which a run of `Simulate` trains at `step`, before a minibatch is picked.

        A lazy matrix is completed with new draws where training never looked. For the population
        risk and for lazy fresh batches, these are new samples.
        """
        run, step = self._checked(run, step)
        process = self._job.process
        if not isinstance(process, Training) or process.copies > 1:
            name = type(self.method).__name__
            raise ValueError(f"{name} has no samples of one run. Evolve with hf.Simulate().")
        if isinstance(self.task.data, Dataset):
            return Examples(self.task.data.x, self.task.data.y)
        # Only a lazy matrix learns anything about its samples from the steps.
        state = self._job.state(run, 0 if process.source.dense else step)
        return eqx.filter_jit(Training.examples)(process, state, jnp.int32(step))

    def replay(self, run: int = 0, step: int | None = None) -> tuple[AbstractProcess, PyTree]:
        """The method's process and its whole state for one run at `step`. Instruments use this."""
        return self._job.process, self._job.state(*self._checked(run, step))

    def _checked(self, run: int, step: int | None) -> tuple[int, int]:
        """Refuse a run or a step that does not exist, or one after the run diverged."""
        runs, last = self.method.runs, self._job.request.steps
        run = check_count("run", run, 0)
        step = last if step is None else check_count("step", step, 0)
        if run >= runs or step > last:
            raise ValueError(
                f"There are the runs 0 to {runs - 1} and the steps 0 to {last}, but run {run} at "
                f"step {step} was asked for."
            )
        next_record = np.searchsorted(self.record_steps, step)
        if step and _lost(self._job.request, self.runs)[run, next_record]:
            raise ValueError(f"Run {run} had diverged by step {self.record_steps[next_record]}.")
        return run, step


def evolve(
    task: Task,
    optimizer: optax.GradientTransformation,
    steps: int,
    *,
    key: PRNGKeyArray,
    method: AbstractMethod | None = None,
    observables: Observables | None = None,
    stride: int = 1,
    mesh: Mesh | None = None,
    max_bytes: float = MAX_BYTES,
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
            function may name the keywords `step` and `teacher`; under `Simulate` and `Limit` also
            `gradient`, `update` and `optimizer_state`; and under `Simulate` `batch` (the training
            samples), `objective` (a model's loss on them) and `point`.
        stride: Record every `stride` steps, and the last.
        mesh: Devices that share the runs. The result depends on them only through rounding.
        max_bytes: A request that would need more memory on one device is refused before any work.
        progress: Whether a call that has lasted ten seconds shows its progress.
    """
    method = Simulate() if method is None else method
    if not isinstance(task, Task):
        raise TypeError(f"task must be a hf.Task, but it is a {type(task).__name__}.")
    if not isinstance(method, AbstractMethod):
        raise TypeError(f"method must be like hf.Simulate() or hf.Limit(), but it is {method!r}.")
    observables = check_observables(observables, NAMES)
    if (
        isinstance(task.data, Dataset)
        and not task.data.held_out
        and means_over(observables, "test")
    ):
        raise ValueError('A SampleMean needs hf.Dataset(..., test=), or samples="training".')
    check_key(key)
    check_positive("max_bytes", max_bytes)
    steps, stride = check_count("steps", steps, 0), check_count("stride", stride)
    request = Request(task, optimizer, observables, steps, stride, max_bytes)
    job = Job(request, method, key, mesh)
    runs, ending = job(progress)
    runs = job.mend_small_losses(runs)
    if is_traced(runs) and (method.evidence is Evidence.CONJECTURE or task.data.samples is None):
        runs = without_derivative_at_kinks(task, runs)

    def rerun(other: AbstractMethod) -> Records:
        return Job(request._replace(observables={}), other, key, mesh)(progress)[0]

    diverged = verdicts.first_failure("diverged", _lost(request, runs).any(0), request.record_steps)
    status = earliest(diverged, method.judge(request, runs, rerun), ending.status)
    del runs["effective_samples"]
    return Evolution(
        request.record_steps,
        train_loss=_estimate(runs["train_loss"]),
        **{name: _estimate(runs[name]) if name in runs else None for name in _OPTIONAL_CURVES},
        observables={name: jax.tree.map(_estimate, runs[name]) for name in observables},
        runs=runs,
        kernels=method.kernels(request, ending.extras),
        status=status,
        evidence=method.evidence,
        _final=jax.tree.leaves(ending.parameters),
        _job=job,
    )


def _lost(request: Request, runs: Records) -> Bool[np.ndarray, "runs time"]:
    """Where a run has diverged. A batch that the optimizer skips spoils only its train loss."""
    xp, names = numpy_for(runs), {"train_loss", "test_loss"} & set(runs)
    if "test_loss" in names and request.optimizer_traits.skips_bad_batches:
        names = {"test_loss"}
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
