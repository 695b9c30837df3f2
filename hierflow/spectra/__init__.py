"""Hessian spectra: the predicted block-Wishart bulk and its outliers, and their measurement."""

from .blocks import Blocks, hessian_blocks
from .bulk import BlockWishart
from .extremes import Eigenpairs, eigenpairs
from .measurement import Measurement, measure
from .operators import gauss_newton, hessian, orthogonal_hessian, residual_curvature, weight_hessian
from .prediction import Prediction, predict, predict_from_loss
from .quadrature import LanczosDensity, lanczos_density
from .results import BulkSolution, Edges, Outliers

__all__ = [
    "BlockWishart",
    "Blocks",
    "BulkSolution",
    "Edges",
    "Eigenpairs",
    "LanczosDensity",
    "Measurement",
    "Outliers",
    "Prediction",
    "eigenpairs",
    "gauss_newton",
    "hessian",
    "hessian_blocks",
    "lanczos_density",
    "measure",
    "orthogonal_hessian",
    "predict",
    "predict_from_loss",
    "residual_curvature",
    "weight_hessian",
]
