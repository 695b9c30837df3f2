"""Array coercion and input checks. A check on values passes silently while they are traced."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

# jaxtyping cannot read NumPy's own alias, while its alias leaves out lists.
if TYPE_CHECKING:
    from numpy.typing import ArrayLike as HostArrayLike

    ArrayOrList: TypeAlias = HostArrayLike
else:
    ArrayOrList = ArrayLike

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
    is_scalar = isinstance(value, int | float)  # It stays weakly typed, and so follows the model.
    array = jnp.asarray(value) if is_scalar else as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but it has dtype {array.dtype}.")
    if ndim is not None and array.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, but it has shape {array.shape}.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def as_examples(name: str, tree: Any) -> PyTree:
    """Finite JAX arrays that share axis 0. A list is one array, and not a pytree of numbers."""
    arrays = jax.tree.map(
        functools.partial(as_array, name), tree, is_leaf=lambda node: isinstance(node, list)
    )
    leading_size(name, arrays)
    check_finite(name, arrays)
    return arrays


def as_array(name: str, value: Any) -> Array:
    """A user's numbers as a JAX array. All data enter here, and none is changed on the way."""
    if is_traced(value) or isinstance(value, jax.Array):
        return jnp.asarray(value)
    try:
        masked = np.ma.asarray(value)
        array = np.asarray(masked)
        if array.dtype == object:  # As pandas gives a table whose columns differ in type.
            array = np.array(array.tolist())
        converted = jnp.asarray(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers with none missing, and with text as "
            f"class numbers or token ids: {error}"
        ) from None
    if np.ma.is_masked(masked):
        raise ValueError(f"{name} has masked entries. Fill them in, or leave their examples out.")
    is_narrowed = array.dtype.kind in "iu" and converted.dtype != array.dtype
    if is_narrowed and not np.array_equal(array.astype(converted.dtype), array):
        raise ValueError(
            f"{name} holds integers up to {np.abs(array).max():,} in size, which do not fit into "
            f"{converted.dtype}. Shift or rescale them, or turn on jax_enable_x64."
        )
    return converted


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
