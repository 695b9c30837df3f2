"""Which leaves an optimizer treats as matrices."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from .._core.patterns import check_patterns, matches
from .layout import Layout, MatrixView, matrix_views
from .leaves import flatten, spread


class Leaf(NamedTuple):
    """A leaf and its treatment. Only floating leaves are `trained`; matrices have a `view`."""

    path: str
    label: str
    value: PyTree
    trained: bool
    view: MatrixView | None


def plan_leaves(tree: PyTree, layout: Layout, labels: PyTree, exclude: PyTree) -> list[Leaf]:
    """The treatment of each leaf, in the order of `flatten`. It depends on shapes only."""
    paths, leaves, _ = flatten(tree)
    if not paths:  # `optax.tree_map_params` starts an optimizer on such a tree, to learn its state.
        return []
    given = paths if labels is None else spread("labels", labels, tree, str)
    names = [path if label is None else label for path, label in zip(paths, given)]
    trained = [_is_floating(leaf) for leaf in leaves]
    excluded = _excluded(exclude, tree, paths, names)
    views = matrix_views(layout, tree, [t and not e for t, e in zip(trained, excluded)])
    for path, leaf, view in zip(paths, leaves, views):
        if view and jnp.iscomplexobj(leaf):
            raise TypeError(
                f"This optimizer needs real matrices, but {path!r} has dtype {leaf.dtype}."
            )
    return [Leaf(*fields) for fields in zip(paths, names, leaves, trained, views)]


def check_shapes(plan: list[Leaf], *others: PyTree) -> None:
    """Refuse a gradient of the wrong shape, which broadcasting would otherwise hide."""
    shapes = {leaf.path: leaf.value.shape for leaf in plan if eqx.is_array(leaf.value)}
    for other in others:
        for path, leaf in zip(*flatten(other)[:2]):
            if eqx.is_array(leaf) and shapes.get(path, leaf.shape) != leaf.shape:
                raise ValueError(
                    f"The gradient of {path!r} has shape {shapes[path]}, but the parameter has "
                    f"shape {leaf.shape}."
                )


def _excluded(exclude: PyTree, tree: PyTree, paths: list[str], labels: list[str]) -> list[bool]:
    if exclude is None or isinstance(exclude, str):
        exclude = [] if exclude is None else [exclude]
    if isinstance(exclude, list | tuple | set) and all(isinstance(p, str) for p in exclude):
        check_patterns("exclude", exclude, labels + paths, "label or leaf")
        return [any(matches(p, a) or matches(p, b) for p in exclude) for a, b in zip(paths, labels)]
    return [bool(value) for value in spread("exclude", exclude, tree, bool)]


def _is_floating(leaf: PyTree) -> bool:
    if eqx.is_array(leaf):  # `eqx.is_inexact_array` misses bfloat16 in a NumPy array.
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float)
