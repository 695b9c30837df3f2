"""Choosing gates on a language model and training them on its loss."""

import dataclasses
import os
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ... import control
from ..._core.results import AbstractResult, Evidence, Status
from ..network.model import LanguageModel, check_controller, tied_to
from ..network.sites import stream_sites
from ..text.batches import Batch, Packing, Usage
from ..text.encoding import is_templated
from ..text.examples import Example, Examples, as_examples
from ..text.samples import other_text
from ..text.splits import Progress, shuffled, silent, split_examples
from .checkpoints import Checkpoint
from .choice import Gates
from .evaluation import Evaluation, evaluate
from .inspection import share_on_box
from .options import LEARNING_RATE, Retention, Training, Validation
from .trials import Problem, Trial

_DEFAULT_GATES = 5000
_MOST_HELD_OUT = 64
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
        validation: With a `Validation`, its losses and what they chose.
        forgetting: With a `Retention`, the scores of the text that it held out. Their
            `loss_change` is what was forgotten.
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
    packing: Packing = Packing(),
    validation: Validation | None = None,
    retention: Retention | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> Fit:
    """Lower the completion loss with gates. The weights never change.

    A step is one backward pass over one row of tokens, with no weight gradient. A penalty adds a
    row of its own, and an automatic box runs up to four fits.

    Args:
        model: The language model.
        examples: As in `pack`.
        gates: How to choose gates, or a controller to go on training.
        training: The optimizer and the number of steps.
        packing: How examples become rows of tokens.
        validation: Scores the fit as it goes, and keeps the best gates. An automatic box implies
            the default one.
        retention: Penalises and measures the change on other text.
        checkpoint: A file in which the fit stores its state. If it exists, the fit goes on from
            there, to the same bits as without the interruption.
        key: For the order of the examples, the splits and random gates; a fixed one by default.
        progress: Called as `progress(label, done, total)`.

    Returns:
        The controller, its loss curve, and what validation and retention measured.
    """
    key = jax.random.key(0) if key is None else key
    shuffle_key, choice_key, order_key = jax.random.split(key, 3)
    given, checked, checked_usage = as_examples(examples), None, None
    chat = is_templated(given, packing.chat)
    if not isinstance(gates, Gates):
        check_controller(model, gates, chat)
    candidates = _candidates(gates.box, training)
    validation = validation or (Validation() if gates.box == "auto" else None)
    if validation is not None:
        given, aside = _split_validation(given, validation, jax.random.fold_in(key, 3))
        checked, checked_usage = packing.pack(model, aside)
    batch, usage = packing.pack(model, shuffled(given, shuffle_key))
    plain = Packing(packing.batch_tokens, packing.max_length)
    other, unseen = _split_other(retention, jax.random.fold_in(key, 4))
    if isinstance(gates, Gates):
        on_stream = gates.widths(model).keys() <= stream_sites(model.config).keys()
        size = gates.size(model, _DEFAULT_GATES if on_stream else None)
        gates = gates.make(model, size, batch, choice_key, progress)
    problem = Problem(
        model,
        batch,
        gates.without_identity().clip(max(box for box, _ in candidates)),
        training.optimizer,
        training.steps,
        order_key,
        validation,
        checked,
        plain.pack(model, other)[0] if other else None,
        retention.weight if retention else 0.0,
    )
    trials = _run(problem, candidates, checkpoint, progress)
    chosen, validated = 0, None
    if checked_usage is not None:
        chosen, validated = _choose(problem, candidates, trials, checked_usage)
    trial, (box, _) = trials[chosen], candidates[chosen]
    controller = tied_to(model, gates.with_values(trial.kept).clip(box), chat)
    taken, losses = len(trial.losses) - 1, trial.losses
    status = Status.of("diverged", where=np.isnan(losses[-1]), step=taken)
    if not status:
        losses = np.pad(losses, (0, training.steps - taken), constant_values=np.nan)
    forgetting = None
    if unseen:
        forgetting = evaluate(model, unseen, controller.without_identity(), **vars(plain))
    return Fit(
        controller,
        jnp.asarray(losses),
        None,
        status,
        taken / len(batch),
        usage,
        validation=validated,
        forgetting=forgetting,
        advice=_advice(controller, validated, training.steps),
    )


def train(
    model: LanguageModel,
    batch: Batch,
    controller: control.Controller,
    steps: int,
    key: PRNGKeyArray,
    progress: Progress,
) -> control.Controller:
    """Train gates on packed examples, one row a step, with Adam at the default rate."""
    problem = Problem(model, batch, controller.without_identity(), None, steps, key)
    [trial] = _run(problem, [(controller.box, LEARNING_RATE)], None, progress)
    return controller.with_values(trial.kept)


def _candidates(box: float | str, training: Training) -> list[tuple[float, float | None]]:
    """Each box and rate to try. A rate or an optimizer that the user gave is never changed."""
    pairs = _AUTOMATIC if isinstance(box, str) else ((box, LEARNING_RATE),)
    rate = lambda usual: None if training.optimizer else training.learning_rate or usual
    return list(dict.fromkeys((own, rate(usual)) for own, usual in pairs))


def _split_validation(
    given: list[Example], validation: Validation, key: PRNGKeyArray
) -> tuple[list[Example], list[Example]]:
    if validation.examples is None or isinstance(validation.examples, int):
        usual = int(np.clip(len(given) // 5, 1, _MOST_HELD_OUT))
        count = usual if validation.examples is None else validation.examples
        return split_examples(given, count, key=key)
    aside = as_examples(validation.examples)
    if shared := len(set(given) & set(aside)):
        warnings.warn(f"{shared} validation example(s) are also trained on.", stacklevel=3)
    return given, aside


def _split_other(
    retention: Retention | None, key: PRNGKeyArray
) -> tuple[list[Example], list[Example]]:
    """The other text that is penalised, and that on which forgetting is measured."""
    if retention is None:
        return [], []
    given = other_text() if retention.examples is None else as_examples(retention.examples)
    if len(set(given)) < 2:
        raise ValueError("The other text needs two examples or more: one is held out to measure.")
    return split_examples(given, int(np.clip(len(set(given)) // 4, 1, _MOST_HELD_OUT)), key=key)


def _run(
    problem: Problem,
    candidates: list[tuple[float, float | None]],
    path: str | os.PathLike[str] | None,
    progress: Progress,
) -> list[Trial]:
    """Every candidate's finished trial, from where the checkpoint left it."""
    trials = [problem.start(box, rate) for box, rate in candidates]
    validation = problem.validation and dataclasses.replace(problem.validation, examples=None)
    inputs = {
        "the model": (problem.model.fingerprint, str(problem.model.decoder.dtype)),
        "the seed": problem.key,
        "the examples or their packing": (problem.batch, problem.checked),
        "the steps": problem.steps,
        "the validation": repr(validation),
        "the retention": (problem.other, problem.weight),
        "the gates": (problem.gates, repr(problem.gates.widths)),
        "the box or the optimizer": (repr(candidates), trials),
    }
    checkpoint = Checkpoint(path, inputs)
    trials = checkpoint.restore(trials)
    for index, (box, rate) in enumerate(candidates):
        first = len(trials[index].losses)
        which = f" (box {box:g}{f', rate {rate:g}' if rate else ''})" * (len(candidates) > 1)
        label = f"Training gates{which}" + (f" from step {first}" if first else "")
        if is_shown := first < problem.steps and not trials[index].is_done:
            progress(label, 0, problem.steps - first)
        for trial in problem.advance(trials[index], box):
            trials[index] = trial
            checkpoint.store(trials, now=trial.is_done)
            if is_shown and len(trial.losses) <= problem.steps:
                progress(label, len(trial.losses) - first, problem.steps - first)
    return trials


def _choose(
    problem: Problem,
    candidates: list[tuple[float, float | None]],
    trials: list[Trial],
    usage: Usage,
) -> tuple[int, Validated]:
    """The trial with the lowest validation loss. One that diverged wins only if all did."""
    tried = tuple(
        Candidate(box, rate, float(t.scores.min()), int(problem.checks(t)[t.scores.argmin()]))
        if t.scores.size
        else Candidate(box, rate, np.inf, 0)
        for (box, rate), t in zip(candidates, trials)
    )
    best = min(range(len(trials)), key=lambda i: (np.isnan(trials[i].losses[-1]), tried[i].loss))
    trial = trials[best]
    return best, Validated(tried[best], tried, problem.checks(trial), trial.scores, usage)


def _advice(controller: control.Controller, validated: Validated | None, steps: int) -> str:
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
    if validated is not None and validated.best.step == steps:
        return "The validation loss was lowest at the last step, so more steps may help."
    return ""
