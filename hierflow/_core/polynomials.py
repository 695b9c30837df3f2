"""How a traced program depends on its inputs: its degree, its growth, and where they meet."""

import math
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree

_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "real", "imag", "conj"}
    | {"concatenate", "stack", "unstack", "split", "pad", "slice", "squeeze", "rev", "reshape"}
    | {"transpose", "broadcast_in_dim", "tile", "copy", "copy_p"}
)
# These are linear as long as the argument at this position, or from it on, is a constant.
_LINEAR_BEFORE = {"div": 1, "dynamic_slice": 1, "gather": 1}
_PLAIN_CALLS = frozenset(["jit", "pjit", "closed_call", "remat2", "checkpoint"])
_CALLS = _PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call"}

# For a bound on growth: these are bounded or logarithmic, and these no larger than an argument.
_SLOW = frozenset(
    {"tanh", "logistic", "erf", "erfc", "sign", "sin", "cos", "atan", "log", "log1p", "argmax"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
)
_NO_LARGER = frozenset(
    {"abs", "max", "min", "reduce_max", "reduce_min", "select_n", "clamp", "sqrt", "round"}
    | {"floor", "ceil", "convert_element_type", "stop_gradient", "gather", "dynamic_slice"}
)

Rule = Callable[[JaxprEqn, list[float]], float]


def polynomial_degree(function: Callable[..., PyTree], *inputs: PyTree) -> int | None:
    """A bound on the total degree of `function` in `inputs`, or `None` if none shows."""
    program = jax.make_jaxpr(function)(*inputs).jaxpr
    degree = max(_degrees(program, [1.0] * len(program.invars), _degree_after))
    return None if math.isinf(degree) else int(degree)


def growth_degree(function: Callable[..., Array], *inputs: jax.ShapeDtypeStruct) -> float:
    """A `p` such that `function` grows no faster than `|inputs|^p`, or infinity if none shows."""
    program = jax.make_jaxpr(function)(*inputs).jaxpr
    return max(_degrees(program, [1.0] * len(program.invars), _growth_after))


def only_multiplied(program: Jaxpr, first: Collection[int], second: Collection[int]) -> bool:
    """Whether two sets of inputs pass only through linear steps, until they are multiplied."""
    sides = [int(i in first) + 2 * int(i in second) for i in range(len(program.invars))]
    outputs = _sides(program, sides)
    return outputs is not None and not any(outputs)


def _sides(program: Jaxpr, given: Sequence[int]) -> list[int] | None:
    """For each output, 1 or 2 if it is linear in that set of inputs, and 0 if it sees only their
    product. `None` if the program uses a set in any other way."""
    known = dict(zip(program.invars, given))
    for equation in program.eqns:
        sides = [0 if isinstance(atom, Literal) else known.get(atom, 0) for atom in equation.invars]
        name, involved = equation.primitive.name, set(sides) - {0}
        if not involved or (name in ("mul", "dot_general") and len(involved) == 2):
            continue
        if name in _PLAIN_CALLS:
            outputs = _sides(_called(equation), sides)
        elif len(involved) == 1 and _degree_after(equation, [float(x > 0) for x in sides]) == 1:
            outputs = [max(sides)] * len(equation.outvars)
        else:
            outputs = None
        if outputs is None:
            return None
        known.update(zip(equation.outvars, outputs))
    return [0 if isinstance(atom, Literal) else known.get(atom, 0) for atom in program.outvars]


def _degrees(program: Jaxpr, given: Sequence[float], rule: Rule) -> list[float]:
    """The degree of each output, if `rule` gives that of one operation. Zero marks a constant."""
    known = dict(zip(program.invars, given))

    def read(atom: object) -> float:
        return 0.0 if isinstance(atom, Literal) else known.get(atom, 0.0)  # type: ignore[call-overload]

    for equation in program.eqns:
        degrees = list(map(read, equation.invars))
        if not any(degrees):
            continue
        if equation.primitive.name in _CALLS:
            known.update(zip(equation.outvars, _degrees(_called(equation), degrees, rule)))
        else:
            known.update(dict.fromkeys(equation.outvars, rule(equation, degrees)))
    return list(map(read, program.outvars))


def _called(equation: JaxprEqn) -> Jaxpr:
    inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return getattr(inner, "jaxpr", inner)


def _growth_after(equation: JaxprEqn, degrees: list[float]) -> float:
    name = equation.primitive.name
    if name in _SLOW:
        return 0.0
    return max(degrees) if name in _NO_LARGER else _degree_after(equation, degrees)


def _degree_after(equation: JaxprEqn, degrees: list[float]) -> float:
    """Infinity marks anything but a polynomial."""
    name, last = equation.primitive.name, equation.invars[-1]
    if name in _LINEAR or (name in _LINEAR_BEFORE and not any(degrees[_LINEAR_BEFORE[name] :])):
        return max(degrees)
    if name in ("mul", "dot_general"):
        return sum(degrees)
    if name == "select_n" and not degrees[0]:
        return max(degrees)
    if name == "convert_element_type" and np.issubdtype(equation.params["new_dtype"], np.inexact):
        return degrees[0]
    power = {"square": 2, "integer_pow": equation.params.get("y")}.get(name)
    if name == "pow" and isinstance(last, Literal):
        power = float(last.val)
    if power is not None and power > 0 and power == int(power):
        return power * degrees[0]
    return math.inf
