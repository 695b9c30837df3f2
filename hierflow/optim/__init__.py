"""The spectral map and Muon."""

from .layout import Axes
from .optimizer import muon
from .report import describe
from .spectral import spectral_power
from .transform import scale_by_spectral_power

__all__ = ["Axes", "describe", "muon", "scale_by_spectral_power", "spectral_power"]
