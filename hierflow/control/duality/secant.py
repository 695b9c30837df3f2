"""How far the chord to a controller departs from the tangent at zero."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PyTree

from ..._core.checks import as_float, check_positive
from ..._core.linalg import normalise
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.tangents import jvp
from ..._core.trees import all_finite
from ..gates.controller import Controller
from ..gates.taps import GatedFunction
from .chart import Chart
from .probe import Probe, chart_of
from .tangent import relative_error


class Secant(AbstractResult):
    """The curvature of the gate chart along the ray to `s`. It says nothing about duality.

    Attributes:
        fractions: The points `a` on the ray.
        errors: `|F(a s) - F(0) - a B(0) s| / |F(a s) - F(0)|` at each.
        cosines: The tangent drift: the cosine between `B(a s) s` and `B(0) s`. One for `s = 0`.
    """

    fractions: Float[Array, " fractions"]
    errors: Float[Array, " fractions"]
    cosines: Float[Array, " fractions"]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def secant(
    model: PyTree,
    observable: GatedFunction,
    calibration: PyTree,
    controller: Controller,
    *,
    fractions: Sequence[float] = (0.125, 0.25, 0.5, 0.75, 1.0),
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Secant:
    """Compare the effect of a fitted controller with the linear prediction from zero.

    `fractions` are the points on the ray from zero to `controller`. The cost is one JVP for each,
    and one at zero. The other arguments are as in a `Probe`.
    """
    check_positive("fractions", fractions)
    probe = Probe(calibration, observable, chunk_size=chunk_size, mesh=mesh)
    chart = chart_of(model, probe, controller)
    return _along_ray(model, chart, as_float("fractions", fractions, ndim=1))


@eqx.filter_jit
def _along_ray(model: PyTree, chart: Chart, fractions: Array) -> Secant:
    def observe(fraction: Array) -> Array:
        return eqx.tree_at(lambda c: c.state, chart, chart.state * fraction)(model).ravel()

    def with_slope(fraction: Array) -> tuple[Array, Array]:
        return jvp(observe, (fraction,), (jnp.ones_like(fraction),))

    values, slopes = jax.lax.map(with_slope, jnp.pad(fractions, (1, 0)))
    fractions = fractions.astype(values.dtype)
    errors = jax.vmap(relative_error)(fractions[:, None] * slopes[0], values[1:] - values[0])
    units, sizes = jax.vmap(normalise)(slopes)
    still = (sizes[1:] == 0) & (sizes[0] == 0)
    cosines = jnp.where(still, 1, jnp.sum(units[1:] * units[0], axis=1))
    status = Status.of("non_finite", where=~all_finite((values, slopes)))
    return Secant(fractions, errors, cosines, status)
