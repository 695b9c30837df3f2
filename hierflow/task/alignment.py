"""How well the tangent kernel fits the labels, along training."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._core.checks import as_examples, leading_size
from .._core.stepping import TrainingPoint
from ..control import alignment, ntk
from ..control.gates.weights import Blocks
from .observables import outputs_at


class KernelAlignment(eqx.Module):
    """The alignment of the tangent kernel with the labels, as an observable.

    It is `<K, Y> / (|K| |Y|)` with both centred, where `K` is `hf.control.ntk` summed over the
    outputs and `Y = y y^T`. It stays as it is in `task.linearised()`, so a rise shows that features
    are being learned. A record costs about one training step on `x` for each output of each
    example. BatchNorm takes the statistics of `x`, and dropout has one mask for all steps.

    Args:
        x: Examples along axis 0. A hundred usually do.
        y: Their labels. Integers are classes, and count as one-hot rows.
        layers: "layers" for each module that holds weights, or a list of paths. The record is then
            a dict of these and "total".
    """

    x: PyTree
    y: Array
    layers: Blocks

    def __init__(self, x: PyTree, y: PyTree, layers: Blocks = None) -> None:
        self.x, self.y, self.layers = as_examples("x", x), as_examples("y", y), layers
        if leading_size("x and y", (self.x, self.y)) < 2:
            raise ValueError("An alignment needs two or more examples.")

    def __call__(self, model: PyTree, *, point: TrainingPoint) -> PyTree:
        def outputs(parameters: PyTree, x: PyTree, tap: object) -> Array:
            leaves = jax.tree.leaves(outputs_at(point, parameters, x))
            return jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])

        kernel = ntk(point.parameters, self.x, observable=outputs, blocks=self.layers)
        y = self.y.reshape(len(self.y), -1)
        labels = y @ y.T if eqx.is_inexact_array(y) else (y[:, None] == y).sum(-1)
        labels = _centred(labels.astype(kernel.matrix.dtype))

        def aligned(matrix: Array) -> Array:
            by_output = matrix.reshape(len(y), len(matrix) // len(y), len(y), -1)
            return alignment(_centred(jnp.trace(by_output, axis1=1, axis2=3)), labels)

        if self.layers is None:
            return aligned(kernel.matrix)
        return jax.tree.map(aligned, kernel.blocks | {"total": kernel.matrix})


def _centred(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    matrix = matrix - matrix.mean(0)
    return matrix - matrix.mean(1, keepdims=True)
