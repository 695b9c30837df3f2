"""Loss and accuracy on a set of examples, with and without a controller."""

import math

import equinox as eqx
import numpy as np

from ..._core.results import AbstractResult, Evidence, Status
from ...control import Controller
from ..network.decoding import Penalties
from ..network.model import LanguageModel, check_controller
from ..text.batches import Batch, Packing, Usage
from ..text.encoding import is_templated
from ..text.examples import Examples, as_examples
from ..text.splits import Progress, counted, per_example, silent
from .losses import supervised_logits, token_scores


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
        exact_match: The share of examples whose completion greedy generation writes, under any
            penalties of the checkpoint. With an end token it must also stop there.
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
    batch_tokens: int | None = 256,
    max_length: int | None = None,
    chat: bool = False,
    end_token: bool | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Score every example, one row of tokens at a time.

    The examples and their options are as in `pack`, but by default an end token is scored if the
    controller was taught one.
    """
    examples = as_examples(examples)
    check_controller(model, controller, is_templated(examples, chat))
    if end_token is None:
        end_token = bool(controller is not None and controller.origin.end_token)
    batch, usage = Packing(batch_tokens, max_length, chat, end_token).pack(model, examples)
    # Gates at zero multiply by exactly one, so the base model shares the gated compilation.
    gates = None if controller is None else controller.without_identity()
    taps = [None] if gates is None else [0 * gates, gates]
    rows = counted(iter(batch), len(batch), "Evaluating", progress)
    sums = np.concatenate([[_sums(model, row, tap) for tap in taps] for row in rows], axis=-1)
    tokens, base, gated = sums[0, 0], sums[0, 1:], sums[-1, 1:]
    fields: dict[str, float] = {}
    denominators = {"loss": tokens, "accuracy": tokens, "exact_match": np.ones_like(tokens)}
    for (name, counts), before, after in zip(denominators.items(), base, gated):
        parts = {name: after, f"base_{name}": before, f"{name}_change": after - before}
        for label, total in parts.items():
            fields[label], fields[f"{label}_error"] = _ratio(total, counts)
    status = Status.of("non_finite", where=not np.isfinite(sums).all())
    return Evaluation(**fields, status=status, usage=usage)  # type: ignore[arg-type]


def _sums(model: LanguageModel, row: Batch, tap: Controller | None) -> list[np.ndarray]:
    """Each example's supervised tokens, loss, likeliest tokens, and whether it is matched."""
    losses, is_likeliest = token_scores(model, row, tap)
    is_written = np.array(is_likeliest)
    if model.penalties != Penalties():
        tokens, positions, places, targets = (
            np.asarray(array)[0] for array in (row.tokens, row.positions, row.places, row.targets)
        )
        for index, logits in enumerate(
            np.asarray(supervised_logits(model, row, tap))[: row.count()]
        ):
            place = places[index]
            before = tokens[place - positions[place] : place + 1].tolist()
            is_written[0, index] = model.penalties.apply(logits, before).argmax() == targets[index]
    counts = per_example(row, row.supervised)
    matched = per_example(row, is_written) == counts
    return [counts, per_example(row, losses), per_example(row, is_likeliest), matched]


def _ratio(totals: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """`sum(totals) / sum(counts)`, and its delta-method standard error over the entries."""
    mean, size = totals.sum() / counts.sum(), len(counts)
    spread = np.sum((totals - mean * counts) ** 2) * size / (size - 1) if size > 1 else np.nan
    return float(mean), float(np.sqrt(spread) / counts.sum())
