"""Objectives on sampled data. Like `PopulationRisk`, each maps a model to a scalar."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.checks import as_examples, as_float, check_count, check_positive, leading_size
from .._core.indexing import check_integers
from .._core.parameters import Rebuild
from .._core.random import minibatch_rows, take_rows
from .._core.signatures import named
from ..models import Teacher
from ..models.losses import half_squared_error
from ..models.teachers import Target, as_teacher

Loss = Callable[..., Array]
"""`loss(model, *batch)`: the mean over the rows of a batch."""


def squared_error(model: Callable[[Array], Array], x: Array, y: Array) -> Float[Array, ""]:
    """The mean over rows of `|model(x) - y|^2 / 2`, for a model that takes one input."""
    return half_squared_error(jax.vmap(model)(x), y) / len(y)


def sample(
    teacher: Target,
    key: PRNGKeyArray,
    size: int,
    dimension: int | None = None,
    *,
    noise: ArrayLike = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[Float[Array, "size d"], Float[Array, "size ..."]]:
    """Standard Gaussian inputs, and the teacher's labels plus noise of standard deviation `noise`.

    `dimension` defaults to the least that the teacher reads.
    """
    teacher, size = as_teacher(teacher), check_count("size", size)
    check_positive("noise", noise, allow_zero=True)
    dimension = _dimension(teacher, dimension)
    label = jax.eval_shape(teacher, jnp.zeros(dimension, dtype))
    x, label_noise = gaussian_inputs(key, size, dimension, label.size, dtype)
    label_noise = jnp.asarray(noise, x.dtype) * label_noise.reshape(size, *label.shape)
    return x, jax.vmap(teacher)(x) + label_noise


def gaussian_inputs(
    key: PRNGKeyArray, size: int, dimension: int, noisy: int, dtype: DTypeLike | None
) -> tuple[Float[Array, "size d"], Float[Array, "size noisy"]]:
    """Standard normal inputs, and `noisy` more standard normals for the label of each."""
    draws = jax.random.normal(key, (size, dimension + noisy), dtype)
    return draws[:, :dimension], draws[:, dimension:]


class FreshBatches(eqx.Module):
    """The loss on a new Gaussian batch at every step. The driver needs a `key`.

    With the default loss its mean is the population risk plus `noise^2 / 2`.

    Args:
        teacher: Any kind of teacher.
        batch_size: Samples per step.
        dimension: The input dimension. By default the least that the teacher reads.
        noise: The standard deviation of the label noise.
        loss: `loss(model, x, y)`, the mean over a batch.
    """

    teacher: Teacher
    noise: Float[Array, ""]
    loss: Loss
    batch_size: int = eqx.field(static=True)
    dimension: int = eqx.field(static=True)

    def __init__(
        self,
        teacher: Target,
        batch_size: int,
        dimension: int | None = None,
        *,
        noise: ArrayLike = 0.0,
        loss: Loss = squared_error,
    ) -> None:
        check_positive("noise", noise, allow_zero=True)
        self.teacher, self.noise, self.loss = as_teacher(teacher), as_float("noise", noise, 0), loss
        self.batch_size = check_count("batch_size", batch_size)
        self.dimension = _dimension(self.teacher, dimension)

    def __call__(self, model: PyTree, *, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        return self.loss(model, *self.training_samples(model, key))

    def training_samples(self, model: PyTree, key: PRNGKeyArray | None) -> tuple[Array, Array]:
        """The batch of the step whose key this is."""
        if key is None:
            raise ValueError("Fresh batches are random: pass key=jax.random.key(0) to the driver.")
        size, dtype = self.batch_size, _dtype(model)
        return sample(self.teacher, key, size, self.dimension, noise=self.noise, dtype=dtype)


class FixedData(eqx.Module):
    """The loss on one data set that is reused at every step, whole or in minibatches.

    Args:
        data: A tuple of arrays or pytrees with one row per example, usually `(x, y)`.
        loss: `loss(model, *data)`, the mean over a batch. For dropout it may name the keyword
            `key`.
        batch_size: If given, each step draws this many examples, independently of other steps.
            The driver then needs a `key`.
        replace: Whether a minibatch may repeat an example.
    """

    data: tuple[PyTree, ...]
    loss: Loss
    batch_size: int | None = eqx.field(static=True)
    replace: bool = eqx.field(static=True)

    def __init__(
        self,
        data: tuple[Any, ...],
        loss: Loss = squared_error,
        *,
        batch_size: int | None = None,
        replace: bool = False,
    ) -> None:
        parts = tuple(data) if isinstance(data, tuple | list) else (data,)
        self.data = as_examples("data", parts)
        size = leading_size("data", self.data)
        if batch_size is not None and check_count("batch_size", batch_size) > size and not replace:
            raise ValueError(f"batch_size is {batch_size}, but the data has only {size} examples.")
        self.loss, self.batch_size, self.replace = loss, batch_size, replace

    def __call__(self, model: PyTree, *, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        batch = self.data
        if self.batch_size is not None:
            if key is None:
                raise ValueError("Minibatches are random: give the driver key=jax.random.key(0).")
            size = leading_size("data", batch)
            if self.replace:
                batch = take_rows(batch, jax.random.choice(key, size, (self.batch_size,)))
            else:
                batch = take_rows(batch, minibatch_rows(key, size, self.batch_size))
        offered = {} if key is None else {"key": jax.random.fold_in(key, 2**31)}
        return self.loss(model, *batch, **named(self.loss, offered))

    def training_samples(self, model: PyTree, key: PRNGKeyArray | None) -> tuple[PyTree, ...]:
        """The whole data set."""
        return self.data

    def check(self, parameters: PyTree, rebuild: Rebuild) -> None:
        """Refuse labels or tokens that this model would read past the end of an array, or wrap."""

        def loss(parameters: PyTree, batch: tuple) -> Array:
            offered = named(self.loss, {"key": jax.random.key(0)})
            return jax.tree.leaves(self.loss(rebuild(parameters), *batch, **offered))[0]

        check_integers(loss, parameters, self.data)


def _dimension(teacher: Teacher, dimension: int | None) -> int:
    return teacher.dimension if dimension is None else check_count("dimension", dimension)


def _dtype(model: PyTree) -> DTypeLike:
    return jnp.result_type(float, *jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array)))
