"""The weight step that gates are asked to imitate."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..._core.checks import check_choice, check_positive
from ..._core.parameters import value_and_gradient
from ..._core.patterns import Selection
from ..._core.results import Status
from ..._core.stepping import Slope, Stepper, as_carry
from ..gates.batches import Weight, as_batch, each_batch, weighted_mean, widen
from ..gates.controller import Controller
from ..gates.taps import GatedFunction
from ..gates.weights import Blocks, Weights, keep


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
    field: str = "exact"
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
        weights, ungated = Weights.of(model), Controller([], [])
        names, state = weights.names(self.parameters), self.optimizer_state
        if state is None:
            state = Stepper(self.optimizer).init(widen(weights.parameters))
        for batch in map(as_batch, each_batch(batches)):
            value, descent = _descent(weights, self.loss, batch, ungated, names)
            given = _UpdateInputs(
                weights, self.loss, batch, ungated, names, self.optimizer, state, value
            )
            state = jax.block_until_ready(_remember(given, descent))
        return dataclasses.replace(self, optimizer_state=state)


def checked_step(step: WeightStep) -> WeightStep:
    """Refuse anything else in a step's place."""
    if not isinstance(step, WeightStep):
        raise TypeError(
            f"step must be an hf.control.WeightStep, but it is a {type(step).__name__}."
        )
    return step


def eta_sweep(step: WeightStep) -> np.ndarray:
    """The ascending step sizes to measure, with `eta` among them."""
    if step.etas is None:
        return float(step.eta) * 10.0 ** np.arange(-2, 4)
    return np.unique(np.append(np.asarray(step.etas, float), float(step.eta)))


class Update(NamedTuple):
    """An optimizer's update of the chosen weights, before it is scaled by `eta`."""

    direction: PyTree
    loss: Array
    optimizer_state: PyTree
    batches: int


def take(step: WeightStep, weights: Weights, controller: Controller) -> Update:
    """The update for the mean gradient of the loss on the support, with the controller attached."""
    names, state = weights.names(step.parameters), step.optimizer_state

    def on_batch(batch: PyTree) -> tuple[Array, PyTree]:
        return _descent(weights, step.loss, batch, controller, names)

    (value, direction), count = weighted_mean(on_batch, step.support, step.weight)
    if step.optimizer is not None:
        batch = None if isinstance(step.support, Iterator) else as_batch(step.support)
        given = _UpdateInputs(
            weights, step.loss, batch, controller, names, step.optimizer, state, value
        )
        direction, state = _update(given, direction)
    return Update(direction, value, state, count)


class _UpdateInputs(NamedTuple):
    """What an optimizer's update needs besides the gradient, whose memory it takes over."""

    weights: Weights
    loss: GatedFunction
    batch: PyTree
    controller: Controller
    names: tuple[str, ...]
    optimizer: optax.GradientTransformation
    state: PyTree
    value: Array


@eqx.filter_jit
def _descent(
    weights: Weights, loss: GatedFunction, batch: PyTree, controller: Controller, names: tuple
) -> tuple[Array, PyTree]:
    weights, batch = widen((weights, batch))

    def of_chosen(chosen: PyTree) -> Array:
        return controller.apply(loss, weights.model(chosen), batch)

    with jax.default_matmul_precision("highest"):
        value, gradient = value_and_gradient(of_chosen, keep(weights.parameters, names))
    return value, jax.tree.map(jnp.negative, gradient)


def _optimize(given: _UpdateInputs, descent: PyTree) -> tuple[PyTree, PyTree]:
    """The optimizer sees every weight, so that the state of a real run fits under any filter."""
    (weights, batch), names = widen((given.weights, given.batch)), given.names
    parameters, stepper = weights.parameters, Stepper(given.optimizer)
    gradient = eqx.combine(
        jax.tree.map(jnp.negative, descent), jax.tree.map(jnp.zeros_like, parameters)
    )

    def loss_of(other: PyTree) -> Array:
        return given.controller.apply(given.loss, weights.model(keep(other, names)), batch)

    before = stepper.init(parameters) if given.state is None else as_carry(given.state)
    slope = Slope(given.value, gradient, None if batch is None else loss_of)
    with jax.default_matmul_precision("highest"):
        update, after = stepper.update(slope, parameters, before)
    update = jax.tree.map(lambda new, old: new.astype(old.dtype), update, parameters)
    # A fresh state is not returned, so the compiler need not hold it: Adam's is twice the model.
    return keep(update, names), None if given.state is None else after


_update = eqx.filter_jit(_optimize, donate="all-except-first")


@eqx.filter_jit(donate="all-except-first")
def _remember(given: _UpdateInputs, descent: PyTree) -> PyTree:
    """The next state alone. With its old status, the compiler can drop Muon's factorisations."""

    def is_status(node: PyTree) -> bool:
        return isinstance(node, Status)

    def choose(new: PyTree, old: PyTree) -> PyTree:
        return old if is_status(new) else new

    after = _optimize(given, descent)[1]
    return jax.tree.map(choose, after, as_carry(given.state), is_leaf=is_status)
