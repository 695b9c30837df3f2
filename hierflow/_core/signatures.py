"""What a user's function can be called with."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` accepts `count` positional arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # No signature is known, so the call itself will tell.
        pass
    return True


def required(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that have no default."""
    listed = _parameters(function)
    return [p.name for p in listed if p.default is p.empty and p.kind not in _VARIADIC]


def named(function: Callable[..., Any], offered: Mapping[str, Any], skip: int = 1) -> dict:
    """The offered keywords that `function` names, after its first `skip` arguments.

    One that the user has already given it through `functools.partial` keeps its value.
    """
    names = {p.name for p in _parameters(function)[skip:]} - set(getattr(function, "keywords", ()))
    return {name: value for name, value in offered.items() if name in names}


def accepted(function: Callable[..., Any], offered: Mapping[str, Any], skip: int = 1) -> dict:
    """Like `named`, but a function with `**keywords` gets them all."""
    takes_all = any(p.kind is p.VAR_KEYWORD for p in _parameters(function))
    return dict(offered) if takes_all else named(function, offered, skip)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, eqx.Partial):  # Its own signature says nothing.
        function = functools.partial(function.func, *function.args, **function.keywords)
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
