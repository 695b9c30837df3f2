"""Hyperparameters that are constants, schedules, or rules on the gradient and the parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Int, PyTree

from .._core.checks import as_float, check_finite, check_positive, is_traced
from .._core.signatures import named, required

Scheduled = ArrayLike | Callable[[Array], ArrayLike]
Setting = ArrayLike | Callable[..., ArrayLike]


class Moment(NamedTuple):
    """What a schedule or a rule may read."""

    step: Int[Array, ""]
    gradient: PyTree
    params: PyTree


def check_scalar(name: str, value: object) -> None:
    """Refuse anything but one finite real number, which may be traced."""
    with jax.ensure_compile_time_eval():
        array = as_float(name, value)
    if array.ndim:
        raise ValueError(
            f"{name} must be a scalar, but it has shape {array.shape}. To sweep it, build the "
            "optimizer inside jax.vmap."
        )
    check_finite(name, value)


def check_setting(name: str, setting: object, *, rule: bool = False) -> None:
    """Refuse anything but a scalar, a schedule or, where `rule` allows it, a rule."""
    if not callable(setting):
        if isinstance(setting, Mapping):
            raise TypeError(f"{name} cannot be a dict; per-block values go in powers= and clocks=.")
        return check_scalar(name, setting)
    if is_rule(setting) and not rule:
        raise TypeError(
            f"{name} must be a number or a schedule f(step). A rule f(gradient, params) goes in "
            'powers= or clocks=, where the label "*" stands for every block.'
        )
    if not is_rule(setting) and len(arguments := required(setting)) > 1:
        raise TypeError(
            f"{name} must be a schedule f(step) or a rule f(gradient, params), which may also name "
            f"step and leaf, but it takes ({', '.join(arguments)})."
        )


def check_not_negative(name: str, setting: object) -> None:
    """As `check_setting`, and refuse a negative number too."""
    check_setting(name, setting)
    if not callable(setting):
        check_positive(name, setting, allow_zero=True)


def check_decay(name: str, decay: Any) -> None:
    """Refuse a decay of an average that is not in [0, 1)."""
    check_not_negative(name, decay)
    if is_known(decay) and decay >= 1:
        raise ValueError(f"{name} must be below 1, but it is {decay}.")


def is_known(setting: object) -> bool:
    """Whether `setting` is a number that Python can read."""
    return not (callable(setting) or is_traced(setting))


def check_blocks(name: str, blocks: Mapping[str, Setting] | None) -> dict[str, Setting]:
    """`blocks` as a dict from labels to settings."""
    if blocks is None:
        return {}
    if not isinstance(blocks, Mapping) or not all(isinstance(label, str) for label in blocks):
        raise TypeError(f'{name} must be a dict by label, such as {{"V": 0.5}}, not {blocks!r}.')
    for label, setting in blocks.items():
        check_setting(f"{name}[{label!r}]", setting, rule=True)
    return dict(blocks)


def is_rule(setting: object) -> bool:
    """Whether `setting` is a function of the gradient and the parameters."""
    arguments = required(setting) if callable(setting) else []
    trees = [name for name in arguments if name not in ("step", "leaf")]
    return len(trees) == 2 and trees == arguments[:2]


def evaluate(
    name: str, setting: Setting, moment: Moment, dtype: DTypeLike, leaf: Array | None = None
) -> Array:
    """The present value of a setting, for the block whose gradient is `leaf`."""
    value = _call(name, setting, moment, leaf) if callable(setting) else setting
    if value is None or np.shape(value):
        found = "None" if value is None else f"shape {np.shape(value)}"
        raise ValueError(f"{name} must give a scalar, but it gave {found}.")
    return jnp.asarray(value).astype(dtype)


def _call(name: str, setting: Callable, moment: Moment, leaf: Array | None) -> ArrayLike:
    """Call a rule or a schedule. If it fails, say what it was given."""
    rule = is_rule(setting)
    try:
        if not rule:
            return setting(moment.step)
        keywords = named(setting, {"step": moment.step, "leaf": leaf})
        return setting(moment.gradient, moment.params, **keywords)
    except (AttributeError, IndexError, TypeError) as error:
        if not rule:
            error.add_note(
                f"{name} takes one argument, so it is a schedule and was given the step. A rule "
                "f(gradient, params) takes two."
            )
        elif moment.params is None:
            error.add_note(f"The rule in {name} got params=None; pass params to update().")
        raise
