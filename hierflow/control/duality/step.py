"""The weight step that gates are asked to imitate."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from ..._core.checks import check_choice, check_positive
from ..._core.parameters import value_and_gradient
from ..._core.patterns import Selection
from ..._core.results import Status
from ..._core.stepping import Slope, Stepper, as_carry
from ..._core.tracing import arrays_of, jit_for_a_loop, trace, with_arrays
from ..._core.trees import nodes_of
from ..gates.batches import Weight, as_batch, each_batch, weighted_mean, widen
from ..gates.controller import Controller
from ..gates.taps import GatedFunction
from ..gates.weights import Blocks, Weights


@dataclasses.dataclass(frozen=True, eq=False)
class WeightStep:
    """The step `weights + eta * update`, where `update` is an optimizer's on a support batch.

    Attributes:
        loss: `loss(model, batch, tap)`, a scalar.
        support: One batch, or an iterator of batches whose gradients are averaged. An iterator
            serves one call.
        optimizer: Any Optax optimizer, with a rate of one; by default gradient descent.
        optimizer_state: Its state for all of the model's weights; by default a fresh one.
        eta: The step size.
        etas: The step sizes at which the measured field is compared with the exact one; by default
            six decades from `eta / 100`.
        field: "exact" has gates imitate the JVP of the step, and "measured" its finite difference.
        parameters: The weights that move: path prefixes or globs such as `"layers.*.weight"`, or
            a function of the path. The others get no gradient and no update.
        blocks: Splits the field by weights: "layers" for each module that holds some, a list of
            patterns, or a filter for each label.
        weight: The weight of a support batch in the mean; equal by default.
    """

    loss: GatedFunction
    support: PyTree = dataclasses.field(repr=False)
    optimizer: optax.GradientTransformation | None = None
    _: dataclasses.KW_ONLY
    optimizer_state: PyTree = dataclasses.field(default=None, repr=False)
    eta: float = 1e-5
    etas: Sequence[float] | None = None
    field: Literal["exact", "measured"] = "exact"
    parameters: Selection = None
    blocks: Blocks = None
    weight: Weight = None

    def __post_init__(self) -> None:
        check_positive("eta", self.eta)
        if self.etas is not None:
            check_positive("etas", self.etas)
        check_choice("field", self.field, ("exact", "measured"))
        if self.optimizer is None and self.optimizer_state is not None:
            raise ValueError("optimizer_state needs the optimizer that it belongs to.")

    def warmed_up(self, model: PyTree, batches: Iterator[PyTree]) -> "WeightStep":
        """The same step, after the optimizer's state has seen one gradient from each of `batches`.

        The weights stay frozen meanwhile, and no gates are attached. Adam's first step from a
        fresh state is only the sign of the gradient, which its later steps are not.
        """
        if self.optimizer is None:
            return self
        weights, state = Weights(model, self.parameters), self.optimizer_state
        if state is None:
            state = Stepper(self.optimizer).init(widen(weights.parameters))
        ungated, find_descent = Controller([], []), jit_for_a_loop(_descent)
        for batch in map(as_batch, each_batch(batches)):
            objective = _Objective(weights, self.loss, ungated, batch)
            value, descent = find_descent(objective)
            given = objective, self.optimizer, state, value
            state = jax.block_until_ready(_consume(_remember, given, descent))
        return dataclasses.replace(self, optimizer_state=state)


class Update(NamedTuple):
    """An optimizer's update of the chosen weights, before it is scaled by `eta`."""

    direction: PyTree
    loss: Array
    optimizer_state: PyTree
    batches: int


def take(step: WeightStep, weights: Weights, controller: Controller) -> Update:
    """The update for the mean gradient of the loss on the support, with the controller attached."""
    on = functools.partial(_Objective, weights, step.loss, controller)
    descent, state = jit_for_a_loop(_descent), step.optimizer_state
    (value, direction), count = weighted_mean(lambda b: descent(on(b)), step.support, step.weight)
    if step.optimizer is not None:
        batch = None if isinstance(step.support, Iterator) else as_batch(step.support)
        direction, state = _consume(_optimize, (on(batch), step.optimizer, state, value), direction)
    return Update(direction, value, state, count)


class _Objective(eqx.Module):
    """The gated loss on a batch, as a function of the weights that move."""

    weights: Weights
    loss: GatedFunction
    controller: Controller
    batch: PyTree

    def __call__(self, parameters: PyTree) -> Array:
        model = widen(self.weights).model(self.weights.moving(parameters))
        return self.controller.apply(self.loss, model, widen(self.batch))


def _descent(objective: _Objective) -> tuple[Array, PyTree]:
    with jax.default_matmul_precision("highest"):
        value, gradient = value_and_gradient(objective, widen(objective.weights.moving()))
    return value, jax.tree.map(jnp.negative, gradient)


def _optimize(given: tuple, descent: PyTree) -> tuple[PyTree, PyTree]:
    """The update and the next state. `descent` stands apart so that its memory can be taken over.

    The optimizer sees every weight, so that the state of a real run fits under any filter.
    """
    objective, optimizer, state, value = given
    parameters, stepper = widen(objective.weights.parameters), Stepper(optimizer)
    zeros = jax.tree.map(jnp.zeros_like, parameters)
    gradient = eqx.combine(jax.tree.map(jnp.negative, descent), zeros)
    before = stepper.init(parameters) if state is None else as_carry(state)
    slope = Slope(value, gradient, None if objective.batch is None else objective)
    with jax.default_matmul_precision("highest"):
        update, after = stepper.update(slope, parameters, before)
    update = jax.tree.map(lambda new, old: new.astype(old.dtype), update, parameters)
    # A fresh state is not returned, so the compiler need not hold it: Adam's is twice the model.
    return objective.weights.moving(update), None if state is None else after


def _consume(function: Callable, given: tuple, descent: PyTree) -> PyTree:
    """Call it in the memory of `descent`. It is traced anew: an optimizer may read a global."""
    program, result = trace(function, given, descent)
    return with_arrays(result, _run((program, arrays_of(given)), arrays_of(descent)))


@eqx.filter_jit(donate="all-except-first")
def _run(kept: tuple, donated: list[Array]) -> list[Array]:
    program, arrays = kept
    return program(*arrays, *donated)


def _remember(given: tuple, descent: PyTree) -> PyTree:
    """The next state alone. With its old status, the compiler can drop Muon's factorisations."""
    (_, _, before, _), after = given, _optimize(given, descent)[1]
    statuses = functools.partial(nodes_of, kinds=Status)
    return eqx.tree_at(statuses, after, statuses(as_carry(before)))
