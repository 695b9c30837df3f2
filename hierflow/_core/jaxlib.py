"""Workarounds for jaxlib on a CPU, each with its reason. All are needed with jaxlib 0.10."""

import contextlib
import functools
import importlib
from collections.abc import Callable

import jax
import threadpoolctl
from jax.custom_batching import sequential_vmap
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import PyTree

_LAPACK_PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}


def in_turn(factorisation: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    """`factorisation(*arrays)`, which under `vmap` on a CPU takes one matrix at a time.

    A batched LAPACK call in jaxlib 0.10 waits for XLA's thread pool from inside that pool, so as
    many concurrent calls as there are cores deadlock. Derivatives take the batched route.
    """

    @jax.custom_jvp
    def factorise(*arrays: PyTree) -> PyTree:
        # The lambda hides default arguments, which `sequential_vmap` would take for arrays.
        on_cpu = sequential_vmap(lambda *arrays: factorisation(*arrays))
        return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=factorisation)

    factorise.defjvp(lambda primals, tangents: jax.jvp(factorisation, primals, tangents))
    return factorise(*arrays)


def factorising_in_turn(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function` of arrays, run through `in_turn` if it calls LAPACK and unchanged otherwise.

    This makes a user's code safe under `vmap`. The function may close over traced arrays.
    """

    def safe(*arrays: PyTree) -> PyTree:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        run = functools.partial(jax.core.eval_jaxpr, program.jaxpr)
        given = program.consts, *jax.tree.leaves(arrays)
        results = in_turn(run, *given) if _calls_lapack(program.jaxpr) else run(*given)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return safe


def one_lapack_thread() -> contextlib.AbstractContextManager:
    """Within this block, LAPACK on a CPU uses one thread. Wait for results before leaving it.

    Thin factorisations gain nothing from more. The threads of OpenBLAS spin while they wait, which
    makes a step some thirty times slower when other devices or programs share the cores.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX calls SciPy's LAPACK, and loads it late.
    return threadpoolctl.ThreadpoolController()


def _calls_lapack(program: Jaxpr) -> bool:
    """Whether a factorisation is reached outside code that picks its own route by platform."""
    for equation in program.eqns:
        if equation.primitive.name in _LAPACK_PRIMITIVES:
            return True
        routed = equation.params.get("branches_platforms") is not None
        if not routed and any(map(_calls_lapack, jaxprs_in_params(equation.params))):
            return True
    return False
