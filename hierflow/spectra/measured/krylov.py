"""The Krylov iteration with a basis: Arnoldi's, which on a symmetric operator is Lanczos's."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._core.jaxlib import in_turn
from ..._core.linalg import dot, norm

Product: TypeAlias = Callable[[PyTree], PyTree]


class FlatOperator(NamedTuple):
    """An operator on flat vectors of at least single precision.

    Attributes:
        unravel: Gives a flat vector the operator's own structure.
        eps: Of the operator's coarsest dtype, which limits what a product can resolve.
    """

    product: Callable[[Array], Array]
    unravel: Callable[[Array], PyTree]
    size: int
    dtype: jnp.dtype
    eps: float


def flatten(product: Product, like: PyTree) -> FlatOperator:
    """`product` acts on trees with the shapes and dtypes of `like`."""
    flat, restore = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like))
    dtype = jnp.promote_types(flat.dtype, "float32")

    def unravel(vector: Array) -> PyTree:
        return restore(vector.astype(flat.dtype))

    def flat_product(vector: Array) -> Array:
        return ravel_pytree(product(unravel(vector)))[0].astype(dtype)

    return FlatOperator(flat_product, unravel, flat.size, dtype, coarsest_eps(like))


def coarsest_eps(like: PyTree) -> float:
    """The precision of the least precise leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(like))


class Krylov(NamedTuple):
    """Orthonormal rows, each the new part of the image of an earlier one.

    With several starts the iteration is the band form (Ruhe, 1979). It is needed because one start
    finds only one copy of a repeated eigenvalue.

    Attributes:
        projected: Column `j` holds the coordinates of the image of `basis[j]`.
    """

    basis: Float[Array, "steps+starts size"]
    projected: Float[Array, "steps+starts steps"]

    @classmethod
    def of(cls, starts: Float[Array, "starts size"], steps: int) -> "Krylov":
        """Orthonormal `starts`, and room for that many products."""
        basis = jnp.pad(starts, ((0, steps), (0, 0)))
        return cls(basis, jnp.zeros((len(basis), steps), basis.dtype))

    def grow(
        self, product: Product, key: PRNGKeyArray, rows: tuple[ArrayLike, ArrayLike] | None = None
    ) -> "Krylov":
        """Multiply the rows from `rows[0]` to before `rows[1]`, by default all that have room."""
        return self.scan(lambda _, vector: (None, product(vector)), None, key, rows)[1]

    def scan(
        self,
        product: Callable[[PyTree, Array], tuple[PyTree, Array]],
        carry: PyTree,
        key: PRNGKeyArray,
        rows: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> tuple[PyTree, "Krylov"]:
        """`grow`, for a product that passes a state on, as in `jax.lax.scan`."""
        height, steps = self.projected.shape

        def step(row: Array, state: tuple[PyTree, Krylov]) -> tuple[PyTree, Krylov]:
            carry, (basis, projected) = state
            carry, image = product(carry, basis[row])
            new = row + height - steps
            basis, coordinates = extend(basis, new, image, jax.random.fold_in(key, new))
            return carry, Krylov(basis, projected.at[:, row].set(coordinates))

        first, last = rows or (0, steps)
        return jax.lax.fori_loop(first, last, step, (carry, self))


def random_rows(key: PRNGKeyArray, count: int, size: int, dtype: jnp.dtype) -> Array:
    """Orthonormal rows, uniformly distributed."""
    return in_turn(jnp.linalg.qr, jax.random.normal(key, (size, count), dtype))[0].T


def extend(
    basis: Float[Array, "rows size"], row: Array, vector: Float[Array, " size"], key: PRNGKeyArray
) -> tuple[Float[Array, "rows size"], Float[Array, " rows"]]:
    """Store in `row` the part of `vector` orthogonal to the earlier rows. Return its coordinates.

    If none is left, an invariant subspace has been found. A random direction then takes the row,
    with coordinate zero, so low-rank and repeated spectra give no NaN.
    """
    earlier = jnp.arange(len(basis)) < row

    def orthogonalise(vector: Array) -> tuple[Array, Array, Array]:
        # One pass of Gram-Schmidt leaves rounding along the basis, and a second removes it. If the
        # second still removes much, all that the first left was rounding (Kahan and Parlett's
        # "twice is enough").
        coordinates, lengths = jnp.zeros(len(basis), basis.dtype), []
        for _ in range(2):
            parts = jnp.where(earlier, _times(basis, vector, axis=1), 0)
            vector = vector - _times(basis, parts, axis=0)
            coordinates += parts
            lengths.append(norm(vector))
        is_new = lengths[1] >= lengths[0] / 2
        return vector / lengths[1], coordinates, jnp.where(is_new, lengths[1], 0 * lengths[1])

    def random_direction() -> Array:
        return orthogonalise(jax.random.normal(key, vector.shape, vector.dtype))[0]

    unit, coordinates, length = orthogonalise(vector)
    unit = jax.lax.cond(length == 0, random_direction, lambda: unit)
    # Once the basis spans everything, the rows that follow must stay empty.
    unit = jnp.where(row < len(vector), jnp.nan_to_num(unit), 0)
    return basis.at[row].set(unit), coordinates.at[row].set(length)


def _times(basis: Array, vector: Array, axis: int) -> Array:
    """The product of `vector` with that axis of `basis`, which is most of a step's own work."""
    # On a CPU, JAX 0.12 takes this `dot` five times slower than the sum, and 0.10 twice as fast.
    if jax.__version_info__ < (0, 12):
        return dot(basis, vector) if axis else dot(vector, basis)
    return jnp.sum(basis * jnp.expand_dims(vector, 1 - axis), axis)


def is_asymmetric(projected: Float[Array, "rows rows"], eps: float) -> Bool[Array, ""]:
    """Whether the operator's matrix in an orthonormal basis is asymmetric beyond rounding."""
    return jnp.abs(projected - projected.T).max() > 4 * eps**0.5 * jnp.abs(projected).max()


def rounding(eps: float, operator_norm: ArrayLike) -> ArrayLike:
    """The residual below which products cannot tell an eigenvector from its neighbours.

    A product through a deep network is good to a few dozen units in the last place. Half
    precision has no room for that many.
    """
    return min(32 * eps, eps**0.5) * operator_norm
