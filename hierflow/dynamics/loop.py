"""The compiled loop of one training run."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._core.jaxlib import factorising_in_turn
from .._core.parameters import Rebuild, ascent
from .._core.results import Status, status_within
from .._core.stepping import Slope, Stepper, TrainingPoint, as_carry, averages, skips_bad_batches
from .._core.trees import all_finite, blank, fold_into_keys, select, size_in_bytes
from .calling import Objective, Observables, asked_for, evaluate, evaluate_with_state, observe

_NOISE = 2**31 + 1
"""Folded into a run's key for its optimizer. No step has this number."""


class Start(NamedTuple):
    """Where a run stands. `optimizer_state` is `None` before the first step."""

    parameters: PyTree
    rebuild: Rebuild
    optimizer_state: PyTree
    key: Array | None
    alive: Bool[Array, ""]


class Plan(NamedTuple):
    """What all the runs of an ensemble share. A traced `first` lets chunks share a program."""

    first: Int[Array, ""]
    steps: int
    stride: int
    observables: Observables
    max_bytes: float


class End(NamedTuple):
    """Losses by step, and observations by slot: multiples of the stride, then the last step."""

    parameters: PyTree
    scored: PyTree
    model_state: dict[str, Array]
    optimizer_state: PyTree
    alive: Bool[Array, ""]
    losses: Float[Array, " steps"]
    observations: dict[str, PyTree]
    optimizer_status: Status


class _Position(NamedTuple):
    """All that a step changes."""

    parameters: PyTree
    model_state: dict[str, Array]
    optimizer_state: PyTree


class _Proposal(NamedTuple):
    """A step before it is taken. `loss` is that of the evaluation weights, `scored`."""

    loss: Float[Array, ""]
    scored: PyTree
    gradient: PyTree
    update: PyTree
    following: _Position


def run_loop(
    start: Start,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    plan: Plan,
    index: Int[Array, ""] | None = None,
) -> End:
    """Take `plan.steps` steps, and evaluate the model once more at the end.

    The last evaluation is a pass of the same loop whose update is dropped. So the step compiles
    once, and a continued run repeats the uninterrupted one bit for bit. `index` is the run's place
    in an ensemble.
    """
    stepper = Stepper(optimizer)
    first = _first_position(stepper, start, index)
    last, slots = plan.first + plan.steps, plan.steps // plan.stride + 2
    # Without a key the next batch is this one again, so skipping it cannot help.
    may_skip = skips_bad_batches(first.optimizer_state) and start.key is not None

    def key_at(step: Array) -> Array | None:
        return None if start.key is None else jax.random.fold_in(start.key, step)

    def point_at(now: _Position, step: Array) -> TrainingPoint:
        rebuild = start.rebuild.with_state(now.model_state)

        def loss(parameters: PyTree) -> Array:
            return evaluate(objective, rebuild(parameters), key_at(step))

        return TrainingPoint(now.parameters, rebuild, loss, stepper, now.optimizer_state)

    @factorising_in_turn
    def propose(now: _Position, step: Array) -> _Proposal:
        point = point_at(now, step)

        def loss_and_state(parameters: PyTree) -> tuple[Array, dict[str, Array]]:
            loss, model = evaluate_with_state(objective, point.rebuild(parameters), key_at(step))
            return loss, point.rebuild.state_in(model)

        (loss, state), gradient = jax.value_and_grad(loss_and_state, has_aux=True)(now.parameters)
        slope = Slope(loss, ascent(gradient), point.loss)
        update, after = stepper.update(slope, now.parameters, now.optimizer_state)
        state = jax.tree.map(_unless_spoiled, state, now.model_state)
        following = _Position(optax.apply_updates(now.parameters, update), state, after)
        scored = stepper.evaluation_weights(now.parameters, now.optimizer_state)
        if averages(now.optimizer_state):
            loss = jnp.where(jnp.isfinite(loss), point.loss(scored), loss)
        return _Proposal(loss, scored, slope.gradient, update, following)

    @factorising_in_turn
    def look(now: _Position, step: Array, scored: PyTree, gradient: PyTree, update: PyTree) -> dict:
        point, batch = point_at(now, step), None
        model = point.rebuild(scored)
        if asked_for(plan.observables, "batch") and hasattr(objective, "training_samples"):
            batch = objective.training_samples(model, key_at(step))
        return observe(
            plan.observables,
            model,
            step=step,
            gradient=gradient,
            update=update,
            optimizer_state=now.optimizer_state,
            objective=objective,
            point=point,
            batch=batch,
            teacher=getattr(objective, "teacher", None),
        )

    shapes = jax.eval_shape(look, first, last, *[start.parameters] * 3)
    _check_size(shapes, slots, first, plan)
    nothing = jax.tree.map(jnp.zeros_like, shapes)

    def record(buffers: dict, now: _Position, step: Array, found: _Proposal, alive: Array) -> dict:
        def seen() -> dict:
            values = look(now, step, found.scored, found.gradient, found.update)
            return optax.tree.cast_like(values, nothing)

        due = (step % plan.stride == 0) | (step == last)
        values = seen() if plan.stride == 1 else jax.lax.cond(due, seen, lambda: nothing)
        # A step that is not due writes to the next slot, which a later step overwrites.
        slot = _multiples_below(step, plan.stride) - _multiples_below(plan.first, plan.stride)
        return jax.tree.map(
            lambda buffer, value: jax.lax.dynamic_update_index_in_dim(buffer, value, slot, 0),
            buffers,
            blank(values, ~alive),
        )

    def advance(carry: tuple, step: Array) -> tuple[tuple, Array]:
        now, last_finite, alive, buffers = carry
        found = propose(now, step)
        alive &= all_finite(now.parameters) & (jnp.isfinite(found.loss) | may_skip)
        if plan.observables:
            buffers = record(buffers, now, step, found, alive)
        last_finite = select(alive, (now.parameters, found.scored), last_finite)
        # A diverged run stays at its last finite point. At NaN a line search uses all its steps.
        now = now._replace(parameters=last_finite[0])
        now = select(alive & (step < last), found.following, now)
        loss = blank(found.loss, ~(alive & jnp.isfinite(found.loss)))
        return (now, last_finite, alive, buffers), loss

    buffers = jax.tree.map(lambda leaf: jnp.zeros((slots, *leaf.shape), leaf.dtype), shapes)
    scored = stepper.evaluation_weights(first.parameters, first.optimizer_state)
    carry = (first, (first.parameters, scored), start.alive, buffers)
    steps = plan.first + jnp.arange(plan.steps + 1, dtype=plan.first.dtype)
    (now, (parameters, scored), alive, buffers), losses = jax.lax.scan(advance, carry, steps)
    state, status = now.optimizer_state, status_within(now.optimizer_state)
    return End(parameters, scored, now.model_state, state, alive, losses, buffers, status)


def _first_position(stepper: Stepper, start: Start, index: Array | None) -> _Position:
    """A fresh run's noise follows its key, or else its place in the ensemble."""
    noise_key = None if start.key is None else jax.random.fold_in(start.key, _NOISE)
    if index is not None:
        stepper.check_reseeding(start.parameters)
        noise_key = jax.random.key(index) if noise_key is None else noise_key
    state, model_state = stepper.init(start.parameters, noise_key), start.rebuild.state
    if start.optimizer_state is None:
        if noise_key is not None:  # Dropout in Flax NNX draws from keys in the model.
            model_state = fold_into_keys(model_state, jax.random.fold_in(noise_key, 1))
        return _Position(start.parameters, model_state, state)
    resumed = as_carry(start.optimizer_state)
    if [x.shape for x in jax.tree.leaves(resumed)] != [x.shape for x in jax.tree.leaves(state)]:
        raise ValueError(
            "The run's optimizer state does not fit this optimizer and these trainable leaves. To "
            "change either, start a new run from run.model."
        )
    return _Position(start.parameters, model_state, resumed)


def _unless_spoiled(new: Array, old: Array) -> Array:
    """A batch that the optimizer skips must not leave NaN in the model's running statistics."""
    if not eqx.is_inexact_array(old):
        return new
    return jnp.where(jnp.isfinite(new), new, old).astype(old.dtype)


def _multiples_below(step: Array, stride: int) -> Array:
    return (step + stride - 1) // stride


def _check_size(observed: PyTree, slots: int, position: _Position, plan: Plan) -> None:
    records = slots * size_in_bytes(observed) + 8 * (plan.steps + 1)
    state = size_in_bytes(position.optimizer_state)
    if records + state > plan.max_bytes:
        raise ValueError(
            f"The records would take {records / 2**20:,.1f} MiB per run and the optimizer's state "
            f"{state / 2**20:,.1f} MiB, above the {plan.max_bytes / 2**20:,.1f} MiB that max_bytes "
            "leaves for each. Raise the stride or max_bytes, or record less."
        )
