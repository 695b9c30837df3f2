"""Gradients on a Gaussian mixture, for a model that reads its input as `h = W x`.

With `C` copies there are `C n` samples. Copy `i` of a sample of class `c` is
`mu_c / sqrt(C) + S_c z_i`, where `S_c` is the root of the class's covariance. So

    h = mean_i(W_i) mu_c + sum_i W_i S_c z_i / sqrt(C).

The `z` of each class are one standard Gaussian matrix, dense or lazy.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._core.gaussian import normals, shifted_normals
from ..._core.linalg import dot, inner
from ..._core.matrices import row_basis, symmetric_factor
from ...dynamics.calling import Observables
from ...dynamics.engine.process import Records
from ..data.base import Examples
from ..observables import means_over
from ..sources import AbstractSource, BatchGradient, RunProblem
from .batches import Batch, effective_samples
from .matrix import DenseMatrix, LazyMatrix


class ClassSamples(NamedTuple):
    """Sample `j` is row `places[j]` of the matrix of class `classes[j]`. Other rows are unused."""

    matrices: DenseMatrix | LazyMatrix
    classes: Int[Array, " n"]
    places: Int[Array, " n"]


class _Held(NamedTuple):
    training: ClassSamples | None
    test_points: Float[Array, "classes m points"]


class MixtureSource(AbstractSource):
    """Reused or fresh samples of a mixture. A lazy matrix has room for `queries` steps.

    Attributes:
        grid: Sobol points for the test loss, which each class of each run shifts anew.
    """

    dense: bool = eqx.field(static=True)
    grid: np.ndarray
    queries: int = eqx.field(static=True)
    reports_moments: ClassVar[bool] = False

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> _Held:
        data, (training_key, test_key) = problem.task.data, jax.random.split(key)
        points = shifted_normals(self.grid, test_key, data.classes, problem.task.dtype)
        return _Held(self._draw(problem, training_key) if data.reuse else None, points)

    def examples(self, problem: RunProblem, held: _Held, key: PRNGKeyArray) -> Examples:
        data, samples = problem.task.data, held.training or self._draw(problem, key)
        noise = data.times_roots(jax.vmap(lambda matrix: matrix.whole())(samples.matrices))
        return data.examples(samples.classes, noise[samples.classes, samples.places])

    def gradient(
        self, problem: RunProblem, held: _Held, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, _Held]:
        task, data, copies = problem.task, problem.task.data, problem.copies
        matrices, classes, places = held.training or self._draw(problem, key)
        weights, head = task.data.reader.split(parameters)
        m, means = len(weights), data.means.reshape(data.classes, -1).astype(weights.dtype)

        centres = inner(means, weights.reshape(m, copies, -1).mean(1))
        rows = jnp.tile(weights.reshape(m * copies, -1), (data.classes, 1, 1))
        white = data.times_roots(rows).reshape(data.classes, m, -1) / copies**0.5
        noise, matrices = jax.vmap(lambda matrix, rows: matrix.right(rows))(matrices, white)
        batch = _batch(centres[classes] + noise[classes, :, places], classes)

        chosen, readout = problem.minibatch_weights(key), problem.readout(head)
        found = readout.gradients(batch, chosen)
        slopes = jnp.zeros_like(noise).at[classes, :, places].add(found.g.T / problem.samples)
        of_white, matrices = jax.vmap(lambda matrix, rows: matrix.left(rows))(matrices, slopes)
        # Each copy's optimizer gets `C` times the gradient in its `W_i`, which has the user's size.
        of_noise = data.times_roots(of_white.reshape(rows.shape)).sum(0).reshape(weights.shape)
        of_weights = jnp.tile(dot(slopes.sum(2).T, means), copies) + copies**0.5 * of_noise

        def describe(observables: Observables) -> Records:
            test = _test_batch(problem, centres, white, held.test_points)
            on_test = means_over(observables, "test") | {"test_loss": task.score}
            records = readout.means(on_test, *test)
            records |= readout.means(means_over(observables, "training"), batch, None)
            if copies > 1:
                records["effective_samples"] = effective_samples(found.g)
            return records | {"train_loss": found.losses.mean()}

        loss = jnp.mean(found.losses if chosen is None else chosen * found.losses)
        if data.reuse:
            held = held._replace(training=ClassSamples(matrices, classes, places))
        return BatchGradient(loss, task.data.reader.join(of_weights, found.head), describe), held

    def _draw(self, problem: RunProblem, key: PRNGKeyArray) -> ClassSamples:
        task, data, (class_key, matrix_key) = problem.task, problem.task.data, jax.random.split(key)
        shape = data.room(problem.samples), problem.copies * task.dimension

        def matrix(key: PRNGKeyArray) -> DenseMatrix | LazyMatrix:
            if self.dense:
                return DenseMatrix(normals(key, shape, task.dtype))
            return LazyMatrix.empty(key, shape, self.queries, task.data.reader.width, task.dtype)

        matrices = jax.vmap(matrix)(jax.random.split(matrix_key, data.classes))
        return ClassSamples(matrices, *data.draw_classes(class_key, problem.samples))


def _batch(h: Float[Array, "n m"], classes: Int[Array, " n"]) -> Batch:
    return Batch(h.T, classes[None], h.T[:0])


def _test_batch(
    problem: RunProblem, centres: Float[Array, "classes m"], white: Array, points: Array
) -> tuple[Batch, Float[Array, " n"]]:
    """On a new input of class `c`, `h` is Gaussian. Each class gets equally many points."""
    factors = jax.vmap(lambda rows: symmetric_factor(row_basis(rows)[0]))(white)
    h = centres[:, None] + dot(factors, points).mT
    count, each = len(points), points.shape[-1]
    shares = jnp.repeat(count * problem.task.data.weights.astype(h.dtype), each)
    return _batch(h.reshape(count * each, -1), jnp.repeat(jnp.arange(count), each)), shares
