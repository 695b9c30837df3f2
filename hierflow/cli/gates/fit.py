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
from ...control.duality.solvers import Solver
from ...language.gating.answers import small_set_of_answers
from ...language.gating.fitting import usual_packing
from ...language.text.splits import unseen
from .console import Console, rows_of, table
from .options import Duality, Experiment, File, Flags, Outcome, Writer, flags_of, key_of
from .use import describe_scores, numbers

_LOCKED_STEPS, _LOCKED_ETA = 5, 1e-4
_Rate: Any = flags_of(language.Training, "learning_rate")
_Validation: Any = flags_of(language.Validation, "patience", validate_every="every")
_Retention: Any = flags_of(language.Retention, retain_weight="weight")
_Steps: Any = flags_of(language.Training, "steps")


class Ordinary(_Retention, _Validation, _Rate, Flags):
    """The flags that a field-locked fit has no use for."""

    validation: Path | None = None
    """Score these examples during the fit, and keep the gates that do best on them."""
    validation_size: int | None = None
    """Or split this many off the examples; by default a fifth of 25 or more. 0 is none."""
    retain: Path | None = None
    """Other text, or `sample`, on which to penalise change. By default it is only reported."""
    resume: bool = False
    """Go on from the checkpoint that an interrupted fit left beside --out."""


class Fit(Experiment, Ordinary, _Steps, Writer):
    examples: File
    """A JSONL, JSON, CSV or text file; or sample, sample:routing or sample:extraction."""
    held_out: int = 0
    """Keep this many examples out of the fit, and score them afterwards."""
    field_locked: bool = False
    """Imitate weight steps, by default 5 with --eta 1e-4. Only this takes the flags of the step."""

    @property
    def _checkpoint(self) -> Path:
        return self.out.with_name(f"{self.out.name}.checkpoint")

    def run(self, console: Console) -> Outcome:
        # The controller is written before the last scores, so an interrupted fit may have left one.
        self.claim_out(console, may_exist=self.resume and self._checkpoint.exists())
        for field in dataclasses.fields(Ordinary if self.field_locked else Duality):
            if self.is_given(field.name):
                kind = "an ordinary fit" if self.field_locked else "a fit with --field-locked"
                raise ValueError(f"--{field.name.replace('_', '-')} applies only to {kind}.")
        examples = self.read(self.examples)
        # A few held-out examples may lack some of the labels.
        options = self.packing()
        options.update(answers=small_set_of_answers(examples), progress=console)
        held_out: list[language.Example] = []
        order, key = jax.random.split(key_of(self.seed))
        if check_count("--held-out", self.held_out, 0):
            examples, held_out = language.split_examples(examples, self.held_out, key=order)
        if self.field_locked:
            fit = self._locked(examples, key, console)
        else:
            fit = self._ordinary(examples, held_out, key, console)
            console.obsolete.append(self._checkpoint)
        if fit.status or fit.status.step > 0:
            self._save(fit.controller)
        if not fit.status:
            for file in console.obsolete:
                file.unlink(missing_ok=True)
            kept = f"; {self.out} holds the gates until then" if fit.status.step > 0 else ""
            raise RuntimeError(f"The fit stopped ({fit.status.message}){kept}.")
        result, lines = _describe(fit)
        if held_out:
            scores = language.evaluate(self.start[0], held_out, fit.controller, **options)
            result["held_out"], text = describe_scores(scores)
            lines.append(f"Held out: {text}")
        lines += [f"Advice: {fit.advice}"] if fit.advice else []
        return {"out": self.out, **result}, "\n".join([*lines, f"Wrote {self.out}."])

    def _save(self, controller: control.Controller) -> None:
        is_kept = self.out.exists() and not self.overwrite
        if is_kept and not np.array_equal(controller.load(self.out).values, controller.values):
            raise FileExistsError(f"{self.out} is not from this fit. Move it, or --overwrite.")
        controller.save(self.out)

    def _ordinary(
        self, examples: list, held_out: list, key: PRNGKeyArray, console: Console
    ) -> language.Fit:
        checkpoint = self._checkpoint
        if checkpoint.exists() and not (self.resume or self.overwrite):
            raise FileExistsError(
                f"{checkpoint} holds an interrupted fit. Give --resume to go on with it, or "
                "--overwrite to start again."
            )
        if self.resume and not checkpoint.exists():
            warnings.warn(f"There is no {checkpoint}, so the fit starts afresh.", stacklevel=1)
        training = language.Training(**self.given(language.Training))
        settings: dict = {"checkpoint": checkpoint, "key": key, "progress": console}
        settings |= {"validation": self._validation(held_out), "retention": self._retention()}
        model, gates = self.start
        settings["packing"] = dataclasses.replace(usual_packing(model), **self.packing())
        if not self.resume:
            checkpoint.unlink(missing_ok=True)
        try:
            return language.fit_controller(model, examples, gates, training, **settings)
        except KeyboardInterrupt as stop:
            if checkpoint.exists():
                stop.add_note(f"The same command with --resume goes on from {checkpoint}.")
            raise

    def _validation(self, held_out: list) -> language.Validation | Literal["auto"] | None:
        self.refuse_both("validation", "validation_size")
        examples: list[language.Example] | int | None = self.validation_size
        if self.validation:
            examples = unseen(self.read(self.validation), held_out, "validation", "held out")
        if examples is None and not self.given(language.Validation):
            return "auto"
        if examples == 0:
            return None
        return language.Validation(examples, **self.given(language.Validation))

    def _retention(self) -> language.Retention:
        text, usual = None, {} if self.retain else {"weight": 0.0}
        if self.retain and (str(self.retain) != "sample" or self.retain.is_file()):
            text = self.read(self.retain)
        return language.Retention(text, **usual | self.given(language.Retention))

    def _locked(self, examples: list, key: PRNGKeyArray, console: Console) -> language.Fit:
        options = self.duality(examples, size=None, eta=_LOCKED_ETA)
        options["solver"] = control.AutoSolver(**self.given(Solver))
        steps = _LOCKED_STEPS if self.steps is None else self.steps
        options["following"] = control.Following(steps)
        model, options["gates"] = self.start
        return language.follow_field(model, **options, key=key, progress=console)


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
    if (locked := fit.locked) is not None:
        verdicts = [verdict.value for verdict in locked.verdicts]
        gaps = {"tracking_error": locked.tracking_error, "weight_gap": locked.weight_gap}
        ledger = rows_of(
            step=range(1, len(verdicts) + 1), verdict=verdicts, **locked.ledger, **gaps
        )
        result.update(calibration=fit.calibration, ledger=ledger)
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
