"""Optimizers as functions of their settings."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..._core.signatures import named, required
from ..._core.stepping import update_with

Factory = Callable[..., optax.GradientTransformation]
"""Maps a rate, a row or named settings to an optimizer, as `optax.adam` does."""


def built(factory: Factory, setting: Any) -> optax.GradientTransformation:
    """The optimizer at a setting. A factory may have a name of its own for `learning_rate`."""
    if not callable(factory):
        raise TypeError(f"factory must map a rate to an optimizer, but it is {factory!r}.")
    keywords, first = (dict(setting), []) if isinstance(setting, Mapping) else ({}, [setting])
    if "learning_rate" in keywords and set(required(factory)[:1]) - set(keywords):
        first = [keywords.pop("learning_rate")]
    optimizer = factory(*first, **keywords)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"factory must map a rate to an optimizer, but it gave {optimizer!r}.")
    return optimizer


def names_steps(factory: Factory) -> bool:
    """Whether the factory asks for the length of the run."""
    return bool(named(factory, {"steps": None}, 0))


def with_steps(factory: Factory, steps: int) -> Factory:
    """The factory of a run of this length."""
    return eqx.Partial(factory, steps=steps) if names_steps(factory) else factory


def at_rate(factory: Factory, setting: Any) -> optax.GradientTransformation:
    """`built`, in a form in which all values of the settings share one compiled program.

    A factory that branches on one still works, at one compilation for each value.
    """
    traced: PyTree
    if isinstance(setting, Mapping):
        traced = {key: jnp.asarray(x) if isinstance(x, float) else x for key, x in setting.items()}
    else:
        traced, setting = _like_python_numbers(setting), np.asarray(setting, float).tolist()
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        eqx.filter_eval_shape(lambda traced: built(factory, traced) and None, traced)
        return _AtRate(factory, traced)  # type: ignore[return-value]
    return built(factory, setting)


def _like_python_numbers(values: Any) -> Array:
    """A weakly typed array, which changes the type of no parameter or state that it meets."""
    numbers = [jnp.asarray(value) for value in np.asarray(values, float).ravel().tolist()]
    return jnp.stack(numbers).reshape(np.shape(values)) if np.ndim(values) else numbers[0]


class _AtRate(eqx.Module):
    """Optax hides its settings in closures, where they would be traced as constants."""

    factory: Factory
    setting: PyTree

    def init(self, params: PyTree) -> PyTree:
        return built(self.factory, self.setting).init(params)

    def update(self, gradient: PyTree, state: PyTree, params: Any = None, **extras: Any) -> tuple:
        return update_with(built(self.factory, self.setting), gradient, state, params, extras)
