"""Which gates a fit or a diagnosis starts from."""

import dataclasses
from typing import Literal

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
DEFAULT_BOX = 0.05


@dataclasses.dataclass(frozen=True)
class Gates:
    """How to choose gates.

    Attributes:
        sites: Where they may be, as for `LanguageModel.sites`; by default the blocks' outputs.
        count: The budget `k`. By default a fit takes up to 5,000 on the residual stream, and
            every channel where there are linear layers among the sites.
        select: `"saliency"`, on up to 32 random rows, or `"random"`.
        box: The bound on each log-gate. With `"auto"` a fit chooses it on validation.
    """

    sites: Sites | None = None
    count: int | None = None
    select: str = "saliency"
    box: float | Literal["auto"] = DEFAULT_BOX

    def __post_init__(self) -> None:
        check_choice("select", self.select, ("saliency", "random"))
        if self.count is not None:
            check_count("gates", self.count)
        if self.box != "auto":
            check_positive("box", self.box)

    def widths(self, model: LanguageModel) -> dict[int | str, int]:
        """The sites on offer, with their channel counts."""
        return model.sites("residual" if self.sites is None else self.sites)

    def size(self, model: LanguageModel, default: int | None) -> int:
        """The number of gates. Without a `count` it is every channel, up to any `default`."""
        channels = sum(self.widths(model).values())
        return self.count or min(default or channels, channels)

    def make(
        self, model: LanguageModel, size: int, batch: Batch, key: PRNGKeyArray, progress: Progress
    ) -> control.Controller:
        """`size` gates at zero. Saliency is that of the first rows, which are a random sample."""
        widths = self.widths(model)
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
            box=DEFAULT_BOX if isinstance(self.box, str) else self.box,
            weight=Batch.count,
        )
        return controller.with_values(np.zeros(size, model.decoder.dtype))
