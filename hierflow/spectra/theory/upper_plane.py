"""The solution of the block-Wishart equation above the real axis.

Far above the spectrum `P` is nearly `ratio (E[T] - z)`, and Newton's method converges from there.
The solver then lowers `Im z` by a factor at a time, each solution being the guess for the next.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.trees import all_finite, select
from .equation import Law, Point, Step, is_negative_definite, newton

_MAX_PASSES = 600
"""Passes over the nodes before a solve gives up. From a neighbour it takes about three."""
_FIRST_FACTOR, _LEAST_FACTOR = 0.2, 1e-6
"""By which `Im z` falls in one step."""
_EASY_STEPS = 3
"""A point that took at most this many Newton steps lets the next step down be twice as long."""
_RETREAT = 0.4
"""After a failure, go this share of the step again, in the logarithm of the height."""
_ROUGH_SHARE = 0.01
"""The error allowed at a point on the way, as a share of its height."""


def no_solution(law: Law) -> Point:
    """A stand-in for the neighbour of the first point."""
    dtype = np.result_type(law.blocks.dtype, np.complex64)
    return Point.unsolved(np.array(1j, dtype), -1j * np.eye(law.width, dtype=dtype))


@jax.jit
def solve_above(law: Law, z: Array, neighbour: Point) -> Point:
    """Newton from a neighbouring solution; if that fails, continuation down from far above `z`.

    A `z` on the axis is lifted to just above it. A point is accepted only if `Im P` is negative
    definite and the residual is well below `Im z`. That solution is unique, so a wrong branch
    cannot pass.
    """
    target = jax.lax.complex(z.real, jnp.maximum(z.imag, 4 * law.tolerance(z)))
    top = jax.lax.complex(z.real, jnp.maximum(target.imag, 2 * law.bound))

    def has_arrived(anchor: Point) -> Array:
        return anchor.ok & (anchor.z == target)

    def descend(state: tuple) -> tuple:
        """Try the point at `factor` times the height of `anchor`, the lowest one solved so far."""
        anchor, factor, passes = state
        lower = jax.lax.complex(z.real, jnp.maximum(target.imag, factor * anchor.z.imag))
        # The first try is the target, from the neighbour. With neither, start from the top.
        base, next_z = select(passes == 0, (neighbour, target), (anchor, lower))
        next_z, guess = select(base.ok, (next_z, base.at(next_z)), (top, law.far_solution(top)))
        slack = jnp.where(next_z == target, 0, _ROUGH_SHARE * next_z.imag)

        def is_accepted(step: Step) -> Array:
            is_sound = is_negative_definite(step.trial.imag) & all_finite(step.point.inverse)
            return is_sound & (step.error <= jnp.maximum(law.tolerance(next_z), slack))

        step, tries = newton(law, next_z, guess, is_accepted, growth=1.5)
        bolder = jnp.maximum(factor ** jnp.where(tries <= _EASY_STEPS, 2, 1), _LEAST_FACTOR)
        milder = jnp.where(anchor.ok, factor**_RETREAT, factor)
        return *select(is_accepted(step), (step.point, bolder), (anchor, milder)), passes + tries

    def running(state: tuple) -> Array:
        anchor, _, passes = state
        return ~has_arrived(anchor) & (passes < _MAX_PASSES) & jnp.isfinite(target)

    start = no_solution(law), np.asarray(_FIRST_FACTOR, law.blocks.dtype), np.int32(0)
    end = jax.lax.while_loop(running, descend, start)[0]
    return end._replace(ok=has_arrived(end))
