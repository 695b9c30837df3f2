"""Calling users' functions: objectives and observables."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.signatures import accepted, named

Objective = Callable[..., Array]
Observables = Mapping[str, Callable[..., PyTree]]


def evaluate(objective: Objective, model: PyTree, key: Array | None = None) -> Array:
    """The objective's scalar. It gets `key=` if there is a key and it takes one."""
    return evaluate_with_state(objective, model, key)[0]


def evaluate_with_state(
    objective: Objective, model: PyTree, key: Array | None
) -> tuple[Array, PyTree]:
    """Also the model after the call: the one that the objective returns, or changed in place."""
    value = objective(model, **({} if key is None else accepted(objective, {"key": key})))
    if isinstance(value, tuple) and len(value) == 2 and _is_like(value[1], model):
        value, model = value
    if isinstance(value, tuple | list | dict) or jnp.shape(value) != ():
        found = jax.tree.map(jnp.shape, value)
        raise ValueError(f"The objective must return one scalar, but it gave shape {found}.")
    return jnp.asarray(value), model


def _is_like(returned: PyTree, model: PyTree) -> bool:
    return type(returned) is type(model) and not eqx.is_array(model)


def observe(observables: Observables, model: PyTree, **offered: Any) -> dict[str, PyTree]:
    """Each observable's value, given the keywords that it names."""
    values = {name: f(model, **named(f, offered)) for name, f in observables.items()}
    return jax.tree.map(jnp.asarray, eqx.filter(values, eqx.is_array_like))


def asked_for(observables: Observables, *keywords: str) -> dict[str, str]:
    """For each observable that names one of `keywords`, that keyword."""
    offered = dict.fromkeys(keywords)
    return {name: word for name, f in observables.items() for word in named(f, offered)}


def check_observables(
    observables: Observables | None, built_in: Collection[str] = ("loss",)
) -> dict[str, Callable[..., PyTree]]:
    """A dictionary of functions, none of which takes the name of a built-in record."""
    observables = {} if observables is None else observables
    if not isinstance(observables, Mapping) or not all(map(callable, observables.values())):
        raise TypeError('observables must map names to functions, as in {"E": risk.sector_errors}.')
    if taken := sorted(set(observables) & set(built_in)):
        raise ValueError(f"The record {taken[0]!r} is built in; give the observable another name.")
    return dict(observables)
