"""One step of training, as `train` and `evolve` both take it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from .._core.parameters import Changes, changed
from .._core.stepping import Slope, Stepper
from .._core.trees import fold_into_keys


class Position(NamedTuple):
    """All that a step changes.

    Attributes:
        parameters: Those at which the gradient is taken.
        fixed: The model's other arrays, such as batch statistics and counters.
    """

    parameters: PyTree
    fixed: PyTree
    optimizer_state: PyTree

    @classmethod
    def first(
        cls, stepper: Stepper, parameters: PyTree, fixed: PyTree, key: PRNGKeyArray | None
    ) -> "Position":
        """With a key, the optimizer's noise and Flax NNX's dropout are the run's own."""
        if key is not None:
            fixed = fold_into_keys(fixed, jax.random.fold_in(key, 1))
        return cls(parameters, fixed, stepper.init(parameters, key))

    def descend(
        self, stepper: Stepper, slope: Slope, changes: Changes, moves: Bool[Array, ""]
    ) -> tuple[PyTree, "Position"]:
        """The update, and the next position, which is this one unless the run `moves`."""
        update, after = stepper.update(slope, self.parameters, self.optimizer_state)
        parameters, fixed = (changed(tree, changes) for tree in (self.parameters, self.fixed))
        following = Position(optax.apply_updates(parameters, update), fixed, after)

        def choose(new: Array, old: Array) -> Array:
            return old if new is old else jnp.where(moves, new, old)  # Frozen weights cost nothing.

        return update, jax.tree.map(choose, following, self)
