"""Which gates a fit or a diagnosis starts from."""

import dataclasses
from typing import Literal, cast

import numpy as np
from jaxtyping import PRNGKeyArray

from ... import control
from ..._core.checks import check_choice, check_count, check_positive
from ..network.model import LanguageModel
from ..network.sites import Sites
from ..text.batches import Batch
from ..text.splits import Progress, counted, silent
from .losses import completion_loss

_SALIENCY_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Gates:
    """How to choose gates.

    Attributes:
        sites: Where they may be, as for `LanguageModel.sites`. By default `"foldable"` in a fit,
            and `"residual"` in the duality test and a field-locked fit.
        count: The budget `k`. By default the duality test takes 128, and a fit takes every
            channel, or up to 5,000 on the residual stream.
        select: `"saliency"`, on up to 32 random rows, or `"random"`.
        box: The bound on each log-gate; by default 2 in a fit, and otherwise 0.05. With `"auto"` a
            fit chooses it on validation.
    """

    sites: Sites | None = None
    count: int | None = None
    select: str = "saliency"
    box: float | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        check_choice("select", self.select, ("saliency", "random"))
        if self.count is not None:
            check_count("gates", self.count)
        if self.box not in (None, "auto"):
            check_positive("box", self.box)

    def settled(self, model: LanguageModel, sites: str, box: float, most: int) -> "Gates":
        """These options with one job's defaults filled in. `most` caps the default count."""
        widths = model.sites(sites if self.sites is None else self.sites)
        count = self.count or min(most, sum(widths.values()))
        return Gates(list(widths), count, self.select, self.box or box)

    def make(
        self, model: LanguageModel, batch: Batch, key: PRNGKeyArray, progress: Progress
    ) -> control.Controller:
        """Settled gates, at zero. Saliency is that of the first rows, which are a random sample."""
        widths, size = model.sites(cast(Sites, self.sites)), cast(int, self.count)
        scored = self.select != "random" and size < sum(widths.values())
        rows = min(len(batch), _SALIENCY_ROWS)
        controller = control.select_gates(
            model.with_sites(widths),
            completion_loss,
            counted(iter(batch), rows, "Selecting gates", progress if scored else silent),
            gates=size,
            by=self.select,
            sites=list(widths),
            key=key,
            box=cast(float, self.box),
            weight=Batch.count,
        )
        return controller.with_values(np.zeros(size, model.decoder.dtype))
