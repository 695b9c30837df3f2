"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

from .batches import Batch, Usage, pack
from .config import DecoderConfig
from .decoder import Decoder
from .diagnosis import DualityReport, diagnose
from .evaluation import Evaluation, evaluate
from .examples import Example, read_examples, sample_examples
from .experiment import split_examples, weight_optimizer
from .fitting import Fit, fit, fit_field_locked
from .generation import Generation, generate
from .inspection import inspect_controller
from .model import LanguageModel, load, toy_model
from .observables import LogitObservable, completion_loss

__all__ = [
    "Batch",
    "Decoder",
    "DecoderConfig",
    "DualityReport",
    "Evaluation",
    "Example",
    "Fit",
    "Generation",
    "LanguageModel",
    "LogitObservable",
    "Usage",
    "completion_loss",
    "diagnose",
    "evaluate",
    "fit",
    "fit_field_locked",
    "generate",
    "inspect_controller",
    "load",
    "pack",
    "read_examples",
    "sample_examples",
    "split_examples",
    "toy_model",
    "weight_optimizer",
]
