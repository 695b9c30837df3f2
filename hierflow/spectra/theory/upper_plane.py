"""The solution of the block-Wishart equation above the real axis.

Far above the spectrum `P` is nearly `ratio (E[T] - z)`, and Newton's method converges from there.
The solver then lowers `Im z` by a factor at a time, each solution being the guess for the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Int

from ..._core.trees import select
from .equation import Law, is_negative_definite, linearise

_MAX_PASSES = 600
"""Passes over the nodes before a solve gives up. From a neighbour it takes about three."""
_NEWTON_STEPS = 8
"""Newton's method converges in fewer from a good guess, so after these the step is too long."""
_FIRST_FACTOR, _LEAST_FACTOR = 0.2, 1e-6
"""By which `Im z` falls in one step."""
_EASY_STEPS = 3
"""A point that took fewer Newton steps than this lets the next step down be twice as long."""
_RETREAT = 0.4
"""After a failure, go this share of the step again, in the logarithm of the height."""
_ROUGH_SHARE = 0.01
"""The error allowed at a point on the way, as a share of its height."""


class Solution(NamedTuple):
    """`P = S^(-1)` at `z`, which is lifted to just above the axis if it was asked for on it."""

    z: Complex[Array, ""]
    inverse: Complex[Array, "m m"]
    slope: Complex[Array, "m m"]
    inertia: Int[Array, " 3"]
    ok: Bool[Array, ""]

    def at(self, z: Array) -> Complex[Array, "m m"]:
        """`P` at a nearby point to first order, which also cancels the skirt of an atom."""
        return self.inverse + (z - self.z) * self.slope

    def in_gap(self) -> Bool[Array, ""]:
        """Whether `Im P` is only the effect of the lift, so that the density below is zero."""
        # Going down to the axis leaves a band's negative `Im P` as it is, and cancels a gap's.
        below = self.at(self.z.real).imag
        return below.trace() > 0.3 * self.inverse.imag.trace()


class _Descent(NamedTuple):
    anchor: Solution
    """The lowest point solved so far."""
    z: Array
    """The point being solved, with its trial `inverse`, last `error` and Newton steps `tries`."""
    inverse: Array
    factor: Array
    """The height of `z` over that of the anchor."""
    error: Array
    tries: Array
    passes: Array
    done: Array


def no_solution(law: Law) -> Solution:
    """A stand-in for the neighbour of the first point."""
    dtype = np.result_type(law.blocks.dtype, np.complex64)
    identity = -1j * np.eye(law.width, dtype=dtype)
    fields = np.array(1j, dtype), identity, identity, np.zeros(3, np.int32), np.False_
    return Solution(*map(jnp.asarray, fields))


@jax.jit
def solve_above(law: Law, z: Array, neighbour: Solution) -> Solution:
    """Newton from a neighbouring solution; if that fails, continuation down from far above `z`.

    A point is accepted only if `Im P` is negative definite and the residual is well below `Im z`.
    That solution is unique, so a wrong branch cannot pass.
    """
    target = jax.lax.complex(z.real, jnp.maximum(z.imag, 4 * law.tolerance(z)))
    top = jax.lax.complex(z.real, jnp.maximum(target.imag, 2 * law.bound))
    far = law.far_solution(top)

    def one_pass(state: _Descent) -> _Descent:
        step = linearise(law, state.inverse, state.z)
        final = state.z == target
        slack = jnp.where(final, 0, _ROUGH_SHARE * state.z.imag)
        tolerance = jnp.maximum(law.tolerance(state.z), slack)
        improved = state.inverse + step.correction
        small = step.error <= tolerance
        accept = small & is_negative_definite(state.inverse.imag) & jnp.isfinite(improved).all()
        stuck = ~(step.error < 1.5 * state.error) | (state.tries >= _NEWTON_STEPS)
        reject = ~accept & stuck
        found = Solution(state.z, improved, step.slope, step.inertia, accept)
        anchor = select(accept, found, state.anchor)
        bolder = state.factor ** jnp.where(state.tries < _EASY_STEPS, 2, 1)
        milder = jnp.where(anchor.ok, state.factor**_RETREAT, state.factor)
        factor = jnp.where(accept, jnp.maximum(bolder, _LEAST_FACTOR), milder)
        # With no anchor, the neighbour's guess has failed, and the descent starts from the top.
        lower = jax.lax.complex(z.real, jnp.maximum(target.imag, factor * anchor.z.imag))
        next_z = jnp.where(anchor.ok, lower, top)
        guess = jnp.where(anchor.ok, anchor.at(next_z), far)
        moved = state._replace(
            anchor=anchor,
            z=next_z,
            inverse=guess,
            factor=factor,
            error=jnp.full_like(step.error, jnp.inf),
            tries=jnp.zeros_like(state.tries),
            done=accept & final,
        )
        stayed = state._replace(inverse=improved, error=step.error, tries=state.tries + 1)
        return select(accept | reject, moved, stayed)._replace(passes=state.passes + 1)

    real, count = law.blocks.dtype, jnp.zeros((), jnp.int32)
    start = _Descent(
        anchor=no_solution(law),
        z=jnp.where(neighbour.ok, target, top),
        inverse=jnp.where(neighbour.ok, neighbour.at(target), far),
        factor=jnp.asarray(_FIRST_FACTOR, real),
        error=jnp.asarray(jnp.inf, real),
        tries=count,
        passes=count,
        done=jnp.asarray(False),
    )

    def running(state: _Descent) -> Array:
        return ~state.done & (state.passes < _MAX_PASSES) & jnp.isfinite(target)

    end = jax.lax.while_loop(running, one_pass, start)
    return end.anchor._replace(ok=end.done)
