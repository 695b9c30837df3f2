"""A figure for each result, in one style.

Each function returns a new figure, or draws on `ax`: one axes for each panel, row by row.
"""

from .duality import diagnosis, gate_budget, residual_and_loss, residual_table, sector_residuals
from .evolutions import curves
from .kernels import kernels
from .laws import frontier, frozen_curves, power_laws
from .lines import bands, legend
from .ranges import ranges
from .spectra import spectrum
from .style import literal, series, subplots
from .sweeps import budgets, crossings, deviations, scalings, sectors, transfer, tuning
from .transitions import branches, outlier_region, trajectories

__all__ = [
    "branches",
    "budgets",
    "crossings",
    "bands",
    "curves",
    "legend",
    "deviations",
    "scalings",
    "sectors",
    "transfer",
    "tuning",
    "diagnosis",
    "gate_budget",
    "residual_and_loss",
    "residual_table",
    "sector_residuals",
    "frontier",
    "frozen_curves",
    "kernels",
    "power_laws",
    "ranges",
    "literal",
    "series",
    "outlier_region",
    "spectrum",
    "subplots",
    "trajectories",
]
