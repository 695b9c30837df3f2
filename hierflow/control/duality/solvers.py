"""The ways to solve the ridge projection, each an object that holds its own options."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, ArrayLike

from ..._core.checks import MAX_BYTES, as_float, check_count, check_positive
from ..._core.linalg import normalise
from .direct import solve_directly
from .ridge import RidgeProblem, Solve, Solved
from .tangent import Tangent

# Past this many products, CG usually needs fewer, and the SVD stops being negligible.
_MAX_DIRECT_PRODUCTS = 2048
# The direct solver holds the tangent, a copy without NaN, and the two factors of its SVD.
_DIRECT_COPIES = 4
# CG ends after `min(D, k)` steps in exact arithmetic. Rounding can delay it by this factor.
_CG_STEPS_PER_UNKNOWN, _CG_STEP_LIMITS = 20, (1000, 20_000)
# The box solve gets this many steps. On a small dense tangent it gets more, until the steps times
# the tangent's entries reach the second number.
_BOX_STEPS, _BOX_WORK = 1000, 4 * 10**9
# These take a tall operator, which spares them the squared condition number of `B^T B`.
_LEAST_SQUARES = (lx.QR, lx.SVD, lx.LSMR, lx.Normal)


def _number(name: str, value: ArrayLike, ndim: int) -> Array:
    check_positive(name, value, allow_zero=name != "tolerance")
    return as_float(name, value, ndim=ndim)


def _optional(name: str, ndim: int) -> Callable:
    return lambda value: None if value is None else _number(name, value, ndim)


class Solver(eqx.Module):
    """How `min |B u - d|^2 + ridge u^T M u` is solved.

    Attributes:
        ridge: The absolute ridge. Compare it with the squared singular values of `B M^-1/2`.
        ridges: A sweep. By default nine decades around `ridge` for the direct solver, else none.
        tolerance: On the optimality residual: 1e-5 in float32 and 1e-10 in float64 by default.
        max_steps: The budget of each iterative solve. By default CG gets `20 min(D, k)`, kept
            between 1,000 and 20,000, and the box solve 1,000, or up to 50,000 on a small matrix.
    """

    # The numbers become arrays, so that a new value does not compile again.
    ridge: ArrayLike = eqx.field(default=1e-4, converter=lambda x: _number("ridge", x, 0))
    _: dataclasses.KW_ONLY
    ridges: ArrayLike | None = eqx.field(default=None, converter=_optional("ridges", 1))
    tolerance: ArrayLike | None = eqx.field(default=None, converter=_optional("tolerance", 0))
    max_steps: int | None = eqx.field(default=None, static=True)
    name: eqx.AbstractClassVar[str]
    decades: ClassVar[range] = range(0)
    """The default sweep, as powers of ten times the ridge."""

    def __check_init__(self) -> None:
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    def route(self, tangent: Tangent) -> "Solver":
        """The solver that will run on a tangent of this shape."""
        return self

    @abc.abstractmethod
    def solve_all(self, tangent: Tangent, fields: Array, ridges: Array, tolerance: Array) -> Solved:
        """Solve each unit field at its ridge, on a whitened tangent."""


class DirectSolver(Solver):
    """Builds `B` from `min(D, k)` products and takes its SVD, which also gives the rank.

    Attributes:
        tangents: How many products to evaluate at once. It sets the memory.
        max_bytes: The most that `B` and its SVD may take.
    """

    tangents: int = eqx.field(default=16, static=True, kw_only=True)
    max_bytes: int = eqx.field(default=MAX_BYTES, static=True, kw_only=True)
    name: ClassVar[str] = "direct"
    decades: ClassVar[range] = range(-4, 5)

    def __check_init__(self) -> None:
        check_count("tangents", self.tangents)
        check_count("max_bytes", self.max_bytes)

    def solve_all(self, tangent: Tangent, fields: Array, ridges: Array, tolerance: Array) -> Solved:
        if (needed := _direct_bytes(tangent)) > self.max_bytes:
            raise ValueError(
                f"The direct route needs {needed:,} bytes for a {tangent.rows} x {tangent.columns} "
                f"tangent, over max_bytes={self.max_bytes:,}. Raise max_bytes or use primal CG."
            )
        matrix, probed = tangent.dense(self.tangents)
        steps = int(np.clip(_BOX_WORK // matrix.size, _BOX_STEPS, 50 * _BOX_STEPS))
        return solve_directly(matrix, probed, fields, ridges, tolerance, self.max_steps or steps)


class AutoSolver(DirectSolver):
    """`DirectSolver` where that is cheap and fits in memory, and else `PrimalCG` or `DualCG`."""

    def route(self, tangent: Tangent) -> Solver:
        rows, columns, options = tangent.rows, tangent.columns, dict(vars(self))
        if _direct_bytes(tangent) <= self.max_bytes and min(rows, columns) <= _MAX_DIRECT_PRODUCTS:
            return self
        del options["tangents"], options["max_bytes"]
        # The multiplier grows as 1 / ridge outside the range, which float32 cannot carry.
        dual = rows < columns and tangent.dtype == np.float64
        return DualCG(**options) if dual else PrimalCG(**options)


class PrimalCG(Solver):
    """Conjugate gradients on the `k` gates, at one JVP and one VJP a step. `B` is never built.

    No iterate is worse than standing still.

    Attributes:
        measure_bias: Whether to make the second solve, which measures the ridge bias.
    """

    measure_bias: bool = eqx.field(default=True, static=True, kw_only=True)
    name: ClassVar[str] = "primal"
    _solve_one: ClassVar[Any] = None
    """`(problem, field, ridge) -> Solve`, in a subclass that does not solve by primal CG."""

    def solve_all(self, tangent: Tangent, fields: Array, ridges: Array, tolerance: Array) -> Solved:
        unknowns = min(tangent.rows, tangent.columns)
        budget = int(np.clip(_CG_STEPS_PER_UNKNOWN * unknowns, *_CG_STEP_LIMITS))
        problem = RidgeProblem(tangent, *tangent.sizes(), tolerance, self.max_steps or budget)
        solves, floor = problem.sweep(self._solve_one, fields, ridges, self.measure_bias)
        doubt = None
        if tangent.dtype == np.float32:
            solves, doubt = problem.refine(fields, ridges, solves)
        problem = problem._replace(max_steps=self.max_steps or _BOX_STEPS)
        distance, converged = jnp.linalg.norm(floor.remainder), floor.converged & self.measure_bias
        return Solved(problem, solves, distance, converged, None, tangent, doubt)


class DualCG(PrimalCG):
    """`PrimalCG` on the `D` multipliers instead. In float32 it may never converge."""

    name: ClassVar[str] = "dual"
    _solve_one = staticmethod(RidgeProblem.dual)


class AbstractSolver(PrimalCG):
    """The base of a solver of your own, which defines `solve`. It has the options of `PrimalCG`.

    Its update is judged like any other. CG still measures the ridge bias, and in float32 goes on
    from an update that passes, to find what rounding hides.
    """

    name: ClassVar[str] = "own"

    @abc.abstractmethod
    def solve(self, tangent: lx.AbstractLinearOperator, field: Array, ridge: Array) -> Array:
        """The `u` that minimises `|tangent u - field|^2 + ridge |u|^2`. It runs under `jit`.

        The metric is already taken into `tangent`, and `field` has length one.
        """

    def _solve_one(self, problem: RidgeProblem, field: Array, ridge: Array) -> Solve:
        gates = jax.ShapeDtypeStruct((problem.tangent.columns,), field.dtype)
        operator = lx.FunctionLinearOperator(problem.tangent.forward, gates)
        update = self.solve(operator, field, ridge).astype(field.dtype)
        # A breakdown is a solve that did not converge, and says nothing about the tangent.
        update = jnp.where(jnp.isfinite(update).all(), update, 0)
        return problem.check(field, ridge, update, jnp.zeros((), jnp.int32))


class LineaxSolver(AbstractSolver):
    """Any Lineax solver with a ridge, as in `LineaxSolver(1e-6, solver=lineax.QR())`.

    A least-squares solver gets `B` stacked on `sqrt(ridge)`, and any other the normal equations.
    """

    solver: lx.AbstractLinearSolver = eqx.field(kw_only=True)
    name: ClassVar[str] = "lineax"

    def solve(self, tangent: lx.AbstractLinearOperator, field: Array, ridge: Array) -> Array:
        pull = tangent.T.mv(field)
        if isinstance(self.solver, _LEAST_SQUARES):
            operator = lx.FunctionLinearOperator(
                lambda u: jnp.append(tangent.mv(u), jnp.sqrt(ridge) * u), tangent.in_structure()
            )
            padded = jnp.append(field, 0 * pull)
            return lx.linear_solve(operator, padded, self.solver, throw=False).value
        # Lineax's CG takes a small eigenvalue for a breakdown, and a small vector for zero.
        (direction, size), unit = normalise(pull), jnp.where(ridge > 0, ridge, 1)
        operator = lx.FunctionLinearOperator(
            lambda u: (tangent.T.mv(tangent.mv(u)) + ridge * u) / unit,
            tangent.in_structure(),
            lx.positive_semidefinite_tag,
        )
        return size / unit * lx.linear_solve(operator, direction, self.solver, throw=False).value


AnySolver: TypeAlias = Solver | lx.AbstractLinearSolver | None


def checked_solver(solver: AnySolver) -> Solver:
    """The caller's solver, or the default. One of Lineax's gets the default ridge."""
    if isinstance(solver, lx.AbstractLinearSolver):
        # `CheckedCG` has a ridge of its own, which must not be added twice.
        return getattr(solver, "ridge_solver", None) or LineaxSolver(solver=solver)
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be like hf.control.AutoSolver(ridge=1e-6), not {solver!r}.")
    return solver or AutoSolver()


def _direct_bytes(tangent: Tangent) -> int:
    return _DIRECT_COPIES * tangent.rows * tangent.columns * tangent.dtype.itemsize
