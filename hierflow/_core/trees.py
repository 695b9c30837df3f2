"""Small operations on pytrees."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

Module = TypeVar("Module", bound=eqx.Module)


def is_nnx(node: object, kind: str) -> bool:
    """Whether `node` is an instance of the Flax NNX class `kind`. It never imports Flax."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def is_variable(node: object) -> bool:
    """Whether `node` is a Flax NNX variable."""
    return is_nnx(node, "Variable")


def path_name(path: Sequence[Any]) -> str:
    """A path as a dotted name such as `layers.0.weight`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def stored_name(path: Sequence[Any]) -> str:
    """A leaf's name in files and fingerprints, whose formats leave out a last `value`."""
    hidden = len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value")
    return path_name(path[:-1] if hidden else path)


def flatten_named(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[str], list[Any], Any]:
    """The names, the leaves and the structure of `tree`.

    Flax NNX keeps each array in a variable's `value` attribute, which the name leaves out.
    """

    def stops(node: Any) -> bool:
        return is_variable(node) or (is_leaf is not None and is_leaf(node))

    names = [
        path_name(outer + (inner[1:] if outer else inner))
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=stops)
        for inner, _ in jax.tree.leaves_with_path(node, is_leaf=is_leaf)
    ]
    return names, *jax.tree.flatten(tree, is_leaf=is_leaf)


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The array leaves by name, in flattening order."""
    arrays = [pair for pair in zip(*flatten_named(tree)[:2]) if eqx.is_array(pair[1])]
    named = dict(arrays)
    if len(named) != len(arrays):
        names = [name for name, _ in arrays]
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two leaves share the path {twice!r}; rename a key that holds a dot.")
    return named


def nodes_of(tree: PyTree, kinds: type | tuple[type, ...]) -> list[Any]:
    """The outermost nodes of a pytree that are instances of `kinds`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def is_key(leaf: object) -> bool:
    """Whether a leaf is a random key: a typed one, or the two words of `jax.random.PRNGKey`."""
    dtype, shape = getattr(leaf, "dtype", None), getattr(leaf, "shape", None)
    if dtype is None or shape is None:
        return False
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == jnp.uint32 and shape == (2,))


def fold_into_keys(tree: PyTree, key: PRNGKeyArray) -> PyTree:
    """The tree with each of its random keys made to depend on `key` too."""

    def fold(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        salt = jax.random.bits(key, (), jnp.uint32)
        if leaf.dtype == jnp.uint32 or not leaf.ndim:
            return jax.random.fold_in(leaf, salt)
        folded = jax.vmap(jax.random.fold_in, (0, None))(leaf.ravel(), salt)
        return folded.reshape(leaf.shape)

    return jax.tree.map(fold, tree)


def replaced(module: Module, **changes: object) -> Module:
    """A copy with other fields. Unlike `eqx.tree_at` it reaches static ones, and checks nothing."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | changes)
    return copy


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Whether every floating leaf is free of NaN and infinity. Works under `jit`."""
    finite = jnp.asarray(True)
    for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array)):
        finite &= jnp.isfinite(leaf).all()
    return finite


def size_in_bytes(tree: PyTree) -> int:
    """Of the arrays in a pytree, or of those that its `ShapeDtypeStruct`s stand for."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in arrays)


def describe(tree: PyTree) -> str:
    """The types and shapes of some arrays."""
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(tree))


def select(condition: ArrayLike, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` on every leaf, with one scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """The tree with its floating array leaves in `dtype`."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def as_floats(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """The tree with its integers and booleans as floats, which have a mean and can be NaN."""
    wide = jnp.result_type(dtype, float)
    return jax.tree.map(lambda x: x if eqx.is_inexact_array(x) else x.astype(wide), tree)


def blank(tree: PyTree, where: Array) -> PyTree:
    """NaN in every floating leaf wherever `where` holds. Its axes are the leaves' leading ones."""

    def hide(leaf: Any) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        return jnp.where(jnp.expand_dims(where, range(where.ndim, leaf.ndim)), jnp.nan, leaf)

    return jax.tree.map(hide, tree)
