"""What `--teacher`, `--link` and `--optimizer` name: a built-in, or a user's own object."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from .. import models, optim
from .._core.signatures import required
from ..models.teachers import as_teacher
from .specs import load_object


def load_teacher(
    spec: str, *, k: int | None = None, coupling: float = 1.0, link: str = "he2"
) -> "models.Teacher":
    """The teacher that a command-line value names.

    Args:
        spec: `hierarchy`, or a spec (see `load_object`) of a `ThreeLayer`, a `Teacher`, a
            `HermiteTable`, a function of no arguments that returns one of those, or a function
            from `k` coordinates to a scalar.
        k: How many coordinates a function reads. The other kinds know their own, and ignore it.
        coupling: With `link`, a spec as for `load_link`, the settings of the built-in teacher.
    """
    built_in = {"hierarchy": lambda: models.hierarchy_teacher(coupling, load_link(link))}
    target = _load("teacher", spec, built_in)
    sized = (models.Teacher, models.ThreeLayer, models.HermiteTable)
    if callable(target) and not isinstance(target, sized) and _takes_no_arguments(target):
        target = target()
    if isinstance(target, sized):
        return as_teacher(target)
    if not callable(target):
        raise TypeError(
            f"The teacher {spec} must be a ThreeLayer, a Teacher, a HermiteTable or a function, "
            f"but it is a {type(target).__name__}."
        )
    if k is None:
        raise ValueError(
            f"The teacher {spec} is a plain function, so give k, the number of coordinates that "
            "it reads, or wrap it as hf.Teacher(function, k=...)."
        )
    return models.Teacher(target, k=k)


def load_link(spec: str) -> Any:
    """The link that a command-line value names, for `links=` of `ThreeLayer`.

    Args:
        spec: `he2`, `saturating`, or a spec (see `load_object`) of an elementwise function or of
            a pair of them, one for each layer.
    """
    link = _load("link", spec, {"he2": models.he2, "saturating": models.saturating})
    pair = isinstance(link, tuple | list) and len(link) == 2
    for function in link if pair else [link]:
        if not callable(function):
            raise TypeError(
                f"The link {spec} must be a function or a pair of functions, but it is a "
                f"{type(link).__name__}."
            )
        try:
            shape = getattr(jax.eval_shape(function, jnp.zeros(3)), "shape", None)
        except TypeError as error:
            raise TypeError(
                f"The link {spec} must take one array and use jax.numpy, with jnp.where in place "
                f"of `if`. Tracing it gave: {str(error).splitlines()[0]}"
            ) from error
        if shape != (3,):
            raise ValueError(f"The link {spec} must act elementwise, but (3,) became {shape}.")
    return tuple(link) if pair else link


def load_optimizer(spec: str) -> tuple[str, Callable[[Any], Any]]:
    """A name for tables, and the factory `f(learning_rate)` that `spec` names.

    `spec` is `shampoo`, `soap`, or a spec as for `load_object`. The name is the spec without its
    folders, such as `optax:lion` or `mine.py:sign_descent`. The factory is called once, to check
    that it gives an Optax transformation.
    """
    factory = _load("optimizer", spec, {"shampoo": optim.shampoo, "soap": optim.soap})
    wanted = f"The optimizer {spec} must be a function from a learning rate to an Optax optimizer"
    if not callable(factory):
        raise TypeError(f"{wanted}, but it is a {type(factory).__name__}.")
    try:
        offered = {"steps": 100, "weight_decay": 0.01}
        made = factory(
            1e-3, **{name: offered[name] for name in required(factory) if name in offered}
        )
    except TypeError as error:
        raise TypeError(f"{wanted}, but calling it with a rate gave: {error}") from error
    if not (callable(getattr(made, "init", None)) and callable(getattr(made, "update", None))):
        raise TypeError(f"{wanted}, but it returned a {type(made).__name__}.")
    return Path(spec).name, factory


def load_optimizers(specs: Iterable[str]) -> dict[str, Callable[[Any], Any]]:
    """`load_optimizer` for several, by name. Files of one name keep their folders."""
    loaded = {spec: load_optimizer(spec) for spec in specs}
    names = [name for name, _ in loaded.values()]
    return {name if names.count(name) == 1 else spec: f for spec, (name, f) in loaded.items()}


def _load(what: str, spec: str, built_in: Mapping[str, Any]) -> Any:
    if spec in built_in:
        return built_in[spec]
    if ":" not in spec:
        raise ValueError(
            f"Unknown {what} {spec!r}. Give {', '.join(built_in)}, module:name or file.py:name."
        )
    return load_object(spec)


def _takes_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)
