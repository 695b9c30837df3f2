"""Factorisations that are safe under `vmap` on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array


def in_turn(factorisation: Callable[[Array], Any], matrix: Array) -> Any:
    """`factorisation(matrix)`, which under `vmap` on a CPU takes one matrix at a time.

    A batched LAPACK call in jaxlib 0.10 waits for XLA's thread pool from inside that pool, so as
    many concurrent calls as there are cores deadlock. Derivatives take the batched route.
    """

    @jax.custom_jvp
    def factorise(matrix: Array) -> Any:
        # The lambda hides default arguments, which `sequential_vmap` would take for arrays.
        on_cpu = sequential_vmap(lambda matrix: factorisation(matrix))
        return jax.lax.platform_dependent(matrix, cpu=on_cpu, default=factorisation)

    factorise.defjvp(lambda primals, tangents: jax.jvp(factorisation, primals, tangents))
    return factorise(matrix)
