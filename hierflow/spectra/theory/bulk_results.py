"""What `BlockWishart` returns."""

import equinox as eqx
from jaxtyping import Array, Complex, Float

from ..._core.results import AbstractResult, Evidence, Status


class Edges(AbstractResult):
    """The two ends of the continuous spectrum. They are NaN if the status is not ok."""

    left: Float[Array, ""]
    right: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.THEOREM)


class BulkSolution(AbstractResult):
    """The limiting spectrum at real points `x`. A point whose status is not ok holds NaN.

    Attributes:
        stieltjes: `S(x + i0)`, which is NaN on an atom.
        density: Of the continuous part, so its integral is one minus the atom.
        distribution: The share of eigenvalues at or below `x`, the atom included.
        log_potential: The mean of `log |eigenvalue - x|`.
        status: One entry per point.
    """

    stieltjes: Complex[Array, "*points m m"]
    density: Float[Array, "*points"]
    distribution: Float[Array, "*points"]
    log_potential: Float[Array, "*points"]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.THEOREM)


class Outliers(AbstractResult):
    """Eigenvalues outside the bulk, in ascending order, with a multiple one repeated.

    Attributes:
        locations: The eigenvalues.
        overlaps: The squared norm of each unit eigenvector in the whole signal sector. It is the
            sum of the next three.
        teacher_overlaps: The part in the teacher columns of `W`. Only this is teacher alignment.
        other_overlaps: The part in the other columns on which the blocks depend.
        head_overlaps: The part in the finite parameters.
        critical_ratios: If asked for, the ratio at which each outlier leaves the bulk, with the
            blocks held fixed. Zero means that it is still detached at a ratio of 0.001.
    """

    locations: Float[Array, " outliers"]
    overlaps: Float[Array, " outliers"]
    teacher_overlaps: Float[Array, " outliers"]
    other_overlaps: Float[Array, " outliers"]
    head_overlaps: Float[Array, " outliers"]
    critical_ratios: Float[Array, " outliers"] | None
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.CONJECTURE)
