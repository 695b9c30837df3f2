"""How many gates a language model needs to imitate a weight step, and where."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jaxtyping import PRNGKeyArray

from ... import control
from ..._core.checks import check_count
from ..network.model import LanguageModel
from ..text.batches import Batch, Packing
from ..text.splits import Progress, silent
from .setting import Calibration, Optimizer, Support, draw_split

FAMILIES = ("residual", "foldable", "attention.value", "feed_forward.down.input")


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a gate budget compares.

    Attributes:
        families: Each is a name for `LanguageModel.sites`, and gets its own curve.
        gates: Unless the calibration has a `size`, it gets enough examples to test this many.
        optimizers: Further weight optimizers by name. Their curves come from the same tangent.
    """

    families: Sequence[str] = FAMILIES
    gates: int = 512
    optimizers: Mapping[str, Optimizer] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("gates", self.gates)
        if isinstance(self.families, str):
            object.__setattr__(self, "families", (self.families,))


def gate_budget(
    model: LanguageModel,
    support: Support,
    calibration: Calibration = Calibration(),
    budget: Budget = Budget(),
    *,
    packing: Packing = Packing(),
    thresholds: control.Thresholds = control.Thresholds(),
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> control.GateBudget:
    """The residual of a weight step at every number of gates, for each family of sites.

    The tangent costs one backward pass over one example for each of the `D` observed numbers, and
    `D` is twice the most gates that can be tested.

    Args:
        model: The language model.
        support: The weight step and its examples.
        calibration: What is observed.
        budget: The families of sites, and the number of gates to reach.
        packing: How examples become rows of tokens.
        thresholds: Their epsilon is the residual that the advice aims for.
        key: For the split and the random field; a fixed one by default.
        progress: Called as `progress(label, done, total)`.

    Returns:
        The curves, with their `advice()`. Those of a further optimizer are in `others[name]`, and
        those of its part from one of the support's `blocks` in `others["name: block"]`.
    """
    split_key, key = jax.random.split(jax.random.key(0) if key is None else key)
    dimension = round(thresholds.weak_ratio * budget.gates)
    split = draw_split(model, support, calibration, packing, (dimension, dimension), split_key)
    batch = packing.pack(model, split.support)[0]
    observed = short_rows(packing).pack(model, split.observed)[0]
    return budget_on_rows(
        model, (support, batch), (calibration, observed), budget, thresholds, key, progress
    )


def short_rows(packing: Packing) -> Packing:
    """Rows as short as the longest example: each observed number costs a pass over its row."""
    return dataclasses.replace(packing, batch_tokens=1)


def budget_on_rows(
    model: LanguageModel,
    supported: tuple[Support, Batch],
    calibrated: tuple[Calibration, Batch],
    budget: Budget,
    thresholds: control.Thresholds,
    key: PRNGKeyArray,
    progress: Progress,
) -> control.GateBudget:
    """`gate_budget` on examples that are drawn and packed."""
    (support, batch), (calibration, observed) = supported, calibrated
    families = {str(name): list(model.sites(name)) for name in budget.families}
    model = model.with_sites(budget.families)
    probe = dataclasses.replace(calibration, chunk_size=1, mesh=None).probe(model, observed, None)
    others = {
        name: dataclasses.replace(support, optimizer=optimizer, optimizer_state=None, etas=[])
        for name, optimizer in budget.optimizers.items()
    }
    fields = {}
    for name, other in others.items():
        target = control.step_field(model, probe, other.step(model, batch, progress))
        fields[name] = getattr(target, support.field)
        fields |= {f"{name}: {block}": part for block, part in target.blocks.items()}
    return control.gate_budget(
        model,
        probe,
        support.step(model, batch, progress),
        families,
        other_fields=fields,
        thresholds=thresholds,
        key=key,
        progress=lambda done, total: progress("Building the tangent of all sites", done, total),
    )
