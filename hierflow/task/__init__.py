"""One description of a problem, and the methods that simulate or predict its training.

Where to find each part:

- `task`, `data/` and `calling`: the problem, its examples, and how its model is called.
- `evolution`: `evolve`, which hands the process of a `method` to the engine in `dynamics`.
- `simulate` and `training`: the method and the process of real training. Its gradient comes from
  one of the `sources`: the `whole_model`, or one in `gaussian/`.
- `gaussian/`: Gaussian data, the `reader` that splits a model into `h = W x` and a head, the lazy
  `matrix`, and the `limit` as many `copies` of `W`. `verdicts` has each status.
- `agreement`: the statistics of `compare`. `tuning/`: the search for settings.
"""

from .agreement import Agreement, compare
from .alignment import KernelAlignment
from .data.base import AbstractData
from .data.dataset import Dataset
from .data.drawn import Sampler
from .data.random_features import RandomFeatures
from .evolution import Evolution, evolve
from .frontier import Frontier
from .gaussian.data import Gaussian
from .gaussian.limit import Limit
from .gaussian.mixture import Mixture
from .method import AbstractMethod, FinalState
from .observables import FunctionStep, SampleMean, TestLoss
from .simulate import Simulate
from .task import Task
from .tuning.matching import Matched, matched
from .tuning.search import Bounded, Choices
from .tuning.tuning import Pilot, Tuning

__all__ = [
    "AbstractData",
    "AbstractMethod",
    "Agreement",
    "Bounded",
    "Choices",
    "Dataset",
    "Evolution",
    "FinalState",
    "Frontier",
    "FunctionStep",
    "Gaussian",
    "KernelAlignment",
    "Limit",
    "Matched",
    "Mixture",
    "Pilot",
    "RandomFeatures",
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
