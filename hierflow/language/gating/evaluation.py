"""Loss and accuracy on a set of examples, with and without a controller."""

import math

import equinox as eqx
import numpy as np

from ..._core.results import AbstractResult, Evidence, Status
from ...control import Controller
from ..network.model import LanguageModel, check_controller
from ..text.batches import Packing, Usage
from ..text.encoding import is_templated
from ..text.examples import Examples, as_examples
from ..text.splits import Progress, counted, per_example, silent
from .losses import token_scores

_scores = eqx.filter_jit(token_scores)


class Evaluation(AbstractResult):
    """Teacher-forced scores over the supervised tokens. Without a controller, gated is base.

    A standard error takes examples, not tokens, as independent. It is NaN for one example.

    Attributes:
        loss: The gated model's mean cross-entropy, in nats a token.
        accuracy: The share of tokens that are its likeliest.
        base_loss: The loss without the controller.
        base_accuracy: The accuracy without it.
        loss_change: `loss - base_loss`, with the error of the paired difference.
        accuracy_change: `accuracy - base_accuracy`, likewise.
        usage: What was scored and what was cut.
        exact_match: The share of examples in which every supervised token is the likeliest, so that
            greedy generation writes the completion. With an end token it also stops there.
        base_exact_match: That share without the controller.
        exact_match_change: Their paired difference.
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


def evaluate(
    model: LanguageModel,
    examples: Examples,
    controller: Controller | None = None,
    *,
    batch_tokens: int = 256,
    max_length: int | None = None,
    chat: bool = False,
    end_token: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """Score every example, one row of tokens at a time.

    Args:
        model: The language model.
        examples: As in `pack`, and so are `batch_tokens`, `max_length`, `chat` and `end_token`.
        controller: The gates to compare with the base model.
        progress: Called as `progress(label, done, total)`.

    Returns:
        Both losses, accuracies and exact matches, and their paired differences.
    """
    examples = as_examples(examples)
    check_controller(model, controller, is_templated(examples, chat))
    batch, usage = Packing(batch_tokens, max_length, chat, end_token).pack(model, examples)
    # Gates at zero multiply by exactly one, so the base model shares the gated compilation.
    taps = [None] if controller is None else [0 * controller, controller]
    sums = []
    for row in counted(iter(batch), len(batch), "Evaluating", progress):
        scores = [score for tap in taps for score in _scores(model, row, tap)]
        sums.append([per_example(row, values) for values in (row.supervised, *scores)])
    tokens, *totals = np.concatenate(sums, axis=1)
    fields: dict[str, float] = {}
    (base_loss, base_right), (loss, right) = totals[:2], totals[-2:]
    for name, base, gated, counts in (
        ("loss", base_loss, loss, tokens),
        ("accuracy", base_right, right, tokens),
        ("exact_match", 1.0 * (base_right == tokens), 1.0 * (right == tokens), 1 + 0 * tokens),
    ):
        parts = {name: gated, f"base_{name}": base, f"{name}_change": gated - base}
        for label, total in parts.items():
            fields[label], fields[f"{label}_error"] = _ratio(total, counts)
    status = Status.of("non_finite", where=not np.isfinite(totals).all())
    return Evaluation(**fields, status=status, usage=usage)  # type: ignore[arg-type]


def _ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """`sum(totals) / sum(counts)`, and its delta-method standard error over the entries."""
    mean, size = totals.sum() / counts.sum(), len(counts)
    spread = np.sum((totals - mean * counts) ** 2) * size / (size - 1) if size > 1 else np.nan
    return float(mean), float(np.sqrt(spread) / counts.sum())
