"""Finding every gap of the bulk. The loops here run on the host, around compiled solves."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .dyson import Law
from .pointwise import solve_at
from .real_axis import Point, Stop, far_start, march
from .upper_plane import Solution

MAX_GAPS = 200
_RESOLUTION = 1e-3
"""The narrowest gap that is sure to be seen, as a share of the bulk's width or of `|x|`."""


class Gap(NamedTuple):
    """An interval free of continuous spectrum. An end at infinity is `None`."""

    left: Stop | None
    right: Stop | None


def march_from(law: Law, x: Any, guess: Any, limit: Any) -> Stop:
    """`march` with NumPy in and out."""
    arguments = (np.asarray(value, law.blocks.dtype) for value in (x, guess, limit))
    return jax.device_get(march(law, *arguments))


def outer_stop(law: Law, side: int) -> Stop:
    """The march from far away to the left (-1) or right (+1) edge."""
    frozen = jax.lax.stop_gradient(law)
    return march(frozen, *far_start(frozen, np.asarray(side, law.blocks.dtype)))


def checked(stop: Stop) -> Stop:
    """`stop` on the host, or an error if it did not converge."""
    if not stop.ok:
        raise RuntimeError(
            "The search for an edge of the bulk did not converge. Blocks whose sizes differ by "
            "many orders of magnitude can cause this: clip them, or work in float64."
        )
    return jax.device_get(stop)


def gap_point(law: Law, x: float, neighbour: Solution | None = None) -> Point | None:
    """The real solution at `x`, or `None` if `x` lies in a band."""
    solution = solve_at(law, x, neighbour)
    if not solution.ok:
        raise RuntimeError(f"The bulk equation did not converge at x = {x * law.scale:.6g}.")
    if not solution.in_gap():
        return None
    x = solution.z.real
    point = march_from(law, x, solution.at(x).real, x).point
    return point if point.ok else None


def gap_around(law: Law, point: Point) -> Gap:
    """The whole gap that holds `point`."""
    bound = float(law.bound)
    ends = (march_from(law, point.x, point.inverse, limit) for limit in (-bound, bound))
    return Gap(*map(checked, ends))


def all_gaps(law: Law, coarse: Law) -> list[Gap]:
    """Every gap from left to right, the two infinite ones included. Zero blocks have none."""
    if not law.largest > 0:
        return []
    left, right = (checked(outer_stop(law, side)) for side in (-1, 1))
    inner = _inner_gaps(law, coarse, float(left.edge), float(right.edge))
    return [Gap(None, left), *inner, Gap(right, None)]


def _inner_gaps(law: Law, coarse: Law, left: float, right: float) -> list[Gap]:
    """The gaps between the outer edges, from left to right.

    A walk through the bands of `coarse`, a thinned copy of `law`, shortens its steps as `Im P`
    falls, so it cannot step over an edge. Wherever that walk meets a gap or a narrow neck, the
    full law decides, and gives the edges.
    """
    units, floor = float(law.scale) / float(coarse.scale), float(law.floor)
    width, gaps = right - left, []
    finest = lambda x: max(_RESOLUTION * min(width, abs(x)), 2 * floor, 30 * law.eps**0.8 * abs(x))
    x, step, last, reaches = left, finest(left), None, [(left, 0.0), (left, 0.0)]
    while (x := x + step) < right - finest(right) / 2:
        x = x if abs(x) > floor else floor
        last = solve_at(coarse, x * units, last)
        if not last.ok:
            raise RuntimeError(f"The bulk equation did not converge at x = {x * law.scale:.6g}.")
        reach = np.linalg.norm(last.inverse.imag) / np.linalg.norm(last.slope) / units
        before, (neck, narrowest) = reaches[0][1], reaches[1]
        reaches = [reaches[1], (x, reach)]
        point = gap_point(law, x) if last.in_gap() else None
        if point is None and coarse is not law and narrowest < min(before, reach, 0.01 * width):
            point = gap_point(law, neck)
        if point is None:
            step = max(finest(x), 1.5 * step if last.in_gap() else 0.35 * reach)
            step = min(step, max(width / 16, finest(x)))
            continue
        gap = gap_around(law, point)
        gaps.append(gap)
        if len(gaps) > MAX_GAPS:
            raise RuntimeError(
                f"The bulk has more than {MAX_GAPS} gaps, as happens when rare large blocks each "
                "make a band of their own. Clip the blocks."
            )
        assert gap.right is not None
        x = max(float(gap.right.edge), float(point.x))
        step, last, reaches = finest(x), None, [(x, 0.0), (x, 0.0)]
    return gaps


def thin(blocks: np.ndarray, weights: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights of at most `nodes` blocks that stand for all of them.

    Systematic sampling in the order of the trace, with large blocks drawn more often and weighted
    down, because they set the edges. No random numbers are used.
    """
    blocks, weights = blocks.astype(np.float64), weights.astype(np.float64)
    sizes = np.einsum("nab,nab->n", blocks, blocks)
    chances = weights * (1 + sizes / max(weights @ sizes, np.finfo(float).tiny))
    order = np.lexsort((sizes, np.einsum("naa->n", blocks)))
    cumulative = np.cumsum(chances[order])
    drawn = order[np.searchsorted(cumulative, (np.arange(nodes) + 0.5) / nodes * cumulative[-1])]
    kept = weights[drawn] / chances[drawn]
    return drawn, kept / kept.sum()
