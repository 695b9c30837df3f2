"""The platform, the precision and the processes that a study runs on."""

import contextlib
import importlib.metadata
import json
import math
import os
import platform as host
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from .. import __version__
from .._core.checks import check_choice, check_count

_SOLVERS = ("optax", "lineax", "diffrax", "optimistix")
_LIBRARIES = ("jax", "jaxlib", "equinox", *_SOLVERS, "numpy", "scipy")
# With one of these, the user has already said which GPUs a process takes.
_GPU_CHOICES = ("JAX_LOCAL_DEVICE_IDS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def split_cpu(devices: int | None = None) -> None:
    """Show the CPU as `devices` devices, by default one for each core. Call before JAX starts.

    One CPU device runs a small fused loop on a single core. A count that the user gave to JAX
    itself stands, unless `devices` is given.
    """
    chosen = jax.config.jax_num_cpu_devices > 0  # type: ignore[attr-defined]
    chosen |= "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if devices is None and chosen:
        return
    count = usable_cores() if devices is None else check_count("devices", devices)
    with contextlib.suppress(RuntimeError):  # JAX has started: `find_devices` checks the count.
        jax.config.update("jax_num_cpu_devices", count)


def join_cluster(
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
    *,
    local_devices: Sequence[int] | None = None,
    devices: int | None = None,
) -> None:
    """Connect to the other processes. Without the first three, JAX asks the scheduler for them.

    `local_devices` are the GPUs of this host to take. By default JAX gives a scheduler's task the
    one GPU that has its local rank, and any other process all of them. A loopback coordinator means
    that the processes share a host, so there each takes the next `devices` GPUs, or the next one.
    """
    for device in local_devices or ():
        check_count("--local-devices", device, minimum=0)
    given = [value is not None for value in (coordinator, processes, process_id)]
    if any(given) and not all(given):
        raise ValueError("Give --coordinator, --processes and --process-id together.")
    # JAX would otherwise swallow SIGTERM, and a cancelled job would keep running.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None or processes is None or process_id is None:
        jax.distributed.initialize(local_device_ids=local_devices)
        return
    address, _, port = coordinator.rpartition(":")
    if not address or not port.isdigit() or not 0 < int(port) < 2**16:
        raise ValueError(f"--coordinator must be HOST:PORT, but it is {coordinator!r}.")
    if not 0 <= process_id < check_count("--processes", processes):
        raise ValueError(f"--process-id must be from 0 to {processes - 1}, but it is {process_id}.")
    local = address in ("127.0.0.1", "localhost", "[::1]")
    if local and local_devices is None and not any(map(os.environ.get, _GPU_CHOICES)):
        local_devices = range(process_id * (devices or 1), (process_id + 1) * (devices or 1))
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_devices,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if local else None,
    )


def find_devices(platform: str | None, count: int | None = None) -> list[Any]:
    """The first `count` devices of each process on `platform`; by default all, on the best one."""
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        if platform is None:
            raise
        raise RuntimeError(
            f"The platform {platform!r} was asked for, but JAX finds none here; it has "
            f"{jax.default_backend()!r}. Install JAX for that hardware, or leave the platform out."
        ) from error
    if count is None:
        return list(devices)
    shares = [[d for d in devices if d.process_index == p] for p in range(jax.process_count())]
    if check_count("devices", count) > (present := min(map(len, shares))):
        raise ValueError(f"{count} devices were asked for, but JAX has {present} in this process.")
    return [device for share in shares for device in share[:count]]


def choose_dtype(asked: Any, preferred: Any, devices: list[Any]) -> str:
    """The dtype that was asked for; failing that the recipe's, or the platform's."""
    native = "float32" if devices[0].platform == "tpu" else "float64"
    dtype = next(choice for choice in (asked, preferred, native) if choice is not None)
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    check_choice("dtype", name, ("float32", "float64"))
    return name


@contextlib.contextmanager
def computing_on(devices: list[Any], dtype: str) -> Iterator[None]:
    """Make `dtype` JAX's default float, and the platform of `devices` its default, for a block."""
    with contextlib.ExitStack() as stack:
        wide = dtype == "float64"
        # The context manager holds for this thread only, and the setting for a recipe's others.
        stack.callback(jax.config.update, "jax_enable_x64", jax.enable_x64.get_global())
        jax.config.update("jax_enable_x64", wide)
        stack.enter_context(jax.enable_x64(wide))
        if devices[0].platform != jax.default_backend():
            stack.enter_context(jax.default_device(devices[0].platform))
        yield


def environment(devices: list[Any]) -> dict[str, Any]:
    """The versions and the devices, which together decide how results are rounded."""
    versions = {"hierflow": __version__, "python": host.python_version()}
    versions.update({name: importlib.metadata.version(name) for name in _LIBRARIES})
    device = {
        "platform": devices[0].platform,
        "kind": host.machine() if devices[0].platform == "cpu" else devices[0].device_kind,
        "count": len(devices),
        "processes": jax.process_count(),
    }
    return {"versions": versions, "device": device}


def is_writer() -> bool:
    """Whether this is the one process that touches the run folder."""
    return jax.process_index() == 0


def to_host(array: Any) -> np.ndarray:
    """`np.asarray`, also for an array spread over processes, all of which must then call this."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def from_writer(produce: Callable[[], Any]) -> Any:
    """Run `produce` on the writing process, and give every process its result or its failure."""
    return json.loads(bytes_from_writer(lambda: json.dumps(produce()).encode()))


def bytes_from_writer(produce: Callable[[], bytes]) -> bytes:
    """As `from_writer`, for a result that is bytes and no JSON."""
    if jax.process_count() == 1:
        return produce()
    content, failure = b"", None
    if is_writer():
        try:
            content = produce()
        except Exception as error:
            content, failure = str(error).encode(), error
    # The length travels as bytes, since integers have only 32 bits in a float32 study.
    header = _broadcast(len(content).to_bytes(8, "little") + bytes([failure is not None]))
    if length := int.from_bytes(header[:8], "little"):
        content = _broadcast(content if is_writer() else bytes(length))
    if header[8]:
        raise failure or RuntimeError(f"Process 0 failed: {content.decode()}")
    return content


def _broadcast(content: bytes) -> bytes:
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(content, np.uint8))
    return np.asarray(shared, np.uint8).tobytes()
