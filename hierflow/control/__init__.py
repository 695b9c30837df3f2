"""Log-gate controllers, and the test of whether they can imitate a weight step."""

from .adapters import Attached, Site, attach, list_submodules
from .budget import GateBudget, gate_budget
from .chart import outputs
from .checked_cg import CheckedCG
from .composition import Composition, compose
from .controller import Controller
from .diagnosis import Diagnosis, diagnose_step
from .field import TargetField, step_field
from .fitting import GateFit, fit_gates
from .identity import fingerprint
from .kernels import Kernel, alignment, gate_kernel, ntk, ntk_operator
from .locked import Following, LockedFit, follow_field
from .probe import Probe
from .projection import Projection, project
from .secant import Secant, secant
from .selection import saliency, select_gates
from .solvers import AutoSolver, DirectSolver, DualCG, PrimalCG
from .step import WeightStep
from .summaries import concordance, summarise
from .taps import list_sites
from .verdict import Thresholds, Verdict
from .worked import worked_examples

__all__ = [
    "Attached",
    "AutoSolver",
    "CheckedCG",
    "Composition",
    "Controller",
    "Diagnosis",
    "DirectSolver",
    "DualCG",
    "Following",
    "GateBudget",
    "GateFit",
    "Kernel",
    "LockedFit",
    "PrimalCG",
    "Probe",
    "Projection",
    "Secant",
    "Site",
    "TargetField",
    "Thresholds",
    "Verdict",
    "WeightStep",
    "alignment",
    "attach",
    "compose",
    "concordance",
    "diagnose_step",
    "fingerprint",
    "fit_gates",
    "follow_field",
    "gate_budget",
    "gate_kernel",
    "list_sites",
    "list_submodules",
    "ntk",
    "ntk_operator",
    "outputs",
    "project",
    "saliency",
    "secant",
    "select_gates",
    "step_field",
    "summarise",
    "worked_examples",
]
