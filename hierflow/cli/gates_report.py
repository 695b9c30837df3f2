"""The run folder of `hierflow gates diagnose`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import control, language, runner
from .._core.results import Evidence
from .gates_options import Diagnose

_MEASURED = Evidence.MEASUREMENT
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
    study: runner.Study, report: language.DualityReport, options: Diagnose, notes: Sequence[str]
) -> tuple[dict[str, Any], str]:
    """Fill the study, and return its summary and its answer."""
    diagnosis, target = report.diagnosis, report.diagnosis.target
    summary = diagnosis.summary()
    sweep = _rows(eta=target.etas, gap=target.gaps, plateau=target.plateau)
    secant = report.secant and _rows(
        fraction=report.secant.fractions, error=report.secant.errors, cosine=report.secant.cosines
    )
    summary.update(
        observable=options.observable or "top-k",
        optimizer=options.optimizer or "sgd",
        model_fingerprint=report.controller.identity,
        support=report.support,
        calibration=report.calibration,
        random_gate_residuals=diagnosis.random_gate_residuals,
        block_residuals=diagnosis.block_residuals,
        eta_sweep=sweep,
        secant=secant,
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

    study.figure(
        "diagnosis",
        _figure(diagnosis, report.secant),
        caption="The residuals beside their controls, the eta sweep, and the secant if taken.",
        evidence=_MEASURED,
    )
    study.heading("The ladder")
    study.table(
        "ladder",
        [{"quantity": k, "value": summary[k], "meaning": text} for k, text in _LADDER.items()],
        caption=f"Read from the top. Residuals are relative to the {diagnosis.field} field. The "
        f"solve took the {summary['method']} route.",
        evidence=_MEASURED,
    )
    if parts := diagnosis.block_residuals:
        rows = _rows(weights=list(parts), range_residual=list(parts.values()))
        caption = "The range residual of the part of the field that comes from these weights."
        study.table("blocks", rows, caption=caption, evidence=_MEASURED)
    study.heading("The step size")
    study.table(
        "eta_sweep",
        sweep,
        caption="The relative gap between the measured step and its first-order value. Rounding "
        "raises it at small eta, and curvature at large eta.",
        evidence=_MEASURED,
    )
    if secant:
        trained = f"these gates after {options.secant_steps} steps of training on the support"
        study.heading("The secant")
        study.table(
            "secant",
            secant,
            caption="The error of the tangent at zero, and the cosine of its drift, on the ray to "
            f"{'the controller' if np.any(report.controller.values) else trained}. This measures "
            "curvature, and says nothing about duality.",
            evidence=_MEASURED,
        )
    return summary, "\n\n".join(answer)


def _answer(
    report: language.DualityReport, summary: dict[str, Any], options: Diagnose
) -> list[str]:
    diagnosis = report.diagnosis
    draws = ", ".join(f"{value:.3g}" for value in np.asarray(diagnosis.random_gate_residuals))
    controls = f"A random field leaves {diagnosis.random_field_residual:.3g}".replace("nan", "?")
    controls += f"; random gates leave {draws.replace('nan', '? (unconverged)')}." if draws else "."
    moved = f"the weights {', '.join(options.parameters)}" if options.parameters else "all weights"
    return [
        f"Verdict: {diagnosis.verdict.value.replace('_', ' ')}. {diagnosis.reason} {controls}",
        f"This is one measurement, of one {summary['optimizer']} step on {moved} with eta = "
        f"{diagnosis.eta:g}, seen on the {summary['observable']} logits (D = "
        f"{diagnosis.dimension}) by k = {diagnosis.gates} gates. Support: {report.support}. "
        f"Calibration: {report.calibration}.",
        f"Next: {diagnosis.advice}",
    ]


def _figure(diagnosis: control.Diagnosis, secant: control.Secant | None) -> Any:
    figure, axes = runner.subplots(1, 2 if secant is None else 3)
    bars = {
        "range": (diagnosis.range_residual, "C0"),
        "realized": (diagnosis.realized_residual, "C0"),
        "clipped": (diagnosis.clipped_residual, "C0"),
        **{
            f"random gates {draw}": (value, "C1")
            for draw, value in enumerate(diagnosis.random_gate_residuals, 1)
        },
        "random field": (diagnosis.random_field_residual, "0.6"),
    }
    values, colours = zip(*bars.values())
    axes[0].barh(list(bars), np.array(values), color=colours)
    axes[0].axvline(diagnosis.thresholds.epsilon, color="C6", linestyle="--")
    axes[0].invert_yaxis()
    axes[0].set(xlabel="residual (dashed: epsilon)", title="Ladder and controls")
    target = diagnosis.target
    # A gap of exactly zero has no place on a log axis.
    axes[1].loglog(target.etas, np.maximum(target.gaps, 1e-16), "o-")
    axes[1].axhline(target.plateau_tolerance, color="C6", linestyle="--", label="plateau")
    axes[1].axvline(diagnosis.eta, color="C1", linestyle=":", label="eta used")
    axes[1].set(xlabel="eta", ylabel="gap", title="Measured against exact field")
    axes[1].legend()
    if secant is not None:
        axes[2].plot(secant.fractions, secant.errors, "o-", label="secant error")
        axes[2].plot(secant.fractions, 1 - np.asarray(secant.cosines), "s-", label="1 - cosine")
        axes[2].set(xlabel="fraction of the trained gates", title="Curvature along the ray")
        axes[2].legend()
    return figure


def _rows(**columns: Any) -> list[dict[str, Any]]:
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()))
    return [dict(zip(columns, row)) for row in rows]
