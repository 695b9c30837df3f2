"""Field-locked fitting: gates that follow the weight step instead of the loss."""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..._core.checks import check_count, check_positive
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.stepping import Stepper
from ..gates.batches import widen
from ..gates.controller import Controller
from ..gates.fitting import Progress, starting_gates, steps_and_one_more
from ..gates.weights import Weights
from .chart import observe
from .diagnosis import DualityTest, scalars
from .field import measure
from .probe import Probe, chart_of, check_kind
from .solvers import AnySolver
from .step import WeightStep, take
from .tangent import relative_error
from .verdict import Thresholds, Verdict

_LEDGER = (
    "range_residual",
    "realized_residual",
    "clipped_residual",
    "bounded_residual",
    "clipped_fraction",
    "boundary_fraction",
    "clipped_norm",
    "field_norm",
    "field_gap",
    "adjoint_gap",
    "symmetry_gap",
    "converged",
    "steps",
)


class LockedFit(AbstractResult):
    """A field-locked controller, its ledger, and a run of the weights to compare it with.

    Attributes:
        controller: The gates after the last step that was taken, tied to the model.
        ledger: The residual ladder and the checks at each step, by name.
        verdicts: The verdict at each step.
        losses: Entry `t` is the gated loss after `t` steps, on the batch of the next step; the last
            entry reuses the last batch.
        tracking_error: After each step, `|F(s_t) - F(s_0) - sum d| / |sum d|`.
        weight_losses: `losses` for the run in which the weights move; `None` without that run.
        weight_gap: After each step, the distance between the displacements of the observable in the
            two runs, relative to that of the weights; `None` without that run.
        status: The fit stops at a failed probe, a non-finite value, or an unconverged solve that
            is worse than standing still.
    """

    controller: Controller
    ledger: dict[str, Array] = eqx.field(repr=False)
    losses: Float[Array, " time"]
    tracking_error: Float[Array, " steps"]
    weight_losses: Float[Array, " time"] | None
    weight_gap: Float[Array, " steps"] | None
    status: Status
    verdicts: tuple[Verdict, ...] = eqx.field(static=True, repr=False)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


@dataclasses.dataclass(frozen=True)
class Following:
    """How long, and how closely, gates follow the field.

    Attributes:
        steps: How many steps to take. If an iterator of batches ends sooner, so does the fit, with
            a warning.
        gain: The share of each solved update that is applied. The ledger describes the whole one.
        move_weights: Whether to make a second run in which the weights move. It holds another copy
            of them.
    """

    steps: int
    gain: float = 1.0
    move_weights: bool = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_positive("gain", self.gain)


def follow_field(
    model: PyTree,
    probe: Probe,
    step: WeightStep,
    controller: Controller,
    following: Following,
    *,
    solver: AnySolver = None,
    thresholds: Thresholds | None = None,
    progress: Progress | None = None,
) -> LockedFit:
    """Field-locked fitting: repeat `s <- clip(s + gain * u)`, where `u` imitates one weight step.

    Each field is taken at the frozen weights with the current gates attached, so the weights never
    accumulate. A second run moves them by `gain * eta` on the same batches, with the starting
    gates attached. A step costs one `diagnose_step`; only the first compiles.

    Args:
        model: The frozen model.
        probe: Where the gates follow the weights.
        step: The step to imitate. Here an iterator of support batches gives one batch a step, and
            `etas` and `blocks` play no part. Each run carries its own optimizer state along.
        controller: The gates and their starting values.
        following: The number of steps, and the gain.
        solver: The ridge and the way to solve; by default `AutoSolver()`.
        thresholds: For the verdict at each step.
        progress: Called with the count of steps taken and the loss before the latest.
    """
    check_kind("following", following, Following)
    test = DualityTest(probe, step, controller, solver, thresholds)
    gain, move_weights = following.gain, following.move_weights
    step = dataclasses.replace(step, etas=[], blocks=None, weight=None)
    first, identity = starting_gates(model, controller)
    gates = first
    start = chart_of(model, probe, first)
    frozen = trained = widen(Weights(model, step.parameters))
    model = frozen.model()
    gate_state = weight_state = step.optimizer_state
    if step.optimizer is not None and step.optimizer_state is None:
        gate_state = weight_state = Stepper(step.optimizer).init(frozen.parameters)

    def on(batch: PyTree, state: PyTree) -> WeightStep:
        return dataclasses.replace(step, support=batch, optimizer_state=state)

    rows, losses, weight_losses, tracking, gaps, status = [], [], [], [], [], Status.of()
    origin = np.asarray(observe(model, start))
    wanted = np.zeros_like(origin)
    for index, (batch, is_extra) in enumerate(steps_and_one_more(step.support, following.steps)):
        if move_weights:
            real = take(on(batch, weight_state), trained, first)
            weight_losses.append(float(real.loss))
            trained = _moved(trained, real.direction, np.asarray(gain * step.eta))
            weight_state = real.optimizer_state
            del real
        local = take(on(batch, gate_state), frozen, gates)
        losses.append(float(local.loss))
        if is_extra:
            break
        chart = dataclasses.replace(start, state=gates)
        target = measure(frozen, chart, step, local, test.thresholds.plateau)
        gate_state = local.optimizer_state
        del local
        diagnosis = test.run(model, chart, target, None)
        usable = diagnosis.status.name == "not_converged" and diagnosis.range_residual < 1
        failure = target.status.then(Status.of() if usable else diagnosis.status)
        if not failure:
            status = Status.of(failure.name, step=index)
            break
        update = np.asarray(diagnosis.projection.update, first.values.dtype)
        gates = gates.with_values(gates.values + gain * update).clip()
        rows.append(scalars(diagnosis))
        wanted += gain * np.asarray(getattr(target, step.field))
        reached = np.asarray(observe(model, dataclasses.replace(start, state=gates))) - origin
        tracking.append(_distance(reached, wanted))
        if move_weights:
            gaps.append(_distance(reached, np.asarray(observe(trained.model(), start)) - origin))
        if progress is not None:
            progress(index + 1, losses[-1])

    def column(values: Sequence[float]) -> Array:
        array = np.asarray(values)
        return jnp.asarray(array.astype(origin.dtype) if array.dtype.kind == "f" else array)

    return LockedFit(
        controller=gates.for_model(identity),
        ledger={name: column([row[name] for row in rows]) for name in _LEDGER},
        losses=column(losses),
        tracking_error=column(tracking),
        weight_losses=column(weight_losses) if move_weights else None,
        weight_gap=column(gaps) if move_weights else None,
        status=status,
        verdicts=tuple(Verdict(row["verdict"]) for row in rows),
    )


_moved = eqx.filter_jit(Weights.moved)
_distance = jax.jit(relative_error)
