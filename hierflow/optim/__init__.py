"""The spectral map, and the optimizers of matrices: Muon, Shampoo and SOAP."""

from .layout import Axes
from .optimizer import muon
from .preconditioned import shampoo, soap
from .report import describe
from .spectral import spectral_power
from .transform import scale_by_spectral_power

__all__ = [
    "Axes",
    "describe",
    "muon",
    "scale_by_spectral_power",
    "shampoo",
    "soap",
    "spectral_power",
]
