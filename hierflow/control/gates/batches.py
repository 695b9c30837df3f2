"""One batch or a stream of them, and weighted means over the stream."""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from ..._core.checks import as_array, check_positive

Batches: TypeAlias = PyTree
"""One batch, or an iterator of them."""
Weight = Callable[[PyTree], ArrayLike] | None
"""The weight of a batch in a mean; equal by default."""


def as_batch(batch: PyTree) -> PyTree:
    """A batch that holds examples, with its nested lists of numbers turned into arrays."""
    batch = _with_arrays(batch)
    shapes = [leaf.shape for leaf in jax.tree.leaves(batch) if eqx.is_array(leaf) and leaf.ndim]
    if shapes and all(0 in shape for shape in shapes):
        raise ValueError(f"The batch is empty: its arrays have the shapes {shapes}.")
    return batch


def _with_arrays(batch: PyTree) -> PyTree:
    if isinstance(batch, Iterator):
        raise TypeError("One batch is needed here, but this is an iterator of batches.")

    def is_numbers(node: object) -> bool:
        leaves = jax.tree.leaves(node) if isinstance(node, list) else []
        return bool(leaves) and all(isinstance(leaf, int | float) for leaf in leaves)

    def convert(leaf: PyTree) -> PyTree:
        is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU"
        is_array = hasattr(leaf, "__array__") and not (is_text or np.isscalar(leaf))
        return as_array("The batch", leaf) if is_array or is_numbers(leaf) else leaf

    return jax.tree.map(convert, batch, is_leaf=is_numbers)


def widen(tree: PyTree) -> PyTree:
    """Floating leaves in at least float32: a small step is lost in half precision."""

    def leaf_widened(leaf: PyTree) -> PyTree:
        narrow = eqx.is_inexact_array(leaf) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if narrow else leaf

    return jax.tree.map(leaf_widened, tree)


def each_batch(batches: Batches, *, repeat: bool = False) -> Iterator[PyTree]:
    """The items of an iterator; anything else is one batch, given once or for ever."""
    if isinstance(batches, Iterator):
        return map(_with_arrays, batches)
    batch = as_batch(batches)
    return itertools.repeat(batch) if repeat else iter([batch])


def weighted_mean(
    function: Callable[[PyTree], PyTree], batches: Batches, weight: Weight
) -> tuple[PyTree, int]:
    """The mean of `function` over the batches and their count, holding two results at a time."""
    mean, total, count = None, 0.0, 0
    for batch in each_batch(batches):
        share = 1.0 if weight is None else float(np.asarray(weight(batch)))
        check_positive("The weight of a batch", share, allow_zero=True)
        if share == 0:
            continue
        batch = as_batch(batch)  # Only a batch of weight zero may be empty.
        total, count = total + share, count + 1
        if mean is None:
            mean = function(batch)
        else:
            # Waiting keeps the host from queueing a buffer for every batch.
            mean = jax.block_until_ready(_blend((function(batch), np.asarray(share / total)), mean))
    if mean is None:
        raise ValueError("There is no batch of positive weight; an iterator may be used up.")
    return mean, count


@eqx.filter_jit(donate="all-except-first")
def _blend(news: tuple[PyTree, np.ndarray], mean: PyTree) -> PyTree:
    value, share = news
    return jax.tree.map(lambda old, new: old + share.astype(old.dtype) * (new - old), mean, value)
