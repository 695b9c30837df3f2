"""The side of a spectrum on which the blocks are unbounded, so that single samples set its end.

A block `T` that is much larger than the others makes an eigenvalue of its own, with a vector along
its own input, at the `x` where `S(x)^(-1) + T` is singular. That is near `|T| / ratio`. Such
samples arrive independently, so the outermost has the law of a Poisson process.

At a finite `d` the eigenvalue also grows with the squared length of that input. The length
fluctuates, and it is above average for the inputs that make large blocks. The part of the input
that the loss reads also couples the sample to the curvature that all the others have along it.
"""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.optimize import brentq

from ..._core.checks import check_positive
from ..._core.gaussian import gauss_hermite
from ..._core.results import AbstractResult, Estimate, Evidence, Status
from .equation import Law
from .sampled_bulk import BulkEdge, point_outside

_MOST_RUNGS = 120
_LENGTH_NODES = 15
_LEAST_DIMENSION, _MOST_DIMENSION = 10.0, 1e15
"""The range in which `burial` searches."""


class Tail(NamedTuple):
    """The samples that make an eigenvalue of their own.

    Attributes:
        values: That eigenvalue as `d -> infinity`.
        chances: The chance that a sample is this one.
        levers: The eigenvalue's change with the input's squared length over `d`.
        excesses: The squared length of the coordinates that the loss reads, less its mean.
        lengths: That squared length itself.
        curvatures: The Hessian of the other samples along those coordinates of this one.
    """

    values: Float[np.ndarray, " spikes"]
    chances: Float[np.ndarray, " spikes"]
    levers: Float[np.ndarray, " spikes"]
    excesses: Float[np.ndarray, " spikes"]
    lengths: Float[np.ndarray, " spikes"] | None = None
    curvatures: Float[np.ndarray, " spikes"] | None = None

    def at(self, side: int, dimension: float) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues at a finite dimension, the outermost first, and their chances."""
        normals, weights = gauss_hermite(1, _LENGTH_NODES)
        lengths = (self.excesses + np.sqrt(2 * dimension) * normals) / dimension
        values, chances = self.values + self.levers * lengths, np.outer(weights, self.chances)
        if self.lengths is not None and self.curvatures is not None:
            # The sample's direction has a part `read` in the coordinates that the loss reads, and
            # the rest outside. This is the outer eigenvalue of the Hessian on that plane.
            read = self.levers * self.lengths / dimension
            inside, outside = self.curvatures + read, values - read
            half_gap = np.sqrt((inside - outside) ** 2 / 4 + self.levers * read)
            values = (inside + outside) / 2 + side * half_gap
        order = np.argsort(-side * values, axis=None)
        return values.ravel()[order], chances.ravel()[order]


def tail_of(
    law: Law,
    end: BulkEdge,
    blocks: Float[np.ndarray, "N m m"],
    chances: Float[np.ndarray, " N"],
    read: Float[np.ndarray, "N coordinates"],
    samples: int,
) -> Tail:
    """Where each of `blocks` puts its eigenvalue, over the bulk of `law`. Some put none beyond it.

    The lowest eigenvalue of `-side (P + T)` is nearly linear in `x`, so its zero is interpolated
    between points whose distance from the edge doubles. `read` holds each sample's `h` and `z`,
    and `samples` is the task's `n`.
    """
    scale, values = float(law.scale), np.full(len(blocks), np.nan)
    waiting, last_x, last = np.arange(len(blocks)), end.edge, None
    for rung in range(_MOST_RUNGS):
        distance = end.fluctuation * 2.0 ** (rung - 2)
        x = end.edge + end.side * distance
        shifted = point_outside(law, end, distance).inverse + blocks[waiting] / scale
        lowest = np.linalg.eigvalsh(-end.side * shifted.astype(np.float64))[:, 0]
        passed = lowest > 0
        if last is not None:
            share = last[passed] / (last[passed] - lowest[passed])
            values[waiting[passed]] = scale * (last_x + share * (x - last_x))
        waiting, last_x, last = waiting[~passed], x, lowest[~passed]
        if not waiting.size:
            break
    kept, outer = np.isfinite(values), -1 if end.side > 0 else 0
    sizes, axes = np.linalg.eigh(blocks[kept])
    white = _whitened(read.astype(np.float64), chances, law.resolution)
    lengths = np.sum(white**2, axis=1)
    # The other samples are those that the task's `n` usually holds: all but the rarest.
    order = np.flatnonzero(kept)[np.argsort(-end.side * values[kept])]
    usual = chances.copy()
    usual[order[np.cumsum(chances[order]) < 1 / samples]] = 0
    hessian = np.einsum(
        "nab,ni,nj->aibj", usual[:, None, None] * blocks, white, white, optimize=True
    )
    directions = axes[:, :, outer, None] * (white[kept] / np.sqrt(lengths[kept, None]))[:, None]
    curvatures = np.einsum("nai,aibj,nbj->n", directions, hessian, directions, optimize=True)
    levers, excesses = sizes[:, outer] / float(law.ratio), lengths[kept] - chances @ lengths
    return Tail(values[kept], chances[kept], levers, excesses, lengths[kept], curvatures)


def _whitened(rows: np.ndarray, chances: np.ndarray, cutoff: float) -> np.ndarray:
    """Coordinates of unit covariance, without the directions in which the rows do not vary."""
    variances, axes = np.linalg.eigh(rows.T * chances @ rows)
    varies = variances > cutoff * variances[-1]
    return rows @ axes[:, varies] / np.sqrt(variances[varies])


def mean_outermost(tail: Tail, side: int, ratio: float, dimension: float, floor: float) -> float:
    """The mean of the outermost of `floor` and the eigenvalues that single samples make."""
    values, chances = tail.at(side, dimension)
    # The number of samples beyond a value is Poisson, so this is the chance that there is none.
    none_beyond = np.exp(-ratio * dimension * np.append(0, np.cumsum(chances)))
    reach = np.maximum(side * np.append(values, floor), side * floor)
    return side * float(reach @ -np.diff(none_beyond, append=0))


class Spikes(AbstractResult):
    """What single samples do on a side of the spectrum that has no edge.

    Attributes:
        side: -1 on the left and +1 on the right.
        dimension: The task's.
        outliers: The eigenvalues that stand clear of single samples at that dimension, the
            outermost first. They come from the equation without the blocks rarer than one in `n`.
        alignments: Theirs with the teacher.
    """

    side: int = eqx.field(static=True)
    ratio: float = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    outliers: Estimate
    alignments: Estimate
    _tail: Tail = eqx.field(repr=False)
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.CONJECTURE)

    def chance_beyond(self, x: ArrayLike, dimension: float | None = None) -> np.ndarray:
        """The chance that some sample makes an eigenvalue beyond `x`, at the same ratio.

        It is NaN outside `span()`, the range that the solve has seen.
        """
        dimension = self.dimension if dimension is None else dimension
        check_positive("dimension", dimension)
        x, span = np.asarray(x, float), self.span(2)
        if not span.size:
            return np.full(x.shape, np.nan)
        values, chances = self._tail.at(self.side, dimension)
        middles = np.cumsum(chances) - chances / 2
        each = np.exp(np.interp(-self.side * x, -self.side * values, np.log(middles)))
        seen = (span[0] <= x) & (x <= span[1])
        return np.where(seen, -np.expm1(-self.ratio * dimension * each), np.nan)[()]

    def burial(self, x: float) -> float:
        """The dimension from which single samples more often than not pass an outlier at `x`.

        It is NaN if `x` is outside `span()`, or if the dimension is outside 10 to 10^15.
        """

        def odds(log_dimension: float) -> float:
            return float(self.chance_beyond(x, np.exp(log_dimension))) - 0.5

        low, high = np.log([_LEAST_DIMENSION, _MOST_DIMENSION])
        return float(np.exp(brentq(odds, low, high))) if odds(low) < 0 < odds(high) else np.nan

    def span(self, points: int = 100) -> np.ndarray:
        """Points across the range in which `chance_beyond` is known, ascending."""
        values = self._tail.values
        return np.linspace(values.min(), values.max(), points) if values.size else values
