"""What `PopulationRisk` returns."""

import equinox as eqx
from jaxtyping import Array, Float

from .._core.results import AbstractResult, Evidence, Status


class RiskReport(AbstractResult):
    """The risk and its parts, each with an estimate of its quadrature error.

    An estimate is twice the largest change under finer grids or other Sobol scramblings. It is no
    bound, and it is zero for exact algebra.

    Attributes:
        risk: The weighted sum of the sector errors, plus the remainder.
        sector_errors: `E_0 .. E_4`, unweighted.
        remainder: The error above order four. For `he2` links it is the teacher's floor.
    """

    risk: Float[Array, ""]
    risk_error: Float[Array, ""]
    sector_errors: Float[Array, " 5"]
    sector_errors_error: Float[Array, " 5"]
    remainder: Float[Array, ""]
    remainder_error: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True)


class Curvature(AbstractResult):
    """The two terms of the risk's Hessian, with the parameters flattened in field order.

    Attributes:
        gauss_newton: `J^T D J`, positive semidefinite.
        residual: `sum_g g! (c_g - c*_g) d^2 c_g`, which can be indefinite.
    """

    gauss_newton: Float[Array, "p p"]
    residual: Float[Array, "p p"]
    status: Status
    evidence: Evidence = eqx.field(static=True)

    @property
    def hessian(self) -> Float[Array, "p p"]:
        """The sum of the two terms."""
        return self.gauss_newton + self.residual


class Overlaps(AbstractResult):
    """How the student's input weights lie against the teacher subspace.

    Attributes:
        overlap: `M = W W*^T`.
        alignment: For "V" and "U", the share of the squared norm inside the teacher subspace. A
            random matrix has `k/d`, and a zero one has zero.
        cosines: Of the principal angles between the rows of `V` and the teacher subspace, falling.
            A direction that `V` does not reach has zero.
    """

    overlap: Float[Array, "m k"]
    alignment: dict[str, Float[Array, ""]]
    cosines: Float[Array, " k"]
    evidence: Evidence = eqx.field(static=True, default=Evidence.EXACT)
