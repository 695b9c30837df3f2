"""Loss and accuracy on a set of examples, with and without a controller."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np

from ..._core.checks import check_choice
from ..._core.results import AbstractResult, Evidence, Status
from ...control import Controller
from ..network.decoding import Penalties
from ..network.model import LanguageModel, check_controller
from ..text.batches import Batch, Packing, Usage
from ..text.encoding import is_templated, stop_tokens
from ..text.examples import Examples, as_examples
from ..text.splits import Progress, counted, per_example, silent
from .answers import answer_probabilities, small_set_of_answers
from .losses import supervised_logits, token_scores


class Evaluation(AbstractResult):
    """Teacher-forced scores over the supervised tokens. Without a controller, gated is base.

    A standard error takes examples, not tokens, as independent. It is NaN for one example.

    Attributes:
        loss: The gated model's mean cross-entropy, in nats a token.
        accuracy: The share of tokens that are its likeliest. End tokens are left out: they are
            easy to learn, and would dilute the errors in the answers.
        base_loss: The loss without the controller.
        base_accuracy: The accuracy without it.
        loss_change: `loss - base_loss`, with the error of the paired difference.
        accuracy_change: `accuracy - base_accuracy`, likewise.
        usage: What was scored and what was cut.
        exact_match: The share of examples whose completion greedy generation writes, under any
            penalties of the checkpoint. With an end token it must also stop there.
        base_exact_match: That share without the controller.
        exact_match_change: Their paired difference.
        choice_accuracy: Where there is a set of `answers`, the share of examples whose own is the
            likeliest. This is fair to a base model, which may know the label but not the format.
        probabilities: Those of `answer_probabilities`, a row for each example.
        confusions: Entry `[i, j]` counts the examples of answer `i` whose likeliest is `j`.
    """

    loss: float
    loss_error: float
    accuracy: float
    accuracy_error: float
    base_loss: float
    base_loss_error: float
    base_accuracy: float
    base_accuracy_error: float
    loss_change: float
    loss_change_error: float
    accuracy_change: float
    accuracy_change_error: float
    status: Status
    usage: Usage = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    exact_match: float = math.nan
    exact_match_error: float = math.nan
    base_exact_match: float = math.nan
    base_exact_match_error: float = math.nan
    exact_match_change: float = math.nan
    exact_match_change_error: float = math.nan
    choice_accuracy: float = math.nan
    choice_accuracy_error: float = math.nan
    base_choice_accuracy: float = math.nan
    base_choice_accuracy_error: float = math.nan
    choice_accuracy_change: float = math.nan
    choice_accuracy_change_error: float = math.nan
    answers: tuple[str, ...] = eqx.field(static=True, default=())
    probabilities: np.ndarray | None = None
    base_probabilities: np.ndarray | None = None
    confusions: np.ndarray | None = None
    base_confusions: np.ndarray | None = None


def evaluate(
    model: LanguageModel,
    examples: Examples,
    controller: Controller | None = None,
    *,
    answers: Sequence[str] | Literal["auto"] | None = "auto",
    progress: Progress = silent,
    **options: Any,
) -> Evaluation:
    """Score every example, one row of tokens at a time.

    The examples and the `options` are as in `pack`, but by default an end token is scored if the
    controller was taught one. Both models also choose among the `answers`, at the cost of one more
    pass for each. By default these are the completions, if there are 2 to 16 and they repeat.
    """
    examples, packing = as_examples(examples), Packing(**options)
    check_controller(model, controller, is_templated(examples, packing.chat))
    if packing.end_token is None and controller is not None:
        packing = dataclasses.replace(packing, end_token=controller.origin.end_token)
    batch, usage = packing.pack(model, examples)
    if isinstance(answers, str):
        check_choice("answers", answers, ["auto"])
        answers = small_set_of_answers(examples)
    if answers is not None and (odd := {e.completion for e in examples} - set(answers)):
        raise ValueError(f"The completion {min(odd)!r} is not among the answers {list(answers)}.")
    # Gates at zero multiply by exactly one, so the base model shares the gated compilation.
    gates = None if controller is None else controller.without_identity()
    taps: list = [None] if gates is None else [0 * gates, gates]
    rows = counted(iter(batch), len(batch), "Evaluating", progress)
    sums = np.concatenate([[_sums(model, row, tap) for tap in taps] for row in rows], axis=-1)
    tokens, worded, losses, right, matched = sums.swapaxes(0, 1)
    fields = _paired("loss", losses, tokens[0]) | _paired("accuracy", right, worded[0])
    fields |= _paired("exact_match", matched, np.ones(usage.examples))
    if answers is not None:
        with warnings.catch_warnings(action="ignore"):  # Packing has given its warnings above.
            options = {"packing": packing, "progress": progress}
            found = [answer_probabilities(model, examples, answers, t, **options) for t in taps]
        fields |= _choices(tuple(answers), [e.completion for e in examples], np.array(found))
    status = Status.of("non_finite", where=not np.isfinite(sums).all())
    return Evaluation(**fields, status=status, usage=usage)


def _choices(answers: tuple[str, ...], given: list[str], found: np.ndarray) -> dict[str, Any]:
    """The fields on the likeliest answer, from the base and the gated model's probabilities."""
    wanted, chosen = np.array(list(map(answers.index, given))), found.argmax(-1)
    counts = np.eye(len(answers), dtype=int)
    fields = _paired("choice_accuracy", (chosen == wanted).astype(float), np.ones(len(given)))
    for prefix, model in (("base_", 0), ("", -1)):
        fields[f"{prefix}probabilities"] = found[model]
        fields[f"{prefix}confusions"] = counts[wanted].T @ counts[chosen[model]]
    return fields | {"answers": answers}


def _paired(name: str, totals: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """The fields of one score, from each example's total under the base and the gated model.

    Each is `sum(total) / sum(counts)`, with its delta-method standard error over the examples.
    """
    base, gated, size, fields = totals[0], totals[-1], len(counts), {}
    for label, total in {name: gated, f"base_{name}": base, f"{name}_change": gated - base}.items():
        fields[label] = mean = float(total.sum() / counts.sum())
        spread = np.sum((total - mean * counts) ** 2) * size / (size - 1) if size > 1 else np.nan
        fields[f"{label}_error"] = float(np.sqrt(spread) / counts.sum())
    return fields


def _sums(model: LanguageModel, row: Batch, tap: Controller | None) -> list[np.ndarray]:
    """By example: its tokens, those that are no end, its loss, its right ones, and a match."""
    losses, is_likeliest = token_scores(model, row, tap)
    is_written = np.array(is_likeliest)
    if model.penalties != Penalties():
        own, logits = jax.tree.map(lambda leaf: leaf[0], row), supervised_logits(model, row, tap)
        for index, scores in enumerate(np.asarray(logits)[: row.count()]):
            place = own.places[index]
            before = own.tokens[place - own.positions[place] : place + 1].tolist()
            written = model.penalties.apply(scores, before).argmax()
            is_written[0, index] = written == own.targets[index]
    counts = per_example(row, row.supervised)
    matched = per_example(row, is_written) == counts
    worded = np.asarray(row.supervised) & ~np.isin(row.targets, stop_tokens(model.tokenizer))
    parts = worded, losses, np.asarray(is_likeliest) & worded
    return [counts, *(per_example(row, part) for part in parts), matched]
