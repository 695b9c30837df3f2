"""Numerical checks of what the closures assume about an optimizer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int, PyTree

from .._core.gaussian import normals
from .._core.linalg import dot, inner
from .._core.matrices import row_basis
from .stepper import Iterate, Slope, Stepper

_GRADIENT_SIZES = (1e-6, 1e-3, 1.0, 1.0, 1e-2, 1e3, 1e6, 1e3)
"""Large gradients reveal clipping by entry, small ones a penalty, and a sudden drop a momentum."""

_TOLERANCE = 0.01
"""Above the rounding of a momentum in bfloat16. Adam misses by more than 0.3."""

_ROUNDINGS_ALLOWED = 16


def probe(stepper: Stepper, head: PyTree, steps: int) -> tuple[bool, bool]:
    """Whether the optimizer commutes with rotations, and whether it forgets all but the step.

    It takes a few steps on random gradients, at the user's `d` and at step counts spread over the
    run: on padded coordinates as in a closure, on the same rows in a random frame, and with its
    state reset before each step.
    """
    times = np.linspace(0, steps, len(_GRADIENT_SIZES)).astype(np.int32)
    commutes, forgets = _probe(stepper, head, jnp.asarray(times))
    return bool(commutes), bool(forgets)


@eqx.filter_jit
def _probe(stepper: Stepper, head: PyTree, times: Int[Array, " trials"]) -> Bool[Array, " 2"]:
    m, d, dtype = stepper.reader.width, stepper.columns, stepper.scale.dtype
    span = 2 * m
    drawn = normals(jax.random.key(0), (span, d + 2 * m * len(times)), dtype)
    frames = jnp.eye(span, d, dtype=dtype), row_basis(drawn[:, :d])[1]
    trials = drawn[:, d:].T.reshape(len(times), 2, m, span)
    flat_head, as_head = ravel_pytree(head)
    first = stepper.begin(trials[0, 0], head)

    def run(variant: tuple[Array, Array]) -> tuple[Array, Array]:
        rotated, reset = variant
        frame = jnp.where(rotated, frames[1], frames[0])
        start = first._replace(rows=dot(first.rows, frame))

        def advance(now: Iterate, trial: tuple[Array, ...]) -> tuple[Iterate, tuple[Array, Array]]:
            (weights, gradient), size, time = dot(trial[0], frame), *trial[1:]
            now = stepper.at_time(jax.lax.cond(reset, lambda: start, lambda: now), time)
            wave = jnp.cos(jnp.arange(flat_head.size) + size).astype(flat_head.dtype)
            slope = Slope(size**2, gradient, as_head(size.astype(wave.dtype) * wave))
            rows = jnp.vstack([weights, now.rows[m:], size * gradient])
            change = stepper.on_columns(rows, now, slope)
            # The part of a row that has left the frame shows in its length.
            lengths = jnp.linalg.norm(change.rows, axis=1, keepdims=True)
            seen = jnp.hstack([inner(change.rows, frame), lengths])
            return change._replace(head=head), (seen, ravel_pytree(change.head)[0][None])

        return jax.lax.scan(advance, start, (trials, jnp.asarray(_GRADIENT_SIZES, dtype), times))[1]

    variants = jnp.array([False, True, False]), jnp.array([False, False, True])
    rows, heads = jax.lax.map(run, variants)

    # Some optimizers form an update as a difference of weights, whose rows have this length.
    rounding = _ROUNDINGS_ALLOWED * jnp.finfo(dtype).eps * span**0.5

    def same(values: Array, variant: int) -> Array:
        gap, size = (jnp.linalg.norm(x, axis=-1) for x in (values[variant] - values[0], values[0]))
        return jnp.all(gap <= _TOLERANCE * size + rounding)

    return jnp.stack([same(rows, 1) & same(heads, 1), same(rows[:, :, :m], 2) & same(heads, 2)])
