"""Array coercion and input checks. A check on values passes silently while they are traced."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

HIGHEST = jax.lax.Precision.HIGHEST
"""For products that a result depends on: GPUs and TPUs round float32 matmuls by default."""

Numbers = ArrayLike | Sequence["Numbers"]
"""A number, an array, or nested lists of those."""

MAX_BYTES = 4 * 2**30
"""The usual limit on the arrays of one call."""


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is an abstract value of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numpy_for(*trees: PyTree) -> Any:
    """NumPy, which compiles nothing for each new shape, or `jax.numpy` if any leaf is traced."""
    return jnp if is_traced(trees) else np


def as_float(name: str, value: Any, ndim: int | None = None) -> Array:
    """`value` as a real floating JAX array. Integers take the default float type."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but it has dtype {array.dtype}.")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but it has shape {array.shape}.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def as_examples(name: str, tree: Any) -> PyTree:
    """Finite JAX arrays that share axis 0. A list is one array, and not a pytree of numbers."""

    def convert(part: Any) -> Array:
        try:
            return jnp.asarray(
                part if is_traced(part) or isinstance(part, jax.Array) else np.asarray(part)
            )
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must hold rectangular arrays of numbers, with text as class numbers or "
                f"token ids: {error}"
            ) from None

    arrays = jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, list))
    leading_size(name, arrays)
    check_finite(name, arrays)
    return arrays


def check_finite(name: str, tree: PyTree) -> None:
    """Refuse a NaN or an infinity in any floating leaf."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        numeric = isinstance(leaf, float | np.floating | np.ndarray | jax.Array)
        if not numeric or is_traced(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            continue
        if not np.isfinite(np.asarray(leaf)).all():
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be finite, but it holds NaN or infinity."
            )


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> None:
    """Refuse anything but finite positive numbers."""
    if is_traced(value):
        return
    wanted = "finite and not negative" if allow_zero else "finite and positive"
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, {wanted}, but it is {value!r}.") from None
    bad = ~(np.isfinite(array) & ((array >= 0) if allow_zero else (array > 0)))
    if bad.any():
        verb = "holds" if array.ndim else "is"
        raise ValueError(f"{name} must be {wanted}, but it {verb} {array[bad].flat[0]}.")


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as a Python integer of at least `minimum`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but it is {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {count}.")
    return count


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a value outside `choices`, and list them."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but it is {value!r}.")


def leading_size(name: str, tree: PyTree) -> int:
    """The length of axis 0, which every array leaf must share."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape")]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The arrays in {name} must share a non-empty leading axis, but their shapes are "
            f"{shapes}."
        )
    return sizes.pop()


def check_memory(needed: float, max_bytes: Any, remedy: str) -> None:
    """Refuse a request whose arrays would take more than `max_bytes`."""
    check_positive("max_bytes", max_bytes)
    if needed > max_bytes:
        raise ValueError(
            f"This request needs about {_size_text(needed)} of memory, but max_bytes allows "
            f"{_size_text(max_bytes)}. Raise max_bytes, or {remedy}."
        )


def _size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size:,.0f} bytes"


def check_key(key: Any) -> None:
    """Refuse a missing key or a bare seed."""
    is_array = isinstance(key, jax.Array | np.ndarray)
    if not is_array or not (jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim):
        raise TypeError(f"key must be a random key, such as jax.random.key(0), but it is {key!r}.")
