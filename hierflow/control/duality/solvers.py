"""The ways to solve the ridge projection, each an object that holds its own options."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._core.checks import MAX_BYTES, as_float, check_count, check_positive
from .direct import solve_directly
from .ridge import Doubt, RidgeProblem, Solve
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


class Solved(NamedTuple):
    """The solves of some unit fields, and what the projection needs to check and to bound them."""

    problem: RidgeProblem
    solves: Solve
    distance: Array
    distance_converged: Array
    singular_values: Array | None
    probed: Tangent
    doubt: Doubt | None


class AbstractSolver(eqx.Module):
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
    ridges: ArrayLike | None = eqx.field(
        default=None, converter=lambda x: _optional("ridges", x, 1), kw_only=True
    )
    tolerance: ArrayLike | None = eqx.field(
        default=None, converter=lambda x: _optional("tolerance", x, 0), kw_only=True
    )
    max_steps: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)

    @abc.abstractmethod
    def route(self, tangent: Tangent) -> "AbstractRoute":
        """The solver that will run on a tangent of this shape."""


class AbstractRoute(AbstractSolver):
    """A solver that does the work itself."""

    name: eqx.AbstractClassVar[str]
    decades: eqx.AbstractClassVar[range]
    """The default sweep, as powers of ten times the ridge."""

    def route(self, tangent: Tangent) -> "AbstractRoute":
        return self

    @abc.abstractmethod
    def solve(
        self,
        tangent: Tangent,
        fields: Float[Array, "solves rows"],
        ridges: Float[Array, " solves"],
        tolerance: Array,
    ) -> Solved:
        """Solve each unit field at its ridge, on a whitened tangent."""


class DirectSolver(AbstractRoute):
    """Builds `B` from `min(D, k)` products and takes its SVD, which also gives the rank.

    It has the options of `AutoSolver`.
    """

    tangents: int = eqx.field(default=16, static=True, kw_only=True)
    max_bytes: int = eqx.field(default=MAX_BYTES, static=True, kw_only=True)
    name: ClassVar[str] = "direct"
    decades: ClassVar[range] = range(-4, 5)

    def __check_init__(self) -> None:
        check_count("tangents", self.tangents)
        check_count("max_bytes", self.max_bytes)

    def solve(self, tangent: Tangent, fields: Array, ridges: Array, tolerance: Array) -> Solved:
        if (needed := _direct_bytes(tangent)) > self.max_bytes:
            raise ValueError(
                f"The direct route needs {needed:,} bytes for a {tangent.rows} x {tangent.columns} "
                f"tangent, over max_bytes={self.max_bytes:,}. Raise max_bytes or use primal CG."
            )
        matrix, probed = tangent.dense(self.tangents)
        problem, solves, distance, values, doubt = solve_directly(matrix, fields, ridges, tolerance)
        box_steps = int(np.clip(_BOX_WORK // matrix.size, _BOX_STEPS, 50 * _BOX_STEPS))
        problem = problem._replace(max_steps=self.max_steps or box_steps)
        return Solved(problem, solves, distance, jnp.asarray(True), values, probed, doubt)


class AbstractCG(AbstractRoute):
    """Conjugate gradients, which never build `B`: a step costs one JVP and one VJP."""

    measure_bias: bool = eqx.field(default=True, static=True, kw_only=True)
    decades: ClassVar[range] = range(0)

    def solve(self, tangent: Tangent, fields: Array, ridges: Array, tolerance: Array) -> Solved:
        unknowns = min(tangent.rows, tangent.columns)
        budget = int(np.clip(_CG_STEPS_PER_UNKNOWN * unknowns, *_CG_STEP_LIMITS))
        problem = RidgeProblem(tangent, *tangent.sizes(), tolerance, self.max_steps or budget)
        solves, floor = problem.sweep(self.name, fields, ridges, self.measure_bias)
        doubt = None
        if tangent.dtype == np.float32:
            solves, doubt = problem.refine(fields, ridges, solves)
        problem = problem._replace(max_steps=self.max_steps or _BOX_STEPS)
        distance, converged = jnp.linalg.norm(floor.remainder), floor.converged & self.measure_bias
        return Solved(problem, solves, distance, converged, None, tangent, doubt)


class PrimalCG(AbstractCG):
    """Matrix-free conjugate gradients on the `k` gates. No iterate is worse than standing still.

    It has the options of `AutoSolver` but for `tangents` and `max_bytes`. With
    `measure_bias=False` it skips the second solve, which measures the ridge bias.
    """

    name: ClassVar[str] = "primal"


class DualCG(AbstractCG):
    """`PrimalCG` on the `D` multipliers instead. In float32 it may never converge."""

    name: ClassVar[str] = "dual"


class AutoSolver(AbstractSolver):
    """The cheapest of `DirectSolver`, `PrimalCG` and `DualCG` that fits in memory.

    Attributes:
        ridge: The absolute ridge. Compare it with the squared singular values of `B M^-1/2`.
        ridges: A sweep. By default nine decades around `ridge` for the direct solver, else none.
        tolerance: On the optimality residual: 1e-5 in float32 and 1e-10 in float64 by default.
        max_steps: The budget of each iterative solve. By default CG gets `20 min(D, k)`, kept
            between 1,000 and 20,000, and the box solve 1,000, or up to 50,000 on a small matrix.
        tangents: How many products the direct solver evaluates at once. It sets the memory.
        max_bytes: The most that the direct solver may spend on `B` and its SVD.
    """

    tangents: int = eqx.field(default=16, static=True, kw_only=True)
    max_bytes: int = eqx.field(default=MAX_BYTES, static=True, kw_only=True)

    def __check_init__(self) -> None:
        check_count("tangents", self.tangents)
        check_count("max_bytes", self.max_bytes)

    def route(self, tangent: Tangent) -> AbstractRoute:
        rows, columns, options = tangent.rows, tangent.columns, dict(vars(self))
        if _direct_bytes(tangent) <= self.max_bytes and min(rows, columns) <= _MAX_DIRECT_PRODUCTS:
            return DirectSolver(**options)
        del options["tangents"], options["max_bytes"]
        # The multiplier grows as 1 / ridge outside the range, which float32 cannot carry.
        dual = rows < columns and tangent.dtype == np.float64
        return DualCG(**options) if dual else PrimalCG(**options)


def checked_solver(solver: AbstractSolver | None) -> AbstractSolver:
    """The caller's solver, or the default."""
    if not isinstance(solver, AbstractSolver | None):
        raise TypeError(f"solver must be like hf.control.AutoSolver(ridge=1e-6), not {solver!r}.")
    return solver or AutoSolver()


def _direct_bytes(tangent: Tangent) -> int:
    return _DIRECT_COPIES * tangent.rows * tangent.columns * tangent.dtype.itemsize


def _number(name: str, value: ArrayLike, ndim: int) -> Array:
    check_positive(name, value, allow_zero=name != "tolerance")
    return as_float(name, value, ndim=ndim)


def _optional(name: str, value: ArrayLike | None, ndim: int) -> Array | None:
    return None if value is None else _number(name, value, ndim)
