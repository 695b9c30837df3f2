"""Lanczos without a basis, for operators of which only a few vectors fit in memory.

A symmetric operator's Lanczos vectors obey `H q[k] = b[k-1] q[k-1] + a[k] q[k] + b[k] q[k+1]`, so
two of them give the next. In floating point they lose their orthogonality once an eigenvalue has
converged, and that eigenvalue then reappears (Paige, 1980). A quadrature rule does not mind, as the
copies share their weight. A search for an eigenvalue stops before that.

The loop runs on the host, and vectors are updated in place, leaf by leaf. For distilgpt2, one
compiled loop took five times as long to compile, and two more vectors.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import scipy.linalg
from jaxtyping import Array, PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.linalg import norm
from ..._core.programs import is_being_traced

Vector = list[Array]
"""The leaves of a vector, in at least single precision."""

_WORKING_VECTORS = 8
"""Two for the recurrence, and six for a model, a product's own work and the compiled code."""


def has_room_for(
    basis: int, operator: lx.AbstractLinearOperator, results: int, max_bytes: float
) -> bool:
    """Whether to hold a basis of that many vectors. Refuse an operator that fits in neither way.

    Args:
        results: The number of vectors that are returned.
    """
    leaves = jax.tree.leaves(operator.in_structure())
    each = sum(leaf.size * max(4, leaf.dtype.itemsize) for leaf in leaves)
    if is_being_traced():
        check_memory(basis * each, max_bytes, "call this outside jit, where it needs no basis")
        return True
    remedy = "ask for fewer eigenpairs, or for one block of the Hessian with parameters="
    check_memory(min(basis, results + _WORKING_VECTORS) * each, max_bytes, remedy)
    return basis * each <= max_bytes / 4


class Tridiagonal(NamedTuple):
    """The operator in the Lanczos vectors so far.

    Attributes:
        couplings: `b`. The last leads out of the matrix.
        asymmetry: The gap between `q[1] . H q[0]` and `q[0] . H q[1]`.
    """

    diagonal: list[float]
    couplings: list[float]
    asymmetry: float

    def ritz(self) -> tuple[np.ndarray, np.ndarray]:
        """Eigenvalues, ascending, and eigenvectors as columns. NaN if a product was not finite."""
        size = len(self.diagonal)
        if not np.isfinite(self.diagonal + self.couplings).all():
            return np.full(size, np.nan), np.full((size, size), np.nan)
        return scipy.linalg.eigh_tridiagonal(self.diagonal, self.couplings[:-1])

    def is_asymmetric(self, eps: float, operator_norm: float) -> bool:
        """Whether the products were asymmetric beyond rounding."""
        return self.asymmetry > 4 * eps**0.5 * operator_norm


def lanczos_steps(
    operator: lx.AbstractLinearOperator, key: PRNGKeyArray, avoid: Sequence[Vector] = ()
) -> Iterator[tuple[Vector, Tridiagonal]]:
    """Each Lanczos vector from a start of random signs, with the matrix up to and including it.

    All vectors are kept orthogonal to the orthonormal ones in `avoid`. Each is overwritten by the
    next step but one. The steps end only if an invariant subspace is found.
    """
    current = [
        jax.random.rademacher(jax.random.fold_in(key, index), leaf.shape, _widened(leaf.dtype))
        for index, leaf in enumerate(jax.tree.leaves(operator.in_structure()))
    ]
    current = normalised(current, avoid)[0]
    previous = [jnp.zeros_like(leaf) for leaf in current]
    matrix, b, expected = Tridiagonal([], [], 0.0), 0.0, 0.0
    while True:
        rest, on_previous = _product_less((operator, current, jnp.asarray(b)), previous)
        is_second = len(matrix.diagonal) == 1
        asymmetry = abs(float(on_previous) - expected) if is_second else matrix.asymmetry
        a = inner(current, rest)
        following, b = normalised(add_multiple(rest, -a, current), avoid)
        # This is `q[1] . H q[0]`, also where rounding leaves the two not quite orthogonal.
        expected = 0.0 if matrix.diagonal else b + a * inner(following, current)
        matrix = Tridiagonal([*matrix.diagonal, a], [*matrix.couplings, b], asymmetry)
        yield current, matrix
        if not b > 0:
            return
        previous, current = current, following


def tridiagonals(
    operator: lx.AbstractLinearOperator, key: PRNGKeyArray, avoid: Sequence[Vector] = ()
) -> Iterator[Tridiagonal]:
    """`lanczos_steps` without the vectors, so that a caller holds on to none."""
    return (matrix for _, matrix in lanczos_steps(operator, key, avoid))


def residual_norm(operator: lx.AbstractLinearOperator, value: float, vector: Vector) -> float:
    """`|H vector - value vector|`."""
    copy = [jnp.copy(leaf) for leaf in vector]
    return length_of(_product_less((operator, vector, jnp.asarray(float(value))), copy)[0])


@eqx.filter_jit(donate="all-except-first")
def _product_less(
    kept: tuple[lx.AbstractLinearOperator, Vector, Array], other: Vector
) -> tuple[Vector, Array]:
    """`H vector - factor * other` in the memory of `other`, and `other . H vector`."""
    operator, vector, factor = kept
    own, structure = jax.tree.flatten(operator.in_structure())
    given = jax.tree.unflatten(structure, [x.astype(leaf.dtype) for x, leaf in zip(vector, own)])
    with jax.default_matmul_precision("highest"):
        image = jax.tree.leaves(operator.mv(given))
    rest = [(x - factor * y).astype(y.dtype) for x, y in zip(image, other)]
    return rest, jnp.stack([jnp.sum(x * y) for x, y in zip(image, other)]).sum()


def inner(left: Vector, right: Vector) -> float:
    """The inner product."""
    return sum(map(float, map(_leaf_inner, left, right)))


def length_of(vector: Vector) -> float:
    """The two-norm, free of overflow and underflow."""
    return math.hypot(*(float(_leaf_norm(leaf)) for leaf in vector if leaf.size))


def add_multiple(vector: Vector, factor: float, other: Vector) -> Vector:
    """`vector + factor * other`, in the memory of `vector`, which must not be used again."""
    return [_leaf_add(x, float(factor), y) for x, y in zip(vector, other)]


def normalised(vector: Vector, avoid: Sequence[Vector] = ()) -> tuple[Vector, float]:
    """The direction and length of the part outside `avoid`, in the memory of `vector`."""
    for other in avoid:
        vector = add_multiple(vector, -inner(other, vector), other)
    length = length_of(vector)
    return [_leaf_divide(x, length or 1.0) for x in vector], length


def _widened(dtype: jnp.dtype) -> jnp.dtype:
    return jnp.promote_types(dtype, "float32")


@jax.jit
def _leaf_inner(left: Array, right: Array) -> Array:
    # XLA sums in a tree, which unlike its `dot` stays accurate over tens of millions of entries.
    return jnp.sum(left * right)


@jax.jit
def _leaf_norm(leaf: Array) -> Array:
    return norm(leaf.ravel())


@functools.partial(jax.jit, donate_argnums=0)
def _leaf_add(leaf: Array, factor: float, other: Array) -> Array:
    return leaf + factor * other


@functools.partial(jax.jit, donate_argnums=0)
def _leaf_divide(leaf: Array, divisor: float) -> Array:
    return leaf / divisor
