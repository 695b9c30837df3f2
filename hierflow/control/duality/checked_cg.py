"""The checked conjugate gradients of `project`, as a Lineax solver."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree
from lineax import RESULTS

from ..._core.checks import Numbers, check_choice, check_positive, is_traced
from ..._core.tracing import jit_anew
from .projection import Inputs, Projection, project_on
from .solvers import DualCG, PrimalCG, checked_solver
from .tangent import Product, Tangent


class CheckedCG(lx.AbstractLinearSolver):
    """Minimises `|A x - b|^2 + ridge |x|^2` for any operator `A`, square or not.

    It rescales the system, probes the operator against its transpose, and judges convergence from
    the recomputed optimality residual. Under `lineax.linear_solve` a failed probe is reported as
    `RESULTS.breakdown`, and `stats` holds the checks. For a derivative in `A`, call `linear_solve`
    here: Lineax's own rule is that of a pseudoinverse, and is refused unless the ridge is zero.

    Attributes:
        ridge: The absolute ridge.
        method: "primal" or "dual".
        tolerance: On the optimality residual: 1e-5 in float32 and 1e-10 in float64 by default.
        probe_tolerance: The largest adjoint or symmetry gap that passes.
        max_steps: The budget of steps, with the default of `PrimalCG`.
    """

    ridge: float = 1e-4
    method: str = eqx.field(static=True, default="primal", kw_only=True)
    tolerance: float | None = eqx.field(default=None, kw_only=True)
    probe_tolerance: float = eqx.field(default=1e-3, kw_only=True)
    max_steps: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        check_choice("method", self.method, ("primal", "dual"))
        check_positive("probe_tolerance", self.probe_tolerance)
        checked_solver(self)

    @property
    def ridge_solver(self) -> PrimalCG:
        """The same method, as `project` takes it."""
        kind = PrimalCG if self.method == "primal" else DualCG
        return kind(self.ridge, tolerance=self.tolerance, max_steps=self.max_steps)

    def linear_solve(self, operator: lx.AbstractLinearOperator, vector: PyTree) -> PyTree:
        """The minimiser, with exact derivatives in the operator, the vector and a positive ridge.

        A derivative costs one more solve. A solve that fails raises an error.
        """
        check_positive("ridge", self.ridge)
        fixed, wanted, solver = _constant((operator, vector, self))
        found, as_input = ravel_pytree(lx.linear_solve(fixed, wanted, solver).value)
        field = ravel_pytree(vector)[0]
        plain = dataclasses.replace(solver, ridge=0.0, method="primal")

        def stacked(matrix: lx.AbstractLinearOperator, ridge: float) -> lx.AbstractLinearOperator:
            return lx.FunctionLinearOperator(
                lambda x: jnp.append(ravel_pytree(matrix.mv(as_input(x)))[0], ridge**0.5 * x),
                jax.ShapeDtypeStruct(found.shape, found.dtype),
            )

        def invert(_: Callable, gradient: Array) -> Array:
            """`(A^T A + ridge)^-1 gradient`, as least squares on `A` stacked on `sqrt(ridge)`."""
            target = jnp.pad(gradient / solver.ridge**0.5, (field.size, 0))
            return lx.linear_solve(stacked(fixed, solver.ridge), target, plain).value

        # The objective is quadratic, so one Newton step follows the minimiser as the inputs move.
        # At their present values the step is zero.
        moving = stacked(operator, self.ridge)
        gradient = moving.T.mv(jnp.pad(field, (0, found.size)) - moving.mv(found))
        change = gradient - _constant(gradient)
        step = jax.lax.custom_linear_solve((moving.T @ moving).mv, change, invert, symmetric=True)
        return as_input(found + step)

    def solve(
        self, forward: Product, transpose: Product, field: Numbers, metric: Numbers | None = None
    ) -> Projection:
        """`project` for your own pair of products, which the probes then check.

        The status is "failed_probe" if the two are not adjoint.

        Args:
            forward: `v -> B v`, traceable by JAX.
            transpose: `y -> B^T y`.
            field: The flat vector to project.
            metric: The diagonal of `M`, by default ones.
        """

        def on_pair(inputs: Inputs, solver: PrimalCG) -> Projection:
            given = inputs.field.dtype
            pulled = transpose(inputs.field)  # For its size and its type.
            pair = lambda v: forward(v).astype(pulled.dtype), lambda y: transpose(y.astype(given))
            tangent = Tangent(*pair, inputs.field.size, pulled.size, pulled.dtype)
            return project_on(tangent, inputs, solver)

        inputs = Inputs.checked(field, self.probe_tolerance, metric)
        return jit_anew(on_pair)(inputs, self.ridge_solver)

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> Any:
        return lx.linearise(operator)

    def compute(self, state: Any, vector: PyTree, options: dict) -> tuple[PyTree, RESULTS, dict]:
        field, as_output = ravel_pytree(vector)
        zero, as_input = ravel_pytree(jax.tree.map(jnp.zeros_like, state.in_structure()))
        transposed = state.transpose()
        tangent = Tangent(
            lambda v: ravel_pytree(state.mv(as_input(v)))[0],
            lambda y: ravel_pytree(transposed.mv(as_output(y)))[0],
            field.size,
            zero.size,
            field.dtype,
        )
        solver = dataclasses.replace(self.ridge_solver, measure_bias=False)
        with jax.default_matmul_precision("highest"):
            fit = project_on(tangent, Inputs(field, self.probe_tolerance), solver)
        gap = jnp.maximum(fit.adjoint_gap, fit.symmetry_gap)
        result = RESULTS.where(fit.converged, RESULTS.successful, RESULTS.max_steps_reached)
        result = RESULTS.where(gap > self.probe_tolerance, RESULTS.breakdown, result)
        finite = jnp.isfinite(gap + fit.range_residual)
        result = RESULTS.where(finite, result, RESULTS.nonfinite_input)
        checks = ("optimality", "range_residual", "adjoint_gap", "symmetry_gap")
        statistics = {"num_steps": fit.steps, **{name: getattr(fit, name) for name in checks}}
        return as_input(fit.update), result, statistics

    def transpose(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return state.transpose(), options

    def conj(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Lineax asks for this only to differentiate in the operator. The true change has the term
        # `(A^T A + ridge)^-1 dA^T r` for the remainder `r`. Lineax's rule cannot form it from any
        # solver's answers, since it keeps the part that holds `r` inside the row space of `A`.
        if is_traced(self.ridge) or self.ridge:
            raise ValueError(
                "lineax.linear_solve differentiates in the operator as if the ridge were zero. "
                "For the right derivative, call CheckedCG(ridge).linear_solve(operator, vector)."
            )
        return lx.conj(state), options

    def assume_full_rank(self) -> bool:
        return False


def _constant(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, tree)
