"""Discrete training of one model or an ensemble, with any Optax optimizer."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from .._core.checks import check_count, check_finite, check_key, is_traced, leading_size, numpy_for
from .._core.parameters import split_parameters, tied_like
from .._core.patterns import Selection
from .._core.random import as_threefry
from .._core.results import AbstractResult, Evidence, Status
from .._core.sharding import memory_budget
from .._core.stepping import averages
from .._core.tracing import one_trace
from .calling import Objective, Observables, check_observables
from .engine.job import Job
from .engine.process import Runs, Schedule, Stride
from .minimising import Minimising, Start
from .objectives import FixedData

_MOST_SKIPPED_AT_END = 5
"""A run whose optimizer skipped this many of its last batches is stuck, not unlucky."""


class Run(AbstractResult):
    """A finished stretch of training. For an ensemble, arrays have the runs on axis 0.

    Attributes:
        model: The last model whose loss and parameters were finite. A schedule-free optimizer and
            lookahead are scored, observed and returned at their evaluation weights.
        records: `records["loss"][t]` is the objective after `t` steps, for every `t`. Each
            observable is stored under its name, at `record_steps`. From the step of a divergence
            on, floating records are NaN.
        record_steps: The multiples of the stride, and the last step.
        status: "diverged" with the first step that was not finite, or a failure that the
            optimizer's state reports.
        optimizer_state: With `key` and `iterate`, what `resume=` needs to continue.
        iterate: The parameters at which the next gradient is taken, if not those of `model`.
    """

    model: PyTree
    records: dict[str, PyTree]
    record_steps: Int[Array, " records"]
    status: Status
    optimizer_state: PyTree = eqx.field(repr=False)
    key: Array | None = eqx.field(repr=False)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    iterate: PyTree = eqx.field(repr=False, default=None)

    @property
    def steps(self) -> int:
        """The number of steps so far."""
        return self.records["loss"].shape[-1] - 1


def train(
    model: PyTree,
    objective: Objective,
    optimizer: Any,
    steps: int,
    *,
    key: Array | None = None,
    observables: Observables | None = None,
    stride: Stride = 1,
    trainable: Selection = None,
    resume: Run | None = None,
    max_bytes: float | None = None,
) -> Run:
    """Minimise `objective(model)` step by step. `jit`, `vmap` and `grad` can wrap the call.

    Args:
        model: Any pytree: an Equinox or Flax NNX module, or a Linen parameter dictionary.
        objective: Maps the model to a scalar, and may name the keywords `key` and `step`. Whatever
            it changes in place, or returns as `(loss, model)`, passes to the next step.
        optimizer: Any Optax transformation. One that takes extra arguments is given `value`,
            `grad`, `value_fn`, `grad_fn` and `obj_fn`, all on the current batch.
        steps: How many steps to take.
        key: At step `t` the objective gets `key=jax.random.fold_in(key, t)`. It also gives a
            noisy optimizer noise of its own.
        observables: Functions of the model by name. Each may also name the keywords `step`,
            `key`, `gradient`, `update` (the one about to be applied), `optimizer_state`,
            `objective`, `point`, `batch` and `teacher`, as in `evolve`. The last two are `None`
            unless the objective is a built-in one that has them.
        stride: Observables are recorded at its multiples, or with "log" twenty times a decade, and
            at the last step.
        trainable: The leaves that move, as paths such as `["V", "layers.0"]` with optional shell
            wildcards, or as a test on the path. By default every floating array moves, but
            for state such as batch statistics. Shared NNX variables stay shared.
        resume: A run to continue for `steps` more, with its model in place of `model`, its
            optimizer state and its key. The result equals the uninterrupted run's.
        max_bytes: As in `evolve`.
    """
    key = None if key is None else as_threefry(key)
    start = _start(model, trainable, key, resume, shape=())
    if isinstance(objective, FixedData):
        objective.check(start.parameters, start.rebuild)
    parts = objective, optimizer, check_observables(observables)
    return _run(parts, start, _schedule(steps, stride, resume), resume, None, max_bytes)


def train_ensemble(
    models: PyTree,
    objective: Objective | Callable[..., Objective],
    optimizer: Any,
    steps: int,
    *,
    key: Array | None = None,
    observables: Observables | None = None,
    stride: Stride = 1,
    trainable: Selection = None,
    resume: Run | None = None,
    optimizer_args: Mapping[str, PyTree] | None = None,
    objective_args: Mapping[str, PyTree] | None = None,
    mesh: Mesh | None = None,
    max_bytes: float | None = None,
) -> Run:
    """Train many runs with one compiled program. A run that diverges does not affect the others.

    The arguments not listed here are those of `train`.

    Args:
        models: Stacked on axis 0, as `jax.vmap` of an initialiser gives them. Use `nnx.vmap` for
            NNX modules with shared variables, which `jax.vmap` would untie.
        key: One key for each run, or a single key from which run `i` takes `fold_in(key, i)`.
        optimizer_args: Values to sweep, each with one row per run. `optimizer` is then a factory
            such as `hf.muon` or `optax.adam`, and gets each run's row as keywords.
        objective_args: The same for the objective, for example to give each run its own data.
        mesh: Splits the runs over its devices. The results do not depend on it beyond rounding.
    """
    runs = leading_size("models", models if resume is None else resume.model)
    start = _start(models, trainable, _run_keys(key, runs), resume, shape=(runs,))
    start = start._replace(
        objective_args=_sweep("objective", objective, objective_args, runs),
        optimizer_args=_sweep("optimizer", optimizer, optimizer_args, runs),
    )
    parts = objective, optimizer, check_observables(observables)
    return _run(parts, start, _schedule(steps, stride, resume), resume, mesh, max_bytes)


@one_trace()
def _run(
    parts: tuple[Any, Any, Observables],
    start: Start,
    schedule: Schedule,
    resume: Run | None,
    mesh: Mesh | None,
    max_bytes: float | None,
) -> Run:
    """Train, and join the records to the earlier ones, whose last entry is computed again."""
    settings, first = eqx.filter(start, eqx.is_array, inverse=True), np.int32(schedule.first)
    length = schedule.last - schedule.first
    process = Minimising(*parts, bool(start.alive.ndim), settings, first, length)
    if resume is not None and set(resume.records) != {"loss", *process.observables}:
        raise ValueError(
            f"The run recorded {sorted(resume.records)}, so pass the same observables to "
            "continue it, or start a new run from run.model."
        )
    runs = Runs(process, eqx.Partial(Start.of_run, start), start.alive.size)
    job = Job(runs, schedule, mesh, memory_budget(max_bytes, mesh))
    records, end = job("Training", start)
    records, steps, axis = {"loss": end.losses, **records}, schedule.record_steps, start.alive.ndim
    if not process.is_ensemble:
        records, end = jax.tree.map(operator.itemgetter(0), (records, end))

    def join(old: Array, new: Any, axis: int = axis) -> Any:
        xp = numpy_for(old, new)
        return xp.concatenate([xp.asarray(old)[(slice(None),) * axis + (slice(-1),)], new], axis)

    if resume is not None:
        records = jax.tree.map(join, resume.records, records)
        steps = join(resume.record_steps, steps, 0)
    status = _status(records["loss"], end.alive, end.optimizer_status)
    records, steps, end = jax.device_put((records, steps, end))
    model, state = start.rebuild.with_arrays(end.fixed)(end.scored), end.optimizer_state
    iterate = end.parameters if averages(state) else None
    return Run(model, records, steps, status, state, start.key, iterate=iterate)


def _schedule(steps: int, stride: Stride, resume: Run | None) -> Schedule:
    first = 0 if resume is None else resume.steps
    return Schedule(first + check_count("steps", steps, 0), stride, first)


def _start(
    model: PyTree, trainable: Selection, key: Array | None, resume: Run | None, shape: tuple
) -> Start:
    if resume is None:
        return Start(*split_parameters(model, trainable), None, key, np.ones(shape, bool))
    if not isinstance(resume, Run) or resume.records["loss"].ndim != 1 + len(shape):
        raise TypeError("resume must be a Run from the same function, train or train_ensemble.")
    alive = resume.status.code != Status.of("diverged").code
    key = key if resume.key is None else resume.key
    parameters, rebuild = split_parameters(tied_like(resume.model, model), trainable)
    if resume.iterate is not None:
        parameters = resume.iterate
    return Start(parameters, rebuild, resume.optimizer_state, key, alive)


def _run_keys(key: Array | None, runs: int) -> Array | None:
    if key is None:
        return None
    check_key(key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    keys = key if typed else jax.random.wrap_key_data(key)
    if keys.shape == ():
        keys = jax.vmap(jax.random.fold_in, (None, 0))(keys, np.arange(runs))
    if keys.shape != (runs,):
        raise ValueError(f"key must be one key or one for each of {runs} runs, not {keys.shape}.")
    return jax.vmap(as_threefry)(keys)


def _sweep(name: str, factory: Any, args: Mapping[str, PyTree] | None, runs: int) -> dict | None:
    if not args:
        return None
    if not callable(factory):
        raise TypeError(f"With {name}_args, {name} must be a function that builds one from them.")
    args = {key: np.asarray(row) if isinstance(row, list) else row for key, row in args.items()}
    for key, values in args.items():
        check_finite(f"{name}_args[{key!r}]", values)
        if (rows := leading_size(f"{name}_args[{key!r}]", values)) != runs:
            raise ValueError(f"{name}_args[{key!r}] has {rows} rows, but there are {runs} runs.")
    for run in _extreme_runs(args):
        try:
            factory(**jax.tree.map(operator.itemgetter(run), args))
        except ValueError as error:
            raise ValueError(f"In run {run} of {name}_args: {error}") from None
    return dict(args)


def _extreme_runs(args: Mapping[str, PyTree]) -> list[int]:
    """The runs that hold the least and the greatest value of each swept number.

    A factory cannot check the values that it gets under `vmap`, so these runs are built once more.
    """
    if is_traced(args) or not all(map(eqx.is_array, jax.tree.leaves(args))):
        return []
    runs = set()
    for leaf in jax.tree.leaves(args):
        if leaf.size and jnp.issubdtype(leaf.dtype, jnp.number):
            rows = np.asarray(leaf).real.reshape(len(leaf), -1)
            runs |= {int(rows.min(1).argmin()), int(rows.max(1).argmax())}
    return sorted(runs)


def _status(losses: Any, alive: Any, of_optimizer: Status) -> Status:
    """A run has diverged at the first of the NaN losses that it ends with."""
    xp = numpy_for(losses, alive)
    trailing = xp.cumprod(xp.isnan(losses)[..., ::-1], axis=-1).sum(-1)
    stuck = trailing >= min(_MOST_SKIPPED_AT_END, losses.shape[-1])
    diverged = Status.of("diverged", where=~alive | stuck, step=losses.shape[-1] - trailing)
    return diverged.then(of_optimizer)
