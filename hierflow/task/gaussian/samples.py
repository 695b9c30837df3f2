"""Gradients on Gaussian samples, reused or fresh, for a model that reads them as `h = W x`.

Everything here is in white coordinates, with the copies of a mean-field limit side by side.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._core.gaussian import normals
from ..._core.linalg import dot, inner
from ..._core.matrices import row_basis, turning_row_basis
from ...dynamics.calling import Observables
from ...dynamics.engine.process import Records
from ..data.base import Examples
from ..observables import means_over
from ..sources import AbstractSource, BatchGradient, RunProblem
from .batches import Batch, effective_samples, snapshot
from .matrix import DenseMatrix, LazyMatrix


class GaussianSamples(NamedTuple):
    """The inputs, with the teacher's coordinates and the label noise of each."""

    matrix: DenseMatrix | LazyMatrix
    z: Float[Array, "k n"]
    noise: Float[Array, "noisy n"]


class Reused(AbstractSource):
    """One data set for all steps. A lazy matrix has room for `queries` of them."""

    dense: bool = eqx.field(static=True)
    queries: int = eqx.field(static=True, default=0)
    reports_moments: ClassVar[bool] = True

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> GaussianSamples:
        (matrix_key, noise_key), basis = jax.random.split(key), problem.basis
        shape = problem.samples, basis.shape[1]
        matrix: DenseMatrix | LazyMatrix
        if self.dense:
            matrix = DenseMatrix(normals(matrix_key, shape, basis.dtype))
        else:
            matrix = LazyMatrix.empty(matrix_key, shape, 1, len(basis), basis.dtype)
        white, matrix = matrix.right(basis)
        matrix = matrix.grown(self.queries, problem.task.data.reader.width)
        z = problem.instance.frame.to_teacher(white)
        return GaussianSamples(matrix, z, problem.label_noise(noise_key))

    def examples(self, problem: RunProblem, held: GaussianSamples, key: PRNGKeyArray) -> Examples:
        return problem.data.labelled(held.matrix.whole(), held.noise.T)

    def gradient(
        self, problem: RunProblem, held: GaussianSamples, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, GaussianSamples]:
        weights, head = problem.white(parameters)
        rows, readout = problem.rows(key), problem.readout(head)
        if isinstance(held.matrix, DenseMatrix) and rows is not None:
            # A dense matrix can leave out the other samples, where a lazy one weighs them by zero.
            picked = DenseMatrix(held.matrix.entries[rows])
            used, chosen = GaussianSamples(picked, held.z[:, rows], held.noise[:, rows]), None
        else:
            used, chosen = held, problem.minibatch_weights(key)
        h, matrix = used.matrix.right(weights)
        found = readout.gradients(Batch(h, used.z, used.noise), chosen)
        of_weights, matrix = matrix.left(found.g)

        def describe(observables: Observables) -> Records:
            everywhere = h if used is held else held.matrix.right(weights)[0]
            batch = Batch(everywhere, held.z, held.noise)
            each = found.losses if used is held else readout.losses(batch)
            # A factor of `Q - M M^T` keeps the short rows that `Q` would round away.
            overlap = inner(weights, problem.basis)
            rest = row_basis(weights - dot(overlap, problem.basis))[0]
            records = _of_samples(problem, head, batch, found.g, observables)
            return snapshot(overlap, rest, head, each.mean()) | records

        gradient = problem.gradient_of(of_weights / h.shape[1], found.head)
        loss = jnp.mean(found.losses if chosen is None else chosen * found.losses)
        after = held._replace(matrix=matrix) if used is held else held
        return BatchGradient(loss, gradient, describe), after


class Fresh(AbstractSource):
    """New samples at every step. Unless `dense`, only their `m + k` visible coordinates are drawn.

    With `R` an orthonormal basis of the teacher's rows and of `W`, and `A = X R^T`,

        g X = g A R + F Xi (I - R^T R),      F F^T = g g^T,      Xi standard normal, (m, d).
    """

    dense: bool = eqx.field(static=True)
    reports_moments: ClassVar[bool] = True

    def examples(self, problem: RunProblem, held: None, key: PRNGKeyArray) -> Examples:
        """Those of a dense step. Otherwise the step had no whole samples, and these are others."""
        return Reused(dense=True).examples(problem, self._drawn(problem, key), key)

    def gradient(
        self, problem: RunProblem, held: None, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, None]:
        if self.dense:
            samples = self._drawn(problem, key)
            return Reused(dense=True).gradient(problem, samples, parameters, key)[0], None
        visible_key, noise_key, hidden_key = jax.random.split(jax.random.split(key)[0], 3)
        weights, head = problem.white(parameters)
        k, n, dtype = problem.task.data.k, problem.samples, weights.dtype
        coordinates, basis = turning_row_basis(jnp.vstack([problem.basis, weights]))
        visible = normals(visible_key, (len(basis), n), dtype)
        z = problem.instance.frame.to_teacher(visible[:k])
        batch = Batch(dot(coordinates[k:], visible), z, problem.label_noise(noise_key))
        found = problem.readout(head).gradients(batch)
        factor = turning_row_basis(found.g)[0]
        hidden = normals(hidden_key, (factor.shape[1], basis.shape[1]), dtype)
        along = inner(found.g, visible) - dot(factor, inner(hidden, basis))
        of_weights = dot(along / n, basis) + dot(factor / n, hidden)
        loss = found.losses.mean()

        def describe(observables: Observables) -> Records:
            records = _of_samples(problem, head, batch, found.g, observables)
            return snapshot(coordinates[k:, :k], coordinates[k:, k:], head, loss) | records

        return BatchGradient(loss, problem.gradient_of(of_weights, found.head), describe), None

    def _drawn(self, problem: RunProblem, key: PRNGKeyArray) -> GaussianSamples:
        return Reused(dense=True).begin(problem, jax.random.split(key)[0])


def _of_samples(
    problem: RunProblem, head: PyTree, batch: Batch, g: Array, observables: Observables
) -> Records:
    # Few samples carrying the gradient is a fact about one copy, and a failure only of a limit.
    records = {"effective_samples": effective_samples(g)} if problem.copies > 1 else {}
    return records | problem.readout(head).means(means_over(observables, "training"), batch, None)
