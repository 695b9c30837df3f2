"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

from .batches import Batch, Usage, pack
from .config import DecoderConfig
from .decoder import Decoder
from .examples import Example, read_examples, sample_examples
from .generation import Generation, generate
from .model import LanguageModel, load
from .observables import LogitObservable, completion_loss

__all__ = [
    "Batch",
    "Decoder",
    "DecoderConfig",
    "Example",
    "Generation",
    "LanguageModel",
    "LogitObservable",
    "Usage",
    "completion_loss",
    "generate",
    "load",
    "pack",
    "read_examples",
    "sample_examples",
]
