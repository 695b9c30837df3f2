"""Gradients of any model on any data, by calling it on the samples as a plain loop would."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._core.checks import leading_size
from .._core.chunks import chunked_map, chunked_sum
from .._core.gaussian import weighted_mean
from .._core.parameters import Changes, ascent
from .._core.tracing import trace
from ..dynamics.calling import Observables
from ..dynamics.engine.footprint import footprint
from ..dynamics.engine.process import Records
from .data.base import Examples
from .observables import means_over
from .sources import AbstractSource, BatchGradient, RunProblem
from .task import Task

_MOST_ACTIVATIONS = 2**26
"""Larger batches are taken in chunks, which bounds the memory at a small cost in time."""


class WholeModel(AbstractSource):
    """The model itself, on samples that exist as arrays.

    Attributes:
        test_samples: How many test examples a run draws, unless the data bring their own.
        chunk_size: The most examples whose activations are held at once.
        unroll: Whether chunks follow each other without a loop, in which convolutions are slow.
    """

    test_samples: int = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)
    unroll: bool = eqx.field(static=True)
    dense: bool = eqx.field(static=True, default=True, kw_only=True)
    reports_moments: ClassVar[bool] = False

    @classmethod
    def of(cls, task: Task, test_samples: int) -> "WholeModel":
        """With chunks that suit the task's model."""
        activations, convolves = activations_of(task)
        return cls(test_samples, max(1, int(_MOST_ACTIVATIONS / activations)), convolves)

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> PyTree:
        return problem.data.begin(key, self.test_samples)

    def examples(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray) -> Examples:
        return Examples(*problem.data.training_samples(held, problem.step, key))

    def batch(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray) -> Examples:
        return Examples(*problem.data.batch(held, problem.step, key))

    def gradient(
        self, problem: RunProblem, held: PyTree, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, PyTree]:
        task, batch = problem.task, self.batch(problem, held, key)
        size = leading_size("the batch", batch)
        # BatchNorm's statistics are those of the whole batch, so training cannot cut it.
        training_chunk = None if task.call.special else self.chunk_size

        def share(parameters: PyTree, chunk: Examples) -> tuple[Array, Changes]:
            losses, changes = problem.apply(task.score, parameters, chunk, key)
            return losses.sum() / size, changes

        def on_chunk(chunk: Examples) -> tuple:
            return jax.value_and_grad(share, has_aux=True)(parameters, chunk)

        (loss, changes), gradient = chunked_sum(on_chunk, batch, training_chunk, unroll=self.unroll)

        def means(functions: dict, examples: Examples, weights: Any, training: bool) -> Records:
            def each(output: PyTree, label: PyTree) -> Records:
                return {name: function(output, label) for name, function in functions.items()}

            def on_chunk(chunk: Examples) -> Records:
                return problem.apply(each, parameters, chunk, key if training else None)[0]

            chunk_size = training_chunk if training else self.chunk_size
            values = chunked_map(on_chunk, examples, chunk_size, unroll=self.unroll)
            values = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1).astype(loss.dtype), values)
            return weighted_mean(values, weights)

        def describe(observables: Observables) -> Records:
            found, scored, own = {"train_loss": loss}, batch, means_over(observables, "training")
            # A user's data set may be far too large to score at every record.
            if task.data.scores_all_samples:
                scored, own = self.examples(problem, held, key), own | {"train_loss": task.score}
            found |= means(own, scored, None, True) if own else {}
            model = parameters, problem.instance.fixed
            for name, (examples, weights) in problem.data.weighted(held, model).items():
                own = means_over(observables, name) | {f"{name}_loss": task.score}
                found |= means(own, examples, weights, False)
            return found

        return BatchGradient(loss, ascent(gradient), describe, changes), held


@eqx.filter_jit  # This caches the answer. Only speed and memory depend on it.
def activations_of(task: Task) -> tuple[float, bool]:
    """How many numbers the model makes for each example, and whether it convolves."""
    key = jax.random.key(0)
    (parameters, instance), x = jax.eval_shape(lambda: (task.draw(key), task.examples(key, 1).x))
    programs = [
        footprint(trace(task.outputs, parameters, instance.fixed, _repeated(x, count))[0].code)
        for count in (1, 2)
    ]
    # The difference leaves out what is done once for all examples, such as casting the weights.
    return max(programs[1].written - programs[0].written, 1), programs[0].convolves


def _repeated(batch: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), batch)
