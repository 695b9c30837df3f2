"""Refusing a user's function that reads past the end of an array, which JAX does silently."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Jaxpr, subjaxprs
from jaxtyping import Array, PyTree

from .checks import is_traced
from .tracing import arrays_of, with_arrays


def check_indices(function: Callable[..., PyTree], *example_args: PyTree, name: str) -> None:
    """Raise a `ValueError` if `function(*example_args)` uses an index that is out of range.

    JAX would read the nearest entry instead. The function is traced, and it is run once only if it
    has an index that JAX could not check while tracing. A traced array or a `ShapeDtypeStruct`
    counts as zeros, so the check also works under `jit`, `vmap` and `grad`.

    Args:
        function: The user's function.
        *example_args: Its arguments, as pytrees of arrays or of `jax.ShapeDtypeStruct`s.
        name: Opens the message, as in "The teacher, whose z has 2 entries,".
    """

    def on_inputs(inputs: list[Array]) -> list[Array]:
        return arrays_of(function(*with_arrays(example_args, inputs)))

    inputs = arrays_of(example_args)
    program = jax.make_jaxpr(on_inputs)(inputs)
    if not _has_unchecked_index(program.jaxpr):
        return
    with jax.core.eval_context():
        constants, values = jax.tree.map(_concrete, (program.consts, inputs))
        run = functools.partial(jax.core.eval_jaxpr, program.jaxpr)
        checked = checkify.checkify(run, checkify.index_checks)
        found = jax.jit(lambda *arguments: checked(*arguments)[0])(constants, *values).get()
    if found is not None:
        raise ValueError(
            f"{name} reads past the end of an array ({found.strip(' .')}). Indices count from 0."
        )


def check_integers(
    loss: Callable[[PyTree, PyTree], Array], parameters: PyTree, examples: PyTree
) -> None:
    """Refuse labels or tokens that `loss(parameters, batch)` reads past an array's end, or wraps.

    The loss is tried on a batch of one example, with each integer at its greatest and its least.
    """
    leaves = jax.tree.leaves(examples)
    if is_traced(examples) or not any(jnp.issubdtype(x.dtype, jnp.integer) for x in leaves):
        return

    def extreme(pick: Callable) -> PyTree:
        arrays = jax.tree.map(np.asarray, examples)
        return jax.tree.map(lambda x: pick(x, 0)[None] if x.dtype.kind in "iu" else x[:1], arrays)

    greatest, least = extreme(np.max), extreme(np.min)
    name = "On the largest label or token, the model or the loss"
    check_indices(loss, parameters, greatest, name=name)
    if any(x.dtype.kind == "i" and x.min() < 0 for x in jax.tree.leaves(least)):
        _check_wrapping(loss, parameters, least)


def _check_wrapping(loss: Callable, parameters: PyTree, least: PyTree) -> None:
    """A negative integer may be a sign, or a mark that the loss leaves out. It may be no index."""
    generator = np.random.default_rng(0)

    def shifted(by: int) -> PyTree:
        def shift(x: np.ndarray) -> np.ndarray:
            return np.where(x < 0, x.astype(np.int32) + by, x) if x.dtype.kind == "i" else x

        return jax.tree.map(shift, least)

    # A readout that starts at zero would give every class the same loss.
    draw = functools.partial(generator.uniform, -0.1, 0.1)
    parameters = jax.tree.map(lambda x: np.asarray(draw(x.shape), x.dtype), parameters)
    program = jax.make_jaxpr(loss)(parameters, least).jaxpr
    if not _has_unchecked_index(program):
        return
    with jax.core.eval_context():
        value = jax.jit(lambda batch, parameters: loss(parameters, batch))
        own = value(shifted(0), parameters)
        if value(shifted(-(2**30)), parameters) == own:
            return
        sizes = {size for leaf in jax.tree.leaves(parameters) for size in leaf.shape} - {1}
        if any(value(shifted(size), parameters) == own for size in sizes):
            raise ValueError(
                "The data hold a negative label or token, which the model or the loss uses as an "
                "index from the end, so that -1 is the last class. Number them from 0, as with "
                "(y + 1) // 2 for labels of -1 and +1."
            )


def _has_unchecked_index(program: Jaxpr) -> bool:
    """A constant index that is in range becomes a plain slice. A fill value shows intent."""
    for equation in program.eqns:
        fill = equation.params.get("fill_value")
        reads = equation.primitive.name in ("dynamic_slice", "gather")
        if reads and (fill is None or np.isnan(fill)):
            return True
    return any(map(_has_unchecked_index, subjaxprs(program)))


def _concrete(value: Array | jax.ShapeDtypeStruct) -> Array:
    if is_traced(value) or isinstance(value, jax.ShapeDtypeStruct):
        return jnp.zeros(value.shape, value.dtype)
    return value
