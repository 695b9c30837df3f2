"""Gradients of any model on any data, by calling it on the samples as a plain loop would."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.checks import leading_size
from .._core.chunks import chunked_map, chunked_sum
from .._core.gaussian import weighted_mean, with_tails
from .._core.parameters import value_and_gradient
from .._core.random import take_rows
from ..dynamics.objectives import gaussian_inputs
from .data.base import Dataset, Examples, Held
from .method import Observables, Snapshot
from .observables import means_over
from .sources import AbstractSource, BatchGradient, RunProblem


class WholeModel(AbstractSource):
    """The model itself, on samples that exist as arrays.

    Attributes:
        test_samples: How many test examples a run draws, unless the data bring their own.
        chunk_size: The most examples whose activations are held at once.
        heavy_tails: Whether the loss grows so fast that rare Gaussian inputs may carry its mean.
    """

    test_samples: int = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)
    heavy_tails: bool = eqx.field(static=True)
    dense: bool = eqx.field(static=True, default=True, kw_only=True)
    reports_moments: ClassVar[bool] = False

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> Held:
        task = problem.task
        held = task.data.hold(task, problem.instance, key, self.test_samples)
        if not self.heavy_tails:
            return held
        # These inputs are stretched and labelled anew at each record, so they stay white.
        sizes = self.test_samples, task.dimension, task.noisy
        return held._replace(
            test=Examples(*gaussian_inputs(jax.random.fold_in(key, 2), *sizes, task.dtype))
        )

    def examples(self, problem: RunProblem, held: Held, key: PRNGKeyArray) -> Examples:
        return problem.task.data.training(problem.task, problem.instance, held, key)

    def gradient(
        self, problem: RunProblem, held: Held, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, Held]:
        data, examples = problem.task.data, self.examples(problem, held, key)
        batch = take_rows(examples, data.minibatch(key))
        size = leading_size("the batch", batch)

        def share(chunk: Examples) -> tuple[Array, PyTree]:
            return value_and_gradient(lambda p: problem.losses(p, chunk).sum() / size, parameters)

        loss, gradient = chunked_sum(share, batch, self.chunk_size)

        def describe(observables: Observables) -> Snapshot:
            def each(function: Callable, examples: Examples) -> PyTree:
                def on_chunk(chunk: Examples) -> PyTree:
                    return problem.apply(function, parameters, chunk)

                values = chunked_map(on_chunk, examples, self.chunk_size)
                return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1).astype(loss.dtype), values)

            # A user's data set may be far too large to score at every record.
            is_on_batch = isinstance(data, Dataset) or data.batch_size is None
            scored = batch if is_on_batch else examples
            train_loss = loss if is_on_batch else each(problem.task.score, scored).mean()
            found = {
                name: weighted_mean(each(mean.function, scored), None)
                for name, mean in means_over(observables, "training").items()
            }
            if (test := data.test(held)) is not None:
                weights = None
                if self.heavy_tails:
                    test, weights = _in_the_tails(problem, parameters, *test)
                found["test_loss"] = weighted_mean(each(problem.task.score, test), weights)
                for name, mean in means_over(observables, "test").items():
                    found[name] = weighted_mean(each(mean.function, test), weights)
            return Snapshot(None, None, None, train_loss, jnp.full_like(loss, jnp.inf), found)

        return BatchGradient(loss, gradient, describe), held


def _in_the_tails(
    problem: RunProblem, parameters: PyTree, white: Float[Array, "n d"], noise: Array
) -> tuple[Examples, Float[Array, " n"]]:
    """Weighted Gaussian examples that reach far out along whatever may read the input.

    That is the teacher's rows, and every row or column of the model that is as long as an input.
    """
    task, instance, d = problem.task, problem.instance, problem.task.dimension
    rows = [instance.frame]
    for leaf in jax.tree.leaves((parameters, instance.fixed)):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            axes = [axis for axis, size in enumerate(leaf.shape) if size == d]
            rows += [jnp.moveaxis(leaf, axis, -1).reshape(-1, d) for axis in axes]
    directions = jnp.vstack(rows, task.dtype) * task.data.scales(task.dtype)
    white, weights = with_tails(white.T, instance.basis, directions)
    return task.data.labelled(task, instance, white.T, noise), weights
