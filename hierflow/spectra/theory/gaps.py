"""Finding every gap of the bulk. The loops here run on the host, around compiled solves."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from .equation import Law
from .real_axis import Point, Stop, far_start, march
from .upper_plane import Solution, no_solution, solve_above

MAX_GAPS = 200
_RESOLUTION = 1e-3
"""The narrowest gap that is sure to be seen, as a share of the bulk's width or of `|x|`."""
_BAND_SHARE = 0.03
"""Where nodes sample a continuous law, fewer than this share of them are a tail and no band."""


class Gap(NamedTuple):
    """An interval free of continuous spectrum, or its part on one side of an atom.

    An end is an edge, the atom's rim, or `None` at infinity.
    """

    left: Stop | None
    right: Stop | None

    @classmethod
    def beyond(cls, stop: Stop, side: int) -> "Gap":
        """From `stop` to infinity on the left (-1) or the right (+1)."""
        return cls(None, stop) if side < 0 else cls(stop, None)


def march_from(law: Law, x: ArrayLike, guess: ArrayLike, limit: ArrayLike) -> Stop:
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


def solve_near(law: Law, x: float, guess: ArrayLike, inside: Point) -> Point:
    """The solution at `x` in the gap of `inside`: from `guess`, or else by marching."""
    point = march_from(law, x, guess, x).point
    if point.ok and (point.inertia == inside.inertia).all():
        return point
    return checked(march_from(law, inside.x, inside.inverse, x)).point


def from_afar(law: Law, side: int, x: float) -> Point:
    """The solution at `x` on the left (-1) or the right (+1) of the whole spectrum."""
    start = np.asarray(side * max(float(law.bound), side * x), law.blocks.dtype)
    return checked(march_from(law, start, _far_solution(law, start), x)).point


_far_solution = jax.jit(Law.far_solution)


def beside_atom(law: Law, gap: Gap) -> list[Gap]:
    """`gap`, cut in two if it holds an atom. Roots too near the atom to tell apart are lost."""
    low = -np.inf if gap.left is None else gap.left.point.x
    high = np.inf if gap.right is None else gap.right.point.x
    if not low < 0 < high:
        return [gap]
    below, above = (
        from_afar(law, side, side * float(law.bound)) if end is None else end.point
        for end, side in zip(gap, (-1, 1))
    )
    if (below.inertia == above.inertia).all():  # No atom lies between them.
        return [gap]
    # Beside an atom `S` has a pole, and the outliers' equation keeps only half of its digits.
    radius, parts = max(5 * law.eps**0.5, 2 * float(law.floor)), []
    if low < -radius:
        parts.append(Gap(gap.left, checked(march_from(law, below.x, below.inverse, -radius))))
    if high > radius:
        parts.append(Gap(checked(march_from(law, above.x, above.inverse, radius)), gap.right))
    return parts


def outer_end(law: Law, side: int) -> tuple[Stop, bool]:
    """The left or right end of the whole spectrum, and whether it is an edge and not an atom."""
    stop = checked(outer_stop(law, side))
    parts = beside_atom(law, Gap.beyond(stop, side))
    end = parts[0].right if side < 0 else parts[-1].left
    assert end is not None
    return end, end is stop


def _solved(law: Law, x: ArrayLike, neighbour: Solution | None) -> Solution:
    start = no_solution(law) if neighbour is None else neighbour
    solution = jax.device_get(solve_above(law, np.asarray(x, start.z.dtype), start))
    if not solution.ok:
        raise RuntimeError(f"The bulk equation did not converge at x = {x * law.scale:.6g}.")
    return solution


def gap_point(law: Law, x: ArrayLike, neighbour: Solution | None = None) -> Point | None:
    """The real solution at `x`, or `None` if `x` lies in a band."""
    solution = _solved(law, x, neighbour)
    return _real_solution(law, solution) if solution.in_gap() else None


def _real_solution(law: Law, near: Solution) -> Point | None:
    x = near.z.real
    point = march_from(law, x, near.at(x).real, x).point
    return point if point.ok else None


def gap_around(law: Law, point: Point) -> Gap:
    """The whole gap that holds `point`."""
    bound = float(law.bound)
    ends = (march_from(law, point.x, point.inverse, limit) for limit in (-bound, bound))
    return Gap(*map(checked, ends))


def all_gaps(law: Law, coarse: Law, connected: bool, resolution: float = _RESOLUTION) -> list[Gap]:
    """Every gap from left to right, the two infinite ones included. Zero blocks have none."""
    if not law.largest > 0:
        return []
    left, right = (checked(outer_stop(law, side)) for side in (-1, 1))
    inner = _inner_gaps(law, coarse, (float(left.edge), float(right.edge)), connected, resolution)
    return [Gap(None, left), *inner, Gap(right, None)]


def _inner_gaps(
    law: Law, coarse: Law, edges: tuple[float, float], connected: bool, resolution: float
) -> list[Gap]:
    """The gaps between the outer edges, from left to right.

    A walk through the bands of `coarse`, a thinned copy of `law` in the same units, shortens its
    steps as `Im P` falls, so it cannot step over an edge. Wherever that walk meets a gap or a
    narrow neck, the full law decides, and gives the edges.
    """
    (left, right), floor = edges, float(law.floor)
    width = right - left

    def finest(x: float) -> float:
        """The shortest step at `x`: the resolution asked for, unless rounding is coarser."""
        return max(resolution * min(width, abs(x)), 2 * floor, 10 * law.eps**0.8 * (1 + abs(x)))

    gaps: list[Gap] = []
    trail: list[Solution] = []
    x, step = left, finest(left)
    while (x := x + step) < right - finest(right) / 2:
        x = x if abs(x) > floor else floor
        last = _solved(coarse, x, trail[-1] if trail else None)
        trail = [*trail[-2:], last]
        point, possible = None, not connected or _between_bands(coarse, last.inertia)
        if possible and last.in_gap():
            point = _real_solution(law, last)
        elif possible and coarse is not law and _is_neck(trail, width):
            point = gap_point(law, trail[1].z.real, trail[1])
        if point is None or (connected and not _between_bands(law, point.inertia)):
            # Go a third of `_reach`, which is two thirds of the way to an edge that lies ahead.
            # Among the sparse nodes of a tail no gap counts, so the steps there are long.
            step = 1.5 * step if last.in_gap() else 0.35 * _reach(last)
            step = step if possible else max(step, min(width / 64, abs(x) / 2))
            step = max(finest(x), min(step, width / 16))
            continue
        gaps.append(gap := gap_around(law, point))
        if len(gaps) > MAX_GAPS:
            raise RuntimeError(
                f"The bulk has more than {MAX_GAPS} gaps, as happens when rare large blocks each "
                "make a band of their own. Clip the blocks."
            )
        assert gap.right is not None
        x = max(float(gap.right.edge), float(point.x))
        step, trail = finest(x), []
    return gaps


def _between_bands(law: Law, inertia: Array) -> bool:
    """Whether a gap with this inertia can be one of the law that the nodes sample.

    In a gap of a law with connected support `P + T` is nowhere singular, so it has one inertia at
    every node. Blocks that jump, as with a ReLU, split the nodes into two large sets instead. A
    gap that cuts off only a few nodes lies between sparse ones in a tail.
    """
    nodes = int(np.count_nonzero(np.asarray(law.weights)))
    padding = int(inertia[0]) * (law.weights.size - nodes)
    differing = (int(inertia[1]) - padding) % nodes
    return differing == 0 or min(differing, nodes - differing) >= max(_BAND_SHARE * nodes, 32)


def _reach(solution: Solution) -> float:
    """`|Im P| / |dP/dx|`, which is twice the distance to a nearby edge."""
    return float(np.linalg.norm(solution.inverse.imag) / np.linalg.norm(solution.slope))


def _is_neck(trail: list[Solution], width: float) -> bool:
    """Whether two bands nearly part at the middle of three points."""
    if len(trail) < 3 or any(solution.in_gap() for solution in trail):
        return False
    before, middle, after = map(_reach, trail)
    return middle < min(before, after, 0.003 * width)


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
