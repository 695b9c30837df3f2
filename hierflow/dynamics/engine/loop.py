"""The loop over steps, compiled or driven from the host, for a group of runs on its devices.

Everything here works on lists of arrays and on traced `Program`s. So `jax.jit` finds a compiled
loop by what it computes, and never by the identity of a user's function.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ..._core.jaxlib import calls_lapack, in_turn
from ..._core.programs import is_being_traced
from ..._core.sharding import first_device, gather, on_each_device
from ..._core.stepping import Constant
from ..._core.tracing import Code, Program, exact_products, trace
from ..._core.trees import describe
from .process import AbstractProcess

INDEX = jax.ShapeDtypeStruct((), np.int32)
"""What a step or a run's index is traced as."""


class Layout(NamedTuple):
    """How runs and steps are grouped. It is static, and changes no result beyond rounding.

    Attributes:
        batch: The runs that each device takes at once.
        slots: The most records of a chunk. With none, nothing is recorded.
        every_step: Whether every step is recorded, so that the loop needs no branch.
        on_host: Whether Python drives the steps.
    """

    batch: int
    slots: int
    every_step: bool
    on_host: bool
    mesh: Mesh | None


class Span(NamedTuple):
    """A chunk of `length` steps from `first`. As arrays, these let all chunks share a program.

    A Python number as `length` fixes the loop, which a derivative in reverse mode needs.

    Attributes:
        marks: The next `slots + 1` recorded steps, filled up with the `last` of the run.
    """

    first: Any
    length: Any
    last: Any
    marks: Any

    @classmethod
    def of(cls, first: int, length: int, last: int, marks: np.ndarray) -> "Span":
        """With all four as arrays."""
        return cls._make(np.asarray(part, np.int32) for part in (first, length, last, marks))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """A process's step, traced once and split into moving on and looking.

    Attributes:
        program: Gives the next state, followed by the inputs of `looking`.
        shared: For each such input, its place among the constants if it is one. Those, such as a
            test set, are not passed along, which would copy them.
    """

    program: Program
    looking: Code = dataclasses.field(metadata={"static": True})
    shared: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    jumps: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, process: AbstractProcess, state: PyTree) -> tuple["Step", PyTree]:
        """The step from a state of these shapes, and the shapes of a record."""
        program, (_, look, record) = trace(eqx.Partial(_step, process), state, INDEX, INDEX)
        places = dict(zip(program.code.inputs, range(len(program.constants))))
        inputs = program.code.jaxpr.outvars[len(jax.tree.leaves(state)) :]
        shared = tuple(None if isinstance(x, Literal) else places.get(x) for x in inputs)
        return cls(program, look.code, shared, process.jumps), record.value

    def move(self, state: list[Array], step: Array, until: Array) -> tuple[list, list]:
        """The next state, and what `look` needs."""
        results = _safely(self.program.code, *self.program.constants, *state, step, until)
        seen = zip(results[len(state) :], self.shared)
        return results[: len(state)], [x for x, place in seen if place is None]

    def look(self, seen: list[Array]) -> list[Array]:
        """The record of the step that gave `seen`."""
        own = iter(seen)
        inputs = (next(own) if i is None else self.program.constants[i] for i in self.shared)
        return _safely(self.looking, *inputs)


@functools.partial(jax.jit, static_argnames=("layout", "whole"))
def for_each_run(program: Program, rows: list, layout: Layout, whole: bool = False) -> list[Array]:
    """The program on each run's arrays. With `whole`, every process can read all the results."""
    results = _over_runs(lambda row: _safely(program.code, *program.constants, *row), layout)(rows)
    return gather(results, layout.mesh) if whole else results


def draw_each_run(program: Program, runs: np.ndarray, layout: Layout) -> list[Array]:
    """`for_each_run` for the starts. JAX takes compiler options only outside other programs."""
    is_plain = is_being_traced() or first_device(layout.mesh).platform != "cpu"
    return (for_each_run if is_plain else _lightly_optimised)(program, [runs], layout)


# At its default level, LLVM spends half a second on each layer's random numbers, which are drawn
# once. At this level they compile three times as fast, and run about as fast.
_lightly_optimised = jax.jit(
    for_each_run, static_argnums=2, compiler_options={"xla_backend_optimization_level": 1}
)


def advance(step: Step, states: list[Array], span: Span, layout: Layout) -> tuple[list, list]:
    """The states after a chunk, which uses the old ones up, and the records in their slots."""
    if isinstance(span.length, int):
        return _loop(step, states, span, layout)
    if not layout.on_host:
        return _compiled_loop(step, states, span, layout)
    records: list[list[Array]] = []
    for now in range(span.first, span.first + span.length):
        times = np.array([now, min(now + 1, span.last)], np.int32)
        states, seen = _move(step, states, times, layout)
        if layout.slots and now == span.marks[len(records)]:
            records.append(_look(step, seen, states[0], layout))
    if not records:
        return states, []
    return states, _stack(records + records[-1:] * (layout.slots - len(records)))


def _loop(step: Step, states: list[Array], span: Span, layout: Layout) -> tuple[list, list]:
    shapes = [var.aval for var in step.looking.jaxpr.outvars] if layout.slots else []

    def blanks(*leading: int) -> list[Array]:
        return [jnp.zeros((*leading, *x.shape), x.dtype) for x in shapes]  # type: ignore[attr-defined]

    def body(_: Array, carry: tuple) -> tuple:
        state, now, slot, buffers = carry
        until = span.marks[slot + 1] if step.jumps else jnp.minimum(now + 1, span.last)
        state, seen = step.move(state, now, until)
        if not layout.slots:
            return state, until, slot, buffers
        due = now == span.marks[slot]
        look = functools.partial(step.look, seen)
        record = look() if layout.every_step else jax.lax.cond(due, look, blanks)
        # A step that is not due writes to the next slot, which a later step overwrites.
        buffers = [jax.lax.dynamic_update_index_in_dim(*x, slot, 0) for x in zip(buffers, record)]
        return state, until, slot + due, buffers

    def one(state: list[Array]) -> tuple[list, list]:
        start = state, jnp.int32(span.first), jnp.int32(0), blanks(layout.slots + 1)
        state, _, _, buffers = jax.lax.fori_loop(0, span.length, body, start)
        return state, [buffer[:-1] for buffer in buffers]

    return _over_runs(one, layout)(states)


_compiled_loop = jax.jit(_loop, static_argnames="layout", donate_argnames="states")


@functools.partial(jax.jit, static_argnames="layout", donate_argnames="states")
def _move(step: Step, states: list[Array], times: Array, layout: Layout) -> tuple[list, list]:
    return _over_runs(lambda state: step.move(state, times[0], times[1]), layout)(states)


@functools.partial(jax.jit, static_argnames="layout")
def _look(step: Step, seen: list[Array], any_rows: Array, layout: Layout) -> list[Array]:
    """`any_rows` tells the number of runs, even if a record depends on none of them."""
    return _over_runs(lambda row: step.look(row[0]), layout)((seen, any_rows))


@jax.jit
def _stack(records: list[list[Array]]) -> list[Array]:
    return [jnp.stack(column, axis=1) for column in zip(*records)]


def _over_runs(function: Callable[[PyTree], PyTree], layout: Layout) -> Callable[[PyTree], PyTree]:
    """`function` of each run. The results stay on the device that made them."""

    def on_one_device(rows: PyTree) -> PyTree:
        with exact_products():  # Rules for `vmap` trace their functions again.
            if layout.batch > 1:
                return jax.vmap(function)(rows)
            # Under `vmap` a lazy matrix could not skip its empty pages.
            result = function(jax.tree.map(lambda leaf: leaf[0], rows))
            return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), result)

    return on_each_device(on_one_device, layout.mesh)


def _safely(code: Code, *arrays: Array) -> list[Array]:
    return in_turn(code, *arrays) if calls_lapack(code.jaxpr) else code(*arrays)


def _step(process: AbstractProcess, state: PyTree, step: Array, until: Array) -> tuple:
    following, look = process.step(state, step, until)
    if (before := describe(state)) != (after := describe(following)):
        raise TypeError(
            f"A step must keep the shapes and types of its state, {before}, but it gave {after}."
        )
    looking, record = trace(lambda: jax.tree.map(jnp.asarray, look()))
    return following, looking, Constant(record)
