"""Choosing a route for a stack of matrices, and guarding it against extreme or non-finite input."""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .batching import TINY, batch_last
from .exact import Scalar, assemble, exact_power
from .factorise import Matrix, factorise_many, uses_jacobi
from .gram import gram_power

Method = Literal["accurate", "fast", "svd", "jacobi", "gram"]
Route = Callable[[Array, Array], tuple[Array, Array]]

_FAST_IS_ACCURATE_UP_TO = 32
_JACOBI_MIN_STACK = 32


class Mapped(NamedTuple):
    """Mapped matrices, NaN unless `valid` (the input was finite) and `sound` (so is the output)."""

    matrix: Float[Array, "*stack rows columns"]
    rank: Float[Array, "*stack"]
    valid: Bool[Array, "*stack"]
    sound: Bool[Array, "*stack"]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def map_stack(
    matrices: Float[Array, "stack rows columns"],
    powers: Float[Array, " stack"],
    method: str,
    tolerance: float | None,
    stored: np.dtype,
) -> Mapped:
    """The unit-RMS map of wide matrices whose entries were rounded to the dtype `stored`."""
    count, rows, columns = matrices.shape
    if method == "jacobi" and rows > TINY:
        raise ValueError(
            f'method="jacobi" needs a side of at most {TINY}, but the matrix has sides {rows} and '
            f'{columns}. Use method="svd".'
        )
    eps = float(jnp.finfo(matrices.dtype).eps)
    cut = _rank_tolerance(stored, columns) if tolerance is None else max(tolerance, eps)
    if method == "fast" and columns <= _FAST_IS_ACCURATE_UP_TO:
        method = "accurate"

    tiny = uses_jacobi((rows, columns), method)
    if tiny:
        one = lambda matrix, power: _tiny(matrix, power, cut, method)
    elif method in ("accurate", "svd"):
        one = functools.partial(_guarded, lambda *pair: exact_power(*pair, cut, method))
    else:
        one = functools.partial(_guarded, _approximate(method, cut, stored))
    if count == 1:
        return jax.tree.map(lambda field: field[None], one(matrices[0], powers[0]))
    if tiny and count < _JACOBI_MIN_STACK:  # Too few to repay compiling the Jacobi kernel.
        return jax.lax.map(lambda pair: one(*pair), (matrices, powers))
    return jax.vmap(one)(matrices, powers)


def _rank_tolerance(dtype: np.dtype, side: int) -> float:
    """Above the rounding of the entries and of the SVD, and no higher.

    The usual `side * eps` would cut real signal in float32, and everything in bfloat16.
    """
    info = jnp.finfo(dtype)
    return float(info.eps) * {64: max(side, 16), 32: max(math.sqrt(side), 8)}.get(info.bits, 1)


def _approximate(method: str, tolerance: float, stored: np.dtype) -> Route:
    gram = lambda matrix, power: gram_power(matrix, power, tolerance)

    def route(matrix: Matrix, power: Scalar) -> tuple[Matrix, Scalar]:
        result, rank = gram(matrix, power)
        energy = jnp.square(result).mean()
        return result * jax.lax.rsqrt(jnp.where(energy == 0, 1, energy)), rank

    return route


def _guarded(route: Route, matrix: Array, power: Array) -> Mapped:
    """Run `route` on finite entries of size at most about 1. A batch may be on the last axis."""
    sizes = jnp.abs(jax.lax.stop_gradient(matrix))
    largest = jnp.where(jnp.isnan(sizes), jnp.inf, sizes).max((0, 1))
    valid = jnp.isfinite(largest) & jnp.isfinite(power)
    # The map ignores scale, so a constant factor changes neither it nor its derivative.
    ceiling = 1 / float(jnp.finfo(matrix.dtype).tiny)
    scale = 1 / jnp.where(largest > 0, jnp.minimum(largest, ceiling), 1)
    result, rank = route(jnp.where(valid, matrix * scale, 0), power)
    sound = valid & jnp.isfinite(result.sum((0, 1)))
    return Mapped(jnp.where(sound, result, jnp.nan), rank, valid, sound)


def _differentiable(matrix: Matrix, power: Scalar, tolerance: float, method: str) -> Mapped:
    return _guarded(lambda *pair: exact_power(*pair, tolerance, method), matrix, power)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _tiny(matrix: Matrix, power: Scalar, tolerance: float, method: str) -> Mapped:
    """Where no derivative is taken, `vmap` moves the batch last for the whole map."""
    many = lambda matrices, powers: assemble(factorise_many(matrices, method), powers, tolerance)[
        :2
    ]
    one = lambda matrix, power: _differentiable(matrix, power, tolerance, method)
    return batch_last(one, functools.partial(_guarded, many))(matrix, power)


@_tiny.defjvp
def _tiny_jvp(tolerance: float, method: str, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(lambda *pair: _differentiable(*pair, tolerance, method), primals, tangents)
