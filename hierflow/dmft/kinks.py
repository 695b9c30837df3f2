"""Whether the gradient of a loss jumps, as a ReLU's does. A derivative would miss the jumps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..task.batches import Batch, gradients
from ..task.task import Task

# Over this shift of `h`, a smooth `g` departs from its tangent by far less than this share.
_KINK_SHIFT, _KINK_MISMATCH = 3e-3, 0.02
_KINK_SAMPLES = 2**14


@eqx.filter_jit
def has_kinks(task: Task) -> Bool[Array, ""]:
    """Whether secants of `g` disagree with its derivative, on fields of order one."""
    # A readout that starts at zero would hide every kink.
    head = task.reader.split(task.parameters)[1]
    head = jax.tree.map(lambda leaf: leaf + 0.25 * (leaf == 0), head)
    sizes = task.reader.width, task.k, task.noisy
    points = jax.random.normal(jax.random.key(0), (sum(sizes), _KINK_SAMPLES), task.dtype)
    batch = Batch(*jnp.split(points, np.cumsum(sizes[:2])))

    def loss(head: PyTree, h: Array, z: Array, noise: Array) -> Array:
        return task.sample_loss(task.rebuild, head, h, z, noise)

    def g(h: Array) -> Array:
        return gradients(loss, head, batch._replace(h=h), None).g

    shift = jnp.full_like(batch.h, _KINK_SHIFT)
    secant = (g(batch.h + shift) - g(batch.h - shift)) / 2
    tangent = jax.jvp(g, (batch.h,), (shift,))[1]
    return jnp.abs(secant - tangent).sum() > _KINK_MISMATCH * jnp.abs(secant).sum()
