"""The SVD behind the accurate routes: LAPACK's, or Jacobi rotations for many tiny matrices."""

import functools

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from .._core.jaxlib import in_turn
from .batching import TINY, batch_last, product, symmetric_product
from .jacobi import jacobi_svd

Matrix = Float[Array, "rows columns"]
"""A wide matrix: `rows <= columns`."""

Factors = tuple[Float[Array, "rows rows *batch"], Float[Array, " rows *batch"], Array]

JACOBI_MAX_COLUMNS = 64
_GRAM_MIN_ROWS = 32  # Below this, either route takes microseconds.


def uses_jacobi(shape: tuple[int, ...], method: str) -> bool:
    """Whether a batch of matrices of this shape goes to `factorise_many`."""
    tiny = shape[0] <= TINY and shape[1] <= JACOBI_MAX_COLUMNS
    return tiny and method in ("accurate", "jacobi")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def factorise(matrix: Matrix, method: str) -> Factors:
    """`left, values, right` with `matrix = left @ diag(values) @ right`, in any order."""
    if method == "accurate" and matrix.dtype == jnp.float32 and len(matrix) >= _GRAM_MIN_ROWS:
        # An accelerator's float64 can be many times slower than its float32.
        return jax.lax.platform_dependent(
            matrix, cpu=sequential_vmap(_svd_by_gram), default=_library_svd
        )
    if not uses_jacobi(matrix.shape, method):
        return _library_svd(matrix)

    def many(matrices: Array) -> Factors:
        return factorise_many(matrices, method)

    def alone(matrix: Matrix) -> Factors:
        return jax.tree.map(lambda factor: factor[..., 0], many(matrix[..., None]))

    return batch_last(alone if method == "jacobi" else _library_svd, many)(matrix)


def factorise_many(matrices: Float[Array, "rows columns batch"], method: str) -> Factors:
    """The factors of tiny matrices, with the batch on the last axis."""
    if method == "jacobi":
        return jacobi_svd(matrices)
    library = jax.vmap(_library_svd, in_axes=-1, out_axes=-1)
    return jax.lax.platform_dependent(matrices, cpu=jacobi_svd, default=library)


@factorise.defjvp
def _factorise_jvp(method: str, primals: tuple, tangents: tuple) -> tuple[Factors, Factors]:
    """Only second derivatives of the spectral map come here. They need distinct singular values."""
    left, values, right = factors = factorise(primals[0], method)
    turned = product(left.T, tangents[0])
    inner = product(turned, right.T)
    diagonal, column = jnp.eye(len(values), dtype=bool), values[:, None]
    gaps = jnp.where(diagonal, 1, values**2 - column**2)
    spin = jnp.where(diagonal, 0, inner * values + inner.T * column) / gaps
    d_values = jnp.diagonal(inner)
    d_right = (turned - product(spin, column * right) - d_values[:, None] * right) / column
    return factors, (product(left, spin), d_values, d_right)


def _svd_by_gram(matrix: Matrix) -> Factors:
    """Of a float32 matrix, from the eigenvectors of `G G^T` in float64.

    Squaring costs half of the digits, and float64 has more than twice those of float32. So this is
    the more accurate of the two routes, and its work on the long side is only matrix products.
    """
    # Outside this block JAX would cut float64 down again. The `jit` keeps the types, and the caller
    # keeps `vmap` from reaching inside.
    with jax.enable_x64(True):
        left, rows = _turned_in_float64(matrix)
    values = jnp.linalg.norm(rows, axis=1)
    return left, values, rows / jnp.where(values > 0, values, 1)[:, None]


@jax.jit
def _turned_in_float64(matrix: Matrix) -> tuple[Array, Matrix]:
    wide = matrix.astype(jnp.float64)
    left = jnp.linalg.eigh(symmetric_product(wide, wide))[1]
    return left.astype(matrix.dtype), (left.T @ wide).astype(matrix.dtype)


def _library_svd(matrix: Matrix) -> Factors:
    # LAPACK stores columns one after another, so it reflects along the long side of a tall matrix
    # in contiguous memory. The transpose of a wide one is factorised about a third faster.
    columns, values, rows = in_turn(
        functools.partial(jnp.linalg.svd, full_matrices=False), matrix.T
    )
    left, right = rows.T, columns.T
    if matrix.shape[1] > JACOBI_MAX_COLUMNS:
        # Rounding adds up along long rows: LAPACK gives `ones((4, 10_000))` a second value of
        # 50 eps. In `p^T G q` such errors are of second order, so the rank tolerance can be small.
        values = jnp.abs((product(left.T, matrix) * right).sum(1))
    return left, values, right
