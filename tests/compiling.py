"""Compiling is most of the suite's time. These settings shorten it.

The flags and the patches are known for JAX 0.10. Other versions run the suite without them.
"""

import atexit
import importlib.metadata
import os
import shutil
import tempfile

IS_KNOWN_JAX = importlib.metadata.version("jaxlib").startswith("0.10.")

# The solvers of the Hessian's bulk run for far longer than they take to compile.
WORTH_OPTIMISING = {"jit_march", "jit_solve_above", "jit__add_tile", "jit__add_slope"}


def set_environment():
    """Before JAX is imported. Workers and the commands that tests start inherit all of it."""
    flags = "--xla_backend_optimization_level=0"
    if IS_KNOWN_JAX:  # A JAX that does not know a flag aborts.
        flags += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
    # Many tests build the same program. Name a folder of your own to keep them for the next run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="compiled-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def patch_jax():
    """JAX has no options for these three."""
    if not IS_KNOWN_JAX:
        return
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax

    _jax.set_tracebacks_enabled(False)  # Each operation would record pytest's deep stack.
    new_context, compile_plainly = mlir.make_ir_context, compiler.backend_compile_and_load
    shared = new_context()

    def shared_context():
        """A new one takes as long as lowering a small program. Only a nested program needs it."""
        return shared if mlir.ir.Context.current is None else new_context()

    def compile_by_name(backend, module, devices, options, *rest, **named):
        if module.operation.attributes["sym_name"].value in WORTH_OPTIMISING:
            options.executable_build_options.debug_options.xla_backend_optimization_level = 1
        return compile_plainly(backend, module, devices, options, *rest, **named)

    mlir.make_ir_context, compiler.backend_compile_and_load = shared_context, compile_by_name
