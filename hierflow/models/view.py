"""A student and teacher seen as `loss(head, h, z)`, the form that spectra and DMFT work on."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.checks import HIGHEST
from .._core.results import AbstractResult
from .losses import half_squared_error
from .teachers import Target, as_teacher
from .three_layer import Head, ThreeLayer, check_single


class SquaredLoss(eqx.Module):
    """`(head(h) - target(z) - noise)^2 / 2`."""

    target: Callable[[Array], Array]

    def __call__(
        self, head: Head, h: Float[Array, " m"], z: Float[Array, " k"], noise: Array | float = 0.0
    ) -> Array:
        output = head(h)
        return half_squared_error(output, jnp.asarray(self.target(z), output.dtype) + noise)


class LossView(AbstractResult):
    """All that the loss of a student depends on, for Gaussian inputs in any dimension.

    With `h = W x` and `z = W* x`, the pair `(h, z)` is Gaussian with covariance
    `[[gram, overlap], [overlap.T, I]]`.

    Attributes:
        loss: `loss(head, h, z)`, half the squared error on one sample.
        head: The finite parameters.
        overlap: `M = W W*^T`.
        gram: `Q = W W^T`.
    """

    loss: SquaredLoss
    head: Head
    overlap: Float[Array, "m k"]
    gram: Float[Array, "m m"]


def loss_view(student: ThreeLayer, teacher: Target) -> LossView:
    """A student and any teacher as `loss(head, h, z)`, `head`, `overlap` and `gram`, in `m^2 d`."""
    check_single("The student", student)
    teacher, W = as_teacher(teacher), student.W
    gram = jnp.dot(W, W.T, precision=HIGHEST)
    return LossView(SquaredLoss(teacher.target), student.head, teacher.coordinates(W), gram)
