"""Extreme eigenpairs of a symmetric operator: densely, with restarts, or one at a time."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._core.checks import MAX_BYTES, check_choice, check_count, check_memory, check_positive
from ..._core.linalg import dot, in_turn, norm, symmetric
from ..._core.results import AbstractResult, Evidence, Status
from .krylov import (
    FlatOperator,
    Operator,
    Product,
    as_operator,
    coarsest_eps,
    extend,
    flatten,
    is_asymmetric,
    rounding,
    vector_bytes,
)
from .three_term import Recurrence, add_multiple, in_single_precision, random_signs, tree_dot

Which = Literal["largest", "smallest", "magnitude"]

_DENSE_SIZE = 1024
"""The low end of a Hessian is crowded, and takes Lanczos thousands of products. Up to this size it
is cheaper to take one product for each column."""
WORKING_VECTORS = 7
"""Without a basis: three for the recurrence, and four for a model and a product's own work."""
_LEAST_STEPS, _MOST_STEPS = 6, 256
"""Without a basis, for each eigenpair. A random start overlaps so little with one direction of a
huge operator that the first residuals can be small before that direction has shown."""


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

    def allowed(self, values: Array, operator_norm: Array) -> Array:
        """The residual at which each eigenvalue has converged."""
        return jnp.maximum(self.tolerance * jnp.abs(values), rounding(self.eps, operator_norm))

    def aim(self, values: Array, operator_norm: Array) -> Array:
        """Where an iteration stops. It leaves room for the rounding of the recomputed residual."""
        return jnp.maximum(self.tolerance * jnp.abs(values) / 2, self.eps * operator_norm)

    def status(
        self, values: Array, residuals: Array, operator_norm: Array, asymmetric: Array, spent: Array
    ) -> Status:
        """`spent` says whether the iteration stopped for lack of steps."""
        missed = ~(residuals <= self.allowed(values, operator_norm)).all()
        return (
            Status.of("non_finite", where=~jnp.isfinite(residuals).all())
            .then(Status.of("failed_probe", where=asymmetric))
            .then(Status.of("out_of_steps", where=missed & spent))
            .then(Status.of("not_converged", where=missed))
        )

    def order(self, values: Array) -> Array:
        """The positions of `values`, the most wanted first."""
        keys = {"largest": -values, "smallest": values, "magnitude": -jnp.abs(values)}
        return jnp.argsort(keys[self.which])


def eigenpairs(
    operator: Operator,
    count: int = 1,
    *,
    which: Which = "largest",
    key: PRNGKeyArray | None = None,
    tolerance: float | None = None,
    max_steps: int = 5000,
    max_bytes: float = MAX_BYTES,
) -> Eigenpairs:
    """The `count` extreme eigenpairs of a symmetric operator, from products alone.

    Band Lanczos with thick restarts holds about `10 count + 30` vectors. If those would take over
    half of `max_bytes`, as for a pretrained model, the pairs are found one at a time in `count + 7`
    vectors. Both routes find every copy of a repeated eigenvalue.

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
    check_memory((count + WORKING_VECTORS) * vector_bytes(like), max_bytes, "lower count")
    has_room = min(10 * count + 30, 4 * size) * vector_bytes(like) <= max_bytes / 2
    goal = Goal(count, which, tolerance, jnp.asarray(max_steps), eps)
    return _eigenpairs(operator, goal, jax.random.key(0) if key is None else key, has_room)


@eqx.filter_jit
def _eigenpairs(
    operator: lx.AbstractLinearOperator, goal: Goal, key: PRNGKeyArray, has_room: bool
) -> Eigenpairs:
    with jax.default_matmul_precision("highest"):
        if has_room:
            return with_basis(flatten(operator.mv, operator.in_structure()), goal, key)
        return _one_at_a_time(operator.mv, operator.in_structure(), goal, key)


class _Search(NamedTuple):
    """The state between two restarts. The first rows of `basis` are the best Ritz vectors.

    Attributes:
        projected: Column `j` holds the coordinates of `H basis[j]`.
        next_column: The first row of `basis` that has yet to be multiplied.
        operator_norm: The largest absolute Ritz value so far.
    """

    basis: Array
    projected: Array
    next_column: Array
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
    values, vectors = end.values[:count], end.basis[:count]
    residuals = jax.lax.map(lambda x: norm(flat.product(x[1]) - x[0] * x[1]), (values, vectors))
    spent = end.steps >= goal.max_steps
    status = goal.status(values, residuals, end.operator_norm, end.asymmetric, spent)
    return Eigenpairs(values, jax.vmap(flat.unravel)(vectors), residuals, end.steps + count, status)


def _ritz(matrix: Array, goal: Goal) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors as rows, the wanted ones first."""
    values, vectors = in_turn(jnp.linalg.eigh, symmetric(matrix))
    order = goal.order(values)
    return values[order], vectors.T[order]


def _dense(flat: FlatOperator, goal: Goal) -> _Search:
    matrix = jax.lax.map(flat.product, jnp.eye(flat.size, dtype=flat.dtype))
    values, vectors = _ritz(matrix, goal)
    steps, asymmetric = jnp.asarray(flat.size), is_asymmetric(matrix, flat.eps)
    return _Search(vectors, matrix, steps, steps, values, values, abs(values).max(), asymmetric)


def _restarted(flat: FlatOperator, goal: Goal, active: int, key: PRNGKeyArray) -> _Search:
    """Band Lanczos (Ruhe, 1979) with thick restarts (Wu and Simon, 2000).

    The space grows from `count` random vectors at once, because one vector finds only one copy of
    a repeated eigenvalue. When `active` rows have been multiplied, the better half of the Ritz
    vectors is kept, followed by the `count` rows that still wait for their product.
    """
    count, kept = goal.number, active // 2

    def cycle(state: _Search) -> _Search:
        def grow(column: Array, grown: tuple[Array, Array]) -> tuple[Array, Array]:
            # The first cycle begins at negative columns. Their zero images draw the random starts.
            basis, projected = grown
            row = jnp.maximum(column, 0)
            image = jax.lax.cond(column < 0, jnp.zeros_like, flat.product, basis[row])
            fresh = jax.random.fold_in(key, state.steps + column + count)
            basis, coordinates = extend(basis, column + count, image, fresh)
            return basis, projected.at[:, row].set(coordinates)

        basis, projected = jax.lax.fori_loop(state.next_column, active, grow, state[:2])
        values, vectors = _ritz(projected[:active], goal)
        # A Ritz vector's residual lies along the waiting rows, with these coordinates.
        coupling = dot(projected[active:], vectors[:kept].T)
        mixing = jnp.pad(vectors[:kept], ((0, 0), (0, count)))
        basis = basis.at[:kept].set(dot(mixing, basis))
        restarted = jnp.concatenate([jnp.diag(values[:kept]), coupling])
        return _Search(
            basis=basis.at[kept : kept + count].set(basis[active:]),
            projected=jnp.zeros_like(projected).at[: kept + count, :kept].set(restarted),
            next_column=jnp.full_like(state.next_column, kept),
            steps=state.steps + active - jnp.maximum(state.next_column, 0),
            values=values[:count],
            residuals=jax.vmap(norm)(coupling[:, :count].T),
            operator_norm=jnp.maximum(state.operator_norm, abs(values).max()),
            asymmetric=state.asymmetric | is_asymmetric(projected[:active], flat.eps),
        )

    def unfinished(state: _Search) -> Array:
        missed = (state.residuals > goal.aim(state.values, state.operator_norm)).any()
        return missed & (state.steps < goal.max_steps) & ~state.asymmetric

    start = _Search(
        basis=jnp.zeros((active + count, flat.size), flat.dtype),
        projected=jnp.zeros((active + count, active), flat.dtype),
        next_column=jnp.asarray(-count, jnp.int32),
        steps=jnp.asarray(0, jnp.int32),
        values=jnp.zeros(count, flat.dtype),
        residuals=jnp.full(count, jnp.inf, flat.dtype),
        operator_norm=jnp.zeros((), flat.dtype),
        asymmetric=jnp.asarray(False),
    )
    return jax.lax.while_loop(unfinished, cycle, start)


class _Locked(NamedTuple):
    """The pairs found so far by `_one_at_a_time`.

    Attributes:
        vectors: Stacked on axis 0. Rows that have not been found are zero.
        mixture: The coordinates, in the Lanczos vectors, of the eigenvector that is being built.
        length: The number of steps of the next pass, unless that is a first one.
    """

    vectors: PyTree
    values: Array
    residuals: Array
    mixture: Array
    length: Array
    steps: Array
    operator_norm: Array
    asymmetric: Array
    spent: Array


def _one_at_a_time(product: Product, like: PyTree, goal: Goal, key: PRNGKeyArray) -> Eigenpairs:
    """Each pair from three passes of Lanczos without a basis, orthogonal to the earlier pairs.

    The first pass converges the eigenvalue. The second repeats it, and adds up the eigenvector
    from the Lanczos vectors as they go by. The third is one step from that eigenvector, which gives
    its residual. All passes are one loop, so that the product is compiled once.
    """
    product = in_single_precision(product, like)
    signs = jax.eval_shape(random_signs, key, like)
    dtype = jnp.result_type(*jax.tree.leaves(signs))
    zeros = jnp.zeros(goal.number, dtype)
    start = _Locked(
        vectors=jax.tree.map(lambda x: jnp.zeros((goal.number, *x.shape), x.dtype), signs),
        values=zeros,
        residuals=zeros,
        mixture=jnp.zeros(_MOST_STEPS, dtype),
        length=jnp.asarray(0, jnp.int32),
        steps=jnp.asarray(0, jnp.int32),
        operator_norm=jnp.zeros((), dtype),
        asymmetric=jnp.asarray(False),
        spent=jnp.asarray(False),
    )

    def one_pass(number: Array, locked: _Locked) -> _Locked:
        index, stage = jnp.divmod(number, 3)
        first = jax.lax.cond(
            stage == 2,
            lambda: _row(locked.vectors, index),
            lambda: random_signs(jax.random.fold_in(key, index), like),
        )
        return _pass(product, first, locked, goal, index, stage)

    end = jax.lax.fori_loop(0, 3 * goal.number, one_pass, start)
    status = goal.status(end.values, end.residuals, end.operator_norm, end.asymmetric, end.spent)
    vectors = jax.tree.map(lambda x, own: x.astype(own.dtype), end.vectors, like)
    return Eigenpairs(end.values, vectors, end.residuals, end.steps, status)


def _pass(
    product: Product, first: PyTree, locked: _Locked, goal: Goal, index: Array, stage: Array
) -> _Locked:
    """Pass `stage` of pair `index`, from the vector `first`."""
    budget = jnp.clip(goal.max_steps // (2 * goal.number), 1, _MOST_STEPS)

    def outside_earlier(vector: PyTree, vectors: PyTree) -> PyTree:
        def remove(row: Array, vector: PyTree) -> PyTree:
            return add_multiple(vector, -tree_dot(_row(vectors, row), vector), _row(vectors, row))

        return jax.lax.fori_loop(0, index, remove, vector)

    def step(state: tuple[Recurrence, _Locked, Array]) -> tuple[Recurrence, _Locked, Array]:
        recurrence, now, _ = state
        # The last pass starts from the normalised eigenvector, which replaces the sum.
        factor = jnp.where(stage == 2, 1, locked.mixture[recurrence.steps] * (stage == 1))

        def add_to_row(rows: Array, vector: Array) -> Array:
            return rows.at[index].set(
                (jnp.where(stage == 2, 0, rows[index]) + factor * vector).astype(rows.dtype)
            )

        vectors = jax.tree.map(add_to_row, now.vectors, recurrence.current)
        recurrence = recurrence.advance(product, lambda vector: outside_earlier(vector, vectors))
        value, mixture, largest = _best_ritz_pair(recurrence, goal)
        coupling = recurrence.off_diagonal[recurrence.steps - 1]
        residual = jnp.abs(coupling * mixture[recurrence.steps - 1])
        # A step beyond rounding would only begin a second copy of the eigenvalue.
        operator_norm = jnp.maximum(now.operator_norm, largest)
        is_exact = residual <= rounding(goal.eps, operator_norm) / 2
        is_close = residual <= goal.aim(value, operator_norm)
        converged = is_exact | (is_close & (recurrence.steps >= _LEAST_STEPS))
        spent = ~converged & (recurrence.steps >= budget) & (stage == 0)
        # The second pass takes as many steps as the first, and the third one.
        is_last = jnp.where(stage == 0, converged | spent, recurrence.steps >= locked.length)
        now = _Locked(
            vectors=vectors,
            values=now.values.at[index].set(value),
            residuals=now.residuals.at[index].set(residual),
            mixture=mixture,
            length=jnp.where(stage == 0, recurrence.steps, 1),
            steps=now.steps + 1,
            operator_norm=operator_norm,
            asymmetric=now.asymmetric | recurrence.is_asymmetric(goal.eps, operator_norm),
            spent=now.spent | spent,
        )
        return recurrence, now, is_last | ~jnp.isfinite(residual)

    recurrence = Recurrence.begin(outside_earlier(first, locked.vectors), _MOST_STEPS)
    start = recurrence, locked, jnp.asarray(False)
    return jax.lax.while_loop(lambda state: ~state[2], step, start)[1]


def _best_ritz_pair(recurrence: Recurrence, goal: Goal) -> tuple[Array, Array, Array]:
    """The wanted Ritz value, its coordinates, and the largest absolute Ritz value."""
    values, vectors = _ritz(recurrence.tridiagonal(), goal)
    # The rows of zeros have eigenvectors of their own, which lie outside the steps taken.
    taken = jnp.arange(len(values)) < recurrence.steps
    best = jnp.argmax(jnp.sum(vectors**2 * taken, axis=1) > 0.5)
    return values[best], vectors[best], jnp.abs(values).max()


def _row(vectors: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda rows: rows[index], vectors)
