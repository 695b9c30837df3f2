"""The options of an ordinary fit, in the groups in which they belong together."""

import dataclasses

import optax

from ..._core.checks import check_count, check_positive
from ..text.examples import Examples

_MAX_STEPS = 10**7


@dataclasses.dataclass(frozen=True)
class Training:
    """The optimizer, and how long it runs.

    Attributes:
        steps: Optimizer steps, each on one row of tokens. By default five passes over the
            examples, within 50 to 2,000 steps; with validation, until its loss stops falling, for
            at most three times as long.
        learning_rate: Adam's rate; by default 0.05, or a tenth of the box if that is less.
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
