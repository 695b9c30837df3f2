"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

from .batches import Batch, Packing, Usage, pack
from .budget import Budget, gate_budget
from .choice import Gates
from .config import DecoderConfig
from .decoder import Decoder
from .diagnosis import Controls, DualityReport, diagnose_step, follow_field
from .evaluation import Evaluation, evaluate
from .examples import Example, read_examples
from .experiment import split_examples
from .export import export_merged, export_peft
from .fitting import Fit, fit_controller
from .folding import fold
from .generation import Decoding, Generation, generate, generate_batch
from .inspection import inspect_controller
from .losses import completion_loss
from .memory import Memory
from .model import LanguageModel, load, toy_model
from .ntkmirror import export_ntkmirror, import_ntkmirror
from .observables import LogitObservable
from .options import Retention, Training, Validation
from .samples import sample_examples
from .setting import Calibration, Support, weight_optimizer

__all__ = [
    "Batch",
    "Budget",
    "Calibration",
    "Controls",
    "Decoder",
    "DecoderConfig",
    "Decoding",
    "DualityReport",
    "Evaluation",
    "Example",
    "Fit",
    "Gates",
    "Generation",
    "LanguageModel",
    "LogitObservable",
    "Memory",
    "Packing",
    "Retention",
    "Support",
    "Training",
    "Usage",
    "Validation",
    "completion_loss",
    "diagnose_step",
    "evaluate",
    "export_merged",
    "export_ntkmirror",
    "export_peft",
    "fit_controller",
    "fold",
    "follow_field",
    "gate_budget",
    "generate",
    "generate_batch",
    "import_ntkmirror",
    "inspect_controller",
    "load",
    "pack",
    "read_examples",
    "sample_examples",
    "split_examples",
    "toy_model",
    "weight_optimizer",
]
