"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

from .config import DecoderConfig
from .decoder import Decoder

__all__ = ["Decoder", "DecoderConfig"]
