"""Numerical checks of what the closures assume about an optimizer.

An optimizer may show its nature late, as one that accumulates 16 gradients and then takes an Adam
step. So each check takes it through the whole run, at the user's `d`, on random weights and
gradients. The answers are arrays, and are traced if the optimizer's numbers are.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._core.gaussian import normals
from .._core.jaxlib import factorising_in_turn
from .._core.linalg import dot, inner
from .._core.matrices import row_basis
from .._core.tracing import jit_anew
from .stepper import CoordinateStepper, Gradient, Iterate

_GRADIENT_SIZES = (1e-6, 1.0, 1e6)
"""Large gradients reveal clipping by entry, and small ones a penalty on entries."""

_TOLERANCE = 0.01
"""Adam misses by more than 0.3."""

_ROUNDINGS_ALLOWED = 16
_FEWEST_STEPS = 8
_SPARE_DIRECTIONS = 6  # Beyond 2 m. They keep every random gradient well conditioned.

# A flow may stand for millions of steps. If the optimizer's state only counts them, it can start
# anywhere, and is tried on this many stretches of this length.
_STRETCHES, _STRETCH_LENGTH = 32, 16

_MOST_VARIATION = 0.1
"""The mean relative change of the update from one step to the next that a flow can follow."""


class Schedule(NamedTuple):
    """The steps that are tried: `trials` of them, in stretches that begin `spacing` apart."""

    trials: Int[Array, ""]
    spacing: Int[Array, ""]

    @classmethod
    def of(cls, steps: int, may_skip: bool) -> "Schedule":
        """Every step of the run, or with `may_skip` a bounded number."""
        count, spacing = max(steps, _FEWEST_STEPS), _STRETCH_LENGTH
        if may_skip and steps > _STRETCHES * _STRETCH_LENGTH:
            count = _STRETCHES * _STRETCH_LENGTH
            spacing = (steps - _STRETCH_LENGTH) // (_STRETCHES - 1)
        return cls(jnp.asarray(count, jnp.int32), jnp.asarray(spacing, jnp.int32))

    def step(self, index: Array) -> Array:
        """The step of the run that trial `index` stands for."""
        return index // _STRETCH_LENGTH * self.spacing + index % _STRETCH_LENGTH


@jit_anew
def commutes(stepper: CoordinateStepper, head: PyTree, schedule: Schedule) -> Bool[Array, ""]:
    """Whether the optimizer takes the same steps on padded coordinates as in a random frame."""
    trials = _Trials(stepper, head, schedule)
    drawn = normals(jax.random.key(0), trials.axes.shape, trials.axes.dtype)
    frames = jnp.stack([trials.axes, row_basis(drawn)[1]])

    def one_run(sizes: Array) -> Array:
        def compare(index: Array, carry: tuple) -> tuple:
            (iterates, same), size = carry, sizes[index % len(sizes)]
            take = jax.vmap(trials.take, (0, 0, None, None))
            iterates, steps = take(iterates, frames, index, size)
            return iterates, same & trials.agree(*_unstack(steps))

        start = jax.vmap(trials.start)(frames), jnp.asarray(True)
        return jax.lax.fori_loop(0, schedule.trials, compare, start)[1]

    # In a memory, large gradients would hide small ones, so each size needs a run of its own.
    sizes = jnp.asarray(_GRADIENT_SIZES, frames.dtype)
    return jax.lax.map(one_run, sizes[None] if stepper.layout.only_counts else sizes[:, None]).all()


@jit_anew
def has_flow(stepper: CoordinateStepper, head: PyTree, schedule: Schedule) -> Bool[Array, " 2"]:
    """Whether the optimizer forgets all but the step count, and whether it varies slowly in that.

    A flow calls it from its first state, with a time in place of the count. That must give the
    steps of the real run, and nearly the same ones a step later.
    """
    trials, m = _Trials(stepper, head, schedule), stepper.reader.width
    first, dtype = trials.start(trials.axes), trials.axes.dtype

    def at_size(size: Array) -> Array:
        def from_start(index: Array, delay: Array) -> _Step:
            time = schedule.step(index).astype(dtype) + delay
            return trials.step_from(stepper.at_time(first, time), trials.axes, index, size)[1]

        def compare(index: Array, carry: tuple) -> tuple:
            iterate, forgets, total, largest, variation = carry
            iterate, real = trials.take(iterate, trials.axes, index, size)
            both = jax.vmap(from_start, (None, 0))(index, jnp.array([0, 1], dtype))
            now, later = _unstack(both._replace(rows=both.rows[:, :m]))
            forgets &= trials.agree(real._replace(rows=real.rows[:m]), now)
            length, change = _lengths(now), _lengths(jax.tree.map(jnp.subtract, later, now))
            largest = jnp.maximum(largest, length)
            return iterate, forgets, total + length, largest, variation + change

        start = first, jnp.asarray(True), *[jnp.zeros(m + 1, dtype)] * 3
        forgets, total, largest, varied = jax.lax.fori_loop(0, schedule.trials, compare, start)[1:]
        # A warm-up and a decay each change the update by its largest size, at any length of run.
        return jnp.stack([forgets, ~jnp.any(varied > _MOST_VARIATION * total + 3 * largest)])

    sizes = (1.0,) if stepper.layout.only_counts else _GRADIENT_SIZES
    return jax.lax.map(at_size, jnp.asarray(sizes, dtype)).all(0)


class _Step(NamedTuple):
    """The update of `W` and the state's next rows, in the frame; and the update of the head."""

    rows: Float[Array, "m+s span+1"]
    head: Float[Array, "1 entries"]


class _Trials(NamedTuple):
    """Random weights and gradients in a few directions, which a frame places among the columns."""

    stepper: CoordinateStepper
    head: PyTree
    schedule: Schedule

    @property
    def axes(self) -> Float[Array, "span d"]:
        """The frame in which a closure calls the optimizer."""
        span = min(2 * self.stepper.reader.width + _SPARE_DIRECTIONS, self.stepper.columns - 1)
        return jnp.eye(span, self.stepper.columns, dtype=self.stepper.scale.dtype)

    def start(self, frame: Array) -> Iterate:
        first = self.stepper.begin(self._draw(jnp.asarray(-1))[0], self.head)
        return jax.lax.stop_gradient(first._replace(rows=dot(first.rows, frame)))

    def take(self, now: Iterate, frame: Array, index: Array, size: Array) -> tuple[Iterate, _Step]:
        """The next state of the run, and its step."""
        if self.stepper.layout.only_counts:
            now = self.stepper.at_time(now, self.schedule.step(index))
        return self.step_from(now, frame, index, size)

    def step_from(
        self, now: Iterate, frame: Array, index: Array, size: Array
    ) -> tuple[Iterate, _Step]:
        m, (flat_head, as_head) = self.stepper.reader.width, ravel_pytree(self.head)
        weights, slope = dot(self._draw(index), frame)
        wave = size * jnp.cos(jnp.arange(flat_head.size) + index)
        loss = size**2 * (2 + jnp.cos(index)).astype(size.dtype)
        gradient = Gradient(loss, slope, as_head(wave.astype(flat_head.dtype)))
        rows = jnp.vstack([weights, now.rows[m:], size * slope])
        change = factorising_in_turn(lambda x: self.stepper.on_columns(x, now, gradient))(rows)
        change = jax.lax.stop_gradient(change)
        # The part of a row that has left the frame shows in its length.
        lengths = jnp.linalg.norm(change.rows, axis=1, keepdims=True)
        seen = jnp.hstack([inner(change.rows, frame), lengths])
        of_head = ravel_pytree(change.head)[0][None].astype(seen.dtype)
        return change._replace(head=self.head), _Step(seen, of_head)

    def agree(self, first: _Step, second: _Step) -> Bool[Array, ""]:
        """Whether each row is the same. A step that is not finite shows in the solve itself."""
        # A momentum in bfloat16 gathers a few roundings of its own.
        tolerance = _TOLERANCE + 4 * self.stepper.layout.eps
        # Some optimizers form an update as a difference of weights, whose rows have this length.
        rounding = _ROUNDINGS_ALLOWED * jnp.finfo(first.rows.dtype).eps * len(self.axes) ** 0.5
        gaps = _lengths(jax.tree.map(jnp.subtract, first, second))
        return ~jnp.any(gaps > tolerance * _lengths(first) + rounding)

    def _draw(self, index: Array) -> Float[Array, "2 m span"]:
        key = jax.random.fold_in(jax.random.key(1), index + 1)
        return normals(key, (2, self.stepper.reader.width, len(self.axes)), self.axes.dtype)


def _lengths(step: _Step) -> Float[Array, " rows+1"]:
    return jnp.concatenate([jnp.linalg.norm(part, axis=1) for part in step])


def _unstack(steps: _Step) -> tuple[_Step, _Step]:
    return _Step(steps.rows[0], steps.head[0]), _Step(steps.rows[1], steps.head[1])
