"""The roots of `det M(x)` in a gap. The loops here run on the host, around compiled solves.

`M` falls with `x`, so the signs of its eigenvalues at two points count the roots between them,
multiple ones included. One Rayleigh-Ritz step on those two points estimates all these roots at
once. The bracket is split at the least certain of them, until each lies close enough to its ends.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .determinant import OutlierEquation, Probe
from .equation import Law
from .gaps import Gap, follow, from_afar, solve_near

ROUGH = 0.1
"""A `tolerance` for sampled blocks, whose own error is far larger. The ends of a bracket can then
lie 3.7 times as far from the edge as each other, which leaves about 0.1% of the bulk's pull."""
_MOST_SPLITS = 60
_SPARE = 4
"""Directions kept at each point on both sides of those that have a root in the gap."""


class Root(NamedTuple):
    """One outlier, in the law's units.

    Attributes:
        vector: `Probe.readout` of the unit eigenvector.
        rank: Which eigenvalue of `M`, counted from the lowest, vanishes here.
    """

    x: float
    vector: np.ndarray
    rank: int
    converged: bool


class _End(NamedTuple):
    """An end of a bracket, with the directions nearest to being null there, scaled so `M' = -I`.

    Attributes:
        first: The rank of the root that the lowest of them stands for.
    """

    probe: Probe
    directions: Float[np.ndarray, "size kept"]
    first: int


def find_roots(law: Law, equation: OutlierEquation, gap: Gap, tolerance: float = 0.0) -> list[Root]:
    """All roots in a gap without an atom, ascending.

    A root is accepted once the product of its relative distances to the two ends of its bracket is
    below `tolerance`, or once it is so near one end that Newton's step is exact to rounding.
    """
    edges = np.array([float(stop.edge) for stop in gap.values()])
    probes = {side: equation(law, stop.point) for side, stop in gap.items()}
    for side in {-1, 1} - set(gap):
        probes[side] = _beyond_roots(law, equation, probes[-side], side)
    first, last = probes[-1].passed, probes[1].passed
    if first >= last:
        return []

    def room(x: float | np.ndarray) -> np.ndarray:
        """The distance to the nearest edge, which is the scale on which `M` bends."""
        return np.maximum(np.abs(np.subtract.outer(x, edges)).min(-1), law.resolution)

    def as_end(probe: Probe) -> _End:
        wanted = np.maximum([first - probe.poles - _SPARE, last - probe.poles + _SPARE], 0)
        vectors = probe.vectors[:, slice(*wanted)]
        sizes, axes = np.linalg.eigh(-probe.slope(vectors))
        # The slope is negative definite in exact arithmetic, and rounding must not change that.
        directions = vectors @ axes / np.maximum(sizes, law.eps * sizes[-1]) ** 0.5
        return _End(probe, directions, wanted[0] + probe.poles)

    def between(low: _End, high: _End, splits: int) -> list[Root]:
        a, b = low.probe, high.probe
        ranks = range(a.passed, b.passed)
        if not ranks:
            return []
        noise = law.eps**0.8 * (1 + max(abs(a.x), abs(b.x)))
        # Unless an estimate can be trusted, split where the distance to the edge is halfway in its
        # logarithm. Doing so at every fourth split too makes sure that the bracket shrinks.
        x = middle = np.average([a.x, b.x], weights=room(np.array([b.x, a.x])) ** 0.5)
        for ends in ([low], [high], [low, high]):
            values, vectors, is_trusted = _estimate(law, ends, (a.x, b.x), ranks, noise)
            places = np.array([[end.probe.x] for end in ends])
            gaps = np.maximum(np.abs(values - places) - noise, 0)
            errors = np.prod(gaps / (room(values) + room(places)), axis=0)
            if is_trusted and errors.max() <= (tolerance if len(ends) > 1 else law.eps**0.4):
                return [Root(*each, True) for each in zip(values, vectors, ranks)]
            x = values[errors.argmax()] if is_trusted and splits % 4 < 3 else x
        if b.x - a.x < 2 * noise or splits == _MOST_SPLITS:
            return [Root(*each, splits < _MOST_SPLITS) for each in zip(values, vectors, ranks)]
        x = float(x if a.x + noise / 2 < x < b.x - noise / 2 else middle)
        share = (x - a.x) / (b.x - a.x)
        guess = (1 - share) * a.point.inverse + share * b.point.inverse
        inside = a.point if room(a.x) > room(b.x) else b.point
        point = solve_near(law, x, guess, inside) or follow(law, inside, x).point
        new = as_end(equation(law, point))
        return between(low, new, splits + 1) + between(new, high, splits + 1)

    return _tidied(law, between(as_end(probes[-1]), as_end(probes[1]), 0))


def _beyond_roots(law: Law, equation: OutlierEquation, far: Probe, side: int) -> Probe:
    """Move a probe outwards until it has passed all roots on that side of the bulk."""
    # With unit variances the slope is at most -1, so one step of the largest eigenvalue is enough.
    for stretch in 2.0 ** np.arange(_MOST_SPLITS):
        reach = (side * far.values).max()
        if reach <= 0:
            break
        far = equation(law, from_afar(law, side, far.x + side * stretch * (1.01 * reach + 1e-3)))
    return far


def _estimate(
    law: Law, ends: list[_End], bracket: tuple[float, float], ranks: range, noise: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """A Ritz pair for each of `ranks`, and whether just these lie inside the bracket.

    A direction `u` at `x` extends into the bulk as a vector `U` with `(H - x) U = M(x) u`. So the
    inner product of two such vectors is minus the divided difference of `M`, and `H` is known on
    their span without forming any of them. With one end this is Newton's method.
    """

    def entries(one: _End, other: _End) -> np.ndarray:
        a, b = one.probe, other.probe
        values = one.directions.T @ np.stack([a.matrix, b.matrix]) @ other.directions
        gram = np.eye(values.shape[1]) if a is b else (values[0] - values[1]) / (b.x - a.x)
        return np.stack([gram, (values.sum(0) + (a.x + b.x) * gram) / 2])

    gram, hessian = np.block([[entries(one, other) for other in ends] for one in ends])
    sizes, axes = np.linalg.eigh(gram)
    # The negative eigenvalues of a Gram matrix are rounding, and so are the positive ones as small.
    independent = sizes > np.clip(-10 * sizes[0], law.resolution, 0.5)
    basis = axes[:, independent] / sizes[independent] ** 0.5
    values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
    readouts = np.hstack([end.probe.readout @ end.directions for end in ends]) @ basis @ vectors
    outside = np.maximum(bracket[0] - values, values - bracket[1])
    chosen = np.sort(np.resize(np.argsort(outside), len(ranks)))
    if len(ends) == 1:  # Rounding can share a multiple root out between two brackets.
        chosen = np.clip(np.array(ranks) - ends[0].first, 0, len(values) - 1)
    inside = np.sum(outside[np.unique(chosen)] <= noise)
    is_trusted = np.sum(outside < -noise) <= len(ranks) == inside
    return np.clip(values[chosen], *bracket), readouts.T[chosen], bool(is_trusted)


def _tidied(law: Law, roots: list[Root]) -> list[Root]:
    """Any basis of a multiple root is an eigenbasis. Take the one with orthogonal signal parts."""
    values = np.array([root.x for root in roots])
    noise, tidied = 4 * law.eps**0.8 * (1 + np.abs(values)), []
    for group in np.split(np.arange(len(roots)), 1 + np.flatnonzero(np.diff(values) > noise[1:])):
        vectors = np.array([roots[index].vector for index in group])
        for index, vector in zip(group, np.linalg.eigh(vectors @ vectors.T)[1].T @ vectors):
            x = values[index] if abs(values[index]) > noise[index] else 0.0
            tidied.append(roots[index]._replace(x=x, vector=vector))
    return tidied
