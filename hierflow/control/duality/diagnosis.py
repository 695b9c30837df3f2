"""One call from a model, a probe, a weight step and a controller to the duality verdict."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._core.checks import check_count
from ..._core.random import generator_of
from ..._core.results import AbstractResult, Evidence, Status
from ..gates.controller import Controller
from ..gates.selection import draw_gates
from ..gates.taps import list_sites
from .chart import Chart
from .field import TargetField, step_field
from .ladder import measure_ladder, observed_space
from .probe import Probe, chart_of, check_kind
from .projection import Inputs, Projection
from .solvers import AnySolver, checked_solver
from .step import WeightStep
from .verdict import Thresholds, Verdict, power_of, read_ladder, rounding_of


class Diagnosis(AbstractResult):
    """Whether bounded gates can do what one weight step does, and the numbers behind the answer.

    Attributes:
        verdict: The conclusion.
        reason: Why, in a sentence or two.
        advice: What to try next.
        power: "full", "weak" (`D < 2k`) or "unable to refute" (`D <= k`), counting active gates.
        range_residual: `|d - B u| / |d|`.
        realized_residual: `|d - (F(s + u) - F(s))| / |d|`.
        clipped_residual: The same after clipping `s + u` to the box.
        bounded_residual: The range residual of the box-constrained update.
        bounded_realized_residual: Its realized residual.
        clipped_fraction: The share of gates that the clip changed.
        boundary_fraction: The share of gates that it left on the box.
        clipped_norm: `|u - u_applied| / |u|`.
        random_field_residual: The range residual of one Gaussian field, near `sqrt(1 - rank / D)`.
        random_gate_residuals: That of the real field for each draw of random gates.
        block_residuals: That of each requested weight block's part of the field.
        metric: The diagonal of `M`.
        projection: The solve, with its update, probes, ridge bias and ridge sweep.
        target: The field, with its `eta` sweep.
        dimension: `D`, after padding and centring are taken out.
        gates: `k`. `projection.active` leaves out the gates that are silent on this batch.
        eta: The step size.
        field: Which field was projected, "exact" or "measured".
        thresholds: What the residuals were compared with.

    A control whose solve did not converge has a NaN residual.
    """

    verdict: Verdict = eqx.field(static=True)
    reason: str = eqx.field(static=True)
    advice: str = eqx.field(static=True)
    power: str = eqx.field(static=True)
    range_residual: Float[Array, ""]
    realized_residual: Float[Array, ""]
    clipped_residual: Float[Array, ""]
    bounded_residual: Float[Array, ""]
    bounded_realized_residual: Float[Array, ""]
    clipped_fraction: Float[Array, ""]
    boundary_fraction: Float[Array, ""]
    clipped_norm: Float[Array, ""]
    random_field_residual: Float[Array, ""]
    random_gate_residuals: Float[Array, " draws"]
    block_residuals: dict[str, Array]
    metric: Float[Array, " gates"] = eqx.field(repr=False)
    projection: Projection = eqx.field(repr=False)
    target: TargetField = eqx.field(repr=False)
    status: Status
    dimension: int = eqx.field(static=True)
    gates: int = eqx.field(static=True)
    eta: float = eqx.field(static=True)
    field: str = eqx.field(static=True)
    thresholds: Thresholds = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The paths of the weights that passed the parameter filter."""
        return self.target.parameters

    def summary(self) -> dict[str, Any]:
        """The verdict and every scalar as plain Python values; `None` where one is not finite."""
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in scalars(self).items()
        }

    def by_group(self, groups: Int[ArrayLike, "..."]) -> dict[str, float]:
        """The one solve, split over groups of the observable's entries, numbered from zero.

        `residual_g` is group `g`'s remainder over its own field. It exceeds 1 where the gates
        disturb a group with a small field to serve another. `field_share_g` and `missed_share_g`
        are its squared field and remainder over the whole squared field.
        """
        field = getattr(self.target, self.field)
        labels = np.broadcast_to(groups, field.shape).ravel()
        wanted, missed = (
            np.bincount(labels, np.asarray(part, float).ravel() ** 2)
            for part in (field, self.projection.remainder)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            parts = {"residual": np.sqrt(missed / wanted)}
            parts |= {"field_share": wanted / wanted.sum(), "missed_share": missed / wanted.sum()}
        return {f"{name}_{g}": float(v) for name, part in parts.items() for g, v in enumerate(part)}


def scalars(diagnosis: Diagnosis) -> dict[str, Any]:
    """The single values of a diagnosis, of its solve and of its field, by name."""
    projection, target = diagnosis.projection, diagnosis.target
    values = {
        **vars(projection),
        **vars(diagnosis),
        "verdict": diagnosis.verdict.value,
        "active_gates": projection.active,
        "field_gap": target.gap,
        "best_eta": target.best_eta,
        "loss": target.loss,
        "support_batches": target.batches,
        "epsilon": diagnosis.thresholds.epsilon,
    }
    if diagnosis.random_gate_residuals.size:
        values["random_gate_residual"] = np.mean(np.asarray(diagnosis.random_gate_residuals))
    del values["active"], values["evidence"]
    return {
        name: np.asarray(value).item()
        for name, value in values.items()
        if isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0
    }


def diagnose_step(
    model: PyTree,
    probe: Probe,
    step: WeightStep,
    controller: Controller,
    *,
    solver: AnySolver = None,
    thresholds: Thresholds | None = None,
    random_gates: int = 0,
    key: PRNGKeyArray | None = None,
) -> Diagnosis:
    """Test whether a bounded step of the gates reproduces one weight step on an observable.

    The step uses the support only. The observable, its tangent `B` and the metric use the
    calibration batch only. The cost is one `step_field`, one `project` and five forward passes.
    Programs are compiled once for each loss and observable object and each shape.

    Args:
        model: The frozen model, any pytree. It is never changed.
        probe: What is observed.
        step: The weight step. The part of the field from each of its `blocks` is projected too.
        controller: The gates, at the state to test.
        solver: The ridge and the way to solve; by default `AutoSolver()`.
        thresholds: Epsilon and the other thresholds.
        random_gates: How many controls to draw: `k` random gates from the controller's sites.
        key: For the random field and the random gates; a fixed one by default.
    """
    test = DualityTest(probe, step, controller, solver, thresholds, random_gates)
    chart = chart_of(model, probe, controller)
    target = step_field(model, probe, step, chart.state, plateau_tolerance=test.thresholds.plateau)
    if not target.status:
        raise ValueError(
            f"The target field is not finite (the support loss is {float(target.loss):g}). Look "
            "for NaN or infinity in the weights, the batches and the optimizer state, or lower eta."
        )
    diagnosis = test.run(model, chart, target, key)
    if diagnosis.status.name == "non_finite":
        raise ValueError("The gate tangent or the activation metric is not finite on this batch.")
    return diagnosis


class DualityTest:
    """The checked arguments of `diagnose_step`, which test a field against a chart's controller."""

    def __init__(
        self,
        probe: Probe,
        step: WeightStep,
        controller: Controller,
        solver: AnySolver,
        thresholds: Thresholds | None,
        random_gates: int = 0,
    ):
        if not isinstance(controller, Controller) or not controller.size:
            raise ValueError("controller must be a Controller with gates, as select_gates returns.")
        self.probe, self.step, self.solver = probe, step, checked_solver(solver)
        self.thresholds = thresholds or Thresholds()
        self.random_gates = check_count("random_gates", random_gates, 0)
        check_kind("step", step, WeightStep)
        check_kind("thresholds", self.thresholds, Thresholds)

    def run(
        self, model: PyTree, chart: Chart, target: TargetField, key: PRNGKeyArray | None
    ) -> Diagnosis:
        controller = chart.state
        noise_generator, gate_generator = generator_of(key).spawn(2)
        dimension, noise = observed_space(target.baseline, target.exact, noise_generator)
        dimension = self.probe.dimension or dimension
        others = np.stack([noise, *map(np.ravel, target.blocks.values())])
        field = getattr(target, self.step.field)
        # The limits go in as arrays, so that other values do not compile again.
        inputs = Inputs(field, np.asarray(self.thresholds.probe), other_fields=jnp.asarray(others))

        def ladder_of(gates: Controller, box: float) -> dict[str, Any]:
            return measure_ladder(model, chart, gates, inputs, self.solver, np.asarray(box))

        ladder, controls = ladder_of(controller, controller.box), []
        if self.random_gates:
            reached = list_sites(chart.observable, model, chart.batch)
            widths = {site: reached[site] for site in controller.widths}
            for _ in range(self.random_gates):
                gates = draw_gates(widths, controller.size, gate_generator, controller.box)
                gates = gates.with_values(np.zeros(gates.size, controller.values.dtype))
                control = ladder_of(gates, np.inf)["projection"]
                # A residual is known to a tenth even where rounding leaves the update in doubt.
                is_close = control.least_residual > 0.9 * control.range_residual
                controls.append(control.range_residual if control.converged or is_close else np.nan)

        projection = ladder["projection"]
        of_noise, *of_blocks = map(jax.device_put, np.asarray(projection.other_residuals))
        unread = Diagnosis(
            **ladder,
            verdict=Verdict.FAILED_PROBE,
            reason="",
            advice="",
            power=power_of(dimension, int(projection.active), self.thresholds),
            random_field_residual=of_noise,
            random_gate_residuals=jnp.asarray(np.array(controls, field.dtype)),
            block_residuals=dict(zip(target.blocks, of_blocks)),
            target=target,
            dimension=dimension,
            gates=controller.size,
            eta=float(self.step.eta),
            field=self.step.field,
            thresholds=self.thresholds,
        )
        rounding = rounding_of(target.baseline)
        verdict, reason, advice = read_ladder(scalars(unread), rounding, self.thresholds)
        return dataclasses.replace(unread, verdict=verdict, reason=reason, advice=advice)
