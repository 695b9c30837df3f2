"""Lanczos without a basis, for operators of which only a few vectors fit in memory.

A symmetric operator's Lanczos vectors obey `H q[k] = b[k-1] q[k-1] + a[k] q[k] + b[k] q[k+1]`, so
two of them give the next. In floating point they lose their orthogonality once an eigenvalue has
converged, and that eigenvalue then reappears (Paige, 1980). A quadrature rule does not mind, as the
copies share their weight. A search for an eigenvalue stops before that.

The loop runs on the host, and vectors are updated in place. For distilgpt2, one compiled loop took
five times as long to compile, and two more vectors.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.linalg import norm
from ..._core.programs import is_being_traced
from .traced import TracedOperator, widened

Vector = list[Array]
"""The leaves of a vector, in at least single precision."""

_WORKING_VECTORS = 8
"""Two for the recurrence, and six for a model, a product's own work and the compiled code."""


def has_room_for(basis: int, operator: TracedOperator, results: int, max_bytes: float) -> bool:
    """Whether to hold a basis of that many vectors. Refuse an operator that fits in neither way.

    `results` is the number of vectors that are returned.
    """
    each = sum(leaf.size * widened(leaf.dtype).itemsize for leaf in operator.leaves)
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
    operator: TracedOperator, key: PRNGKeyArray, avoid: Sequence[Vector] = ()
) -> Iterator[tuple[Vector, Tridiagonal]]:
    """Each Lanczos vector from a start of random signs, with the matrix up to and including it.

    All vectors are kept orthogonal to the orthonormal ones in `avoid`. Each is overwritten by the
    next step but one. The steps end only if an invariant subspace is found.
    """
    current = [
        jax.random.rademacher(jax.random.fold_in(key, index), leaf.shape, widened(leaf.dtype))
        for index, leaf in enumerate(operator.leaves)
    ]
    current = normalised(current, avoid)[0]
    previous = [jnp.zeros_like(leaf) for leaf in current]
    matrix, b, expected = Tridiagonal([], [], 0.0), 0.0, 0.0
    while True:
        rest, on_previous = product_less(operator, current, b, previous)
        is_second = len(matrix.diagonal) == 1
        asymmetry = abs(float(on_previous) - expected) if is_second else matrix.asymmetry
        a = float(_inner(current, rest))
        following, b = normalised(add_multiple(rest, -a, current), avoid)
        # This is `q[1] . H q[0]`, also where rounding leaves the two not quite orthogonal.
        expected = 0.0 if matrix.diagonal else b + a * float(_inner(following, current))
        matrix = Tridiagonal([*matrix.diagonal, a], [*matrix.couplings, b], asymmetry)
        yield current, matrix
        if not b > 0:
            return
        previous, current = current, following


def normalised(vector: Vector, avoid: Sequence[Vector] = ()) -> tuple[Vector, float]:
    """The direction and length of the part outside `avoid`, in the memory of `vector`."""
    for other in avoid:
        vector = add_multiple(vector, -float(_inner(other, vector)), other)
    vector, length = _unit(vector)
    return vector, float(length)


@functools.partial(jax.jit, donate_argnames="other")
def product_less(
    operator: TracedOperator, vector: Vector, factor: float, other: Vector
) -> tuple[Vector, Array]:
    """`H vector - factor * other` in the memory of `other`, and `other . H vector`."""
    image = jax.tree.leaves(operator.mv(operator.structure.unflatten(vector)))
    return [x - factor * y for x, y in zip(image, other)], _inner(image, other)


@functools.partial(jax.jit, donate_argnames="vector")
def add_multiple(vector: Vector, factor: float, other: Vector) -> Vector:
    """`vector + factor * other`, in the memory of `vector`, which must not be used again."""
    return [x + factor * y for x, y in zip(vector, other)]


@jax.jit
def _inner(left: Vector, right: Vector) -> Array:
    # XLA sums in a tree, which unlike its `dot` stays accurate over tens of millions of entries.
    return jnp.stack([jnp.sum(x * y) for x, y in zip(left, right)]).sum()


@functools.partial(jax.jit, donate_argnames="vector")
def _unit(vector: Vector) -> tuple[Vector, Array]:
    length = norm(jnp.stack([norm(leaf.ravel()) for leaf in vector if leaf.size]))
    return [leaf / jnp.where(length > 0, length, 1).astype(leaf.dtype) for leaf in vector], length
