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
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from ..._core.jaxlib import in_turn
from ..._core.linalg import dot, norm, normalise
from ..._core.parameters import as_real, from_real, split_parameters, value_and_gradient
from ..._core.patterns import Selection
from ..._core.stepping import Slope, TrainingPoint
from .arnoldi import rightmost_pair
from .eigenvalues import Goal, with_basis
from .krylov import Krylov, flatten

_SHARPNESS_TOLERANCE, _SHARPNESS_STEPS = 1e-3, 1000
_ACCEPTED = 0.02
"""The relative residual, and the gap between the two routes to `M(z)`, that a margin may have."""
_RICHARDSON_STEPS = 10
"""They leave an error of `3^-11`, far below what is accepted."""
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
    On a step that refreshes a preconditioner, as in SOAP, it is that of the next step.

    It is NaN where it is unconverged or undefined: for an update with no slope in the gradient,
    such as Lion's sign; for an optimizer that cycles through different steps, as lookahead,
    `MultiSteps` and SAM outside its opaque mode do; and where the Hessian couples two groups of
    weights whose rules go unstable with different periods.
    """

    def __call__(self, model: PyTree, *, point: TrainingPoint) -> Float[Array, ""]:
        with jax.default_matmul_precision("highest"):
            if point.stepper.cycles(point.parameters, point.optimizer_state):
                return jnp.full((), jnp.nan, _working_dtype(point.parameters))
            return _margin(_linearise(_past_refresh(point)))


def _past_refresh(point: TrainingPoint) -> TrainingPoint:
    """`point`, or the next one if this step rewrites a part of the state that the next does not.

    The margin asks what repeating a step would do, and a refresh is not repeated.
    """
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(point.optimizer_state))):
        return point

    def advance(before: tuple[PyTree, PyTree], _: None) -> tuple:
        parameters, state = before
        slope = Slope(*value_and_gradient(point.loss, parameters), point.loss)
        change, after = point.stepper.update(slope, parameters, state)
        old, new = (jax.tree.leaves(eqx.filter(s, eqx.is_inexact_array)) for s in (state, after))
        rewritten = jnp.stack([jnp.any(one != other) for one, other in zip(old, new)])
        return (optax.apply_updates(parameters, change), after), (before, rewritten)

    start = point.parameters, point.optimizer_state
    taken: tuple = jax.lax.scan(advance, start, length=2)[1]
    points, rewritten = taken
    is_refresh = jnp.any(rewritten[0] & ~rewritten[1])
    parameters, state = jax.tree.map(lambda leaf: leaf[is_refresh.astype(int)], points)
    return point._replace(parameters=parameters, optimizer_state=state)


def _working_dtype(parameters: PyTree) -> jnp.dtype:
    return jnp.result_type(jnp.float32, *jax.tree.leaves(as_real(parameters)))


class _LinearStep(NamedTuple):
    """One step, linearised, on flat vectors.

    Attributes:
        slope: Maps `dw` to the changes of the loss and of the gradient.
        optimizer: Maps those, `dw` and `ds` to `du` and `ds'`.
        sizes: Of the leaves of the weights, which lie end to end in `dw`.
        state_sizes: Of the floating leaves of the state, likewise.
    """

    slope: Callable[[Array], tuple[Array, Array]]
    optimizer: Callable[[Array, Array, Array, Array], tuple[Array, Array]]
    sizes: list[int]
    state_sizes: list[int]
    dtype: jnp.dtype

    def kick(self, change: Array) -> tuple[Array, Array]:
        """`D dw` and `B dw`. This is the only call that multiplies by the Hessian."""
        at_rest = jnp.zeros(sum(self.state_sizes), self.dtype)
        return self.optimizer(*self.slope(change), change, at_rest)

    def coast(self, state: Array) -> tuple[Array, Array]:
        """`C ds` and `A ds`."""
        zero = jnp.zeros(sum(self.sizes), self.dtype)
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
    dtype = _working_dtype(parameters)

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
    return _LinearStep(slope, optimizer, _sizes(parameters), _sizes(floating), dtype)


def _sizes(tree: PyTree) -> list[int]:
    return [leaf.size for leaf in jax.tree.leaves(as_real(tree)) if leaf.size]


def _leaves(vector: Array, sizes: list[int]) -> list[Array]:
    return jnp.split(vector, np.cumsum(sizes)[:-1], axis=-1)


class _Response(NamedTuple):
    """The updates that follow one kick: `direct + coordinates(z) @ updates`, at each frequency.

    After a kick, the state moves in a space with one dimension for each of the optimizer's decay
    rates. A few steps of Arnoldi on `A` find it, and then every frequency costs next to nothing.

    Attributes:
        updates: `C` times each basis vector of that space, scaled by the size of the kick.
        decay: `A` in that basis.
    """

    direct: Float[Array, " size"]
    updates: Float[Array, "modes size"]
    decay: Float[Array, "modes modes"]

    @classmethod
    def of(cls, step: _LinearStep, direct: Array, drive: Array) -> "_Response":
        modes = min(_STATE_MODES, len(drive))
        updates = jnp.zeros((max(modes, 1), len(direct)), step.dtype)
        if not modes:
            return cls(direct, updates, jnp.zeros((1, 1), step.dtype))
        # The leaves of a state differ in size by many orders, so each gets a unit of its own.
        leaves = _leaves(drive, step.state_sizes)
        units = jnp.concatenate([jnp.full_like(leaf, norm(leaf)) for leaf in leaves])
        units = jnp.where(units > 0, units, jnp.where(units.any(), units.max(), 1))
        first, length = normalise(drive / units)

        def coast(updates: Array, state: Array) -> tuple[Array, Array]:
            update, after = step.coast(state * units)
            return jnp.vstack([updates[1:], update]), after / units

        updates, krylov = Krylov.of(first[None], modes).scan(coast, updates, jax.random.key(1))
        return cls(direct, length * updates, krylov.projected[:modes])

    def at(self, frequency: Array) -> Array:
        """`M(z)` times the kick, at `z = exp(i frequency)`."""
        z = jnp.exp(1j * frequency)
        identity = jnp.eye(len(self.decay), dtype=z.dtype)
        coordinates = in_turn(jnp.linalg.solve, z * identity - self.decay, identity[0])
        return (self.direct + dot(coordinates, self.updates)) / (z - 1)


def _margin(step: _LinearStep) -> Array:
    """The largest real eigenvalue of `M(z)` on the unit circle, for a positive curvature.

    Most optimizers go unstable with period two, at `z = -1`. If one filters the gradient so that a
    longer period comes first, `M` there is a multiple of `M(-1)`. That factor is found for each
    leaf, since the leaves can have rules of their own.
    """
    start = jax.random.normal(jax.random.key(0), (sum(step.sizes),), step.dtype)
    zero, at_rest = jnp.zeros_like(start), jnp.zeros(sum(step.state_sizes), step.dtype)
    to_gradient = _Response.of(step, *step.optimizer(zero[0], start, zero, at_rest))
    frequencies, factors = _first_instability(to_gradient, start, step.sizes)

    def product(change: Array) -> Array:
        return factors * step.period_two(change)

    pair = rightmost_pair(product, start)
    # The response reaches `M(z)` without the factors and without Richardson's iteration. The two
    # routes part if the vector spreads over leaves that oscillate with different periods.
    frequency = frequencies[jnp.argmax(jnp.abs(pair.vector))]
    image = _Response.of(step, *step.kick(pair.vector)).at(frequency)
    misfit = jnp.maximum(pair.residual, norm(jnp.abs(image - product(pair.vector))))
    # Weight decay alone would give a sign-like optimizer a small margin that means nothing.
    has_slope = to_gradient.direct.any() | to_gradient.updates.any()
    is_sound = has_slope & (misfit <= _ACCEPTED * jnp.abs(pair.value))
    return jnp.where(is_sound, jnp.maximum(pair.value, 0), jnp.nan)


def _first_instability(response: _Response, kick: Array, sizes: list[int]) -> tuple[Array, Array]:
    """For each weight, the frequency at which its leaf first goes unstable, and `M(z) / M(-1)`.

    `response` follows a `kick` of the gradient, and so is that under a curvature of one. A negative
    curvature is left out: it is unstable at any rate. With it, the second moments of Adam would
    also seem to oscillate over thousands of steps, for which no linearisation holds.
    """

    def along_kick(updates: Array) -> Array:
        return jnp.stack([leaf.sum(-1) for leaf in _leaves(updates * kick, sizes)], axis=-1)

    by_leaf = _Response(along_kick(response.direct), along_kick(response.updates), response.decay)
    grid = jnp.asarray(_FREQUENCIES, kick.dtype)
    values = jax.vmap(by_leaf.at)(grid)
    # At the last frequency the value is real by symmetry, so the sign of its rounding is left out.
    low, high, at_two = values[:-2], values[1:-1], values[-1].real
    shares = low.imag / (low - high).imag
    crosses = (low.imag > 0) != (high.imag > 0)
    gains = jnp.where(crosses, low.real + shares * (high - low).real, 0)
    best, leaves = gains.argmax(0), np.arange(len(sizes))
    is_slower = gains.max(0) > jnp.maximum(at_two, 0)
    frequencies = grid[best] + shares[best, leaves] * jnp.diff(grid)[best]
    factors = gains.max(0) / at_two

    def spread(slower: Array, usual: float) -> Array:
        chosen = jnp.where(is_slower, slower, usual)
        return jnp.concatenate([jnp.full(size, each) for size, each in zip(sizes, chosen)])

    return spread(frequencies, np.pi), spread(factors, 1)
