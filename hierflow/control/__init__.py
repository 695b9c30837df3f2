"""Log-gate controllers, and the test of whether they can imitate a weight step."""

from .controller import Composition, Controller, compose
from .identity import fingerprint
from .projection import Projection, project_field
from .taps import list_sites

__all__ = [
    "Composition",
    "Controller",
    "Projection",
    "compose",
    "fingerprint",
    "list_sites",
    "project_field",
]
