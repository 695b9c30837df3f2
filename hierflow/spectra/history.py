"""What is known of a white data matrix `X`, and the matrices that agree with it."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from .._core.paged_rows import PagedRows
from .._core.random import generator_of
from ..task.gaussian.matrix import DenseMatrix, LazyMatrix, Side


class History(NamedTuple):
    """`X` along orthonormal rows on each side. Outside them it is still standard Gaussian.

    Attributes:
        right: `R`, with `images = R X^T`.
        left: `L`, with `gradients = L X`.
    """

    right: Float[np.ndarray, "r d"]
    images: Float[np.ndarray, "r n"]
    left: Float[np.ndarray, "l n"]
    gradients: Float[np.ndarray, "l d"]

    @classmethod
    def of(cls, matrix: LazyMatrix, width: int) -> "History":
        """From a replayed run. Its last `width` slopes moved no weight, so they are forgotten."""
        return cls(*_in_use(matrix.columns, 0), *_in_use(matrix.rows, width))

    @classmethod
    def fresh(cls, right: np.ndarray, count: int, key: PRNGKeyArray) -> "History":
        """Of `count` new samples, along these orthonormal rows."""
        images = host_normals(key, (len(right), count), right.dtype)
        return cls(right, images, images[:0], right[:0])

    def extended(self, rows: np.ndarray, key: PRNGKeyArray) -> "History":
        """With more orthonormal rows in `R`."""
        # Along `L` the products with the new rows are known. The rest is new noise.
        noise = host_normals(key, (len(rows), self.images.shape[1]), self.images.dtype)
        images = noise + (rows @ self.gradients.T - noise @ self.left.T) @ self.left
        right, images = np.vstack([self.right, rows]), np.vstack([self.images, images])
        return self._replace(right=right, images=images)

    def dense(self, key: PRNGKeyArray) -> DenseMatrix:
        """All of `X`, with new draws for what is open."""
        entries = host_normals(key, (self.images.shape[1], self.right.shape[1]), self.right.dtype)
        entries += self.left.T @ (self.gradients - self.left @ entries)
        entries += (self.images.T - entries @ self.right.T) @ self.right
        return DenseMatrix(jax.device_put(entries))

    def lazy(self, key: PRNGKeyArray) -> LazyMatrix:
        """`X`, to be revealed further."""
        # A power of two of rows lets nearby steps of training share their compiled code.
        height = 2 ** max(len(self.right), len(self.left)).bit_length()

        def paged(rows: np.ndarray) -> PagedRows:
            page = np.pad(rows, ((0, height - len(rows)), (0, 0)))
            return PagedRows(*jax.device_put(((page,), np.int32(height))))

        right, images, left, gradients = map(paged, self)
        return LazyMatrix(Side(right, images), Side(left, gradients), key)


Inputs = History | DenseMatrix
"""A run with a long history has drawn its matrix whole, and has forgotten the directions."""


def host_normals(key: PRNGKeyArray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Standard normals from NumPy, which compiles nothing for a new shape."""
    return generator_of(key).standard_normal(shape, np.float32).astype(dtype, copy=False)


def _in_use(side: Side, forget: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a side's basis that are not zero, without the last `forget`, and their images."""
    basis, images = (np.concatenate(jax.device_get(part.pages)) for part in side)
    rows = np.flatnonzero(basis[: int(side.basis.written) - forget].any(1))
    return basis[rows], images[rows]
