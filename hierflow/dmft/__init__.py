"""Dynamical mean-field theory at fixed width, beside the training that it predicts.

Where to find each formula:

- `methods`: `Closure` and `ClosureFlow`, with what they refuse and how they judge their solves.
- `fresh`: the recursion for `M` and `Q` on fresh batches. `flow`: its limit of small steps.
- `reused`: the two effective processes on reused data. `kernels`: their two-time responses.
- `results`: `Kernels`, as users receive them.
- `closure`: the start and the records that those three share.
- `stepper`: how an Optax optimizer acts on a few coordinates. `probe`: the test that it may.
- `kick` and `response`: the response to a perturbation of all weights.
- `frozen` and `spectrum`: the mode-wise theory of regression on frozen features.
- `moments/`: `Moments`, the mean loss of a linear model under a linear optimizer.
"""

from .frozen import FrozenCurves, frozen_features, simulate_frozen
from .kick import Kick
from .methods import Closure, ClosureFlow
from .moments.method import Moments
from .response import Response, macroscopic_response
from .results import Kernels
from .spectrum import Spectrum

__all__ = [
    "Closure",
    "ClosureFlow",
    "FrozenCurves",
    "Kernels",
    "Kick",
    "Moments",
    "Response",
    "Spectrum",
    "frozen_features",
    "macroscopic_response",
    "simulate_frozen",
]
