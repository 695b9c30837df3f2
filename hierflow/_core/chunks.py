"""Sums and maps over examples in bounded memory, on one device or a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from .checks import check_count, leading_size
from .sharding import AXIS, device_count, gather, map_shards, on_each_device
from .trees import select

OnChunk = Callable[[PyTree], PyTree]


def chunked_sum(
    function: OnChunk,
    data: PyTree,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    *,
    unroll: bool = False,
) -> PyTree:
    """`function(data)` for a function that adds over rows, on `chunk_size` rows at a time.

    Nothing is padded: leftover rows form one smaller chunk. Reverse mode keeps the residuals of
    every chunk, so differentiate inside `function` when memory matters.
    """
    devices, rows = device_count(mesh), leading_size("the data", data)
    if devices == 1 or rows < devices:
        return _sum_on_one_device(function, data, chunk_size, unroll)

    even = rows - rows % devices

    def partial_sum(share: PyTree) -> PyTree:
        total = _sum_on_one_device(function, share, chunk_size)
        if even < rows:
            # Summed outside the map, these rows would be sharded by XLA, which aborts on a scatter.
            rest = _sum_on_one_device(function, _rows(data, slice(even, None)), chunk_size)
            total = select(jax.lax.axis_index(AXIS) == 0, optax.tree.add(total, rest), total)
        return jax.tree.map(lambda leaf: leaf[None], total)

    partial_sums = gather(on_each_device(partial_sum, mesh)(_rows(data, slice(even))), mesh)
    return jax.tree.map(lambda leaf: leaf.sum(0), partial_sums)


def chunked_map(
    function: OnChunk,
    data: PyTree,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    *,
    unroll: bool = False,
) -> PyTree:
    """`function(data)` for a function that maps rows to rows, on `chunk_size` rows at a time."""

    def on_one_device(share: PyTree) -> PyTree:
        starts, rest = _split(share, chunk_size)
        if starts is None:
            return function(rest)

        def on_chunk(_: None, start: Array) -> tuple[None, PyTree]:
            return None, function(_chunk(share, start, chunk_size))

        stacked = jax.lax.scan(on_chunk, None, starts, unroll=_unrolled(starts, unroll))[1]
        mapped = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)
        if rest is None:
            return mapped
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), mapped, function(rest))

    return map_shards(on_one_device, data, mesh)


def _sum_on_one_device(
    function: OnChunk, data: PyTree, chunk_size: int | None, unroll: bool = False
) -> PyTree:
    starts, rest = _split(data, chunk_size)
    if starts is None:
        return function(rest)

    def add_chunk(total: PyTree, start: Array) -> tuple[PyTree, None]:
        return optax.tree.add(total, function(_chunk(data, start, chunk_size))), None

    if rest is None:
        shapes = jax.eval_shape(lambda: function(_chunk(data, starts[0], chunk_size)))
        first = jax.tree.map(jnp.zeros_like, shapes)
    else:
        first = function(rest)
    return jax.lax.scan(add_chunk, first, starts, unroll=_unrolled(starts, unroll))[0]


def _unrolled(starts: Array, wanted: bool) -> bool:
    """Each unrolled chunk is compiled anew, so beyond a few dozen the loop is the lesser evil."""
    return wanted and len(starts) <= 32


def _split(data: PyTree, chunk_size: int | None) -> tuple[Array | None, PyTree | None]:
    """The first row of each whole chunk, and the leftover rows. Either can be `None`."""
    rows = leading_size("the data", data)
    if chunk_size is None or check_count("chunk_size", chunk_size) >= rows:
        return None, data
    whole = rows - rows % chunk_size
    rest = _rows(data, slice(whole, None)) if whole < rows else None
    return jnp.arange(0, whole, chunk_size), rest


def _chunk(data: PyTree, start: Array, size: int | None) -> PyTree:
    """Slicing in place, unlike stacking the chunks, makes no second copy of the data."""
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size or len(x)), data)


def _rows(data: PyTree, index: slice | int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], data)
