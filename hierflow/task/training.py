"""Training on a source of gradients, for one copy of the user's problem or many."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from .._core.jaxlib import factorising_in_turn
from .._core.parameters import split_parameters
from .._core.results import status_within
from .._core.stepping import Slope, Stepper, TrainingPoint, averages, skips_bad_batches
from .._core.trees import all_finite, as_floats, blank, select
from ..dynamics.calling import asked_for, observe
from .data.base import Examples
from .gaussian.copies import Copies
from .method import AbstractProcess, FinalState, Observables, Snapshot
from .observables import of_model
from .sources import AbstractSource, RunProblem
from .task import Instance, Task

SAMPLE_KEYWORDS = ("objective", "point", "batch")
"""An observable that names one of these needs the training samples as arrays."""

_OBSERVED_COPIES = 8
"""An observable of the model is averaged over this many copies, since each call may be costly."""


class RunState(NamedTuple):
    """One run between two steps.

    Attributes:
        parameters: Those at which the gradient is taken. `W` holds all copies side by side.
        held: What the source keeps, such as the run's samples.
    """

    parameters: PyTree
    optimizer_state: PyTree
    held: PyTree
    instance: Instance
    key: PRNGKeyArray
    alive: Bool[Array, ""]


class Training(AbstractProcess):
    """The user's problem, or with many `copies` its mean-field limit."""

    task: Task
    optimizer: optax.GradientTransformation
    source: AbstractSource
    observables: Observables
    copies: int = eqx.field(static=True, default=1)

    @property
    def reports_moments(self) -> bool:
        return self.source.reports_moments

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> RunState:
        (data_key, step_key), noise_key = jax.random.split(key), jax.random.fold_in(key, 2)
        if self.copies > 1:
            parameters = self._copies.repeat(parameters)
        state = self._stepper.init(parameters, noise_key)
        held = self.source.begin(self.problem(instance), data_key)
        return RunState(parameters, state, held, instance, step_key, jnp.asarray(True))

    def step(
        self, state: RunState, step: Array, last: Array
    ) -> tuple[RunState, Callable[[], Snapshot]]:
        problem, key = self.problem(state.instance), jax.random.fold_in(state.key, step)
        found, held = self.source.gradient(problem, state.held, state.parameters, key)
        has_samples = self.source.dense and self.copies == 1
        loss = self.source.loss(problem, held, key, whole=False) if has_samples else None

        @factorising_in_turn
        def update_of(parameters: PyTree, own: PyTree) -> tuple[PyTree, PyTree]:
            return self._stepper.update(Slope(found.loss, found.gradient, loss), parameters, own)

        update, after = update_of(state.parameters, state.optimizer_state)
        alive = state.alive & (jnp.isfinite(found.loss) | skips_bad_batches(after))
        moves = alive & (step < last)
        parameters = select(moves, optax.apply_updates(state.parameters, update), state.parameters)
        after = select(moves, after, state.optimizer_state)

        scored, describe = self.scored(state), found.describe
        if averages(after):  # A lazy matrix must remember this second query, so it cannot wait.
            at_scored, held = self.source.gradient(problem, held, scored, key)
            describe = at_scored.describe

        def look() -> Snapshot:
            snapshot = describe(self.observables)
            if of_model(self.observables):
                own = self._observe(state, step, (scored, found.gradient, update))
                snapshot = snapshot._replace(observed=snapshot.observed | own)
            return blank(snapshot, ~(alive & all_finite(scored)))

        return RunState(parameters, after, held, state.instance, state.key, alive), look

    def end(self, state: RunState) -> FinalState:
        parameters, own = self.scored(state), state.optimizer_state
        if self.copies > 1:
            parameters, own = self._copies.pick(0, parameters), _row(own, 0)
        return FinalState(parameters, status_within(own), {})

    def problem(self, instance: Instance) -> RunProblem:
        """The problem of all copies together."""
        return RunProblem(self.task, instance, self.copies)

    def scored(self, state: RunState) -> PyTree:
        """The parameters that are recorded and returned."""
        if not averages(state.optimizer_state):
            return state.parameters
        return self._stepper.evaluation_weights(state.parameters, state.optimizer_state)

    def examples(self, state: RunState, step: Array) -> Examples:
        """The training samples of `step`, for a single copy."""
        key = jax.random.fold_in(state.key, step)
        return self.source.examples(self.problem(state.instance), state.held, key)

    @property
    def _stepper(self) -> Stepper | Copies:
        return self._copies if self.copies > 1 else Stepper(self.optimizer)

    @property
    def _copies(self) -> Copies:
        return Copies(Stepper(self.optimizer), self.task.reader, self.copies)

    def _observe(self, state: RunState, step: Array, trees: tuple) -> dict[str, PyTree]:
        """The observables of the model. `trees` are the scored weights, gradient and update."""
        task, observables = self.task, of_model(self.observables)
        rebuild = task.rebuild_of(state.instance.fixed)

        @factorising_in_turn
        def of_one(own: PyTree, scored: PyTree, gradient: PyTree, update: PyTree) -> dict:
            values = observe(
                observables,
                rebuild(scored),
                step=step,
                teacher=task.teacher_of(state.instance),
                gradient=gradient,
                update=update,
                optimizer_state=own,
                **self._on_samples(state, step) if asked_for(observables, *SAMPLE_KEYWORDS) else {},
            )
            return as_floats(values, task.dtype)

        if self.copies == 1:
            return of_one(state.optimizer_state, *trees)

        def of_copy(index: Array) -> dict[str, PyTree]:
            own = _row(state.optimizer_state, index)
            return of_one(own, *(self._copies.pick(index, tree) for tree in trees))

        values = jax.lax.map(of_copy, jnp.arange(min(self.copies, _OBSERVED_COPIES)))
        return jax.tree.map(lambda leaf: leaf.mean(0), values)

    def _on_samples(self, state: RunState, step: Array) -> dict[str, object]:
        """The values of `SAMPLE_KEYWORDS`."""
        problem, key = self.problem(state.instance), jax.random.fold_in(state.key, step)
        loss = self.source.loss(problem, state.held, key, whole=True)

        def objective(model: PyTree, *, key: object = None) -> Array:
            return loss(split_parameters(model, self.task.trainable)[0])

        rebuild, stepper = self.task.rebuild_of(state.instance.fixed), Stepper(self.optimizer)
        point = TrainingPoint(state.parameters, rebuild, loss, stepper, state.optimizer_state)
        return {"objective": objective, "point": point, "batch": self.examples(state, step)}


def _row(tree: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
