"""The spectral map as `(G G^T)^((a - 1) / 2) G`, from one symmetric eigendecomposition.

Forming `G G^T` squares the condition number, so eigenvalues below `8 eps` of the largest are
rounding. They are raised to that floor, which leaves the map linear in the directions it cannot
resolve and keeps the null space of a low-rank matrix empty.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .exact import PerMatrix, PerValue, power_slopes
from .factorise import Stack, product

Square = Float[Array, "batch rows rows"]

_FLOOR_IN_EPS = 8


def gram_power(matrices: Stack, power: PerMatrix, tolerance: float) -> tuple[Stack, PerMatrix]:
    """Map each singular value `s` to `s max(s, floor)^(power - 1)`, up to a common factor.

    A `tolerance` above the floor, which half precision has, cuts the values below it.
    Also returns the rank: the squared norm of the result at power 0, rounded.
    """
    preconditioner, rank = _gram_function(
        product(matrices, matrices.mT), (power - 1) / 2, tolerance
    )
    return product(preconditioner, matrices), rank


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _gram_function(gram: Square, exponent: PerMatrix, tolerance: float) -> tuple[Square, PerMatrix]:
    values, vectors = jnp.linalg.eigh(gram, symmetrize_input=False)
    _, _, gain, rank = _gains(values, exponent, tolerance)
    return product(vectors * gain[:, None], vectors.mT), rank


def _gains(values: PerValue, exponent: PerMatrix, tolerance: float) -> tuple[Array, ...]:
    """The eigenvalues over the largest, the same floored, their gains, and the rank."""
    floor = _FLOOR_IN_EPS * float(jnp.finfo(values.dtype).eps)
    relative = values / jnp.where(values[:, -1:] == 0, 1, values[:, -1:])
    floored = jnp.maximum(relative, floor)
    gain, weight = floored ** exponent[:, None], jnp.maximum(relative, 0) / floored
    if tolerance**2 > floor:
        cut = (relative <= tolerance**2) & (exponent[:, None] != 0)
        gain, weight = jnp.where(cut, 0, gain), jnp.where(cut, 0, weight)
    return relative, floored, gain, jnp.round(weight.sum(-1))


@_gram_function.defjvp
def _gram_function_jvp(tolerance: float, primals: tuple, tangents: tuple) -> tuple:
    """Divided differences of the gain, which stay finite where `eigh`'s derivative does not."""
    (gram, exponent), (d_gram, d_exponent) = primals, tangents
    values, vectors = jnp.linalg.eigh(gram, symmetrize_input=False)
    relative, floored, gain, rank = _gains(values, exponent, tolerance)
    largest = jnp.where(values[:, -1:] == 0, 1, values[:, -1:])
    inner = product(vectors.mT, product(d_gram, vectors)) / largest[..., None]

    smooth = (relative == floored) & (gain > 0)
    slope = gain / floored
    larger = jnp.where(floored[:, :, None] > floored[:, None], slope[:, :, None], slope[:, None])
    gaps = relative[:, :, None] - relative[:, None]
    quotients = (gain[:, :, None] - gain[:, None]) / jnp.where(gaps == 0, 1, gaps)
    both = smooth[:, :, None] & smooth[:, None]
    slopes = jnp.where(both, larger * power_slopes(floored, exponent), quotients)

    # Gains depend on eigenvalues relative to the largest, which moves too.
    by_largest = -jnp.where(smooth, exponent[:, None] * gain, 0) * inner[:, -1, -1:]
    diagonal = by_largest + gain * jnp.log(floored) * d_exponent[:, None]
    core = slopes * inner + diagonal[..., None] * jnp.eye(gram.shape[-1], dtype=gram.dtype)
    result = product(vectors * gain[:, None], vectors.mT)
    return (result, rank), (product(vectors, product(core, vectors.mT)), jnp.zeros_like(rank))
