"""Arnoldi's iteration, for operators that are not symmetric.

Nothing here calls `eig`, which does not lower for accelerators.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._core.linalg import dot, norm, normalise
from .krylov import extend

_ROUND, _MOST_STEPS = 6, 60
"""Convergence is checked after each round of this many products."""
_TOLERANCE = 2e-3
_SHIFT, _SQUARINGS = 16, 20


class RitzPairs(NamedTuple):
    """Ritz pairs. A complex one has its real part, a vector of its plane, and the plane's residual.

    Attributes:
        quotients: `vector . M vector`, which for a real pair is its value.
    """

    values: Float[Array, "*pairs"]
    vectors: Float[Array, "*pairs size"]
    residuals: Float[Array, "*pairs"]
    quotients: Float[Array, "*pairs"]


def arnoldi(
    product: Callable[[Array], tuple[Array, Array]], start: Array, steps: int
) -> tuple[Float[Array, "steps steps"], Array]:
    """The operator on the Krylov space of the unit vector `start`, in an orthonormal basis.

    `product` returns an image and anything else. The latter comes back for each basis vector.
    """

    def grow(basis: Array, row: Array) -> tuple[Array, tuple[Array, Array]]:
        image, other = product(basis[row])
        basis, coordinates = extend(basis, row + 1, image, jax.random.key(row + 1))
        return basis, (coordinates[:steps], other)

    basis = jnp.zeros((steps + 1, len(start)), start.dtype).at[0].set(start)
    columns, others = jax.lax.scan(grow, basis, jnp.arange(steps))[1]
    return columns.T, others


def outermost_ritz_pairs(product: Callable[[Array], Array], start: Array) -> RitzPairs:
    """The pairs with the largest and the smallest real part, once the outer one has converged."""
    room = min(_MOST_STEPS, len(start))

    def grow(row: Array, grown: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, projected = grown
        basis, coordinates = extend(basis, row + 1, product(basis[row]), jax.random.key(row + 1))
        return basis, projected.at[:, row].set(coordinates)

    def one_round(state: tuple) -> tuple:
        done, grown, _ = state
        steps = jnp.minimum(done + _ROUND, room)
        basis, projected = jax.lax.fori_loop(done, steps, grow, grown)
        signs = jnp.array([1, -1], start.dtype)
        pairs = jax.vmap(lambda sign: _rightmost(sign * projected, steps))(signs)
        pairs = pairs._replace(values=signs * pairs.values, quotients=signs * pairs.quotients)
        return steps, (basis, projected), pairs

    def unfinished(state: tuple) -> Array:
        done, _, pairs = state
        # The largest is always wanted, and the smallest too if it lies further from zero.
        is_wanted = jnp.abs(pairs.values) >= jnp.abs(pairs.values[0])
        missed = pairs.residuals > _TOLERANCE * jnp.abs(pairs.values).max()
        return (is_wanted & missed).any() & (done < room)

    basis = jnp.zeros((room + 1, len(start)), start.dtype).at[0].set(normalise(start)[0])
    projected = jnp.zeros((room + 1, room), start.dtype)
    zeros = jnp.zeros(2, start.dtype)
    unknown = RitzPairs(zeros, jnp.zeros((2, room), start.dtype), zeros + jnp.inf, zeros)
    first = jnp.asarray(0, jnp.int32), (basis, projected), unknown
    _, (basis, _), pairs = jax.lax.while_loop(unfinished, one_round, first)
    return pairs._replace(vectors=dot(pairs.vectors, basis[:-1]))


def _rightmost(projected: Float[Array, "rows+1 rows"], steps: Array) -> RitzPairs:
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
    return RitzPairs(real_part, first, jnp.where(is_complex, off_plane, residual), value)
