"""The checked conjugate gradients of `project`, as a Lineax solver."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.checks import check_choice, check_positive
from .inputs import Inputs
from .projection import Projection, project_on
from .solvers import AbstractCG, DualCG, PrimalCG
from .tangent import Tangent


class CheckedCG(lx.AbstractLinearSolver):
    """Minimises `|A x - b|^2 + ridge |x|^2` for any operator `A`, square or not.

    It rescales the system, probes the operator against its transpose, and judges convergence from
    the recomputed optimality residual. Under `lineax.linear_solve` a failed probe is reported as
    `RESULTS.breakdown`, and `stats` holds the checks. Lineax differentiates a solve as if the ridge
    were zero, so a derivative with respect to `A` is right only to the order of the ridge.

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
        self._solver()

    def solve(
        self,
        forward: Callable[[Array], Array],
        transpose: Callable[[Array], Array],
        field: ArrayLike | Sequence[float],
        metric: ArrayLike | Sequence[float] | None = None,
    ) -> Projection:
        """`project` for your own pair of products, which the probes then check.

        Args:
            forward: `v -> B v`, traceable by JAX.
            transpose: `y -> B^T y`.
            field: The flat vector to project.
            metric: The diagonal of `M`, by default ones.

        Returns:
            The projection, whose status is "failed_probe" if the two are not adjoint.
        """
        inputs = Inputs.checked(field, metric)
        # Trace both functions again, so that the arrays they capture become arguments. A cached
        # trace would keep the old values of arrays that the caller has since replaced.
        pull = eqx.filter_closure_convert(lambda y: transpose(y), inputs.field)
        update = eqx.filter_eval_shape(pull, inputs.field)
        push = eqx.filter_closure_convert(
            lambda v: forward(v), jnp.zeros(update.shape, update.dtype)
        )
        return _solve_pair(push, pull, update.size, inputs, self._solver(), self.probe_tolerance)

    def init(self, operator: lx.AbstractLinearOperator, options: dict[str, Any]) -> Any:
        return lx.linearise(operator)

    def compute(
        self, state: Any, vector: PyTree, options: dict[str, Any]
    ) -> tuple[PyTree, lx.RESULTS, dict[str, Any]]:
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
        with jax.default_matmul_precision("highest"):
            fit = project_on(tangent, Inputs(field), self._solver(False), self.probe_tolerance)
        gap = jnp.maximum(fit.adjoint_gap, fit.symmetry_gap)
        result = lx.RESULTS.where(
            fit.converged, lx.RESULTS.successful, lx.RESULTS.max_steps_reached
        )
        result = lx.RESULTS.where(gap > self.probe_tolerance, lx.RESULTS.breakdown, result)
        finite = jnp.isfinite(gap + fit.range_residual)
        result = lx.RESULTS.where(finite, result, lx.RESULTS.nonfinite_input)
        checks = ("optimality", "range_residual", "adjoint_gap", "symmetry_gap")
        statistics = {"num_steps": fit.steps, **{name: getattr(fit, name) for name in checks}}
        return as_input(fit.update), result, statistics

    def transpose(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return state.transpose(), options

    def conj(self, state: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return lx.conj(state), options

    def assume_full_rank(self) -> bool:
        return False

    def _solver(self, measure_bias: bool = True) -> AbstractCG:
        kind = PrimalCG if self.method == "primal" else DualCG
        return kind(
            self.ridge,
            tolerance=self.tolerance,
            max_steps=self.max_steps,
            measure_bias=measure_bias,
        )


@eqx.filter_jit
def _solve_pair(
    forward: Callable,
    transpose: Callable,
    columns: int,
    inputs: Inputs,
    solver: AbstractCG,
    probe_tolerance: float,
) -> Projection:
    dtype = jax.eval_shape(transpose, inputs.field).dtype
    pair = (
        lambda v: forward(v).astype(dtype),
        lambda y: transpose(y.astype(inputs.field.dtype)),
    )
    tangent = Tangent(*pair, inputs.field.size, columns, dtype)
    return project_on(tangent, inputs, solver, probe_tolerance)
