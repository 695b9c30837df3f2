"""Finding every gap of the bulk. The loops here run on the host, around compiled solves."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .equation import Law, Point
from .real_axis import Stop, march
from .upper_plane import no_solution, solve_above

Gap = dict[int, Stop]
"""An interval free of continuous spectrum, or its part on one side of an atom, by its left (-1) and
right (+1) end. An end is an edge or the atom's rim. One at infinity is left out."""

MAX_GAPS = 200
_RESOLUTION = 1e-3
"""The narrowest gap that is sure to be seen, as a share of the bulk's width or of `|x|`."""
_BAND_SHARE = 0.03
"""Where nodes sample a continuous law, fewer than this share of them are a tail and no band."""


def checked(stop: Stop) -> Stop:
    """`stop` on the host, or an error if it did not converge."""
    if not stop.ok:
        raise RuntimeError(
            "The search for an edge of the bulk did not converge. Blocks whose sizes differ by "
            "many orders of magnitude can cause this: clip them, or work in float64."
        )
    return jax.device_get(stop)


def _march(law: Law, x: ArrayLike, guess: ArrayLike, limit: ArrayLike) -> Stop:
    """In one dtype, so that all calls share a program."""
    return march(law, *(np.asarray(value, law.blocks.dtype) for value in (x, guess, limit)))


def follow(law: Law, start: Point, limit: float) -> Stop:
    """From `start` to `limit`, or to the edge that comes first."""
    return checked(_march(law, start.x, start.inverse, limit))


def solve_near(
    law: Law, x: ArrayLike, guess: ArrayLike, inside: Point | None = None
) -> Point | None:
    """The real solution at `x`, if `guess` leads to it and it shares the gap of `inside`."""
    point = jax.device_get(_march(law, x, guess, x).point)
    same_gap = inside is None or (point.inertia == inside.inertia).all()
    return point if point.ok and same_gap else None


@jax.jit
def _far_start(law: Law, side: int, x: float) -> Point:
    """A guess beyond both `x` and the spectrum, on the left (-1) or the right (+1)."""
    start = side * jnp.maximum(law.bound, side * x)
    return Point.unsolved(start, law.far_solution(start))


def outer_stop(law: Law, side: int) -> Stop:
    """The march from far away to the left (-1) or right (+1) edge. It can be traced."""
    frozen = jax.lax.stop_gradient(law)
    start = _far_start(frozen, side, 0.0)
    return march(frozen, start.z, start.inverse, -start.z)


def from_afar(law: Law, side: int, x: float) -> Point:
    """The solution at `x` on the left (-1) or the right (+1) of the whole spectrum."""
    return follow(law, _far_start(law, side, float(x)), x).point


def beside_atom(law: Law, gap: Gap) -> list[Gap]:
    """`gap`, cut in two if it holds an atom. Roots too near the atom to tell apart are lost."""
    if any(side * stop.point.x <= 0 for side, stop in gap.items()):
        return [gap]
    ends = {
        side: gap[side].point if side in gap else from_afar(law, side, side * float(law.bound))
        for side in (-1, 1)
    }
    if (ends[-1].inertia == ends[1].inertia).all():  # No atom lies between them.
        return [gap]
    # Beside an atom `S` has a pole, and the outliers' equation keeps only half of its digits.
    radius = max(5 * law.eps**0.5, 2 * float(law.floor))
    wide = [side for side, end in ends.items() if side * end.x > radius]
    return [gap | {-side: follow(law, ends[side], side * radius)} for side in wide]


def outer_end(law: Law, side: int) -> tuple[Stop, bool]:
    """The left or right end of the whole spectrum, and whether it is an edge and not an atom."""
    stop = checked(outer_stop(law, side))
    end = beside_atom(law, {-side: stop})[0 if side < 0 else -1][-side]
    return end, end is stop


def _solved(law: Law, x: ArrayLike, neighbour: Point) -> Point:
    solution = jax.device_get(solve_above(law, np.asarray(x, neighbour.z.dtype), neighbour))
    if not solution.ok:
        raise RuntimeError(f"The bulk equation did not converge at x = {x * law.scale:.6g}.")
    return solution


def gap_point(law: Law, x: ArrayLike, neighbour: Point | None = None) -> Point | None:
    """The real solution at `x`, or `None` if `x` lies in a band."""
    above = _solved(law, x, neighbour or no_solution(law))
    return solve_near(law, x, above.at(above.x).real) if above.in_gap() else None


def gap_around(law: Law, point: Point) -> Gap:
    """The whole gap that holds `point`."""
    return {side: follow(law, point, side * float(law.bound)) for side in (-1, 1)}


def all_gaps(law: Law, coarse: Law, connected: bool, resolution: float = _RESOLUTION) -> list[Gap]:
    """Every gap from left to right, the two infinite ones included. Zero blocks have none."""
    if not law.largest > 0:
        return []
    left, right = (checked(outer_stop(law, side)) for side in (-1, 1))
    inner = _inner_gaps(law, coarse, (float(left.edge), float(right.edge)), connected, resolution)
    return [{1: left}, *inner, {-1: right}]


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
    trail: list[Point] = []
    x, step = left, finest(left)
    while (x := x + step) < right - finest(right) / 2:
        x = x if abs(x) > floor else floor
        last = _solved(coarse, x, trail[-1] if trail else no_solution(law))
        trail = [*trail[-2:], last]
        point, possible = None, not connected or _between_bands(coarse, last.inertia)
        if possible and last.in_gap():
            point = solve_near(law, last.x, last.at(last.x).real)
        elif possible and coarse is not law and _is_neck(trail, width):
            point = gap_point(law, trail[1].x, trail[1])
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
        x = max(float(gap[1].edge), float(point.x))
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


def _reach(solution: Point) -> float:
    """`|Im P| / |dP/dx|`, which is twice the distance to a nearby edge."""
    return float(np.linalg.norm(solution.inverse.imag) / np.linalg.norm(solution.slope))


def _is_neck(trail: list[Point], width: float) -> bool:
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
