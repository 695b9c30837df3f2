"""What `hessian_spectrum` returns, and how it is put together from the runs."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from .._core.checks import as_float, check_finite
from .._core.results import AbstractResult, Estimate, Evidence, Status
from .measured.density import LanczosDensity
from .theory.density import evaluate
from .theory.determinant import Roots
from .theory.equation import Law
from .theory.single_samples import Spikes

SIDES = {"left": -1, "right": 1}


class Spectrum(AbstractResult):
    """The Hessian of the mean loss in all parameters. Each `Estimate` is over independent runs.

    Attributes:
        edges: The left and right end of the bulk, which includes any atom at zero. In a prediction,
            a side on which the blocks are unbounded has an infinite one. In a measurement they are
            the outermost eigenvalues that are not outliers.
        outliers: The eigenvalues outside the edges, ascending. Runs are matched by rank.
        alignments: The squared norm of each outlier's unit eigenvector along the teacher's rows.
        extremes: The lowest and the highest eigenvalue. Where rare blocks set an edge, or there is
            none, this is the mean at the task's own number of samples, which lies further in.
        fluctuation: How far each edge strays at the size that was solved. An eigenvalue closer to
            the edge than this is not counted as an outlier.
        margins: At each edge, the outlier equation's value. It is positive once an outlier has
            detached with a quarter of its signal along the teacher. Lanczos gives NaN.
        spikes: For each side with no edge, "left" or "right", what single samples do there.
        clipped_fraction: The share of samples whose block the clip changed.
        route: "determinant" or "lanczos".
    """

    edges: Estimate
    outliers: Estimate
    alignments: Estimate
    extremes: Estimate
    fluctuation: Float[np.ndarray, "2"]
    margins: Estimate
    spikes: dict[str, Spikes]
    clipped_fraction: float
    samples: str = eqx.field(static=True)
    step: int = eqx.field(static=True)
    route: str = eqx.field(static=True)
    status: Status
    evidence: Evidence = eqx.field(static=True)
    _bulk: list[Law] | LanczosDensity = eqx.field(repr=False)

    def density(self, x: ArrayLike) -> Estimate:
        """The density of eigenvalues. A measured one is smoothed over one Lanczos node."""
        if isinstance(self._bulk, LanczosDensity):
            return Estimate(*map(np.asarray, self._bulk.density(x)))
        return Estimate.of([_at(law, x, shares=False) for law in self._bulk])

    def distribution(self, x: ArrayLike) -> Estimate:
        """The share of eigenvalues at or below `x`."""
        if isinstance(self._bulk, LanczosDensity):
            return Estimate(*map(np.asarray, self._bulk.distribution(x)))
        return Estimate.of([_at(law, x, shares=True) for law in self._bulk])

    def gap(self, other: "Spectrum") -> Estimate:
        """The larger gap between the `extremes` of two spectra, as a share of this one's width."""
        gaps = np.abs(self.extremes.mean - other.extremes.mean)
        errors, width = (
            np.hypot(self.extremes.error, other.extremes.error),
            np.ptp(self.extremes.mean),
        )
        return Estimate(gaps.max() / width, errors[gaps.argmax()] / width)

    def on_side(self, side: str) -> tuple[Estimate, Estimate]:
        """The outliers to the "left" or the "right" of the bulk, and their alignments."""
        beyond = sign_of(side) * (self.outliers.mean - self.edges.mean[int(side == "right")]) > 0
        pick = lambda estimate: Estimate(estimate.mean[beyond], estimate.error[beyond])
        return pick(self.outliers), pick(self.alignments)


def sign_of(side: str) -> int:
    """-1 for "left" and +1 for "right"."""
    if side not in SIDES:
        raise ValueError(f'side must be "left" or "right", but it is {side!r}.')
    return SIDES[side]


def _at(law: Law, x: ArrayLike, *, shares: bool) -> np.ndarray:
    """The distribution function if `shares`, and otherwise the density."""
    points, scale = np.asarray(as_float("x", x)), np.asarray(law.scale)
    check_finite("The points x", points)
    values = evaluate(law, points.ravel() / scale, logarithm=shares)
    Status.of("not_converged", where=~np.asarray(values.ok)).raise_if_failed("The bulk equation")
    return np.reshape(values.distribution if shares else values.density / scale, points.shape)


class Flank(NamedTuple):
    """One side of one run's spectrum."""

    edge: float
    fluctuation: float
    roots: Roots
    margin: float
    extreme: float

    @classmethod
    def of(cls, edge: float, fluctuation: float, roots: Roots, margin: float = np.nan) -> "Flank":
        """With the outermost root as the extreme eigenvalue, or the edge if there is none."""
        return cls(edge, fluctuation, roots, margin, np.append(roots.values, edge)[0])


def by_rank(flanks: list[Flank]) -> tuple[Estimate, Estimate]:
    """The outliers that most runs have, outermost first, and their alignments.

    In a run that lacks one, it lies on the edge. One rare block can push an edge past a well
    aligned outlier, so such a run says nothing about the alignment.
    """
    count = sorted(len(flank.roots.values) for flank in flanks)[(len(flanks) - 1) // 2]
    values = [np.append(f.roots.values, np.full(count, f.edge))[:count] for f in flanks]
    having = lambda rank: np.hstack([f.roots.alignments[rank : rank + 1] for f in flanks])
    alignments = [Estimate.of(having(rank)) for rank in range(count)]
    return Estimate.of(values), Estimate(*np.reshape(alignments, (count, 2)).T)


def of_flanks(left: list[Flank], right: list[Flank]) -> dict[str, Estimate]:
    """The fields of a `Spectrum` that come from the two sides of every run."""
    ascending = lambda low, high: Estimate(*np.hstack([low, np.flip(high, 1)]))
    outliers, alignments = map(ascending, by_rank(left), by_rank(right))
    both = lambda name: np.array([[getattr(f, name) for f in pair] for pair in zip(left, right)])
    with np.errstate(invalid="ignore"):  # An infinite edge has no error.
        return {
            "edges": Estimate.of(both("edge")),
            "outliers": outliers,
            "alignments": alignments,
            "extremes": Estimate.of(both("extreme")),
            "fluctuation": both("fluctuation").mean(0),
            "margins": Estimate.of(both("margin")),
        }
