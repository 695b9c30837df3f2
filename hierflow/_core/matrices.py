"""Powers of small positive semidefinite matrices, and orthonormal bases of a few rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .jaxlib import in_turn
from .linalg import dot, inner, symmetric


@jax.custom_jvp
def row_basis(rows: Float[Array, "m d"]) -> tuple[Float[Array, "m r"], Float[Array, "r d"]]:
    """`coordinates, basis` with `rows = coordinates @ basis`, for `r = min(m, d)` orthonormal rows.

    The coordinates are lower triangular with no negative diagonal entry. Where the rows are
    dependent, the basis is completed by arbitrary directions. Derivatives hold the basis fixed.
    """
    columns, triangle = in_turn(jnp.linalg.qr, rows.T)
    signs = jnp.where(jnp.diag(triangle) < 0, -1, 1).astype(rows.dtype)
    return triangle.T * signs, signs[:, None] * columns.T


@row_basis.defjvp
def _hold_basis_fixed(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    coordinates, basis = row_basis(*primals)
    return (coordinates, basis), (inner(tangents[0], basis), jnp.zeros_like(basis))


@jax.custom_jvp
def turning_row_basis(rows: Float[Array, "m d"]) -> tuple[Float[Array, "m r"], Float[Array, "r d"]]:
    """`row_basis` with its true derivative, in which the basis turns to follow the rows."""
    return row_basis(rows)


@turning_row_basis.defjvp
def _let_basis_turn(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    (rows,), (change,) = primals, tangents
    coordinates, basis = turning_row_basis(rows)
    # A dependent row has no direction of its own to follow, and a pivot of one keeps this finite.
    triangle = coordinates[: len(basis)]
    is_dependent = jnp.diag(triangle) <= jnp.finfo(rows.dtype).eps * jnp.abs(triangle).max(1)
    triangle += jnp.diag(is_dependent.astype(rows.dtype))
    inverse = in_turn(jnp.linalg.inv, triangle)
    moved = dot(inverse, change[: len(basis)])
    within = inner(moved, basis)
    # Within the span, the basis rotates so that the coordinates stay triangular.
    rotation = jnp.triu(within, 1) - jnp.triu(within, 1).T
    turned = moved + dot(rotation - within, basis)
    return (coordinates, basis), (inner(change, basis) + inner(rows, turned), turned)


@jax.custom_jvp
def symmetric_factor(factor: Float[Array, "m r"]) -> Float[Array, "m m"]:
    """The symmetric root of `F F^T`, in which a short row is as accurate as a long one.

    It is `F` times an orthogonal matrix, so `F F^T` is never formed.
    """
    if factor.shape[1] < len(factor):
        factor = jnp.pad(factor, ((0, 0), (0, len(factor) - factor.shape[1])))
    left, _, right = in_turn(lambda x: jnp.linalg.svd(x, full_matrices=False), factor)
    return inner(factor, dot(left, right))


@symmetric_factor.defjvp
def _root_of_gram(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    change = jax.jvp(lambda factor: psd_power(inner(factor, factor), 0.5), primals, tangents)[1]
    return symmetric_factor(*primals), change


def gram_factor(gram: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """`F` with `F F^T = gram`, in which a short row is as accurate as a long one."""
    squares = jnp.diag(gram)
    empty = squares <= 0
    norms = jnp.sqrt(jnp.where(empty, 1, squares))
    cosines = jnp.where(empty[:, None] | empty, 0, gram / norms[:, None] / norms)
    return norms[:, None] * psd_power(cosines, 0.5)


def psd_power(matrix: Array, power: ArrayLike, scale: ArrayLike | None = None) -> Array:
    """`matrix^power` on the range of a positive semidefinite matrix, and zero on its null space.

    Eigenvalues within rounding of `scale`, by default the trace, count as zero. The derivative is
    the divided-difference formula of Daleckii and Krein, which is finite at repeated eigenvalues.
    """
    scale = jnp.trace(matrix) if scale is None else scale
    cutoff = 8 * jnp.finfo(matrix.dtype).eps * jnp.asarray(scale, matrix.dtype)
    return _power(symmetric(matrix), jnp.asarray(power, matrix.dtype), cutoff)


def divided_differences(
    values: Float[Array, " m"], mapped: Float[Array, " m"], power: Array, on_law: Bool[Array, " m"]
) -> Float[Array, "m m"]:
    """`(f_i - f_j) / (x_i - x_j)` for all pairs, and the slope of `f` where two values meet.

    `f` is a multiple of `x^power` where `on_law` holds, and constant elsewhere. In the eigenbasis,
    these factors map the change of a matrix to that of its function (Daleckii and Krein). They are
    formed without cancellation, so they stay accurate at nearly repeated values.
    """
    safe = jnp.where(on_law, values, 1)
    gaps = jnp.log(jnp.minimum(safe[:, None], safe) / jnp.maximum(safe[:, None], safe))
    apart = jnp.where(gaps < 0, gaps, -1)
    factors = jnp.where(gaps < 0, jnp.expm1(power * apart) / jnp.expm1(apart), power)
    gains = mapped / safe
    of_larger = jnp.where(safe[:, None] > safe, gains[:, None], gains)
    distances = values[:, None] - values
    quotients = (mapped[:, None] - mapped) / jnp.where(distances == 0, 1, distances)
    return jnp.where(on_law[:, None] & on_law, factors * of_larger, quotients)


def _decompose(matrix: Array, power: Array, cutoff: Array) -> tuple[Array, Array, Array, Array]:
    values, vectors = in_turn(jnp.linalg.eigh, matrix)
    # Written so that a NaN eigenvalue is kept, and shows in the result.
    kept = ~(values <= jnp.maximum(cutoff, 0))
    values = jnp.where(kept, values, 1)
    return values, jnp.where(kept, values**power, 0), vectors, kept


@jax.custom_jvp
def _power(matrix: Array, power: Array, cutoff: Array) -> Array:
    _, mapped, vectors, _ = _decompose(matrix, power, cutoff)
    return inner(vectors * mapped, vectors)


@_power.defjvp
def _power_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    power, (matrix_dot, power_dot, _) = primals[1], tangents
    values, mapped, vectors, kept = _decompose(*primals)
    divided = divided_differences(jnp.where(kept, values, 0), mapped, power, kept)
    rotated = divided * dot(vectors.T, dot(matrix_dot, vectors))
    rotated += jnp.diag(mapped * jnp.log(values) * power_dot)
    return inner(vectors * mapped, vectors), inner(dot(vectors, rotated), vectors)
