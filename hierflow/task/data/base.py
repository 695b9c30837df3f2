"""The kinds of data. Each says which samples a step trains on, and which ones test the model."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.checks import as_examples, as_float, check_count, check_positive, leading_size
from ..._core.linalg import inner
from ..._core.random import minibatch_rows, take_rows
from ...dynamics.objectives import gaussian_inputs

if TYPE_CHECKING:
    from ..task import Instance, Task


class Examples(NamedTuple):
    """Inputs and their labels, with the examples along axis 0."""

    x: PyTree
    y: PyTree


class Held(NamedTuple):
    """The samples that one run keeps for itself."""

    training: Examples | None
    test: Examples | None


class AbstractData(eqx.Module):
    """What `Task` takes as `data`: a `Dataset`, `Sampler`, `Mixture` or `Gaussian`."""

    samples: eqx.AbstractVar[int | None]
    reuse: eqx.AbstractVar[bool]
    batch_size: eqx.AbstractVar[int | None]

    @abc.abstractmethod
    def draw(self, task: "Task", instance: "Instance", key: PRNGKeyArray, count: int) -> Examples:
        """`count` examples from the law of the training samples."""

    def hold(
        self, task: "Task", instance: "Instance", key: PRNGKeyArray, test_samples: int
    ) -> Held:
        """What a run draws once."""
        training_key, test_key = jax.random.split(key)
        test = self.draw(task, instance, test_key, test_samples)
        if not self.reuse:
            return Held(None, test)
        return Held(self.draw(task, instance, training_key, self.samples or 0), test)

    def training(
        self, task: "Task", instance: "Instance", held: Held, key: PRNGKeyArray
    ) -> Examples:
        """The samples of the step whose key this is, before a minibatch is picked from them."""
        return held.training or self.draw(task, instance, key, self.samples or 0)

    def test(self, held: Held) -> Examples | None:
        """The samples of the test loss."""
        return held.test

    def minibatch(self, key: PRNGKeyArray, copies: int = 1) -> Array | None:
        """The indices of one step's samples among those of all copies, or `None` for all."""
        if self.samples is None or self.batch_size is None:
            return None
        return minibatch_rows(key, copies * self.samples, copies * self.batch_size)


class Dataset(AbstractData):
    """Your own examples. They are held once, for all runs, and never compiled into a program.

    Args:
        x: An array or a pytree of arrays, of any shape and type, with the examples along axis 0.
        y: Their labels: classes, numbers or arrays.
        test: `(x_test, y_test)`. `test_loss` is the mean over all of them, and `None` without.
        batch_size: Each step of each run takes this many distinct examples, independently of the
            other steps, and `train_loss` is the mean over those. By default a step takes all.
    """

    x: PyTree
    y: PyTree
    held_out: Examples | None
    samples: int = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    reuse: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        x: PyTree,
        y: PyTree,
        test: tuple[PyTree, PyTree] | None = None,
        *,
        batch_size: int | None = None,
    ) -> None:
        self.x, self.y = _checked_examples(x, y, "x", "y")
        self.samples, self.reuse = leading_size("x", self.x), True
        self.batch_size = checked_batch_size(batch_size, self.samples, reuse=True)
        self.held_out = None if test is None else _checked_test(test, Examples(self.x, self.y))

    def draw(self, task: "Task", instance: "Instance", key: PRNGKeyArray, count: int) -> Examples:
        rows = minibatch_rows(key, self.samples, min(count, self.samples))
        return take_rows(Examples(self.x, self.y), rows)

    def hold(
        self, task: "Task", instance: "Instance", key: PRNGKeyArray, test_samples: int
    ) -> Held:
        return Held(None, None)

    def training(
        self, task: "Task", instance: "Instance", held: Held, key: PRNGKeyArray
    ) -> Examples:
        return Examples(self.x, self.y)

    def test(self, held: Held) -> Examples | None:
        return self.held_out


class Sampler(AbstractData):
    """Examples from a function of your own.

    Args:
        draw: `draw(key)` gives one `(x, y)`, in JAX. Pass large arrays to it with `eqx.Partial`,
            since those that it closes over are compiled into the program.
        samples: The size of each fresh batch, or with `reuse` of each run's data set.
        reuse: Whether every step uses the same samples.
        batch_size: As in `Gaussian`.
    """

    function: Callable[[PRNGKeyArray], tuple[PyTree, PyTree]]
    samples: int = eqx.field(static=True)
    reuse: bool = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)

    def __init__(
        self,
        draw: Callable[[PRNGKeyArray], tuple[PyTree, PyTree]],
        samples: int = 256,
        reuse: bool = False,
        *,
        batch_size: int | None = None,
    ) -> None:
        drawn = eqx.filter_eval_shape(draw, jax.random.key(0)) if callable(draw) else draw
        if not callable(draw) or not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise TypeError(f"draw(key) must give one pair (x, y), but it gives {drawn!r}.")
        self.function, self.samples, self.reuse = draw, check_count("samples", samples), bool(reuse)
        self.batch_size = checked_batch_size(batch_size, self.samples, self.reuse)

    def draw(self, task: "Task", instance: "Instance", key: PRNGKeyArray, count: int) -> Examples:
        return Examples(*jax.vmap(self.function)(jax.random.split(key, count)))


class Gaussian(AbstractData):
    """Inputs with independent, centred Gaussian coordinates, which the task's teacher labels.

    Args:
        samples: The size of the data set, or of each fresh batch. `None` or infinity trains on the
            population risk.
        reuse: Whether every step uses the same samples. Otherwise each step draws new ones.
        variances: One for each coordinate, none negative. By default all are one.
        noise: The standard deviation of Gaussian noise on each label, drawn once per sample.
        batch_size: With `reuse`, each step takes this many distinct samples of the data set,
            independently of the other steps. `train_loss` is still the mean over all of them.
        dimension: The length of an input. By default it is the one that the model takes.
    """

    samples: int | None = eqx.field(static=True)
    reuse: bool = eqx.field(static=True)
    variances: Float[Array, " d"] | None
    noise: float = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    dimension: int | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        samples: int | float | None,
        reuse: bool = True,
        variances: ArrayLike | None = None,
        noise: float = 0.0,
        *,
        batch_size: int | None = None,
        dimension: int | None = None,
    ) -> None:
        self.samples = None if samples in (None, math.inf) else check_count("samples", samples)
        self.reuse = bool(reuse) and self.samples is not None
        if variances is not None:
            variances = as_float("variances", variances, 1)
            check_positive("variances", variances, allow_zero=True)
        check_positive("noise", noise, allow_zero=True)
        if np.ndim(noise):
            raise ValueError(f"noise must be one number, but it has shape {np.shape(noise)}.")
        self.variances, self.noise = variances, float(noise)
        self.batch_size = checked_batch_size(batch_size, self.samples or 0, self.reuse)
        self.dimension = None if dimension is None else check_count("dimension", dimension)

    @property
    def unsampled(self) -> "Gaussian":
        """The population of the same inputs and labels."""
        return Gaussian(None, variances=self.variances, noise=self.noise, dimension=self.dimension)

    def scales(self, dtype: DTypeLike) -> Float[Array, " d"] | float:
        """The standard deviations, which turn white coordinates into the model's."""
        return 1.0 if self.variances is None else jnp.sqrt(self.variances).astype(dtype)

    def draw(self, task: "Task", instance: "Instance", key: PRNGKeyArray, count: int) -> Examples:
        white, noise = gaussian_inputs(key, count, task.dimension, task.noisy, task.dtype)
        return self.labelled(task, instance, white, noise)

    def labelled(
        self,
        task: "Task",
        instance: "Instance",
        white: Float[Array, "n d"],
        noise: Float[Array, "n noisy"],
    ) -> Examples:
        """Examples from standard normal inputs and label noise."""
        x = white * self.scales(white.dtype)
        return Examples(x, jax.vmap(task.label)(inner(x, instance.frame), noise))


def checked_batch_size(batch_size: int | None, samples: int, reuse: bool) -> int | None:
    """The size of a minibatch, or `None` where a step takes all samples."""
    if batch_size is None:
        return None
    batch_size = check_count("batch_size", batch_size)
    if not reuse:
        raise ValueError(
            "batch_size picks minibatches from reused samples. For fresh batches, samples is "
            "already the size of each."
        )
    if batch_size > samples:
        raise ValueError(f"batch_size is {batch_size}, but there are {samples} samples.")
    return None if batch_size == samples else batch_size


def _checked_examples(x: PyTree, y: PyTree, x_name: str, y_name: str) -> Examples:
    x, y = as_examples(x_name, x), as_examples(y_name, y)
    inputs, labels = leading_size(x_name, x), leading_size(y_name, y)
    if inputs != labels:
        raise ValueError(
            f"{x_name} and {y_name} must have the same length, but there are {inputs} inputs and "
            f"{labels} labels."
        )
    return Examples(x, y)


def _checked_test(test: tuple[PyTree, PyTree], training: Examples) -> Examples:
    if not isinstance(test, tuple | list) or len(test) != 2:
        raise TypeError("test must be a pair (x_test, y_test).")
    examples = _checked_examples(*test, "x_test", "y_test")
    for name, own, theirs in zip("xy", examples, training):
        found, wanted = (jax.tree.map(_kind_of_example, part) for part in (own, theirs))
        if found != wanted:
            raise ValueError(
                f"An example of {name}_test is {found}, but one of {name} is {wanted}."
            )
    return examples


def _kind_of_example(array: Array) -> str:
    """Bytes among floats usually mean that only one of two sets of images was rescaled."""
    kind = "float" if jnp.issubdtype(array.dtype, jnp.inexact) else "integer"
    return f"{kind}{list(array.shape[1:])}"
