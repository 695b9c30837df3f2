"""Hermite sectors of a `ThreeLayer`, in white coordinates whose first `k` are the teacher's."""

import equinox as eqx
from jaxtyping import Array

from ..._core.linalg import dot
from ..._core.trees import replaced
from ...hermite import PopulationRisk
from ...models import Teacher, ThreeLayer
from ..task import Instance, Task


def sector_risk(task: Task, weights: Array | None = None) -> PopulationRisk:
    """The risk against the task's teacher on the first `k` axes, for unit variances."""
    return PopulationRisk(replaced(task.teacher, basis=None), weights=weights)


def risk_of(risk: PopulationRisk, task: Task, instance: Instance) -> PopulationRisk:
    """`sector_risk` for one run, whose teacher's coordinates need not be white."""
    if task.data.variances is None:
        return risk
    target, root = risk.teacher.target, instance.frame.root
    if isinstance(target, ThreeLayer) and target.is_quartic:
        mixed = ThreeLayer.from_parts(dot(target.W, root), target.head)
        return eqx.tree_at(lambda r: r.teacher.target, risk, mixed)
    return PopulationRisk(Teacher(lambda white: target(dot(root, white)), k=task.data.k))
