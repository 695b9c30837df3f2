"""The engine's view of data: something that gives each step's gradient and describes the model."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.gaussian import normals
from .._core.random import take_rows
from .._core.stepping import Loss
from .data.base import Examples
from .method import Observables, Snapshot
from .task import Instance, Task


class RunProblem(NamedTuple):
    """One run's problem. In a mean-field limit, `W` holds `copies` blocks of `d` columns."""

    task: Task
    instance: Instance
    copies: int

    @property
    def samples(self) -> int:
        """The number of samples of all copies together."""
        return self.copies * (self.task.data.samples or 0)

    def losses(self, parameters: PyTree, examples: Examples) -> Float[Array, " n"]:
        """The loss of each example, from the whole model."""
        return self.apply(self.task.score, parameters, examples)

    def apply(self, function: Callable, parameters: PyTree, examples: Examples) -> PyTree:
        """`function(output, label)` of each example."""
        rebuild = self.task.rebuild_of(self.instance.fixed)
        # Flax NNX wants its variables made under the transformation that uses them.
        return jax.vmap(lambda x, y: function(rebuild(parameters)(x), y))(*examples)

    # The rest is for a model that reads its input only as `h = W x`.

    def loss(self, head: PyTree, h: Array, z: Array, noise: Array) -> Array:
        """The loss of one sample."""
        return self.task.sample_loss(self.instance.fixed, head, h, z, noise)

    @property
    def basis(self) -> Float[Array, "k copies*d"]:
        """The teacher's orthonormal rows, repeated over the copies."""
        return jnp.tile(self.instance.basis, self.copies) / self.copies**0.5

    def white(self, parameters: PyTree) -> tuple[Float[Array, "m copies*d"], PyTree]:
        """The weights of all copies as they act on standard normal inputs, and the head."""
        weights, head = self.task.reader.split(parameters)
        return weights * (self._scales() / self.copies**0.5), head

    def gradient_of(self, of_white: Float[Array, "m copies*d"], of_head: PyTree) -> PyTree:
        """The gradient that the optimizer gets. Each copy's block has the size of the user's."""
        return self.task.reader.join(of_white * (self._scales() * self.copies**0.5), of_head)

    def label_noise(self, key: PRNGKeyArray) -> Float[Array, "noisy n"]:
        """Standard normals for each sample, if the labels are noisy."""
        return normals(key, (self.task.noisy, self.samples), self.task.dtype)

    def minibatch_weights(self, key: PRNGKeyArray) -> Float[Array, " n"] | None:
        """One weight per sample, of mean one, that picks a step's minibatch. `None` takes all."""
        chosen = self.task.data.minibatch(key, self.copies)
        if chosen is None:
            return None
        return jnp.zeros(self.samples, self.task.dtype).at[chosen].set(self.samples / len(chosen))

    def _scales(self) -> Float[Array, " copies*d"] | float:
        scales = self.task.data.scales(self.task.dtype)
        return scales if isinstance(scales, float) else jnp.tile(scales, self.copies)


class BatchGradient(NamedTuple):
    """The loss that a step descends, and its gradient in the parameters.

    Attributes:
        describe: The snapshot of these parameters, with those of the observables that are means
            over samples. It is called only at a recorded step.
    """

    loss: Float[Array, ""]
    gradient: PyTree
    describe: Callable[[Observables], Snapshot]


class AbstractSource(eqx.Module):
    """A way to get gradients. `held` is what it keeps for one run, and `key` is a step's.

    Attributes:
        dense: Whether the samples exist as arrays, so that asking about them changes nothing.
        reports_moments: Whether snapshots hold the first layer's moments, from which `Measure`
            computes the test loss. Otherwise they hold the test loss itself.
    """

    dense: eqx.AbstractVar[bool]
    reports_moments: eqx.AbstractClassVar[bool]

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> PyTree:
        """The arrays that last from step to step."""
        return None

    @abc.abstractmethod
    def gradient(
        self, problem: RunProblem, held: PyTree, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, PyTree]:
        """The gradient of one step, and what `begin` gave, brought up to date."""

    @abc.abstractmethod
    def examples(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray) -> Examples:
        """The training samples of one copy, before a minibatch is picked from them."""

    def loss(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray, *, whole: bool) -> Loss:
        """As a function of any parameters, on all training samples or on the step's minibatch."""

        def mean_loss(parameters: PyTree) -> Array:
            rows = None if whole else problem.task.data.minibatch(key)
            examples = take_rows(self.examples(problem, held, key), rows)
            return problem.losses(parameters, examples).mean()

        return mean_loss
