"""Which leaves an optimizer treats as matrices."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._core.patterns import best_match, check_patterns
from .layout import Layout, MatrixView, matrix_views
from .leaves import flatten, spread


@dataclasses.dataclass(frozen=True)
class Leaf:
    """How one leaf is treated. Only floating leaves are `trained`; matrices have a `view`."""

    path: str
    label: str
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
    return [Leaf(*fields) for fields in zip(paths, names, trained, views)]


def check_shapes(gradient: PyTree, *others: PyTree) -> None:
    """Refuse a gradient of the wrong shape, which broadcasting would otherwise hide."""
    shapes = {path: leaf.shape for path, leaf in _arrays(gradient)}
    for path, leaf in (pair for other in others for pair in _arrays(other)):
        if shapes.get(path, leaf.shape) != leaf.shape:
            raise ValueError(
                f"The gradient of {path!r} has shape {shapes[path]}, but the parameter has shape "
                f"{leaf.shape}."
            )


def _arrays(tree: PyTree) -> list[tuple[str, Array]]:
    return [(path, leaf) for path, leaf in zip(*flatten(tree)[:2]) if eqx.is_array(leaf)]


def _excluded(exclude: PyTree, tree: PyTree, paths: list[str], labels: list[str]) -> list[bool]:
    if exclude is None:
        return [False] * len(paths)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    if isinstance(exclude, list | tuple | set) and all(isinstance(p, str) for p in exclude):
        check_patterns("exclude", exclude, labels + paths, "label or leaf")
        return [
            any(best_match(exclude, name) is not None for name in names)
            for names in zip(paths, labels)
        ]
    return [bool(value) for value in spread("exclude", exclude, tree, bool)]


def _is_floating(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float)
