"""Naming leaves: paths, labels, and the patterns that select them."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from .._core.trees import path_name

_MAX_LISTED = 12


def is_absent(node: Any) -> bool:
    """Whether a leaf was filtered out by Equinox or masked by Optax. It keeps its name."""
    return node is None or isinstance(node, optax.MaskedNode)


def flatten(tree: PyTree) -> tuple[list[str], list[Any], Any]:
    """The paths, the leaves and the structure of `tree`, absent leaves included."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_absent)
    return [path_name(path) for path, _ in pairs], [leaf for _, leaf in pairs], structure


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is `name`, a parent of it, or a shell wildcard for either."""
    literal = name == pattern or name.startswith(f"{pattern}.")
    return literal or any(fnmatch.fnmatchcase(name, each) for each in (pattern, f"{pattern}.*"))


def best_match(patterns: Iterable[str], name: str) -> str | None:
    """The name itself or else the longest pattern that matches. JAX does not keep dict order."""
    found = [pattern for pattern in patterns if matches(pattern, name)]
    return max(found, key=lambda pattern: (pattern == name, len(pattern), pattern), default=None)


def check_patterns(option: str, patterns: Iterable[str], names: Sequence[str], noun: str) -> None:
    """Refuse a pattern that selects nothing, and list the nearest names."""
    known = list(dict.fromkeys(names))
    for pattern in patterns:
        if not any(matches(pattern, name) for name in known):
            many = len(known) > _MAX_LISTED
            shown = difflib.get_close_matches(pattern, known, _MAX_LISTED, 0) if many else known
            raise ValueError(
                f"{option} names {pattern!r}, which matches no {noun}. "
                f"{'The nearest' if many else 'There'} are: {', '.join(map(repr, shown))}."
            )


def spread(option: str, given: Any, tree: PyTree, kind: type) -> list[Any]:
    """One value of `kind` for each leaf, from a prefix tree of them or a function that gives one.

    A tree shaped like an Equinox model is itself callable, so it is told by its leaves.
    """
    leaves = jax.tree.leaves(given)
    if callable(given) and not (leaves and all(isinstance(leaf, kind) for leaf in leaves)):
        given = given(tree)
    _, values, structure = flatten(given)
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{option} must have the structure of the parameters: {error}") from None
    spread_out = [value for value, part in zip(values, parts) for _ in flatten(part)[1]]
    for path, leaf, value in zip(*flatten(tree)[:2], spread_out):
        if hasattr(leaf, "shape") and not isinstance(value, kind):
            raise TypeError(f"{option} must give {path!r} a {kind.__name__}, not {value!r}.")
    return [value if isinstance(value, kind) else None for value in spread_out]
