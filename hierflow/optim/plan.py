"""Which leaves an optimizer treats as matrices, and handing the others to another optimizer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from .._core.patterns import best_match, check_patterns
from .._core.signatures import accepted
from .layout import Layout, MatrixView, matrix_views
from .leaves import flatten, is_absent, spread


@dataclasses.dataclass(frozen=True)
class Leaf:
    """How one leaf is treated. Only floating leaves are `trained`; matrices have a `view`."""

    path: str
    label: str
    trained: bool
    view: MatrixView | None

    @property
    def is_vector(self) -> bool:
        """Whether it is trained, but not as a matrix."""
        return self.trained and self.view is None

    def is_own(self, vector_optimizer: optax.GradientTransformation | None) -> bool:
        """Whether an optimizer of matrices steps it itself, rather than its `vector_optimizer`."""
        return self.trained and (self.view is not None or vector_optimizer is None)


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


def keep(tree: PyTree, kept: Sequence[bool]) -> PyTree:
    """The tree with `None` in place of each leaf that is not `kept`."""
    _, leaves, structure = flatten(tree)
    return structure.unflatten(x if yes or is_absent(x) else None for x, yes in zip(leaves, kept))


def vectors_of(plan: list[Leaf], tree: PyTree) -> PyTree:
    """The part of `tree` that a vector optimizer sees."""
    return keep(tree, [leaf.is_vector for leaf in plan])


def step_vectors(
    optimizer: optax.GradientTransformation,
    plan: list[Leaf],
    gradient: PyTree,
    state: optax.OptState,
    params: PyTree,
    extra_args: dict,
) -> tuple[PyTree, optax.OptState]:
    """The vector optimizer's update. Optax's extra arguments reach it with the matrices held."""

    def on_vectors(name: str, function: Callable) -> Callable:
        @functools.wraps(function)  # Line searches read the names of its arguments.
        def restricted(vectors: PyTree, *args: PyTree, **keywords: PyTree) -> PyTree:
            result = function(eqx.combine(vectors, params), *args, **keywords)
            return vectors_of(plan, result) if name == "grad_fn" else result

        return restricted

    extras = dict(accepted(optimizer.update, extra_args, 3))
    for name in {"value_fn", "obj_fn", "grad_fn"} & set(extras):
        extras[name] = on_vectors(name, extras[name])
    if "grad" in extras:
        extras["grad"] = vectors_of(plan, extras["grad"])
    vectors = None if params is None else vectors_of(plan, params)
    return optimizer.update(vectors_of(plan, gradient), state, vectors, **extras)


def check_vector_optimizer(optimizer: object) -> None:
    """Refuse anything but `None` or an Optax transformation."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"vector_optimizer must be an Optax optimizer, like optax.adam(1e-3), but it is "
            f"{optimizer!r}."
        )


def check_shapes(gradient: PyTree, *others: PyTree) -> None:
    """Refuse a gradient of the wrong shape, which broadcasting would otherwise hide."""
    shapes = {path: leaf.shape for path, leaf in _arrays(gradient)}
    for path, leaf in (pair for other in others for pair in _arrays(other)):
        if shapes.get(path, leaf.shape) != leaf.shape:
            raise ValueError(
                f"The gradient of {path!r} has shape {shapes[path]}, but the parameter has shape "
                f"{leaf.shape}."
            )


def no_update(gradient: PyTree) -> PyTree:
    """Integer leaves stay as they are. JAX gives them gradients of a dtype that cannot be added."""
    if not eqx.is_array(gradient):
        return gradient
    return jnp.zeros(gradient.shape, bool if gradient.dtype == jax.float0 else gradient.dtype)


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
