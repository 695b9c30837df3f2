"""Training in discrete steps and in continuous time, for one model or an ensemble."""

from .comparison.aids import Aids
from .comparison.budgets import ScalingLaw
from .comparison.panel import Panel
from .comparison.parting import Parting
from .comparison.resampling import Interval, fit_exponent, resample
from .comparison.sweeps import Contrast, Sweep
from .comparison.thresholds import SampleThreshold
from .comparison.transfer import Transfer
from .crossings import SectorCrossings, learning_times
from .engine.process import AbstractProcess
from .fields import GradientFlow, MuonFlow
from .flows import Trajectory, flow
from .objectives import FixedData, FreshBatches, sample, squared_error
from .observables import EffectiveRank, HeldOutLoss, Norms, SingularValues
from .training import Run, train, train_ensemble

__all__ = [
    "AbstractProcess",
    "Aids",
    "Contrast",
    "EffectiveRank",
    "FixedData",
    "FreshBatches",
    "GradientFlow",
    "HeldOutLoss",
    "Interval",
    "MuonFlow",
    "Norms",
    "Panel",
    "Parting",
    "Run",
    "SampleThreshold",
    "ScalingLaw",
    "SectorCrossings",
    "SingularValues",
    "Sweep",
    "Trajectory",
    "Transfer",
    "fit_exponent",
    "flow",
    "learning_times",
    "resample",
    "sample",
    "squared_error",
    "train",
    "train_ensemble",
]
