"""Keys and minibatches."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .checks import check_key

Order = Literal["epochs", "random"]
ORDERS = get_args(Order)

_SHUFFLE_ROUNDS = 24
"""Two numbers keep their distance through a round with a chance of a half, and through all with
one of 6e-8."""


def generator_of(key: PRNGKeyArray | None) -> np.random.Generator:
    """A host generator seeded by `key`, or by a fixed seed."""
    if key is None:
        return np.random.default_rng(0)
    check_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def as_threefry(key: PRNGKeyArray) -> PRNGKeyArray:
    """A typed key of JAX's default kind that stands for `key`, which may be of any kind.

    Under `vmap`, an `rbg` key draws the whole batch from its first entry. A run would then depend
    on the runs beside it, and could be neither replayed nor paired.
    """
    check_key(key)
    words = jax.random.key_data(key)
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    for word in words[2:]:
        key = jax.random.fold_in(key, word)
    return key


def step_rows(
    order: Order,
    run_key: PRNGKeyArray,
    step: Array,
    key: PRNGKeyArray,
    size: int,
    count: int | None,
) -> Int[Array, " count"] | None:
    """The examples of the step whose key is `key`, or `None` for all."""
    if count is None:
        return None
    if order == "epochs":
        return epoch_rows(run_key, step, size, count)
    return minibatch_rows(key, size, count)


@functools.partial(jax.jit, static_argnames=("size", "count"))
def epoch_rows(key: PRNGKeyArray, step: Array, size: int, count: int) -> Int[Array, " count"]:
    """The `count` numbers of a step, where each pass over those below `size` has its own order.

    Each order is a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which finds the number in
    one place without the others. So a step needs no table, and no memory of the steps before it.
    """
    epoch, first = _divide_product(jnp.asarray(step).astype(jnp.uint32), count, size)
    places = first + jnp.arange(count, dtype=jnp.uint32)
    is_late = places >= size  # A batch may reach into the next pass.
    words, rounds = jax.random.key_data(key), jnp.arange(_SHUFFLE_ROUNDS, dtype=jnp.uint32)
    passes = _scramble(words[0] + _scramble(words[1] + epoch + jnp.arange(2, dtype=jnp.uint32)))
    salts = _scramble(passes + _scramble(rounds + 1)[:, None])

    def swap_or_not(rows: Array, of_round: tuple[Array, Array]) -> tuple[Array, None]:
        salt, pivot = (jnp.where(is_late, pair[1], pair[0]) for pair in of_round)
        partners = jnp.where(rows <= pivot, pivot - rows, pivot + size - rows)
        swaps = _scramble(jnp.maximum(rows, partners) ^ salt) >> 31 == 1
        return jnp.where(swaps, partners, rows), None

    rows = jnp.where(is_late, places - size, places)
    return jax.lax.scan(swap_or_not, rows, (salts, _scramble(salts) % size))[0].astype(jnp.int32)


def _scramble(words: Array) -> Array:
    """The finaliser of MurmurHash3, in which each bit of a word affects all others."""
    words = (words ^ words >> 16) * np.uint32(0x85EBCA6B)
    words = (words ^ words >> 13) * np.uint32(0xC2B2AE35)
    return words ^ words >> 16


def _divide_product(step: Array, count: int, size: int) -> tuple[Array, Array]:
    """`divmod(step * count, size)`, for a product that need not fit into 32 bits."""
    whole, rest = step // size * count, step % size
    if size * count < 2**32:
        return whole + rest * count // size, rest * count % size
    quotient = remainder = jnp.zeros_like(step)
    for bit in f"{count:b}":  # Long multiplication, reduced at each digit.
        quotient, remainder = 2 * quotient + 2 * remainder // size, 2 * remainder % size
        if bit == "1":
            quotient, remainder = quotient + (remainder + rest) // size, (remainder + rest) % size
    return whole + quotient, remainder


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
