"""Dynamical mean-field theory at fixed width, beside the training that it predicts."""

from .direct import simulate
from .flow import fresh_flow
from .fresh import fresh_batch
from .frozen import FrozenCurves, frozen_features, simulate_frozen
from .kick import Kick
from .perturbation import macroscopic_response
from .problem import Problem
from .results import Curves, Kernels
from .reused import reused_batch
from .rules import AbstractRule, GradientDescent, Muon
from .spectrum import Spectrum

__all__ = [
    "AbstractRule",
    "Curves",
    "FrozenCurves",
    "GradientDescent",
    "Kernels",
    "Kick",
    "Muon",
    "Problem",
    "Spectrum",
    "fresh_batch",
    "fresh_flow",
    "frozen_features",
    "macroscopic_response",
    "reused_batch",
    "simulate",
    "simulate_frozen",
]
