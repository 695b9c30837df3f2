"""Dynamical mean-field theory at fixed width, beside the training that it predicts."""

from .kick import Kick
from .problem import Problem
from .results import Curves, Kernels
from .reused import reused_batch
from .rules import AbstractRule, GradientDescent, Muon

__all__ = ["AbstractRule", "Curves", "GradientDescent", "Kernels", "Kick", "Muon", "Problem", "reused_batch"]
