"""One description of a problem, and the methods that simulate or predict its training."""

from .agreement import Agreement, compare
from .data import Gaussian
from .evolution import Evolution, evolve
from .matching import FunctionStep, Matched, matched
from .methods import Limit, Simulate
from .observables import SampleMean
from .process import AbstractMethod
from .task import Task
from .tuning import Pilot, Tuning

__all__ = [
    "AbstractMethod",
    "Agreement",
    "Evolution",
    "FunctionStep",
    "Gaussian",
    "Limit",
    "Matched",
    "Pilot",
    "SampleMean",
    "Simulate",
    "Task",
    "Tuning",
    "compare",
    "evolve",
    "matched",
]
