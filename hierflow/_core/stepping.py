"""One step of any Optax optimizer. This is the only code that knows Optax's protocols.

A driver carries the parameters at which gradients are taken, and the optimizer's state. It scores
and returns `evaluation_weights`, which differ from those for schedule-free optimizers and for
lookahead.
"""

import dataclasses
import functools
import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .parameters import value_and_gradient
from .programs import draws_depend_on_inputs
from .signatures import accepted
from .tracing import jit_anew, trace
from .trees import flatten_named, fold_into_keys, is_key, nodes_of, size_in_bytes

Loss = Callable[[PyTree], Float[Array, ""]]

_RELYING_STATES = {
    "SAM": optax.contrib.SAMState,
    "lookahead": optax.LookaheadState,
    "a schedule-free optimizer": optax.contrib.ScheduleFreeState,
    "a zoom line search": optax.ScaleByZoomLinesearchState,
    "a backtracking line search": optax.ScaleByBacktrackingLinesearchState,
}


class Slope(NamedTuple):
    """What an optimizer is told about a batch.

    Attributes:
        loss: The loss on that batch at any other parameters, if the driver can give it.
    """

    value: Float[Array, ""]
    gradient: PyTree
    loss: Loss | None = None


class WithSlowWeights(NamedTuple):
    """The state of an optimizer with lookahead. The driver holds the fast weights."""

    slow: PyTree
    inner: optax.OptState


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Constant:
    """A leaf of a state that is no number, hidden so that a compiled loop can carry the rest."""

    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OnSchedule:
    """A schedule of `length` steps sets the rate. In a state, this shows through any wrapper."""

    length: int | None = None


class Traits(NamedTuple):
    """Facts about an optimizer. The functions and methods of the same names explain them."""

    state_bytes: int
    needs_loss: bool
    averages: bool
    skips_bad_batches: bool
    is_noisy: bool
    hides_its_key: bool


class Stepper(eqx.Module):
    """An Optax optimizer, as every driver calls it. Its state holds arrays only."""

    optimizer: optax.GradientTransformation

    def __check_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                "optimizer must be an Optax transformation such as hf.muon(0.01) or "
                f"optax.adam(0.01), but it is {self.optimizer!r}."
            )

    def init(self, parameters: PyTree, key: PRNGKeyArray | None = None) -> PyTree:
        """The first state. Different keys give a noisy optimizer independent noise."""
        state = as_carry(self._init(parameters))
        if nodes_of(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "dpsgd and differentially_private_aggregate need a gradient for each example, but "
                "they would get the mean over the batch. Clip each example's gradient in your "
                "loss, and chain optax.add_noise."
            )
        if has_lookahead(state):
            state = WithSlowWeights(jax.tree.map(jnp.copy, parameters), state)
        state = self._ready_for_a_loop(parameters, state)
        return state if key is None else fold_into_keys(state, key)

    def update(self, slope: Slope, parameters: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """What to add to the parameters, and the next state, whose types are those of `state`."""
        update, after = self._propose(slope, parameters, state)
        if jax.tree.structure(after) != jax.tree.structure(state):  # type: ignore[operator]
            raise ValueError(
                "The optimizer's update returns a state of another structure than it was given, "
                "which a compiled loop cannot carry. Let init give zeros for what comes later."
            )
        # `init` has widened the state already. This is for a loss of another type than it tried.
        return update, jax.tree.map(_cast_like, after, state)

    def evaluation_weights(self, parameters: PyTree, state: PyTree) -> PyTree:
        """The weights to score and return. They are `parameters` unless `averages(state)`."""
        if isinstance(state, WithSlowWeights):
            return state.slow
        for index, part in enumerate(nodes_of(state, optax.contrib.ScheduleFreeState)):
            parameters = self._schedule_free_average(parameters, part, index)
        return parameters

    def traits(self, parameters: PyTree) -> Traits:
        """What a driver must know before it starts. Nothing is computed."""
        return _traits(self, parameters)

    def needs_loss(self, parameters: PyTree) -> bool:
        """Whether it evaluates the loss at parameters of its own, as a line search does."""
        return self.traits(parameters).needs_loss

    def cycles(self, parameters: PyTree, state: PyTree) -> bool:
        """Whether it takes steps of different kinds in turn, so that one says nothing of the next.

        In its opaque mode, SAM takes its ascent within a step, by evaluating the loss itself.
        """
        has_sam = bool(nodes_of(state, optax.contrib.SAMState))
        kinds = WithSlowWeights, optax.MultiStepsState, optax.ApplyEvery
        return (has_sam and not self.needs_loss(parameters)) or bool(nodes_of(state, kinds))

    def check_reseeding(self, parameters: PyTree) -> None:
        """Refuse an optimizer whose noise would be the same in runs that must be independent."""
        if self.traits(parameters).hides_its_key:
            raise ValueError(
                "This optimizer draws random numbers at each step but keeps no key in its state, "
                "so all runs would share one path of noise. Keep the key in the state, as "
                "optax.add_noise does."
            )

    def _init(self, parameters: PyTree) -> optax.OptState:
        # Lookahead logs a warning when it is started on the fast weights alone, as it is here.
        def is_other(record: logging.LogRecord) -> bool:
            return record.module != "lookahead"

        log = logging.getLogger("absl")
        log.addFilter(is_other)
        try:
            return self.optimizer.init(parameters)
        finally:
            log.removeFilter(is_other)

    def _propose(self, slope: Slope, parameters: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        if isinstance(state, WithSlowWeights):
            both = optax.LookaheadParams(fast=parameters, slow=state.slow)
            updates, inner = self._call(slope, both, state.inner)
            _check_update(updates, both)
            slow = optax.apply_updates(state.slow, updates.slow)
            return updates.fast, WithSlowWeights(slow, inner)
        update, state = self._call(slope, parameters, state)
        _check_update(update, parameters)
        return update, state

    def _call(self, slope: Slope, parameters: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        extras = accepted(self.optimizer.update, _extra_arguments(slope), skip=3)
        own = jax.tree.map(_revealed, state, is_leaf=lambda node: isinstance(node, Constant))
        try:
            update, after = self.optimizer.update(slope.gradient, own, parameters, **extras)
        except TypeError:
            if "grad_fn" not in extras or not nodes_of(state, optax.contrib.SAMState):
                raise
            # Optax's wrappers pass every extra argument on, and SAM takes only this one.
            only = {"grad_fn": extras["grad_fn"]}
            update, after = self.optimizer.update(slope.gradient, own, parameters, **only)
        return update, as_carry(after)

    def _ready_for_a_loop(self, parameters: PyTree, state: PyTree) -> PyTree:
        """A loop needs one structure and one type throughout, so the first state gets the later."""
        if nodes_of(state, optax.MonitorState):  # It starts with no measurements. Zeros stand in.
            later = iter(nodes_of(_rehearsed(self, parameters, state), optax.MonitorState))

            def fill(node: Any) -> Any:
                if not isinstance(node, optax.MonitorState):
                    return node
                return node._replace(measurements=optax.tree.zeros_like(next(later).measurements))

            state = jax.tree.map(fill, state, is_leaf=lambda x: isinstance(x, optax.MonitorState))
        # A sum that starts as the integer 0 becomes a float, and may then pass that on to another.
        while True:
            leaves, structure = jax.tree.flatten(state)
            after = jax.tree.leaves(_rehearsed(self, parameters, state))
            widened = list(map(_widened, leaves, after))
            if len(after) != len(leaves) or all(map(operator.is_, widened, leaves)):
                return state
            state = jax.tree.unflatten(structure, widened)

    def _schedule_free_average(self, parameters: PyTree, part: Any, index: int) -> PyTree:
        """`x = y + (1 - b1) / b1 (y - z)`, on the leaves that this part of the optimizer steps.

        Under `optax.partition` or as Muon's rule for vectors, `z` holds only some leaves, in a
        layout of its own. It starts as a copy of them, so the transpose of `init` puts it back.
        """

        def copied(parameters: PyTree) -> PyTree:
            return nodes_of(self._init(parameters), optax.contrib.ScheduleFreeState)[index].z

        def average(y: Array, own_y: Array, z: Array) -> Array:
            return y + ((1 - part.b1) / part.b1 * (own_y - z)).astype(y.dtype)

        put_back = jax.vjp(copied, parameters)[1]
        (z,), (stepped,) = put_back(part.z), put_back(jax.tree.map(jnp.ones_like, part.z))
        own = jax.tree.map(lambda y, mark: jnp.where(mark != 0, y, 0), parameters, stepped)
        return jax.tree.map(average, parameters, own, z)


class TrainingPoint(NamedTuple):
    """Where a run stands, for an observable that names the keyword `point`.

    Attributes:
        parameters: The trainable leaves, at which the gradient is taken.
        rebuild: Maps such parameters to a model.
        loss: Of such parameters, in training mode, with this step's key and with any penalty. In
            `train` it is the objective, and in `evolve` the mean over the training samples.
        outputs: `outputs(parameters, inputs)` on a batch, as the same function at every step:
            BatchNorm takes that batch's statistics, and dropout has one fixed mask. It is `None`
            in `train`, which does not know how the model is called.
    """

    parameters: PyTree
    rebuild: Callable[[PyTree], PyTree]
    loss: Loss
    stepper: Stepper
    optimizer_state: PyTree
    outputs: Callable[[PyTree, PyTree], PyTree] | None = None


def averages(state: PyTree) -> bool:
    """Whether the evaluation weights differ from those at which gradients are taken."""
    return bool(nodes_of(state, (WithSlowWeights, optax.contrib.ScheduleFreeState)))


def is_noisy(state: PyTree) -> bool:
    """Whether the optimizer draws random numbers."""
    return any(map(is_key, jax.tree.leaves(state)))


def skips_bad_batches(state: PyTree) -> bool:
    """Whether the optimizer is made to survive a batch whose loss is not finite."""
    may_skip = any(part.skip_state for part in nodes_of(state, optax.MultiStepsState))
    return may_skip or bool(nodes_of(state, (optax.ApplyIfFiniteState, optax.ZeroNansState)))


def relies_on_its_steps(state: PyTree) -> str | None:
    """The name of a part that keeps weights of its own, or has tested where its step ends."""
    return next((name for name, kind in _RELYING_STATES.items() if nodes_of(state, kind)), None)


def schedules(state: PyTree) -> set[int | None]:
    """The lengths of the schedules that set its rate, with `None` for one that does not tell."""
    injected = nodes_of(state, optax.InjectStatefulHyperparamsState)
    is_injected = any("learning_rate" in part.hyperparams_states for part in injected)
    of_optax = {None} if is_injected or nodes_of(state, optax.ScaleByScheduleState) else set()
    return of_optax | {mark.length for mark in nodes_of(state, OnSchedule)}


def update_with(
    optimizer: Any, gradient: PyTree, state: PyTree, params: PyTree, extras: dict
) -> tuple[PyTree, PyTree]:
    """The update of a wrapped optimizer, with those of Optax's extra arguments that it takes."""
    return optimizer.update(gradient, state, params, **accepted(optimizer.update, extras, 3))


def update_part(
    optimizer: Any, part: Callable, gradient: PyTree, state: PyTree, params: PyTree, extras: dict
) -> tuple[PyTree, PyTree]:
    """`update_with` on the leaves that `part(tree)` keeps. The loss holds the others fixed."""

    def restricted(name: str) -> Callable:
        @functools.wraps(extras[name])  # Line searches read the names of its arguments.
        def of_part(leaves: PyTree, *arguments: Any, **keywords: Any) -> PyTree:
            result = extras[name](eqx.combine(leaves, fast_weights(params)), *arguments, **keywords)
            return part(result) if name == "grad_fn" else result

        return of_part

    own = {name: restricted(name) for name in ("value_fn", "obj_fn", "grad_fn") if name in extras}
    if "grad" in extras:
        own["grad"] = part(extras["grad"])
    own_params = None if params is None else on_fast_and_slow(part, params)
    return update_with(optimizer, part(gradient), state, own_params, extras | own)


def has_lookahead(state: PyTree) -> bool:
    """Whether the optimizer takes a pair of fast and slow weights as its parameters."""
    return bool(nodes_of(state, optax.LookaheadState))


def fast_weights(params: PyTree) -> PyTree:
    """Of such a pair, the weights at which gradients are taken. Other parameters are returned."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def on_fast_and_slow(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """`function` of each half of such a pair, or of any other tree whole."""
    if isinstance(tree, optax.LookaheadParams):
        return optax.LookaheadParams(function(tree.fast), function(tree.slow))
    return function(tree)


def as_carry(state: PyTree) -> PyTree:
    """A state that a compiled loop can carry: Python numbers become arrays, which can change."""

    def convert(leaf: Any) -> Any:
        if is_key(leaf):
            return leaf
        if eqx.is_array_like(leaf):
            return jnp.asarray(leaf, jnp.result_type(leaf))
        return Constant(leaf)

    return jax.tree.map(convert, state)


def _revealed(node: Any) -> Any:
    return node.value if isinstance(node, Constant) else node


def _cast_like(new: Array, old: Array) -> Array:
    return new if new.dtype == old.dtype else new.astype(old.dtype)


def _extra_arguments(slope: Slope) -> dict[str, Any]:
    """Line searches need `value`, `grad` and `value_fn`, Sophia `obj_fn`, and SAM `grad_fn`."""
    extras, loss = {"value": slope.value, "grad": slope.gradient}, slope.loss
    if loss is None:
        return extras

    # Optax's line searches refuse any extra argument that `value_fn` does not name.
    def value_fn(parameters: PyTree, *, grad_fn: object = None, obj_fn: object = None) -> Array:
        return loss(parameters)

    def grad_fn(parameters: PyTree, ascent_step: object = None) -> PyTree:
        return value_and_gradient(loss, parameters)[1]

    return extras | {"value_fn": value_fn, "obj_fn": value_fn, "grad_fn": grad_fn}


def _check_update(update: PyTree, parameters: PyTree) -> None:
    """Adding an update of another shape would broadcast it silently."""
    names, leaves, _ = flatten_named(parameters)
    changes = jax.tree.leaves(update)
    if len(changes) != len(leaves):
        raise ValueError(
            f"The optimizer's update has {len(changes)} arrays, but there are {len(leaves)} "
            "parameters to add it to."
        )
    for name, leaf, change in zip(names, leaves, changes):
        if jnp.shape(change) != jnp.shape(leaf):
            raise ValueError(
                f"The optimizer's update of {name or 'the parameters'} has shape "
                f"{jnp.shape(change)}, but it must have the parameter's shape {jnp.shape(leaf)}."
            )


def _widened(first: Array, later: jax.ShapeDtypeStruct) -> Array:
    if first.dtype == later.dtype:
        return first
    wide = jnp.promote_types(first.dtype, later.dtype)
    return first if wide == first.dtype else first.astype(wide)


def _rehearsed(stepper: Stepper, parameters: PyTree, state: PyTree) -> PyTree:
    """The shapes of the state after one update."""
    return trace(_one_update, stepper, parameters, state)[1][0]


def _one_update(stepper: Stepper, parameters: PyTree, state: PyTree) -> tuple[PyTree, bool]:
    """The next state on a made-up loss, and whether the optimizer evaluated that loss."""
    calls: list[None] = []

    def loss(parameters: PyTree) -> Array:
        calls.append(None)
        return optax.tree.norm(parameters, squared=True)

    value = jnp.zeros((), jnp.finfo(jnp.result_type(*jax.tree.leaves(parameters))).dtype)
    return stepper._propose(Slope(value, parameters, loss), parameters, state)[1], bool(calls)


@jit_anew
def _traits(stepper: Stepper, parameters: PyTree) -> Traits:
    state = stepper.init(parameters)
    program, (_, needs_loss) = trace(_one_update, stepper, parameters, state)
    update, of_state = program.code.jaxpr, [True] * len(jax.tree.leaves(state))
    varying = [False] * (len(update.invars) - len(of_state)) + of_state
    return Traits(
        state_bytes=size_in_bytes(state),
        needs_loss=needs_loss,
        averages=averages(state),
        skips_bad_batches=skips_bad_batches(state),
        is_noisy=is_noisy(state),
        hides_its_key=not is_noisy(state) and draws_depend_on_inputs(update, varying),
    )
