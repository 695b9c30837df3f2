"""Minibatches, and randomness on the host that still follows a JAX key."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .checks import check_key


def generator_of(key: PRNGKeyArray | None) -> np.random.Generator:
    """A host generator seeded by `key`, or by a fixed seed."""
    if key is None:
        return np.random.default_rng(0)
    check_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def minibatch_rows(key: PRNGKeyArray, size: int, count: int) -> Int[Array, " count"]:
    """`count` distinct numbers below `size`, each set of them equally likely.

    Shuffling all of them costs more than a small model's step. So unless the share is large, these
    are the first distinct ones among independent draws, which fall short less than once in 10^12.
    """
    if 4 * count > size:
        return jax.random.permutation(key, size)[:count]
    draws = jax.random.randint(key, (2 * count + 24,), 0, size, jnp.int32)
    order = jnp.arange(len(draws), dtype=jnp.int32)
    first_seen = jnp.full(size, len(draws), jnp.int32).at[draws].min(order)
    is_new = first_seen[draws] == order
    places = jnp.where(is_new, jnp.cumsum(is_new) - 1, count)
    return draws[:count].at[places].set(draws, mode="drop")


def take_rows(tree: PyTree, rows: Int[Array, " count"] | None) -> PyTree:
    """These rows of each array, or all of them for `None`."""
    return tree if rows is None else jax.tree.map(lambda leaf: leaf[rows], tree)
