"""Choosing gates on a language model and training them on its loss."""

import dataclasses
import os
import warnings
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ... import control
from ..._core.results import AbstractResult, Evidence, Status
from ..network.model import LanguageModel, check_controller, tied_to
from ..network.sites import stream_sites
from ..text.batches import Packing, Usage
from ..text.encoding import is_templated
from ..text.examples import Example, Examples, as_examples
from ..text.samples import other_text
from ..text.splits import Progress, distinct, shuffled, silent, split_examples, unseen
from .checkpoints import Checkpoint, is_from_opt_in_end_token
from .evaluation import Evaluation, evaluate
from .inspection import share_on_box
from .options import Gates, Retention, Training, Validation
from .trials import LEAST_GAIN, Problem, Setting, Trial

# The defaults come from the measurements of tests/benchmarks/language_defaults.py.
_SITES, _BOX, _MOST_STREAM_GATES = "foldable", 2.0, 5000
# Adam moves every gate alike, and the blocks' changes add up, so a deeper model gets a lower rate.
_RATE, _BLOCKS_AT_RATE = 0.05, 6
_PASSES, _STEP_LIMITS, _LONGER_WITH_VALIDATION = 5, (50, 2000), 3
# A fifth of fewer examples than this would choose the gates more by chance than by merit.
_FEWEST_TO_VALIDATE, _MOST_HELD_OUT = 25, 64
_ONLY_MEASURED = Retention(weight=0.0)
# Each box that `box="auto"` tries, with a rate at which Adam can cross it in 10 to 60 steps.
_AUTOMATIC = ((0.1, 0.01), (0.5, 0.03), (2.0, 0.03), (2.0, 0.1))
_CROWDED_BOX = 0.5


class Candidate(NamedTuple):
    """A box and a rate that a fit tried, and its lowest validation loss with the step of that."""

    box: float
    learning_rate: float | None
    loss: float
    step: int


class Validated(AbstractResult):
    """What a fit saw on its validation examples.

    They chose the gates, so their loss is a little optimistic. Report that of other examples.

    Attributes:
        best: The box, the rate and the step whose gates were kept.
        candidates: Each box and rate that was tried.
        steps: The steps at which the best candidate was scored.
        losses: Its validation loss at each.
        usage: The validation examples.
    """

    best: Candidate = eqx.field(static=True)
    candidates: tuple[Candidate, ...] = eqx.field(static=True)
    steps: Int[np.ndarray, " checks"]
    losses: Float[np.ndarray, " checks"]
    usage: Usage = eqx.field(static=True)


class Fit(AbstractResult):
    """A fitted controller, and what it was fitted on.

    Attributes:
        controller: The gates, inside their box and tied to the model.
        losses: Entry `t` is the loss after `t` steps, on the row of the next step, without any
            penalty. It is shorter after an early stop, and NaN after divergence.
        locked: For a field-locked fit, its ledger and the run in which the weights move.
        epochs: Passes over the examples. Below one, some were never seen.
        usage: The examples that the rows were drawn from.
        calibration: For a field-locked fit, the examples that were observed.
        validation: Its losses and what they chose, if there was any.
        forgetting: The scores of other text. Their `loss_change` is what was forgotten.
        advice: What to change, if the fit shows a sign of a poor setting; otherwise empty.
    """

    controller: control.Controller
    losses: Float[Array, " time"]
    locked: "control.LockedFit | None"
    status: Status
    epochs: float = eqx.field(static=True)
    usage: Usage = eqx.field(static=True)
    calibration: Usage | None = eqx.field(static=True, default=None)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    validation: Validated | None = None
    forgetting: Evaluation | None = None
    advice: str = eqx.field(static=True, default="")


def fit_controller(
    model: LanguageModel,
    examples: Examples,
    gates: Gates | control.Controller = Gates(),
    training: Training = Training(),
    *,
    packing: Packing | None = None,
    validation: Validation | Literal["auto"] | None = "auto",
    retention: Retention | None = _ONLY_MEASURED,
    checkpoint: str | os.PathLike[str] | None = None,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> Fit:
    """Teach a frozen model the completions with gates, and to stop after them.

    A step is one backward pass over one row of tokens, with no weight gradient. A penalty adds a
    row of its own, and an automatic box runs up to four fits.

    Args:
        examples: As in `pack`.
        gates: How to choose gates, or a controller to go on training.
        training: The optimizer and the number of steps.
        packing: How examples become rows of tokens. By default a row holds about eight.
        validation: Scores the fit as it goes, and keeps the best gates. By default it takes a
            fifth of the examples, if there are 25 or more. An automatic box always has one.
        retention: Penalises and measures the change on other text; by default it only measures.
        checkpoint: A file in which the fit stores its state. If it exists, the fit goes on from
            there, to the same bits as without the interruption.
        key: For the order of the examples, the splits and random gates; a fixed one by default.
        progress: Called as `progress(label, done, total)`.
    """
    key = jax.random.key(0) if key is None else key
    shuffle_key, choice_key, order_key = jax.random.split(key, 3)
    packing = packing or usual_packing(model)
    if packing.end_token is None:
        ends = usual_packing(model).end_token and not is_from_opt_in_end_token(checkpoint)
        packing = dataclasses.replace(packing, end_token=ends)
    given, checked, checked_usage = as_examples(examples), None, None
    chat, box = is_templated(given, packing.chat), gates.box or _BOX
    if not isinstance(gates, Gates):
        check_controller(model, gates, chat)
    candidates = _candidates(box, training, model.config.blocks)
    if not isinstance(validation, Validation):
        if validation not in ("auto", None):
            raise TypeError("validation must be Validation(examples), 'auto' or None.")
        has_enough = validation == "auto" and len(distinct(given)) >= _FEWEST_TO_VALIDATE
        validation = Validation() if has_enough or box == "auto" else None
    other, measured = _split_other(retention, given, jax.random.fold_in(key, 4))
    if validation is not None:
        given, aside, offered = _split_validation(given, validation, jax.random.fold_in(key, 3))
        checked, checked_usage = packing.pack(model, aside)
        checked_usage = dataclasses.replace(checked_usage, available=offered)
    batch, usage = packing.pack(model, shuffled(given, shuffle_key))
    if isinstance(gates, Gates):
        gates = dataclasses.replace(gates, sites=_SITES if gates.sites is None else gates.sites)
        is_on_stream = gates.widths(model).keys() <= stream_sites(model.config).keys()
        size = gates.size(model, _MOST_STREAM_GATES if is_on_stream else np.inf)
        gates = gates.make(model, size, batch, choice_key, progress)
    plain = Packing(packing.batch_tokens, packing.max_length)
    weight = retention.weight if retention and retention.weight else 0.0
    usual_steps = int(np.clip(_PASSES * len(batch), *_STEP_LIMITS))
    problem = Problem(
        model,
        batch,
        gates.without_identity().clip(max(own for own, _ in candidates)),
        candidates,
        training.optimizer,
        training.steps or usual_steps * (_LONGER_WITH_VALIDATION if validation else 1),
        order_key,
        validation,
        checked,
        other=plain.pack(model, other)[0] if weight else None,
        weight=weight,
        is_open_ended=training.steps is None,
    )
    trials = _run(problem, checkpoint, progress)
    chosen, validated = _choose(problem, trials, checked_usage) if checked_usage else (0, None)
    trial, (box, _) = trials[chosen], candidates[chosen]
    controller = tied_to(model, gates.with_values(trial.kept).clip(box), chat, packing.end_token)
    taken, losses = len(trial.losses) - 1, trial.losses
    status = Status.of("diverged", where=np.isnan(losses[-1]), step=taken)
    if not status:
        losses = np.pad(losses, (0, problem.steps - taken), constant_values=np.nan)
    forgetting = None
    if measured:
        # That built-in sentences were cut to a short `max_length` is nothing for a user to act on.
        with warnings.catch_warnings(action="ignore" if retention == _ONLY_MEASURED else None):
            untied = controller.without_identity()
            forgetting = evaluate(model, measured, untied, answers=None, **vars(plain))
    fit = Fit(controller, jnp.asarray(losses), None, status, taken / len(batch), usage)
    advice = _advice(controller, validated, problem)
    return dataclasses.replace(fit, validation=validated, forgetting=forgetting, advice=advice)


def usual_packing(model: LanguageModel) -> Packing:
    """The packing of a fit that is given none."""
    return Packing(batch_tokens=None, end_token=bool(model.tokenizer.stop_ids))


def _candidates(box: float | str, training: Training, blocks: int) -> list[Setting]:
    """Each box and rate to try. A rate or an optimizer that the user gave is never changed."""
    usual = _RATE * min(_BLOCKS_AT_RATE / blocks, 1) ** 0.5
    pairs = _AUTOMATIC if isinstance(box, str) else [(box, min(usual, box / 10))]
    if training.optimizer or training.learning_rate:
        return list(dict.fromkeys((own, training.learning_rate) for own, _ in pairs))
    return list(pairs)


def _split_validation(
    given: list[Example], validation: Validation, key: PRNGKeyArray
) -> tuple[list[Example], list[Example], int]:
    """The examples to train on, those to validate on, and how many of these were on offer."""
    if validation.examples is None or isinstance(validation.examples, int):
        usual = int(np.clip(len(distinct(given)) // 5, 1, _MOST_HELD_OUT))
        count = usual if validation.examples is None else validation.examples
        return *split_examples(given, count, key=key), count
    offered = as_examples(validation.examples)
    return given, unseen(offered, given, "validation", "trained on"), len(offered)


def _split_other(
    retention: Retention | None, trained: list[Example], key: PRNGKeyArray
) -> tuple[list[Example], list[Example]]:
    """The other text that is penalised, and that on which forgetting is measured."""
    if retention is None:
        return [], []
    given = other_text() if retention.examples is None else as_examples(retention.examples)
    given = unseen(given, trained, "retention", "trained on")
    if (count := len(distinct(given))) < 2:
        raise ValueError("The other text needs two examples or more: one is held out to measure.")
    return split_examples(given, int(np.clip(count // 4, 1, _MOST_HELD_OUT)), key=key)


def _run(problem: Problem, path: str | os.PathLike | None, progress: Progress) -> list[Trial]:
    """Every setting's finished trial, from where the checkpoint left it."""
    checkpoint = None if path is None else Checkpoint(path, problem)
    trials = checkpoint.restore() if checkpoint else list(problem.start())
    for index, (box, _) in enumerate(problem.settings):
        first = len(trials[index].losses)
        label = f"Training gates from step {first}" if first else "Training gates"
        if len(trials) > 1:
            label += f" (setting {index + 1} of {len(trials)})"
        if is_shown := first < problem.steps and not trials[index].is_done:
            progress(label, 0, problem.steps - first)
        for trial in problem.advance(trials[index], box):
            trials[index] = trial
            if checkpoint:
                checkpoint.store(trials, now=trial.is_done)
            if is_shown and len(trial.losses) <= problem.steps:
                progress(label, len(trial.losses) - first, problem.steps - first)
    return trials


def _choose(problem: Problem, trials: list[Trial], usage: Usage) -> tuple[int, Validated]:
    """The trial with the lowest validation loss. One that diverged wins only if all did."""
    assert problem.validation is not None
    every, steps, tried = problem.validation.every, [], []
    for (box, rate), trial in zip(problem.settings, trials):
        steps.append(np.minimum(every * np.arange(len(trial.scores)), problem.steps))
        loss, step = min(zip(trial.scores, steps[-1]), default=(np.inf, 0))
        tried.append(Candidate(box, rate, float(loss), int(step)))
    best = min(range(len(trials)), key=lambda i: (np.isnan(trials[i].losses[-1]), tried[i].loss))
    return best, Validated(tried[best], tuple(tried), steps[best], trials[best].scores, usage)


def _advice(controller: control.Controller, validated: Validated | None, problem: Problem) -> str:
    if validated is not None and validated.best.step == 0:
        return (
            "No step lowered the validation loss, so the gates are those of the start. Lower the "
            "learning rate, or check that the validation examples are of the same kind."
        )
    if (share := share_on_box(controller.values, controller.box)) >= _CROWDED_BOX:
        return (
            f"{share:.0%} of the gates ended on the box of {controller.box:g}, so the box limits "
            f"this fit. Widen it, say to {10 * controller.box:g} with a higher learning rate, or "
            "let validation choose both with the box 'auto'."
        )
    if validated and validated.best.step == problem.steps and validated.best.loss > LEAST_GAIN:
        return "The validation loss was lowest at the last step, so more steps may help."
    origin = controller.origin
    if problem.model.tokenizer.stop_ids and not (origin.end_token or origin.chat):
        return "No end token was taught, so generation may run on after the answer."
    return ""
