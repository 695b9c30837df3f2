"""Makes `vmap` of a small scalar function put the batch on the last axis.

`vmap` puts the batch first, which leaves inner loops of two or three entries that a CPU cannot
vectorise. With the runs last, every loop is as long as the ensemble.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree


def runs_last(function: Callable[[PyTree], Array]) -> Callable[[PyTree], Array]:
    """`function`, with its value and gradient batched along trailing axes.

    `function` must accept leaves that share extra trailing axes, and return one value per entry of
    those axes. Higher derivatives are those of `function` itself.
    """

    def value_and_gradient(inputs: PyTree) -> tuple[Array, PyTree]:
        value, pullback = jax.vjp(function, inputs)
        return value, pullback(jnp.ones_like(value))[0]

    batched = custom_vmap(value_and_gradient)

    @batched.def_vmap
    def move_batch(size: int, is_batched: list[PyTree], inputs: PyTree) -> tuple[PyTree, PyTree]:
        def to_last(leaf: Array, has_batch: bool) -> Array:
            if has_batch:
                return jnp.moveaxis(leaf, 0, -1)
            return jnp.broadcast_to(leaf[..., None], (*leaf.shape, size))

        out = batched(jax.tree.map(to_last, inputs, is_batched[0]))
        moved = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), out)
        return moved, jax.tree.map(lambda _: True, out)

    # A custom_vmap call cannot be transposed, so no derivative may pass through one.
    first_order = jax.custom_jvp(lambda inputs: batched(inputs))
    first_order.defjvp(lambda primals, tangents: jax.jvp(value_and_gradient, primals, tangents))
    wrapped = jax.custom_jvp(lambda inputs: first_order(inputs)[0])

    @wrapped.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, gradient = first_order(*primals)
        products = jax.tree.map(lambda g, t: (g * t).sum(), gradient, tangents[0])
        return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))

    return wrapped
