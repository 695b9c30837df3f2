"""Optimizers as functions of their rate."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.signatures import accepted

Factory = Callable[..., optax.GradientTransformation]
"""Maps a rate to an optimizer, as `optax.adam` does."""


def at_rate(factory: Factory, rate: ArrayLike) -> optax.GradientTransformation:
    """`factory(rate)`, in a form in which all rates share one compiled program.

    A factory that branches on its rate still works, at one compilation for each rate.
    """
    if not callable(factory):
        raise TypeError(f"factory must map a rate to an optimizer, but it is {factory!r}.")
    rate = np.asarray(rate, float)
    if takes_traced_rate(factory, rate):
        return _AtRate(factory, _like_python_numbers(rate))  # type: ignore[return-value]
    return factory(rate.tolist())


def takes_traced_rate(factory: Factory, example: ArrayLike) -> bool:
    """Whether the factory can be called without the value of its rate being known."""

    def build(rate: ArrayLike) -> None:
        optimizer = factory(rate)
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"factory must map a rate to an optimizer, but it gave {optimizer!r}.")

    try:
        jax.eval_shape(build, example)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False
    return True


def _like_python_numbers(values: np.ndarray) -> Array:
    """A weakly typed array, which changes the type of no parameter or state that it meets."""
    numbers = [jnp.asarray(value) for value in values.ravel().tolist()]
    return jnp.stack(numbers).reshape(values.shape) if values.ndim else numbers[0]


class _AtRate(eqx.Module):
    """Optax hides a rate in closures, which `jit` takes for new programs. Here it is a leaf."""

    factory: Factory
    rate: Array

    def init(self, params: PyTree) -> PyTree:
        return self.factory(self.rate).init(params)

    def update(
        self, gradient: PyTree, state: PyTree, params: PyTree = None, **extras: object
    ) -> tuple:
        update = self.factory(self.rate).update
        return update(gradient, state, params, **accepted(update, extras, 3))
