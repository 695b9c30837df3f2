"""The sample ratio at which an outlier leaves the bulk, by following its gap to smaller ratios."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from .determinant import OutlierEquation
from .equation import Law
from .gaps import Gap, beside_atom, gap_around, gap_point, outer_end

SMALLEST_RATIO = 1e-3
_PRECISION = 1e-4
"""In the logarithm of the ratio."""


class _GapLost(Exception):
    """At this ratio the gap has closed, or has moved away from where it was looked for."""


class _Survey(NamedTuple):
    """A gap at one ratio, in the blocks' own units."""

    middle: float
    margins: np.ndarray
    """One per eigenvalue of `M`: positive if it changes sign in the gap, so has a root."""


def critical_ratios(
    law_at: Callable[[float], Law],
    equation: OutlierEquation,
    ratio: float,
    gap: Gap,
    indices: list[int],
) -> list[float]:
    """For each root of `gap`, the largest ratio below `ratio` at which it meets an end.

    A root still detached at `SMALLEST_RATIO` gets 0, and one that could not be followed gets NaN.
    """
    if not indices:
        return []
    surveys = {np.log(ratio): _survey(law_at(ratio), equation, gap)}

    def margins(log_ratio: float) -> np.ndarray:
        if log_ratio not in surveys:
            # The gap is looked for between its places at the nearest known ratios.
            logs = sorted(surveys)
            middle = np.interp(log_ratio, logs, [surveys[log].middle for log in logs])
            law = law_at(np.exp(log_ratio))
            found = _continue(law, gap, float(middle / law.scale))
            if found is None:
                raise _GapLost
            surveys[log_ratio] = _survey(law, equation, found)
        return surveys[log_ratio].margins

    # Halve the ratio until no root is left, with shorter steps wherever the gap is lost.
    lowest, step = np.log(ratio), np.log(2)
    while lowest > np.log(SMALLEST_RATIO) and step > _PRECISION:
        if not (margins(lowest)[indices] > 0).any():
            break
        try:
            margins(lowest - step)
            lowest, step = lowest - step, min(2 * step, np.log(2))
        except _GapLost:
            step /= 4

    def crossing(index: int) -> float:
        """Where one margin changes sign, between the two ratios that bracket it."""
        logs = sorted(surveys, reverse=True)
        below = next((i for i, log in enumerate(logs) if surveys[log].margins[index] <= 0), None)
        if below is None:
            return 0.0 if lowest <= np.log(SMALLEST_RATIO) else np.nan
        if below == 0:
            return ratio
        try:
            bracket = logs[below], logs[below - 1]
            return np.exp(brentq(lambda log: margins(log)[index], *bracket, xtol=_PRECISION))
        except _GapLost:
            return np.nan

    return [crossing(index) for index in indices]


def _survey(law: Law, equation: OutlierEquation, gap: Gap) -> _Survey:
    """`M` falls with `x`, so a root needs a positive value on the left and a negative one right."""
    margins = []
    for stop, sign in zip(gap, (1, -1)):
        if stop is not None:
            near = equation(law, stop.point)
            at_edge = near.at_edge(float(stop.edge), near.vectors)
            margins.append(sign * np.linalg.eigvalsh(at_edge))
    middle = np.mean([stop.edge for stop in gap if stop is not None])
    return _Survey(float(middle * law.scale), float(law.scale) * np.min(margins, axis=0))


def _continue(law: Law, gap: Gap, x: float) -> Gap | None:
    """The gap of `law` that continues `gap` and, unless it is infinite, holds `x`."""
    if gap.left is None or gap.right is None:
        side = -1 if gap.left is None else 1
        return Gap.beyond(outer_end(law, side)[0], side)
    point = gap_point(law, x)
    if point is None or (point.inertia != gap.left.point.inertia).any():
        return None
    for left, right in beside_atom(law, gap_around(law, point)):
        if left is not None and right is not None and left.edge <= x <= right.edge:
            return Gap(left, right)
    return None
