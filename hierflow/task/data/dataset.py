"""A user's own examples."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.checks import as_examples, check_choice, leading_size
from ..._core.jaxlib import factorising_in_turn
from ..._core.random import ORDERS, Order, generator_of, minibatch_rows, step_rows, take_rows
from ..._core.trees import replaced
from .base import AbstractData, Examples, checked_batch_size

_TUNING_SHARE = 0.1


class Dataset(AbstractData):
    """Your own examples. They are held once, for all runs, and never compiled into a program.

    Args:
        x: An array or a pytree of arrays, of any shape and type, with the examples along axis 0.
        y: Their labels: classes, numbers or arrays.
        test: `(x_test, y_test)`. `test_loss` is the mean over all of them, and `None` without.
        validation: Likewise for `validation_loss`, by which `Tuning` chooses. A share such as 0.1
            takes them out of `x` and `y`, at random within each class and alike for all runs.
        batch_size: The examples of one step, and of its `train_loss`. By default a step takes all.
        order: With "epochs" each pass holds every example once, in an order of its own, and a batch
            may span two passes. With "random" each batch is drawn anew, without repeats.
        augment: `augment(x, key)` changes one training example, anew at each step.
    """

    x: PyTree
    y: PyTree
    held_out: Examples | None
    samples: int = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    reuse: bool = eqx.field(static=True, repr=False)
    validation: Examples | None = None
    order: Order = eqx.field(static=True, default="epochs")
    augment: Callable[[PyTree, PRNGKeyArray], PyTree] | None = None

    def __init__(
        self,
        x: PyTree,
        y: PyTree,
        test: tuple[PyTree, PyTree] | None = None,
        *,
        validation: tuple[PyTree, PyTree] | float | None = None,
        batch_size: int | None = None,
        order: Order = "epochs",
        augment: Callable[[PyTree, PRNGKeyArray], PyTree] | None = None,
    ) -> None:
        check_choice("order", order, ORDERS)
        if augment is not None and not callable(augment):
            raise TypeError(f"augment must be a function augment(x, key), but it is {augment!r}.")
        training = _checked_examples(x, y, "x", "y")
        self.held_out = _checked_like(training, test, "test")
        if isinstance(validation, int | float | np.floating):
            training, self.validation = _split(training, float(validation), generator_of(None))
        else:
            self.validation = _checked_like(training, validation, "validation")
        (self.x, self.y), self.samples, self.reuse = training, leading_size("x", training), True
        self.batch_size = checked_batch_size(batch_size, self.samples, reuse=True)
        self.order, self.augment = order, augment

    def begin(self, key: PRNGKeyArray, test_samples: int) -> PRNGKeyArray:
        return key  # It fixes the run's order.

    def batch(self, held: PRNGKeyArray, step: Array, key: PRNGKeyArray) -> Examples:
        rows = step_rows(self.order, held, step, key, self.samples, self.batch_size)
        x, y = take_rows(Examples(self.x, self.y), rows)
        if self.augment is not None:
            keys = jax.random.split(jax.random.fold_in(key, 2**31), leading_size("x", x))
            x = jax.vmap(factorising_in_turn(self.augment))(x, keys)
        return Examples(x, y)

    def unseen(self, held: PyTree) -> dict:
        sets = {"test": self.held_out, "validation": self.validation}
        return {name: examples for name, examples in sets.items() if examples is not None}

    def training_samples(self, held: PyTree, step: Array, key: PRNGKeyArray) -> Examples:
        return Examples(self.x, self.y)

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        rows = minibatch_rows(key, self.samples, min(count, self.samples))
        return take_rows(Examples(self.x, self.y), rows)

    @property
    def known(self) -> list[Examples]:
        return [Examples(self.x, self.y), *self.unseen(None).values()]

    def for_tuning(self, key: PRNGKeyArray) -> Self:
        if self.held_out is None or self.validation is not None:
            return self
        (x, y), validation = _split(Examples(self.x, self.y), _TUNING_SHARE, generator_of(key))
        samples = leading_size("x", x)
        batch_size = self.batch_size if (self.batch_size or samples) < samples else None
        sizes = {"samples": samples, "batch_size": batch_size}
        return replaced(self, x=x, y=y, validation=validation, **sizes)


def _split(
    examples: Examples, share: float, generator: np.random.Generator
) -> tuple[Examples, Examples]:
    """The rest, and a share that is spread evenly over the labels."""
    size = leading_size("x", examples)
    if not 0 < share < 1 or size < 2:
        raise ValueError(
            f"validation must be a pair (x, y), or a share between 0 and 1 of two or more "
            f"examples, but it is {share:g} of {size}."
        )
    count = int(np.clip(round(share * size), 1, size - 1))
    labels = np.asarray(jax.tree.leaves(examples.y)[0]).reshape(size, -1)
    # Sorted by label and shuffled within each, evenly spaced examples have the classes' shares.
    order = np.lexsort([generator.random(size), *labels.T[::-1]])
    is_held = np.zeros(size, bool)
    is_held[order[((np.arange(count) + generator.random()) * size / count).astype(int)]] = True

    def part(rows: np.ndarray) -> Examples:
        return jax.tree.map(lambda array: jnp.asarray(np.asarray(array)[rows]), examples)

    return part(~is_held), part(is_held)


def _checked_examples(x: PyTree, y: PyTree, x_name: str, y_name: str) -> Examples:
    x, y = as_examples(x_name, x), as_examples(y_name, y)
    inputs, labels = leading_size(x_name, x), leading_size(y_name, y)
    if inputs != labels:
        raise ValueError(
            f"{x_name} and {y_name} must have the same length, but there are {inputs} inputs and "
            f"{labels} labels."
        )
    return Examples(x, y)


def _checked_like(training: Examples, pair: object, use: str) -> Examples | None:
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{use} must be a pair (x_{use}, y_{use}).")
    examples = _checked_examples(pair[0], pair[1], f"x_{use}", f"y_{use}")
    for name, own, theirs in zip("xy", examples, training):
        found, wanted = (jax.tree.map(_kind_of_example, part) for part in (own, theirs))
        if found != wanted:
            raise ValueError(
                f"An example of {name}_{use} is {found}, but one of {name} is {wanted}."
            )
    return examples


def _kind_of_example(array: Array) -> str:
    """Bytes among floats usually mean that only one of two sets of images was rescaled."""
    kind = "float" if jnp.issubdtype(array.dtype, jnp.inexact) else "integer"
    return f"{kind}{list(array.shape[1:])}"
