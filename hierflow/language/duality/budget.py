"""How many gates a language model needs to imitate a weight step, and where."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jaxtyping import PRNGKeyArray

from ... import control
from ..._core.checks import check_count
from ..network.model import LanguageModel
from ..text.batches import Packing
from ..text.splits import Progress, silent
from .setting import Calibration, Optimizer, Support, draw_split


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a gate budget compares.

    Attributes:
        families: The sites to compare, each a name for `LanguageModel.sites`; by default four.
        gates: Unless the calibration has a `size`, it gets enough examples to test this many.
        optimizers: Further weight optimizers by name. Their curves come from the same tangent.
    """

    families: Sequence[str] = ("residual", "foldable", "attention.value", "feed_forward.down.input")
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

    The arguments are those of `diagnose_step`. The curves of a further optimizer are in the
    result's `others[name]`, and those of its part from one of the support's `blocks` under
    `"name: block"`.
    """
    # The keys are split as in `diagnose_step`, so that one key draws the same examples in both.
    split_key, _, key, _ = jax.random.split(jax.random.key(0) if key is None else key, 4)
    dimension = round(thresholds.weak_ratio * budget.gates)
    split = draw_split(model, support, calibration, packing, (dimension, dimension), split_key)
    batch = packing.pack(model, split.support)[0]
    # Rows as short as the longest example: each observed number costs a pass over its row.
    observed = dataclasses.replace(packing, batch_tokens=1).pack(model, split.observed)[0]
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
