"""One description of a problem, and the methods that simulate or predict its training."""

from .agreement import Agreement, compare
from .data import Dataset, Gaussian, Sampler
from .evolution import Evolution, evolve
from .matching import Matched, matched
from .methods import Limit, Simulate
from .mixture import Mixture
from .observables import FunctionStep, SampleMean, TestLoss
from .process import AbstractMethod
from .task import Task
from .tuning import Pilot, Tuning

__all__ = [
    "AbstractMethod",
    "Agreement",
    "Dataset",
    "Evolution",
    "FunctionStep",
    "Gaussian",
    "Limit",
    "Matched",
    "Pilot",
    "Mixture",
    "SampleMean",
    "Sampler",
    "Simulate",
    "Task",
    "TestLoss",
    "Tuning",
    "compare",
    "evolve",
    "matched",
]
