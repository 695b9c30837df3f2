"""Log-gate controllers, and the test of whether they can imitate a weight step."""

from .duality.budget import GateBudget, gate_budget
from .duality.checked_cg import CheckedCG
from .duality.diagnosis import Diagnosis, diagnose_step
from .duality.field import TargetField, step_field
from .duality.kernels import Kernel, alignment, gate_kernel, ntk, ntk_operator
from .duality.locked import Following, LockedFit, follow_field
from .duality.probe import Probe, outputs
from .duality.projection import Projection, project
from .duality.secant import Secant, secant
from .duality.solvers import (
    AbstractSolver,
    AutoSolver,
    DirectSolver,
    DualCG,
    LineaxSolver,
    PrimalCG,
)
from .duality.step import WeightStep
from .duality.summaries import concordance, summarise
from .duality.verdict import Thresholds, Verdict
from .duality.worked import worked_examples
from .gates.adapters import Attached, Site, attach, list_submodules
from .gates.composition import Composition, compose
from .gates.controller import Controller
from .gates.fitting import GateFit, fit_gates
from .gates.identity import fingerprint
from .gates.selection import saliency, select_gates
from .gates.taps import list_sites

__all__ = [
    "AbstractSolver",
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
    "LineaxSolver",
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
