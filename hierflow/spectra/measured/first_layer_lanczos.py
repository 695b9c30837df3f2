"""Lanczos on the Hessian of one run, through products with its lazily revealed or dense inputs."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.linalg import inner
from ..samples import Matrix, Run, Samples
from ..theory.determinant import Roots
from .krylov import extend, is_asymmetric

_CONVERGED = 0.01
"""The largest residual of a converged outlier, as a share of the width of the spectrum."""


class Ritz(NamedTuple):
    """Ritz values in ascending order, with what is known of each Ritz vector.

    Attributes:
        alignments: Its squared norm along the teacher's rows.
        weights: Its squared overlap with the random start, which is its share of the spectrum.
        residuals: `|H v - value v|`. Some eigenvalue is that close.
    """

    values: Float[np.ndarray, " steps"]
    alignments: Float[np.ndarray, " steps"]
    weights: Float[np.ndarray, " steps"]
    residuals: Float[np.ndarray, " steps"]

    def outermost(self, side: int, count: int) -> tuple[Roots, bool]:
        """The `count` outermost pairs on one side, and whether they have converged."""
        values, alignments, _, residuals = (part[::-side][:count] for part in self)
        converged = np.all(residuals <= _CONVERGED * np.ptp(self.values))
        return Roots(values, alignments), bool(converged)


def check_lanczos_memory(run: Run, steps: int, max_bytes: float) -> None:
    """Refuse a history or a number of steps whose matrix, its copy and the basis would not fit."""
    (width, columns), rows = run.weights.shape, run.scene.samples
    growth = min(2 * (rows + columns) * width * steps, rows * columns)
    held = sum(leaf.size for leaf in jax.tree.leaves(run.data))
    if run.data is not None:
        growth = 2 * (rows + columns) * width * steps if run.has_history() else 0
    numbers = 2 * (held + growth) + 2 * steps * (run.weights.size + len(run.flat_head))
    remedy = "use fewer copies, samples, training steps or Lanczos steps"
    check_memory(numbers * run.weights.itemsize, max_bytes, remedy)


def lanczos(
    samples: Samples, matrix: Matrix, shrink: np.ndarray | None, steps: int, key: PRNGKeyArray
) -> Ritz:
    """`steps` products with the Hessian, each of which asks `matrix` once on each side.

    `shrink` holds the factors of a clip, as `sampled_blocks` gives them.
    """
    steps = min(steps, samples.size)
    found = _recurrence(samples, matrix, shrink, steps, key)
    projected, along_teacher = (np.asarray(part, np.float64) for part in found)
    if not np.isfinite(projected).all():
        raise RuntimeError("A product with the Hessian is not finite.")
    if is_asymmetric(found[0][:, :steps], float(np.finfo(found[0].dtype).eps)):
        raise RuntimeError(
            "The products with the Hessian are asymmetric beyond rounding. Work in float64, and "
            "check any custom derivative rule of the model."
        )
    values, vectors = np.linalg.eigh(projected[:, :steps])
    alignments = np.sum((vectors.T @ along_teacher) ** 2, axis=1)
    return Ritz(values, alignments, vectors[0] ** 2, np.abs(projected[-1, steps] * vectors[-1]))


@eqx.filter_jit
def _recurrence(
    samples: Samples, matrix: Matrix, shrink: np.ndarray | None, steps: int, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """The coordinates of each product in the Lanczos basis, and each vector's teacher part."""
    h, labels, teacher, scales = map(
        jnp.asarray, (samples.h, samples.labels, samples.teacher, samples.scales)
    )
    (count, width), dtype = h.shape, h.dtype
    split = width * len(scales)
    clipped = lambda rows: rows if shrink is None else (shrink * rows[:, None]).sum(-1)

    def total(head: Array, h: Array) -> Array:
        return jax.vmap(samples.loss, (None, 0, 0))(head, h, labels).sum() / count

    with jax.default_matmul_precision("highest"):
        curvature = jax.linearize(jax.grad(total, (0, 1)), samples.head, h)[1]

    def step(state: tuple[Array, Matrix], row: Array) -> tuple[tuple[Array, Matrix], tuple]:
        basis, matrix = state
        weights, head = basis[row, :split].reshape(width, -1), basis[row, split:]
        change, matrix = matrix.right(weights * scales)
        of_head, of_h = curvature(head, clipped(change.T))
        of_weights, matrix = matrix.left(clipped(of_h).T)
        image = jnp.append(of_weights * scales, of_head)
        basis, coordinates = extend(basis, row + 1, image, jax.random.fold_in(key, row + 1))
        return (basis, matrix), (coordinates, inner(weights, teacher).ravel())

    start = jax.random.normal(jax.random.fold_in(key, 0), (samples.size,), dtype)
    basis = jnp.zeros((steps + 1, samples.size), dtype).at[0].set(start / jnp.linalg.norm(start))
    return jax.lax.scan(step, (basis, matrix.grown(steps, width)), jnp.arange(steps))[1]
