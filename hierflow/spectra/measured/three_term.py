"""Lanczos without a basis, for operators of which only a few vectors fit in memory.

A symmetric operator's Lanczos vectors obey `H q[k] = b[k-1] q[k-1] + a[k] q[k] + b[k] q[k+1]`, so
two of them give the next. In floating point they lose their orthogonality once an eigenvalue has
converged, and that eigenvalue then reappears (Paige, 1980). A quadrature rule does not mind, as the
copies share their weight. A search for an eigenvalue stops before that.

Vectors stay in the operator's own structure, since flattening one would copy it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._core.linalg import norm
from .krylov import Product


class Recurrence(NamedTuple):
    """The last two Lanczos vectors, and the tridiagonal matrix so far.

    Attributes:
        expected: `q[k] . H q[k-1]`. For a symmetric operator it is `q[k-1] . H q[k]` too.
        asymmetry: The largest gap between those two so far.
    """

    previous: PyTree
    current: PyTree
    diagonal: Float[Array, " room"]
    off_diagonal: Float[Array, " room"]
    steps: Array
    expected: Array
    asymmetry: Array

    @classmethod
    def begin(cls, start: PyTree, room: int) -> "Recurrence":
        """From any vector but zero, with room for that many steps."""
        length = tree_norm(start)
        current = jax.tree.map(lambda x: (x / length).astype(x.dtype), start)
        zeros, zero = jnp.zeros(room, length.dtype), jnp.zeros_like(length)
        previous = jax.tree.map(jnp.zeros_like, start)
        return cls(previous, current, zeros, zeros, jnp.zeros((), jnp.int32), zero, zero)

    def advance(self, product: Product, project: Product | None = None) -> "Recurrence":
        """One step, which takes one product. `project` keeps the next vector in a subspace."""
        image = product(self.current)
        a, b = tree_dot(self.current, image), tree_dot(self.previous, image)
        rest = add_multiple(add_multiple(image, -a, self.current), -b, self.previous)
        if project is not None:
            rest = project(rest)
        length = tree_norm(rest)

        def normalised(rest: Array, current: Array) -> Array:
            # If nothing is left, the matrix has ended, and any unit vector may follow.
            return jnp.where(length > 0, rest / length, current).astype(current.dtype)

        following = jax.tree.map(normalised, rest, self.current)
        return Recurrence(
            self.current,
            following,
            self.diagonal.at[self.steps].set(a),
            self.off_diagonal.at[self.steps].set(length),
            self.steps + 1,
            tree_dot(following, image),
            jnp.maximum(self.asymmetry, jnp.abs(b - self.expected)),
        )

    def tridiagonal(self) -> Float[Array, "room room"]:
        """The operator in the Lanczos vectors. Steps that were not taken give rows of zeros."""
        couplings = jnp.where(jnp.arange(len(self.diagonal)) < self.steps - 1, self.off_diagonal, 0)
        above = jnp.diag(couplings[:-1], 1)
        return jnp.diag(self.diagonal) + above + above.T

    def is_asymmetric(self, eps: float, operator_norm: Array) -> Bool[Array, ""]:
        """Whether the products were asymmetric beyond rounding."""
        return self.asymmetry > 4 * eps**0.5 * operator_norm


def in_single_precision(product: Product, like: PyTree) -> Product:
    """`product` on vectors whose half-precision leaves are held in float32."""

    def widened(vector: PyTree) -> PyTree:
        image = product(jax.tree.map(lambda x, own: x.astype(own.dtype), vector, like))
        return jax.tree.map(lambda x, held: x.astype(held.dtype), image, vector)

    return widened


def random_signs(key: PRNGKeyArray, like: PyTree) -> PyTree:
    """A vector of random signs, in at least single precision."""
    leaves, structure = jax.tree.flatten(like)
    ends = [0]
    for leaf in leaves:
        ends.append(ends[-1] + leaf.size)
    # One draw for all leaves compiles far faster than one for each, and bytes take little room.
    signs = jax.random.rademacher(key, (ends[-1],), jnp.int8)
    return structure.unflatten(
        signs[low:high].reshape(leaf.shape).astype(jnp.promote_types(leaf.dtype, "float32"))
        for leaf, low, high in zip(leaves, ends, ends[1:])
    )


def tree_dot(left: PyTree, right: PyTree) -> Array:
    """The inner product. XLA sums in a tree, which unlike its `dot` stays accurate at any size."""
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), left, right))).sum()


def tree_norm(vector: PyTree) -> Array:
    """The two-norm, free of overflow and underflow."""
    return norm(jnp.stack([norm(leaf.ravel()) for leaf in jax.tree.leaves(vector) if leaf.size]))


def add_multiple(vector: PyTree, factor: Array, other: PyTree) -> PyTree:
    """`vector + factor * other`."""
    return jax.tree.map(lambda x, y: (x + factor * y).astype(x.dtype), vector, other)
