"""The Schur complement `M(x)` of the bulk in the Hessian, on the signal sector."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .equation import Law, Point, einsum, eliminate, tile

_COLUMNS = 8
"""Tiles have a multiple of this many columns, and are added one at a time, so that problems of
different sizes share their compiled code."""
_PANEL, _MOST_PANELS = 24, 4
"""A symmetric product is cut into panels of at least this many rows, to skip most of one half."""


class _Tile(NamedTuple):
    blocks: Float[Array, "m m nodes"]
    weights: Float[Array, " nodes"]
    coordinates: Float[Array, "columns nodes"]
    mixed: Float[Array, "m p nodes"]


class Signal:
    """The signal sector: `m * columns` entries of `W`, row by row, then `p` finite parameters."""

    def __init__(
        self,
        blocks: Float[np.ndarray, "N m m"],
        weights: Float[np.ndarray, " N"],
        z: Float[np.ndarray, "N columns"],
        mixed: Float[np.ndarray, "N p m"],
        head_hessian: Float[np.ndarray, "p p"],
    ) -> None:
        self.columns, self.head_hessian = z.shape[1], np.asarray(head_hessian, np.float64)
        self.spare = 0 if self.columns < _COLUMNS else -self.columns % _COLUMNS
        z = np.pad(z, ((0, 0), (0, self.spare)))
        arrays = np.where(weights[:, None, None] > 0, blocks, 0), weights, z, mixed.mT
        tiled = (np.ascontiguousarray(tile(rows), blocks.dtype) for rows in arrays)
        self.tiles = jax.device_put(list(map(_Tile, *tiled)))

    def moments(self, law: Law, point: Point) -> Float[np.ndarray, "size size"]:
        """`M(x) + x I`, in the law's units and in float64.

        With `B` the mixed derivative and `[X, Y] = (P + T)^(-1) [T, B]`, it is the mean of

            [[P X (x) z z^T,  P Y (x) z],  [.,  H - B^T Y]].
        """
        scale, width, columns = np.asarray(law.scale), law.width, self.columns
        padded, head, size = columns + self.spare, len(self.head_hessian), width * columns
        rows, others = np.triu_indices(width)
        shapes = (len(rows), padded, padded), (width, padded, head), (head, head)
        totals = jax.device_put(tuple(np.zeros(shape, scale.dtype) for shape in shapes))
        inverse = jax.device_put(point.inverse * scale)
        for each in self.tiles:
            totals = _add_tile(totals, each, inverse)
        upper, cross, corner = (np.array(total, np.float64) for total in totals)
        main, upper = np.zeros((width, width, columns, columns)), upper[:, :columns, :columns]
        main[rows, others] = main[others, rows] = np.tril(upper) + np.tril(upper, -1).mT
        main, cross = (
            main.swapaxes(1, 2).reshape(size, size),
            cross[:, :columns].reshape(size, head),
        )
        whole = np.block([[main, cross], [cross.T, corner + self.head_hessian]]) / scale
        if not np.isfinite(whole).all():
            raise RuntimeError(f"The Schur complement is not finite at x = {point.x * scale:.6g}.")
        return (whole + whole.mT) / 2

    def slope_along(
        self, law: Law, point: Point, directions: Float[np.ndarray, "size q"]
    ) -> Float[np.ndarray, "q q"]:
        """The derivative of `moments` between a few directions, which is far cheaper than all.

        It is the mean of `U^T P' U`, where `U = X (x) z^T` on `W` and `Y` on the head.
        """
        scale, count, split = np.asarray(law.scale), directions.shape[1], law.width * self.columns
        directions = np.pad(directions, ((0, 0), (0, -count % _COLUMNS))).astype(scale.dtype)
        in_weights = directions[:split].reshape(law.width, self.columns, -1).mT
        parts = np.pad(in_weights, ((0, 0), (0, 0), (0, self.spare))), directions[split:].T
        solution = point.inverse * scale, point.slope
        total, *given = jax.device_put((0 * directions.T @ directions, *parts, *solution))
        for each in self.tiles:
            total = _add_slope(total, each, *given)
        return np.array(total, np.float64)[:count, :count]


@jax.jit
def _add_tile(totals: tuple[Array, ...], nodes: _Tile, inverse: Array) -> tuple:
    """Add one tile to the three parts of `moments`. Only the upper entries of `D` are used."""
    width, z = len(inverse), nodes.coordinates
    sides = jnp.concatenate([nodes.blocks, nodes.mixed], 1)
    solved = eliminate(inverse[:, :, None] + nodes.blocks, sides)[0]
    weighted = _times(inverse[:, :, None], solved) * nodes.weights
    parts = (
        _lower_gram(weighted[np.triu_indices(width)], z),
        einsum("apn,in->aip", weighted[:, width:], z),
        einsum("apn,aqn->pq", -nodes.mixed * nodes.weights, solved[:, width:]),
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


@jax.jit
def _add_slope(
    total: Array, nodes: _Tile, in_weights: Array, in_head: Array, inverse: Array, slope: Array
) -> Array:
    sides = _times(nodes.blocks, einsum("aqi,in->aqn", in_weights, nodes.coordinates))
    sides += einsum("qp,apn->aqn", in_head, nodes.mixed)
    solved = eliminate(inverse[:, :, None] + nodes.blocks, sides)[0]
    return total + einsum("aqn,arn->qr", solved * nodes.weights, _times(slope[:, :, None], solved))
