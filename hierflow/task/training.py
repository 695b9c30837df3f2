"""Training on a source of gradients, for one copy of the user's problem or many."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from .._core.parameters import changed, value_and_gradient
from .._core.results import status_within
from .._core.stepping import Loss, Slope, Stepper, TrainingPoint, averages, skips_bad_batches
from .._core.trees import all_finite, as_floats, blank, named_leaves
from ..dynamics.calling import Observables, asked_for, observe
from ..dynamics.descent import Position
from ..dynamics.engine.process import AbstractProcess, Cost, Records
from .data.base import Examples
from .gaussian.copies import Copies
from .method import FinalState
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
    estimate: Cost | None = eqx.field(static=True, default=None)

    @property
    def reports_moments(self) -> bool:
        """Whether its records hold the first layer's moments in place of a test loss."""
        return self.source.reports_moments

    @property
    def cost(self) -> Cost | None:
        return self.estimate

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> RunState:
        (data_key, step_key), noise_key = jax.random.split(key), jax.random.fold_in(key, 2)
        if self.copies > 1:
            parameters = self._copies.repeat(parameters)
        _, fixed, own = Position.first(self._stepper, parameters, instance.fixed, noise_key)
        instance = instance._replace(fixed=fixed)
        held = self.source.begin(self.problem(instance), data_key)
        return RunState(parameters, own, held, instance, step_key, jnp.asarray(True))

    def step(
        self, state: RunState, step: Array, until: Array
    ) -> tuple[RunState, Callable[[], Records]]:
        (problem, key), fixed = self._at(state, step), state.instance.fixed
        found, held = self.source.gradient(problem, state.held, state.parameters, key)
        slope = Slope(found.loss, found.gradient)
        if self.task.penalty is not None:
            penalty = value_and_gradient(eqx.Partial(self.task.penalty_of, fixed), state.parameters)
            slope = Slope(*optax.tree.add(slope[:2], penalty))
        if self.source.dense and self.copies == 1:
            slope = slope._replace(loss=self._objective(problem, held, key, whole=False))

        alive = state.alive & (jnp.isfinite(slope.value) | skips_bad_batches(state.optimizer_state))
        now = Position(state.parameters, fixed, state.optimizer_state)
        update, after = now.descend(self._stepper, slope, found.changes, alive & (until > step))

        scored, describe = self.scored(state), found.describe
        if averages(state.optimizer_state):
            # A lazy matrix must remember this second query, so it cannot wait for a record.
            at_scored, held = self.source.gradient(problem, held, scored, key)
            describe = at_scored.describe

        def look() -> Records:
            records = describe(self.observables)
            if of_model(self.observables):
                records |= self._observe(state, step, (scored, slope.gradient, update))
            return blank(records, ~(alive & all_finite(scored)))

        instance = state.instance._replace(fixed=after.fixed)
        moved = after.parameters, after.optimizer_state, held, instance
        return RunState(*moved, state.key, alive), look

    def end(self, state: RunState) -> FinalState:
        parameters, own = self.scored(state), state.optimizer_state
        if self.copies > 1:
            parameters, own = self._copies.pick(0, parameters), _row(own, 0)
        fixed = state.instance.fixed if self.task.call.special else None
        return FinalState(parameters, status_within(own), fixed=fixed)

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
        problem, key = self._at(state, step)
        return self.source.examples(problem, state.held, key)

    def point(self, state: RunState, step: Array) -> TrainingPoint:
        """Where a single copy stands, with its loss on all the training samples."""
        (problem, key), task, fixed = self._at(state, step), self.task, state.instance.fixed

        def outputs(parameters: PyTree, x: PyTree) -> PyTree:
            # Flax NNX keeps the keys of its dropout in the state, so those are the given model's.
            first = named_leaves(task.split(task.model)[1])
            keys = {name: leaf for name, leaf in first.items() if not eqx.is_inexact_array(leaf)}
            return task.outputs(parameters, changed(fixed, keys), x, jax.random.key(0))[0]

        loss = self._objective(problem, state.held, key, whole=True)
        stepper, own = Stepper(self.optimizer), state.optimizer_state
        return TrainingPoint(state.parameters, task.rebuild_of(fixed), loss, stepper, own, outputs)

    @property
    def _stepper(self) -> Any:
        return self._copies if self.copies > 1 else Stepper(self.optimizer)

    @property
    def _copies(self) -> Copies:
        return Copies(Stepper(self.optimizer), self.task.data.reader, self.copies)

    def _at(self, state: RunState, step: Array) -> tuple[RunProblem, PRNGKeyArray]:
        problem = RunProblem(self.task, state.instance, self.copies, step, state.key)
        return problem, jax.random.fold_in(state.key, step)

    def _objective(self, problem: RunProblem, held: PyTree, key: PRNGKeyArray, whole: bool) -> Loss:
        """What is differentiated, as a function of any parameters."""
        loss = self.source.loss(problem, held, key, whole=whole)
        if self.task.penalty is None:
            return loss
        return lambda at: loss(at) + self.task.penalty_of(problem.instance.fixed, at)

    def _observe(self, state: RunState, step: Array, trees: tuple) -> dict[str, PyTree]:
        """The observables of the model. `trees` are the scored weights, gradient and update."""
        (problem, key), task = self._at(state, step), self.task
        observables = of_model(self.observables)
        offered = {"step": step, "key": key, "teacher": problem.data.labelling.get("teacher")}
        offered |= dict.fromkeys(SAMPLE_KEYWORDS)
        if asked_for(observables, *SAMPLE_KEYWORDS):
            point = self.point(state, step)

            def objective(model: PyTree, *, key: object = None) -> Array:
                return point.loss(task.split(model)[0])

            offered |= {"objective": objective, "point": point, "batch": self.examples(state, step)}

        def of_one(own: PyTree, scored: PyTree, gradient: PyTree, update: PyTree) -> dict:
            model = task.rebuild_of(state.instance.fixed)(scored)
            of_step = {"gradient": gradient, "update": update, "optimizer_state": own}
            return as_floats(observe(observables, model, **of_step, **offered), task.dtype)

        if self.copies == 1:
            return of_one(state.optimizer_state, *trees)

        def of_copy(index: Array) -> dict[str, PyTree]:
            own = _row(state.optimizer_state, index)
            return of_one(own, *(self._copies.pick(index, tree) for tree in trees))

        values = jax.lax.map(of_copy, jnp.arange(min(self.copies, _OBSERVED_COPIES)))
        return jax.tree.map(lambda leaf: leaf.mean(0), values)


def _row(tree: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
