from . import (
    control,
    dmft,
    dynamics,
    hermite,
    language,
    models,
    optim,
    plot,
    runner,
    spectra,
    task,
)
from ._core.results import Estimate, Evidence, Status
from ._core.sharding import device_mesh
from .control import Controller
from .dynamics import train, train_ensemble
from .hermite import PopulationRisk
from .models import Teacher, ThreeLayer
from .optim import muon, spectral_power
from .spectra import BlockWishart, hessian_spectrum
from .task import Dataset, Gaussian, Limit, Mixture, Sampler, Simulate, Task, compare, evolve

__version__: str

__all__ = [
    "BlockWishart",
    "Controller",
    "Dataset",
    "Estimate",
    "Evidence",
    "Gaussian",
    "Limit",
    "Mixture",
    "PopulationRisk",
    "Sampler",
    "Simulate",
    "Status",
    "Task",
    "Teacher",
    "ThreeLayer",
    "compare",
    "control",
    "device_mesh",
    "dmft",
    "dynamics",
    "evolve",
    "hermite",
    "hessian_spectrum",
    "language",
    "models",
    "muon",
    "optim",
    "plot",
    "runner",
    "spectra",
    "spectral_power",
    "task",
    "train",
    "train_ensemble",
]
