"""The rules of Shampoo and SOAP for one matrix, and the functions of their Kronecker factors.

Both keep moving averages of the factors `L = G G^T` and `R = G^T G`. They decompose them only every
few steps, and in between use what the last decomposition gave.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jaxtyping import Array, ArrayLike, PyTree

from .._core.jaxlib import in_turn
from .._core.linalg import dot, symmetric
from .._core.matrices import turning_row_basis
from .._core.trees import select
from .batching import symmetric_product
from .factorise import Matrix
from .gram import ROUNDINGS, Square, floored_power

Sides = tuple[Square | None, Square | None]
"""One matrix for the rows and one for the columns. A side that is too long has `None`."""


class MatrixState(NamedTuple):
    """What is kept for one matrix, or in an optimizer's state for all leaves.

    Attributes:
        momentum: The moving average of `G`.
        squares: The moving average of the squared entries of `G`; for SOAP, in the eigenbases.
        factors: The moving averages of `G G^T` and `G^T G`.
        held: From the last refresh: the inverse roots for Shampoo, and the eigenvectors as rows for
            SOAP. They are zero until there has been a gradient that is not.
    """

    momentum: PyTree
    squares: PyTree
    factors: PyTree
    held: PyTree


Step = tuple[Array, MatrixState]
"""The step per unit of rate, and the next state."""


class AbstractKroneckerRule(eqx.Module):
    """The moving averages that both rules keep. `steps` counts the gradients, this one included."""

    momentum: ArrayLike
    b2: ArrayLike
    eps: ArrayLike

    @abc.abstractmethod
    def direction(self, state: MatrixState, gradient: Matrix, steps: Array, is_due: Array) -> Step:
        """The step of a matrix. `is_due` asks for a refresh."""

    def adam(self, state: MatrixState, gradient: Array, steps: Array) -> Step:
        """As `direction`, for a leaf that has no factors."""
        state = self._absorb(state, gradient)
        state = state._replace(squares=self._with_square(state.squares, gradient))
        return self._quotient(state.momentum, state.squares, steps), state

    def _absorb(self, state: MatrixState, gradient: Matrix) -> MatrixState:
        """Add a gradient to the momentum and to the factors."""
        left, right = (
            None if factor is None else _average(factor, symmetric_product(side, side), self.b2)
            for factor, side in zip(state.factors, (gradient, gradient.T))
        )
        momentum = _average(state.momentum, gradient, self.momentum)
        return state._replace(momentum=momentum, factors=(left, right))

    def _with_square(self, squares: Array, gradient: Array) -> Array:
        return _average(squares, gradient * gradient.conj(), self.b2)

    def _quotient(self, momentum: Array, squares: Array, steps: Array) -> Array:
        """Adam's direction, from its two moments."""
        size = _safe_sqrt(_unbiased(squares, self.b2, steps)) + jnp.asarray(self.eps, squares.dtype)
        return _unbiased(momentum, self.momentum, steps) / size


class ShampooRule(AbstractKroneckerRule):
    """`L^(-1/4) M R^(-1/4)` for the momentum `M`. `shampoo` documents the fields."""

    damping: ArrayLike
    graft: bool = eqx.field(static=True)

    def direction(self, state: MatrixState, gradient: Matrix, steps: Array, is_due: Array) -> Step:
        state = self._absorb(state, gradient)
        is_due |= _is_first(state.held, gradient)
        held = _if_due(is_due, lambda: self._roots(state.factors, steps), state.held)
        step = _sandwich(held, _unbiased(state.momentum, self.momentum, steps))
        if not self.graft:
            return step, state._replace(held=held)
        squares = self._with_square(state.squares, gradient)
        wanted = _safe_sqrt(jnp.sum(self._quotient(state.momentum, squares, steps) ** 2))
        length = _safe_sqrt(jnp.sum(step**2))
        step *= wanted / jnp.where(length == 0, 1, length)
        return step, state._replace(squares=squares, held=held)

    def _roots(self, factors: Sides, steps: Array) -> Sides:
        def root(factor: Square) -> Square:
            # The powers add up to -1/2, as in full-matrix AdaGrad, also if only one side has one.
            power = jnp.asarray(-0.5 / len(jax.tree.leaves(factors)), factor.dtype)
            floor, mean = jnp.asarray(self.damping, power.dtype), _unbiased(factor, self.b2, steps)
            relative, values, _ = floored_power(mean, power, floor, 0.0, jnp.linalg.eigh)
            # A factor that is zero has seen no gradient, and its root stays unset.
            is_zero = values[-1] <= 0
            return jnp.where(is_zero, 0, relative * jnp.where(is_zero, 1, values[-1]) ** power)

        return jax.tree.map(root, factors)


class SoapRule(AbstractKroneckerRule):
    """Adam in the eigenbases of the two factors: Algorithms 3 and 4 of Vyas et al."""

    def direction(self, state: MatrixState, gradient: Matrix, steps: Array, is_due: Array) -> Step:
        # The paper refreshes at the end of a step. The start of the next one is the same thing.
        is_due &= ~_is_unset(state.held)
        bases, squares = _if_due(is_due, lambda: _refreshed(state), (state.held, state.squares))
        state, is_first = self._absorb(state, gradient), _is_first(bases, gradient)
        bases = _if_due(is_first, lambda: jax.tree.map(_eigenbasis, state.factors), bases)
        rotated, momentum = _sandwich(bases, gradient), _sandwich(bases, state.momentum)
        if bases[1] is not None:
            # Both bases of the first step are this gradient's singular vectors, so each row has one
            # entry. The others are rounding, which in float32 Adam would raise to full steps.
            sizes = jnp.abs(rotated)
            momentum = jnp.where(is_first & (sizes < sizes.max(1, keepdims=True)), 0, momentum)
        squares = self._with_square(squares, rotated)
        inverses = jax.tree.map(jnp.transpose, bases)
        step = _sandwich(inverses, self._quotient(momentum, squares, steps))
        return step, state._replace(squares=squares, held=bases)


def _refreshed(state: MatrixState) -> tuple[Sides, Matrix]:
    """SOAP's bases after one step of the power method, and its second moments in their order."""
    bases, squares = list(state.held), state.squares
    for axis, (factor, basis) in enumerate(zip(state.factors, state.held)):
        if factor is not None:
            images = dot(basis, factor)
            # QR lets each vector turn only away from those before it, so the largest must lead.
            order = jnp.argsort(jnp.sum(images * basis, axis=1), descending=True)
            bases[axis] = turning_row_basis(images[order])[1]
            squares = jnp.take(squares, order, axis)
    return (bases[0], bases[1]), squares


def _if_due(is_due: Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """Under `vmap`, a branch on each matrix's own flag would compute both sides at every step.

    "Some matrix is due" is one value for the whole batch, so this branch is really skipped.
    """
    return jax.lax.cond(
        unvmap_any(is_due), lambda: select(is_due, compute(), otherwise), lambda: otherwise
    )


def _is_unset(held: Sides) -> Array:
    """A root or a basis that has been computed has no row of zeros, so one row tells."""
    return jnp.asarray(False) if held[0] is None else ~jnp.any(held[0][0])


def _is_first(held: Sides, gradient: Matrix) -> Array:
    """Whether this is the first gradient that is not zero. Behind a zero layer it comes late."""
    return _is_unset(held) & jnp.any(gradient)


def _average(old: Array, new: Array, decay: ArrayLike) -> Array:
    decay = jnp.asarray(decay, old.dtype)
    return decay * old + (1 - decay) * new


def _unbiased(average: Array, decay: ArrayLike, steps: Array) -> Array:
    """A moving average that began at zero, divided by the weight that it has gathered."""
    return average / (1 - jnp.asarray(decay, average.dtype) ** steps.astype(average.dtype))


def _sandwich(sides: Sides, matrix: Matrix) -> Matrix:
    """`left @ matrix @ right.T`, where `None` is the identity."""
    left, right = sides
    matrix = matrix if left is None else dot(left, matrix)
    return matrix if right is None else dot(matrix, right.T)


def _safe_sqrt(value: Array) -> Array:
    """The root, with slope zero at zero: a weight whose gradient is always zero does not move."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


@jax.custom_jvp
def _eigenbasis(factor: Square) -> Square:
    """The eigenvectors as rows, by falling eigenvalue."""
    return in_turn(jnp.linalg.eigh, factor)[1].T[::-1]


@_eigenbasis.defjvp
def _eigenbasis_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    """First-order perturbation theory. Vectors of one eigenvalue do not turn into each other."""
    values, vectors = in_turn(jnp.linalg.eigh, primals[0])
    gaps = values - values[:, None]
    distinct = jnp.abs(gaps) > ROUNDINGS * jnp.finfo(values.dtype).eps * values[-1]
    inverse_gaps = jnp.where(distinct, 1 / jnp.where(distinct, gaps, 1), 0)
    rotated = dot(vectors.T, dot(symmetric(tangents[0]), vectors))
    return vectors.T[::-1], dot(vectors, inverse_gaps * rotated).T[::-1]
