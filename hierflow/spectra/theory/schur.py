"""The Schur complement `M(x)` of the bulk in the Hessian, on the signal sector."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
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
def _add_tile(totals: tuple[Array, ...], tile: _Tile, inverse: Array, slope: Array | None) -> tuple:
    """Add one tile to the three parts of `moments`. Only the upper entries of `D` are used."""
    width, z = len(inverse), tile.coordinates
    sides = jnp.concatenate([tile.blocks, tile.mixed], 1)
    solved = eliminate(inverse[:, :, None] + tile.blocks, sides)[0]
    rows, in_head = [_times(inverse[:, :, None], solved)], [-tile.mixed]
    if slope is not None:
        moved = _times(slope[:, :, None], solved)
        rows.append(_times(solved[:, :width].swapaxes(0, 1), moved))
        in_head.append(moved[:, width:])
    weighted = jnp.stack(rows) * tile.weights
    upper = weighted[:, *np.triu_indices(width)]
    parts = (
        _lower_gram(upper, z),
        einsum("sapn,in->saip", weighted[:, :, width:], z),
        einsum("sapn,aqn->spq", jnp.stack(in_head) * tile.weights, solved[:, width:]),
    )
    return jax.tree.map(jnp.add, totals, parts)


def _times(left: Float[Array, "a b #nodes"], right: Float[Array, "b c nodes"]) -> Array:
    """The matrix product at each node. On a CPU this is twenty times faster than a reduction."""
    return functools.reduce(jnp.add, (left[:, b, None] * row for b, row in enumerate(right)))


def _lower_gram(weights: Float[Array, "s e nodes"], z: Float[Array, "columns nodes"]) -> Array:
    """`z diag(weights) z^T` in panels of rows, with zeros to the right of each panel's diagonal."""
    panels, size = [], max(_PANEL, -(-len(z) // _MOST_PANELS))
    for start in range(0, len(z), size):
        before = z[: start + size]
        panel = einsum("sein,jn->seij", weights[:, :, None] * before[start:], before)
        panels.append(jnp.pad(panel, [(0, 0)] * 3 + [(0, len(z) - len(before))]))
    return jnp.concatenate(panels, axis=2)


def moments(
    law: Law, signal: Signal, point: Point, *, slope: bool = True
) -> Float[np.ndarray, "orders size size"]:
    """`M(x) + x I` and, if asked for, its derivative, in the law's units and in float64.

    With `B` the mixed derivative and `[X, Y] = (P + T)^(-1) [T, B]`, they are the means of

        [[P X (x) z z^T,  P Y (x) z],  [.,  H - B^T Y]]
        [[X^T P' X (x) z z^T,  X^T P' Y (x) z],  [.,  Y^T P' Y]]
    """
    scale, width, columns, orders = np.asarray(law.scale), law.width, signal.columns, 1 + slope
    padded, head = len(signal.tiles[0].coordinates), len(signal.head_hessian)
    rows, others = np.triu_indices(width)
    shapes = (len(rows), padded, padded), (width, padded, head), (head, head)
    totals = jax.device_put(tuple(np.zeros((orders, *shape), scale.dtype) for shape in shapes))
    solution = jax.device_put((np.asarray(point.inverse) * scale, point.slope if slope else None))
    for tile in signal.tiles:
        totals = _add_tile(totals, tile, *solution)
    upper, cross, corner = (np.array(total, np.float64) for total in totals)
    upper = np.tril(upper) + np.tril(upper, -1).mT

    place, size = np.zeros((width, width), int), width * columns
    place[rows, others] = place[others, rows] = np.arange(len(rows))
    main = upper[:, place, :columns, :columns].transpose(0, 1, 3, 2, 4).reshape(orders, size, size)
    cross = cross[:, :, :columns].reshape(orders, size, head)
    corner[0] += signal.head_hessian
    whole = np.block([[main, cross], [cross.mT, corner]])
    whole[0] /= scale
    if not np.isfinite(whole).all():
        raise RuntimeError(f"The Schur complement is not finite at x = {point.x * scale:.6g}.")
    return (whole + whole.mT) / 2


def slope_along(
    law: Law, signal: Signal, point: Point, directions: Float[np.ndarray, "size q"]
) -> Float[np.ndarray, "q q"]:
    """The derivative of `moments` between a few directions, which is far cheaper than all of it."""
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


class Probe(NamedTuple):
    """`M` and `M'` at a point of a gap, as float64 NumPy arrays."""

    point: Point
    value: np.ndarray
    slope: np.ndarray

    @property
    def x(self) -> float:
        return float(self.point.x)

    def newton(self) -> tuple[np.ndarray, np.ndarray]:
        """Each eigenvalue's Newton step to its root, ascending, and vectors with `v^T M' v = -1`.

        `M'` is negative definite, so step `j` has the sign of eigenvalue `j` of `M`.
        """
        return scipy.linalg.eigh(self.value, -self.slope)

    def at_edge(self, edge: ArrayLike) -> np.ndarray:
        """`M` at an edge just beyond this point. It goes as a square root there, so the change is
        twice the linear one."""
        return self.value + 2 * (float(np.asarray(edge)) - self.x) * self.slope


def probe(law: Law, signal: Signal, point: Point) -> Probe:
    """`M` and `M'` for blocks that depend on the inputs only through the signal coordinates."""
    value, slope = moments(law, signal, point)
    # M' <= -I in exact arithmetic; rounding beside a pole must not make it indefinite.
    sizes, axes = np.linalg.eigh(slope)
    slope = (axes * (np.minimum(sizes, 0) - 1)) @ axes.T
    return Probe(point, value - float(point.x) * np.eye(len(value)), slope)
