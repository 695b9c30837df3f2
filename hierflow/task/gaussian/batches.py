"""A task through its first layer: samples as its head sees them, which lie on the last axis."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._core.gaussian import weighted_mean
from ..._core.trees import replaced
from ..task import Task

SampleLoss = Callable[[PyTree, Array, Array, Array], Array]
"""`loss(head, h, z, noise)` of one sample."""

FEWEST_EFFECTIVE_SAMPLES = 20
"""Below this, `E[g g^T]` is uncertain by a quarter, and so is any estimate of that error."""


class Batch(NamedTuple):
    """`h = W x`, the teacher's `z`, and standard normal label noise, in one row or none."""

    h: Float[Array, "m n"]
    z: Float[Array, "k n"]
    noise: Float[Array, "noisy n"]


class Gradients(NamedTuple):
    """Per-sample losses, `g = dloss/dh` and the head's mean gradient. The last two are weighted."""

    losses: Float[Array, " n"]
    g: Float[Array, "m n"]
    head: PyTree


def unsampled(task: Task) -> Task:
    """The task without its number of samples, so that programs which need none are shared."""
    return replaced(task, data=task.data.unsampled)


def model_of(task: Task, fixed: PyTree, weights: Float[Array, "m columns"], head: PyTree) -> PyTree:
    """A model of the user's type, from one run's `Instance.fixed`, `W` and head."""
    return task.rebuild_of(fixed)(task.data.reader.join(weights, head))


def sample_loss(task: Task, fixed: PyTree, head: PyTree, h: Array, z: Array, noise: Array) -> Array:
    """The loss of one sample."""
    output = task.data.reader.output(task.rebuild_of(fixed), head, h)
    return task.score(output, task.data.label(z, noise))


def sample_means(
    functions: Mapping[str, Callable],
    task: Task,
    fixed: PyTree,
    head: PyTree,
    batch: Batch,
    weights: Array | None,
) -> dict[str, PyTree]:
    """The mean of each `function(output, label)` over the samples."""

    def one(h: Array, z: Array, noise: Array) -> dict[str, PyTree]:
        output = task.data.reader.output(task.rebuild_of(fixed), head, h)
        return {name: f(output, task.data.label(z, noise)) for name, f in functions.items()}

    values = jax.vmap(one, in_axes=-1, out_axes=-1)(*batch) if functions else {}
    return weighted_mean(jax.tree.map(lambda x: x.astype(task.dtype), values), weights)


def snapshot(
    overlap: Float[Array, "m k"], rest: Float[Array, "m r"], head: PyTree, loss: Array
) -> dict[str, PyTree]:
    """A record that fixes the law of the model's output on a new input, for `Measure` to complete.

    Args:
        overlap: Of `W` with `Frame.basis`, in white coordinates.
        rest: Any factor `F` such that `F F^T` is the Gram matrix of the rest of `W`.
    """
    return {"moments": (overlap, rest, head), "train_loss": loss}


def losses(loss: SampleLoss, head: PyTree, batch: Batch) -> Float[Array, " n"]:
    """The loss of each sample."""
    return jax.vmap(lambda *sample: loss(head, *sample), in_axes=-1)(*batch)


def gradients(loss: SampleLoss, head: PyTree, batch: Batch, weights: Array | None) -> Gradients:
    """Differentiate the mean of `weights * losses`. The weights have mean one, or are all one."""
    values, pull = jax.vjp(lambda head, h: losses(loss, head, batch._replace(h=h)), head, batch.h)
    of_head, g = pull(jnp.ones_like(values) if weights is None else weights.astype(values.dtype))
    return Gradients(values, g, jax.tree.map(lambda x: x.conj() / len(values), of_head))


def effective_samples(g: Float[Array, "m n"]) -> Float[Array, ""]:
    """How many samples carry `E[|g|^2]`: `(sum |g|^2)^2 / sum |g|^4`, from 1 to `n`."""
    g = jax.lax.stop_gradient(g)
    largest = jnp.max(jnp.abs(g))
    squares = jnp.where(largest > 0, jnp.sum((g / largest) ** 2, axis=0), 1)
    return squares.sum() ** 2 / jnp.sum(squares**2)
