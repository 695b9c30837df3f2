"""One run of an optimizer on the gates, as a state that can be stored after any step."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.trees import all_finite
from ..._core.updates import optimizer_update
from ...control import Controller
from ..network.model import LanguageModel
from ..text.batches import Batch
from ..text.splits import epochs
from .losses import Anchor, anchor_of, completion_loss, divergence, token_scores
from .options import Validation

# The rate is part of the state, so that fits at any rate share one compiled step.
_ADAM = optax.inject_hyperparams(optax.adam, static_args=("b1", "b2", "eps", "eps_root"))(1.0)


class Trial(NamedTuple):
    """A run after `len(losses)` losses were taken.

    Attributes:
        values: The gates for the next step.
        optimizer_state: The state that goes with them.
        kept: The gates to return: the best on validation, or else the last with a finite loss.
        losses: The loss before each step. A NaN at the end marks divergence.
        scores: The validation losses so far.
        is_done: Whether the run has ended.
    """

    values: Float[ArrayLike, " gates"]
    optimizer_state: PyTree
    kept: Float[ArrayLike, " gates"]
    losses: Float[np.ndarray, " time"]
    scores: Float[np.ndarray, " checks"]
    is_done: bool


class _Penalty(NamedTuple):
    row: Batch
    anchor: Anchor
    weight: Float[ArrayLike, ""]


@dataclasses.dataclass(frozen=True)
class Problem:
    """What the trials of one fit share.

    Attributes:
        gates: The starting gates, with a box that holds that of every trial.
        optimizer: The user's optimizer, or `None` for Adam.
        key: Gives the order of the rows.
        checked: The validation rows, which `validation` says when to score.
        other: The rows of the penalty, which has the given `weight`.
    """

    model: LanguageModel
    batch: Batch
    gates: Controller
    optimizer: optax.GradientTransformation | None
    steps: int
    key: PRNGKeyArray
    validation: Validation | None = None
    checked: Batch | None = None
    other: Batch | None = None
    weight: float = 0.0

    def start(self, box: float, rate: float | None) -> Trial:
        """A trial that has taken no step. `rate` is Adam's."""
        values = np.asarray(self.gates.clip(box).values)
        state = (self.optimizer or _ADAM).init(jax.device_put(values))
        if self.optimizer is None:
            state = optax.tree.set(state, learning_rate=np.asarray(rate, values.dtype))
        return Trial(values, state, values, np.zeros(0, values.dtype), np.zeros(0), False)

    def advance(self, trial: Trial, box: float) -> Iterator[Trial]:
        """The trial after each further step. All of it follows from the trial and the problem."""
        rows = itertools.islice(epochs(self.batch, self.key), self.steps)
        # The loss after the last step is taken on that step's row.
        row = None
        for step in range(self.steps + 1):
            row = next(rows, row)
            if trial.is_done:
                return
            if step == len(trial.losses) and row is not None:
                yield (trial := self._after_step(trial, row, box))

    def checks(self, trial: Trial) -> np.ndarray:
        """The step of each of the trial's validation scores."""
        every = self.validation.every if self.validation else 0
        return np.minimum(every * np.arange(len(trial.scores)), self.steps)

    def _after_step(self, trial: Trial, row: Batch, box: float) -> Trial:
        step, gates = len(trial.losses), self.gates.with_values(trial.values)
        loss, is_finite, values, state = _step(
            self.model,
            gates,
            trial.optimizer_state,
            row,
            self._penalty(step),
            self.optimizer or _ADAM,
        )
        trial = trial._replace(losses=np.append(trial.losses, loss * (1 if is_finite else np.nan)))
        if not is_finite:
            return trial._replace(is_done=True)
        is_done = step == self.steps
        if self.validation is None:
            trial = trial._replace(kept=trial.values)
        elif is_done or step % self.validation.every == 0:
            scores = np.append(trial.scores, self._score(gates))
            since_best = len(scores) - 1 - int(np.argmin(scores))
            trial = trial._replace(scores=scores, kept=trial.kept if since_best else trial.values)
            is_done |= since_best == self.validation.patience
        inside = np.clip(np.asarray(values), -box, box)
        return trial._replace(values=inside, optimizer_state=state, is_done=is_done)

    def _score(self, gates: Controller) -> float:
        assert self.checked is not None
        total = sum(float(_summed_loss(self.model, row, gates)) for row in self.checked)
        return total / self.checked.count() if np.isfinite(total) else np.inf

    def _penalty(self, step: int) -> _Penalty | None:
        if self.other is None or not self.weight:
            return None
        index = step % len(self.other)
        if index not in self._anchors:
            self._anchors[index] = anchor_of(self.model, self.other[index])
        weight = np.asarray(self.weight, self.gates.values.dtype)
        return _Penalty(self.other[index], self._anchors[index], weight)

    @functools.cached_property
    def _anchors(self) -> dict[int, Anchor]:
        """The base model never changes, so each row of the other text passes through it once."""
        return {}


@eqx.filter_jit
def _step(
    model: LanguageModel,
    gates: Controller,
    state: PyTree,
    row: Batch,
    penalty: _Penalty | None,
    optimizer: optax.GradientTransformation,
) -> tuple[Array, Array, Array, PyTree]:
    """The row's loss, whether all was finite, and the gates and the state after one step."""

    def losses(values: Array) -> tuple[Array, Array]:
        tap = gates.with_values(values)
        loss = completion_loss(model, row, tap)
        if penalty is None:
            return loss, loss
        return loss + penalty.weight * divergence(model, penalty.row, tap, penalty.anchor), loss

    with jax.default_matmul_precision("highest"):
        (total, loss), gradient = jax.value_and_grad(losses, has_aux=True)(gates.values)
        update, state = optimizer_update(
            optimizer, gradient, state, gates.values, total, lambda values: losses(values)[0]
        )
    values = gates.values + update.astype(gates.values.dtype)
    return loss, all_finite((total, gates.values)), values, state


@eqx.filter_jit
def _summed_loss(model: LanguageModel, row: Batch, gates: Controller) -> Array:
    return token_scores(model, row, gates)[0].sum()
