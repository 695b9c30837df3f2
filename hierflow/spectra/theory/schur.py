"""The Schur complement `M(x)` of the bulk in the Hessian, on the signal sector."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .equation import Law, einsum, eliminate
from .real_axis import Point

_NODES = 1024
_COLUMNS = 8
"""Tiles have a fixed number of nodes, and a multiple of this many columns, so that problems of
different sizes share their compiled code."""
_PANEL, _MOST_PANELS = 24, 4
"""A symmetric product is cut into panels of at least this many rows, to skip most of one half."""


class _Tile(NamedTuple):
    blocks: Float[Array, "m m nodes"]
    weights: Float[Array, " nodes"]
    coordinates: Float[Array, "columns nodes"]
    mixed: Float[Array, "m p nodes"]


class Signal(NamedTuple):
    """The signal sector: `m * columns` entries of `W`, row by row, then `p` finite parameters."""

    tiles: list[_Tile]
    head_hessian: Float[np.ndarray, "p p"]
    columns: int


def make_signal(
    blocks: ArrayLike, weights: ArrayLike, z: ArrayLike, mixed: ArrayLike, head_hessian: ArrayLike
) -> Signal:
    """Tile `(N, m, m)` blocks, their weights, `(N, columns)` coordinates and `(N, p, m)` mixed."""
    blocks, weights, z, mixed = map(np.asarray, (blocks, weights, z, mixed))
    columns = z.shape[1]
    padded = columns if columns < _COLUMNS else columns + -columns % _COLUMNS
    nodes = _NODES // 4 if len(z) <= _NODES // 4 else _NODES

    def cut(rows: np.ndarray, start: int, leading: tuple[int, ...]) -> np.ndarray:
        part = np.moveaxis(rows[start : start + nodes], 0, -1)
        whole = np.zeros((*leading, nodes), blocks.dtype)
        whole[tuple(map(slice, part.shape))] = part
        return whole

    arrays = np.where(weights[:, None, None] > 0, blocks, 0), weights, z, mixed.mT
    shapes = blocks.shape[1:], (), (padded,), mixed.mT.shape[1:]
    tiles = [
        _Tile(*jax.device_put([cut(rows, start, shape) for rows, shape in zip(arrays, shapes)]))
        for start in range(0, len(z), nodes)
    ]
    return Signal(tiles, np.asarray(head_hessian, np.float64), columns)


@jax.jit
def _add_tile(totals: tuple[Array, ...], tile: _Tile, inverse: Array) -> tuple:
    """Add one tile to the three parts of `moments`. Only the upper entries of `D` are used."""
    width, z = len(inverse), tile.coordinates
    sides = jnp.concatenate([tile.blocks, tile.mixed], 1)
    solved = eliminate(inverse[:, :, None] + tile.blocks, sides)[0]
    weighted = _times(inverse[:, :, None], solved) * tile.weights
    parts = (
        _lower_gram(weighted[np.triu_indices(width)], z),
        einsum("apn,in->aip", weighted[:, width:], z),
        einsum("apn,aqn->pq", -tile.mixed * tile.weights, solved[:, width:]),
    )
    return jax.tree.map(jnp.add, totals, parts)


def _times(left: Float[Array, "a b #nodes"], right: Float[Array, "b c nodes"]) -> Array:
    """The matrix product at each node. On a CPU this is twenty times faster than a reduction."""
    return functools.reduce(jnp.add, (left[:, b, None] * row for b, row in enumerate(right)))


def _lower_gram(weights: Float[Array, "entries nodes"], z: Float[Array, "columns nodes"]) -> Array:
    """`z diag(weights) z^T` in panels of rows, with zeros to the right of each panel's diagonal."""
    panels, size = [], max(_PANEL, -(-len(z) // _MOST_PANELS))
    for start in range(0, len(z), size):
        before = z[: start + size]
        panel = einsum("ein,jn->eij", weights[:, None] * before[start:], before)
        panels.append(jnp.pad(panel, [(0, 0)] * 2 + [(0, len(z) - len(before))]))
    return jnp.concatenate(panels, axis=1)


def moments(law: Law, signal: Signal, point: Point) -> Float[np.ndarray, "size size"]:
    """`M(x) + x I`, in the law's units and in float64.

    With `B` the mixed derivative and `[X, Y] = (P + T)^(-1) [T, B]`, it is the mean of

        [[P X (x) z z^T,  P Y (x) z],  [.,  H - B^T Y]].
    """
    scale, width, columns = np.asarray(law.scale), law.width, signal.columns
    padded, head = len(signal.tiles[0].coordinates), len(signal.head_hessian)
    rows, others = np.triu_indices(width)
    shapes = (len(rows), padded, padded), (width, padded, head), (head, head)
    totals = jax.device_put(tuple(np.zeros(shape, scale.dtype) for shape in shapes))
    inverse = jax.device_put(np.asarray(point.inverse) * scale)
    for tile in signal.tiles:
        totals = _add_tile(totals, tile, inverse)
    upper, cross, corner = (np.array(total, np.float64) for total in totals)
    upper = np.tril(upper) + np.tril(upper, -1).mT

    place, size = np.zeros((width, width), int), width * columns
    place[rows, others] = place[others, rows] = np.arange(len(rows))
    main = upper[place, :columns, :columns].transpose(0, 2, 1, 3).reshape(size, size)
    cross = cross[:, :columns].reshape(size, head)
    whole = np.block([[main, cross], [cross.T, corner + signal.head_hessian]]) / scale
    if not np.isfinite(whole).all():
        raise RuntimeError(f"The Schur complement is not finite at x = {point.x * scale:.6g}.")
    return (whole + whole.mT) / 2


def slope_along(
    law: Law, signal: Signal, point: Point, directions: Float[np.ndarray, "size q"]
) -> Float[np.ndarray, "q q"]:
    """The derivative of `moments` between a few directions, which is far cheaper than all of it.

    It is the mean of `U^T P' U`, where `U = X (x) z^T` on `W` and `Y` on the head.
    """
    scale, count, split = np.asarray(law.scale), directions.shape[1], law.width * signal.columns
    directions = np.pad(directions, ((0, 0), (0, -count % _COLUMNS))).astype(scale.dtype)
    spare = len(signal.tiles[0].coordinates) - signal.columns
    in_weights = directions[:split].reshape(law.width, signal.columns, -1).mT
    parts = np.pad(in_weights, ((0, 0), (0, 0), (0, spare))), directions[split:].T
    solution = np.asarray(point.inverse) * scale, point.slope
    total, *given = jax.device_put((0 * directions.T @ directions, *parts, *solution))
    for tile in signal.tiles:
        total = _add_slope(total, tile, *given)
    return np.array(total, np.float64)[:count, :count]


@jax.jit
def _add_slope(
    total: Array, tile: _Tile, in_weights: Array, in_head: Array, inverse: Array, slope: Array
) -> Array:
    sides = _times(tile.blocks, einsum("aqi,in->aqn", in_weights, tile.coordinates))
    sides += einsum("qp,apn->aqn", in_head, tile.mixed)
    solved = eliminate(inverse[:, :, None] + tile.blocks, sides)[0]
    return total + einsum("aqn,arn->qr", solved * tile.weights, _times(slope[:, :, None], solved))
