"""Outliers of a Hessian whose blocks were trained on its own inputs: the bordered determinant.

Training sees the white inputs `X` only along orthonormal rows `R` on the right and `L` on the left,
and `X` is still Gaussian outside them. With `A = X R^T`, `D = T (I + S T)^(-1)` for each sample,
and `R` extended to contain `L X`, the outliers are the roots of

    det [[A^T D A / n - x I,      A^T D L^T / sqrt(n)],
         [L D A / sqrt(n),        L D L^T - S^(-1) (x) I]],

bordered by the head as in `schur`. Outside the bulk the last block is definite, so it is
eliminated, which leaves a matrix `M(x)` that falls with `x`. Fresh samples have no `L`.
"""

import bisect
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

from ..inputs import outside
from .equation import Law, mean_block
from .real_axis import Point
from .sampled_bulk import End, point_outside
from .schur import make_signal, moments, slope_along

TEACHER_SHARE = 0.25
"""At the edge, an outlier is aligned if this share of its signal lies along the teacher. Without
such a bar, every outlier along a row of `W` would count, however slight that row's overlap."""
_RUNG = 6.0
"""Each point at which `M` is computed lies this many times further from the edge than the last,
unless no root is near that."""
_REACHED = 0.3
"""The ladder ends once no root is further from its last point than this share of the way there."""
_SPARE = 4
"""Directions kept at each point beyond one for each root."""


class Revealed(NamedTuple):
    """What is known of the white inputs `X`, `(n, d)`, on which the blocks may depend.

    Attributes:
        right: `R`. It spans the teacher, every iterate and `L X`.
        images: `X R^T`.
        left: `L`. It spans the past slopes of the loss in `h`.
        teacher: Orthonormal rows in the user's coordinates, along which alignment is measured.
        weights: `W`, in white coordinates.
        variances: Of the user's coordinates, with mean one, or `None` if they are equal.
    """

    right: Float[np.ndarray, "r d"]
    images: Float[np.ndarray, "n r"]
    left: Float[np.ndarray, "l n"]
    teacher: Float[np.ndarray, "k d"]
    weights: Float[np.ndarray, "m d"]
    variances: Float[np.ndarray, " d"] | None


class Roots(NamedTuple):
    """The eigenvalues beyond one edge, the outermost first, and their teacher alignments."""

    values: Float[np.ndarray, " count"]
    alignments: Float[np.ndarray, " count"]


class _Equation(NamedTuple):
    """`M` at one point.

    Attributes:
        response: Maps a vector on `R` and the head to minus its eliminated part on `L`.
        shift_slope: The derivative of the term that stands for `-x I`.
        readout: Maps a null vector to the teacher part of its eigenvector.
    """

    point: Point
    value: np.ndarray
    response: np.ndarray
    shift_slope: np.ndarray
    readout: np.ndarray


class _Rung(NamedTuple):
    """`M` at `x`, and the directions nearest to being null there, scaled so that `M' = -I`."""

    x: float
    value: np.ndarray
    directions: np.ndarray
    along_teacher: np.ndarray


class Bordered:
    """`M(x)` for one set of samples. One point costs `n m^2 (r + l)^2`."""

    def __init__(
        self,
        blocks: Float[np.ndarray, "n m m"],
        mixed: Float[np.ndarray, "n p m"],
        head_hessian: Float[np.ndarray, "p p"],
        revealed: Revealed,
    ) -> None:
        count, self.width = blocks.shape[:2]
        coordinates = np.vstack([revealed.images.T, count**0.5 * revealed.left]).T
        self.signal = make_signal(
            blocks, np.full(count, 1 / count), coordinates, mixed, head_hessian
        )
        self.right, self.teacher = revealed.right.astype(np.float64), revealed.teacher
        self.weights, self.variances = revealed.weights, revealed.variances
        on_left = np.arange(coordinates.shape[1]) >= len(self.right)
        self.on_left = np.append(np.tile(on_left, self.width), np.zeros(len(head_hessian), bool))

    def margin(self, law: Law, end: End) -> float:
        """The equation's sign at the edge: positive if an outlier aligned with the teacher exists.

        `M(edge)` is reduced to the teacher's directions, those of `W`, and the head. Its
        eigenvalues pass through zero linearly as outliers detach. Counted outwards, the margin is
        the one down to which the eigenvectors hold `TEACHER_SHARE` of a teacher's direction.
        """
        near, (frame, taught) = self._equation(law, end.nearest), self._core()
        solved = np.linalg.solve(near.value, frame)
        inverses, vectors = np.linalg.eigh(frame.T @ solved)
        order = np.argsort(-end.side / inverses)
        held = lambda count: np.linalg.norm(vectors[:taught, order[:count]], 2) ** 2
        last = order[bisect.bisect(range(1, len(order)), TEACHER_SHARE, key=held)]
        slope = self._slope(law, near, solved @ vectors[:, [last]] / inverses[last])[0, 0]
        # `M` goes as a square root up to the edge, so its change is twice the linear one.
        at_edge = 1 / inverses[last] + 2 * (end.edge - float(near.point.x)) * slope
        return float(law.scale) * end.side * float(at_edge)

    def _core(self) -> tuple[np.ndarray, int]:
        """Orthonormal columns for what `margin` keeps, the teacher's first, and their number."""
        white = self.teacher if self.variances is None else self.teacher * self.variances**0.5
        teacher = scipy.linalg.orth(self.right @ white.T).T
        parts = teacher, outside(self.weights @ self.right.T, teacher)
        in_weights = np.hstack([np.kron(np.eye(self.width), part.T) for part in parts])
        head = np.eye(len(self.signal.head_hessian))
        return scipy.linalg.block_diag(in_weights, head), self.width * len(teacher)

    def roots(self, law: Law, end: End) -> Roots:
        """All roots further from the edge than its fluctuation.

        The signs of `M` there count them. `M` is then computed on a ladder of points that reaches
        the last, and one Rayleigh-Ritz step on the trial eigenvectors of all points gives every
        root at once, multiple ones included.
        """
        rungs: list[_Rung] = []
        distance, count = end.fluctuation, 0
        while True:
            x = end.edge + end.side * distance
            found = self._equation(law, point_outside(law, end.side, x))
            inward, vectors = np.linalg.eigh(-end.side * found.value)
            count = count or int(np.sum(inward < 0))
            if not count:
                return Roots(*np.zeros((2, 0)))
            vectors = vectors[:, : count + _SPARE]
            outward = np.diag(-inward[: count + _SPARE])
            steps, mixing = scipy.linalg.eigh(outward, -self._slope(law, found, vectors))
            directions = vectors @ mixing
            rungs.append(
                _Rung(float(found.point.x), found.value, directions, found.readout @ directions)
            )
            ahead = distance + steps[steps > _REACHED * distance]  # By Newton's method.
            if not ahead.size:
                break
            distance = float(np.clip(_RUNG * distance, ahead[0], 2 * ahead[-1]))
        values, alignments = _rayleigh_ritz(rungs, law.resolution)
        outermost = np.argsort(-end.side * values)[:count]
        return Roots(float(law.scale) * values[outermost], alignments[outermost])

    def _equation(self, law: Law, point: Point) -> _Equation:
        left, kept = self.on_left, ~self.on_left
        whole = moments(law, self.signal, point, slope=False)[0]
        corner = whole[left][:, left] - np.kron(point.inverse, np.eye(left.sum() // self.width))
        response = np.linalg.solve(corner, whole[left][:, kept])
        (shift, shift_slope), readout = self._shift(law, point)
        head = np.eye(len(self.signal.head_hessian))
        value = whole[kept][:, kept] - whole[kept][:, left] @ response
        value += scipy.linalg.block_diag(shift, -float(point.x) * head)
        shift_slope = scipy.linalg.block_diag(shift_slope, -head)
        readout = np.pad(readout, ((0, 0), (0, len(head))))
        return _Equation(point, value, response, shift_slope, readout)

    def _slope(self, law: Law, at: _Equation, directions: np.ndarray) -> np.ndarray:
        """`directions^T M' directions`."""
        whole = np.zeros((len(self.on_left), directions.shape[1]))
        whole[~self.on_left] = directions
        whole[self.on_left] = on_left = -at.response @ directions
        corner = np.kron(at.point.slope, np.eye(len(on_left) // self.width))
        slope = slope_along(law, self.signal, at.point, whole) - on_left.T @ corner @ on_left
        return slope + directions.T @ at.shift_slope @ directions

    def _shift(self, law: Law, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The term `-x I` on `R` with its derivative, and the map to the teacher part.

        With unequal variances `v` the term is `(R F R^T)^(-1) - E[D] (x) I`, where `F` has the
        block `v (v E[D] - x)^(-1)` on each coordinate, and a null vector `u` stands for the
        eigenvector `v^(-1/2) F R^T (R F R^T)^(-1) u`.
        """
        right, x, rank = self.right, float(point.x), len(self.right)
        if self.variances is None:
            identity = np.eye(self.width * rank)
            readout = np.kron(np.eye(self.width), self.teacher @ right.T)
            return np.stack([-x * identity, -identity]), readout
        variances, rows = self.variances, range(self.width)
        mean, mean_slope = np.asarray(_mean_and_slope(law, point), np.float64)
        levels, axes = np.linalg.eigh(mean)  # In these axes every block of `F` is diagonal.
        turned = axes.T @ mean_slope @ axes
        resolvents = 1 / (levels[:, None] * variances - x)
        on_right = lambda rows, diagonal: rows * diagonal @ right.T
        inverses = [np.linalg.inv(on_right(right, variances * each)) for each in resolvents]

        def slope(a: int, b: int) -> np.ndarray:
            change = resolvents[a] * resolvents[b] * ((a == b) - variances * turned[a, b])
            return -inverses[a] @ on_right(right, variances * change) @ inverses[b]

        upper = {(a, b): slope(a, b) for a in rows for b in rows if a <= b}
        slopes = np.block([[upper[a, b] if a <= b else upper[b, a].T for b in rows] for a in rows])
        reads = [on_right(self.teacher, variances**0.5 * each) for each in resolvents]
        readout = scipy.linalg.block_diag(*map(np.matmul, reads, inverses))
        turn = np.kron(axes, np.eye(rank))
        shift = turn @ np.stack([scipy.linalg.block_diag(*inverses), slopes]) @ turn.T
        readout = np.kron(axes, np.eye(len(self.teacher))) @ readout @ turn.T
        return shift - np.kron([mean, mean_slope], np.eye(rank)), readout


@jax.jit
def _mean_and_slope(law: Law, point: Point) -> tuple[Array, Array]:
    return jax.jvp(lambda inverse: mean_block(law, inverse), (point.inverse,), (point.slope,))


def _rayleigh_ritz(rungs: list[_Rung], cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Ritz values and teacher alignments on the span of every rung's trial eigenvectors.

    A direction `u` at `x` extends into the bulk as a vector `U` with `(H - x) U = M(x) u`. So the
    inner product of two such vectors is minus the divided difference of `M`, and `H` is known on
    their span without forming any of them.
    """

    def entries(a: _Rung, b: _Rung) -> np.ndarray:
        values = a.directions.T @ np.stack([a.value, b.value]) @ b.directions
        gram = np.eye(values.shape[1]) if a is b else (values[0] - values[1]) / (b.x - a.x)
        return np.stack([gram, (values.sum(0) + (a.x + b.x) * gram) / 2])

    gram, hessian = np.block([[entries(one, other) for other in rungs] for one in rungs])
    sizes, axes = np.linalg.eigh(gram)
    # The negative eigenvalues of a Gram matrix are rounding, and so are the positive ones as small.
    independent = sizes > max(cutoff, -10 * sizes[0])
    basis = axes[:, independent] / sizes[independent] ** 0.5
    values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
    along_teacher = np.hstack([rung.along_teacher for rung in rungs]) @ basis @ vectors
    return values, np.sum(along_teacher**2, axis=0)
