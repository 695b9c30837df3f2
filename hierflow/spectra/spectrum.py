"""What `hessian_spectrum` returns, and how it is put together from the runs."""

import statistics
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from .._core.checks import as_float, check_choice
from .._core.results import AbstractResult, Estimate, Evidence, Status
from .measured.density import LanczosDensity
from .theory.density import solved_at
from .theory.equation import Law
from .theory.single_samples import Spikes

SIDES = {"left": -1, "right": 1}


class Spectrum(AbstractResult):
    """The Hessian of the mean loss in all parameters. Each `Estimate` is over independent runs.

    Outliers can be told from a bulk only if the model reads its input as `W x`, on `Gaussian` data
    or in a prediction for a `Mixture`. Elsewhere none is looked for: `outliers` and `alignments`
    are `None` and `edges` is NaN. Read `extremes` and `leading` there.

    Attributes:
        edges: The left and right end of the bulk, which includes any atom at zero. In a prediction,
            a side on which the blocks are unbounded has an infinite one. In a measurement they are
            the outermost eigenvalues that are not outliers.
        outliers: The eigenvalues outside the edges or in a gap between two bands, ascending. Runs
            are matched by rank.
        alignments: The squared norm of each outlier's unit eigenvector along what `along` names:
            the rows of "the teacher", or the span of "the class means".
        extremes: The lowest and the highest eigenvalue. Where rare blocks set an edge, or there is
            none, this is the mean at the task's own number of samples, which lies further in.
        leading: The largest eigenvalues, descending, and NaN where they have not converged. In a
            prediction the edge follows the outliers.
        fluctuation: How far each edge strays at the size that was solved. An eigenvalue closer to
            the edge than this is not counted as an outlier.
        margins: At each edge, the outlier equation's value. It is positive once an outlier has
            detached with a quarter of its signal along the teacher. Lanczos gives NaN.
        spikes: For each side with no edge, "left" or "right", what single samples do there.
        clipped_fraction: The share of samples whose block the clip changed.
        route: "determinant" or "lanczos".
    """

    edges: Estimate
    # These can be `None`. With `Any`, a type checker asks for no test where they cannot.
    outliers: Estimate | Any
    alignments: Estimate | Any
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
    leading: Estimate = Estimate(np.zeros(0), np.zeros(0))
    along: str = eqx.field(static=True, default="the teacher", repr=False)

    def density(self, x: ArrayLike) -> Estimate:
        """The density of eigenvalues. A measured one is smoothed over one Lanczos node."""
        x = as_float("x", x)
        if isinstance(self._bulk, LanczosDensity):
            return Estimate(*map(np.asarray, self._bulk.density(x)))
        return Estimate.of([solved_at(law, x, logarithm=False).density for law in self._bulk])

    def distribution(self, x: ArrayLike) -> Estimate:
        """The share of eigenvalues at or below `x`."""
        x = as_float("x", x)
        if isinstance(self._bulk, LanczosDensity):
            return Estimate(*map(np.asarray, self._bulk.distribution(x)))
        return Estimate.of([solved_at(law, x, logarithm=True).distribution for law in self._bulk])

    def gap(self, other: "Spectrum") -> Estimate:
        """The larger gap between the `extremes` of two spectra, as a share of this one's width."""
        gaps = np.abs(self.extremes.mean - other.extremes.mean)
        errors = np.hypot(self.extremes.error, other.extremes.error)
        width = np.ptp(self.extremes.mean)
        return Estimate(gaps.max() / width, errors[gaps.argmax()] / width)

    def on_side(self, side: str) -> tuple[Estimate, Estimate]:
        """The outliers to the "left" or the "right" of the bulk, and their alignments.

        On a side with no edge they are those that stand clear of single samples.
        """
        if self.outliers is None:
            raise ValueError(
                "No outlier was looked for, since this task has no bulk to tell them from. Read "
                "`leading` and `extremes`."
            )
        if side in self.spikes:
            found, ascending = self.spikes[side], slice(None, None, -sign_of(side))
            return _part(found.outliers, ascending), _part(found.alignments, ascending)
        beyond = sign_of(side) * (self.outliers.mean - self.edges.mean[int(side == "right")]) > 0
        return _part(self.outliers, beyond), _part(self.alignments, beyond)


def _part(estimate: Estimate, index: slice | np.ndarray) -> Estimate:
    return Estimate(estimate.mean[index], estimate.error[index])


def sign_of(side: str) -> int:
    """-1 for "left" and +1 for "right"."""
    check_choice("side", side, SIDES)
    return SIDES[side]


class Eigenvalues(NamedTuple):
    """Some eigenvalues of one run, and the teacher alignments of their eigenvectors."""

    values: Float[np.ndarray, " count"] = np.zeros(0)
    alignments: Float[np.ndarray, " count"] = np.zeros(0)

    @classmethod
    def of(cls, pairs: list[tuple[float, float]]) -> "Eigenvalues":
        return cls(*np.reshape(pairs, (len(pairs), 2)).T)


class SpectrumEnd(NamedTuple):
    """The left or the right end of one run's spectrum, with the fields of `Spectrum`.

    Attributes:
        outliers: The outermost first.
        edge_error: What rounding or a finite number of steps leaves, like `extreme_error`.
    """

    extreme: float
    edge: float = np.nan
    fluctuation: float = np.nan
    outliers: Eigenvalues = Eigenvalues()
    margin: float = np.nan
    edge_error: float = 0.0
    extreme_error: float = 0.0


class RunSpectrum(NamedTuple):
    """All that one run adds to a `Spectrum`, but for its density and its single samples."""

    left: SpectrumEnd
    right: SpectrumEnd
    leading: Float[np.ndarray, " leading"]
    in_gaps: Eigenvalues = Eigenvalues()
    clipped_fraction: float = 0.0
    converged: bool = True


def over_runs(runs: list[RunSpectrum]) -> dict[str, Any]:
    """The fields of a `Spectrum` that are means over the runs."""
    left, right = by_rank([run.left for run in runs]), by_rank([run.right for run in runs])
    parts = zip(left, _in_gaps([run.in_gaps for run in runs]), right)
    outliers, alignments = (
        Estimate(*np.hstack([low, middle, np.flip(high, 1)])) for low, middle, high in parts
    )

    def both_ends(name: str) -> np.ndarray:
        return np.array([[getattr(run.left, name), getattr(run.right, name)] for run in runs])

    def with_error(name: str) -> Estimate:
        # Numerical errors can share a sign, so runs do not average them out.
        mean, spread = Estimate.of(both_ends(name))
        return Estimate(mean, np.hypot(spread, both_ends(f"{name}_error").mean(0)))

    with np.errstate(invalid="ignore"):  # An infinite edge has no error.
        return {
            "edges": with_error("edge"),
            "outliers": outliers,
            "alignments": alignments,
            "extremes": with_error("extreme"),
            "leading": Estimate.of([run.leading for run in runs]),
            "fluctuation": both_ends("fluctuation").mean(0),
            "margins": Estimate.of(both_ends("margin")),
            "clipped_fraction": float(np.mean([run.clipped_fraction for run in runs])),
            "status": Status.of("not_converged", where=not all(run.converged for run in runs)),
        }


def by_rank(ends: list[SpectrumEnd]) -> tuple[Estimate, Estimate]:
    """The outliers that most runs have, outermost first, and their alignments.

    In a run that lacks one, it lies on the edge. One rare block can push an edge past a well
    aligned outlier, so such a run says nothing about the alignment.
    """
    count = statistics.median_low(len(end.outliers.values) for end in ends)
    values = [np.append(end.outliers.values, np.full(count, end.edge))[:count] for end in ends]
    alignments = [
        Estimate.of(np.hstack([end.outliers.alignments[rank : rank + 1] for end in ends]))
        for rank in range(count)
    ]
    return Estimate.of(values), Estimate(*np.reshape(alignments, (count, 2)).T)


def _in_gaps(runs: list[Eigenvalues]) -> tuple[Estimate, Estimate]:
    """Outliers in gaps have no rank from an end, so only runs with the usual number are matched."""
    count = statistics.median_low(len(run.values) for run in runs)
    values, alignments = zip(*(run for run in runs if len(run.values) == count))
    return Estimate.of(values), Estimate.of(alignments)
