"""A linear map known through its two products, and the probes that check them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.linalg import dot, norm, normalise
from ..._core.tangents import linearise

Product = Callable[[Array], Array]

# Three vectors a side give nine inner products, which are not all small by chance.
_PROBES = 3
# Twelve random products give a column's norm to about a fifth, which is enough to scale it by.
_ESTIMATES = 12


class Tangent(NamedTuple):
    """`v -> B v` and `y -> B^T y` for a `rows x columns` matrix. Lives inside one trace."""

    forward: Product
    transpose: Product
    rows: int
    columns: int
    dtype: jnp.dtype

    @classmethod
    def of_function(cls, function: Product, point: Array) -> "Tangent":
        """The Jacobian at `point`. One linearisation serves both products."""
        value, forward, transpose = linearise(function, point)
        return cls(forward, transpose, value.size, point.size, value.dtype)

    @classmethod
    def of_matrix(cls, matrix: Float[Array, "rows columns"]) -> "Tangent":
        rows, columns = matrix.shape
        return cls(lambda v: dot(matrix, v), lambda y: dot(y, matrix), rows, columns, matrix.dtype)

    def scaled(self, scales: Array) -> "Tangent":
        """`B diag(scales)`. Each product is traced once, however often it is used."""
        return self._replace(
            forward=jax.jit(lambda v: self.forward(scales * v)),
            transpose=jax.jit(lambda y: scales * self.transpose(y)),
        )

    def dense(self, tangents: int) -> tuple[Float[Array, "rows columns"], "Tangent"]:
        """`B` from `min(rows, columns)` products, `tangents` at a time.

        The second result pairs that matrix with the product that did not build it, for probing.
        """
        if self.columns <= self.rows:
            matrix = map_basis(self.forward, self.columns, tangents, self.dtype).T
            return matrix, self._replace(forward=Tangent.of_matrix(matrix).forward)
        matrix = map_basis(self.transpose, self.rows, tangents, self.dtype)
        return matrix, self._replace(transpose=Tangent.of_matrix(matrix).transpose)

    def probe(self) -> tuple[Array, Array]:
        """The adjoint gap of `<B v, y>` and the symmetry gap of `a^T B B^T b`.

        Each is `sum |left - right| / sum (|left| + |right|)` over several random pairs, since a
        single inner product can be small by chance.
        """
        noise = fixed_noise(_PROBES * (self.rows + self.columns), self.dtype).reshape(_PROBES, -1)
        left, right = noise[:, : self.rows], noise[:, self.rows :]
        pulled = jax.lax.map(self.transpose, left)
        pushed = jax.lax.map(self.forward, jnp.concatenate([right, pulled]))
        products = dot(pushed, left.T)
        kernel = products[_PROBES:] * (1 - jnp.eye(_PROBES, dtype=self.dtype))
        adjoint = _gap(products[:_PROBES], dot(right, pulled.T))
        return adjoint, _gap(kernel, kernel.T)

    def sizes(self) -> tuple[Array, Array]:
        """Estimates of `|B|`, by power iteration, and of the column norms, by random products."""

        def step(vector: Array, _: None) -> tuple[Array, Array]:
            image, size = normalise(self.forward(vector))
            return normalise(self.transpose(image))[0], size

        start = normalise(fixed_noise(self.columns, self.dtype))[0]
        top = jax.lax.scan(step, start, length=_ESTIMATES)[1][-1]
        noise = fixed_noise(_ESTIMATES * self.rows, self.dtype).reshape(_ESTIMATES, -1)
        return top, jnp.sqrt(3 * jnp.mean(jnp.square(jax.lax.map(self.transpose, noise)), axis=0))


def map_basis(product: Product, size: int, tangents: int, dtype: jnp.dtype) -> Array:
    """`product` of each unit vector, stacked. Equal batches keep it to one compiled copy."""
    batches = -(-size // tangents)
    width = -(-size // batches)
    indices = jnp.arange(batches * width).reshape(batches, width)
    on_batch = jax.vmap(lambda index: product(jax.nn.one_hot(index, size, dtype=dtype)))
    return jax.lax.collapse(jax.lax.map(on_batch, indices), 0, 2)[:size]


def whitening(metric: Array) -> Array:
    """The diagonal of `M^-1/2`, with zero for a gate of zero metric."""
    return jnp.where(metric > 0, jax.lax.rsqrt(jnp.where(metric > 0, metric, 1)), 0)


def relative_error(value: Array, target: Array) -> Array:
    """`|value - target| / |target|`, and zero when the two are equal."""
    error = norm(value - target)
    return jnp.where(error == 0, 0, error / norm(target))


def fixed_noise(size: int, dtype: jnp.dtype) -> Array:
    """Fixed uniform noise on (-1, 1) from MurmurHash3's mixer; `jax.random` is slow to compile."""
    bits = jnp.arange(1, size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits.astype(dtype) / 2.0**31 - 1


def _gap(left: Array, right: Array) -> Array:
    scale = jnp.sum(jnp.abs(left) + jnp.abs(right))
    return jnp.sum(jnp.abs(left - right)) / jnp.where(scale == 0, 1, scale)
