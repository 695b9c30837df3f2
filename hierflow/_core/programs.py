"""Questions about a traced program."""

import hashlib
import re
import weakref
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, get_opaque_trace_state, jaxprs_in_params
from jaxtyping import PyTree

from .trees import is_key

_KEY_MAKERS = ("random_fold_in", "random_seed", "random_wrap")
_ADDRESS = re.compile(r" at (0x[0-9a-f]+|\S+:\d+)")
_DIGESTS: weakref.WeakKeyDictionary[Jaxpr, bytes] = weakref.WeakKeyDictionary()


def is_being_traced() -> bool:
    """Whether the caller runs under `jit`, `vmap` or `grad`."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here != get_opaque_trace_state()


def depends_on_inputs(program: Jaxpr) -> bool:
    """Whether any result of the program is computed from an input."""
    reached = set(program.invars)
    for equation, _ in _reached(program, repeat(True)):
        reached.update(equation.outvars)
    return any(not isinstance(atom, Literal) and atom in reached for atom in program.outvars)


def draws_depend_on_inputs(program: Jaxpr, varying: Iterable[bool]) -> bool:
    """Whether the program makes a random key from the inputs that are marked as `varying`."""
    for equation, marks in _reached(program, varying):
        # A call passes its arguments on in order. Otherwise any of them may vary.
        passed = marks if equation.primitive.name == "jit" else repeat(True)
        inner = (draws_depend_on_inputs(x, passed) for x in jaxprs_in_params(equation.params))
        if equation.primitive.name in _KEY_MAKERS or any(inner):
            return True
    return False


def _reached(program: Jaxpr, varying: Iterable[bool]) -> Iterator[tuple[Any, list[bool]]]:
    """Each operation that depends on the `varying` inputs, and which of its own inputs do."""
    marked = set(compress(program.invars, varying))
    for equation in program.eqns:
        marks = [not isinstance(atom, Literal) and atom in marked for atom in equation.invars]
        if any(marks):
            marked.update(equation.outvars)
            yield equation, marks


def digest_of_arrays(tree: PyTree) -> str:
    """A fingerprint of the shapes, types and values of the arrays in a pytree."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_array)):
        is_typed_key = is_key(leaf) and leaf.dtype != np.uint32
        with jax.core.eval_context():
            array = np.asarray(jax.random.key_data(leaf) if is_typed_key else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_of_program(program: ClosedJaxpr) -> str:
    """A fingerprint of the operations and constants, which is the same in every process."""
    return hashlib.sha256(_describe(program)).hexdigest()


def _describe(value: object) -> bytes:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        # From JAX 0.11 the two are one class, and `.jaxpr` is the program itself.
        program: Any = getattr(value, "jaxpr", value)
        if program not in _DIGESTS:
            _DIGESTS[program] = digest_of_equations(program)
        if not isinstance(value, ClosedJaxpr):
            return _DIGESTS[program]
        constants = [x if is_key(x) else np.asarray(x) for x in value.consts]
        return _DIGESTS[program] + digest_of_arrays(constants).encode()
    if isinstance(value, tuple | list):
        return b",".join(map(_describe, value))
    # What is left of functions has been traced already, and their text names a place in memory.
    return b"" if callable(value) else _ADDRESS.sub("", str(value)).encode()


def digest_of_equations(program: Jaxpr) -> bytes:
    """Of the operations alone."""
    numbers = {var: index for index, var in enumerate([*program.constvars, *program.invars])}

    def name(atom: Any) -> bytes:
        if not isinstance(atom, Literal):
            return b"%d" % numbers.setdefault(atom, len(numbers))
        value = atom.val
        return digest_of_arrays(value).encode() if is_key(value) else np.asarray(value).tobytes()

    digest = hashlib.sha256()
    for equation in program.eqns:
        digest.update(equation.primitive.name.encode())
        digest.update(b",".join(map(name, [*equation.invars, *equation.outvars])))
        for key, value in sorted(equation.params.items()):
            if key != "name" and not key.endswith(("_thunk", "_fun", "_tree", "_trees")):
                digest.update(_describe(value))
    digest.update(b",".join(map(name, program.outvars)))
    return digest.digest()
