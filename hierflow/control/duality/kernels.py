"""The empirical neural tangent kernel, the gate kernel, and their alignment."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._core.checks import MAX_BYTES, as_float, check_count, check_memory
from ..._core.linalg import dot, normalise
from ..._core.parameters import as_real, from_real
from ..._core.patterns import Selection
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.tangents import Linear, linearise
from ..._core.trees import all_finite
from ..gates.batches import as_batch, widen
from ..gates.controller import Controller
from ..gates.taps import GatedFunction
from ..gates.weights import Blocks, Weights, only
from .chart import Chart
from .probe import Probe, chart_of, outputs
from .tangent import Tangent, map_basis, whitening

_SMALLER = "use smaller batches, or ntk_operator"


class Kernel(AbstractResult):
    """A dense kernel between the flattened observables of two batches.

    Attributes:
        matrix: The whole kernel.
        blocks: The part of it from each requested block of weights.
    """

    matrix: Float[Array, "first second"]
    blocks: dict[str, Array]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.EXACT)


def ntk(
    model: PyTree,
    first: PyTree,
    second: PyTree = None,
    *,
    observable: GatedFunction = outputs,
    controller: Controller | None = None,
    parameters: Selection = None,
    blocks: Blocks = None,
    tangents: int = 16,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Kernel:
    """The empirical NTK `J_first J_second^T` as a matrix, in total and by block of weights.

    No Jacobian is stored. Each column costs one VJP, and one JVP for the total and for each block.

    Args:
        model: Any pytree of weights.
        first: The batch of the rows.
        second: The batch of the columns; by default `first`.
        observable: `observable(model, batch, tap)`; by default the model's outputs.
        controller: Gates to attach, if any.
        parameters: The weights to differentiate, as in `WeightStep`.
        blocks: "layers" for one part for each module that holds weights, or blocks as in
            `WeightStep`.
        tangents: How many columns to compute at once; each holds a copy of the weights.
        max_bytes: The most that the result may take.
        chunk_size: Examples to evaluate at once; all by default.
        mesh: Devices that share the examples.
    """
    probe = Probe(first, observable, chunk_size=chunk_size, mesh=mesh)
    product = _Product(model, chart_of(model, probe, controller), second, parameters)
    labels, members = product.weights.blocks(blocks)
    rows = eqx.filter_eval_shape(product.first, model)
    columns = eqx.filter_eval_shape(product.second, model)
    check_memory(len(members) * rows.size * columns.size * rows.dtype.itemsize, max_bytes, _SMALLER)
    total, *parts = _dense_ntk(product, members, columns, check_count("tangents", tangents))
    return _kernel(total, dict(zip(labels, parts)))


def ntk_operator(
    model: PyTree,
    first: PyTree,
    second: PyTree = None,
    *,
    observable: GatedFunction = outputs,
    controller: Controller | None = None,
    parameters: Selection = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> lx.AbstractLinearOperator:
    """The empirical NTK as a Lineax operator: a product costs one VJP and one JVP.

    It acts on flat vectors, and is tagged positive semidefinite when there is one batch. The
    arguments are those of `ntk`. For one layer's kernel, name it in `parameters`.
    """
    probe = Probe(first, observable, chunk_size=chunk_size, mesh=mesh)
    product = _Product(model, chart_of(model, probe, controller), second, parameters)
    columns = eqx.filter_eval_shape(product.second, model)
    structure = jax.ShapeDtypeStruct((columns.size,), columns.dtype)
    tags = (lx.positive_semidefinite_tag,) if second is None else ()
    return lx.FunctionLinearOperator(product, structure, tags, closure_convert=False)


def gate_kernel(
    model: PyTree,
    calibration: PyTree,
    controller: Controller,
    *,
    observable: GatedFunction = outputs,
    metric: Literal["activation", "identity"] = "activation",
    tangents: int = 16,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Kernel:
    """The gate kernel `B M^-1 B^T` at the controller's state, from `min(D, k)` products.

    Gates that are silent on this batch are left out. `calibration` and `metric` are as in `Probe`,
    and the other arguments as in `ntk`. Here `max_bytes` counts `B` too.
    """
    check_count("The number of gates", controller.size)
    probe = Probe(calibration, observable, metric=metric, chunk_size=chunk_size, mesh=mesh)
    chart = chart_of(model, probe, controller)
    rows = eqx.filter_eval_shape(chart, model)
    entries = rows.size * (rows.size + controller.size)
    check_memory(entries * rows.dtype.itemsize, max_bytes, _SMALLER)
    matrix = _dense_gate_kernel(model, chart, rows.dtype, check_count("tangents", tangents))
    return _kernel(matrix, {})


def alignment(first: Kernel | ArrayLike, second: Kernel | ArrayLike) -> Float[Array, ""]:
    """`<K, L> / (|K| |L|)` in the Frobenius norm, uncentred; zero if either kernel is zero."""
    pair = [as_float("A kernel", getattr(k, "matrix", k), ndim=2) for k in (first, second)]
    if pair[0].shape != pair[1].shape:
        raise ValueError(f"The kernels have different shapes, {pair[0].shape} and {pair[1].shape}.")
    return jnp.sum(normalise(pair[0])[0] * normalise(pair[1])[0])


def _kernel(matrix: Array, blocks: dict[str, Array]) -> Kernel:
    return Kernel(matrix, blocks, Status.of("non_finite", where=~all_finite(matrix)))


class _Product(eqx.Module):
    """`y -> J_first J_second^T y`."""

    weights: Weights
    first: Chart
    second: Chart

    def __init__(self, model: PyTree, chart: Chart, second: PyTree, parameters: Selection):
        self.weights, self.first = widen(Weights(model, parameters)), chart
        batch = chart.batch if second is None else as_batch(second)
        self.second = dataclasses.replace(chart, batch=batch)

    def linearised(self) -> tuple[Linear, Callable]:
        """In real coordinates, so that a complex weight counts as two."""
        chosen = self.weights.moving()

        def observe(chart: Chart, point: PyTree) -> Array:
            return chart(self.weights.model(from_real(point, chosen))).ravel()

        point = as_real(chosen)
        push = linearise(functools.partial(observe, self.first), point)[1]
        return push, jax.vjp(functools.partial(observe, self.second), point)[1]

    @eqx.filter_jit
    def __call__(self, vector: Array) -> Array:
        push, pull = self.linearised()
        return push(*pull(vector))


@eqx.filter_jit
def _dense_ntk(
    product: _Product, members: np.ndarray, columns: jax.ShapeDtypeStruct, tangents: int
) -> list[Array]:
    push, pull = product.linearised()

    def column(unit: Array) -> Array:
        (gradient,) = pull(unit)
        return jax.lax.map(lambda member: push(only(gradient, member)), members)

    return list(map_basis(column, columns.size, tangents, columns.dtype).transpose(1, 2, 0))


@eqx.filter_jit
def _dense_gate_kernel(model: PyTree, chart: Chart, dtype: np.dtype, tangents: int) -> Array:
    zero = chart.state.with_values(jnp.zeros(chart.state.size, dtype))
    tangent = Tangent.of_function(chart.of_values(model, zero), zero.values)
    scales = whitening(chart.metric(model, zero))
    matrix = tangent.scaled(scales).dense(tangents)[0]
    return dot(matrix, matrix.T)
