"""Forward derivatives of a user's function, which may hold a custom VJP.

JAX refuses forward mode through a custom VJP. The pullback `y -> J^T y` is linear, though, so its
own pullback is `v -> J v`. That route stores the activations and cannot pass a `while_loop`, so it
is taken only where it is needed.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PyTree

Linear = Callable[[PyTree], PyTree]


def jvp(
    function: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, which also works through custom VJPs."""
    traced, is_custom = _traced(lambda point: function(*point), tuple(primals))
    if not is_custom:
        return jax.jvp(traced, (tuple(primals),), (tuple(tangents),))
    value, push, _ = _by_reverse_mode(traced, tuple(primals))
    return value, push(tuple(tangents))


def linearise(function: Callable[[PyTree], PyTree], point: PyTree) -> tuple[PyTree, Linear, Linear]:
    """The value at `point`, `v -> J v` and `y -> J^T y`, all from one evaluation."""
    traced, is_custom = _traced(function, point)
    if is_custom:
        return _by_reverse_mode(traced, point)
    value, push = jax.linearize(traced, point)
    return value, push, lambda cotangent: jax.linear_transpose(push, point)(cotangent)[0]


def _traced(function: Callable, point: PyTree) -> tuple[Callable, bool]:
    """`function` as a program, so that it is traced only once, and whether it has a custom VJP."""
    # JAX finds an earlier trace by a function's identity, which the lambda makes new.
    program, shapes = jax.make_jaxpr(lambda x: function(x), return_shape=True)(point)

    def traced(point: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(program.jaxpr, program.consts, *jax.tree.leaves(point))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return traced, _has_custom_vjp(program.jaxpr)


def _has_custom_vjp(program: Jaxpr) -> bool:
    return any(
        equation.primitive.name == "custom_vjp_call"
        or any(map(_has_custom_vjp, jaxprs_in_params(equation.params)))
        for equation in program.eqns
    )


def _by_reverse_mode(function: Callable, point: PyTree) -> tuple[PyTree, Linear, Linear]:
    value, pullback = jax.vjp(function, point)

    def pull(cotangent: PyTree) -> PyTree:
        return pullback(cotangent)[0]

    pushforward = jax.vjp(pull, jax.tree.map(_zero_cotangent, value))[1]
    return value, lambda tangent: pushforward(tangent)[0], pull


def _zero_cotangent(leaf: Array) -> Array | np.ndarray:
    if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
        return jnp.zeros_like(leaf)
    return np.zeros(jnp.shape(leaf), jax.dtypes.float0)
