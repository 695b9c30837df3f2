"""A standard Gaussian data matrix `X`, held whole or revealed one direction at a time.

Training touches the `(n, d)` matrix only through `X v` and `X^T u`. Whatever decides the next
vector, the part of `X` that no earlier product has seen is still Gaussian, so it can be drawn when
it is first needed. The idea is that of Lu's Householder Dice (arXiv 2101.07464).
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core.gaussian import normals
from ..._core.jaxlib import in_turn
from ..._core.linalg import dot, inner
from ..._core.matrices import row_basis
from ..._core.paged_rows import PagedRows

_LEAST_NEW_SHARE = 0.9
"""A candidate direction counts as new if this share of its squared norm lies outside the basis.

It inherits `sqrt(1 / share - 1)` times the basis's own rounding error, which must not grow.
"""


class DenseMatrix(eqx.Module):
    """All `n d` entries, with the same calls as `LazyMatrix`."""

    entries: Float[Array, "n d"]

    def right(self, vectors: Float[Array, "m d"]) -> tuple[Float[Array, "m n"], "DenseMatrix"]:
        """`vectors @ X.T`, and the matrix."""
        return inner(self.entries, vectors).T, self

    def left(self, vectors: Float[Array, "m n"]) -> tuple[Float[Array, "m d"], "DenseMatrix"]:
        """`vectors @ X`, and the matrix."""
        return dot(vectors, self.entries), self

    def grown(self, queries: int, height: int) -> "DenseMatrix":
        """The same matrix, which needs no room."""
        return self

    def whole(self) -> Float[Array, "n d"]:
        """All entries."""
        return self.entries


class Side(NamedTuple):
    """Orthonormal or zero rows that span the queries of one side, and their products with `X`."""

    basis: PagedRows
    images: PagedRows


class LazyMatrix(eqx.Module):
    """One fixed Gaussian matrix, of which only the products asked for so far exist.

    `T` queries of `m` vectors a side cost `(n + d) m^2 T^2`, and hold `2 m T (n + d)` numbers.
    Each query returns the matrix that remembers it. A query for which there is no room gives NaN.

    Attributes:
        columns: `R`, with rows of length `d`, and `R X^T`.
        rows: `L`, with rows of length `n`, and `L X`.
    """

    columns: Side
    rows: Side
    key: PRNGKeyArray

    @classmethod
    def empty(
        cls, key: PRNGKeyArray, shape: tuple[int, int], queries: int, height: int, dtype: DTypeLike
    ) -> "LazyMatrix":
        """A matrix of `shape`, with room on each side for `queries` blocks of `height` vectors."""

        def rows_of(length: int) -> PagedRows:
            return PagedRows.empty(queries, height, length, dtype)

        n, d = shape
        return cls(Side(rows_of(d), rows_of(n)), Side(rows_of(n), rows_of(d)), key)

    def right(self, vectors: Float[Array, "m d"]) -> tuple[Float[Array, "m n"], "LazyMatrix"]:
        """`vectors @ X.T`, and the matrix."""
        key, draw = jax.random.split(self.key)
        product, columns = _reveal(self.columns, self.rows, vectors, draw)
        return product, LazyMatrix(columns, self.rows, key)

    def left(self, vectors: Float[Array, "m n"]) -> tuple[Float[Array, "m d"], "LazyMatrix"]:
        """`vectors @ X`, and the matrix."""
        key, draw = jax.random.split(self.key)
        product, rows = _reveal(self.rows, self.columns, vectors, draw)
        return product, LazyMatrix(self.columns, rows, key)

    def grown(self, queries: int, height: int) -> "LazyMatrix":
        """The same matrix, with new room on each side in place of any that was left."""
        columns, rows = (
            Side(side.basis.grown(queries, height), side.images.grown(queries, height))
            for side in (self.columns, self.rows)
        )
        return LazyMatrix(columns, rows, self.key)

    def whole(self) -> Float[Array, "n d"]:
        """A dense matrix with the products so far, and new draws for all that they leave open."""
        right, right_images = (part.matrix for part in self.columns)
        left, left_images = (part.matrix for part in self.rows)
        entries = normals(self.key, (left.shape[1], right.shape[1]), right.dtype)
        entries += dot(right_images.T - inner(entries, right), right)
        return entries + dot(left.T, left_images - dot(left, entries))


def _reveal(own: Side, other: Side, vectors: Array, key: PRNGKeyArray) -> tuple[Array, Side]:
    """The product of `X` with `vectors`, and their side once it includes them."""
    vectors = _without_derivative(vectors)
    known = own.basis.project(vectors)
    new = _new_directions(own.basis, vectors - own.basis.combine(known))
    # Along the other side's basis, the products were fixed by its queries. The rest is new noise.
    noise = normals(key, (len(new), own.images.pages[0].shape[1]), new.dtype)
    noise *= new.any(1, keepdims=True)
    images = noise + other.basis.combine(other.images.project(new) - other.basis.project(noise))
    first, side = own.basis.written, Side(own.basis.append(new), own.images.append(images))
    coordinates = jax.lax.dynamic_update_slice_in_dim(known, inner(vectors, new), first, 1)
    fits = side.basis.written <= side.basis.rows
    return side.images.combine(jnp.where(fits, coordinates, jnp.nan)), side


@jax.custom_jvp
def _without_derivative(vectors: Array) -> Array:
    return vectors


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple, tangents: tuple) -> tuple:
    raise ValueError(
        "A lazy matrix has no derivative, since a changed query would reveal other directions. "
        'Pass matrix="dense" to hf.Simulate or hf.Limit.'
    )


def _new_directions(basis: PagedRows, residuals: Array) -> Array:
    """Orthonormal or zero rows outside `basis`, which together with it span `residuals`.

    Where the residuals are zero or dependent, QR makes up directions, and these may lie inside the
    basis. So the candidates are projected a second time, and the combinations that mostly vanish
    are dropped. A residual has only rounding error along such a combination.
    """
    candidates = row_basis(residuals)[1]
    candidates -= basis.combine(basis.project(candidates))
    shares, axes = in_turn(jnp.linalg.eigh, inner(candidates, candidates))
    kept = shares > _LEAST_NEW_SHARE
    factors = jnp.where(kept, jax.lax.rsqrt(jnp.where(kept, shares, 1)), 0)
    # With nothing dropped, the symmetric form keeps each row close to its candidate. The draws then
    # depend continuously on the queries, so nearby runs stay close.
    mixing = jnp.where(kept.all(), inner(axes * factors, axes), factors[:, None] * axes.T)
    return jnp.pad(dot(mixing, candidates), ((0, len(residuals) - len(candidates)), (0, 0)))
