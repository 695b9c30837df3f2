"""Tracing a user's functions at every public call, and compiling only what is new.

`jax.jit` knows a function by its identity, so a global or a closure that has changed keeps its
first value. Here a function is traced anew, and the compiled program is found by what was traced.
Arrays that the function closes over become arguments, so other values of them compile nothing.
"""

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array, PyTree

from .checks import is_traced
from .programs import digest_of_arrays, is_being_traced
from .tangents import jvp

Function = TypeVar("Function", bound=Callable[..., Any])

_TRACES: contextvars.ContextVar[dict] = contextvars.ContextVar("traces")
_IS_SHARED: contextvars.ContextVar[bool] = contextvars.ContextVar("is_shared")
_SIGNATURES: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()

# Their other parameters are rules for derivatives and batches, which each trace makes afresh.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Code:
    """Traced operations on a list of arrays. Two are equal if they compute the same."""

    def __init__(self, jaxpr: Jaxpr, is_shared: bool) -> None:
        self.jaxpr, self.inputs = jaxpr, [*jaxpr.constvars, *jaxpr.invars]
        self._signature = _signature(jaxpr) if is_shared else object()

    def __call__(self, *arrays: Array) -> list[Array]:
        count = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, arrays[:count], *arrays[count:])

    def __hash__(self) -> int:
        return hash(self._signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._signature == other._signature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, from the arrays of its arguments to those of its result.

    It is a pytree, so `jax.jit` takes it as an argument and compiles once for equal code.

    Attributes:
        constants: The arrays that the function holds or closes over.
    """

    constants: list[Array]
    code: Code = dataclasses.field(metadata={"static": True})

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.code(*self.constants, *arrays)


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Program, PyTree]:
    """The program of `function(*arguments)`, and its result with shapes in place of arrays.

    The function may be a pytree, and arguments may hold a `jax.ShapeDtypeStruct` for an array.
    """
    leaves, structure = jax.tree.flatten((function, arguments))
    arrays = list(filter(_is_array, leaves))
    settings = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
    results: list[PyTree] = []

    def flat(*arrays: Array) -> list[Array]:
        own, given = with_arrays((function, arguments), arrays)
        results.append(own(*given))
        return arrays_of(results[0])

    known = _TRACES.get({})
    key = structure, settings, tuple(map(type, settings)), tuple(map(jax.typeof, arrays))
    if key not in known:
        # Under a user's `grad`, the rules that a signature leaves out would matter.
        is_shared = _IS_SHARED.get(not is_being_traced())
        with exact_products(), _setting(_IS_SHARED, is_shared):
            closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays)
        code = Code(closed.jaxpr, is_shared)
        code = _first_seen(code) if is_shared else code
        known[key] = code, closed.consts, with_arrays(results[0], shapes)
    code, constants, result = known[key]
    return Program([*constants, *arrays_of(function)], code), result


def jit_anew(function: Function) -> Function:
    """As `eqx.filter_jit`, for a function that calls those of a user."""

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        program, result = trace(function, *arguments)
        if not arrays_of(result):  # The answer was found while tracing.
            return result
        return with_arrays(result, _run(program, arrays_of(arguments)))

    return cast(Function, call)


def jit_for_a_loop(function: Function) -> Function:
    """As `jit_anew`, for the repeated calls of one loop, which share their traces."""
    known = _TRACES.get({})

    def call(*arguments: PyTree) -> PyTree:
        with _setting(_TRACES, known):
            return jit_anew(function)(*arguments)

    return cast(Function, call)


def version_of(function: Callable[..., PyTree], point: PyTree, *others: PyTree) -> Hashable:
    """What the call computes now. As a static field, it makes `jit` notice a changed global.

    The derivative in `point` is traced too, since a custom rule may read globals of its own.
    """
    program = trace(_with_derivative, function, point, *others)[0]
    return program.code, is_being_traced() or digest_of_arrays(program.constants)


def _with_derivative(function: Callable[..., PyTree], point: PyTree, *others: PyTree) -> PyTree:
    floats, rest = eqx.partition(point, eqx.is_inexact_array)
    return jvp(lambda floats: function(eqx.combine(floats, rest), *others), [floats], [floats])


@contextlib.contextmanager
def one_trace() -> Iterator[None]:
    """Within this block, which is one public call, each function is traced once for each shape."""
    with _setting(_TRACES, _TRACES.get({})):
        yield


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def exact_products() -> contextlib.AbstractContextManager:
    """GPUs and TPUs round float32 products by default. Here only a user's own setting does."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(chosen or "highest")


def arrays_of(tree: PyTree) -> list[Any]:
    """The leaves that are arrays, or shapes that stand for arrays."""
    return list(filter(_is_array, jax.tree.leaves(tree)))


def with_arrays(tree: PyTree, arrays: Any) -> PyTree:
    """The tree with `arrays` in the places of `arrays_of(tree)`."""
    given = iter(arrays)
    return jax.tree.map(lambda leaf: next(given) if _is_array(leaf) else leaf, tree)


def _is_array(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


@jax.jit
def _run(program: Program, arrays: list[Array]) -> list[Array]:
    with exact_products():
        return program(*arrays)


@functools.lru_cache(maxsize=1024)
def _first_seen(code: Code) -> Code:
    """One object for all equal code, which `jit` then recognises without comparing it."""
    return code


def _signature(program: Jaxpr) -> Hashable:
    """All that decides what a program computes, but for the values of its constant inputs."""
    inputs = [*program.constvars, *program.invars]
    numbers = {var: index for index, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _values([atom.val])
        return numbers.setdefault(atom, len(numbers))

    parts: list[Hashable] = [len(program.constvars), *(var.aval for var in inputs)]
    for equation in program.eqns:
        settings = equation.params
        if equation.primitive.name in _WITH_RULES:
            settings = {"call": settings.get("call_jaxpr") or settings["call"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        parts.append((equation.primitive, atoms, _describe(sorted(settings.items()))))
    # A frozenset remembers its hash, and a tuple does not.
    return frozenset([(*parts, *map(name, program.outvars))])


def _describe(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        program: Any = getattr(value, "jaxpr", value)
        if program not in _SIGNATURES:
            _SIGNATURES[program] = _signature(program)
        return _SIGNATURES[program], _values(getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    return repr(value) if isinstance(value, float) else value  # NaN is not equal to itself.


def _values(constants: Any) -> Hashable:
    if is_traced(list(constants)):  # As in an implicit solver. Such code equals no other.
        return object()
    return tuple(
        digest_of_arrays(x) if isinstance(x, jax.Array) else np.asarray(x).tobytes()
        for x in constants
    )
