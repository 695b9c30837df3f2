"""The equation for the outliers, on fresh samples or on those that were trained on.

Training sees the white inputs `X` only along orthonormal rows `R` on the right and `L` on the left,
and `X` is still Gaussian outside them. With `A = X R^T`, `D = T (I + S T)^(-1)` for each sample,
and `R` extended to contain `L X`, the outliers are the roots of

    det [[A^T D A / n - x I,      A^T D L^T / sqrt(n)],
         [L D A / sqrt(n),        L D L^T - S^(-1) (x) I]],

bordered by the head as in `schur`. The last block is eliminated, which leaves a matrix `M(x)` that
falls with `x`. Fresh samples have no `L`.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..inputs import outside
from .equation import Law, Point, mean_block
from .schur import Signal

TEACHER_SHARE = 0.25
"""At the edge, an outlier is aligned if this share of its signal lies along the teacher. Without
such a bar, every outlier along a row of `W` would count, however slight that row's overlap."""


class Revealed(NamedTuple):
    """The part `images @ rows` of the inputs on which the blocks may depend.

    Attributes:
        rows: `R` times the bulk's standard deviations. `R` spans the teacher, every iterate, `L X`
            and the isolated variances. The last `offsets` rows span what class means add to that.
        left: `L`. It spans the past slopes of the loss in `h`.
        teacher: Orthonormal rows, along which alignment is measured.
        own: The rows of `W` and the isolated variances, in the coordinates of `images`.
        variances: Of the bulk's coordinates, with mean one. If they are equal this is `None`, and
            `rows` are orthonormal.
    """

    rows: Float[np.ndarray, "r d"]
    images: Float[np.ndarray, "n r"]
    left: Float[np.ndarray, "l n"]
    teacher: Float[np.ndarray, "k d"]
    own: Float[np.ndarray, "directions r"]
    variances: Float[np.ndarray, " d"] | None = None
    offsets: int = 0


class Probe(NamedTuple):
    """`M` at a point of a gap, in float64, with its eigenvalues and eigenvectors.

    Attributes:
        slope: Maps directions `U` to `U^T M' U`.
        readout: Maps a null vector to its eigenvector's part along the teacher, then in the head.
        poles: Rises by one at each pole of `M`, where a negative eigenvalue turns positive.
    """

    point: Point
    matrix: np.ndarray
    values: np.ndarray
    vectors: np.ndarray
    slope: Callable[[np.ndarray], np.ndarray]
    readout: np.ndarray
    poles: int

    @property
    def x(self) -> float:
        return float(self.point.x)

    @property
    def passed(self) -> int:
        """A count that rises by one at each root, and nowhere else in a gap."""
        return int(np.sum(self.values < 0)) + self.poles

    def at_edge(self, edge: float, vectors: np.ndarray) -> np.ndarray:
        """`vectors^T M vectors` at an edge just beyond this point.

        `M` goes as a square root up to the edge, so its change is twice the linear one.
        """
        return vectors.T @ self.matrix @ vectors + 2 * (edge - self.x) * self.slope(vectors)


class _Shift(NamedTuple):
    """The term that stands for `-x I` on the entries of `W`, with fields as in `Probe`."""

    matrix: np.ndarray
    slope: np.ndarray
    readout: np.ndarray
    poles: int = 0


class OutlierEquation:
    """`M(x)` for one set of samples. One point costs `n m^2 (r + l)^2`."""

    def __init__(
        self,
        blocks: Float[np.ndarray, "n m m"],
        mixed: Float[np.ndarray, "n p m"],
        head_hessian: Float[np.ndarray, "p p"],
        revealed: Revealed,
        weights: Float[np.ndarray, " n"] | None = None,
    ) -> None:
        count, self.width = blocks.shape[:2]
        weights = np.full(count, 1 / count) if weights is None else weights
        coordinates = np.vstack([revealed.images.T, count**0.5 * revealed.left]).T
        self.signal = Signal(blocks, weights, coordinates, mixed, head_hessian)
        self.known = revealed._replace(rows=revealed.rows.astype(np.float64))
        self.head, rank = np.eye(len(head_hessian)), len(revealed.rows)
        on_left = np.arange(coordinates.shape[1]) >= rank
        self.on_left = np.append(np.tile(on_left, self.width), np.zeros(len(self.head), bool))
        # Along `R` the samples replace the bulk. Along an offset they add to it.
        self.replaced = np.diag(np.arange(rank) < rank - revealed.offsets).astype(float)

    def __call__(self, law: Law, point: Point) -> Probe:
        left, kept = self.on_left, ~self.on_left
        whole, each_left = self.signal.moments(law, point), np.eye(len(self.known.left))
        sizes, axes = np.linalg.eigh(whole[left][:, left] - np.kron(point.inverse, each_left))
        response = axes / sizes @ (axes.T @ whole[left][:, kept])
        variances = self.known.variances
        shift = self._equal(law, point) if variances is None else self._unequal(law, point)
        matrix = whole[kept][:, kept] - whole[kept][:, left] @ response
        matrix += scipy.linalg.block_diag(shift.matrix, -float(point.x) * self.head)
        shift_slope = scipy.linalg.block_diag(shift.slope, -self.head)

        def slope(directions: np.ndarray) -> np.ndarray:
            extended = np.zeros((len(left), directions.shape[1]))
            extended[kept] = directions
            extended[left] = on_left = -response @ directions
            corner = on_left.T @ np.kron(point.slope, each_left) @ on_left
            of_samples = self.signal.slope_along(law, point, extended) - corner
            return of_samples + directions.T @ shift_slope @ directions

        readout = scipy.linalg.block_diag(shift.readout, self.head)
        poles = int(np.sum(sizes < 0)) + shift.poles
        return Probe(point, matrix, *np.linalg.eigh(matrix), slope, readout, poles)

    def alignment(self, vector: np.ndarray) -> float:
        """The squared norm along the teacher, from a vector that `Probe.readout` gave."""
        return float(np.sum(vector[: len(vector) - len(self.head)] ** 2))

    def margin(self, law: Law, nearest: Point, edge: float, side: int) -> float:
        """The equation's sign at the edge: positive if an outlier aligned with the teacher exists.

        `M(edge)` is reduced to the teacher's directions, those of `W` and of isolated variances,
        and the head. Its eigenvalues pass through zero linearly as outliers detach. Counted
        outwards, the margin is the one down to which the eigenvectors hold `TEACHER_SHARE` of a
        teacher's direction.
        """
        if not len(self.known.teacher):  # All class means are zero.
            return np.nan
        teacher = scipy.linalg.orth(self.known.rows @ self.known.teacher.T).T
        parts = teacher, outside(self.known.own, teacher)
        in_weights = np.hstack([np.kron(np.eye(self.width), part.T) for part in parts])
        near, frame = self(law, nearest), scipy.linalg.block_diag(in_weights, self.head)
        # The Schur complement of `M` on `frame` is the inverse of that block of `M^(-1)`.
        solved = np.linalg.solve(near.matrix, frame)
        inverses, vectors = np.linalg.eigh(frame.T @ solved)
        order = np.argsort(-side / inverses)

        def held(count: int) -> float:
            along_teacher = vectors[: self.width * len(teacher), order[:count]]
            return float(np.linalg.norm(along_teacher, 2) ** 2)

        last = order[bisect.bisect(range(1, len(order)), TEACHER_SHARE, key=held)]
        # An atom is no square-root edge, and roots inside its rim count as part of it.
        at_edge = near.at_edge(edge or near.x, solved @ vectors[:, [last]] / inverses[last])
        return float(law.scale) * side * at_edge.item()

    def _equal(self, law: Law, point: Point) -> _Shift:
        """`_unequal` for unit variances, where `E[D] - x` is `P / ratio`."""
        replaced, added = self.replaced, np.eye(len(self.replaced)) - self.replaced
        identity, ratio = np.eye(self.width), float(law.ratio)
        return _Shift(
            np.kron(point.inverse / ratio, added) - float(point.x) * np.kron(identity, replaced),
            np.kron(point.slope / ratio, added) - np.kron(identity, replaced),
            np.kron(identity, self.known.teacher @ self.known.rows.T),
        )

    def _unequal(self, law: Law, point: Point) -> _Shift:
        """The term `(B G B^T)^(-1) - E[D] (x) replaced`, where `B` are the known rows.

        The bulk's resolvent `G` has the block `(v E[D] - x)^(-1)` on a coordinate of variance `v`.
        A null vector `u` stands for the eigenvector `G B^T (B G B^T)^(-1) u`.
        """
        rows, teacher, variances = self.known.rows, self.known.teacher, self.known.variances
        mean, mean_slope = np.asarray(_mean_and_slope(law, point), np.float64)
        levels, axes = np.linalg.eigh(mean)  # In these axes every block of `G` is diagonal.
        turned = axes.T @ mean_slope @ axes
        resolvents = 1 / (levels[:, None] * variances - float(point.x))
        inverses = np.linalg.inv([rows * each @ rows.T for each in resolvents])
        slopes = np.zeros((self.width, len(rows)) * 2)
        for a, b in zip(*np.triu_indices(self.width)):
            change = resolvents[a] * resolvents[b] * ((a == b) - variances * turned[a, b])
            slopes[a, :, b] = -inverses[a] @ (rows * change @ rows.T) @ inverses[b]
            slopes[b, :, a] = slopes[a, :, b].T
        reads = [teacher * each @ rows.T @ inverse for each, inverse in zip(resolvents, inverses)]
        turn = np.kron(axes, np.eye(len(rows)))
        return _Shift(
            turn @ scipy.linalg.block_diag(*inverses) @ turn.T - np.kron(mean, self.replaced),
            turn @ slopes.reshape(turn.shape) @ turn.T - np.kron(mean_slope, self.replaced),
            np.kron(axes, np.eye(len(teacher))) @ scipy.linalg.block_diag(*reads) @ turn.T,
            # Between two groups of variances, `B G B^T` can pass through a singular matrix.
            poles=-int(np.sum(np.linalg.eigvalsh(inverses) < 0)),
        )


@jax.jit
def _mean_and_slope(law: Law, point: Point) -> tuple[Array, Array]:
    return jax.jvp(lambda inverse: mean_block(law, inverse), (point.inverse,), (point.slope,))
