"""A task through its first layer: samples as its head sees them, which lie on the last axis."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..._core.gaussian import weighted_mean, with_tails
from ..._core.linalg import dot
from ..._core.trees import replaced
from ..task import Task
from .data import Frame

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


def sample_loss(task: Task, fixed: PyTree, head: PyTree, h: Array, z: Array, noise: Array) -> Array:
    """The loss of one sample."""
    return task.score(*Readout(task, fixed, head).output_and_label(h, z, noise))


class Readout(NamedTuple):
    """One run's model behind its first layer: its `Instance.fixed`, and its parameters but `W`."""

    task: Task
    fixed: PyTree
    head: PyTree

    def model(self, weights: Float[Array, "m columns"]) -> PyTree:
        """The model of the user's type that has this `W`."""
        return self.task.rebuild_of(self.fixed)(self.task.data.reader.join(weights, self.head))

    def output_and_label(self, h: Array, z: Array, noise: Array) -> tuple[PyTree, Array]:
        """Of one sample."""
        data, rebuild = self.task.data, self.task.rebuild_of(self.fixed)
        return data.reader.output(rebuild, self.head, h), data.label(z, noise)

    def losses(self, batch: Batch) -> Float[Array, " n"]:
        """The loss of each sample."""
        return jax.vmap(functools.partial(sample_loss, *self), in_axes=-1)(*batch)

    def means(self, functions: Mapping[str, Callable], batch: Batch, weights: Array | None) -> dict:
        """The mean of each `function(output, label)` over the samples."""

        def one(*sample: Array) -> dict[str, PyTree]:
            pair = self.output_and_label(*sample)
            return {name: function(*pair) for name, function in functions.items()}

        values = jax.vmap(one, in_axes=-1, out_axes=-1)(*batch) if functions else {}
        return weighted_mean(jax.tree.map(lambda x: x.astype(self.task.dtype), values), weights)

    def gradients(self, batch: Batch, weights: Array | None = None) -> Gradients:
        """Differentiate the mean of `weights * losses`. The weights have mean one."""

        def losses(head: PyTree, h: Array) -> Array:
            return self._replace(head=head).losses(batch._replace(h=h))

        each, pull = jax.vjp(losses, self.head, batch.h)
        of_head, g = pull(jnp.ones_like(each) if weights is None else weights.astype(each.dtype))
        return Gradients(each, g, jax.tree.map(lambda x: x.conj() / len(each), of_head))


def batch_at(frame: Frame, rows: Float[Array, "m r"], points: Float[Array, "axes n"]) -> Batch:
    """The samples at standard normal points, for `W` in coordinates that begin with the teacher's.

    A point holds those `r` coordinates, and then the label noise.
    """
    k, span = len(frame.root), rows.shape[1]
    return Batch(dot(rows, points[:span]), frame.to_teacher(points[:k]), points[span:])


def in_tails(frame: Frame, rows: Float[Array, "m r"], points: Array) -> tuple[Array, Array]:
    """Such points moved far out along the teacher and each row of `W`, and their weights."""
    axes = len(points)
    directions = [jnp.pad(x, ((0, 0), (0, axes - x.shape[1]))) for x in (frame.root, rows)]
    teacher = jnp.eye(len(frame.root), axes, dtype=points.dtype)
    return with_tails(points, teacher, jnp.vstack(directions))


def snapshot(
    overlap: Float[Array, "m k"], rest: Float[Array, "m r"], head: PyTree, loss: Array
) -> dict[str, PyTree]:
    """A record that fixes the law of the model's output on a new input, for `Measure` to complete.

    Args:
        overlap: Of `W` with `Frame.basis`, in white coordinates.
        rest: Any factor `F` such that `F F^T` is the Gram matrix of the rest of `W`.
    """
    return {"moments": (overlap, rest, head), "train_loss": loss}


def effective_samples(g: Float[Array, "m n"]) -> Float[Array, ""]:
    """How many samples carry `E[|g|^2]`: `(sum |g|^2)^2 / sum |g|^4`, from 1 to `n`."""
    g = jax.lax.stop_gradient(g)
    largest = jnp.max(jnp.abs(g))
    squares = jnp.where(largest > 0, jnp.sum((g / largest) ** 2, axis=0), 1)
    return squares.sum() ** 2 / jnp.sum(squares**2)
