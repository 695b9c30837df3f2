"""Training in discrete steps and in continuous time, for one model or an ensemble."""

from .comparison import Comparison, PairedDifference, compare_optimizers
from .crossings import SectorCrossings, crossing_steps
from .fields import GradientFlow, MuonFlow
from .flows import Trajectory, flow
from .objectives import FixedData, FreshBatches, sample, squared_error
from .observables import EffectiveRank, HeldOutLoss, Norms, SingularValues
from .training import Run, train, train_ensemble
from .trials import Trial

__all__ = [
    "Comparison",
    "EffectiveRank",
    "FixedData",
    "FreshBatches",
    "GradientFlow",
    "HeldOutLoss",
    "MuonFlow",
    "Norms",
    "PairedDifference",
    "Run",
    "SectorCrossings",
    "SingularValues",
    "Trajectory",
    "Trial",
    "compare_optimizers",
    "crossing_steps",
    "flow",
    "sample",
    "squared_error",
    "train",
    "train_ensemble",
]
