"""One-sided Jacobi SVD for many tiny matrices at once, where a LAPACK call each is the whole cost.

Plane rotations make the rows orthogonal. No Gram matrix is factorised, so small singular values
keep their accuracy. The batch is the last axis, which turns every operation into a vector one.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_MAX_SWEEPS = 30
_MAX_UNROLLED = 8

# One row of every matrix, followed by the same row of the accumulated rotation.
Row = Float[Array, "columns+rows batch"]


def jacobi_svd(
    matrices: Float[Array, "batch rows columns"],
) -> tuple[
    Float[Array, "batch rows rows"], Float[Array, "batch rows"], Float[Array, "batch rows columns"]
]:
    """The unsorted thin SVD of wide matrices whose largest entries are near 1.

    A matrix that has converged is no longer rotated, so its result does not depend on the rest of
    the batch. One that does not converge gets NaN singular values. Right vectors of singular
    values below `eps` are meaningless.
    """
    batch, size, columns = matrices.shape
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), (batch, size, size))
    rows = list(jnp.concatenate([matrices, identity], axis=-1).transpose(1, 2, 0))
    active = jnp.zeros(batch, bool)
    if size > 1:
        rows, active = _orthogonalise(rows, columns)
    values = jnp.stack([jnp.sqrt(_dot(row, row, columns)) for row in rows], axis=-1)
    rotated = jnp.stack(rows).transpose(2, 0, 1)
    right = rotated[..., :columns] / jnp.where(values > 0, values, 1)[..., None]
    return rotated[..., columns:].mT, jnp.where(active[:, None], jnp.nan, values), right


def _orthogonalise(rows: list[Row], columns: int) -> tuple[list[Row], Bool[Array, " batch"]]:
    """Sweep until all rows are orthogonal. Also returns which matrices are still not."""
    size = len(rows)
    seats = size - 1 + size % 2

    def play_round(rows: list[Row], active: Array) -> list[Row]:
        # A round-robin tournament. Rows move one seat on, so every round runs the same code,
        # and they are back in their places after a sweep.
        rows = list(rows)
        pairs = [(i, seats - i) for i in range(1, seats // 2 + 1)] + [(0, seats)] * (seats < size)
        for i, j in pairs:
            rows[i], rows[j] = _rotate(rows[i], rows[j], columns, active)
        return [*rows[1:seats], rows[0], *rows[seats:]]

    def sweep(state: tuple) -> tuple:
        rows, active, count = state
        rows = jax.lax.fori_loop(0, seats, lambda _, rows: play_round(rows, active), rows)
        return rows, active & _unfinished(rows, columns), count + 1

    start = (rows, jnp.ones(rows[0].shape[-1], bool), 0)
    return jax.lax.while_loop(lambda s: s[1].any() & (s[2] < _MAX_SWEEPS), sweep, start)[:2]


def _rotate(first: Row, second: Row, columns: int, active: Array) -> tuple[Row, Row]:
    """Rotate two rows by the smaller angle that makes them orthogonal."""
    a, b, c = (
        _dot(first, first, columns),
        _dot(second, second, columns),
        _dot(first, second, columns),
    )
    gap = (b - a) / 2
    root = jnp.sqrt(gap * gap + c * c)
    turn = active & _oblique(a, b, c, 1.0)
    tangent = jnp.where(turn, c, 0) / jnp.where(turn, gap + jnp.where(gap < 0, -root, root), 1)
    cosine = jax.lax.rsqrt(1 + tangent * tangent)
    return cosine * (first - tangent * second), cosine * (second + tangent * first)


def _unfinished(rows: list[Row], columns: int) -> Bool[Array, " batch"]:
    squares = [_dot(row, row, columns) for row in rows]
    slack = 2 + math.sqrt(columns)
    oblique = [
        _oblique(squares[i], squares[j], _dot(rows[i], rows[j], columns), slack)
        for i in range(len(rows))
        for j in range(i)
    ]
    return functools.reduce(operator.or_, oblique)


def _oblique(a: Array, b: Array, c: Array, slack: float) -> Bool[Array, " batch"]:
    """Whether rows with squared norms `a`, `b` and product `c` have a cosine over `slack * eps`.

    False for a row of pure rounding error, which could shrink for ever, and for NaN.
    """
    eps = float(jnp.finfo(a.dtype).eps)
    return (jnp.square(c / (slack * eps)) > a * b) & (jnp.minimum(a, b) > (eps / 4) ** 2)


def _dot(first: Row, second: Row, columns: int) -> Float[Array, " batch"]:
    if columns > _MAX_UNROLLED:
        return (first[:columns] * second[:columns]).sum(0)
    return functools.reduce(operator.add, (first[k] * second[k] for k in range(columns)))
