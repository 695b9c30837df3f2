"""Observables of training: the Hessian's largest eigenvalue, and the distance to instability.

Near a point of training, one step of an optimizer is linear in small changes `dw` of the weights
and `ds` of its state. With the gradient taken inside the step,

    du = D dw + C ds,        ds' = B dw + A ds,        dw' = dw + du.

A change that is multiplied by `z` at each step sustains itself if

    M(z) = (D + C (z - A)^(-1) B) / (z - 1)

has the eigenvalue 1. `M` is proportional to the rate, so a real eigenvalue at `|z| = 1` is the rate
over the one at which that oscillation begins: the inverse of control theory's gain margin.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ..._core.jaxlib import in_turn
from ..._core.linalg import dot, norm, normalise
from ..._core.parameters import as_real, from_real, split_parameters
from ..._core.patterns import Selection
from ..._core.stepping import Slope, TrainingPoint
from .arnoldi import arnoldi, outermost_ritz_pairs
from .eigenvalues import Goal, with_basis
from .krylov import flatten

_SHARPNESS_TOLERANCE, _SHARPNESS_STEPS = 1e-3, 1000
_ACCEPTED = 0.02
"""The relative residual, and the gap between the two routes to `M(-1)`, that a margin may have."""
_RICHARDSON_STEPS = 10
_STATE_MODES = 8
"""An optimizer's response to a kick is taken to be a sum of at most this many geometric series."""
_FREQUENCIES = np.geomspace(3e-4, np.pi, 512)
"""Two momenta of 0.999 in series go unstable at 0.001."""


class Sharpness(eqx.Module):
    """An observable: the largest eigenvalue of the Hessian, to 0.1%, or NaN if unconverged.

    In `train` it is that of the objective, and in `evolve` that of the loss on the training
    samples. It takes about 25 to 50 products with the Hessian, and holds 25 vectors.

    Args:
        parameters: The leaves whose diagonal block is wanted, such as one layer's, given like
            `trainable` in `hf.train`. By default all that are trained.
    """

    parameters: Selection = eqx.field(static=True)

    def __init__(self, parameters: Selection = None) -> None:
        self.parameters = tuple(parameters) if isinstance(parameters, list) else parameters

    def __call__(self, model: PyTree, *, point: TrainingPoint) -> Float[Array, ""]:
        chosen, others = split_parameters(point.parameters, self.parameters, option="parameters")

        def loss(real: PyTree) -> Array:
            return point.loss(others(from_real(real, chosen)))

        with jax.default_matmul_precision("highest"):
            _, pull_back = jax.vjp(jax.grad(loss), as_real(chosen))
            hessian = flatten(lambda vector: pull_back(vector)[0], as_real(chosen))
            steps = jnp.asarray(_SHARPNESS_STEPS)
            goal = Goal(1, "largest", _SHARPNESS_TOLERANCE, steps, hessian.eps)
            found = with_basis(hessian, goal, jax.random.key(0))
        return jnp.where(found.status.ok, found.values[0], jnp.nan)


class StabilityMargin(eqx.Module):
    """An observable: the learning rate over the one at which the linearised step goes unstable.

    It is 1 at the edge of stability for any optimizer, since it linearises the optimizer's own
    update. For descent it is `rate * sharpness / 2`. It describes steps on the full batch.

    It is NaN where it is unconverged or undefined: for an update with no slope in the gradient,
    such as Lion's sign, and for an optimizer that cycles through different steps, as lookahead,
    `MultiSteps` and SAM outside its opaque mode do.
    """

    def __call__(self, model: PyTree, *, point: TrainingPoint) -> Float[Array, ""]:
        with jax.default_matmul_precision("highest"):
            step = _linearise(point)
            if point.stepper.cycles(point.parameters, point.optimizer_state):
                return jnp.full((), jnp.nan, step.dtype)
            return _margin(step)


class _LinearStep(NamedTuple):
    """One step, linearised, on flat vectors.

    Attributes:
        slope: Maps `dw` to the changes of the loss and of the gradient.
        optimizer: Maps those, `dw` and `ds` to `du` and `ds'`.
        state_sizes: Of the floating leaves of the state, which lie end to end in `ds`.
    """

    slope: Callable[[Array], tuple[Array, Array]]
    optimizer: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
    size: int
    state_sizes: list[int]
    dtype: jnp.dtype

    def kick(self, change: Array) -> tuple[Array, Array]:
        """`D dw` and `B dw`. This is the only call that multiplies by the Hessian."""
        at_rest = jnp.zeros(sum(self.state_sizes), self.dtype)
        return self.optimizer(*self.slope(change), change, at_rest)

    def coast(self, state: Array) -> tuple[Array, Array]:
        """`C ds` and `A ds`."""
        zero = jnp.zeros(self.size, self.dtype)
        return self.optimizer(zero[0], zero, zero, state)

    def period_two(self, change: Array) -> Array:
        """`M(-1) dw = -(D - C (I + A)^(-1) B) dw / 2`."""
        direct, drive = self.kick(change)

        # For moving averages the eigenvalues of `I + A` lie in [1, 2]. There Richardson's
        # iteration with the step 2/3 divides the error by three each time.
        def improve(_: Array, state: Array) -> Array:
            return state + 2 / 3 * (drive - state - self.coast(state)[1])

        state = jax.lax.fori_loop(0, _RICHARDSON_STEPS, improve, 2 / 3 * drive)
        return (self.coast(state)[0] - direct) / 2


def _linearise(point: TrainingPoint) -> _LinearStep:
    parameters = point.parameters
    floating, counters = eqx.partition(point.optimizer_state, eqx.is_inexact_array)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(as_real(parameters)))

    def flat(tree: PyTree) -> Array:
        return ravel_pytree(as_real(tree))[0].astype(dtype)

    def shaped(vector: Array, like: PyTree) -> PyTree:
        own, unravel = ravel_pytree(as_real(like))
        return from_real(unravel(vector.astype(own.dtype)), like)

    def loss(weights: Array) -> Array:
        return point.loss(shaped(weights, parameters))

    def update(value: Array, gradient: Array, weights: Array, state: Array) -> tuple[Array, Array]:
        slope = Slope(value, shaped(gradient, parameters), point.loss)
        before = eqx.combine(shaped(state, floating), counters)
        change, after = point.stepper.update(slope, shaped(weights, parameters), before)
        return flat(change), flat(eqx.filter(after, eqx.is_inexact_array))

    def gradient_and_value(weights: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(loss)(weights)
        return gradient, value.astype(dtype)

    # The Hessian is symmetric, so its product is a second reverse pass. A loss with a custom VJP
    # allows that, and no forward pass.
    weights, state = flat(parameters), flat(floating)
    gradient, pull_back, value = jax.vjp(gradient_and_value, weights, has_aux=True)

    def slope(change: Array) -> tuple[Array, Array]:
        return dot(gradient, change), pull_back(change)[0]

    # A weight whose gradient is always zero, such as a blank pixel's, has a second moment of zero,
    # where Adam's square root has no derivative. Just beside zero it gives no change, as it should.
    least = jnp.finfo(dtype).tiny ** 0.5
    state = jnp.where(jnp.abs(state) < least, least, state)
    optimizer = jax.linearize(update, value, gradient, weights, state)[1]
    sizes = [leaf.size for leaf in jax.tree.leaves(as_real(floating)) if leaf.size]
    return _LinearStep(slope, optimizer, weights.size, sizes, dtype)


def _margin(step: _LinearStep) -> Array:
    """The largest real eigenvalue of `M(z)` on the unit circle.

    Most optimizers go unstable with period two, at `z = -1`. The other periods are searched along
    the two outermost eigenvectors of `M(-1)`. The lowest is one of them because a delay turns the
    sign of `M(-1)`, so that the sharpest direction comes last.
    """
    start = jax.random.normal(jax.random.key(0), (step.size,), step.dtype)
    pairs = outermost_ritz_pairs(step.period_two, start)
    at_two, at_longer = jax.lax.map(lambda vector: _response(step, vector), pairs.vectors)
    margins = jnp.maximum(pairs.values, at_longer)
    best = jnp.argmax(margins)
    allowed = _ACCEPTED * jnp.abs(pairs.values[best])
    converged = pairs.residuals[best] <= allowed
    # The response reaches `M(-1)` without Richardson's iteration, so each checks the other.
    consistent = jnp.abs(at_two[best] - pairs.quotients[best]) <= allowed
    # Weight decay alone would give a sign-like optimizer a small margin that means nothing.
    zero, at_rest = jnp.zeros_like(start), jnp.zeros(sum(step.state_sizes), step.dtype)
    direct, drive = step.optimizer(zero[0], start, zero, at_rest)
    has_slope = direct.any() | step.coast(drive)[0].any() | (at_longer[best] > 0)
    return jnp.where(converged & consistent & has_slope, jnp.maximum(margins[best], 0), jnp.nan)


def _response(step: _LinearStep, vector: Array) -> tuple[Array, Array]:
    """`vector . M(z) vector` at `z = -1`, and its largest real value elsewhere on the circle.

    After one kick, the state moves in a space with one dimension for each of the optimizer's decay
    rates. A few steps of Arnoldi on `A` find it, and then every frequency costs next to nothing.
    """
    direct, drive = step.kick(vector)
    z = jnp.asarray(np.exp(1j * _FREQUENCIES), jnp.result_type(step.dtype, jnp.complex64))
    gain = jnp.full_like(z, dot(vector, direct))
    if step.state_sizes:
        # The leaves of a state differ in size by many orders, so each gets a unit of its own.
        leaves = jnp.split(drive, np.cumsum(step.state_sizes)[:-1])
        units = jnp.concatenate([jnp.full_like(leaf, norm(leaf)) for leaf in leaves])
        units = jnp.where(units > 0, units, jnp.where(units.any(), units.max(), 1))
        first, length = normalise(drive / units)

        def coast(state: Array) -> tuple[Array, Array]:
            update, after = step.coast(state * units)
            return after / units, dot(vector, update)

        small, outputs = arnoldi(coast, first, min(_STATE_MODES, len(drive)))
        identity = jnp.eye(len(small), dtype=z.dtype)

        def through_state(z: Array) -> Array:
            return dot(outputs, in_turn(jnp.linalg.solve, z * identity - small, identity[0]))

        gain += length * jax.vmap(through_state)(z)
    values = gain / (z - 1)
    # At the last frequency the value is real by symmetry, so the sign of its rounding is left out.
    low, high = values[:-2], values[1:-1]
    crosses = (low.imag > 0) != (high.imag > 0)
    crossings = low.real + (high - low).real * low.imag / (low - high).imag
    return values[-1].real, jnp.where(crosses, crossings, -jnp.inf).max()
