"""Choosing a route for a stack of matrices, and guarding it against extreme or non-finite input."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .batching import TINY, batch_last
from .exact import Scalar, assemble, exact_power
from .factorise import JACOBI_MAX_COLUMNS, Matrix, factorise_many, uses_jacobi
from .gram import gram_power, refined_power
from .polynomial import polynomial_power

Method = Literal[
    "accurate", "fast", "svd", "jacobi", "gram", "refined", "polynomial", "polynomial_bfloat16"
]
Route = Callable[[Array, Array], tuple[Array, Array]]

_FAST_IS_ACCURATE_UP_TO = 32
_JACOBI_MIN_STACK = 32
# The rank tolerance by the bits of the stored dtype. Half precision is computed in float32, so only
# its storage rounds. The usual `max(m, n) eps` would cut signal in float32, and all in bfloat16.
_TOLERANCE_IN_EPS = {64: 256, 32: 8, 16: 1}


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
    if method == "jacobi" and not uses_jacobi((rows, columns), method):
        raise ValueError(
            f'method="jacobi" takes sides of at most {TINY} and {JACOBI_MAX_COLUMNS}, but the '
            f'matrix has sides {rows} and {columns}. Use method="svd".'
        )
    cut = _TOLERANCE_IN_EPS.get(jnp.finfo(stored).bits, 1) * float(jnp.finfo(stored).eps)
    if tolerance is not None:
        cut = max(tolerance, float(jnp.finfo(matrices.dtype).eps))
    if method == "fast" and columns <= _FAST_IS_ACCURATE_UP_TO:
        method = "accurate"
    elif method == "fast" and (matrices.dtype == np.float64 or tolerance is not None):
        method = "gram"
    elif method == "fast":
        route = functools.partial(map_stack, tolerance=tolerance, stored=stored)
        cpu, other = (functools.partial(route, method=m) for m in ("gram", "polynomial_bfloat16"))
        return jax.lax.platform_dependent(matrices, powers, cpu=cpu, default=other)

    tiny = uses_jacobi((rows, columns), method)
    one: Callable[[Matrix, Scalar], Mapped]
    if tiny:
        one = functools.partial(_tiny, cut, method)
    elif method in ("accurate", "svd"):
        one = functools.partial(_differentiable, cut, method)
    else:
        one = functools.partial(_guarded, functools.partial(_approximate, method, cut, stored))
    if method.startswith("polynomial"):
        powers = jnp.where((powers >= 0) & (powers <= 1), powers, jnp.nan)
    if count == 1:
        return jax.tree.map(lambda field: field[None], one(matrices[0], powers[0]))
    if tiny and count < _JACOBI_MIN_STACK:  # Too few to repay compiling the Jacobi kernel.
        return jax.lax.map(lambda pair: one(*pair), (matrices, powers))
    return jax.vmap(one)(matrices, powers)


def _approximate(
    method: str, tolerance: float, stored: np.dtype, matrix: Matrix, power: Scalar
) -> tuple[Matrix, Scalar]:
    if method in ("gram", "refined"):
        route = gram_power if method == "gram" else refined_power
        result, rank = route(matrix, power, tolerance)
    else:
        half = method == "polynomial_bfloat16" or stored == jnp.bfloat16
        operands = jnp.bfloat16 if half else matrix.dtype
        result, rank = polynomial_power(matrix, power, tolerance, operands)
    energy = jnp.square(result).mean()
    return result * jax.lax.rsqrt(jnp.where(energy == 0, 1, energy)), rank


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


def _differentiable(tolerance: float, method: str, matrix: Matrix, power: Scalar) -> Mapped:
    return _guarded(lambda *pair: exact_power(*pair, tolerance, method), matrix, power)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tiny(tolerance: float, method: str, matrix: Matrix, power: Scalar) -> Mapped:
    """Where no derivative is taken, `vmap` moves the batch last for the whole map."""

    def many(matrices: Array, powers: Array) -> tuple[Array, Array]:
        return assemble(factorise_many(matrices, method), powers, tolerance)[:2]

    one = functools.partial(_differentiable, tolerance, method)
    return batch_last(one, functools.partial(_guarded, many))(matrix, power)


@_tiny.defjvp
def _tiny_jvp(tolerance: float, method: str, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(_differentiable, tolerance, method), primals, tangents)
