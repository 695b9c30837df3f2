"""Hessian spectra: the predicted block-Wishart bulk and its outliers, and their measurement."""

from .agreement import Agreement, agreement
from .along_training import hessian_spectrum
from .blocks import Blocks, hessian_blocks
from .measured.density import LanczosDensity, lanczos_density
from .measured.diagonalised import Measurement, measure
from .measured.eigenvalues import Eigenpairs, eigenpairs
from .measured.operators import (
    gauss_newton,
    hessian,
    orthogonal_hessian,
    residual_curvature,
    weight_hessian,
)
from .measured.stability import Sharpness, StabilityMargin
from .routes import Determinant, Lanczos
from .spectrum import Spectrum
from .theory.bulk import BlockWishart
from .theory.bulk_results import BulkSolution, Edges, Outliers
from .theory.one_state import Prediction, predict, predict_from_loss
from .theory.single_samples import Spikes
from .theory.transition_results import Detachment, Region
from .theory.transitions import critical_ratio, critical_step, outlier_region

__all__ = [
    "Agreement",
    "BlockWishart",
    "Blocks",
    "BulkSolution",
    "Detachment",
    "Determinant",
    "Edges",
    "Eigenpairs",
    "Lanczos",
    "LanczosDensity",
    "Measurement",
    "Outliers",
    "Prediction",
    "Region",
    "Sharpness",
    "Spectrum",
    "Spikes",
    "StabilityMargin",
    "agreement",
    "critical_ratio",
    "critical_step",
    "eigenpairs",
    "gauss_newton",
    "hessian",
    "hessian_blocks",
    "hessian_spectrum",
    "lanczos_density",
    "measure",
    "orthogonal_hessian",
    "outlier_region",
    "predict",
    "predict_from_loss",
    "residual_curvature",
    "weight_hessian",
]
