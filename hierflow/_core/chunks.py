"""Sums and maps over examples in bounded memory, on one device or a mesh."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import PyTree

from .checks import check_count, leading_size
from .sharding import AXIS, device_count, map_shards, per_device
from .trees import select

OnChunk = Callable[[PyTree], PyTree]


def chunked_sum(
    function: OnChunk, data: PyTree, chunk_size: int | None = None, mesh: Mesh | None = None
) -> PyTree:
    """`function(data)` for a function that adds over rows, on `chunk_size` rows at a time.

    Nothing is padded: leftover rows form one smaller chunk. Reverse mode keeps the residuals of
    every chunk, so differentiate inside `function` when memory matters.
    """
    devices, rows = device_count(mesh), leading_size("the data", data)
    if devices == 1 or rows < devices:
        return _sum_on_one_device(function, data, chunk_size)

    even = rows - rows % devices

    def partial_sum(share: PyTree) -> PyTree:
        total = _sum_on_one_device(function, share, chunk_size)
        if even < rows:
            # Summed outside the map, these rows would be sharded by XLA, which aborts on a scatter.
            rest = _sum_on_one_device(function, _rows(data, slice(even, None)), chunk_size)
            total = select(jax.lax.axis_index(AXIS) == 0, _add(total, rest), total)
        return jax.tree.map(lambda leaf: leaf[None], total)

    partial_sums = per_device(partial_sum, _rows(data, slice(even)), mesh)
    return jax.tree.map(lambda leaf: leaf.sum(0), partial_sums)


def chunked_map(
    function: OnChunk, data: PyTree, chunk_size: int | None = None, mesh: Mesh | None = None
) -> PyTree:
    """`function(data)` for a function that maps rows to rows, on `chunk_size` rows at a time."""

    def on_one_device(share: PyTree) -> PyTree:
        chunks, rest = _split(share, chunk_size)
        if chunks is None:
            return function(rest)
        mapped = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(function, chunks))
        if rest is None:
            return mapped
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), mapped, function(rest))

    return map_shards(on_one_device, data, mesh)


def _sum_on_one_device(function: OnChunk, data: PyTree, chunk_size: int | None) -> PyTree:
    chunks, rest = _split(data, chunk_size)
    if chunks is None:
        return function(rest)
    if rest is None:
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, _rows(chunks, 0)))
    else:
        start = function(rest)
    return jax.lax.scan(lambda total, chunk: (_add(total, function(chunk)), None), start, chunks)[0]


def _split(data: PyTree, chunk_size: int | None) -> tuple[PyTree | None, PyTree | None]:
    """Whole chunks stacked on a new axis, and the leftover rows. Either can be `None`."""
    rows = leading_size("the data", data)
    if chunk_size is None or check_count("chunk_size", chunk_size) >= rows:
        return None, data
    count, left = divmod(rows, chunk_size)
    whole = rows - left
    chunks = jax.tree.map(lambda x: x[:whole].reshape(count, chunk_size, *x.shape[1:]), data)
    return chunks, _rows(data, slice(whole, None)) if left else None


def _rows(data: PyTree, index: slice | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], data)


def _add(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(operator.add, left, right)
