"""The rules of Shampoo and SOAP for one matrix, and the functions of their Kronecker factors.

Both keep moving averages of the factors `L = G G^T` and `R = G^T G`. They decompose them only every
few steps, and in between use what the last decomposition gave.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.jaxlib import in_turn
from .._core.linalg import dot, symmetric
from .._core.matrices import divided_differences
from .batching import symmetric_product

Matrix = Float[Array, "rows columns"]
Square = Float[Array, "side side"]
Sides = tuple[Square | None, Square | None]
"""One matrix for the rows and one for the columns. A side that is too long has `None`."""

_ROUNDINGS = 8
"""A product or a decomposition errs by about this many `eps` of its largest entry."""


class MatrixState(NamedTuple):
    """What is kept for one matrix. In an optimizer's state, each array has a leading stack axis.

    Attributes:
        momentum: The moving average of `G`.
        squares: The moving average of the squared entries of `G`; for SOAP, in the eigenbases.
        factors: The moving averages of `G G^T` and `G^T G`.
        held: From the last refresh: the inverse roots for Shampoo, the eigenbases for SOAP.
    """

    momentum: Matrix
    squares: Matrix
    factors: Sides
    held: Sides


class AbstractKroneckerRule(eqx.Module):
    """The moving averages that both rules keep. `steps` counts the gradients in them."""

    momentum: ArrayLike
    b2: ArrayLike
    eps: ArrayLike

    def absorb(self, state: MatrixState, gradient: Matrix) -> MatrixState:
        """Add a gradient to the momentum and to the factors."""
        left, right = (
            None if factor is None else _average(factor, symmetric_product(side, side), self.b2)
            for factor, side in zip(state.factors, (gradient, gradient.T))
        )
        momentum = _average(state.momentum, gradient, self.momentum)
        return state._replace(momentum=momentum, factors=(left, right))

    @abc.abstractmethod
    def decompose(self, factors: Sides, steps: Array, stored: np.dtype) -> Sides:
        """What is held until the next refresh. The gradients were rounded to the dtype `stored`."""

    @abc.abstractmethod
    def direction(
        self, state: MatrixState, gradient: Matrix, steps: Array, stored: np.dtype
    ) -> tuple[Matrix, MatrixState]:
        """The step per unit of learning rate, and the state with `gradient` in its squares."""

    def _adam(self, momentum: Matrix, squares: Matrix, steps: Array) -> Matrix:
        """Adam's direction."""
        size = _safe_sqrt(_unbiased(squares, self.b2, steps)) + jnp.asarray(self.eps, squares.dtype)
        return _unbiased(momentum, self.momentum, steps) / size


class ShampooRule(AbstractKroneckerRule):
    """`L^(-1/4) M R^(-1/4)` for the momentum `M`. `shampoo` documents the fields."""

    damping: ArrayLike
    graft: bool = eqx.field(static=True)

    def decompose(self, factors: Sides, steps: Array, stored: np.dtype) -> Sides:
        present = [factor for factor in factors if factor is not None]
        if not present:
            return factors
        # The powers add up to -1/2, as in full-matrix AdaGrad, also if only one side has a factor.
        dtype = present[0].dtype
        power = jnp.asarray(-0.5 / len(present), dtype)
        rounding = max(_ROUNDINGS * float(jnp.finfo(dtype).eps), float(jnp.finfo(stored).eps) ** 2)
        floor = jnp.maximum(jnp.asarray(self.damping, dtype), rounding)

        def root(factor: Square) -> Square:
            return _floored_power(_unbiased(factor, self.b2, steps), power, floor)

        return jax.tree.map(root, factors)

    def direction(
        self, state: MatrixState, gradient: Matrix, steps: Array, stored: np.dtype
    ) -> tuple[Matrix, MatrixState]:
        step = _sandwich(state.held, _unbiased(state.momentum, self.momentum, steps))
        if not self.graft:
            return step, state
        squares = _average(state.squares, gradient**2, self.b2)
        wanted = _safe_sqrt(jnp.sum(self._adam(state.momentum, squares, steps) ** 2))
        length = _safe_sqrt(jnp.sum(step**2))
        return step * (wanted / jnp.where(length == 0, 1, length)), state._replace(squares=squares)


class SoapRule(AbstractKroneckerRule):
    """Adam in the eigenbases of the two factors."""

    def decompose(self, factors: Sides, steps: Array, stored: np.dtype) -> Sides:
        return jax.tree.map(_eigenbasis, factors)

    def direction(
        self, state: MatrixState, gradient: Matrix, steps: Array, stored: np.dtype
    ) -> tuple[Matrix, MatrixState]:
        # The eigenvalues are sorted, so an entry of `squares` keeps its rank through a refresh.
        inverses = jax.tree.map(jnp.transpose, state.held)
        squares = _average(state.squares, _sandwich(inverses, gradient) ** 2, self.b2)
        momentum = _sandwich(inverses, state.momentum)
        # A gradient of low rank has zeros in most of its eigenbasis, and Adam would raise their
        # rounding to full steps. They are set to zero, but keep their slope.
        rounding = _rounding(_unbiased(squares, self.b2, steps), stored)
        negligible = jnp.abs(_unbiased(momentum, self.momentum, steps)) <= rounding
        momentum -= jax.lax.stop_gradient(jnp.where(negligible, momentum, 0))
        step = _sandwich(state.held, self._adam(momentum, squares, steps))
        return step, state._replace(squares=squares)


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


def _rounding(squares: Matrix, stored: np.dtype) -> Float[Array, ""]:
    """The error of an entry of a rotated gradient, from the mean squares of those entries.

    The rotation errs relative to the largest entry, and the storage of a half-precision gradient
    relative to a typical one.
    """
    squares = jax.lax.stop_gradient(squares)
    of_rotation = _ROUNDINGS * jnp.finfo(squares.dtype).eps * jnp.sqrt(squares.max())
    return jnp.maximum(of_rotation, float(jnp.finfo(stored).eps) * jnp.sqrt(squares.mean()))


def _floored_spectrum(factor: Square, power: Array, floor: Array) -> tuple[Array, ...]:
    """The eigenvalues and vectors, the power of each floored value, and which exceed the floor."""
    values, vectors = in_turn(jnp.linalg.eigh, factor)
    # A factor that is zero has seen no gradient yet, and becomes the identity.
    lowest = jnp.where(values[-1] <= 0, 1, floor * values[-1])
    lowest = jnp.maximum(lowest, jnp.finfo(factor.dtype).tiny)
    return values, vectors, jnp.maximum(values, lowest) ** power, values > lowest


@jax.custom_jvp
def _floored_power(factor: Square, power: Array, floor: Array) -> Square:
    """`factor^power`, after raising its eigenvalues to `floor` times the largest."""
    _, vectors, mapped, _ = _floored_spectrum(factor, power, floor)
    return dot(vectors * mapped, vectors.T)


@_floored_power.defjvp
def _floored_power_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    """By divided differences (Daleckii and Krein), which are finite at repeated eigenvalues."""
    (_, power, floor), (d_factor, _, d_floor) = primals, tangents
    values, vectors, mapped, above = _floored_spectrum(*primals)
    rotated = dot(vectors.T, dot(d_factor, vectors))
    change = divided_differences(values, mapped, power, above) * rotated
    # The floor moves with the largest eigenvalue.
    of_floor = d_floor / floor + rotated[-1, -1] / jnp.where(above[-1], values[-1], jnp.inf)
    change += jnp.diag(jnp.where(above, 0, power * mapped * of_floor))
    return dot(vectors * mapped, vectors.T), dot(vectors, dot(change, vectors.T))


@jax.custom_jvp
def _eigenbasis(factor: Square) -> Square:
    """The eigenvectors as columns, by rising eigenvalue."""
    return in_turn(jnp.linalg.eigh, factor)[1]


@_eigenbasis.defjvp
def _eigenbasis_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    """First-order perturbation theory. Vectors of one eigenvalue do not turn into each other."""
    values, vectors = in_turn(jnp.linalg.eigh, primals[0])
    gaps = values - values[:, None]
    distinct = jnp.abs(gaps) > _ROUNDINGS * jnp.finfo(values.dtype).eps * values[-1]
    inverse_gaps = jnp.where(distinct, 1 / jnp.where(distinct, gaps, 1), 0)
    rotated = dot(vectors.T, dot(symmetric(tangents[0]), vectors))
    return vectors, dot(vectors, inverse_gaps * rotated)
