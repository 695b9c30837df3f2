"""Products at full precision, and norms that cannot overflow."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .checks import HIGHEST
from .jaxlib import as_written


def dot(left: Array, right: Array) -> Array:
    """`left @ right` at the highest precision."""
    return jnp.matmul(left, right, precision=HIGHEST)


def inner(left: Float[Array, "a n"], right: Float[Array, "b n"]) -> Float[Array, "a b"]:
    """The inner product of each row of `left` with each row of `right`."""
    return jnp.einsum("an,bn->ab", left, right, precision=HIGHEST)


def symmetric(matrix: Array) -> Array:
    """The symmetric part over the last two axes."""
    return (matrix + matrix.mT) / 2


def normalise(vector: Array) -> tuple[Array, Array]:
    """The unit vector and the norm, free of overflow and underflow. Zero stays zero."""
    peak = jnp.max(jnp.abs(vector))
    scaled = as_written(vector / jnp.where(peak > 0, peak, 1))
    size = jnp.linalg.norm(scaled)
    return scaled / jnp.where(size > 0, size, 1), peak * size


def norm(vector: Array) -> Array:
    """The two-norm, free of overflow and underflow."""
    return normalise(vector)[1]
