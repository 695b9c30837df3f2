"""Compiling is most of the suite's time. These settings shorten it."""

import importlib.metadata
import os
from pathlib import Path

from hierflow.cli.cache import trim

PROGRAMS = Path(__file__).parents[1] / ".pytest_cache" / "compiled"
JAXLIB = tuple(map(int, importlib.metadata.version("jaxlib").split(".")[:2]))


def set_environment():
    """Before JAX is imported. Workers and the commands that tests start inherit all of it."""
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    flags = ""
    # XLA aborts on a flag that it does not know, so each is given only where it was tried.
    if JAXLIB <= (0, 12):
        flags += " --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_cpu_parallel_codegen_split_count=1"
    if JAXLIB == (0, 10):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags.strip())
    # Many tests build the same program, and so does the next run. JAX finds each by its content.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(PROGRAMS)
        trim(PROGRAMS, 2**30)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
