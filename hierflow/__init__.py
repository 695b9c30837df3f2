"""Composable Equinox modules for studying how networks learn features.

The names listed in `__init__.pyi` load on first use, so importing hierflow changes no JAX setting
and creates no JAX array.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
