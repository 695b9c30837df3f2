"""One-sided Jacobi SVD for many tiny matrices at once, where a LAPACK call each is the whole cost.

Plane rotations make the rows orthogonal. No Gram matrix is factorised, so small singular values
keep their accuracy. The batch is the last axis, which turns every operation into a vector one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .batching import TINY

_MAX_SWEEPS = 30

# The rows of every matrix, each followed by the same row of the accumulated rotation.
Rows = Float[Array, "rows width batch"]
Mask = Bool[Array, " batch"]


def jacobi_svd(matrices: Float[Array, "rows columns batch"]) -> tuple[Array, Array, Array]:
    """The unsorted thin SVD of wide matrices whose largest entries are near 1.

    A matrix that has converged is no longer rotated, so its result does not depend on the rest of
    the batch. One that does not converge gets NaN singular values. Right vectors of singular
    values below `eps` are meaningless.
    """
    size, columns, batch = matrices.shape
    identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype)[..., None], (size, size, batch))
    rows = jnp.concatenate([matrices, identity], axis=1)

    def sweep(state: tuple) -> tuple:
        rows, active, count = state
        rounds = size - 1 + size % 2
        rows = jax.lax.fori_loop(0, rounds, lambda _, x: _play_round(x, columns, active), rows)
        return rows, active & _unfinished(rows, columns), count + 1

    def more(state: tuple) -> Array:
        _, active, sweeps = state
        return active.any() & (sweeps < _MAX_SWEEPS)

    active = jnp.full(batch, size > 1)
    if size > 1:
        rows, active, _ = jax.lax.while_loop(more, sweep, (rows, active, 0))
    values = jnp.where(active, jnp.nan, jnp.sqrt(_dot(rows, rows, columns)))
    right = rows[:, :columns] * (1 / jnp.where(values > 0, values, 1))[:, None]
    return rows[:, columns:].swapaxes(0, 1), values, right


def _play_round(rows: Rows, columns: int, active: Mask) -> Rows:
    """Make row `k` orthogonal to row `half + k`, by the smaller angle, and change partners."""
    half = len(rows) // 2
    upper, lower = rows[:half], rows[half : 2 * half]
    a, b = _dot(upper, upper, columns), _dot(lower, lower, columns)
    c = _dot(upper, lower, columns)
    gap = (b - a) / 2
    root = jnp.sqrt(gap * gap + c * c)
    turn = active & _oblique(a, b, c, 1.0)
    tangent = jnp.where(turn, c, 0) / jnp.where(turn, gap + jnp.where(gap < 0, -root, root), 1)
    # XLA does not vectorise a float64 rsqrt on a CPU.
    cosine = jnp.sqrt(1 / (1 + tangent * tangent))
    turned = [cosine[k] * (upper[k] - tangent[k] * lower[k]) for k in range(half)]
    turned += [cosine[k] * (lower[k] + tangent[k] * upper[k]) for k in range(half)]
    turned += list(rows[2 * half :])
    return jnp.stack([turned[seat] for seat in _next_seats(len(rows))])


def _next_seats(size: int) -> list[int]:
    """Where each seat's next row comes from, in a round-robin tournament.

    Rows move round a ring, so every round runs the same code. After a sweep every two rows have
    met once and are back in their seats. With an even count, row 0 stays; with an odd one, the
    last seat sits out.
    """
    half = size // 2
    ring = [*range(1 - size % 2, half), *range(size - 1, half - 1, -1)]
    sources = dict(zip(ring, ring[1:] + ring[:1]))
    return [sources.get(seat, seat) for seat in range(size)]


def _unfinished(rows: Rows, columns: int) -> Mask:
    squares = [_dot(row, row, columns) for row in rows]
    slack = 2 + math.sqrt(columns)
    oblique = [
        _oblique(squares[i], squares[j], _dot(rows[i], rows[j], columns), slack)
        for i in range(len(rows))
        for j in range(i)
    ]
    return functools.reduce(jnp.logical_or, oblique)


def _oblique(a: Array, b: Array, c: Array, slack: float) -> Array:
    """Whether rows with squared norms `a`, `b` and product `c` have a cosine over `slack * eps`.

    It is false for NaN, and for a row that holds only rounding error, since rotations would keep
    shrinking that row and never finish.
    """
    eps = float(jnp.finfo(a.dtype).eps)
    return (jnp.square(c / (slack * eps)) > a * b) & (jnp.minimum(a, b) > (eps / 4) ** 2)


def _dot(first: Array, second: Array, columns: int) -> Array:
    """Products of rows, without the accumulated rotation. Short ones are written out, to fuse."""
    if columns > TINY:
        return (first[..., :columns, :] * second[..., :columns, :]).sum(-2)
    return functools.reduce(jnp.add, (first[..., k, :] * second[..., k, :] for k in range(columns)))
