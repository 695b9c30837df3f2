"""The Lanczos recurrence that eigenpairs and densities share."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._core.checks import HIGHEST
from ..._core.linalg import norm
from ..inputs import as_working_float

Operator: TypeAlias = lx.AbstractLinearOperator | ArrayLike


class Flat(NamedTuple):
    """An operator on flat vectors of at least single precision."""

    product: Callable[[Array], Array]
    unravel: Callable[[Array], PyTree]
    size: int
    dtype: jnp.dtype
    eps: float
    """Of the operator's coarsest dtype, which limits what a product can resolve."""


def as_operator(operator: Operator) -> lx.AbstractLinearOperator:
    """A square Lineax operator, from one or from a matrix."""
    if not isinstance(operator, lx.AbstractLinearOperator):
        operator = lx.MatrixLinearOperator(as_working_float("A dense operator", operator, 2))
    if operator.in_size() != operator.out_size() or not operator.in_size():
        shape = operator.out_size(), operator.in_size()
        raise ValueError(f"The operator must be square and not empty, but it is {shape}.")
    return operator


def flatten(operator: lx.AbstractLinearOperator) -> Flat:
    zeros = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), operator.in_structure())
    flat, restore = ravel_pytree(zeros)
    dtype = jnp.promote_types(flat.dtype, "float32")
    unravel = lambda vector: restore(vector.astype(flat.dtype))
    product = lambda vector: ravel_pytree(operator.mv(unravel(vector)))[0].astype(dtype)
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(zeros))
    return Flat(product, unravel, flat.size, dtype, eps)


def extend(
    basis: Float[Array, "rows size"], row: Array, vector: Float[Array, " size"], key: PRNGKeyArray
) -> tuple[Float[Array, "rows size"], Float[Array, " rows"]]:
    """Store the part of `vector` orthogonal to the earlier rows, and return its coordinates.

    If none is left, an invariant subspace has been found. A random direction then takes the row,
    with coordinate zero, so low-rank and repeated spectra give no NaN.
    """
    earlier = jnp.arange(len(basis)) < row

    def orthogonalise(vector: Array) -> tuple[Array, Array, Array]:
        total, lengths = jnp.zeros(len(basis), basis.dtype), []
        for _ in range(2):
            parts = jnp.where(earlier, jnp.dot(basis, vector, precision=HIGHEST), 0)
            vector, total = vector - jnp.dot(parts, basis, precision=HIGHEST), total + parts
            lengths.append(norm(vector))
        # If the second pass still removes much, all that the first one left was rounding.
        return vector / lengths[1], total, jnp.where(lengths[1] < lengths[0] / 2, 0, lengths[1])

    unit, coordinates, length = orthogonalise(vector)
    fresh = lambda: orthogonalise(jax.random.normal(key, vector.shape, vector.dtype))[0]
    unit = jax.lax.cond(length == 0, fresh, lambda: unit)
    return basis.at[row].set(jnp.nan_to_num(unit)), coordinates.at[row].set(length)


def is_asymmetric(projected: Float[Array, "rows rows"], eps: float) -> Bool[Array, ""]:
    """Whether the operator's matrix in an orthonormal basis is asymmetric beyond rounding."""
    return jnp.abs(projected - projected.T).max() > 4 * eps**0.5 * jnp.abs(projected).max()


def basis_bytes(operator: lx.AbstractLinearOperator, vectors: int) -> int:
    """The memory of a Krylov basis of this many vectors."""
    width = max(4, *(leaf.dtype.itemsize for leaf in jax.tree.leaves(operator.in_structure())))
    return vectors * operator.in_size() * width
