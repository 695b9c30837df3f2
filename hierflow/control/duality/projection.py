"""The metric ridge projection of a field on the range of a tangent."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from ..._core.checks import Numbers, as_float, check_finite, check_positive, is_traced
from ..._core.linalg import normalise
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.tracing import jit_anew, version_of
from ..._core.trees import all_finite
from .ridge import TRUSTED_SHARE, solve_in_box
from .solvers import AnySolver, Solver, checked_solver
from .tangent import Tangent, whitening


class Projection(AbstractResult):
    """The update `u` that minimises `|B u - d|^2 + ridge u^T M u`, with the checks on it.

    Residuals are relative to `|d|`, and zero for a zero field.

    Attributes:
        update: `u`. Gates of zero metric stay at zero.
        range_residual: `|d - B u| / |d|`, recomputed from `u`. It includes the ridge bias and any
            solver error, so it bounds the distance to the range from above.
        converged: Whether `optimality` met the tolerance, the probes were clean, and
            `update_error` is below 0.2.
        remainder: `d - B u`.
        optimality: `|B^T (d - B u) - ridge M u| / |B^T d|` in the norm of `M^-1`, recomputed.
            Columns below a hundredth of the largest are first scaled up to that.
        steps: CG steps of this solve; zero on the direct route.
        adjoint_gap: The relative gap between `<B v, y>` and `<v, B^T y>` on random probes.
        symmetry_gap: The same between `a^T K b` and `b^T K a`, with `K = B M^-1 B^T`.
        distance: The residual without ridge. The direct route gives it exactly; CG gives an upper
            bound from a second solve at a far smaller ridge.
        distance_converged: Whether `distance` is exact or that second solve converged.
        ridge_bias: `sqrt(range_residual^2 - distance^2)`.
        ridges: The ridges of the sweep.
        ridge_residuals: The range residual at each, or NaN where its solve did not converge.
        other_residuals: The same for each of the `other_fields`.
        active: The number of gates with a positive metric.
        rank: The numerical rank of `B`; `None` on a matrix-free route.
        singular_values: Those of `B M^-1/2`; `None` on a matrix-free route.
        bounded_update: The minimiser inside `bounds`, if they were given.
        bounded_residual: Its range residual.
        bounded_converged: Whether that solve met the tolerance.
        field_norm: `|d|`.
        ridge: The ridge.
        tolerance: The tolerance on `optimality`.
        method: The route taken: "direct", "primal", "dual", "lineax" or "own".
        update_error: How far rounding could move `u`, relative to its size in the norm of `M`.
            It is estimated in float32, and taken as zero in float64.
        least_residual: The lowest that an exact solve could make `range_residual`, given that
            rounding. It is zero if `optimality` missed the tolerance.
    """

    update: Float[Array, " gates"]
    range_residual: Float[Array, ""]
    converged: Bool[Array, ""]
    remainder: Float[Array, " dimension"]
    optimality: Float[Array, ""]
    steps: Int[Array, ""]
    adjoint_gap: Float[Array, ""]
    symmetry_gap: Float[Array, ""]
    distance: Float[Array, ""]
    distance_converged: Bool[Array, ""]
    ridge_bias: Float[Array, ""]
    ridges: Float[Array, " ridges"]
    ridge_residuals: Float[Array, " ridges"]
    other_residuals: Float[Array, " others"]
    active: Int[Array, ""]
    rank: Int[Array, ""] | None
    singular_values: Float[Array, " values"] | None
    bounded_update: Float[Array, " gates"] | None
    bounded_residual: Float[Array, ""] | None
    bounded_converged: Bool[Array, ""] | None
    field_norm: Float[Array, ""]
    ridge: Float[Array, ""]
    tolerance: Float[Array, ""]
    status: Status
    method: str = eqx.field(static=True)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    update_error: Float[Array, ""] | None = None
    least_residual: Float[Array, ""] | None = None


class Inputs(NamedTuple):
    """What is projected, in which metric, inside which bounds, and how strictly it is probed."""

    field: Array
    probe_tolerance: ArrayLike
    metric: Array | None = None
    bounds: tuple[Array, Array] | None = None
    other_fields: Array | None = None

    @classmethod
    def checked(cls, field: Numbers, probe_tolerance: float, metric: Numbers | None) -> "Inputs":
        check_positive("probe_tolerance", probe_tolerance)
        field = as_float("field", field)
        check_finite("field", field)
        if metric is not None:
            metric = as_float("metric", metric, ndim=1)
            check_positive("metric", metric, allow_zero=True)
        return cls(field, as_float("probe_tolerance", probe_tolerance, 0), metric)

    def check_shapes(self, rows: int, columns: int) -> None:
        """Refuse sizes that do not fit a tangent of this shape."""
        field, _, metric, bounds, others = self
        if not rows or not columns:
            raise ValueError(f"There is nothing to project: {rows} numbers, {columns} gates.")
        if field.size != rows:
            raise ValueError(f"field has {field.size} entries, but the observable has {rows}.")
        if others is not None and others.shape[1] != rows:
            raise ValueError(f"other_fields needs {rows} columns, not {others.shape[1]}.")
        if metric is not None and metric.size != columns:
            raise ValueError(f"metric has {metric.size} entries, but there are {columns} gates.")
        if any(bound.shape not in ((), (columns,)) for bound in bounds or ()):
            raise ValueError(f"Each bound must be a number, or have one for all {columns} gates.")


def project(
    observable: Callable[[Array], Array],
    gates: Numbers,
    field: Numbers,
    metric: Numbers | None = None,
    *,
    solver: AnySolver = None,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    other_fields: ArrayLike | None = None,
    probe_tolerance: float = 1e-3,
) -> Projection:
    """Minimise `|B u - field|^2 + ridge u^T diag(metric) u`, with `B` the observable's Jacobian.

    Whatever the solver, `B` is probed for adjointness, and the update is judged by the recomputed
    primal optimality residual. An unconverged solve returns its last iterate. It works under `jit`.

    Args:
        observable: A map from `k` gates to `D` numbers. An `equinox.Module` or `equinox.Partial`
            is the faster on repeated calls: a plain function has the solver traced each time.
        gates: Where to linearise it.
        field: The displacement `d` to imitate.
        metric: The diagonal of `M`, by default ones. A gate with a zero entry is left out.
        solver: The ridge and the way to solve; by default `AutoSolver()`.
        bounds: Lower and upper bounds on `u`, for a box-constrained solve beside the free one.
        other_fields: Further fields, one a row, to project on the same tangent.
        probe_tolerance: The largest adjoint or symmetry gap that passes.
    """
    solver, inputs = checked_solver(solver), Inputs.checked(field, probe_tolerance, metric)
    point = as_float("gates", gates, ndim=1)
    point = point.astype(jnp.promote_types(point.dtype, jnp.float32))
    check_finite("gates", point)
    if bounds is not None:
        lower, upper = (as_float("bounds", bound) for bound in bounds)
        if not is_traced(ordered := jnp.all(lower <= upper)) and not ordered:
            raise ValueError("bounds must be (lower, upper) with lower <= upper and no NaN.")
        inputs = inputs._replace(bounds=(lower, upper))
    if other_fields is not None:
        inputs = inputs._replace(other_fields=as_float("other_fields", other_fields, ndim=2))
        check_finite("other_fields", inputs.other_fields)
    if isinstance(observable, eqx.Module):
        return _project_module(version_of(observable, point), observable, point, inputs, solver)
    return jit_anew(functools.partial(_project, observable))(point, inputs, solver)


@eqx.filter_jit
def _project_module(version: Hashable, *arguments: PyTree) -> Projection:
    return _project(*arguments)


def _project(observable: Callable, gates: Array, inputs: Inputs, solver: Solver) -> Projection:
    with jax.default_matmul_precision("highest"):
        # The coarser of the two types sets the precision that the products really have.
        output = jax.eval_shape(lambda values: jnp.asarray(observable(values)), gates).dtype
        if output not in (np.float32, np.float64):
            raise TypeError(f"The observable must return float32 or float64, not {output}.")
        dtype = min(output, gates.dtype, key=lambda dtype: dtype.itemsize)

        def flat(values: Array) -> Array:
            return jnp.ravel(observable(values.astype(gates.dtype))).astype(dtype)

        return project_on(Tangent.of_function(flat, gates.astype(dtype)), inputs, solver)


def project_on(tangent: Tangent, inputs: Inputs, solver: Solver) -> Projection:
    """`project` on a pair of products. Call it under `jit`."""
    route, dtype = solver.route(tangent), tangent.dtype
    inputs.check_shapes(tangent.rows, tangent.columns)
    cast = functools.partial(jnp.asarray, dtype=dtype)
    metric = jnp.ones(tangent.columns, dtype) if inputs.metric is None else cast(inputs.metric)
    scales = whitening(metric)
    field, field_norm = map(cast, normalise(inputs.field.ravel()))
    others = jnp.zeros((0, tangent.rows)) if inputs.other_fields is None else inputs.other_fields
    others = cast(jax.vmap(normalise)(others)[0])
    ridge = cast(route.ridge)
    default_tolerance = 1e-10 if dtype == np.float64 else 1e-5
    tolerance = cast(default_tolerance if route.tolerance is None else route.tolerance)
    decades = 10.0 ** np.array(route.decades)
    ridges = ridge * cast(decades) if route.ridges is None else cast(route.ridges)
    # One batch of solves: the field, the sweep, then the other fields.
    fields = jnp.concatenate([jnp.tile(field, (1 + len(ridges), 1)), others])
    all_ridges = jnp.concatenate([ridge[None], ridges, jnp.full(len(others), ridge)])

    solved = route.solve_all(tangent.scaled(scales), fields, all_ridges, tolerance)
    solves, distance, singular_values = solved.solves, solved.distance, solved.singular_values
    adjoint_gap, symmetry_gap = solved.probed.probe()

    solve = solves.pick(0)
    update_error, least_residual = solved.rounding_errors(ridge)
    is_solved = solve.converged & (update_error <= TRUSTED_SHARE)
    residual = jnp.linalg.norm(solve.remainder)
    distance = jnp.minimum(distance, residual)
    # What hides a part of the step's field from the solver could hide a part of any other.
    is_known = solves.converged & (is_solved | ~solve.converged | (least_residual > 0.9 * residual))
    residuals = jnp.where(is_known, jnp.linalg.norm(solves.remainder, axis=1), jnp.nan)
    gap = jnp.maximum(adjoint_gap, symmetry_gap)
    status = (
        Status.of("non_finite", where=~all_finite((field, metric, gap, solve.remainder)))
        .then(Status.of("failed_probe", where=gap > cast(inputs.probe_tolerance)))
        .then(Status.of("not_converged", where=~is_solved, step=solve.steps))
    )

    to_gates = scales * field_norm
    bounded_update = bounded_residual = bounded_converged = None
    if inputs.bounds is not None:
        lower, upper = map(cast, inputs.bounds)
        moves = to_gates > 0
        divisors = jnp.where(moves, to_gates, 1)
        box = [jnp.where(moves, bound / divisors, 0) for bound in (lower, upper)]
        bounded = solve_in_box(solved.problem, field, ridge, solve, *box)
        bounded_update = jnp.clip(bounded.update * to_gates, lower, upper)
        bounded_residual, bounded_converged = jnp.linalg.norm(bounded.remainder), bounded.converged

    return Projection(
        update=solve.update * to_gates,
        range_residual=residual,
        converged=status.ok,
        remainder=solve.remainder * field_norm,
        optimality=solve.optimality,
        steps=solve.steps,
        adjoint_gap=adjoint_gap,
        symmetry_gap=symmetry_gap,
        distance=distance,
        distance_converged=solved.distance_converged,
        ridge_bias=jnp.sqrt((residual - distance) * (residual + distance)),
        ridges=ridges,
        ridge_residuals=residuals[1 : 1 + len(ridges)],
        other_residuals=residuals[1 + len(ridges) :],
        active=jnp.sum(metric > 0),
        rank=None if singular_values is None else jnp.sum(singular_values > 0),
        singular_values=singular_values,
        bounded_update=bounded_update,
        bounded_residual=bounded_residual,
        bounded_converged=bounded_converged,
        field_norm=field_norm,
        ridge=ridge,
        tolerance=tolerance,
        status=status,
        method=route.name,
        update_error=update_error,
        least_residual=jnp.where(solve.converged, least_residual, 0),
    )
