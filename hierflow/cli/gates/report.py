"""The run folder of `hierflow gates diagnose`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import control, language, plot, runner
from ..._core.results import Evidence
from .console import rows_of

_MEASURED = Evidence.MEASUREMENT
_GOALS = (0.7, 0.5, 0.3, 0.2)
_LADDER = {
    "adjoint_gap": "Probe: are the tangent and its transpose adjoint?",
    "symmetry_gap": "Probe: is the gate kernel symmetric?",
    "optimality": "The solve's recomputed optimality residual",
    "range_residual": "The part of the field that the tangent misses",
    "ridge_bias": "The part of that due to the ridge, which adds in squares",
    "realized_residual": "What is missed when the gate step is really taken",
    "clipped_residual": "The same after clipping to the box",
    "bounded_realized_residual": "The same for the best step inside the box",
    "clipped_fraction": "The share of gates that the clip changed",
    "boundary_fraction": "The share of gates left on the box",
    "clipped_norm": "The share of the update that the clip removed",
}


def write_report(
    study: runner.Study, report: language.DualityReport, options: dict, notes: Sequence[str]
) -> tuple[dict[str, Any], str]:
    """Fill the study, and return its summary and its answer."""
    diagnosis, target = report.diagnosis, report.diagnosis.target
    summary = diagnosis.summary()
    sweep = rows_of(eta=target.etas, gap=target.gaps, plateau=target.plateau)
    secant = report.secant and rows_of(
        fraction=report.secant.fractions, error=report.secant.errors, cosine=report.secant.cosines
    )
    summary.update(
        observable=options["observable"] or "top-k",
        optimizer=options["optimizer"] or "sgd",
        model_fingerprint=report.controller.identity,
        support=report.support,
        calibration=report.calibration,
        random_gate_residuals=diagnosis.random_gate_residuals,
        block_residuals=diagnosis.block_residuals,
        eta_sweep=sweep,
        secant=secant,
        gates_needed=report.budget and report.budget.needed(),
        budget=report.budget and report.budget.rows(),
    )
    answer = _answer(report, summary, options)
    for paragraph in answer:
        study.answer(paragraph)
    for note in notes:
        study.note(note)
    study.summary(**summary)
    study.arrays(field=target.exact, measured=target.measured, metric=diagnosis.metric)
    study.arrays(update=diagnosis.projection.update)
    study.save_file("controller.safetensors", report.controller.save)

    table = functools.partial(study.table, evidence=_MEASURED)
    caption = "The residuals beside their controls, the eta sweep, and the secant if taken."
    figure = plot.diagnosis(diagnosis, report.secant)
    study.figure("diagnosis", figure, caption=caption, evidence=_MEASURED)
    if report.budget is not None:
        _write_budget(study, report.budget)
    study.heading("The ladder")
    rows = [{"quantity": k, "value": summary[k], "meaning": text} for k, text in _LADDER.items()]
    caption = f"Read from the top. Residuals are relative to the {diagnosis.field} field."
    table("ladder", rows, caption=f"{caption} The solve took the {summary['method']} route.")
    if parts := diagnosis.block_residuals:
        rows = rows_of(weights=list(parts), range_residual=list(parts.values()))
        caption = "The range residual of the part of the field that comes from these weights."
        table("blocks", rows, caption=caption)
    study.heading("The step size")
    caption = "The relative gap between the measured step and its first-order value."
    caption += " Rounding raises it at small eta, and curvature at large eta."
    table("eta_sweep", sweep, caption=caption)
    if secant:
        trained = f"these gates after {options['secant_steps']} steps of training on the support"
        end = "the controller" if np.any(report.controller.values) else trained
        study.heading("The secant")
        caption = "The error of the tangent at zero, and the cosine of its drift, on the ray to"
        caption += f" {end}. This measures curvature, and says nothing about duality."
        table("secant", secant, caption=caption)
    return summary, "\n\n".join(answer)


def _answer(report: language.DualityReport, summary: dict[str, Any], options: dict) -> list[str]:
    diagnosis = report.diagnosis
    draws = ", ".join(f"{value:.3g}" for value in np.asarray(diagnosis.random_gate_residuals))
    controls = f"A random field leaves {diagnosis.random_field_residual:.3g}".replace("nan", "?")
    controls += f"; random gates leave {draws.replace('nan', '? (unconverged)')}." if draws else "."
    parameters, warm_up = options["parameters"], options["warm_up"]
    moved = f"the weights {', '.join(parameters)}" if parameters else "all weights"
    moved += f" after {warm_up} rows of warm-up," if warm_up else ""
    return [
        f"Verdict: {diagnosis.verdict.value.replace('_', ' ')}. {diagnosis.reason} {controls}",
        f"This is one measurement, of one {summary['optimizer']} step on {moved} with eta = "
        f"{diagnosis.eta:g}, seen on the {summary['observable']} logits (D = "
        f"{diagnosis.dimension}) by k = {diagnosis.gates} gates. Support: {report.support}. "
        f"Calibration: {report.calibration}.",
        f"Next: {diagnosis.advice}",
        *([f"Gate budget: {report.budget.advice()}"] if report.budget else []),
    ]


def _write_budget(study: runner.Study, budget: control.GateBudget) -> None:
    study.heading("The gate budget")
    caption = (
        "What each family's most salient gates miss of the field, on examples that their step was "
        "not fitted on, with no ridge and no box."
    )
    study.figure("budget", plot.gate_budget(budget), caption=caption, evidence=_MEASURED)
    goals = sorted({*_GOALS, budget.thresholds.epsilon}, reverse=True)
    rows = [{"goal": goal, **budget.needed(goal)} for goal in goals]
    caption = "The fewest gates that reach each residual. An empty cell means that none tested do."
    study.table("gates_needed", rows, caption=caption, evidence=_MEASURED)
    study.table("budget", budget.rows(), evidence=_MEASURED, report=False)
