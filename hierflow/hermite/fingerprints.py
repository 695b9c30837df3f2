"""What a user's links and teacher compute now. `jit` knows a function only by its identity.

Tracing these alone costs far less than tracing the whole risk anew, and ours are not traced at all.
"""

import contextlib
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.checks import is_traced
from .._core.programs import digest_of_program
from ..models import HermiteTable, Teacher, ThreeLayer, he2, saturating

Fingerprint = tuple[str | None, ...]
"""An entry for each function of the user's. It is `None` if that closes over a traced array."""


def of_teacher(teacher: Teacher) -> Fingerprint:
    if isinstance(teacher.target, ThreeLayer):
        return of_links(teacher.target)
    return () if isinstance(teacher.target, HermiteTable) else (_digest(teacher.target, teacher.k),)


def of_links(model: ThreeLayer, with_slopes: bool = False) -> Fingerprint:
    """`with_slopes` also covers a global that only a custom derivative reads."""

    def of_link(link: Callable, width: int) -> str | None:
        if with_slopes:
            with contextlib.suppress(TypeError, ValueError):  # A link need not have a derivative.
                return _digest(jax.value_and_grad(lambda h: jnp.sum(link(h))), width)
        return _digest(link, width)

    pairs = zip(model.links, model.widths)
    return tuple(of_link(link, width) for link, width in pairs if link not in (he2, saturating))


def _digest(function: Callable, inputs: int) -> str | None:
    """The function's own arrays are left out, since `jit` takes them as arguments."""
    arrays, rest = eqx.partition(function, eqx.is_array)
    shape = jax.ShapeDtypeStruct((inputs,), jnp.result_type(float))
    with jax.default_matmul_precision("highest"):  # Whatever the caller has set.
        program = jax.make_jaxpr(lambda own, x: eqx.combine(own, rest)(x))(arrays, shape)
    return None if is_traced(program.consts) else digest_of_program(program)
