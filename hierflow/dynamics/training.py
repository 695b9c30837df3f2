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

from .._core.checks import (
    MAX_BYTES,
    check_count,
    check_finite,
    check_key,
    check_positive,
    is_traced,
    leading_size,
    numpy_for,
)
from .._core.parameters import split_parameters, tied_like
from .._core.patterns import Selection
from .._core.results import AbstractResult, Evidence, Status
from .._core.sharding import map_shards
from .._core.stepping import averages
from .calling import Objective, Observables, check_observables
from .loop import End, Plan, Start, run_loop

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
    stride: int = 1,
    trainable: Selection = None,
    resume: Run | None = None,
    max_bytes: float = MAX_BYTES,
) -> Run:
    """Minimise `objective(model)` in one compiled loop, which `jit`, `vmap` and `grad` can wrap.

    Args:
        model: Any pytree: an Equinox or Flax NNX module, or a Linen parameter dictionary.
        objective: Maps the model to a scalar. State such as batch statistics passes from step to
            step, whether the objective changes it in place or returns `(loss, model)`.
        optimizer: Any Optax transformation. One that takes extra arguments is given `value`,
            `grad`, `value_fn`, `grad_fn` and `obj_fn`, all on the current batch.
        steps: How many steps to take.
        key: At step `t` the objective gets `key=jax.random.fold_in(key, t)`. It also gives a
            noisy optimizer noise of its own.
        observables: Functions of the model by name. Each may also name the keywords `step`,
            `gradient`, `update` (the one about to be applied), `optimizer_state`, `objective`,
            `point`, `batch` and `teacher`, as in `evolve`. The last two are `None` unless the
            objective is a built-in one that has them.
        stride: Observables are recorded at its multiples, and at the last step.
        trainable: The leaves that move, as paths such as `["V", "layers.0"]` with optional shell
            wildcards, or as a test on the path. By default every floating array moves, but
            for state such as batch statistics. Shared NNX variables stay shared.
        resume: A run to continue for `steps` more, with its model in place of `model`, its
            optimizer state and its key. The result equals the uninterrupted run's.
        max_bytes: Records and an optimizer's state larger than this are refused before any work.
    """
    plan = _plan(steps, stride, observables, resume, max_bytes, runs=None)
    if key is not None:
        check_key(key)
    start = _start(model, trainable, key, resume, shape=())
    return _finish(_train(start, objective, optimizer, plan), start, plan, resume)


def train_ensemble(
    models: PyTree,
    objective: Objective | Callable[..., Objective],
    optimizer: Any,
    steps: int,
    *,
    key: Array | None = None,
    observables: Observables | None = None,
    stride: int = 1,
    trainable: Selection = None,
    resume: Run | None = None,
    optimizer_args: Mapping[str, PyTree] | None = None,
    objective_args: Mapping[str, PyTree] | None = None,
    mesh: Mesh | None = None,
    max_bytes: float = MAX_BYTES,
) -> Run:
    """Train many runs in one compiled program. A run that diverges does not affect the others.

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
    plan = _plan(steps, stride, observables, resume, max_bytes, runs)
    start = _start(models, trainable, _run_keys(key, runs), resume, shape=(runs,))
    sweeps = (
        _sweep("objective", objective, objective_args, runs),
        _sweep("optimizer", optimizer, optimizer_args, runs),
    )
    end = _train_ensemble(start, (objective, optimizer), sweeps, plan, mesh)
    return _finish(end, start, plan, resume)


_train = eqx.filter_jit(run_loop)


@eqx.filter_jit
def _train_ensemble(
    start: Start, parts: tuple, sweeps: tuple, plan: Plan, mesh: Mesh | None
) -> End:
    indices = jnp.arange(len(start.alive))
    rows, shared = eqx.partition((start, sweeps, indices), eqx.is_array)
    static: list[End] = []

    def one_run(row: PyTree) -> End:
        start, sweeps, index = eqx.combine(row, shared)
        objective, optimizer = (p if args is None else p(**args) for p, args in zip(parts, sweeps))
        end = run_loop(start, objective, optimizer, plan, index)
        arrays, rest = eqx.partition(end, eqx.is_array)
        static.append(rest)
        return arrays

    return eqx.combine(map_shards(jax.vmap(one_run), rows, mesh), static[0])


def _plan(
    steps: int,
    stride: int,
    observables: Observables | None,
    resume: Run | None,
    max_bytes: float,
    runs: int | None,
) -> Plan:
    steps, stride = check_count("steps", steps, 0), check_count("stride", stride)
    observables = check_observables(observables)
    check_positive("max_bytes", max_bytes)
    if resume is not None:
        if not isinstance(resume, Run) or resume.records["loss"].ndim != 1 + (runs is not None):
            raise TypeError("resume must be a Run from the same function, train or train_ensemble.")
        if set(resume.records) != {"loss", *observables}:
            raise ValueError(
                f"The run recorded {sorted(resume.records)}, so pass the same observables to "
                "continue it, or start a new run from run.model."
            )
    first = np.asarray(0 if resume is None else resume.steps, np.int32)
    return Plan(first, steps, stride, observables, max_bytes / (runs or 1))  # type: ignore[arg-type]


def _start(
    model: PyTree, trainable: Selection, key: Array | None, resume: Run | None, shape: tuple
) -> Start:
    if resume is None:
        alive = jnp.asarray(np.ones(shape, bool))
        return Start(*split_parameters(model, trainable), None, key, alive)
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
        return jax.vmap(jax.random.fold_in, (None, 0))(keys, np.arange(runs))
    if keys.shape != (runs,):
        raise ValueError(f"key must be one key or one for each of {runs} runs, not {keys.shape}.")
    return keys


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


def _finish(end: End, start: Start, plan: Plan, resume: Run | None) -> Run:
    """Trim the records, and join them to the earlier ones, whose last entry is recomputed."""
    first, axis = 0 if resume is None else resume.steps, end.losses.ndim - 1
    last = first + plan.steps
    steps = np.append(np.arange(first + -first % plan.stride, last, plan.stride), last)

    def rows(array: Array, stop: int) -> Any:
        return _host(array)[(slice(None),) * axis + (slice(stop),)]

    def join(old: Array, new: Any) -> Any:
        return numpy_for(old, new).concatenate([rows(old, -1), new], axis)

    records = jax.tree.map(lambda buffer: rows(buffer, len(steps)), end.observations)
    records = {"loss": end.losses, **records}
    if resume is not None:
        records = jax.tree.map(join, resume.records, records)
        earlier = _host(resume.record_steps)[:-1]
        steps = numpy_for(earlier).concatenate([earlier, steps])
    records = jax.tree.map(jnp.asarray, records)
    status, state = _status(records["loss"], end), end.optimizer_state
    model = start.rebuild.with_state(end.model_state)(end.scored)
    iterate = end.parameters if averages(state) else None
    return Run(model, records, jnp.asarray(steps), status, state, start.key, iterate=iterate)


def _status(losses: Array, end: End) -> Status:
    """A run has diverged at the first of the NaN losses that it ends with."""
    xp = numpy_for(losses, end.alive)
    trailing = xp.cumprod(xp.isnan(_host(losses))[..., ::-1], axis=-1).sum(-1)
    stuck = trailing >= min(_MOST_SKIPPED_AT_END, losses.shape[-1])
    diverged = ~_host(end.alive) | stuck
    return _first_failure(diverged, losses.shape[-1] - trailing, end.optimizer_status)


@jax.jit
def _first_failure(diverged: Array, step: Array, of_optimizer: Status) -> Status:
    return Status.of("diverged", where=diverged, step=step).then(of_optimizer)


def _host(array: Any) -> Any:
    return numpy_for(array).asarray(array)
