"""Training on the population risk: in closed form where there is one, and else by quadrature."""

import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.gaussian import gauss_hermite, shifted_normals, sobol_grid
from ..._core.linalg import dot, inner
from ..._core.matrices import psd_power, row_basis
from ..._core.parameters import value_and_gradient
from ..._core.polynomials import growth_degree, polynomial_degree
from ..._core.stepping import Loss
from ..._core.tracing import jit_anew
from ..._core.trees import replaced
from ...dynamics.calling import Observables
from ...dynamics.engine.process import Records
from ...hermite import PopulationRisk
from ..data.base import Examples
from ..observables import means_over
from ..sources import AbstractSource, BatchGradient, RunProblem
from ..task import Task
from .batches import Batch, batch_at, in_tails, sample_loss, snapshot
from .sectors import risk_of, sector_risk

_STAND_IN_SAMPLES = 1024

MOST_NODES = 2**18
"""The largest exact grid that is used by default."""


class Nodes(NamedTuple):
    """A Gauss-Hermite grid with its weights, or a Sobol grid that each run shifts anew."""

    grid: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def exact_grid(cls, axes: int, per_axis: int) -> "Nodes":
        """Exact for a polynomial of degree below `2 per_axis` in each coordinate."""
        points, weights = gauss_hermite(axes, per_axis)
        return cls(np.ascontiguousarray(points.T), weights * len(weights))

    @property
    def exact(self) -> bool:
        """Whether the averages are exact."""
        return self.weights is not None

    def draw(self, key: PRNGKeyArray, dtype: DTypeLike) -> tuple[Array, Array]:
        """The standard normal points of one run, `(axes, n)`, and their weights, of mean one."""
        if self.weights is not None:
            return jnp.asarray(self.grid, dtype), jnp.asarray(self.weights, dtype)
        points = shifted_normals(self.grid, key, 1, dtype)[0]
        return points, jnp.ones(points.shape[1], dtype)


@jit_anew
def loss_degree(task: Task) -> int | None:
    """A bound on the degree of the loss in `h`, `z` and the noise, if it is a polynomial."""
    return polynomial_degree(*_loss_and_inputs(task))


@jit_anew
def has_heavy_tails(task: Task) -> bool:
    """Whether the loss may grow faster than a square, so that rare inputs can carry its mean."""
    return growth_degree(*_loss_and_inputs(task)) > 2


def _loss_and_inputs(task: Task) -> tuple:
    head = task.data.reader.split(task.parameters)[1]
    inputs = [jax.ShapeDtypeStruct((size,), task.dtype) for size in task.data.axes]
    return functools.partial(sample_loss, task, task.rebuild.arrays, head), *inputs


class Population(AbstractSource):
    """The gradient lies in the span of `W` and the teacher's rows, so only that is integrated.

    Attributes:
        risk: The risk in closed form, if it has one.
        heavy_tails: Whether Sobol points must be stretched into the tails.
    """

    nodes: Nodes
    risk: PopulationRisk | None
    heavy_tails: bool = eqx.field(static=True, default=False)
    dense: bool = eqx.field(static=True, default=True, kw_only=True)
    reports_moments: ClassVar[bool] = True

    @classmethod
    def of(cls, task: Task, points: int) -> "Population":
        """An exact grid for a polynomial loss if it is small enough, or `points` Sobol points."""
        axes = min(task.data.reader.width + task.data.k, task.dimension) + task.data.noisy
        risk = sector_risk(task, task.data.sector_weights) if task.data.has_exact_risk else None
        degree = loss_degree(task)
        if degree is not None and (degree // 2 + 1) ** axes <= MOST_NODES:
            return cls(Nodes.exact_grid(axes, degree // 2 + 1), risk)
        return cls(Nodes(sobol_grid(axes, points), None), risk, has_heavy_tails(task))

    def begin(self, problem: RunProblem, key: PRNGKeyArray) -> tuple[Array, Array]:
        return self.nodes.draw(key, problem.task.dtype)

    def examples(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray) -> Examples:
        """New samples, since training has none."""
        return problem.data.draw(key, _STAND_IN_SAMPLES)

    def gradient(
        self, problem: RunProblem, held: PyTree, parameters: PyTree, key: PRNGKeyArray
    ) -> tuple[BatchGradient, PyTree]:
        k, (weights, head) = problem.task.data.k, problem.white(parameters)
        rows, basis = _in_span(problem, weights)

        def risk(parts: tuple[Float[Array, "m span"], PyTree]) -> Array:
            if self.risk is None:
                return self._mean(problem, held, *parts)
            return _exact_mean(problem, self.risk, None, *parts)

        loss, (of_rows, of_head) = value_and_gradient(risk, (rows, head))
        if self.risk is None and not self.nodes.exact and len(basis) > k:
            # Quadrature error must not fill a direction that W does not occupy.
            still = jax.lax.stop_gradient(rows)
            occupied = psd_power(dot(still[:, k:].T, still[:, k:]), 0.0, jnp.sum(still**2))
            of_rows = of_rows.at[:, k:].set(dot(of_rows[:, k:], occupied))
        gradient = problem.gradient_of(dot(of_rows, basis), of_head)

        def describe(observables: Observables) -> Records:
            samples = self._batch(problem, held, rows)
            records = problem.readout(head).means(means_over(observables, "training"), *samples)
            return snapshot(rows[:, :k], rows[:, k:], head, loss) | records

        # The span is held fixed above, so the derivative of the gradient must come from `loss`.
        gradient = _with_curvature(self, problem, held, parameters, gradient)
        return BatchGradient(loss, gradient, describe), held

    def loss(self, problem: RunProblem, held: PyTree, key: object, *, whole: bool = True) -> Loss:
        """The risk, with the right first and second derivatives also outside the span."""

        def risk(parameters: PyTree) -> Array:
            weights, head = problem.white(parameters)
            if self.risk is not None:
                return _exact_mean(problem, self.risk, problem.basis, weights, head)
            rows, basis = _in_span(problem, weights)
            # A part `P` of `W` outside the span adds Gaussian noise of covariance `P P^T` to `h`.
            # It is zero here, but to second order adds `tr(E[T] P P^T) / 2`, for the Hessian `T` of
            # a sample's loss in `h`.
            outside = weights - dot(rows, basis)
            still = jax.lax.stop_gradient((rows, head))
            curvature = jax.hessian(lambda shift: self._mean(problem, held, *still, shift))
            mean_t = curvature(jnp.zeros((len(rows), 1), rows.dtype))[:, 0, :, 0]
            correction = jnp.sum(mean_t * inner(outside, outside)) / 2
            return self._mean(problem, held, rows, head) + correction

        return risk

    def _batch(self, problem: RunProblem, held: tuple, rows: Array) -> tuple[Batch, Array]:
        frame = problem.instance.frame
        points, shares = in_tails(frame, rows, held[0]) if self.heavy_tails else held
        return batch_at(frame, rows, points), shares

    def _mean(
        self, problem: RunProblem, held: tuple, rows: Array, head: PyTree, shift: ArrayLike = 0.0
    ) -> Array:
        batch, shares = self._batch(problem, held, rows)
        return jnp.mean(shares * problem.readout(head).losses(batch._replace(h=batch.h + shift)))


def _exact_mean(
    problem: RunProblem, risk: PopulationRisk, basis: Array | None, weights: Array, head: PyTree
) -> Array:
    """The closed form, for a teacher along `basis` or else along the first axes of `weights`."""
    risk = risk_of(risk, problem.task, problem.instance)
    risk = replaced(risk, teacher=replaced(risk.teacher, basis=basis))
    return risk(problem.readout(head).model(weights)) + problem.task.data.noise**2 / 2


@eqx.filter_custom_jvp
def _with_curvature(
    source: Population, problem: RunProblem, held: PyTree, parameters: PyTree, gradient: PyTree
) -> PyTree:
    return gradient


@_with_curvature.def_jvp
def _curvature_times_change(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    def gradient(source: Population, problem: RunProblem, held: PyTree, at: PyTree) -> PyTree:
        return value_and_gradient(source.loss(problem, held, None), at)[1]

    return primals[-1], eqx.filter_jvp(gradient, primals[:-1], tangents[:-1])[1]


def _in_span(problem: RunProblem, weights: Float[Array, "m d"]) -> tuple[Array, Array]:
    """`W` in an orthonormal basis that starts with the teacher's rows, and that basis."""
    coordinates, basis = row_basis(jnp.vstack([problem.basis, weights]))
    return coordinates[problem.task.data.k :], basis
