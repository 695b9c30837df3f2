"""Refusing a user's function that reads past the end of an array, which JAX does silently."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core import Jaxpr, subjaxprs
from jaxtyping import Array, PyTree

from .checks import is_traced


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

    def is_input(leaf: object) -> bool:
        return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)

    inputs, rest = eqx.partition(example_args, is_input)

    def on_inputs(inputs: PyTree) -> PyTree:
        return eqx.filter(function(*eqx.combine(inputs, rest)), eqx.is_array)

    program = jax.make_jaxpr(on_inputs)(inputs)
    if not _has_unchecked_index(program.jaxpr):
        return
    with jax.core.eval_context():
        constants, values = jax.tree.map(_concrete, (program.consts, jax.tree.leaves(inputs)))
        run = functools.partial(jax.core.eval_jaxpr, program.jaxpr)
        checked = checkify.checkify(run, checkify.index_checks)
        found = jax.jit(lambda *arguments: checked(*arguments)[0])(constants, *values).get()
    if found is not None:
        raise ValueError(
            f"{name} reads past the end of an array ({found.strip(' .')}). Indices count from 0."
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
