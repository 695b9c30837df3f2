"""Refusing a model whose layers would treat each example as a whole batch."""

import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import PyTree

from ..._core.parameters import Rebuild
from ..._core.trees import nodes_of

_REFUSAL = (
    "{} in training mode, and the curvature over `data` scores each example alone. BatchNorm would "
    "normalise it by itself, and Dropout would give all examples one mask. For the stored "
    "statistics, use {}. For those of the batch, pass a loss(model) of the whole batch and no data."
)


def refuse_training_mode(
    call: Callable[[PyTree], object], parameters: PyTree, rebuild: Rebuild
) -> None:
    """Trace `call(model)`, and raise if it runs a layer of Equinox or Flax in training mode."""
    if not all(layer.inference for layer in nodes_of(rebuild.fixed, eqx.nn.BatchNorm)):
        raise ValueError(_REFUSAL.format("A BatchNorm is", "eqx.nn.inference_mode(model)"))
    if changed := rebuild.changed_by(call, parameters):
        raise ValueError(_REFUSAL.format(f"The layer that holds {changed[0]} is", "model.eval()"))
    # A Linen model is only its arrays. Its mode is an argument inside the user's function.
    if (linen := sys.modules.get("flax.linen")) is None:
        return

    def watch(method: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
        if isinstance(context.module, linen.BatchNorm) and context.method_name == "__call__":
            modes = (*arguments[1:2], keywords.get("use_running_average"))
            if not any((*modes, context.module.use_running_average)):
                raise ValueError(_REFUSAL.format("A BatchNorm is", "use_running_average=True"))
        return method(*arguments, **keywords)

    with linen.intercept_methods(watch):
        eqx.filter_eval_shape(lambda parameters: call(rebuild(parameters)), parameters)
