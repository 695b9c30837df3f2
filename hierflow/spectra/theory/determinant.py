"""Outliers of a Hessian whose blocks were trained on its own inputs: the bordered determinant.

Training sees the white inputs `X` only along orthonormal rows `R` on the right and `L` on the left,
and `X` is still Gaussian outside them. With `A = X R^T`, `D = T (I + S T)^(-1)` for each sample,
and `R` extended to contain `L X`, the outliers are the roots of

    det [[A^T D A / n - x I,      A^T D L^T / sqrt(n)],
         [L D A / sqrt(n),        L D L^T - S^(-1) (x) I]],

bordered by the head as in `schur`. Outside the bulk the last block is definite, so it is
eliminated, which leaves a matrix `M(x)` that falls with `x`. Fresh samples have no `L`.
In a gap between bands that block can be singular, so there the whole matrix is kept.
"""

import bisect
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Array, ArrayLike, Float

from ..inputs import outside
from ..spectrum import Eigenvalues
from ..variances import Isolated
from .equation import Law, mean_block
from .real_axis import Point
from .sampled_bulk import BulkEdge, point_outside
from .schur import Probe, make_signal, moments, slope_along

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
        right: `R`. It spans the teacher, every iterate, `L X` and the isolated variances.
        images: `X R^T`.
        left: `L`. It spans the past slopes of the loss in `h`.
        teacher: Orthonormal rows in the user's coordinates, along which alignment is measured.
        weights: `W`, in white coordinates.
        variances: Of the bulk's coordinates, with mean one, or `None` if they are equal.
    """

    right: Float[np.ndarray, "r d"]
    images: Float[np.ndarray, "n r"]
    left: Float[np.ndarray, "l n"]
    teacher: Float[np.ndarray, "k d"]
    weights: Float[np.ndarray, "m d"]
    variances: Float[np.ndarray, " d"] | None
    isolated: Isolated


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


class OutlierEquation:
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
        self.isolated = revealed.isolated
        on_left = np.arange(coordinates.shape[1]) >= len(self.right)
        self.on_left = np.append(np.tile(on_left, self.width), np.zeros(len(head_hessian), bool))

    def margin(self, law: Law, end: BulkEdge) -> float:
        """The equation's sign at the edge: positive if an outlier aligned with the teacher exists.

        `M(edge)` is reduced to the teacher's directions, those of `W` and of isolated variances,
        and the head. Its eigenvalues pass through zero linearly as outliers detach. Counted
        outwards, the margin is the one down to which the eigenvectors hold `TEACHER_SHARE` of a
        teacher's direction.
        """
        near, (frame, taught) = self._equation(law, end.nearest), self._core()
        # The Schur complement of `M` on `frame` is the inverse of that block of `M^(-1)`.
        solved = np.linalg.solve(near.value, frame)
        inverses, vectors = np.linalg.eigh(frame.T @ solved)
        order = np.argsort(-end.side / inverses)

        def held(count: int) -> float:
            return np.linalg.norm(vectors[:taught, order[:count]], 2) ** 2

        last = order[bisect.bisect(range(1, len(order)), TEACHER_SHARE, key=held)]
        slope = self._slope(law, near, solved @ vectors[:, [last]] / inverses[last])[0, 0]
        # `M` goes as a square root up to the edge, so its change is twice the linear one.
        at_edge = 1 / inverses[last] + 2 * (end.edge - float(near.point.x)) * slope
        return float(law.scale) * end.side * float(at_edge)

    def _core(self) -> tuple[np.ndarray, int]:
        """Orthonormal columns for what `margin` keeps, the teacher's first, and their number."""
        white = np.asarray(self.isolated.times(self.teacher, 0.5))
        white = white if self.variances is None else white * self.variances**0.5
        teacher = scipy.linalg.orth(self.right @ white.T).T
        others = np.vstack([self.weights, self.isolated.directions])
        parts = teacher, outside(others @ self.right.T, teacher)
        in_weights = np.hstack([np.kron(np.eye(self.width), part.T) for part in parts])
        head = np.eye(len(self.signal.head_hessian))
        return scipy.linalg.block_diag(in_weights, head), self.width * len(teacher)

    def outliers(self, law: Law, end: BulkEdge) -> Eigenvalues:
        """All roots further from the edge than its fluctuation.

        The signs of `M` there count them. `M` is then computed on a ladder of points that reaches
        the last, and one Rayleigh-Ritz step on the trial eigenvectors of all points gives every
        root at once, multiple ones included.
        """
        rungs: list[_Rung] = []
        distance, count = end.fluctuation, 0
        while True:
            found = self._equation(law, point_outside(law, end, distance))
            inward, vectors = np.linalg.eigh(-end.side * found.value)
            count = count or int(np.sum(inward < 0))
            if not count:
                return Eigenvalues()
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
        return Eigenvalues(float(law.scale) * values[outermost], alignments[outermost])

    def probe(self, law: Law, point: Point) -> Probe:
        """The whole matrix, in a form that falls with `x` in any gap, for `find_roots`.

        Multiplied by `S = P^(-1)` on both sides, the block on `L` becomes `-L (P + T)^(-1) L^T`.
        The whole matrix is then a constant, less `x` on `R`, less a square of `(P + T)^(-1)`.
        """
        whole, on_left = moments(law, self.signal, point), np.ix_(self.on_left, self.on_left)
        inverse, slope = (np.asarray(part, np.float64) for part in (point.inverse, point.slope))
        for order, (own, shift) in enumerate(zip((inverse, slope), self._shift(law, point)[0])):
            whole[order][on_left] -= self._for_left(own)
            whole[order][np.ix_(~self.on_left, ~self.on_left)] += shift
        stieltjes = np.linalg.inv(inverse)
        factor, change = np.eye(len(self.on_left)), np.zeros_like(whole[0])
        factor[on_left] = self._for_left(stieltjes)
        change[on_left] = self._for_left(-stieltjes @ slope @ stieltjes)
        cross = change @ whole[0] @ factor
        sizes, axes = np.linalg.eigh(factor @ whole[1] @ factor + cross + cross.T)
        # The slope is negative definite in exact arithmetic, and rounding must not change that.
        sizes = np.minimum(sizes, law.eps * sizes[0])
        return Probe(point, factor @ whole[0] @ factor, axes * sizes @ axes.T)

    def alignment(self, law: Law, point: Point, vector: np.ndarray) -> float:
        """That of the eigenvector for which `probe` has this null vector, scaled as by `newton`."""
        return float(np.sum((self._shift(law, point)[1] @ vector[~self.on_left]) ** 2))

    def _for_left(self, matrix: ArrayLike) -> np.ndarray:
        """An `m x m` matrix, repeated for each row of `L`."""
        return np.kron(matrix, np.eye(self.on_left.sum() // self.width))

    def _equation(self, law: Law, point: Point) -> _Equation:
        left, kept = self.on_left, ~self.on_left
        whole = moments(law, self.signal, point, slope=False)[0]
        corner = whole[left][:, left] - self._for_left(point.inverse)
        response = np.linalg.solve(corner, whole[left][:, kept])
        (shift, shift_slope), readout = self._shift(law, point)
        value = whole[kept][:, kept] - whole[kept][:, left] @ response + shift
        return _Equation(point, value, response, shift_slope, readout)

    def _slope(self, law: Law, at: _Equation, directions: np.ndarray) -> np.ndarray:
        """`directions^T M' directions`."""
        whole = np.zeros((len(self.on_left), directions.shape[1]))
        whole[~self.on_left] = directions
        whole[self.on_left] = on_left = -at.response @ directions
        corner = self._for_left(at.point.slope)
        slope = slope_along(law, self.signal, at.point, whole) - on_left.T @ corner @ on_left
        return slope + directions.T @ at.shift_slope @ directions

    def _shift(self, law: Law, point: Point) -> tuple[np.ndarray, np.ndarray]:
        """The term `-x I` on `R` and the head with its derivative, and the map to the teacher part.

        In white coordinates an eigenvector `u` solves `H u = x u / v`. So a direction whose
        variance is `f` times the bulk's `v` adds `x (1 - 1/f) / v` to the bulk's term.
        """
        directions, factors = map(np.asarray, self.isolated)
        teacher, x = np.asarray(self.isolated.times(self.teacher, -0.5)), float(point.x)
        if self.variances is None:
            identity, bulk = np.eye(self.width * len(self.right)), np.ones(len(factors))
            shift = np.stack([-x * identity, -identity])
            readout = np.kron(np.eye(self.width), teacher @ self.right.T)
        else:
            bulk = directions**2 @ self.variances
            shift, readout = self._unequal_shift(law, point, teacher, self.variances)
        on_right = self.right @ directions.T
        added = np.kron(np.eye(self.width), on_right * ((1 - 1 / factors) / bulk) @ on_right.T)
        head = np.eye(len(self.signal.head_hessian))
        value = scipy.linalg.block_diag(shift[0] + x * added, -x * head)
        slope = scipy.linalg.block_diag(shift[1] + added, -head)
        return np.stack([value, slope]), np.pad(readout, ((0, 0), (0, len(head))))

    def _unequal_shift(
        self, law: Law, point: Point, teacher: np.ndarray, variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The bulk's part of `_shift`, on `R`, for unequal variances `v`.

        The term is `(R F R^T)^(-1) - E[D] (x) I`, where `F` has the block `v (v E[D] - x)^(-1)` on
        each coordinate. A null vector `u` stands for the eigenvector
        `v^(-1/2) F R^T (R F R^T)^(-1) u`.
        """
        right, rank, rows = self.right, len(self.right), range(self.width)
        mean, mean_slope = np.asarray(_mean_and_slope(law, point), np.float64)
        levels, axes = np.linalg.eigh(mean)  # In these axes every block of `F` is diagonal.
        turned = axes.T @ mean_slope @ axes
        resolvents = 1 / (levels[:, None] * variances - float(point.x))
        inverses = [np.linalg.inv(right * (variances * each) @ right.T) for each in resolvents]

        def slope(a: int, b: int) -> np.ndarray:
            change = resolvents[a] * resolvents[b] * ((a == b) - variances * turned[a, b])
            return -inverses[a] @ (right * (variances * change) @ right.T) @ inverses[b]

        upper = {(a, b): slope(a, b) for a in rows for b in rows if a <= b}
        slopes = np.block([[upper[a, b] if a <= b else upper[b, a].T for b in rows] for a in rows])
        reads = [teacher * (variances**0.5 * each) @ right.T for each in resolvents]
        readout = scipy.linalg.block_diag(*map(np.matmul, reads, inverses))
        turn = np.kron(axes, np.eye(rank))
        shift = turn @ np.stack([scipy.linalg.block_diag(*inverses), slopes]) @ turn.T
        readout = np.kron(axes, np.eye(len(teacher))) @ readout @ turn.T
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
