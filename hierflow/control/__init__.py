"""Log-gate controllers, and the test of whether they can imitate a weight step."""

from .adapters import Attached, Site, attach, list_submodules
from .chart import outputs
from .composition import Composition, compose
from .controller import Controller
from .diagnosis import Diagnosis, diagnose
from .field import TargetField, target_field
from .fitting import GateFit, fit_gates
from .identity import fingerprint
from .kernels import Kernel, alignment, gate_kernel, ntk, ntk_operator
from .locked import LockedFit, fit_field_locked
from .projection import Projection, project_field
from .secant import Secant, secant
from .selection import saliency, select_gates
from .solver import CheckedCG
from .taps import list_sites
from .verdict import Thresholds, Verdict

__all__ = [
    "Attached",
    "CheckedCG",
    "Composition",
    "Controller",
    "Diagnosis",
    "GateFit",
    "Kernel",
    "LockedFit",
    "Projection",
    "Secant",
    "Site",
    "TargetField",
    "Thresholds",
    "Verdict",
    "alignment",
    "attach",
    "compose",
    "diagnose",
    "fingerprint",
    "fit_field_locked",
    "fit_gates",
    "gate_kernel",
    "list_sites",
    "list_submodules",
    "ntk",
    "ntk_operator",
    "outputs",
    "project_field",
    "saliency",
    "secant",
    "select_gates",
    "target_field",
]
