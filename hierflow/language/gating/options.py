"""The options of a fit: its gates, its optimizer, and what it scores."""

import dataclasses
from typing import Literal

import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from ... import control
from ..._core.checks import check_choice, check_count, check_positive
from ..network.model import LanguageModel
from ..network.sites import Site, Sites
from ..text.batches import Batch
from ..text.examples import Examples
from ..text.splits import Progress, counted, silent
from .losses import completion_loss

_SALIENCY_ROWS = 32
_MAX_STEPS = 10**7


@dataclasses.dataclass(frozen=True)
class Gates:
    """How to choose gates.

    Attributes:
        sites: Where they may be, such as `"attention.value"`; see `LanguageModel.sites`. By default
            `"foldable"` in a fit, and `"residual"` in the duality test and a field-locked fit.
        count: The number of gates. By default the duality test takes 128, and a fit takes every
            channel, or up to 5,000 on the residual stream.
        select: `"saliency"`, on up to 32 random rows, or `"random"`.
        box: The bound on each log-gate; by default 2 in a fit, and otherwise 0.05. With `"auto"` a
            fit chooses it on validation.
    """

    sites: Sites | None = None
    count: int | None = None
    select: Literal["saliency", "random"] = "saliency"
    box: float | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        check_choice("select", self.select, ("saliency", "random"))
        if self.count is not None:
            check_count("gates", self.count)
        if self.box not in (None, "auto"):
            check_positive("box", self.box)

    def size(self, model: LanguageModel, most: float) -> int:
        """The number of gates. Without a `count` it is every channel, up to `most`."""
        return self.count or int(min(most, sum(self.widths(model).values())))

    def widths(self, model: LanguageModel) -> dict[Site, int]:
        """The sites on offer, with their channel counts."""
        return model.sites("residual" if self.sites is None else self.sites)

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
            weight=Batch.count,
        )
        return controller.with_values(np.zeros(size, model.decoder.dtype))


@dataclasses.dataclass(frozen=True)
class Training:
    """The optimizer, and how long it runs.

    Attributes:
        steps: Optimizer steps, each on one row of tokens. By default five passes over the
            examples, within 50 to 2,000 steps; with validation, until its loss stops falling, for
            at most three times as long.
        learning_rate: Adam's rate; by default `0.05 sqrt(6 / blocks)`, but at most 0.05 and a
            tenth of the box.
        optimizer: Any Optax optimizer, in place of Adam and its rate.
    """

    steps: int | None = None
    learning_rate: float | None = None
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and check_count("steps", self.steps) > _MAX_STEPS:
            raise ValueError(f"steps is {self.steps:,}, but a fit takes at most {_MAX_STEPS:,}.")
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.optimizer is not None:
                raise ValueError("Give an optimizer or a learning_rate, not both.")


@dataclasses.dataclass(frozen=True)
class Validation:
    """Examples that are scored during the fit, so that it keeps the gates that do best on them.

    Attributes:
        examples: The examples, or how many to split off the fit's; by default a fifth, up to 64.
            Those that are also trained on are left out.
        every: Steps between two scores. The start and the end are always scored.
        patience: Stop after this many scores in a row without a new best. By default a fit
            with a number of steps takes them all.
    """

    examples: Examples | int | None = None
    every: int = 10
    patience: int | None = None

    def __post_init__(self) -> None:
        check_count("every", self.every)
        if isinstance(self.examples, int):
            check_count("The number of validation examples", self.examples)
        if self.patience is not None:
            check_count("patience", self.patience)


@dataclasses.dataclass(frozen=True)
class Retention:
    """Other text, on which the gated model should go on predicting as the base model does.

    A quarter of it, up to 64 examples, is never trained on, and measures what was forgotten.

    Attributes:
        examples: The text; by default a small built-in, model-written set of English sentences.
        weight: Each step adds this multiple of `KL(base || gated)`, on one row of the text, to its
            loss. Zero only measures.
    """

    examples: Examples | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        check_positive("The weight of the retention", self.weight, allow_zero=True)
