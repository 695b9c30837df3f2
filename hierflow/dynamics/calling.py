"""Calling users' functions: objectives and observables."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.signatures import accepted, named, required

Objective = Callable[..., Array]
Observables = Mapping[str, Callable[..., PyTree]]

KEYWORDS = {"step", "key", "teacher", "gradient", "update", "optimizer_state"}
KEYWORDS |= {"objective", "point", "batch"}


def evaluate(
    objective: Objective, model: PyTree, key: Array | None = None, step: Array | None = None
) -> tuple[Array, PyTree]:
    """The objective's scalar, and the model that it returns or has changed in place."""
    # A wrapper that takes `**keywords` hands them to an objective that may know only `key`.
    keywords = {} if key is None else accepted(objective, {"key": key})
    keywords |= {} if step is None else named(objective, {"step": step})
    _check_keywords("The objective", objective, keywords, ("key", "step"))
    value = objective(model, **keywords)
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
    values = {}
    for name, function in observables.items():
        keywords = named(function, offered)
        if keywords.get("key", True) is None:
            del keywords["key"]
        _check_keywords(f"The observable {name!r}", function, keywords, offered)
        values[name] = function(model, **keywords)
    return jax.tree.map(jnp.asarray, eqx.filter(values, eqx.is_array_like))


def _check_keywords(who: str, function: Callable, given: dict, valid: Collection[str]) -> None:
    for word in required(function)[1:]:
        if word == "key" and word in valid and word not in given:
            raise TypeError(f"{who} takes a key, so give the driver one: key=jax.random.key(0).")
        if word not in given:
            raise TypeError(
                f"{who} takes {word!r}. After the model it may name only {', '.join(valid)}."
            )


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
