"""Reading a linear rule from an Optax optimizer, by running it on one coordinate.

Its memory has entries for each coordinate, as a momentum does. Its clock is the rest of its state,
such as a count of steps, and may not depend on weights or gradients.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from ..._core.polynomials import polynomial_degree
from ..._core.stepping import Slope, Stepper, is_noisy

ROUNDING = 1e-13  # A smaller coefficient could move nothing by 0.1% in 2^31 steps.
_TRIED_STEPS = 2**18  # A clock is tried on so many first steps, and as many spread over the run.


class Coefficients(NamedTuple):
    """One step, for the weights and for the bias.

    A coordinate is `z`: its weight and memory, less those of a start at `w*`; and then `w*` itself.
    A step adds `drift @ z + push * gradient`, and `score @ z` is the error of the scored weight.
    """

    drift: Float[Array, "parts n n"]
    push: Float[Array, "parts n"]
    score: Float[Array, "parts n"]


class LinearRule:
    """An optimizer in float64, on one stand-in for each parameter.

    The stand-ins and the state are one flat vector. With zero weights and memory, it is a clock.
    """

    def __init__(self, stepper: Stepper, parameters: PyTree) -> None:
        self._stepper, self._parameters = stepper, parameters
        leaves, model = jax.tree.flatten(parameters)
        ones = [jnp.ones((1,) * max(leaf.ndim, 1)) for leaf in leaves]
        self._first = first = self._begin(jax.tree.unflatten(model, ones))
        if is_noisy(first) or stepper.needs_loss(parameters) or stepper.cycles(parameters, first):
            raise refusal("draws noise, evaluates the loss, or takes different steps in turn")

        # An array is the memory of the parameter with which it grows. The clock's owner is -1.
        self._owners = jax.tree.map(lambda _: -1, first)
        for part in range(len(ones)):
            wide = [jnp.repeat(x, 1 + (i == part), -1) for i, x in enumerate(ones)]
            grown = jax.eval_shape(self._begin, jax.tree.unflatten(model, wide))
            self._owners = jax.tree.map(
                lambda a, b, i, p=part: i if a.size == b.size else p, first, grown, self._owners
            )
        flat, self._unravel = ravel_pytree(first)
        owners = np.repeat(jax.tree.leaves(self._owners), [x.size for x in jax.tree.leaves(first)])
        places = [np.flatnonzero(owners == part) for part in range(len(ones))]
        # For each part, this picks its `z` from the vector. Its last row, for `w*`, is empty.
        n = max(map(len, places)) + 1
        self._pick = np.stack([np.eye(n, len(own)) @ np.eye(len(flat))[own] for own in places])
        self.start, self.first_clock = self._pick @ flat, jnp.where(owners < 0, flat, 0)
        # The first step may differ from the others, as it does if it fills in a rate.
        self._second_clock = self.tick(self.first_clock)
        self.pace = self.tick(self._second_clock) - self._second_clock

    def tick(self, clock: Array) -> Array:
        """The clock one step later."""
        now = self._unravel(clock)
        return ravel_pytree(self._step(now, now[0], 0.0))[0]

    def coefficients(self, clock: Array) -> Coefficients:
        """Of the step that is taken at this clock."""

        def linear(z: Array, slope: Array) -> tuple:
            now = self._unravel(clock + z @ self._pick.sum(0))
            after = self._step(now, jax.tree.map(lambda x: jnp.full_like(x, slope), now[0]), 0.0)
            scored = ravel_pytree(self._stepper.evaluation_weights(*now))[0]
            return self._pick @ (ravel_pytree(after)[0] - ravel_pytree(now)[0]), scored

        (drift, push), (score, _) = jax.jacfwd(linear, (0, 1))(0 * self.start[0], 0.0)
        at_target = (drift * self.start[:, None]).sum(2)
        drift = drift.at[..., -1].set(jnp.where(jnp.abs(at_target) < ROUNDING, 0, at_target))
        return Coefficients(drift, push, score)

    def check_linear(self) -> None:
        """This reads the traced program, so no clip is too wide and no change comes too late."""
        is_memory = jax.tree.map(lambda owner: owner >= 0, self._owners)
        memory, clock = eqx.partition(self._first, is_memory)

        def part(index: int, memory: PyTree, gradient: PyTree, loss: Array) -> list[PyTree]:
            after = self._step(eqx.combine(memory, clock), gradient, loss)
            return [0.0, eqx.partition(after, is_memory)[index]]

        degrees = [polynomial_degree(eqx.Partial(part, i), memory, memory[0], 0.0) for i in (0, 1)]
        if degrees != [1, 0]:
            raise refusal("is not linear, as with Adam, Muon or clipping, or has a lax.cond")

    def acts_alike(self, steps: int) -> Bool[Array, ""]:
        """Whether each coordinate of the model follows its stand-in, at the start and 5 times."""
        (leaves, model), draw = jax.tree.flatten(self._parameters), np.random.default_rng(0).normal
        factors = [jnp.resize(draw(size=1009), leaf.shape) for leaf in leaves]
        whole = self._begin(jax.tree.unflatten(model, factors))

        def spread(small: PyTree) -> PyTree:
            def one(x: Array, owner: int, like: Array) -> Array:
                return x if owner < 0 else (x * factors[owner]).reshape(like.shape)

            return jax.tree.map(one, small, self._owners, whole)

        def agree(first: PyTree, second: PyTree, before: Array | float = 0.0) -> Array:
            # This leaves room for an optimizer that keeps its memory in float32.
            one, other = (ravel_pytree(tree)[0] - before for tree in (first, second))
            return jnp.allclose(one, other, 1e-5, ROUNDING, equal_nan=True)

        def at(time: Array) -> Array:
            z = 2 + jnp.cos(jnp.arange(self._pick.shape[1]))
            now = self._unravel(self._second_clock + time * self.pace + z @ self._pick.sum(0))
            expected, big = spread(self._step(now, self._first[0], 0.0)), spread(now)
            return agree(self._step(big, whole[0], 1.0), expected, ravel_pytree(big)[0])

        times = np.floor(np.linspace(0, max(steps - 2, 0), 5))
        return agree(whole, spread(self._first)) & jax.lax.map(at, times).all()

    def keeps_pace(self, steps: int) -> Bool[Array, ""]:
        """Whether each later step adds `pace` to the clock, which can then be set to any time."""
        index = jnp.arange(_TRIED_STEPS)
        times = jnp.append(jnp.minimum(index, steps), index * steps // (_TRIED_STEPS - 1))
        clocks = self._second_clock + times[:, None] * self.pace
        return jnp.allclose(jax.vmap(self.tick)(clocks), clocks + self.pace, 1e-14, 0)

    def _begin(self, weights: PyTree) -> tuple:
        # With a count in 32 bits, a schedule such as `1 - 1 / count` would be taken in float32.
        wide = {np.dtype("int32"): int, np.dtype("float32"): float}
        state = self._stepper.init(weights)
        return weights, jax.tree.map(lambda x: x.astype(wide.get(x.dtype, x.dtype)), state)

    def _step(self, now: tuple, gradient: PyTree, loss: Array | float) -> tuple:
        update, state = self._stepper.update(Slope(jnp.asarray(loss), gradient), *now)
        return jax.tree.map(jnp.add, now[0], update), state


def refusal(fault: str) -> ValueError:
    """The error for an optimizer with this fault."""
    return ValueError(f"Moments needs a linear optimizer, but this one {fault}. Use hf.Simulate().")
