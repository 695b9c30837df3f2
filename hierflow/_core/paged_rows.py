"""A matrix that gains rows at every step of a compiled loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .jaxlib import as_written
from .linalg import dot, inner

_MOST_PAGES = 8
_PAGE_ENTRIES = 2**20


class PagedRows(eqx.Module):
    """Blocks of rows over the samples, zero until they are written, in order.

    Reading the matrix is what a solve spends its time on, and on average half of it is still
    empty. So a large one is kept in pages, and products skip the pages that are not yet in use.
    In a loop, a product that the new block does not depend on must come after `append`, or XLA
    copies every page to keep the old contents.
    """

    pages: tuple[Float[Array, "rows samples"], ...]
    written: Array

    @classmethod
    def empty(cls, blocks: int, height: int, samples: int, dtype: DTypeLike) -> "PagedRows":
        """Room for `blocks` blocks of `height` rows, and for at least one."""
        blocks = max(blocks, 1)
        count = max(1, min(_MOST_PAGES, blocks, blocks * height * samples // _PAGE_ENTRIES))
        sizes = [blocks // count + (page < blocks % count) for page in range(count)]
        pages = tuple(jnp.zeros((size * height, samples), dtype) for size in sizes)
        return cls(pages, jnp.zeros((), jnp.int32))

    @property
    def rows(self) -> int:
        """The number of rows, written or not."""
        return sum(map(len, self.pages))

    @property
    def matrix(self) -> Float[Array, "rows samples"]:
        """All rows as one array."""
        return jnp.concatenate(self.pages)

    def grown(self, blocks: int, height: int) -> "PagedRows":
        """The same rows, all counted as written, and room for `blocks` more of `height` rows."""
        first, *rest = PagedRows.empty(blocks, height, self.pages[0].shape[1], self.dtype).pages
        return PagedRows((jnp.concatenate([*self.pages, first]), *rest), jnp.int32(self.rows))

    @property
    def dtype(self) -> DTypeLike:
        """The type of the entries."""
        return self.pages[0].dtype

    def append(
        self, block: Float[Array, "height samples"], where: Array | bool = True
    ) -> "PagedRows":
        """Write the next block, if `where` holds and there is room."""
        pages = []
        for start, page in self._numbered():
            row = self.written - start
            old = jax.lax.dynamic_slice_in_dim(page, row, len(block))
            new = jnp.where(where & (row >= 0) & (row < len(page)), block, old)
            pages.append(jax.lax.dynamic_update_slice_in_dim(page, new, row, 0))
        return PagedRows(tuple(pages), self.written + len(block) * jnp.asarray(where, jnp.int32))

    def combine(self, coefficients: Float[Array, "a rows"]) -> Float[Array, "a samples"]:
        """`coefficients @ matrix`."""
        total = dot(coefficients[:, : len(self.pages[0])], self.pages[0])
        for start, page in self._numbered()[1:]:
            part = coefficients[:, start : start + len(page)]
            total = jax.lax.cond(self.written > start, _add_page, _skip_page, total, part, page)
        return total

    def project(self, vectors: Float[Array, "a samples"]) -> Float[Array, "a rows"]:
        """`vectors @ matrix.T`."""
        later = [
            jax.lax.cond(self.written > start, _against, _against_empty, vectors, page)
            for start, page in self._numbered()[1:]
        ]
        return jnp.concatenate([_against(vectors, self.pages[0]), *later], axis=1)

    def _numbered(self) -> list[tuple[int, Array]]:
        return [(sum(map(len, self.pages[:i])), page) for i, page in enumerate(self.pages)]


def _against(vectors: Array, page: Array) -> Array:
    return as_written(inner(page, vectors)).T


def _against_empty(vectors: Array, page: Array) -> Array:
    return jnp.zeros((len(vectors), len(page)), vectors.dtype)


def _add_page(total: Array, coefficients: Array, page: Array) -> Array:
    return total + dot(coefficients, page)


def _skip_page(total: Array, coefficients: Array, page: Array) -> Array:
    return total
