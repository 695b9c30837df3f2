"""The bulk of many sampled blocks: its law, its edges, and how far they stray at a finite size."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .equation import Law, Point, Variances, make_law, mean_resolvent
from .gaps import Gap, all_gaps, beside_atom, follow, from_afar, outer_end, solve_near, thin

_LEVELS = 256
"""Variances are grouped into this many levels, of which the largest quarter are kept exactly."""
_CROWD = 3.0
"""An edge fluctuates over the distance `t` at which `sum t^2 / (x - eigenvalue)^2` is this many.
At a square-root edge that is 3.3 Tracy-Widom units, which one matrix in a thousand exceeds."""
_POLE = 30
"""At an edge `P` is about `ratio (E[D] - x)`. At a pole it is more than this many times larger."""
_NARROWEST_GAP = 0.05
"""Of its distance from zero. A narrower gap is mostly filled by the fluctuations of its edges."""


def sampled_law(
    blocks: Float[np.ndarray, "N m m"],
    extremes: Float[np.ndarray, "N 2"],
    ratio: float,
    variances: Float[np.ndarray, " d"] | None,
    nodes: int,
) -> Law:
    """A law on `nodes` nodes that stands for equally likely blocks, so that its cost is fixed.

    Args:
        blocks: The samples.
        extremes: The lowest and highest eigenvalue of each. The outermost blocks set the edges, so
            they are all kept, and only the others are thinned.
        ratio: `n/d`.
        variances: Of the input coordinates, with mean one.
        nodes: The size of the law.
    """
    count = len(blocks)
    rows, weights = np.arange(count), np.full(count, 1 / count)
    if count > nodes:
        ranked = np.argpartition(extremes * [1, -1], nodes // 16, axis=0)
        outer = np.unique(ranked[: nodes // 16])
        inner = np.delete(rows, outer)
        drawn, shares = thin(blocks[inner], weights[inner], nodes - len(outer))
        shares = _with_mean(blocks[inner[drawn]], shares, blocks[inner].mean(0, np.float64))
        rows = np.append(outer, inner[drawn])
        weights = np.append(weights[outer], shares * len(inner) / count)
    spare = (0, nodes - len(rows))

    def real(values: ArrayLike) -> Array:
        return jax.device_put(np.asarray(values, blocks.dtype))

    levels = None if variances is None else Variances(*map(real, _levels(variances)))
    padded = blocks[np.pad(rows, spare)], real(np.pad(weights, spare))
    scale = _typical(np.abs(extremes).max(1)) / min(ratio, 1)
    return make_law(*padded, real(ratio), levels, real(scale))


def _typical(norms: np.ndarray) -> float:
    """A mean that rare large blocks do not inflate. Tolerances are relative to it."""
    size = norms.mean()
    for _ in range(3):
        size = np.minimum(norms, 2 * size).mean()
    return float(size)


def _with_mean(blocks: np.ndarray, weights: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Tilt the weights so that the thinned blocks have the mean of all of them."""
    flat = blocks.reshape(len(blocks), -1).astype(np.float64)
    centred = flat - weights @ flat
    spread = centred.T * weights @ centred
    tilt = np.linalg.lstsq(spread, mean.ravel() - weights @ flat, rcond=1e-6)[0]
    tilted = weights * np.clip(1 + centred @ tilt, 0.5, 2)
    return tilted / tilted.sum()


def _levels(variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`_LEVELS` values and their shares. Small variances are grouped by rank and by logarithm."""
    values, counts = np.unique(np.asarray(variances, np.float64), return_counts=True)
    groups = np.arange(len(values))
    if len(values) > _LEVELS:
        exact = _LEVELS // 4
        logs = np.log(np.maximum(values[:-exact], values[1]))
        spread = groups[:-exact] / len(logs) + (logs - logs[0]) / (logs[-1] - logs[0])
        rough = np.minimum(spread / 2 * (_LEVELS - exact - 1), _LEVELS - exact - 2).astype(int)
        groups = np.append(rough + (values[:-exact] > 0), np.arange(_LEVELS - exact, _LEVELS))
    sizes, totals = (np.bincount(groups, each, _LEVELS) for each in (counts, counts * values))
    return np.where(sizes > 0, totals / np.maximum(sizes, 1), values[-1]), sizes / sizes.sum()


class BulkEdge(NamedTuple):
    """The left (`side = -1`) or right (`+1`) end of the bulk, an atom at zero included.

    Attributes:
        edge: In the law's units.
        fluctuation: How far the extreme eigenvalue of a matrix of the given size may stray past it.
        nearest: A solution as close to the edge as the precision resolves.
    """

    side: int
    edge: float
    fluctuation: float
    nearest: Point


def find_edge(law: Law, side: int, size: int) -> BulkEdge:
    """One end of the bulk, for a matrix with `size` eigenvalues."""
    outer, is_edge = outer_end(law, side)
    edge = float(outer.edge) if is_edge else 0.0
    least = max(2 * abs(float(outer.point.x) - edge), 4 * law.resolution * (1 + abs(edge)))
    end = BulkEdge(side, edge, max(least, size ** (-2 / 3)), outer.point)
    if is_edge:
        end = end._replace(nearest=point_outside(law, end, least))
    for _ in range(4):  # At a square-root edge the count grows as the power 3/2 of the distance.
        distance = end.fluctuation
        count = size * distance**2 * float(_resolvent_slope(law, point_outside(law, end, distance)))
        end = end._replace(fluctuation=max(least, distance * (_CROWD / count) ** (2 / 3)))
    return end


def inner_gaps(law: Law, coarse: Law) -> list[Gap]:
    """The gaps between bands, or between a band and an atom. `coarse` is a thinned `law`."""
    gaps = all_gaps(law, coarse, connected=True, resolution=_NARROWEST_GAP)
    return [part for gap in gaps for part in beside_atom(law, gap)][1:-1]


def stands_clear(law: Law, gap: Gap, x: float, size: int) -> bool:
    """Whether a point between bands lies beyond the fluctuations of both edges."""
    low, high = gap[-1].point, gap[1].point
    point = solve_near(law, x, (low.inverse + high.inverse) / 2, low) or follow(law, low, x).point
    slope = float(_resolvent_slope(law, point))
    edges = [float(stop.edge) for stop in gap.values() if not _is_pole(law, stop.point)]
    return all(size * (x - edge) ** 2 * slope > _CROWD for edge in edges)


def _is_pole(law: Law, point: Point) -> bool:
    """Whether a march stopped where `S` is singular, as between two groups of variances.

    The spectrum has no edge there. The gap goes on, as another one.
    """
    return bool(np.abs(point.inverse).max() > _POLE * float(law.ratio) * (1 + abs(point.x)))


def point_outside(law: Law, end: BulkEdge, distance: float) -> Point:
    """The solution at this distance beyond an edge.

    There `P` is about a square root of the distance plus its far form `-ratio x I`. Newton's method
    starts from that curve through `end.nearest`. If it fails, the solution is followed in from far
    away, which is sure and takes several times as long.
    """
    near, x = end.nearest, end.edge + end.side * distance
    known = abs(float(near.x) - end.edge)
    far_slope = -float(law.ratio) * np.eye(law.width)
    root = 2 * end.side * (np.sqrt(known * distance) - known) * (near.slope - far_slope)
    guess = near.inverse + root + (x - near.x) * far_slope
    return solve_near(law, x, guess, near) or from_afar(law, end.side, x)


@jax.jit
def _resolvent_slope(law: Law, point: Point) -> Array:
    """The mean of `1 / (x - eigenvalue)^2`."""
    resolvent = functools.partial(mean_resolvent, law)
    return jax.jvp(resolvent, (point.inverse, point.x), (point.slope, 1 + 0 * point.x))[1]
