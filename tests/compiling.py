"""Compiling is most of the suite's time. These settings shorten it."""

import atexit
import importlib.metadata
import os
import shutil
import tempfile

JAXLIB = tuple(map(int, importlib.metadata.version("jaxlib").split(".")[:2]))


def set_environment():
    """Before JAX is imported. Workers and the commands that tests start inherit all of it."""
    flags = "--xla_backend_optimization_level=0"
    # XLA aborts on a flag that it does not know, so each is given only where it was tried.
    if JAXLIB <= (0, 12):
        flags += " --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_cpu_parallel_codegen_split_count=1"
    if JAXLIB == (0, 10):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    # Many tests build the same program. Name a folder of your own to keep them for the next run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="compiled-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
