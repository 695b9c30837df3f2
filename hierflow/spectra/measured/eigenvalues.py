"""Extreme eigenpairs of a symmetric operator, by band Lanczos with thick restarts."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._core.checks import MAX_BYTES, check_choice, check_count, check_memory, check_positive
from ..._core.linalg import dot, norm, symmetric
from ..._core.results import AbstractResult, Evidence, Status
from .krylov import Flat, Operator, as_operator, basis_bytes, extend, flatten, is_asymmetric

Which = Literal["largest", "smallest", "magnitude"]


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

    The Krylov space grows from `count` random vectors at once, because one vector finds only one
    copy of a repeated eigenvalue. Restarts hold the memory to about `10 count + 30` vectors.

    Args:
        operator: A symmetric Lineax operator, such as `hessian(...)`, or a matrix.
        count: How many.
        which: "largest", "smallest" (most negative) or "magnitude".
        key: For the starting vectors. Without one they are fixed.
        tolerance: On each residual norm, relative to the operator's norm. By default the square
            root of the dtype's precision, which gives separated eigenvalues to rounding.
        max_steps: No restart begins after this many products; the best pairs are then returned
            with the status "out_of_steps".
        max_bytes: Refuse a basis that would need more memory.
    """
    operator = as_operator(operator)
    check_choice("which", which, ("largest", "smallest", "magnitude"))
    count, max_steps = check_count("count", count), check_count("max_steps", max_steps)
    if count > operator.in_size():
        raise ValueError(
            f"count is {count}, but the operator has {operator.in_size()} eigenvalues."
        )
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    check_memory(
        basis_bytes(operator, min(10 * count + 30, 4 * operator.in_size())),
        max_bytes,
        "lower count",
    )
    key = jax.random.key(0) if key is None else key
    return _eigenpairs(operator, count, which, key, tolerance, jnp.asarray(max_steps))


class _Cycle(NamedTuple):
    basis: Array
    projected: Array
    """Column `j` holds the coordinates of `H basis[j]`."""
    start: Array
    steps: Array
    values: Array
    residuals: Array
    size: Array
    """The largest absolute Ritz value so far: the operator's norm, from below."""
    asymmetric: Array


@eqx.filter_jit
def _eigenpairs(
    operator: lx.AbstractLinearOperator,
    count: int,
    which: Which,
    key: PRNGKeyArray,
    tolerance: float | None,
    max_steps: Array,
) -> Eigenpairs:
    with jax.default_matmul_precision("highest"):
        flat, active = flatten(operator), 4 * count + 20
        tolerance = flat.eps**0.5 if tolerance is None else tolerance
        if flat.size <= active + count + 1:
            end = _dense(flat, which)
        else:
            end = _restarted(flat, count, active, which, key, tolerance, max_steps)
        values, vectors = end.values[:count], end.basis[:count]
        misfit = lambda pair: norm(flat.product(pair[1]) - pair[0] * pair[1])
        residuals = jax.lax.map(misfit, (values, vectors))
    missed = ~(residuals <= tolerance * end.size).all()
    status = (
        Status.of("non_finite", where=~jnp.isfinite(residuals).all())
        .then(Status.of("failed_probe", where=end.asymmetric))
        .then(Status.of("out_of_steps", where=missed & (end.steps >= max_steps)))
        .then(Status.of("not_converged", where=missed))
    )
    return Eigenpairs(values, jax.vmap(flat.unravel)(vectors), residuals, end.steps + count, status)


def _ritz(matrix: Array, which: Which) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors as rows, the wanted ones first."""
    values, vectors = jnp.linalg.eigh(symmetric(matrix))
    order = jnp.argsort({"largest": -values, "smallest": values, "magnitude": -abs(values)}[which])
    return values[order], vectors.T[order]


def _dense(flat: Flat, which: Which) -> _Cycle:
    matrix = jax.lax.map(flat.product, jnp.eye(flat.size, dtype=flat.dtype))
    values, vectors = _ritz(matrix, which)
    steps, asymmetric = jnp.asarray(flat.size), is_asymmetric(matrix, flat.eps)
    return _Cycle(vectors, matrix, steps, steps, values, values, abs(values).max(), asymmetric)


def _restarted(
    flat: Flat,
    count: int,
    active: int,
    which: Which,
    key: PRNGKeyArray,
    tolerance: float,
    max_steps: Array,
) -> _Cycle:
    """The first `active` rows of the basis have been multiplied, and the last `count` wait."""
    rows, kept = active + count, active // 2

    def cycle(state: _Cycle) -> _Cycle:
        def grow(column: Array, grown: tuple[Array, Array]) -> tuple[Array, Array]:
            # Negative columns, in the first cycle only, draw the starting vectors.
            basis, projected = grown
            nothing = lambda vector: jnp.zeros_like(vector)
            image = jax.lax.cond(column < 0, nothing, flat.product, basis[jnp.maximum(column, 0)])
            fresh = jax.random.fold_in(key, state.steps + column + count)
            basis, coordinates = extend(basis, column + count, image, fresh)
            return basis, projected.at[:, jnp.maximum(column, 0)].set(coordinates)

        basis, projected = jax.lax.fori_loop(state.start, active, grow, state[:2])
        values, vectors = _ritz(projected[:active], which)
        coupling = dot(projected[active:], vectors[:kept].T)
        mixing = jnp.pad(vectors[:kept], ((0, 0), (0, count)))
        basis = basis.at[:kept].set(dot(mixing, basis))
        restarted = jnp.concatenate([jnp.diag(values[:kept]), coupling])
        return _Cycle(
            basis.at[kept : kept + count].set(basis[active:]),
            jnp.zeros_like(projected).at[: kept + count, :kept].set(restarted),
            jnp.full_like(state.start, kept),
            state.steps + active - jnp.maximum(state.start, 0),
            values[:count],
            jax.vmap(norm)(coupling[:, :count].T),
            jnp.maximum(state.size, abs(values).max()),
            state.asymmetric | is_asymmetric(projected[:active], flat.eps),
        )

    def unfinished(state: _Cycle) -> Array:
        # Half the tolerance leaves room for the rounding in the recomputed residual.
        missed = (state.residuals > tolerance * state.size / 2).any()
        return missed & (state.steps < max_steps) & ~state.asymmetric

    start = _Cycle(
        basis=jnp.zeros((rows, flat.size), flat.dtype),
        projected=jnp.zeros((rows, active), flat.dtype),
        start=jnp.asarray(-count, jnp.int32),
        steps=jnp.asarray(0, jnp.int32),
        values=jnp.zeros(count, flat.dtype),
        residuals=jnp.full(count, jnp.inf, flat.dtype),
        size=jnp.zeros((), flat.dtype),
        asymmetric=jnp.asarray(False),
    )
    return jax.lax.while_loop(unfinished, cycle, start)
