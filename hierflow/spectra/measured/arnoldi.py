"""The eigenvalue with the largest real part, of an operator that is not symmetric.

Nothing here calls `eig`, which does not lower for accelerators.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.linalg import dot, norm, normalise
from .krylov import Krylov

_ROUND, _MOST_STEPS = 6, 60
"""Convergence is checked after each round of this many products."""
_TOLERANCE = 2e-3
_SHIFT, _SQUARINGS = 16, 20
"""A larger shift ranks complex values better by their real part, and takes more squarings to part
two values. These part them from a gap of about 1e-4 of the largest entry."""


class RitzPair(NamedTuple):
    """A complex pair has its real part, a vector of its plane, and the plane's residual."""

    value: Float[Array, ""]
    vector: Float[Array, " size"]
    residual: Float[Array, ""]


def rightmost_pair(product: Callable[[Array], Array], start: Array) -> RitzPair:
    """Arnoldi's iteration from `start`, until that pair has converged or the steps are spent."""
    room = min(_MOST_STEPS, len(start))

    def one_round(state: tuple) -> tuple:
        done, krylov, _ = state
        steps = jnp.minimum(done + _ROUND, room)
        krylov = krylov.grow(product, jax.random.key(1), (done, steps))
        return steps, krylov, _rightmost(krylov.projected, steps)

    def unfinished(state: tuple) -> Array:
        done, _, pair = state
        return (pair.residual > _TOLERANCE * jnp.abs(pair.value)) & (done < room)

    zero = jnp.zeros((), start.dtype)
    unknown = RitzPair(zero, jnp.zeros(room, start.dtype), zero + jnp.inf)
    first = jnp.asarray(0, jnp.int32), Krylov.of(normalise(start)[0][None], room), unknown
    _, krylov, pair = jax.lax.while_loop(unfinished, one_round, first)
    return pair._replace(vector=dot(pair.vector, krylov.basis[:-1]))


def _rightmost(projected: Float[Array, "rows+1 rows"], steps: Array) -> RitzPair:
    """The Ritz pair of the first `steps` columns whose value has the largest real part.

    After a large shift that value has the largest modulus too, so repeated squaring of the matrix
    leaves only its eigenvector, or the plane of a complex pair.
    """
    taken = jnp.arange(projected.shape[1]) < steps
    matrix = projected[:-1] * taken[:, None]
    scale = jnp.abs(matrix).max()
    shifted = matrix / jnp.where(scale > 0, scale, 1) + _SHIFT * jnp.diag(taken.astype(scale.dtype))

    def square(_: Array, power: Array) -> Array:
        power = dot(power, power)
        return power / jnp.abs(power).max()

    power = jax.lax.fori_loop(0, _SQUARINGS, square, shifted)
    first = normalise(power[:, jnp.argmax(jnp.sum(power**2, axis=0))])[0]
    value = dot(first, dot(matrix, first))
    residual = norm(dot(projected, first) - value * jnp.append(first, 0))
    # A complex pair shows as a rotation of the plane that `first` spans with its image.
    second = normalise(dot(matrix, first) - value * first)[0]
    plane = jnp.stack([first, second], axis=1)
    on_plane = dot(plane.T, dot(matrix, plane))
    images = dot(projected, plane)
    off_plane = norm(images.at[:-1].add(-dot(plane, on_plane)).ravel())
    (a, b), (c, d) = on_plane
    is_complex = ((a - d) ** 2 + 4 * b * c < 0) & (off_plane < residual)
    real_part = jnp.where(is_complex, (a + d) / 2, value)
    return RitzPair(real_part, first, jnp.where(is_complex, off_plane, residual))
