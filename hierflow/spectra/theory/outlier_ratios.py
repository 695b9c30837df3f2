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

    def margin(log_ratio: float, index: int) -> float:
        if log_ratio not in surveys:
            # The gap is looked for between its places at the nearest known ratios.
            logs = sorted(surveys)
            middle = np.interp(log_ratio, logs, [surveys[log].middle for log in logs])
            law = law_at(np.exp(log_ratio))
            found = _continue(law, gap, float(middle / law.scale))
            surveys[log_ratio] = _survey(law, equation, found)
        return surveys[log_ratio].margins[index]

    def crossing(index: int) -> float:
        """Halve the ratio until the root is gone, with shorter steps wherever the gap is lost."""
        high, step = np.log(ratio), np.log(2)
        if margin(high, index) <= 0:
            return ratio
        while high > np.log(SMALLEST_RATIO) and step > _PRECISION:
            try:
                if margin(low := high - step, index) <= 0:
                    return np.exp(brentq(margin, low, high, (index,), xtol=_PRECISION))
                high, step = low, min(2 * step, np.log(2))
            except _GapLost:
                step /= 4
        return 0.0 if high <= np.log(SMALLEST_RATIO) else np.nan

    return [crossing(index) for index in indices]


def _survey(law: Law, equation: OutlierEquation, gap: Gap) -> _Survey:
    """`M` falls with `x`, so a root needs a positive value on the left and a negative one right."""
    margins = []
    for side, stop in gap.items():
        near = equation(law, stop.point)
        margins.append(-side * np.linalg.eigvalsh(near.at_edge(float(stop.edge), near.vectors)))
    middle = np.mean([stop.edge for stop in gap.values()])
    return _Survey(float(middle * law.scale), float(law.scale) * np.min(margins, axis=0))


def _continue(law: Law, gap: Gap, x: float) -> Gap:
    """The gap of `law` that continues `gap` and, unless it is infinite, holds `x`."""
    if len(gap) == 1:
        return {side: outer_end(law, -side)[0] for side in gap}
    point = gap_point(law, x)
    if point is not None and (point.inertia == gap[-1].point.inertia).all():
        for part in beside_atom(law, gap_around(law, point)):
            if part[-1].edge <= x <= part[1].edge:
                return part
    raise _GapLost
