"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

from .duality.budget import Budget, gate_budget
from .duality.diagnosis import Controls, DualityReport, diagnose_step, follow_field
from .duality.observables import LogitObservable
from .duality.setting import Calibration, Support, weight_optimizer
from .gating.choice import Gates
from .gating.evaluation import Evaluation, evaluate
from .gating.export import export_merged, export_peft
from .gating.fitting import Fit, fit_controller
from .gating.folding import fold
from .gating.generation import Decoding, Generation, generate, generate_batch
from .gating.inspection import inspect_controller
from .gating.losses import completion_loss
from .gating.memory import Memory
from .gating.ntkmirror import export_ntkmirror, import_ntkmirror
from .gating.options import Retention, Training, Validation
from .network.config import DecoderConfig
from .network.decoder import Decoder
from .network.model import LanguageModel, load, toy_model
from .text.batches import Batch, Packing, Usage, pack
from .text.examples import Example, read_examples
from .text.samples import sample_examples
from .text.splits import split_examples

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
