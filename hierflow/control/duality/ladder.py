"""The compiled core of a diagnosis: project a field, then take the steps and see what they do."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..gates.composition import clipping_statistics
from ..gates.controller import Controller
from .chart import Chart
from .projection import Inputs, project_on
from .solvers import Solver
from .tangent import Tangent, relative_error


@eqx.filter_jit
def measure_ladder(
    model: PyTree, chart: Chart, gates: Controller, inputs: Inputs, solver: Solver, box: np.ndarray
) -> dict[str, Any]:
    """The fields of a `Diagnosis` for steps of `gates`, whose values say where each starts.

    The chart holds the attached controller. `gates` is that one, or a random control beside it.
    An infinite `box` skips the box-constrained solve without another compilation.
    """
    start, bound = gates.values.astype(inputs.field.dtype), box.astype(inputs.field.dtype)
    zero = jnp.zeros_like(start)
    observe = chart.of_values(model, gates)
    weights = chart.metric(model, gates.with_values(zero))
    bounds = -bound - start, bound - start
    inputs = inputs._replace(field=inputs.field.ravel(), metric=weights, bounds=bounds)
    projection = project_on(Tangent.of_function(observe, zero), inputs, solver)

    update, wanted = projection.update, start + projection.update
    values = jnp.clip(wanted, -gates.box, gates.box)
    assert projection.bounded_update is not None
    steps = jnp.stack([zero, update, jnp.clip(update, *bounds), projection.bounded_update])
    observed = jax.lax.map(observe, steps)
    displacements = observed[1:] - observed[0]
    free, clipped, bounded = jax.vmap(relative_error, (0, None))(displacements, inputs.field)
    return {
        "projection": projection,
        "metric": weights,
        "range_residual": projection.range_residual,
        "realized_residual": free,
        "clipped_residual": clipped,
        "bounded_residual": projection.bounded_residual,
        "bounded_realized_residual": bounded,
        "status": projection.status,
        **clipping_statistics(wanted, values, update, gates.box),
    }


def observed_space(
    baseline: Array, field: Array, generator: np.random.Generator
) -> tuple[int, np.ndarray]:
    """The dimension in which the observable can move, and a Gaussian field inside that space.

    An entry that is zero in both arrays is padding. If every row along the last axis sums to zero
    in both, the observable is centred, and each row has one dimension less. So it has if the rows
    are probabilities.
    """
    both = np.stack([np.atleast_1d(baseline), np.atleast_1d(field)])
    live = (both != 0).any(axis=0)
    counts = live.sum(axis=-1, keepdims=True)
    slack = np.sqrt(np.finfo(both.dtype).eps) * np.abs(both).sum(axis=-1).max(-1, keepdims=True)
    sums = both.sum(axis=-1)
    if (both[0][live] > 0).all():
        sums[0] -= live.any(axis=-1)
    centred = bool((np.abs(sums) <= slack).all())
    noise = generator.standard_normal(live.shape) * live
    if centred:
        noise -= live * noise.sum(axis=-1, keepdims=True) / np.maximum(counts, 1)
    return int(counts.sum() - centred * (counts > 0).sum()), noise.astype(both.dtype).ravel()
