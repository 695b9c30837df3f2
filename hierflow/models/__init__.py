"""The three-layer model, its links and teachers, and the `loss(head, h, z)` view of the pair."""

from .links import he2, saturating
from .table import HermiteTable
from .teachers import Teacher, hierarchy_teacher
from .three_layer import Head as Head
from .three_layer import ThreeLayer
from .view import loss_view

__all__ = [
    "HermiteTable",
    "Teacher",
    "ThreeLayer",
    "he2",
    "hierarchy_teacher",
    "loss_view",
    "saturating",
]
