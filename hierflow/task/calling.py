"""How a task calls its model on a batch, in training and on held-out examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._core.checks import leading_size
from .._core.parameters import Changes, Rebuild, tied_like
from .._core.signatures import required, takes
from .._core.trees import is_nnx, nodes_of, replaced

Apply = Callable[[PyTree, PyTree, PRNGKeyArray, bool], tuple[PyTree, PyTree]]
"""`apply(model, x, key, training)` gives the outputs on a batch, and the model after it."""

Loss = Callable[[PyTree, PyTree], Array]

_TRAINING_MODE = "BatchNorm, dropout or other state"


class Call(eqx.Module):
    """The way to call one kind of model.

    Attributes:
        special: What keeps the model from being one fixed function of one example, if anything.
            Such a batch cannot be cut into chunks, and no theory describes such a model.
        by_example: Whether the user's own function takes one example, and not a batch.
    """

    apply: Apply
    special: str | None = eqx.field(static=True)
    by_example: bool = eqx.field(static=True)

    @classmethod
    def of(cls, model: PyTree, apply: Apply | None) -> "Call":
        """The call that suits the model, unless the user gives one."""
        if apply is not None:
            if not callable(apply) or not takes(apply, 4):
                raise TypeError("apply must be a function apply(model, x, key, training).")
            return cls(apply, "a model that is called through apply=", False)
        if isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], eqx.nn.State):
            return cls(_with_state, _TRAINING_MODE, True)
        if not callable(model):
            raise TypeError(
                f"The model is a {type(model).__name__}, which cannot be called. Give "
                "apply=lambda model, x, key, training: (outputs, model)."
            )
        if not all(layer.inference for layer in nodes_of(model, eqx.nn.BatchNorm)):
            raise ValueError(
                "The model has an eqx.nn.BatchNorm in training mode, which needs its state. Give "
                "the pair (network, state) of eqx.nn.make_with_state."
            )
        if _is_nnx_in_training(model):
            return cls(_on_whole_batch, _TRAINING_MODE, False)
        if _takes_key(model):
            return cls(_with_dropout, _TRAINING_MODE, True)
        return cls(_one_by_one, None, True)

    def __call__(
        self, rebuild: Rebuild, parameters: PyTree, x: PyTree, key: PRNGKeyArray, training: bool
    ) -> tuple[PyTree, Changes]:
        """The outputs, and what training on this batch changes in the model."""

        def applied(model: PyTree) -> tuple[PyTree, PyTree]:
            result = self.apply(model, x, key, training)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("apply(model, x, key, training) must give (outputs, model).")
            return result

        if training and self.special:
            return rebuild.call(applied, parameters)
        return applied(rebuild(parameters))[0], {}


class Learner(NamedTuple):
    """A task without its data, which the data may look at."""

    parameters: PyTree
    rebuild: Rebuild
    call: Call
    loss: Loss


def _one_by_one(model: PyTree, x: PyTree, key: PRNGKeyArray, training: bool) -> tuple:
    def one(x: PyTree) -> PyTree:
        # Flax NNX wants its variables made under the transformation that uses them.
        return tied_like(jax.tree.map(lambda leaf: leaf, model), model)(x)

    return jax.vmap(one)(x), model


def _with_dropout(model: PyTree, x: PyTree, key: PRNGKeyArray, training: bool) -> tuple:
    network = model if training else eqx.nn.inference_mode(model)
    keys = jax.random.split(key, leading_size("x", x))
    return jax.vmap(lambda x, key: network(x, key=key))(x, keys), model


def _with_state(model: tuple, x: PyTree, key: PRNGKeyArray, training: bool) -> tuple:
    (network, axis), has_key = _on_one_axis(model[0]), _takes_key(model[0])
    network = network if training else eqx.nn.inference_mode(network)

    def one(x: PyTree, state: eqx.nn.State, key: PRNGKeyArray) -> tuple:
        return network(x, state, key=key) if has_key else network(x, state)

    keys = jax.random.split(key, leading_size("x", x))
    outputs, state = jax.vmap(one, (0, None, 0), (0, None), axis)(x, model[1], keys)
    return outputs, (model[0], state)


def _on_whole_batch(model: Any, x: PyTree, key: PRNGKeyArray, training: bool) -> tuple:
    """Flax NNX keeps its keys in the model, and changes that in place. It is a fresh copy."""
    if not training:
        model.eval()
    return model(x), model


def _takes_key(model: PyTree) -> bool:
    layers = nodes_of(model, eqx.nn.Dropout)
    drops = any(not layer.inference and (eqx.is_array(layer.p) or layer.p) for layer in layers)
    return drops or "key" in required(model)


def _is_nnx_in_training(model: PyTree) -> bool:
    def trains(node: Any) -> bool:
        settings = vars(node) if is_nnx(node, "Module") else {}
        drops = settings.get("rate") or settings.get("dropout_rate")
        normalises = settings.get("use_running_average") is False
        return normalises or bool(drops and settings.get("deterministic") is False)

    return any(map(trains, jax.tree.leaves(model, is_leaf=trains)))


def _on_one_axis(network: PyTree) -> tuple[PyTree, Any]:
    """A `vmap` has one name, so all BatchNorms get this one for their batch axis."""

    def is_norm(node: object) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    def renamed(layer: Any) -> Any:
        names = layer.axis_name if isinstance(layer.axis_name, tuple | list) else [layer.axis_name]
        # Further axes are those of the network's own `vmap`s.
        if axis in names:
            return layer
        return replaced(layer, axis_name=(axis, *names[1:]))

    names = jax.tree.leaves([layer.axis_name for layer in nodes_of(network, eqx.nn.BatchNorm)])
    axis = "batch" if "batch" in names or not names else names[0]
    return jax.tree.map(lambda x: renamed(x) if is_norm(x) else x, network, is_leaf=is_norm), axis
