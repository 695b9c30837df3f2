"""A table of the rule that each leaf gets."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._core.checks import is_traced
from .._core.parameters import split_parameters
from .optimizer import Muon
from .plan import Leaf
from .preconditioned import Preconditioned
from .settings import Setting, is_rule
from .transform import Transformation


def describe(optimizer: Transformation, params: PyTree) -> None:
    """Print the rule that each leaf of `params` gets: its label, matrices, power and clock.

    Args:
        optimizer: The result of `muon`, `shampoo`, `soap` or `scale_by_spectral_power`, before any
            `optax.chain`.
        params: The model or its parameters. What `train` does not step is left out, such as a
            dropout rate or batch statistics.
    """
    if not isinstance(optimizer, Transformation):
        raise TypeError(
            "describe needs the result of hf.muon or of an optimizer in hf.optim itself, "
            f"before any chain or wrapper, but it got a {type(optimizer).__name__}."
        )
    rule, params = optimizer.rule, split_parameters(params)[0]
    rows = [_row(rule, leaf) for leaf in rule.plan(params) if leaf.trained]
    columns = ["leaf", "label", "array", "rule"]
    columns += ["factors"] if isinstance(rule, Preconditioned) else ["power", "clock"]
    if all(row["label"] == row["leaf"] for row in rows):
        columns.remove("label")
    lines = [columns, *([row[column] for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())


def _row(rule: PyTree, leaf: Leaf) -> dict[str, str]:
    view = leaf.view
    if view is not None:
        treatment = "matrix" if view.count == 1 else f"{view.count} matrices"
        treatment += f", {view.inputs} in, {view.outputs} out" if view.oriented else ""
    elif not isinstance(rule, Muon | Preconditioned):
        treatment = "unchanged"
    elif rule.vector_optimizer is not None:
        treatment = "vector_optimizer"
    else:
        treatment = "gradient descent" if isinstance(rule, Muon) else "Adam"
    array = f"{jnp.result_type(leaf.value)}{list(np.shape(leaf.value))}"
    row = {"leaf": leaf.path, "label": leaf.label, "array": array, "rule": treatment}
    if isinstance(rule, Preconditioned):
        sides = [side for side in view.sides if side <= rule.max_side] if view else []
        return row | {"factors": ", ".join(f"{side} x {side}" for side in sides) or "-"}
    spectral = rule.spectral if isinstance(rule, Muon) else rule
    return row | {
        "power": _show(spectral.power_of(leaf)[1]) if view else "-",
        "clock": _show(rule.clock_of(leaf)[1]) if isinstance(rule, Muon) else "-",
    }


def _show(setting: Setting) -> str:
    if callable(setting):
        return "rule" if is_rule(setting) else "schedule"
    return "traced" if is_traced(setting) else f"{np.asarray(setting, float):.4g}"
