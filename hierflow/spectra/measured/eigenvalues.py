"""Extreme eigenpairs of a symmetric operator: densely, with restarts, or one at a time."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._core.checks import check_choice, check_count, check_positive
from ..._core.jaxlib import in_turn
from ..._core.linalg import dot, norm, symmetric
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.sharding import memory_budget
from .krylov import (
    FlatOperator,
    Krylov,
    coarsest_eps,
    flatten,
    is_asymmetric,
    random_rows,
    rounding,
)
from .three_term import Vector, add_multiple, has_room_for, lanczos_steps, normalised, product_less
from .traced import Operator, TracedOperator, as_operator

Which = Literal["largest", "smallest", "magnitude"]

_DENSE_SIZE = 1024
"""The low end of a Hessian is crowded, and takes Lanczos thousands of products. Up to this size it
is cheaper to take one product for each column."""
_LEAST_STEPS = 6
"""A random start overlaps so little with one direction of a huge operator that the first residuals
can be small before that direction has shown."""


class Eigenpairs(AbstractResult):
    """Extreme eigenpairs, the most extreme first.

    Attributes:
        values: The eigenvalues, with a multiple one repeated.
        vectors: Unit eigenvectors in the operator's own structure, stacked on axis 0.
        residual_norms: `|H v - value v|`, from a fresh product. Some eigenvalue is that close.
        steps: The number of products with the operator.
    """

    values: Float[Array, " count"]
    vectors: PyTree
    residual_norms: Float[Array, " count"]
    steps: Int[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


class Goal(NamedTuple):
    """The arguments of `eigenpairs` that say what is wanted, with the operator's precision."""

    number: int
    which: Which
    tolerance: float
    max_steps: Array
    eps: float

    def status(
        self,
        values: Array,
        residuals: Array,
        operator_norm: ArrayLike,
        asymmetric: ArrayLike,
        spent: ArrayLike,
    ) -> Status:
        """`spent` says whether the iteration stopped for lack of steps."""
        allowed = jnp.maximum(self.tolerance * jnp.abs(values), rounding(self.eps, operator_norm))
        missed = ~(residuals <= allowed).all()
        return (
            Status.of("non_finite", where=~jnp.isfinite(residuals).all())
            .then(Status.of("failed_probe", where=asymmetric))
            .then(Status.of("out_of_steps", where=missed & spent))
            .then(Status.of("not_converged", where=missed))
        )

    def rank(self, values: Any) -> Any:
        """Numbers that ascend from the most wanted of `values`."""
        return {"largest": -values, "smallest": values, "magnitude": -abs(values)}[self.which]


def eigenpairs(
    operator: Operator,
    count: int = 1,
    *,
    which: Which = "largest",
    key: PRNGKeyArray | None = None,
    tolerance: float | None = None,
    max_steps: int = 5000,
    max_bytes: float | None = None,
) -> Eigenpairs:
    """The `count` extreme eigenpairs of a symmetric operator, from products alone.

    Band Lanczos with thick restarts holds about `10 count + 30` vectors. If those would take over
    a quarter of `max_bytes`, as for a pretrained model, the pairs are found one at a time with no
    basis, by a loop on the host. Both routes find every copy of a repeated eigenvalue.

    Args:
        operator: A symmetric Lineax operator, such as `hessian(...)`, or a matrix.
        count: How many.
        which: "largest", "smallest" (most negative) or "magnitude".
        key: For the starting vectors. Without one they are fixed.
        tolerance: On each residual norm, relative to its own eigenvalue. By default the square
            root of the dtype's precision, which gives separated eigenvalues to rounding. An
            eigenvalue too near zero for that converges to the rounding of the largest.
        max_steps: No restart begins after this many products; the best pairs are then returned
            with the status "out_of_steps".
        max_bytes: Refuse a request that would need more memory.
    """
    operator = as_operator(operator)
    check_choice("which", which, ("largest", "smallest", "magnitude"))
    count, max_steps = check_count("count", count), check_count("max_steps", max_steps)
    size, like = operator.in_size(), operator.in_structure()
    if count > size:
        raise ValueError(f"count is {count}, but the operator has {size} eigenvalues.")
    eps = coarsest_eps(like)
    tolerance = eps**0.5 if tolerance is None else tolerance
    check_positive("tolerance", tolerance)
    goal = Goal(count, which, tolerance, jnp.asarray(max_steps), eps)
    key = jax.random.key(0) if key is None else key
    if has_room_for(min(10 * count + 30, 4 * size), operator, count, memory_budget(max_bytes)):
        return _compiled(operator, goal, key)
    return _one_at_a_time(operator, goal, key)


@eqx.filter_jit
def _compiled(operator: TracedOperator, goal: Goal, key: PRNGKeyArray) -> Eigenpairs:
    return with_basis(flatten(operator.mv, operator.in_structure()), goal, key)


class _Search(NamedTuple):
    """The state between two restarts. The first rows of the basis are the best Ritz vectors.

    Attributes:
        next_row: The first row of the basis that has yet to be multiplied.
        operator_norm: The largest absolute Ritz value so far.
    """

    krylov: Krylov
    next_row: Array
    steps: Array
    values: Array
    residuals: Array
    operator_norm: Array
    asymmetric: Array


def with_basis(flat: FlatOperator, goal: Goal, key: PRNGKeyArray) -> Eigenpairs:
    """`eigenpairs` inside compiled code, where a basis fits in memory."""
    count, active = goal.number, 4 * goal.number + 20
    is_small = flat.size <= active + count + 1
    if is_small or (goal.which == "smallest" and flat.size <= _DENSE_SIZE):
        end = _dense(flat, goal)
    else:
        end = _restarted(flat, goal, active, key)
    values, vectors = end.values[:count], end.krylov.basis[:count]
    residuals = jax.lax.map(lambda x: norm(flat.product(x[1]) - x[0] * x[1]), (values, vectors))
    spent = end.steps >= goal.max_steps
    status = goal.status(values, residuals, end.operator_norm, end.asymmetric, spent)
    return Eigenpairs(values, jax.vmap(flat.unravel)(vectors), residuals, end.steps + count, status)


def _ritz(matrix: Array, goal: Goal) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors as rows, the wanted ones first."""
    values, vectors = in_turn(jnp.linalg.eigh, symmetric(matrix))
    order = jnp.argsort(goal.rank(values))
    return values[order], vectors.T[order]


def _dense(flat: FlatOperator, goal: Goal) -> _Search:
    matrix = jax.lax.map(flat.product, jnp.eye(flat.size, dtype=flat.dtype))
    values, vectors = _ritz(matrix, goal)
    steps, asymmetric = jnp.asarray(flat.size), is_asymmetric(matrix, flat.eps)
    krylov = Krylov(vectors, matrix)
    return _Search(krylov, steps, steps, values, values, abs(values).max(), asymmetric)


def _restarted(flat: FlatOperator, goal: Goal, active: int, key: PRNGKeyArray) -> _Search:
    """Band Lanczos from `count` random vectors, with thick restarts (Wu and Simon, 2000).

    When `active` rows have been multiplied, the better half of the Ritz vectors is kept, followed
    by the `count` rows that still wait for their product.
    """
    count, kept = goal.number, active // 2

    def cycle(state: _Search) -> _Search:
        spare_key = jax.random.fold_in(key, state.steps + 1)
        basis, projected = state.krylov.grow(flat.product, spare_key, (state.next_row, active))
        values, vectors = _ritz(projected[:active], goal)
        # A Ritz vector's residual lies along the waiting rows, with these coordinates.
        coupling = dot(projected[active:], vectors[:kept].T)
        mixing = jnp.pad(vectors[:kept], ((0, 0), (0, count)))
        basis = basis.at[:kept].set(dot(mixing, basis))
        restarted = jnp.concatenate([jnp.diag(values[:kept]), coupling])
        return _Search(
            krylov=Krylov(
                basis.at[kept : kept + count].set(basis[active:]),
                jnp.zeros_like(projected).at[: kept + count, :kept].set(restarted),
            ),
            next_row=jnp.full_like(state.next_row, kept),
            steps=state.steps + active - state.next_row,
            values=values[:count],
            residuals=jax.vmap(norm)(coupling[:, :count].T),
            operator_norm=jnp.maximum(state.operator_norm, abs(values).max()),
            asymmetric=state.asymmetric | is_asymmetric(projected[:active], flat.eps),
        )

    def unfinished(state: _Search) -> Array:
        # Half the tolerance leaves room for the rounding of the recomputed residual.
        aim = jnp.maximum(goal.tolerance * abs(state.values) / 2, goal.eps * state.operator_norm)
        return (state.residuals > aim).any() & (state.steps < goal.max_steps) & ~state.asymmetric

    start = _Search(
        krylov=Krylov.of(random_rows(key, count, flat.size, flat.dtype), active),
        next_row=jnp.asarray(0, jnp.int32),
        steps=jnp.asarray(0, jnp.int32),
        values=jnp.zeros(count, flat.dtype),
        residuals=jnp.full(count, jnp.inf, flat.dtype),
        operator_norm=jnp.zeros((), flat.dtype),
        asymmetric=jnp.asarray(False),
    )
    return jax.lax.while_loop(unfinished, cycle, start)


def _one_at_a_time(operator: TracedOperator, goal: Goal, key: PRNGKeyArray) -> Eigenpairs:
    """Each pair from two passes of Lanczos without a basis, orthogonal to the earlier pairs.

    The first pass converges the eigenvalue. The second repeats it, and adds up the eigenvector
    from the Lanczos vectors as they go by.
    """
    vectors: list[Vector] = []
    values, residuals, steps = [], [], 0
    operator_norm, asymmetric, spent = 0.0, False, False
    budget = max(int(goal.max_steps) // (2 * goal.number), 1)
    for own_key in jax.random.split(key, goal.number):
        for matrix in (matrix for _, matrix in lanczos_steps(operator, own_key, vectors)):
            ritz_values, ritz_vectors = matrix.ritz()
            best = np.argmin(goal.rank(ritz_values))
            value, mixture = ritz_values[best], ritz_vectors[:, best]
            operator_norm = max(operator_norm, float(np.abs(ritz_values).max()))
            asymmetric |= matrix.is_asymmetric(goal.eps, operator_norm)
            residual = abs(matrix.couplings[-1] * mixture[-1])
            # A step beyond rounding would only begin a second copy of the eigenvalue.
            is_exact = residual <= rounding(goal.eps, operator_norm) / 2
            is_close = residual <= goal.tolerance * abs(value) / 2 and len(mixture) >= _LEAST_STEPS
            if is_exact or is_close or asymmetric or len(mixture) >= budget:
                break
        spent |= len(mixture) >= budget
        vectors.append(_ritz_vector(operator, own_key, mixture, vectors))
        values.append(value)
        copy = jax.tree.map(jnp.copy, vectors[-1])
        residuals.append(normalised(product_less(operator, vectors[-1], float(value), copy)[0])[1])
        steps += 2 * len(mixture) + 1

    order = np.argsort(goal.rank(np.array(values)))
    vectors = [vectors[index] for index in order]
    like, dtype = operator.leaves, jnp.result_type(jnp.float32, *operator.leaves)
    # Each leaf is let go once it is stacked, so the eigenvectors are never held twice.
    stacked = [jnp.stack([each.pop(0) for each in vectors]).astype(leaf.dtype) for leaf in like]
    found, misfits = jnp.asarray(values, dtype)[order], jnp.asarray(residuals, dtype)[order]
    status = goal.status(found, misfits, operator_norm, asymmetric, spent)
    return Eigenpairs(
        found, operator.structure.unflatten(stacked), misfits, jnp.asarray(steps), status
    )


def _ritz_vector(
    operator: TracedOperator, key: PRNGKeyArray, mixture: np.ndarray, avoid: list[Vector]
) -> Vector:
    """The unit vector with these coordinates in the Lanczos vectors."""
    steps = lanczos_steps(operator, key, avoid)
    total = [float(mixture[0]) * leaf for leaf in next(steps)[0]]
    for factor in mixture[1:]:
        total = add_multiple(total, float(factor), next(steps)[0])
    return normalised(total, avoid)[0]
