"""The roots of `det M(x)` in a gap. The loops here run on the host, around compiled solves.

Every eigenvalue of `M` falls with slope at most -1 through a gap, so the signs at the two ends
count the roots, multiple ones included, and each root has a bracket.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike
from scipy.interpolate import CubicHermiteSpline
from scipy.optimize import brentq

from .equation import Law
from .gaps import Gap, checked, march_from
from .real_axis import Point, Stop
from .schur import Probe

_MAX_PROBES = 60

Equation = Callable[[Point], Probe]
"""`M` and its derivative, from the solution of the bulk equation at a point."""


class Stretch(NamedTuple):
    """A gap, or its part on one side of an atom. An end is an edge, the atom's rim or infinite."""

    left: Stop | None
    right: Stop | None


class Root(NamedTuple):
    """One outlier, in the law's units."""

    x: float
    point: Point
    """The solution of the bulk equation nearby, at which `vector` was found."""
    vector: np.ndarray
    """The signal part of the unit eigenvector."""
    rank: int
    """Which eigenvalue of `M`, counted from the lowest, vanishes here."""
    converged: bool


def solve_near(law: Law, x: float, guess: ArrayLike, inside: Point) -> Point:
    """The solution at `x` in the stretch of `inside`: from `guess`, or else by marching."""
    point = march_from(law, x, guess, x).point
    if point.ok and (point.inertia == inside.inertia).all():
        return point
    return checked(march_from(law, inside.x, inside.inverse, x)).point


def stretches(law: Law, gap: Gap) -> list[Stretch]:
    """`gap`, cut in two if it holds an atom. Roots too near the atom to tell apart are lost."""
    low = -np.inf if gap.left is None else gap.left.point.x
    high = np.inf if gap.right is None else gap.right.point.x
    if not low < 0 < high:
        return [Stretch(*gap)]
    # Beside an atom `S` has a pole, and `M` keeps only half of its digits.
    radius, bound = max(5 * law.eps**0.5, 2 * float(law.floor)), float(law.bound)
    sides = []
    for end, side in zip(gap, (-1, 1)):
        if end is None:
            x = side * bound
            end = checked(march_from(law, x, law.far_solution(np.asarray(x, law.floor.dtype)), x))
        sides.append(end.point)
    below, above = sides
    if (below.inertia == above.inertia).all():  # No atom lies between them.
        return [Stretch(*gap)]
    parts = []
    if low < -radius:
        parts.append(Stretch(gap.left, checked(march_from(law, below.x, below.inverse, -radius))))
    if high > radius:
        parts.append(Stretch(checked(march_from(law, above.x, above.inverse, radius)), gap.right))
    return parts


def find_roots(law: Law, equation: Equation, stretch: Stretch) -> list[Root]:
    """All roots in a stretch, ascending. Each costs two or three passes of `M` over the nodes."""
    probes = [equation(end.point) for end in stretch if end is not None]
    if stretch.left is None or stretch.right is None:
        side = -1 if stretch.left is None else 1
        reach = (side * np.linalg.eigvalsh(probes[0].value)).max()
        if reach <= 0:
            return []
        # The slope is at most -1, so no root lies further out than the largest eigenvalue of `M`.
        x = probes[0].x + side * (1.01 * reach + 1e-3)
        guess = law.far_solution(np.asarray(x, law.floor.dtype))
        probes.append(equation(solve_near(law, x, guess, probes[0].point)))
        probes.sort(key=lambda one: one.x)
    index, end = (int((one.newton()[0] < 0).sum()) for one in probes)
    roots: list[Root] = []
    while index < end:
        found = _refine(law, equation, stretch, probes, index, end)
        roots, index = roots + found, index + len(found)
    return roots


def _refine(
    law: Law, equation: Equation, stretch: Stretch, probes: list[Probe], index: int, end: int
) -> list[Root]:
    """Root `index` and those that coincide with it. `probes` stays sorted, and grows."""
    edges = [float(stop.edge) for stop in stretch if stop is not None]
    steps = [one.newton()[0][index] for one in probes]
    for attempt in range(_MAX_PROBES):
        above = next(i for i, step in enumerate(steps) if step < 0)
        low, high = probes[above - 1], probes[above]
        best = min((above - 1, above), key=lambda i: abs(steps[i]))
        x = probes[best].x
        # Beside an edge a short Newton step means little, and the overlap changes quickly.
        room, noise = min(abs(x - edge) for edge in edges), law.eps**0.8 * (1 + abs(x))
        tolerance = max(law.eps**0.4 * min(room, 1 + abs(x)), noise)
        converged = abs(steps[best]) < min(tolerance, 0.1 * room) or high.x - low.x < 2 * noise
        if converged:
            break
        x, guess = _interpolate(stretch, low, high, index, bisect=attempt % 4 == 3)
        inside = max(low, high, key=lambda one: min(abs(one.x - edge) for edge in edges))
        probes.insert(above, equation(solve_near(law, x, guess, inside.point)))
        steps.insert(above, probes[above].newton()[0][index])
    shifts, vectors = probes[best].newton()
    count = int((shifts[index:end] - shifts[index] < tolerance).sum())
    vectors = vectors[:, index : index + count]
    # Any basis of a multiple root is an eigenbasis; take the one with orthogonal signal parts.
    vectors = vectors @ np.linalg.eigh(vectors.T @ vectors)[1]
    places = np.clip(probes[best].x + shifts[index : index + count], probes[0].x, probes[-1].x)
    places = np.where(abs(places) < 4 * noise, 0.0, places)
    return [
        Root(places[j], probes[best].point, vectors[:, j], index + j, converged)
        for j in range(count)
    ]


def _interpolate(
    stretch: Stretch, low: Probe, high: Probe, index: int, *, bisect: bool
) -> tuple[float, ArrayLike]:
    """The root of a cubic through two probes, and `P` there."""
    unfolding = _Unfolding.of(stretch)
    angles = [unfolding.t(low.x), unfolding.t(high.x)]
    if not angles[0] < angles[1]:
        return (low.x + high.x) / 2, (low.point.inverse + high.point.inverse) / 2

    def cubic(values: list, slopes: list) -> CubicHermiteSpline:
        return CubicHermiteSpline(
            angles, values, [s * unfolding.speed(a) for s, a in zip(slopes, angles)]
        )

    matrix = cubic([low.value, high.value], [low.slope, high.slope])

    def eigenvalue(angle: float) -> float:
        return np.linalg.eigvalsh(matrix(angle))[index]

    angle = sum(angles) / 2
    if not bisect and eigenvalue(angles[0]) > 0 > eigenvalue(angles[1]):
        angle = brentq(eigenvalue, *angles, xtol=1e-14, disp=False)
    x = low.point.x.dtype.type(unfolding.x(angle))
    if not low.x < x < high.x:
        x = (low.x + high.x) / 2
    ends = (low.point, high.point)
    solution = cubic([end.inverse for end in ends], [end.slope for end in ends])
    return float(x), solution(unfolding.t(float(x)))


class _Unfolding(NamedTuple):
    """A variable `t` in which the square roots at the edges of a stretch are smooth.

    Between two edges `x = middle + half sin(t)`, and beyond one `x = middle + side t^2`.
    """

    middle: float
    half: float | None
    side: int

    @classmethod
    def of(cls, stretch: Stretch) -> "_Unfolding":
        edges = [float(stop.edge) for stop in stretch if stop is not None]
        half = (edges[1] - edges[0]) / 2 if len(edges) == 2 else None
        return cls(float(np.mean(edges)), half, -1 if stretch.left is None else 1)

    def t(self, x: float) -> float:
        if self.half is None:
            return self.side * np.sqrt(max(self.side * (x - self.middle), 0))
        return np.arcsin(np.clip((x - self.middle) / self.half, -1, 1))

    def x(self, t: float) -> float:
        return self.middle + (self.side * t * t if self.half is None else self.half * np.sin(t))

    def speed(self, t: float) -> float:
        """`dx/dt`."""
        return 2 * self.side * t if self.half is None else self.half * np.cos(t)
