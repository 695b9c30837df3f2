"""The SVD behind the accurate routes, and the choice between LAPACK and Jacobi rotations."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .._core.checks import HIGHEST
from .jacobi import jacobi_svd

Stack = Float[Array, "batch rows columns"]
"""Wide matrices: `rows <= columns`."""

Factors = tuple[Float[Array, "batch rows rows"], Float[Array, "batch rows"], Stack]

JACOBI_MAX_ROWS = 8
_JACOBI_MAX_COLUMNS = 64
_JACOBI_MIN_BATCH = 32
_MAX_UNROLLED = 8


def product(left: Array, right: Array) -> Array:
    """`left @ right` at full precision. Tiny products are written out, so that they fuse."""
    if max(*left.shape[-2:], right.shape[-1]) > _MAX_UNROLLED:
        return jnp.matmul(left, right, precision=HIGHEST)
    terms = (left[..., :, k, None] * right[..., k, None, :] for k in range(left.shape[-1]))
    return functools.reduce(jnp.add, terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def factorise(matrices: Stack, method: str) -> Factors:
    """`left, values, right` with `matrices = left @ diag(values) @ right`, in any order."""
    batch, rows, columns = matrices.shape
    if method == "jacobi":
        return _merging(jacobi_svd, jacobi_svd)(matrices)
    if method == "svd" or rows > JACOBI_MAX_ROWS or columns > _JACOBI_MAX_COLUMNS:
        return _library_svd(matrices)
    return _merging(_many if batch >= _JACOBI_MIN_BATCH else _library_svd, _many)(matrices)


@factorise.defjvp
def _factorise_jvp(method: str, primals: tuple, tangents: tuple) -> tuple[Factors, Factors]:
    """Only second derivatives of the spectral map come here. They need distinct singular values."""
    left, values, right = factors = factorise(primals[0], method)
    turned = product(left.mT, tangents[0])
    inner = product(turned, right.mT)
    diagonal = jnp.eye(values.shape[-1], dtype=bool)
    mine, theirs = values[..., :, None], values[..., None, :]
    gaps = jnp.where(diagonal, 1, theirs**2 - mine**2)
    spin = jnp.where(diagonal, 0, inner * theirs + inner.mT * mine) / gaps
    d_values = jnp.diagonal(inner, axis1=-2, axis2=-1)
    d_right = (turned - product(spin, mine * right) - d_values[..., None] * right) / mine
    return factors, (product(left, spin), d_values, d_right)


def _library_svd(matrices: Stack) -> Factors:
    left, values, right = jnp.linalg.svd(matrices, full_matrices=False)
    return left, values, right


def _many(matrices: Stack) -> Factors:
    return jax.lax.platform_dependent(matrices, cpu=jacobi_svd, default=_library_svd)


def _merging(
    alone: Callable[[Stack], Factors], mapped: Callable[[Stack], Factors]
) -> Callable[[Stack], Factors]:
    """`alone`, except that each `vmap` merges its axis into the batch and calls `mapped`."""
    function = custom_vmap(alone)

    @function.def_vmap
    def merged(size: int, _: list, matrices: Array) -> tuple[Factors, tuple[bool, ...]]:
        factors = _merging(mapped, mapped)(jax.lax.collapse(matrices, 0, 2))
        split = lambda factor: factor.reshape(*matrices.shape[:2], *factor.shape[1:])
        return jax.tree.map(split, factors), (True, True, True)

    return function
