"""Workarounds for jaxlib on a CPU, each with its reason. All were found with jaxlib 0.10."""

import contextlib
import functools
import importlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import threadpoolctl
from jax.custom_batching import sequential_vmap
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt32

_LAPACK_PRIMITIVES = {
    *("cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu"),
    *("ormqr", "qr", "schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"),
}
_THREEFRY_PARITY = 0x1BD11BDA
_THREEFRY_ROTATIONS = ((17, 29, 16, 24), (13, 15, 26, 6))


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
        results = in_turn(run, *given) if calls_lapack(program.jaxpr) else run(*given)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return safe


def one_lapack_thread() -> contextlib.AbstractContextManager:
    """Within this block, LAPACK on a CPU uses one thread. Wait for results before leaving it.

    Thin factorisations gain nothing from more. The threads of OpenBLAS spin while they wait, which
    makes a step some thirty times slower when other devices or programs share the cores.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


def as_written(array: Array) -> Array:
    """The same array, which XLA may neither compute while compiling nor merge with its uses.

    XLA takes minutes to fold constants over a large quadrature grid. It turns a product with the
    tall factor first, which is the faster one on a CPU, back into the other order. And it merges
    two divisions into one whose divisor can overflow.
    """
    return jax.lax.optimization_barrier(array)


def random_bits(key: PRNGKeyArray, count: int) -> UInt32[Array, " count"]:
    """`jax.random.bits` in a third of the time, which matters since draws dominate a lazy step.

    On a CPU, JAX runs the rounds of its hash as a loop over memory. Written out, they fuse. The
    hash is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
    """
    data = jax.random.key_data(key)
    if data.shape != (2,) or count >= 2**32:
        return jax.random.bits(key, (count,), jnp.uint32)
    words = data[0], data[1], data[0] ^ data[1] ^ _THREEFRY_PARITY
    first, second = words[0], jnp.arange(count, dtype=jnp.uint32) + words[1]
    for group in range(1, 6):
        for turn in _THREEFRY_ROTATIONS[group % 2]:
            first += second
            second = first ^ (second << turn | second >> 32 - turn)
        first, second = first + words[group % 3], second + words[(group + 1) % 3] + group
    return first ^ second


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    importlib.import_module("scipy.linalg")  # JAX calls SciPy's LAPACK, and loads it late.
    return threadpoolctl.ThreadpoolController()


def calls_lapack(program: Jaxpr) -> bool:
    """Whether a factorisation is reached outside code that picks its own route by platform."""
    for equation in program.eqns:
        if equation.primitive.name in _LAPACK_PRIMITIVES:
            return True
        routed = equation.params.get("branches_platforms") is not None
        if not routed and any(map(calls_lapack, jaxprs_in_params(equation.params))):
            return True
    return False
