"""Tests run in float64 on four CPU devices; `with jax.enable_x64(False)` gives float32."""

import gc
import os
from pathlib import Path

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests import compiling

compiling.set_environment()

# With a worker for each core, JAX's threads would only take turns with the other workers'.
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) == len(CORES) > 1:
    os.sched_setaffinity(0, [CORES[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(CORES)]])

import jax
import pytest
import threadpoolctl

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)
threadpoolctl.threadpool_limits(1, "blas")  # A plugin may have loaded NumPy before this file.
gc.set_threshold(200_000, 20, 50)  # Tracing makes millions of objects.


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    first = ["test_docs.py", "recipes", "task", "dmft", "spectra", "runner", "language"]

    def place(item):
        part = item.path.relative_to(Path(__file__).parent).parts[0]
        return first.index(part) if part in first else len(first)

    items.sort(key=place)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Linux gives a process 65,530 memory maps, and JAX holds hundreds for each compiled program.

    The whole suite would use them up, so programs are dropped between files when half are taken.
    """
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="module")
def optimisation(request):
    """A file that computes for much longer than it compiles sets `OPTIMISED = True`."""
    before = jax.config.read("jax_disable_most_optimizations")
    wanted = getattr(request.module, "OPTIMISED", False)
    jax.config.update("jax_disable_most_optimizations", before and not wanted)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def all_cores():
    """Processes that the test starts may use every core."""
    if not CORES:
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    yield
    os.sched_setaffinity(0, own)
