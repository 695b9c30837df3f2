"""Whether the gradient of a loss jumps, as a ReLU's does. A derivative would miss the jumps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from ..._core.checks import is_traced
from ..._core.tracing import jit_anew
from ..task import Task
from .batches import Batch, Readout

# Over this shift of `h`, a smooth `g` departs from its tangent by far less than this share.
_KINK_SHIFT, _KINK_MISMATCH = 3e-3, 0.02
_KINK_SAMPLES = 2**14


@jit_anew
def has_kinks(task: Task) -> Bool[Array, ""]:
    """Whether secants of `g` disagree with its derivative, on fields of order one."""
    # A readout that starts at zero would hide every kink.
    head = task.data.reader.split(task.parameters)[1]
    head = jax.tree.map(lambda leaf: leaf + 0.25 * (leaf == 0), head)
    readout, sizes = Readout(task, task.rebuild.arrays, head), task.data.axes
    points = jax.random.normal(jax.random.key(0), (sum(sizes), _KINK_SAMPLES), task.dtype)
    batch = Batch(*jnp.split(points, np.cumsum(sizes[:2])))
    if task.teacher is None:
        batch = batch._replace(z=jnp.arange(_KINK_SAMPLES)[None] % task.data.classes)

    def g(h: Array) -> Array:
        return readout.gradients(batch._replace(h=h)).g

    shift = jnp.full_like(batch.h, _KINK_SHIFT)
    secant = (g(batch.h + shift) - g(batch.h - shift)) / 2
    tangent = jax.jvp(g, (batch.h,), (shift,))[1]
    return jnp.abs(secant - tangent).sum() > _KINK_MISMATCH * jnp.abs(secant).sum()


def without_derivative_at_kinks(task: Task, curves: PyTree) -> PyTree:
    """The curves of a limit or a population, whose derivative is refused if the loss has kinks.

    A smooth change of training moves some inputs across a kink, where their gradient jumps. That
    adds to the derivative of an average, and automatic differentiation does not see it.
    """

    @jax.custom_jvp
    def guarded(curves: PyTree) -> PyTree:
        return curves

    @guarded.defjvp
    def derivative(primals: tuple, tangents: tuple) -> tuple:
        with jax.core.eval_context():
            is_kinked = bool(has_kinks(concrete))
        if is_kinked:
            raise ValueError(
                "This loss has kinks, as with a ReLU, so automatic differentiation would miss part "
                "of the derivative of a limit or a population. Take a finite difference."
            )
        return primals[0], tangents[0]

    # Whether there are kinks does not depend on the values of traced weights.
    concrete = jax.tree.map(lambda x: np.full(x.shape, 0.5, x.dtype) if is_traced(x) else x, task)
    return guarded(curves)
