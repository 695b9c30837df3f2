"""A macroscopic kick to the weights."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .._core.checks import as_float, check_count, check_finite
from .._core.linalg import dot


class Kick(eqx.Module):
    """Adds `mixing @ W + teacher @ W*` to the update that leads from `step` to `step + 1`.

    It moves every column of `W` at once, so it changes the order parameters, the head and the
    preconditioner. A kick to one column, which `Kernels.response` describes, changes none of them.

    Args:
        step: The update that receives the kick, from 0.
        mixing: `(m, m)`, or `None` for zero.
        teacher: `(m, k)`, or `None` for zero.
    """

    step: Int[Array, ""]
    mixing: Float[Array, "m m"] | None
    teacher: Float[Array, "m k"] | None

    def __init__(
        self, step: int, *, mixing: ArrayLike | None = None, teacher: ArrayLike | None = None
    ) -> None:
        self.step = jnp.asarray(check_count("step", step, 0), jnp.int32)
        self.mixing = None if mixing is None else as_float("mixing", mixing, 2)
        self.teacher = None if teacher is None else as_float("teacher", teacher, 2)
        check_finite("The kick", {"mixing": self.mixing, "teacher": self.teacher})

    def update(
        self, weights: Float[Array, "m columns"], frame: Float[Array, "k columns"], step: Array
    ) -> Float[Array, "m columns"]:
        """What is added to the update at `step`. `frame` is `W*` in the basis of `weights`."""
        total = jnp.zeros_like(weights)
        for matrix, rows in ((self.mixing, weights), (self.teacher, frame)):
            if matrix is not None:
                total += dot(matrix.astype(weights.dtype), rows.astype(weights.dtype))
        return jnp.where(step == self.step, total, 0)
