"""The compiled pieces of an evolution. Each works on a group of runs, spread over the devices."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .._core.sharding import AXIS, device_mesh, gather
from .gaussian.measure import Measure
from .method import AbstractProcess, FinalState, Records, Snapshot
from .task import Instance, Task


class Layout(NamedTuple):
    """How runs and steps are grouped. It is static, and changes no result beyond rounding.

    Attributes:
        batch: The runs that each device takes at once.
        slots: The most records of a chunk.
        every_step: Whether the stride is one.
    """

    batch: int
    slots: int
    every_step: bool
    mesh: Mesh | None


class Span(NamedTuple):
    """A chunk runs from `first` to before `stop`. As arrays, these let chunks share a program.

    As Python numbers they fix the loop's length, which a derivative in reverse mode needs.
    """

    first: Int[Array, ""] | int
    stop: Int[Array, ""] | int
    last: Int[Array, ""] | int
    stride: Int[Array, ""] | int


class RunKeys(NamedTuple):
    """A key for each run and purpose. They do not depend on the method."""

    start: PRNGKeyArray
    data: PRNGKeyArray
    test: PRNGKeyArray


@jax.jit
def keys_of(key: PRNGKeyArray, runs: np.ndarray) -> RunKeys:
    """A program of its own, since a hash is slow to compile and all evolutions can share it."""

    def of_run(run: Array) -> RunKeys:
        own = jax.random.fold_in(key, run)
        return RunKeys(*(jax.random.fold_in(own, purpose) for purpose in range(3)))

    return jax.vmap(of_run)(jnp.asarray(runs))


@eqx.filter_jit
def draw(task: Task, keys: PRNGKeyArray, layout: Layout) -> tuple[PyTree, Instance]:
    """The start and the instance of each run."""
    return _over_runs(task.draw, layout)(keys)


@eqx.filter_jit
def begin(process: AbstractProcess, drawn: tuple, keys: PRNGKeyArray, layout: Layout) -> PyTree:
    """The first state of each run."""

    def strongly_typed(leaf: Array) -> Array:
        # A weak type would make the second chunk compile again.
        return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf

    return jax.tree.map(strongly_typed, _over_runs(process.begin, layout)(*drawn, keys))


@eqx.filter_jit(donate="all-except-first")
def advance(given: tuple[AbstractProcess, Span, Layout], states: PyTree) -> tuple[PyTree, Snapshot]:
    """The states after a chunk, and its snapshots. Slots beyond the last record hold filler."""
    process, span, layout = given

    @jax.jit  # Traced once, for the shapes and for the loop.
    def step_and_look(state: PyTree, step: Array, due: Array) -> tuple[PyTree, Snapshot]:
        state, look = process.step(state, step, jnp.asarray(span.last, jnp.int32))
        if layout.every_step:
            return state, look()
        look = jax.jit(look)
        return state, jax.lax.cond(due, look, lambda: optax.tree.zeros_like(jax.eval_shape(look)))

    def one(state: PyTree) -> tuple[PyTree, Snapshot]:
        shapes = jax.eval_shape(step_and_look, state, jnp.int32(0), jnp.bool(True))[1]

        def body(step: Array, carry: tuple) -> tuple:
            state, slot, buffers = carry
            step = step.astype(jnp.int32)
            due = (step % span.stride == 0) | (step == span.last)
            state, now = step_and_look(state, step, due)
            # A step that is not due writes to the next slot, which a later step overwrites.
            buffers = jax.tree.map(
                lambda buffer, x: jax.lax.dynamic_update_index_in_dim(buffer, x, slot, 0),
                buffers,
                now,
            )
            return state, slot + due, buffers

        empty = jax.tree.map(lambda x: jnp.zeros((layout.slots + 1, *x.shape), x.dtype), shapes)
        start = (state, jnp.int32(0), empty)
        state, _, buffers = jax.lax.fori_loop(span.first, span.stop, body, start)
        return state, jax.tree.map(lambda buffer: buffer[:-1], buffers)

    return _over_runs(one, layout)(states)


@eqx.filter_jit
def record(
    measure: Measure | None,
    snapshots: Snapshot,
    instances: Instance,
    keys: PRNGKeyArray,
    layout: Layout,
) -> Records:
    """The records of a chunk. This program does not depend on the optimizer."""

    def one(snapshots: Snapshot, instance: Instance, key: PRNGKeyArray) -> Records:
        tested = {} if measure is None else measure(snapshots, instance, key)
        own = {"train_loss": snapshots.train_loss, "effective_samples": snapshots.effective_samples}
        return tested | own | snapshots.observed

    return gather(_over_runs(one, layout)(snapshots, instances, keys), layout.mesh)


@eqx.filter_jit
def end(process: AbstractProcess, states: PyTree, layout: Layout) -> FinalState:
    """The ending of each run."""
    return gather(_over_runs(process.end, layout)(states), layout.mesh)


def _over_runs(function: Callable[..., PyTree], layout: Layout) -> Callable[..., PyTree]:
    """`function` of each run. The results stay on the device that made them."""

    def alone(*batch: PyTree) -> PyTree:
        # Under `vmap` a lazy matrix could not skip its empty pages.
        result = function(*jax.tree.map(lambda leaf: leaf[0], batch))
        return jax.tree.map(lambda leaf: leaf[None], result)

    mapped = alone if layout.batch == 1 else jax.vmap(function)
    if layout.mesh is None:
        return mapped
    flat, split = device_mesh(list(layout.mesh.devices.flat)), PartitionSpec(AXIS)
    return jax.shard_map(mapped, mesh=flat, in_specs=split, out_specs=split, check_vma=False)
