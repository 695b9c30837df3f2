"""The direct route of the ridge projection: factorise the whitened tangent.

The error estimates are the first-order theory of least squares. A change `E` of the tangent moves
the update by `H^-1 (E^T r - B^T E u)`, where `H = B^T B + ridge` and `r` is the remainder. Rounding
is unrelated to `r`, so along any one direction `E^T r` has the size `|E| |r| / sqrt(D)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array

from ..._core.linalg import dot, norm
from .ridge import PRODUCT_ROUNDINGS, RidgeProblem, Solved
from .tangent import Tangent

# A singular value within this factor of the resolution has too few correct digits to solve with.
_SVD_MARGIN = 1000
# The size of `E`, in roundings of the tangent. It includes the error of the factorisation.
_ERROR_ROUNDINGS = 2


def solve_directly(
    matrix: Array, probed: Tangent, fields: Array, ridges: Array, tolerance: Array, box_steps: int
) -> Solved:
    """Solve each field at its ridge with one SVD, or with QR if the columns differ much in size."""
    # LAPACK can hang on a NaN, so it gets zeros. The caller still sees the NaN in the products.
    finite = jnp.where(jnp.isfinite(matrix), matrix, 0)
    left, values, right = jnp.linalg.svd(finite, full_matrices=False)
    norms = jnp.linalg.norm(finite, axis=0)
    problem = RidgeProblem(Tangent.of_matrix(matrix), values[0], norms, tolerance, box_steps)
    # A last solve, without ridge, gives the distance.
    fields, ridges = jnp.vstack([fields, fields[0]]), jnp.pad(ridges, (0, 1))
    # Float32 has few digits to spare, so it solves with all that it can, and estimates its error.
    is_single = matrix.dtype == np.float32
    floor = PRODUCT_ROUNDINGS * problem.eps if is_single else problem.resolution
    noise = floor * problem.top

    def by_svd() -> tuple[Array, Array]:
        # The filter is sigma / (sigma^2 + ridge). A ridge above the noise keeps it small on the
        # directions that are only noise; under a smaller ridge those are dropped.
        kept = (values > noise) | ((values > 0) & (jnp.sqrt(ridges)[:, None] > noise))
        safe, coordinates = jnp.where(kept, values, 1), dot(fields, left)
        updates = dot(jnp.where(kept, coordinates / (safe + ridges[:, None] / safe), 0), right)
        pushes = _scatter(finite, fields[0], updates[0]) + jnp.abs(coordinates[0])
        errors = _ERROR_ROUNDINGS * problem.eps * problem.top * pushes / (values**2 + ridges[0])
        return updates, norm(jnp.where(jnp.arange(len(values)) < jnp.sum(norms > 0), errors, 0))

    if matrix.shape[0] < matrix.shape[1]:
        updates, error = by_svd()
    else:
        # The SVD's error is relative to the largest column, so much smaller ones need QR.
        smallest = values[jnp.maximum(jnp.sum(problem.significant) - 1, 0)]
        is_unresolved = smallest < _SVD_MARGIN * problem.resolution * problem.top
        is_graded = is_unresolved & jnp.any(problem.gains(ridges[-1]) > 1)
        updates, error = jax.lax.cond(
            is_graded, lambda: _by_qr(problem, finite, fields, ridges, floor), by_svd
        )
    solves = jax.vmap(problem.check)(fields, ridges, updates, jnp.zeros(len(ridges), jnp.int32))
    residuals = jnp.linalg.norm(solves.remainder, axis=1)
    resolved = jnp.where(values > problem.resolution * problem.top, values, 0)
    doubt = (error, noise * residuals[0]) if is_single else None
    asked = solves.pick(slice(-1))
    return Solved(problem, asked, residuals[-1], jnp.asarray(True), resolved, probed, doubt)


def _by_qr(
    problem: RidgeProblem, matrix: Array, fields: Array, ridges: Array, floor: float
) -> tuple[Array, Array]:
    """The updates, and the error of the first, by QR. It rounds each column by its own norm."""
    columns, norms, is_signal = matrix.shape[1], problem.norms, problem.significant
    reduced = jnp.linalg.qr(jnp.hstack([matrix * is_signal, fields.T]), mode="r")[:columns]
    # Damping at the level of rounding keeps dependent columns from fitting noise.
    least_damping = jnp.where(is_signal, floor * norms, 1)

    def solve_one(task: tuple[Array, Array]) -> tuple[Array, Array]:
        field, ridge = task
        damping = jnp.diag(jnp.maximum(jnp.sqrt(ridge), least_damping))
        stacked = jnp.block([[reduced[:, :columns], field[:, None]], [damping, 0 * field[:, None]]])
        upper = jnp.linalg.qr(stacked, mode="r")[:columns]
        return solve_triangular(upper[:, :columns], upper[:, columns]), upper[:, :columns]

    updates = jax.lax.map(lambda task: solve_one(task)[0], (reduced[:, columns:].T, ridges))
    update, factor = solve_one((reduced[:, columns], ridges[0]))
    # Each column's rounding pushes the update, and so does damping that exceeds the ridge.
    pushes = _ERROR_ROUNDINGS * problem.eps * norms * _scatter(matrix, fields[0], update)
    pushes += jnp.maximum(least_damping**2 - ridges[0], 0) * jnp.abs(update)
    errors = cho_solve((factor, False), jnp.diag(pushes * is_signal))
    # A column that was dropped as noise could still have fitted a part of the remainder.
    pulls = dot(fields[0] - dot(matrix, update), matrix)
    dropped = jnp.where(is_signal | (pulls == 0), 0, pulls / ridges[0])
    return updates, norm(errors.ravel()) + norm(dropped)


def _scatter(matrix: Array, field: Array, update: Array) -> Array:
    """The typical part of the remainder along one direction of the observable."""
    return norm(field - dot(matrix, update)) / len(field) ** 0.5
