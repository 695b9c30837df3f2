"""Log-gate controllers, and the test of whether they can imitate a weight step."""

from .chart import outputs
from .controller import Composition, Controller, compose
from .diagnosis import Diagnosis, diagnose
from .field import TargetField, target_field
from .fitting import GateFit, fit_gates
from .identity import fingerprint
from .locked import LockedFit, fit_field_locked
from .projection import Projection, project_field
from .secant import Secant, secant
from .selection import saliency, select_gates
from .taps import list_sites
from .verdict import Thresholds, Verdict

__all__ = [
    "Composition",
    "Controller",
    "Diagnosis",
    "GateFit",
    "LockedFit",
    "Projection",
    "Secant",
    "TargetField",
    "Thresholds",
    "Verdict",
    "compose",
    "diagnose",
    "fingerprint",
    "fit_field_locked",
    "fit_gates",
    "list_sites",
    "outputs",
    "project_field",
    "saliency",
    "secant",
    "select_gates",
    "target_field",
]
