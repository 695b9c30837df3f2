"""The target field: what one weight step does to the observable."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from ..._core.checks import check_positive
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.tangents import jvp
from ..gates.batches import widen
from ..gates.controller import Controller
from ..gates.weights import Weights, only
from .chart import Chart
from .probe import Probe, chart_of, check_kind
from .step import Update, WeightStep, take
from .tangent import relative_error


class TargetField(AbstractResult):
    """The displacement of the observable under the weight step `eta * update`.

    Attributes:
        exact: Its first-order value `eta J update`, from a JVP, in the observable's shape.
        measured: The difference that taking the step really makes.
        gap: `|measured - exact| / |exact|`: rounding when `eta` is small, curvature when large.
        baseline: The observable before the step.
        eta: The step size.
        etas: The step sizes of the sweep, ascending; `eta` is among them.
        gaps: The gap at each.
        plateau: Where the gap is within `plateau_tolerance`.
        best_eta: The step size of the smallest gap.
        blocks: The exact field of each requested block of weights.
        loss: The support loss.
        batches: How many support batches were averaged.
        plateau_tolerance: The gap that defines the plateau.
        parameters: The paths of the weights that moved.
    """

    exact: Float[Array, "..."]
    measured: Float[Array, "..."]
    gap: Float[Array, ""]
    baseline: Float[Array, "..."]
    eta: Float[Array, ""]
    etas: Float[Array, " etas"]
    gaps: Float[Array, " etas"]
    plateau: Bool[Array, " etas"]
    best_eta: Float[Array, ""]
    blocks: dict[str, Array]
    loss: Float[Array, ""]
    status: Status
    batches: int = eqx.field(static=True)
    plateau_tolerance: float = eqx.field(static=True)
    parameters: tuple[str, ...] = eqx.field(static=True, repr=False)

    @property
    def evidence(self) -> dict[str, Evidence]:
        """The level of each kind of field."""
        measured = dict.fromkeys(("measured", "gap", "gaps"), Evidence.MEASUREMENT)
        return {"exact": Evidence.EXACT, "blocks": Evidence.EXACT, **measured}


def step_field(
    model: PyTree,
    probe: Probe,
    step: WeightStep,
    controller: Controller | None = None,
    *,
    plateau_tolerance: float = 0.05,
) -> TargetField:
    """`observable(weights + eta * update) - observable(weights)`, measured and to first order.

    The update comes from the support alone and is observed on the calibration batch alone, both
    with the controller attached. Half-precision weights are widened to float32. The cost is one
    gradient a support batch, one JVP a block, and one forward pass an `eta`.

    Args:
        model: The frozen model, any pytree. It is never changed.
        probe: What is observed.
        step: The weight step.
        controller: The gates to attach, if any.
        plateau_tolerance: The largest gap on the plateau.
    """
    chart = chart_of(model, probe, controller)
    check_positive("plateau_tolerance", plateau_tolerance)
    check_kind("step", step, WeightStep)
    weights = Weights(model, step.parameters)
    weights.blocks(step.blocks)  # Refuses a bad pattern before any work.
    return measure(weights, chart, step, take(step, weights, chart.state), plateau_tolerance)


def measure(
    weights: Weights, chart: Chart, step: WeightStep, update: Update, plateau_tolerance: float
) -> TargetField:
    """The target field of a step whose update is already known."""
    eta, (labels, members) = float(step.eta), weights.blocks(step.blocks)
    others = eta * 10.0 ** np.arange(-2, 4) if step.etas is None else np.asarray(step.etas, float)
    sweep = np.union1d(others, eta)
    position = np.asarray(np.searchsorted(sweep, eta))
    arrays = _displacements(weights, chart, update.direction, members, sweep, position)
    # The rest is bookkeeping, done on the host because each small JAX operation would compile.
    baseline, fields, measured, etas, gaps = jax.device_get(arrays)
    finite = all(np.isfinite(array).all() for array in (np.asarray(update.loss), fields, measured))
    values = {
        "exact": fields[0],
        "measured": measured,
        "gap": gaps[position],
        "baseline": baseline,
        "eta": etas[position],
        "etas": etas,
        "gaps": gaps,
        "plateau": gaps <= plateau_tolerance,
        "best_eta": etas[np.argmin(np.nan_to_num(gaps, nan=np.inf))],
        "blocks": dict(zip(labels, fields[1:])),
    }
    return TargetField(
        **jax.device_put(values),
        loss=update.loss,
        status=Status.of("non_finite", where=not finite),
        batches=update.batches,
        plateau_tolerance=float(plateau_tolerance),
        parameters=weights.names,
    )


@eqx.filter_jit
def _displacements(
    weights: Weights,
    chart: Chart,
    direction: PyTree,
    members: np.ndarray,
    sweep: np.ndarray,
    position: np.ndarray,
) -> tuple[Array, ...]:
    weights = widen(weights)

    def velocity(tangent: PyTree) -> Array:
        return jvp(lambda point: chart(weights.model(point)), (weights.moving(),), (tangent,))[1]

    if len(members) == 1:  # No masked copy of the step is needed.
        velocities = velocity(direction)[None]
    else:
        velocities = jax.lax.map(lambda member: velocity(only(direction, member)), members)
    etas = jnp.asarray(sweep, velocities.dtype)
    # The baseline goes through the same loop as the steps, so that it is rounded as they are.
    from_zero = jnp.pad(etas, (1, 0))
    values = jax.lax.map(lambda eta: chart(weights.moved(direction, eta).model()), from_zero)
    measured = values[1:] - values[0]
    gaps = jax.vmap(lambda eta, d: relative_error(d, eta * velocities[0]))(etas, measured)
    return values[0], etas[position] * velocities, measured[position], etas, gaps
