"""Selecting gates on a language model and training them, by the loss or locked to the field."""

import functools
from typing import Any

import equinox as eqx
import jax
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from .. import control
from .._core.checks import check_count, check_positive
from .._core.results import AbstractResult, Evidence, Status
from .batches import Batch, Usage, pack
from .examples import Examples
from .experiment import (
    GateChoice,
    Progress,
    epochs,
    memory_options,
    shuffled,
    silent,
    support_and_calibration,
    weight_optimizer,
)
from .model import LanguageModel
from .observables import LogitObservable, completion_loss

LEARNING_RATE = 5e-3

# One object for each rate, so that a second fit uses the first one's compiled step.
_adam = functools.lru_cache(maxsize=16)(optax.adam)


class Fit(AbstractResult):
    """A fitted controller, and what it was fitted on.

    Attributes:
        controller: The gates, inside their box and tied to the model.
        losses: Entry `t` is the loss after `t` steps, on the row of the next step.
        locked: For a field-locked fit, its ledger and the run in which the weights move.
        epochs: Passes over the examples. Below one, some were never seen.
        usage: The examples that the rows were drawn from.
        calibration: For a field-locked fit, the examples that were observed.
    """

    controller: control.Controller
    losses: Float[Array, " time"]
    locked: control.LockedFit | None
    status: Status
    epochs: float = eqx.field(static=True)
    usage: Usage = eqx.field(static=True)
    calibration: Usage | None = eqx.field(static=True, default=None)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def fit(
    model: LanguageModel,
    examples: Examples,
    *,
    gates: int | None = None,
    hook: str | None = None,
    select: str | None = None,
    box: float | None = None,
    controller: control.Controller | None = None,
    steps: int = 60,
    learning_rate: float = LEARNING_RATE,
    optimizer: optax.GradientTransformation | None = None,
    batch_tokens: int = 256,
    max_length: int | None = None,
    chat: bool = False,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> Fit:
    """Select gates and lower the completion loss with them. The weights never change.

    A step is one backward pass over one row of `batch_tokens` tokens, with no weight gradient.

    Args:
        model: The language model.
        examples: As in `pack`, and so are `batch_tokens`, `max_length` and `chat`.
        gates: The budget `k`; by default 5,000, or every channel if there are fewer.
        hook: Gate each block's `"output"` (the default) or `"input"`.
        select: `"saliency"` (the default), on up to 32 random rows, or `"random"`.
        box: The bound on each log-gate; by default 0.05.
        controller: Gates to go on training, in place of the four options above.
        steps: Optimizer steps.
        learning_rate: Adam's rate.
        optimizer: Any Optax optimizer, in place of Adam and its rate.
        key: For the order of the examples and for random gates; a fixed one by default.
        progress: Called as `progress(label, done, total)`.

    Returns:
        The controller and its loss curve.
    """
    check_count("steps", steps)
    check_positive("learning_rate", learning_rate)
    keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
    choice = GateChoice(controller, gates, hook, select, box)
    size = choice.size(model, 5000)
    batch, usage = pack(
        model,
        shuffled(examples, keys[0]),
        batch_tokens=batch_tokens,
        max_length=max_length,
        chat=chat,
    )
    start = choice.make(model, size, batch, keys[1], progress)
    run = train(
        model, batch, start, steps, keys[2], progress, optimizer or _adam(float(learning_rate))
    )
    return Fit(run.controller, run.losses, None, run.status, steps / len(batch), usage)


def fit_field_locked(
    model: LanguageModel,
    support: Examples,
    calibration: Examples | None = None,
    *,
    gates: int | None = None,
    hook: str | None = None,
    select: str | None = None,
    box: float | None = None,
    controller: control.Controller | None = None,
    steps: int = 5,
    eta: float = 1e-4,
    observable: str = "top_k",
    top_k: int = 32,
    optimizer: str | optax.GradientTransformation = "sgd",
    calibration_size: int | None = None,
    batch_tokens: int = 256,
    max_length: int | None = None,
    chat: bool = False,
    key: PRNGKeyArray | None = None,
    mesh: Mesh | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Fit:
    """Move the gates so that they imitate weight steps on a calibration set, step after step.

    A step takes one row of the support, and costs about one diagnosis. The arguments are those of
    `fit` and `diagnose`; the budget is 128 gates by default.

    Args:
        model: The language model.
        support: The examples that the imitated steps learn from.
        calibration: The examples that are observed; by default split off the support.
        eta: The size of each weight step.
        optimizer: The weight optimizer to imitate.
        **options: For `hf.control.fit_field_locked`, such as `gain` or `move_weights`.

    Returns:
        The controller, with the ledger in `locked`.
    """
    check_count("steps", steps)
    check_positive("eta", eta)
    keys = jax.random.split(jax.random.key(0) if key is None else key, 3)
    choice = GateChoice(controller, gates, hook, select, box)
    size, logits = choice.size(model, 128), LogitObservable(observable, top_k)
    rule = weight_optimizer(optimizer) if isinstance(optimizer, str) else optimizer
    packing = {"batch_tokens": batch_tokens, "max_length": max_length, "chat": chat}
    (batch, usage), (observed, observed_usage) = support_and_calibration(
        model, support, calibration, (None, calibration_size), logits, size, keys[0], **packing
    )
    observed = logits.prepare(model, observed, controller)
    start = choice.make(model, size, batch, keys[1], progress)
    progress("Following the field", 0, steps)
    run = control.fit_field_locked(
        model,
        completion_loss,
        epochs(batch, keys[2]),
        observed,
        start,
        steps=steps,
        eta=eta,
        observable=logits,
        optimizer=rule,
        dimension=logits.dimension(model, observed),
        progress=lambda done, _: progress("Following the field", done, steps),
        **memory_options(observed, mesh) | options,
    )
    taken = len(run.verdicts) / len(batch)
    return Fit(run.controller, run.losses, run, run.status, taken, usage, observed_usage)


def train(
    model: LanguageModel,
    batch: Batch,
    controller: control.Controller,
    steps: int,
    key: PRNGKeyArray,
    progress: Progress,
    optimizer: optax.GradientTransformation | None = None,
) -> control.GateFit:
    """Train gates on packed examples, one row a step, by default with Adam."""
    progress("Training gates", 0, steps)
    return control.fit_gates(
        model,
        completion_loss,
        epochs(batch, key),
        controller,
        optimizer or _adam(LEARNING_RATE),
        steps=steps,
        progress=lambda done, _: progress("Training gates", done, steps),
    )
