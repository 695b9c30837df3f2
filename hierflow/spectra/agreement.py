"""A prediction for fresh samples, set against sampled Hessians."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Bool

from .._core.results import AbstractResult, Estimate, Evidence, Status
from .measured.diagonalised import Measurement
from .theory.one_state import Prediction

TOLERANCE = 0.02
"""An outlier agrees if it is within two joint errors plus this share of the spectrum's width."""
_POINTS = 105
"""Distribution functions are compared at this many points, which reach a little past the bulk."""


class Agreement(AbstractResult):
    """Sampled Hessians at the places that a prediction names. Each `Estimate` is over the draws.

    Attributes:
        edges: The lowest and the highest eigenvalue of the sampled bulk.
        outliers: The eigenvalue matched to each predicted outlier: by rank outside the bulk, and
            the nearest one in a gap between bands.
        alignments: Its teacher overlap. Outliers that nearly coincide mix at a finite dimension.
        agrees: For each, whether it is within two joint errors plus 2% of the spectrum's width.
        distance: The largest gap between the two distribution functions of the bulk.
        edge_gap: The mean gap of the two edges, as a share of the spectrum's width.
        outlier_gap: The median gap of the outliers, likewise, or NaN if there is none.
    """

    edges: Estimate
    outliers: Estimate
    alignments: Estimate
    agrees: Bool[np.ndarray, " outliers"]
    distance: Estimate
    edge_gap: Estimate
    outlier_gap: Estimate
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def agreement(prediction: Prediction, draws: Sequence[Measurement]) -> Agreement:
    """Compare the result of `predict` with those of `measure` on two or more independent inputs."""
    if len(draws) < 2 or len({len(draw.eigenvalues) for draw in draws}) > 1:
        raise ValueError("Give at least two measurements, all of one dimension.")
    if {draw.label for draw in draws} != {prediction.label}:
        raise ValueError(f"The prediction is {prediction.label}, but a measurement is not.")
    if not np.isfinite(prediction.edges).all():
        raise ValueError("The blocks are unbounded, so the prediction has no edges. Clip them.")
    values = np.stack([draw.eigenvalues for draw in draws])
    bulk = np.stack([draw.bulk_eigenvalues for draw in draws])
    overlaps = np.stack([draw.teacher_overlaps for draw in draws])
    (x, error), (left, right) = prediction.estimate("locations"), np.asarray(prediction.edges)
    width, rank = np.ptp([left, right, *x]), np.arange(len(x))
    nearest = abs(values.mean(0) - x[:, None]).argmin(1)
    places = np.where(x < left, rank, np.where(x > right, rank - len(x), nearest))
    outliers, gaps = Estimate.of(values[:, places]), abs(values[:, places] - x) / width
    allowed = 2 * np.hypot(outliers.error, np.nan_to_num(error)) + TOLERANCE * width
    points = left + (right - left) * np.linspace(-0.02, 1.02, _POINTS)
    shares = (bulk[:, :, None] <= points).mean(1) - np.asarray(prediction.bulk.distribution(points))
    return Agreement(
        edges=Estimate.of(bulk[:, [0, -1]]),
        outliers=outliers,
        alignments=Estimate.of(overlaps[:, places]),
        agrees=abs(outliers.mean - x) <= allowed,
        distance=Estimate.of(abs(shares).max(1)),
        edge_gap=Estimate.of(abs(bulk[:, [0, -1]] - [left, right]).mean(1) / width),
        outlier_gap=Estimate.of(np.median(gaps, axis=1) if x.size else []),
        status=next((each.status for each in draws if not each.status), prediction.status),
    )
