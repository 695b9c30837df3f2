"""The engine's view of data: something that gives each step's gradient and describes the model."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.gaussian import normals
from .._core.parameters import Changes
from .._core.random import take_rows
from .._core.stepping import Loss
from ..dynamics.calling import Observables
from ..dynamics.engine.process import Records
from .data.base import Examples
from .gaussian.batches import Readout
from .task import Instance, Task

_DROPOUT = 2**31 + 1
"""Folded into a step's key for the model. The data have the key itself."""


class RunProblem(NamedTuple):
    """One run's problem at one step. In a mean-field limit, `W` holds `copies` blocks of columns.

    Attributes:
        run_key: Fixes the order of the run's epochs.
    """

    task: Task
    instance: Instance
    copies: int
    step: Any = 0
    run_key: Any = None

    @property
    def data(self) -> Any:
        """The task's data in the run's frame."""
        return self.task.data.in_frame(self.instance.frame)

    def apply(
        self, function: Callable, parameters: PyTree, examples: Examples, key: PRNGKeyArray | None
    ) -> tuple[PyTree, Changes]:
        """`function(output, label)` of each example. With the step's key, in training mode."""
        if key is not None and self.task.call.special:
            key = jax.random.fold_in(key, _DROPOUT)
        outputs, changes = self.task.outputs(parameters, self.instance.fixed, examples[0], key)
        return jax.vmap(function)(outputs, examples[1]), changes

    # The rest is for a model that reads its input only as `h = W x`.

    @property
    def samples(self) -> int:
        """The number of samples of all copies together."""
        return self.copies * (self.task.data.samples or 0)

    def rows(self, key: PRNGKeyArray) -> Array | None:
        """Those of the step's minibatch among them, or `None` for all."""
        return self.task.data.rows(self.run_key, self.step, key, self.copies)

    def readout(self, head: PyTree) -> Readout:
        """The run's model behind its first layer."""
        return Readout(self.task, self.instance.fixed, head)

    @property
    def basis(self) -> Float[Array, "k copies*d"]:
        """The teacher's orthonormal rows, repeated over the copies."""
        return jnp.tile(self.instance.frame.basis, self.copies) / self.copies**0.5

    def white(self, parameters: PyTree) -> tuple[Float[Array, "m copies*d"], PyTree]:
        """The weights of all copies as they act on standard normal inputs, and the head."""
        weights, head = self.task.data.reader.split(parameters)
        return weights * (self._scales() / self.copies**0.5), head

    def gradient_of(self, of_white: Float[Array, "m copies*d"], of_head: PyTree) -> PyTree:
        """The gradient that the optimizer gets. Each copy's block has the size of the user's."""
        return self.task.data.reader.join(of_white * (self._scales() * self.copies**0.5), of_head)

    def label_noise(self, key: PRNGKeyArray) -> Float[Array, "noisy n"]:
        """Standard normals for each sample, if the labels are noisy."""
        return normals(key, (self.task.data.noisy, self.samples), self.task.dtype)

    def minibatch_weights(self, key: PRNGKeyArray) -> Float[Array, " n"] | None:
        """One weight per sample, of mean one, that picks a step's minibatch. `None` takes all."""
        chosen = self.rows(key)
        if chosen is None:
            return None
        return jnp.zeros(self.samples, self.task.dtype).at[chosen].set(self.samples / len(chosen))

    def _scales(self) -> Float[Array, " copies*d"] | float:
        scales = self.task.data.scales
        return scales if isinstance(scales, float) else jnp.tile(scales, self.copies)


class BatchGradient(NamedTuple):
    """The loss that a step descends, and its gradient in the parameters.

    Attributes:
        describe: The records of these parameters, with those of the observables that are means
            over samples. It is called only at a recorded step.
        changes: What the model's call has changed, such as its running statistics.
    """

    loss: Float[Array, ""]
    gradient: PyTree
    describe: Callable[[Observables], Records]
    changes: Changes = {}


class AbstractSource(eqx.Module):
    """A way to get gradients. `held` is what it keeps for one run, and `key` is a step's.

    Attributes:
        dense: Whether the samples exist as arrays, so that asking about them changes nothing.
        reports_moments: Whether records hold the first layer's moments, from which `Measure`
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

    def batch(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray) -> Examples:
        """The step's minibatch."""
        return take_rows(self.examples(problem, held, key), problem.rows(key))

    def loss(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray, *, whole: bool) -> Loss:
        """As a function of any parameters, on all training samples or on the step's minibatch."""

        def mean_loss(parameters: PyTree) -> Array:
            examples = (self.examples if whole else self.batch)(problem, held, key)
            return problem.apply(problem.task.score, parameters, examples, key)[0].mean()

        return mean_loss
