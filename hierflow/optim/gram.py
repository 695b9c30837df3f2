"""The spectral map as `(G G^T)^((a - 1) / 2) G`, from one symmetric eigendecomposition.

Forming `G G^T` squares the condition number, so eigenvalues below `8 eps` of the largest are
rounding. They are raised to that floor, which leaves the map linear in the directions it cannot
resolve and keeps the null space of a low-rank matrix empty.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.linalg import in_turn
from .batching import product
from .exact import Scalar, power_slopes
from .factorise import Matrix

Square = Float[Array, "rows rows"]

_FLOOR_IN_EPS = 8


def gram_power(matrix: Matrix, power: Scalar, tolerance: float) -> tuple[Matrix, Scalar]:
    """Map each singular value `s` to `s max(s, floor)^(power - 1)`, up to a common factor.

    A `tolerance` that reaches the floor, as in half precision, cuts the values below it.
    Also returns the rank: the squared norm of the result at power 0, rounded.
    """
    preconditioner, rank = _gram_function(product(matrix, matrix.T), (power - 1) / 2, tolerance)
    return product(preconditioner, matrix), rank


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gram_function(gram: Square, exponent: Scalar, tolerance: float) -> tuple[Square, Scalar]:
    values, vectors = in_turn(_eigh, gram)
    _, _, gain, rank = _gains(values, exponent, tolerance)
    return product(vectors * gain, vectors.T), rank


def _eigh(gram: Square) -> tuple[Array, Array]:
    return jnp.linalg.eigh(gram, symmetrize_input=False)


def _gains(values: Float[Array, " rows"], exponent: Scalar, tolerance: float) -> tuple[Array, ...]:
    """The eigenvalues over the largest, the same floored, their gains, and the rank."""
    floor = _FLOOR_IN_EPS * float(jnp.finfo(values.dtype).eps)
    relative = values / jnp.where(values[-1] == 0, 1, values[-1])
    floored = jnp.maximum(relative, floor)
    gain, weight = floored**exponent, jnp.maximum(relative, 0) / floored
    if tolerance**2 >= floor:
        cut = (relative <= tolerance**2) & (exponent != 0)
        gain, weight = jnp.where(cut, 0, gain), jnp.where(cut, 0, weight)
    return relative, floored, gain, jnp.round(weight.sum())


@_gram_function.defjvp
def _gram_function_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    """Divided differences of the gain, which stay finite where `eigh`'s derivative does not."""
    (gram, exponent), (d_gram, d_exponent) = primals, tangents
    values, vectors = in_turn(_eigh, gram)
    relative, floored, gain, rank = _gains(values, exponent, tolerance)
    inner = product(vectors.T, product(d_gram, vectors)) / jnp.where(values[-1] == 0, 1, values[-1])

    smooth = (relative == floored) & (gain > 0)
    slope = gain / floored
    larger = jnp.where(floored[:, None] > floored, slope[:, None], slope)
    gaps = relative[:, None] - relative
    quotients = (gain[:, None] - gain) / jnp.where(gaps == 0, 1, gaps)
    both = smooth[:, None] & smooth
    slopes = jnp.where(both, larger * power_slopes(floored, exponent), quotients)

    # Gains depend on eigenvalues relative to the largest, which moves too.
    by_largest = -jnp.where(smooth, exponent * gain, 0) * inner[-1, -1]
    core = slopes * inner + jnp.diag(by_largest + gain * jnp.log(floored) * d_exponent)
    result = product(vectors * gain, vectors.T)
    return (result, rank), (product(vectors, product(core, vectors.T)), jnp.zeros_like(rank))
