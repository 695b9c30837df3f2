"""Splitting work over devices, on one host or several."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from .checks import MAX_BYTES, check_positive, leading_size

AXIS = "devices"


def device_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A one-axis mesh for any `mesh=` argument, over `devices` or all those of every process."""
    return Mesh(np.array(jax.devices() if devices is None else devices), (AXIS,))


def device_count(mesh: Mesh | None) -> int:
    """The number of devices that share the work; `None` stands for the default device alone."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be None or a Mesh such as hf.device_mesh(), not {mesh!r}.")
    return 1 if mesh is None else mesh.size


def first_device(mesh: Mesh | None) -> jax.Device:
    """A device of this process that the work will run on. `jax.default_device` counts."""
    if mesh is not None:
        return mesh.local_devices[0]
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def memory_budget(max_bytes: float | None, mesh: Mesh | None = None) -> float:
    """`max_bytes`, or by default what the device in use can spare."""
    if max_bytes is not None:
        check_positive("max_bytes", max_bytes)
        return max_bytes
    if limit := (first_device(mesh).memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):  # Windows.
        return MAX_BYTES
    # The devices of a CPU share the machine's memory, of which half is left to everything else.
    sharing = 1 if mesh is None else len(mesh.local_devices)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 / sharing


def map_shards(function: Callable[[PyTree], PyTree], batch: PyTree, mesh: Mesh | None) -> PyTree:
    """`function(batch)`, with each device working on its own rows. Call it under `jit`.

    `function` must treat rows independently and return arrays with one row per input row. It may
    close over other arrays, traced or not. A count that does not divide evenly is padded with
    copies of the last row, which are dropped again.
    """
    devices = device_count(mesh)
    if devices == 1:
        return function(batch)
    rows = leading_size("the batch", batch)
    if rows % devices:
        index = np.minimum(np.arange(rows + -rows % devices), rows - 1)
        batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], batch)
    results = gather(on_each_device(function, mesh)(batch), mesh)
    return jax.tree.map(lambda leaf: leaf[:rows], results)


def on_each_device(function: Callable, mesh: Mesh | None) -> Callable:
    """`function` of each device's equal share of the rows. The results stay where they are made."""
    if mesh is None or mesh.size == 1:
        return function
    flat, split = device_mesh(list(mesh.devices.flat)), PartitionSpec(AXIS)
    return jax.shard_map(function, mesh=flat, in_specs=split, out_specs=split, check_vma=False)


def gather(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Give every device the whole of each array, so that every process can read it."""
    if mesh is None or mesh.size == 1:
        return tree
    # A mesh from `jax.make_mesh` has explicit axes, which take no constraint.
    flat = device_mesh(list(mesh.devices.flat))
    return eqx.filter_shard(tree, NamedSharding(flat, PartitionSpec()))
