"""The Hermite expansion of the three-layer model, and its population risk sector by sector."""

from .._core.gaussian import gauss_hermite
from .controls import Shallow, flat_teacher, table_of
from .expansion import coefficient_jacobian, coefficients
from .indexing import basis
from .results import Curvature, Overlaps, RiskReport
from .risk import PopulationRisk

__all__ = [
    "Curvature",
    "Overlaps",
    "PopulationRisk",
    "RiskReport",
    "Shallow",
    "basis",
    "coefficient_jacobian",
    "coefficients",
    "flat_teacher",
    "gauss_hermite",
    "table_of",
]
