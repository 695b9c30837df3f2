"""One description of a problem, and the methods that simulate or predict its training.

Where to find each formula:

- `task`, `data` and `mixture`: the problem. `reader`: its split into `h = W x` and a head.
- `methods`: `Simulate` and `Limit`. `engine`: their one training step.
- `copies`: the mean-field limit, as many copies of `W` that share their samples.
- `routes` picks the source of a step's gradient: `whole_model`, `gaussian_sources`,
  `mixture_source` or `population`. `matrix`: Gaussian data that are revealed lazily.
- `measure`: the test loss, `M` and `Q`. `sectors`: the Hermite errors.
- `verdicts`: each status. `agreement`: the statistics of `compare`.
- `tuning`: the search for a rate. `matching`: carrying it to a larger model.
- `evolution`, `job` and `chunks`: `evolve`, its checkpoints, and its compiled programs.
"""

from .agreement import Agreement, compare
from .data.base import Dataset, Gaussian, Sampler
from .evolution import Evolution, evolve
from .gaussian.mixture import Mixture
from .method import AbstractMethod
from .observables import FunctionStep, SampleMean, TestLoss
from .simulate import Limit, Simulate
from .task import Task
from .tuning.matching import Matched, matched
from .tuning.tuning import Pilot, Tuning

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
