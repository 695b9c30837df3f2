"""Input variances that stand alone, and so belong to the signal and not to the bulk.

`Limit` repeats each coordinate in every copy. A variance that the task has once would then be a
whole band of the bulk, where the task's own Hessian has one outlier: the transition of Baik, Ben
Arous and Peche. So only the direction that moves such a coordinate alike in all copies keeps its
variance. In the other directions the coordinate gets a variance like the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

_APART = 1.05
"""Variances that differ by more than this factor lie in different groups."""
_LARGEST_GROUP, _MOST_ISOLATED = 8, 16
_LARGEST_SHARE = 1 / 8


class Isolated(NamedTuple):
    """The directions of the isolated variances.

    Attributes:
        directions: Orthonormal rows, over the coordinates of all copies.
        factors: Each one's variance, over the one that the bulk has on its coordinate.
    """

    directions: Float[np.ndarray, "r d"]
    factors: Float[np.ndarray, " r"]

    def times(self, rows: Any, power: float) -> Any:
        """`rows`, with the part along each direction multiplied by its factor to that power.

        They may be a NumPy array or a traced one.
        """
        along = rows @ self.directions.T
        return rows + (along * (self.factors**power - 1)) @ self.directions


def split_variances(
    variances: Float[np.ndarray, " d"], copies: int
) -> tuple[Float[np.ndarray, " copies*d"], Isolated]:
    """The variances of the bulk in all copies, and the directions that are set apart from it."""
    if not variances.any():
        raise ValueError("Every variance is zero, so the Hessian has no bulk.")
    chosen, bulk = _isolated_coordinates(variances), variances.copy()
    if chosen.size:
        # Evenly spaced ranks of the others, so that their law keeps its shape.
        others = np.sort(np.delete(variances, chosen))
        others = others[others > 0]
        shares = (np.arange(len(chosen)) + 0.5) / len(chosen)
        bulk[chosen] = others[(shares * len(others)).astype(int)]
    directions = np.zeros((len(chosen), len(variances)))
    directions[np.arange(len(chosen)), chosen] = copies**-0.5
    isolated = Isolated(np.tile(directions, copies), variances[chosen] / bulk[chosen])
    return np.tile(bulk, copies), isolated


def _isolated_coordinates(variances: np.ndarray) -> Int[np.ndarray, " r"]:
    """Those in small groups of like variances, from both ends of the range inwards.

    Setting one apart needlessly costs time and never accuracy: it then makes no outlier.
    """
    order = np.argsort(-variances)[: np.count_nonzero(variances)]
    values = variances[order]
    groups = np.append(0, np.cumsum(values[:-1] > _APART * values[1:]))
    ranks = np.flatnonzero(np.bincount(groups)[groups] <= _LARGEST_GROUP)
    from_an_end = np.minimum(ranks, len(order) - 1 - ranks)
    most = min(_MOST_ISOLATED, int(_LARGEST_SHARE * len(order)))
    return order[ranks[np.argsort(from_an_end, kind="stable")][:most]]
