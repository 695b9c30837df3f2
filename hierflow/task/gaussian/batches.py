"""Samples as a loss sees them, and its gradients over them. Samples lie on the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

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
