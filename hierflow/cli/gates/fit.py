"""`hierflow gates fit`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ... import control, language
from ..._core.checks import check_count
from ..._core.results import Estimate
from ...language.gating.fitting import usual_packing
from ...language.text.splits import unseen
from . import options as flags
from .console import Console
from .shared import (
    Outcome,
    claim_target,
    computing,
    duality_arguments,
    given,
    key_of,
    packing_flags,
    read,
    table,
    with_gates,
)
from .use import numbers, score

_VALIDATION = ("validation", "validation_size", "validate_every", "patience")
_ORDINARY = ("learning_rate", *_VALIDATION, "retain", "retain_weight")
_OBSERVED = ("calibration", "calibration_size", "observable", "top_k")
_LOCKED = (*_OBSERVED, "optimizer", "warm_up", "eta", "parameters", "ridge")
_LOCKED_STEPS, _LOCKED_ETA = 5, 1e-4


def run_fit(options: flags.Fit, console: Console) -> Outcome:
    """Fit a controller and write it."""
    # The controller is written before the last scores, so an interrupted fit may have left one.
    is_resumed = options.resume and _checkpoint(options).exists()
    claim_target(options.out, options.overwrite or is_resumed, console)
    _check_flags(options)
    examples = read(options.examples, options)
    held_out: list[language.Example] = []
    with computing(options):
        split_key, key = jax.random.split(key_of(options.seed))
        if check_count("--held-out", options.held_out, 0):
            examples, held_out = language.split_examples(examples, options.held_out, key=split_key)
        if options.field_locked:
            model, fit = _locked(options, examples, key, console)
        else:
            model, fit = _ordinary(options, examples, held_out, key, console)
            console.obsolete.append(_checkpoint(options))
        if fit.status or fit.status.step > 0:
            _save(fit.controller, options)
        if not fit.status:
            for file in console.obsolete:
                file.unlink(missing_ok=True)
            kept = f"; {options.out} holds the gates until then" if fit.status.step > 0 else ""
            raise RuntimeError(f"The fit stopped ({fit.status.message}){kept}.")
        result, lines = _describe(fit)
        if held_out:
            result["held_out"], text = score(model, held_out, fit.controller, options, console)
            lines.append(f"Held out: {text}")
    lines += [f"Advice: {fit.advice}"] if fit.advice else []
    return {"out": options.out, **result}, "\n".join([*lines, f"Wrote {options.out}."])


def _check_flags(options: flags.Fit) -> None:
    misplaced = list(given(options, _ORDINARY if options.field_locked else _LOCKED))
    if options.resume and options.field_locked:
        misplaced.append("resume")
    if misplaced:
        kind = "an ordinary fit" if options.field_locked else "a fit with --field-locked"
        raise ValueError(f"--{misplaced[0].replace('_', '-')} applies only to {kind}.")
    if options.validation and options.validation_size is not None:
        raise ValueError("Give --validation or --validation-size, not both.")


def _save(controller: control.Controller, options: flags.Fit) -> None:
    is_kept = options.out.exists() and not options.overwrite
    if is_kept and not np.array_equal(controller.load(options.out).values, controller.values):
        raise FileExistsError(f"{options.out} is not from this fit. Move it, or --overwrite.")
    controller.save(options.out)


def _checkpoint(options: flags.Fit) -> Path:
    return options.out.with_name(f"{options.out.name}.checkpoint")


def _ordinary(
    options: flags.Fit,
    examples: list[language.Example],
    held_out: list[language.Example],
    key: PRNGKeyArray,
    console: Console,
) -> tuple[language.LanguageModel, language.Fit]:
    checkpoint = _checkpoint(options)
    if checkpoint.exists() and not (options.resume or options.overwrite):
        raise FileExistsError(
            f"{checkpoint} holds an interrupted fit. Give --resume to go on with it, or "
            "--overwrite to start again."
        )
    if options.resume and not checkpoint.exists():
        warnings.warn(f"There is no {checkpoint}, so the fit starts afresh.", stacklevel=1)
    training = language.Training(**given(options, ("steps", "learning_rate")))
    settings: dict = {"checkpoint": checkpoint, "key": key, "progress": console}
    settings |= {"validation": _validation(options, held_out), "retention": _retention(options)}
    model, gates = with_gates(options)
    settings["packing"] = dataclasses.replace(usual_packing(model), **packing_flags(options))
    if not options.resume:
        checkpoint.unlink(missing_ok=True)
    try:
        return model, language.fit_controller(model, examples, gates, training, **settings)
    except KeyboardInterrupt as stop:
        if checkpoint.exists():
            stop.add_note(f"The same command with --resume goes on from {checkpoint}.")
        raise


def _validation(
    options: flags.Fit, held_out: list[language.Example]
) -> language.Validation | Literal["auto"] | None:
    if not given(options, _VALIDATION):
        return "auto"
    if options.validation_size == 0:
        return None
    examples: list[language.Example] | int | None = options.validation_size
    if options.validation:
        examples = unseen(read(options.validation, options), held_out, "validation", "held out")
    every = language.Validation.every if options.validate_every is None else options.validate_every
    return language.Validation(examples, every, options.patience)


def _retention(options: flags.Fit) -> language.Retention:
    text, weight = None, options.retain_weight
    if options.retain and (str(options.retain) != "sample" or options.retain.is_file()):
        text = read(options.retain, options)
    if weight is None:
        weight = language.Retention.weight if options.retain else 0.0
    return language.Retention(text, weight)


def _locked(
    options: flags.Fit, examples: list[language.Example], key: PRNGKeyArray, console: Console
) -> tuple[language.LanguageModel, language.Fit]:
    arguments = duality_arguments(options, examples, size=None, eta=_LOCKED_ETA)
    following = control.Following(_LOCKED_STEPS if options.steps is None else options.steps)
    model, gates = with_gates(options)
    return model, language.follow_field(
        model, **arguments, gates=gates, following=following, key=key, progress=console
    )


def _describe(fit: language.Fit) -> tuple[dict[str, Any], list[str]]:
    size, on_box = fit.controller.size, language.inspect_controller(fit.controller)["on_box"]
    result = {"gates": size, "box": fit.controller.box, "on_box": on_box, "losses": fit.losses}
    result |= {"epochs": fit.epochs, "usage": fit.usage, "advice": fit.advice}
    lines = [
        f"Fitted {size} gates for {len(fit.losses) - 1} steps, {fit.epochs:.3g} passes over "
        f"{fit.usage}.",
        f"The loss was {fit.losses[0]:.4f} on the first batch and {fit.losses[-1]:.4f} on the "
        f"last; {on_box:.0%} of the gates are on the box.",
    ]
    if fit.locked is not None:
        result.update(calibration=fit.calibration, ledger=(ledger := _ledger(fit.locked)))
        shown = ("step", "verdict", "range_residual", "clipped_residual", "weight_gap")
        lines += [f"Observed {fit.calibration}.", table(ledger, shown)]
    if (seen := fit.validation) is not None:
        tried = [candidate._asdict() for candidate in seen.candidates]
        result["validation"] = vars(seen) | {"best": seen.best._asdict(), "candidates": tried}
        lines.append(
            f"Kept step {seen.best.step}, with box {seen.best.box:g} and rate "
            f"{seen.best.learning_rate:g}. Its validation loss is {seen.best.loss:.4f}, from "
            f"{seen.losses[0]:.4f} at the start, on {seen.usage}."
        )
        lines += [table(tried)] if len(tried) > 1 else []
    elif fit.locked is None:
        lines.append("There was no validation, so these are the gates of the last step.")
    if (other := fit.forgetting) is not None:
        result["forgetting"] = numbers(other)
        change = Estimate(other.loss_change, other.loss_change_error)
        lines.append(
            f"Forgetting: on other text that was never trained on, the loss of "
            f"{other.base_loss:.4f} changed by {change:.4f} ({other.usage})."
        )
    return result, lines


def _ledger(locked: control.LockedFit) -> list[dict[str, Any]]:
    columns = {"verdict": [verdict.value for verdict in locked.verdicts], **locked.ledger}
    columns |= given(locked, ("tracking_error", "weight_gap"))
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()))
    return [{"step": step, **dict(zip(columns, row))} for step, row in enumerate(rows, 1)]
