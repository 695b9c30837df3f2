"""Run folders, checkpoints, progress, figures and reports. It knows no mathematics.

Names load on first use, so that listing the recipes imports neither JAX nor Matplotlib. They are
listed in `__init__.pyi`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
