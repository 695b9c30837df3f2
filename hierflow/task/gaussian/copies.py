"""The optimizer of a mean-field limit: one instance of the user's for each copy of `W`."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.jaxlib import factorising_in_turn
from ..._core.stepping import Slope, Stepper, is_noisy
from .reader import Reader


class Copies(eqx.Module):
    """A `Stepper` for parameters whose `W` is `[W_1 .. W_c]`, and which share one head.

    Each instance sees `W_i` and the head, which are the user's shapes and scales. Its state has the
    copies on axis 0.
    """

    stepper: Stepper
    reader: Reader
    count: int = eqx.field(static=True)

    def repeat(self, parameters: PyTree) -> PyTree:
        """The user's parameters, with `W` in every copy."""
        weights, head = self.reader.split(parameters)
        return self.reader.join(jnp.tile(weights, self.count), head)

    def pick(self, index: Array | int, tree: PyTree) -> PyTree:
        """One copy of the parameters, or of a tree like them."""
        weights, head = self._split(tree)
        return self.reader.join(weights[:, index], head)

    def init(self, parameters: PyTree, key: PRNGKeyArray) -> PyTree:
        """Every copy's columns get noise of their own."""
        first = self.pick(0, parameters)
        return jax.vmap(lambda key: self.stepper.init(first, key))(
            jax.random.split(key, self.count)
        )

    def update(self, slope: Slope, parameters: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """As in `Stepper`."""

        def one(own: PyTree, parameters: PyTree, gradient: PyTree) -> tuple[PyTree, PyTree]:
            return self.stepper.update(Slope(slope.value, gradient), parameters, own)

        return self._over_copies(one, state, parameters, slope.gradient)

    def evaluation_weights(self, parameters: PyTree, state: PyTree) -> PyTree:
        """As in `Stepper`."""

        def one(own: PyTree, parameters: PyTree) -> tuple[PyTree, None]:
            return self.stepper.evaluation_weights(parameters, own), None

        return self._over_copies(one, state, parameters)[0]

    def _over_copies(self, function: Callable, state: PyTree, *trees: PyTree) -> tuple:
        """`function(state, *trees)` of each copy. Its first result is like the parameters."""
        blocks, heads = zip(*map(self._split, trees))

        @factorising_in_turn
        def one(own: PyTree, blocks: tuple[Array, ...]) -> tuple[Array, PyTree, PyTree]:
            tree, rest = function(own, *map(self.reader.join, blocks, heads))
            return *self.reader.split(tree), rest

        weights, head, rest = jax.vmap(one, (0, 1), (1, 0, 0))(state, blocks)
        # The copies agree on the head up to their fluctuations, which a mean removes. But it would
        # also remove a noisy optimizer's noise, which the real head feels in full.
        if is_noisy(jax.tree.map(lambda leaf: leaf[0], state)):
            head = jax.tree.map(lambda leaf: leaf[0], head)
        else:
            head = jax.tree.map(lambda leaf: leaf.mean(0), head)
        return self.reader.join(weights.reshape(len(weights), -1), head), rest

    def _split(self, tree: PyTree) -> tuple[Array, PyTree]:
        weights, head = self.reader.split(tree)
        return weights.reshape(len(weights), self.count, -1), head
