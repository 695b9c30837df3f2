"""Choosing where a run's gradients come from, and estimating what that costs.

All routes give the same distribution of results, so a poor estimate here costs time, never
accuracy. Costs count the numbers that are read from memory, and those that are held.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..._core.gaussian import sobol_grid
from ...dynamics.engine.footprint import PRODUCTS_PER_READ
from ...dynamics.engine.process import Cost
from ...models import ThreeLayer
from ..method import Request
from ..sources import AbstractSource
from ..task import Task
from ..whole_model import WholeModel, activations_of
from .batches import Batch, Readout
from .mixture import Mixture
from .mixture_source import MixtureSource
from .population import Population
from .samples import Fresh, Reused

Matrix = Literal["auto", "lazy", "dense"]

NARROW = 32
"""Up to this many rows, a first layer's moments are cheap to compute and to record."""

_DRAW = 30  # One normal.
_LAZY_PASSES = 5  # A step reads the revealed directions eight times, and 60% exist on average.
_LAZY_STEP = 2e5  # The small factorisations and calls of a lazy step.
_FEWEST_POINTS_PER_CLASS = 256
_TRIAL_SAMPLES = 2**16  # So many that the weights do not count in a sample's footprint.


class Route(NamedTuple):
    """A source of gradients, and the cost of one run on it."""

    source: Callable[[], AbstractSource]  # Only the chosen route makes its points.
    cost: Cost


def simulation_routes(request: Request, test_samples: int, moments: bool) -> dict[str, Route]:
    """The "dense" and the "lazy" route of a task with samples and a first layer."""
    task, routes = request.task, first_layer_routes(request, 1, test_samples)
    # Through the head alone a sample costs `m^2`, which pays only for the moments and for a
    # `ThreeLayer`'s sector errors.
    if isinstance(task.data, Mixture) or not (moments or type(task.parameters) is ThreeLayer):
        routes["dense"] = whole_model_route(request, test_samples)
    return routes


def cheapest(request: Request, routes: dict[str, Route], matrix: Matrix) -> Route:
    """The fastest of the routes that fit into memory, or else the smallest."""
    allowed = list(routes.values()) if matrix == "auto" else [routes[matrix]]
    if fitting := [route for route in allowed if fits(request, route.cost)]:
        return min(fitting, key=lambda route: route.cost.step)
    return min(allowed, key=lambda route: route.cost.held)


def fits(request: Request, cost: Cost) -> bool:
    """Whether one run stays within `max_bytes`."""
    return cost.held * request.task.dtype.itemsize <= request.max_bytes


def whole_model_route(request: Request, test_samples: int) -> Route:
    """The model on real arrays."""
    task, data = request.task, request.task.data
    source, activations = WholeModel.of(task, test_samples), activations_of(task)[0]
    batch = data.batch_size or data.samples
    forward = activations + _count(task.parameters) / PRODUCTS_PER_READ / 3
    step = (3 * batch + test_samples * request.schedule.records / (request.steps + 1)) * forward
    if not data.reuse:
        step += _DRAW * batch * task.dimension
    held = 2 * min(max(batch, test_samples), source.chunk_size) * activations
    held += 2 * (data.samples + test_samples) * task.dimension
    return Route(lambda: source, Cost(step, held).plus(_optimizer_cost(request, 1)))


def population_route(request: Request, points: int) -> Route:
    """The population risk of Gaussian data."""
    source = Population.of(request.task, points)
    nodes = 0 if source.risk is not None else source.nodes.grid.shape[1]
    return Route(lambda: source, _head_cost(request.task, nodes).plus(_optimizer_cost(request, 1)))


def first_layer_routes(request: Request, copies: int, test_samples: int) -> dict[str, Route]:
    """The "dense" and the "lazy" matrix of `copies` copies of a task with a first layer."""
    task, data = request.task, request.task.data
    n, d, m = copies * data.samples, copies * task.dimension, task.data.reader.width
    common = _head_cost(task, n).plus(_optimizer_cost(request, copies))
    # Weights that are averaged for scoring need a query of their own.
    per_step = 2 if request.optimizer_traits.averages else 1
    queries = per_step * (request.steps + 1 if data.reuse else 1)
    # A product with few rows waits for memory, and one with many for arithmetic.
    per_pass = max(1, m / PRODUCTS_PER_READ)
    rows, columns = n, d
    if isinstance(data, Mixture):
        rows, columns = data.classes * data.room(n), data.classes * d
    used = rows if data.batch_size is None or rows > n else copies * data.batch_size
    draws = _DRAW * rows * d / (request.steps + 1 if data.reuse else 1)
    dense = Cost(2 * per_pass * used * d + draws, 2 * rows * d)
    revealed = (rows + columns) * (m * queries + task.data.k)
    overhead = _DRAW * m * (rows + columns) + _LAZY_STEP
    lazy = Cost(_LAZY_PASSES * per_pass * revealed + overhead, 3 * revealed)
    if not data.reuse and not isinstance(data, Mixture):
        visible = (m + task.data.k) * n + m * d
        lazy = Cost(2 * per_pass * _DRAW * visible + _LAZY_STEP / 4, 2 * visible)

    def source(is_dense: bool) -> AbstractSource:
        if isinstance(data, Mixture):
            grid = sobol_grid(m, max(test_samples // data.classes, _FEWEST_POINTS_PER_CLASS))
            return MixtureSource(is_dense, grid, queries)
        return Reused(is_dense, 0 if is_dense else queries) if data.reuse else Fresh(is_dense)

    return {
        "dense": Route(lambda: source(True), common.plus(dense)),
        "lazy": Route(lambda: source(False), common.plus(lazy)),
    }


@eqx.filter_jit  # This caches the answer. Only speed and memory depend on it.
def sample_footprint(task: Task) -> float:
    """How many numbers differentiating the head's loss keeps for each sample."""
    (m, k, noisy), fixed = task.data.axes, task.draw(jax.random.key(0))[1].fixed
    # A mixture has a class in place of the teacher's coordinates.
    kinds = (m, task.dtype), (k, task.dtype) if k else (1, jnp.int32), (noisy, task.dtype)
    batch = Batch._make(jax.ShapeDtypeStruct((n, _TRIAL_SAMPLES), dtype) for n, dtype in kinds)

    def kept(head: PyTree, batch: Batch) -> list:
        def mean(head: PyTree, h: jax.Array) -> jax.Array:
            return jnp.mean(Readout(task, fixed, head).losses(batch._replace(h=h)))

        return [batch, jax.tree.leaves(jax.vjp(mean, head, batch.h)[1])]

    shapes = jax.eval_shape(kept, task.data.reader.split(task.parameters)[1], batch)
    return _count(shapes) / _TRIAL_SAMPLES


def _head_cost(task: Task, samples: int) -> Cost:
    """The passes of the head over the samples, which begin with the identity in place of `W`."""
    numbers = 3 * sample_footprint(task) * samples
    return Cost(numbers + samples * task.data.reader.width**2 / PRODUCTS_PER_READ, numbers)


def _optimizer_cost(request: Request, copies: int) -> Cost:
    """The passes over the parameters, their gradient and update, and the optimizer's state."""
    task = request.task
    state = request.optimizer_traits.state_bytes / task.dtype.itemsize
    numbers = copies * (8 * _count(task.parameters) + 2 * state)
    return Cost(numbers + 4 * copies * _count(task.parameters), numbers)


def _count(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
