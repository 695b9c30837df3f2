"""Decoder language models, example files, and log-gate controllers fitted and tested on them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
