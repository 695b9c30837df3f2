"""The process behind `train` and `train_ensemble`: an optimizer on any objective."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from .._core.parameters import Changes, Rebuild, ascent
from .._core.results import Status, status_within
from .._core.stepping import Slope, Stepper, TrainingPoint, as_carry, averages, skips_bad_batches
from .._core.trees import all_finite, blank, select
from ..optim.preconditioned import refuse_earlier_state
from .calling import Observables, asked_for, evaluate, observe
from .descent import Position
from .engine.process import AbstractProcess, Records

_NOISE = 2**31 + 1
"""Folded into a run's key for its optimizer. No step has this number."""


class Start(NamedTuple):
    """Where one run stands, or all of an ensemble. `optimizer_state` is `None` at step 0."""

    parameters: PyTree
    rebuild: Rebuild
    optimizer_state: PyTree
    key: Array | None
    alive: Any
    objective_args: dict | None = None
    optimizer_args: dict | None = None

    def of_run(self, run: Array) -> tuple["Start", Array]:
        """The arguments of `Minimising.begin`."""
        if not self.alive.ndim:
            return self, run
        return jax.tree.map(lambda x: x[run] if eqx.is_array(x) else x, self), run


class State(NamedTuple):
    """One run between two steps.

    Attributes:
        last_finite: The parameters and the evaluation weights of the last step with a finite loss.
        losses: Of every step, whatever the stride.
        own: The run's key and its arguments of the objective and the optimizer.
    """

    now: Position
    last_finite: tuple[PyTree, PyTree]
    alive: Bool[Array, ""]
    losses: Float[Array, " steps"]
    own: tuple[Array | None, dict | None, dict | None]


class End(NamedTuple):
    """A run where it stopped. `scored` are the evaluation weights."""

    parameters: PyTree
    scored: PyTree
    fixed: PyTree
    optimizer_state: PyTree
    optimizer_status: Status
    alive: Bool[Array, ""]
    losses: Float[Array, " steps"]


class Minimising(AbstractProcess):
    """With arguments for each run, `objective` and `optimizer` are functions that build one.

    Attributes:
        settings: The start without its arrays.
        first: The first step. As an array, it lets a continued run share the compiled program.
    """

    objective: Any
    optimizer: Any
    observables: Observables
    is_ensemble: bool
    settings: Start
    first: Any
    steps: int

    def begin(self, start: Start, run: Array) -> State:
        """A fresh run's noise follows its key, or else its place in the ensemble."""
        own = eqx.filter((start.key, start.objective_args, start.optimizer_args), eqx.is_array)
        objective, stepper = self._parts(own)
        noise_key = None if start.key is None else jax.random.fold_in(start.key, _NOISE)
        if self.is_ensemble:
            stepper.check_reseeding(start.parameters)
            noise_key = jax.random.key(run, impl="threefry2x32") if noise_key is None else noise_key
        fixed = start.rebuild.arrays
        now = Position.first(stepper, start.parameters, fixed, noise_key)
        if start.optimizer_state is not None:
            resumed = _resumed(start.optimizer_state, now.optimizer_state)
            now = Position(start.parameters, fixed, resumed)
        scored = stepper.evaluation_weights(now.parameters, now.optimizer_state)
        rebuild, key = start.rebuild, start.key
        loss = jax.eval_shape(lambda: evaluate(objective, rebuild(scored), key, self.first)[0])
        losses = jnp.zeros(self.steps + 1, loss.dtype)
        return State(now, (now.parameters, scored), start.alive, losses, own)

    def step(self, state: State, step: Array, until: Array) -> tuple[State, Callable[[], Records]]:
        now, (objective, stepper) = state.now, self._parts(state.own)
        key = None if state.own[0] is None else jax.random.fold_in(state.own[0], step)
        rebuild = self.settings.rebuild.with_arrays(now.fixed)

        def loss_and_changes(parameters: PyTree) -> tuple[Array, Changes]:
            return rebuild.call(lambda model: evaluate(objective, model, key, step), parameters)

        def loss_at(parameters: PyTree) -> Array:
            return evaluate(objective, rebuild(parameters), key, step)[0]

        differentiated = jax.value_and_grad(loss_and_changes, has_aux=True)
        (loss, changes), gradient = differentiated(now.parameters)
        slope = Slope(loss, ascent(gradient), loss_at)
        scored = stepper.evaluation_weights(now.parameters, now.optimizer_state)
        if averages(now.optimizer_state):
            loss = jnp.where(jnp.isfinite(loss), loss_at(scored), loss)
        # Without a key the next batch is this one again, so skipping it cannot help.
        varies = key is not None or bool(changes) or bool(asked_for({"": objective}, "step"))
        may_skip = skips_bad_batches(now.optimizer_state) and varies
        alive = state.alive & all_finite(now.parameters) & (jnp.isfinite(loss) | may_skip)
        update, following = now.descend(stepper, slope, changes, alive & (until > step))
        # A diverged run stays at its last finite point. At NaN a line search uses all its steps.
        last_finite = select(alive, (now.parameters, scored), state.last_finite)
        kept = select(alive, following.parameters, last_finite[0])
        losses = state.losses.at[step - self.first].set(blank(loss, ~(alive & jnp.isfinite(loss))))

        def look() -> Records:
            model, batch = rebuild(scored), None
            if asked_for(self.observables, "batch") and hasattr(objective, "training_samples"):
                batch = objective.training_samples(model, key)
            values = observe(
                self.observables,
                model,
                step=step,
                key=key,
                gradient=slope.gradient,
                update=update,
                optimizer_state=now.optimizer_state,
                objective=objective,
                point=TrainingPoint(now.parameters, rebuild, loss_at, stepper, now.optimizer_state),
                batch=batch,
                teacher=getattr(objective, "teacher", None),
            )
            return blank(values, ~alive)

        return State(
            following._replace(parameters=kept), last_finite, alive, losses, state.own
        ), look

    def end(self, state: State) -> End:
        _, fixed, own = state.now
        return End(*state.last_finite, fixed, own, status_within(own), state.alive, state.losses)

    def _parts(self, own: tuple) -> tuple[Any, Stepper]:
        """One run's objective and optimizer."""
        settings = self.settings.objective_args, self.settings.optimizer_args
        objective, optimizer = (
            part if args is None else part(**args)
            for part, args in zip((self.objective, self.optimizer), eqx.combine(own[1:], settings))
        )
        return objective, Stepper(optimizer)


def _resumed(stored: PyTree, fresh: PyTree) -> PyTree:
    refuse_earlier_state(stored)
    stored = as_carry(stored)
    if [x.shape for x in jax.tree.leaves(stored)] != [x.shape for x in jax.tree.leaves(fresh)]:
        raise ValueError(
            "The run's optimizer state does not fit this optimizer and these trainable leaves. To "
            "change either, start a new run from run.model."
        )
    leaves = optax.tree.cast_like(jax.tree.leaves(stored), jax.tree.leaves(fresh))
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)
