"""Lanczos on the Hessian of one run, through products with its lazily revealed or dense inputs.

A product with the Hessian takes one with the inputs on each side: `V -> (T (X V)) X / n`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.tracing import jit_anew
from ...task.gaussian.matrix import DenseMatrix, LazyMatrix
from ..history import History, Inputs
from ..request import Request
from ..samples import Run, Samples
from ..spectrum import Eigenvalues
from .krylov import Krylov, is_asymmetric, random_rows

Matrix = DenseMatrix | LazyMatrix

TOLERANCE = 0.01
"""An eigenvalue has converged once its error is this share of its own size."""
_LARGEST_RESIDUAL = 0.1
"""A Ritz value can rest for many steps in the middle of a cluster. Only its residual shows that."""
_LARGEST_ANGLE = 0.2
"""Between an outlier's Ritz vector and its eigenvector. It leaves 4% of error in an alignment."""
_COINCIDE = 1e-4
"""Eigenvalues that differ by less than this share of their size count as copies."""
_ROUNDING_UNITS = 4
_MOST_STEPS, _LAZY_GROWTH = 2048, 4
"""On a lazy matrix the cost goes as the square of the steps, so they may grow only fourfold."""


class Ritz(NamedTuple):
    """Ritz values in ascending order, with what is known of each Ritz vector.

    Attributes:
        alignments: Its squared norm along the teacher's rows.
        weights: Its mean squared overlap with the random starts: its share of the spectrum.
        residuals: `|H v - value v|`. Some eigenvalue is that close.
        errors: An estimate of the distance to its own eigenvalue.
        rounding: The error that no further step removes.
        starts: The number of random starts. Each finds one copy of a repeated eigenvalue.
    """

    values: Float[np.ndarray, " steps"]
    alignments: Float[np.ndarray, " steps"]
    weights: Float[np.ndarray, " steps"]
    residuals: Float[np.ndarray, " steps"]
    errors: Float[np.ndarray, " steps"]
    rounding: float
    starts: int

    def outermost(self, side: int, count: int) -> Int[np.ndarray, " count"]:
        """The positions of the `count` lowest (`side = -1`) or highest (`+1`), outermost first."""
        return np.arange(len(self.values))[::-side][:count]

    def at(self, positions: np.ndarray) -> Eigenvalues:
        """The values and alignments at these positions."""
        return Eigenvalues(self.values[positions], self.alignments[positions])

    @property
    def converged(self) -> Bool[np.ndarray, " steps"]:
        """Whether each is accurate relative to its own size, or else to rounding."""
        sizes = np.abs(self.values)
        accurate = self.errors <= TOLERANCE * sizes
        certain = self.residuals <= _LARGEST_RESIDUAL * sizes
        return (accurate & certain) | (self.residuals <= self.rounding)

    def resolves(self, positions: np.ndarray, clearances: ArrayLike) -> bool:
        """Whether outliers at these distances from the bulk have their values and vectors."""
        # By the theorem of Davis and Kahan, the angle is at most the residual over the clearance.
        allowed = np.maximum(_LARGEST_ANGLE * np.asarray(clearances), self.rounding)
        return bool(np.all(self.converged[positions] & (self.residuals[positions] <= allowed)))

    def may_hide_copies(self, positions: np.ndarray) -> bool:
        """Whether every start has found the same eigenvalue, so that more starts might too."""
        values = self.values[np.unique(positions)]
        values = values[np.abs(values) > self.rounding]
        close = np.abs(values[:, None] - values) <= _COINCIDE * np.abs(values) + self.rounding
        return bool(close.sum(0).max(initial=0) >= self.starts)


def _bytes(run: Run, steps: int) -> int:
    """The memory of the run's inputs after that many products, and of the basis, each twice."""
    (width, columns), rows = run.weights.shape, run.count
    held = sum(leaf.size for leaf in jax.tree.leaves(run.inputs))
    revealed = min(2 * (rows + columns) * width * steps, rows * columns) if run.has_history() else 0
    basis = steps * (run.weights.size + len(run.flat_head))
    return 2 * (held + revealed + basis) * run.weights.itemsize


class LanczosSearch:
    """The Ritz pairs of one Hessian, which the caller refines until they are good enough."""

    def __init__(
        self, run: Run, samples: Samples, inputs: Inputs, request: Request, key: PRNGKeyArray
    ) -> None:
        steps = request.lanczos_steps
        remedy = "use fewer copies, samples, training steps or Lanczos steps"
        check_memory(_bytes(run, steps), request.max_bytes, remedy)
        self._run, self._samples, self._inputs = run, samples, inputs
        self._key, self._matrix_key = jax.random.split(key)
        self._max_bytes, self._first_steps = request.max_bytes, steps
        # Only a symmetry between rows of `W` repeats an eigenvalue, so one row needs one start.
        self._width = len(run.weights)
        self._solve(steps, min(self._width, 2))

    def refine(self) -> bool:
        """Begin again with twice the steps. False if the limits of time or memory forbid it."""
        steps, size = 2 * len(self.ritz.values), self._samples.size
        steps = size if size <= min(2 * steps, _MOST_STEPS) else steps
        stays_lazy = not self._run.is_cheaper_whole(steps) and self._run.has_history()
        most = _LAZY_GROWTH * self._first_steps if stays_lazy else _MOST_STEPS
        is_too_large = steps > most or _bytes(self._run, steps) > self._max_bytes
        if is_too_large or len(self.ritz.values) == size:
            return False
        self._solve(steps, self.ritz.starts)
        return True

    def find_copies(self, positions: np.ndarray) -> bool:
        """Begin again with more starts if these eigenvalues may have more copies. True if so."""
        ritz = self.ritz
        is_complete = ritz.starts >= self._width or len(ritz.values) == self._samples.size
        if is_complete or not ritz.may_hide_copies(positions):
            return False
        self._solve(len(ritz.values), min(2 * ritz.starts, self._width, len(ritz.values) // 2))
        return self.ritz.starts > ritz.starts

    def _solve(self, steps: int, starts: int) -> None:
        steps = min(steps, self._samples.size)
        if isinstance(self._inputs, History) and self._run.is_cheaper_whole(steps):
            self._inputs = self._inputs.dense(self._matrix_key)
        known = self._inputs
        matrix = known.lazy(self._matrix_key) if isinstance(known, History) else known
        self.ritz = lanczos(self._samples, matrix, steps, starts, self._key)


def lanczos(samples: Samples, matrix: Matrix, steps: int, starts: int, key: PRNGKeyArray) -> Ritz:
    """Band Lanczos: `steps` products with the Hessian, from that many random `starts`."""
    found, along_teacher = _recurrence(samples, matrix, steps, starts, key)
    eps, columns = float(np.finfo(found.dtype).eps), np.asarray(found, np.float64)
    projected, beyond = columns[:, :steps], columns[:, steps:]
    if not np.isfinite(columns).all():
        raise RuntimeError("A product with the Hessian is not finite.")
    if is_asymmetric(found[:, :steps], eps):
        raise RuntimeError(
            "The products with the Hessian are asymmetric beyond rounding. Work in float64, and "
            "check any custom derivative rule of the model."
        )
    values, vectors = np.linalg.eigh(projected)
    residuals = np.linalg.norm(vectors.T @ beyond, axis=1)
    # At the edge of a bulk the residual falls slowly, but the error as 1 / steps^2. So the error is
    # a third of the change since half as many steps, which is rounded up to a half.
    half = np.linalg.eigvalsh(projected[: steps // 2, : steps // 2])
    changes, ends = np.full(steps, np.inf), len(half) // 2
    changes[:ends] = half[:ends] - values[:ends]
    changes[steps - ends :] = values[steps - ends :] - half[len(half) - ends :]
    return Ritz(
        values,
        alignments=np.sum((vectors.T @ np.asarray(along_teacher, np.float64)) ** 2, axis=1),
        weights=np.mean(vectors[:starts] ** 2, axis=0),
        residuals=residuals,
        errors=np.minimum(residuals, np.abs(changes) / 2),
        rounding=_ROUNDING_UNITS * eps * np.abs(values).max(),
        starts=starts,
    )


@jit_anew
def _recurrence(
    samples: Samples, matrix: Matrix, steps: int, starts: int, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """The coordinates of each product in the Lanczos basis, and each vector's teacher part."""
    h, teacher, shrink = samples.h, samples.teacher, samples.shrink
    width, members, means = h.shape[1], samples.members, samples.means
    split = width * teacher.shape[1]  # Where the entries of `W` end, and the head begins.

    def mean_loss(head: Array, h: Array) -> Array:
        return jax.vmap(samples.loss, (None, 0, 0))(head, h, jnp.asarray(samples.labels)).mean()

    def clipped(rows: Array) -> Array:
        return rows if shrink is None else (shrink * rows[:, None]).sum(-1)

    def product(matrix: Matrix, vector: Array) -> tuple[Matrix, Array]:
        weights, head = vector[:split].reshape(width, -1), vector[split:]
        change, matrix = matrix.right(samples.scaled(weights))
        of_head, of_h = curvature((head, clipped(change.T + members @ (means @ weights.T))))
        slopes = clipped(of_h).T
        of_white, matrix = matrix.left(slopes)
        return matrix, jnp.append(samples.scaled(of_white) + slopes @ members @ means, of_head)

    with jax.default_matmul_precision("highest"):
        curvature = jax.vjp(jax.grad(mean_loss, (0, 1)), samples.head, h)[1]
        first = random_rows(jax.random.fold_in(key, 0), starts, samples.size, h.dtype)
        basis, projected = Krylov.of(first, steps).scan(product, matrix.grown(steps, width), key)[1]
        along_teacher = basis[:steps, :split].reshape(steps, width, -1) @ teacher.T
    return projected.T, along_teacher.reshape(steps, -1)
