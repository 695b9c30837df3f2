"""The spectral map from an SVD, and its Frechet derivative by divided differences."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .factorise import Factors, Stack, factorise, product

PerMatrix = Float[Array, " batch"]
PerValue = Float[Array, "batch rows"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def exact_power(
    matrices: Stack, power: PerMatrix, tolerance: float, method: str
) -> tuple[Stack, PerMatrix]:
    """The unit-RMS map of matrices whose largest entries are near 1, and their ranks."""
    return _assemble(matrices, factorise(matrices, method), power, tolerance)[:2]


def power_slopes(values: PerValue, power: PerMatrix) -> Float[Array, "batch rows rows"]:
    """`(x^p - y^p) / (x - y)` over `max(x, y)^(p - 1)`, for all pairs of positive values.

    It is formed without cancellation, and tends to `p` as the two values meet.
    """
    mine, theirs, power = values[:, :, None], values[:, None, :], power[:, None, None]
    gap = jnp.log(jnp.minimum(mine, theirs) / jnp.maximum(mine, theirs))
    apart = gap < 0
    gap = jnp.where(apart, gap, -1)
    return jnp.where(apart, jnp.expm1(power * gap) / jnp.expm1(gap), power)


def _assemble(
    matrices: Stack, factors: Factors, power: PerMatrix, tolerance: float
) -> tuple[Stack, PerMatrix, Bool[Array, "batch rows"], PerValue]:
    """The map, the rank, which singular values count, and what each of them becomes."""
    left, values, right = factors
    largest, power = values.max(-1, keepdims=True), power[:, None]
    # Written so that a NaN counts as live: a failed factorisation must not pass for rank zero.
    live = ~(values <= tolerance * largest)
    # With the value that maps highest as the unit, no power can overflow.
    unit = jnp.where(power < 0, jnp.where(live, values, largest).min(-1, keepdims=True), largest)
    unit = jnp.where(unit == 0, 1, unit)
    mapped = jnp.where(live, jnp.where(live, values / unit, 1) ** power, 0)
    # Power 1 amplifies no rounding, so it needs no rank tolerance.
    mapped = jnp.where((power == 1) & ~live, jax.lax.stop_gradient(values / unit), mapped)
    energy = jnp.square(mapped).sum(-1, keepdims=True)
    mapped *= math.sqrt(math.prod(matrices.shape[1:])) / jnp.sqrt(jnp.where(energy == 0, 1, energy))
    result = product(left * mapped[:, None, :], right)
    return result, live.sum(-1).astype(values.dtype), live, mapped


@exact_power.defjvp
def _exact_power_jvp(tolerance: float, method: str, primals: tuple, tangents: tuple) -> tuple:
    """The Daleckii-Krein formula for singular values, then the unit-RMS projection.

    With `E = P^T dG Q` and `f` the mapped values, the symmetric part of `E` is weighted by
    `(f_i - f_j) / (s_i - s_j)`, its skew part by `(f_i + f_j) / (s_i + s_j)`, and what lies outside
    the row space by `f_i / s_i`. A change that would raise the rank has an infinite slope for
    powers below 1. It is given slope zero, as the rank tolerance implies.
    """
    (matrices, power), (d_matrices, d_power) = primals, tangents
    left, values, right = factors = factorise(matrices, method)
    result, rank, live, mapped = _assemble(matrices, factors, power, tolerance)
    right = jnp.where(live[..., None], right, 0)
    safe = jnp.where(live, values, 1)
    gain = jnp.where(live, mapped / safe, 0)
    gain = jnp.where((power[:, None] == 1) & ~live, gain.max(-1, keepdims=True), gain)

    values, mapped = jnp.where(live, values, 0), jnp.where(live, mapped, 0)
    larger_gain = jnp.where(values[:, :, None] > values[:, None], gain[:, :, None], gain[:, None])
    both = live[:, :, None] & live[:, None]
    symmetric = larger_gain * jnp.where(both, power_slopes(safe, power), 1)
    means = (mapped[:, :, None] + mapped[:, None]) / (safe[:, :, None] + safe[:, None])
    skew = jnp.where(both, means, larger_gain)

    turned = product(left.mT, d_matrices)
    inner = product(turned, right.mT)
    core = ((symmetric + skew) / 2 - gain[..., None]) * inner + (symmetric - skew) / 2 * inner.mT
    by_power = mapped * jnp.log(safe) * d_power[:, None]
    change = gain[..., None] * turned + product(core, right) + by_power[..., None] * right
    change = product(left, change)
    change -= result * (result * change).mean((1, 2), keepdims=True)
    return (result, rank), (change, jnp.zeros_like(rank))
