"""One run of an optimizer on the gates, as a state that can be stored after any step."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._core.stepping import Stepper
from ..._core.trees import fold_into_keys
from ...control import Controller
from ...control.gates.fitting import Descent, GateStep, Objective
from ..network.model import LanguageModel
from ..text.batches import Batch
from ..text.splits import epochs
from .losses import Anchor, anchor_of, completion_loss, divergence, token_scores
from .options import Validation

# The rate is part of the state, so that fits at any rate share one compiled step.
_ADAM = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps", "eps_root"))(1.0)
# A fit of no set length ends when its validation loss, in nats a token, has gained less than this
# over a pass through the examples and at least this many steps.
LEAST_GAIN, _LEAST_WAIT = 0.002, 50

Setting = tuple[float, float | None]
"""A box, and Adam's rate."""


class Trial(NamedTuple):
    """A run after `len(losses)` losses were taken, of which a NaN at the end marks divergence.

    `values` are the gates for the next step. `kept` are those to return: the best by the validation
    `scores`, or without any the last that had a finite loss.
    """

    values: Float[Array, " gates"]
    optimizer_state: PyTree
    kept: Float[Array, " gates"]
    losses: Float[np.ndarray, " time"]
    scores: Float[np.ndarray, " checks"]
    is_done: bool


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the trials of one fit share.

    Attributes:
        gates: The starting gates, with a box that holds that of every trial.
        settings: Those of each trial.
        optimizer: The user's optimizer, or `None` for Adam.
        key: Gives the order of the rows, and any noise of the optimizer.
        checked: The validation rows, which `validation` says when to score.
        other: The rows of the penalty, which has the given `weight`.
        is_open_ended: Whether `steps` is only a limit, so that validation decides when to stop.
    """

    model: LanguageModel
    batch: Batch
    gates: Controller
    settings: list[Setting]
    optimizer: optax.GradientTransformation | None
    steps: int
    key: PRNGKeyArray
    validation: Validation | None
    checked: Batch | None
    other: Batch | None
    weight: float
    is_open_ended: bool
    # The base model never changes, so each row of the other text passes through it once.
    _anchors: dict[int, Anchor] = dataclasses.field(default_factory=dict)

    @property
    def stepper(self) -> Stepper:
        return Stepper(self.optimizer or _ADAM)

    def start(self) -> Iterator[Trial]:
        """The trial of each setting, before any step."""
        for box, rate in self.settings:
            values = jax.device_put(np.asarray(self.gates.clip(box).values))
            state = self.stepper.init(values)
            if self.optimizer is None:
                state = optax.tree.set(state, learning_rate=np.asarray(rate, values.dtype))
            yield Trial(values, state, values, np.zeros(0, values.dtype), np.zeros(0), False)

    def advance(self, trial: Trial, box: float) -> Iterator[Trial]:
        """The trial after each further step. All of it follows from the trial and the problem."""
        if trial.is_done:
            return
        first, state = len(trial.losses), trial.optimizer_state
        state = state if first else fold_into_keys(state, self.key)
        descent, rows = Descent(self.stepper, self.steps, box), epochs(self.batch, self.key)
        for step, taken, _ in descent.run(self._objective, rows, trial.values, state, first):
            yield (trial := self._after(trial, step, taken))
            if trial.is_done:
                return

    def _objective(self, step: int, row: Batch) -> Objective:
        penalty = None
        if self.other is not None:
            index, weight = step % len(self.other), np.asarray(self.weight, self.gates.values.dtype)
            if index not in self._anchors:
                self._anchors[index] = anchor_of(self.model, self.other[index])
            penalty = self.other[index], self._anchors[index], weight
        return eqx.Partial(_losses, self.model, self.gates, row, penalty)

    def _after(self, trial: Trial, step: int, taken: GateStep) -> Trial:
        if taken.has_failed:
            return trial._replace(losses=np.append(trial.losses, taken.loss * np.nan), is_done=True)
        kept, scores, is_done = taken.scored, trial.scores, step == self.steps
        if self.validation is not None:
            kept = trial.kept
            if is_done or step % self.validation.every == 0:
                scores = np.append(scores, self._score(self.gates.with_values(taken.scored)))
                kept = taken.scored if scores.argmin() == len(scores) - 1 else kept
                is_done = is_done or self._has_stalled(self.validation, scores, step)
        losses = np.append(trial.losses, taken.loss)
        return Trial(taken.values, taken.state, kept, losses, scores, is_done)

    def _has_stalled(self, validation: Validation, scores: np.ndarray, step: int) -> bool:
        patience, least_gain = validation.patience, 0.0
        if patience is None:
            if not self.is_open_ended or step < len(self.batch):
                return False
            if scores[-1] < LEAST_GAIN:
                return True
            patience = math.ceil(max(len(self.batch), _LEAST_WAIT) / validation.every)
            least_gain = LEAST_GAIN
        earlier, recent = scores[:-patience], scores[-patience:]
        return bool(earlier.size and recent.min() >= earlier.min() - least_gain)

    def _score(self, gates: Controller) -> float:
        assert self.checked is not None
        total = sum(float(np.sum(token_scores(self.model, row, gates)[0])) for row in self.checked)
        return total / self.checked.count() if np.isfinite(total) else np.inf


def _losses(
    model: LanguageModel, gates: Controller, row: Batch, penalty: tuple | None, values: Array
) -> tuple[Array, Array]:
    """The row's loss with the penalty, and without."""
    tap = gates.with_values(values)
    loss = completion_loss(model, row, tap)
    if penalty is None:
        return loss, loss
    other, anchor, weight = penalty
    return loss + weight * divergence(model, other, tap, anchor), loss
