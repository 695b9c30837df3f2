"""Clipping, decay and a rule for vectors, put around an optimizer without breaking it.

Most optimizers only turn gradients into steps, which can then be scaled or replaced. Some also
count on their steps being taken as they are: see `relies_on_its_steps`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PyTree

from ..._core import stepping
from ..._core.programs import depends_on_inputs
from ..._core.stepping import OnSchedule, Stepper, fast_weights, relies_on_its_steps, update_with
from ..._core.trees import all_finite, select
from .factories import Factory

Optimizer: TypeAlias = optax.GradientTransformation


def clipped(optimizer: Optimizer, norm: float) -> Optimizer:
    """The optimizer on gradients of at most this global norm, also those that it takes itself."""

    def clip(gradient: PyTree) -> PyTree:
        return optax.clip_by_global_norm(norm).update(gradient, optax.EmptyState())[0]

    def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> tuple:
        if grad_fn := extras.get("grad_fn"):
            extras["grad_fn"] = lambda *arguments: clip(grad_fn(*arguments))
        return update_with(optimizer, clip(gradient), state, params, extras)

    return _optimizer(optimizer.init, update)


def with_weight_decay(optimizer: Optimizer, shrinking: Array) -> Optimizer:
    """Each step also takes this share off every parameter, as in AdamW."""

    def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> tuple:
        if name := relies_on_its_steps(state):
            raise ValueError(
                f"Weight decay cannot be added to the steps of {name}. Let your factory take "
                "weight_decay, and apply it inside."
            )
        steps, state = update_with(optimizer, gradient, state, params, extras)
        return optax.tree.cast_like(optax.tree.add_scale(steps, -shrinking, params), steps), state

    return _optimizer(optimizer.init, update)


def with_decaying_steps(
    optimizer: Optimizer, share: optax.Schedule, length: int | None
) -> Optimizer:
    """Multiply each step by `share(count)`. For most optimizers that is a decay of the rate."""

    def update(gradient: PyTree, state: tuple, params: PyTree = None, **extras: Any) -> tuple:
        count, inner, *marks = state
        if name := relies_on_its_steps(inner):
            raise ValueError(
                f"The steps of {name} cannot be scaled, so its rate must decay. Give Aids.own a "
                "factory that passes on one traced rate, such as lambda rate: sam(optax.sgd(rate), "
                "...), or leave out decay_steps and warmup_steps."
            )
        steps, inner = update_with(optimizer, gradient, inner, params, extras)
        scaled = optax.tree.cast_like(optax.tree.scale(share(count), steps), steps)
        return scaled, (optax.safe_increment(count), inner, *marks)

    return _optimizer(functools.partial(_counted_init, optimizer, length), update)


def with_decaying_rate(
    factory: Factory, rate: ArrayLike, share: optax.Schedule, length: int | None
) -> Optimizer:
    """Step with `factory(share(count) * rate)`, or scale the steps where that would not work.

    Of a row of settings, only the first is a rate.
    """
    first = factory(rate)

    def decayed(count: Array) -> Array:
        if not jnp.ndim(row := jnp.asarray(rate)):
            return share(count) * rate
        return row.at[0].multiply(share(count))

    def update(gradient: PyTree, state: tuple, params: PyTree = None, **extras: Any) -> tuple:
        if not _reads_rate_at_each_step(factory, rate, gradient):
            scaled = with_decaying_steps(first, share, length)
            return update_with(scaled, gradient, state, params, extras)
        count, inner, *marks = state
        steps, inner = update_with(factory(decayed(count)), gradient, inner, params, extras)
        return steps, (optax.safe_increment(count), inner, *marks)

    return _optimizer(functools.partial(_counted_init, first, length), update)


def with_own_vectors(
    optimizer: Optimizer, vectors: Optimizer, is_matrix: Callable[[PyTree], PyTree[bool]]
) -> Optimizer:
    """`optimizer` steps the matrices, and `vectors` the other leaves.

    `optimizer` still sees every leaf, unless it relies on its steps: then it must not believe that
    it has moved the vectors, and so is shown only the matrices.
    """

    def init(params: PyTree) -> tuple:
        params = fast_weights(params)
        matrices, others = eqx.partition(params, is_matrix(params))
        state, vector_state = optimizer.init(params), vectors.init(others)
        if stepping.has_lookahead(vector_state):
            raise ValueError("lookahead must step all leaves, and cannot be the rule for vectors.")
        return optimizer.init(matrices) if relies_on_its_steps(state) else state, vector_state

    def update(gradient: PyTree, states: tuple, params: PyTree = None, **extras: Any) -> tuple:
        state, vector_state = states
        matrices = functools.partial(eqx.filter, filter_spec=is_matrix(gradient))
        others = functools.partial(matrices, inverse=True)
        if relies_on_its_steps(state):
            steps, state = stepping.update_part(
                optimizer, matrices, gradient, state, params, extras
            )
        else:
            steps, state = update_with(optimizer, gradient, state, params, extras)
        moved = stepping.update_part(
            vectors, others, gradient, vector_state, fast_weights(params), extras
        )
        if stepping.skips_bad_batches(state):
            held = optax.tree.zeros_like(moved[0]), vector_state
            moved = select(all_finite(gradient), moved, held)
        vector_steps, vector_state = moved
        merged = stepping.on_fast_and_slow(lambda steps: eqx.combine(vector_steps, steps), steps)
        return merged, (state, vector_state)

    return _optimizer(init, update)


def _optimizer(init: Callable, update: Callable) -> Optimizer:
    return optax.GradientTransformationExtraArgs(init, update)


def _counted_init(optimizer: Optimizer, length: int | None, params: PyTree) -> tuple:
    marks = () if length is None else (OnSchedule(length),)
    return jnp.zeros((), jnp.int32), optimizer.init(params), *marks


def _reads_rate_at_each_step(factory: Factory, rate: ArrayLike, params: PyTree) -> bool:
    """Whether building the optimizer anew at another rate changes its next step accordingly.

    That fails for a schedule, for a factory that branches on its rate, and for
    an optimizer that copies the rate into its first state, as `optax.inject_hyperparams` does.
    """
    if callable(rate):
        return False

    def first_state(rate: Array) -> PyTree:
        return Stepper(factory(rate)).init(params)

    try:
        program = jax.make_jaxpr(first_state)(jnp.asarray(rate)).jaxpr
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False
    return not depends_on_inputs(program)
