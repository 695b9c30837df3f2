"""What a traced program costs, as far as its shapes tell. Nothing is compiled."""

import functools
import math
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from ..._core.tracing import Code
from ..._core.trees import size_in_bytes

PRODUCTS_PER_READ = 8
"""A CPU core multiplies about this many numbers in the time that it takes to read one."""


class Footprint(NamedTuple):
    """Of one call.

    Attributes:
        work: In numbers read or written, of which a CPU core does a few billion a second. A loop
            of unknown length counts once.
        written: The numbers that it makes, which a derivative may have to keep.
        peak_bytes: The most that its results and intermediate values take at one time. XLA fuses
            some of these away, so this errs on the large side.
        convolves: Whether it holds a convolution.
    """

    work: float
    written: float
    peak_bytes: float
    convolves: bool


@functools.lru_cache(maxsize=64)
def footprint(code: Code) -> Footprint:
    """The footprint of one call of `code`."""
    return _footprint(code.jaxpr)


def _footprint(program: Jaxpr) -> Footprint:
    last_use: dict[Var, float] = {}
    for index, equation in enumerate(program.eqns):
        last_use |= dict.fromkeys(_variables([*equation.invars, *equation.outvars]), index)
    last_use |= dict.fromkeys(_variables(program.outvars), math.inf)

    alive: dict[Var, int] = {}
    work = written = peak = held = 0.0
    convolves = False
    for index, equation in enumerate(program.eqns):
        inner = [_footprint(each) for each in jaxprs_in_params(equation.params)]
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        own = 0 if inner else sum(getattr(var.aval, "size", 0) for var in equation.outvars)
        reads = own * _terms(equation) / PRODUCTS_PER_READ
        work += repeats * sum(x.work for x in inner) + own + reads
        written += repeats * sum(x.written for x in inner) + own
        convolves |= _is_convolution(equation) or any(each.convolves for each in inner)
        peak = max([peak, *(held + each.peak_bytes for each in inner)])
        # A result may take the place of an operand that nothing needs any more.
        made = {var: size_in_bytes(var.aval) for var in equation.outvars if last_use[var] > index}
        ended = [var for var in _variables(equation.invars) if last_use[var] == index]
        held += sum(made.values()) - sum(alive.pop(var, 0) for var in ended)
        alive |= made
        peak = max(peak, held)
    return Footprint(work, written, peak, convolves)


def _terms(equation: JaxprEqn) -> float:
    """The number of products that add up to one entry of the result."""
    shapes = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    if equation.primitive.name == "dot_general":
        return math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
    if _is_convolution(equation):
        return math.prod(shapes[1]) / shapes[1][equation.params["dimension_numbers"].rhs_spec[0]]
    return 0


def _is_convolution(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "conv_general_dilated"


def _variables(atoms: list) -> list:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
