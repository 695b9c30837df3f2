"""One run of an evolution, brought back to a step, and the samples whose Hessian is wanted."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.paged_rows import PagedRows
from .._core.parameters import as_real, from_real, split_parameters
from .._core.random import generator_of
from ..task import Evolution, Task
from ..task.gaussian.batches import sample_loss
from ..task.gaussian.data import Frame
from ..task.gaussian.matrix import DenseMatrix, LazyMatrix, Side
from ..task.gaussian.samples import GaussianSamples, Reused
from ..task.sources import RunProblem
from ..task.task import Instance
from ..task.training import Training
from .blocks import Loss, WithHead
from .inputs import outside
from .theory.determinant import Revealed
from .variances import Isolated, split_variances

Matrix = DenseMatrix | LazyMatrix


class SampleLoss(eqx.Module):
    """A task's loss of a flat real head, `h`, and `z` followed by the label's noise if any."""

    task: Task
    fixed: PyTree
    like: PyTree

    def __call__(self, head: Float[Array, " p"], h: Array, labels: Array) -> Array:
        parameters = from_real(ravel_pytree(as_real(self.like))[1](head), self.like)
        z, noise = labels[: self.task.data.k], labels[self.task.data.k :]
        return sample_loss(self.task, self.fixed, parameters, h, z, noise)


class Samples(eqx.Module):
    """All that defines a Hessian apart from the inputs themselves. Copies lie side by side.

    Attributes:
        labels: What the loss reads from each sample besides `h`.
        teacher: The teacher's orthonormal rows, in the user's coordinates.
        scales: The standard deviation of each coordinate in the bulk.
    """

    loss: Loss
    head: Float[ArrayLike, " p"]
    h: Float[ArrayLike, "n m"]
    labels: Float[ArrayLike, "n labels"]
    teacher: Float[ArrayLike, "k d"]
    scales: Float[ArrayLike, " d"]
    isolated: Isolated

    @property
    def size(self) -> int:
        """The number of parameters."""
        return np.shape(self.h)[1] * np.size(self.scales) + np.size(self.head)

    def scaled(self, rows: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """`rows` times the square root of the inputs' covariance."""
        return self.isolated.times(rows, 0.5) * self.scales

    def without_signal(self) -> "Samples":
        """The same blocks, with the head held fixed and no isolated variance."""
        loss, head = WithHead(self.loss, self.head), np.asarray(self.head)[:0]
        none = Isolated(*(np.asarray(part)[:0] for part in self.isolated))
        return Samples(loss, head, self.h, self.labels, self.teacher, self.scales, none)


class Run(NamedTuple):
    """One run at one step.

    Attributes:
        weights: `W` of all copies, in white coordinates.
        data: The samples that were trained on, or `None` if the Hessian is that of fresh ones.
    """

    problem: RunProblem
    weights: Float[np.ndarray, "m d"]
    head: PyTree
    data: GaussianSamples | None

    @classmethod
    def of(cls, evolution: Evolution, run: int, step: int, trained: bool) -> "Run":
        """Replay a run, and keep its samples if the Hessian is that of the `trained` ones."""
        process, state = evolution.replay(run, step)
        if isinstance(process, Training):
            problem = process.problem(state.instance)
            weights, head = problem.white(process.scored(state))
            return cls(problem, np.asarray(weights), head, state.held if trained else None)
        if trained:
            raise ValueError(
                f"{type(evolution.method).__name__} keeps no samples, so it gives the Hessian of "
                'fresh ones only. Use samples="fresh", or evolve with hf.Limit().'
            )
        task, frame = evolution.task, evolution.teacher(run).frame(evolution.task.dimension)
        parameters, rebuild = split_parameters(evolution.model(run, step), task.trainable)
        weights, head = task.data.reader.split(parameters)
        frame, root = frame.astype(weights.dtype), jnp.eye(task.data.k, dtype=weights.dtype)
        instance = Instance(rebuild.arrays, Frame(frame, frame, root))
        return cls(RunProblem(task, instance, 1), np.asarray(weights), head, None)

    @property
    def ratio(self) -> float:
        """`n/d`."""
        return self.problem.samples / self.weights.shape[1]

    @property
    def variances(self) -> Float[np.ndarray, " d"]:
        """Of the coordinates of all copies, without the isolated ones."""
        return self._split_variances()[0]

    @property
    def isolated(self) -> Isolated:
        """The variances that stand alone."""
        return Isolated(*(np.asarray(x, self.weights.dtype) for x in self._split_variances()[1]))

    @property
    def unequal(self) -> Float[np.ndarray, " d"] | None:
        """The variances over their mean, or `None` if they are equal."""
        variances = self.variances
        return variances / variances.mean() if np.ptp(variances) else None

    @property
    def teacher(self) -> Float[np.ndarray, "k d"]:
        """The teacher's orthonormal rows over all copies, in the user's coordinates."""
        copies = self.problem.copies
        return np.tile(np.asarray(self.problem.instance.frame.rows), copies) / copies**0.5

    @property
    def flat_head(self) -> Float[np.ndarray, " p"]:
        """The real parameters outside `W`."""
        leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(as_real(self.head))]
        return np.concatenate([np.zeros(0), *leaves]).astype(self.weights.dtype)

    def on_matrix(self, key: PRNGKeyArray, products: int) -> tuple[Samples, Matrix]:
        """The training samples, or new ones, and their inputs, ready for that many products."""
        data = self.data or self.fresh_data(key, products)
        matrix = _without_room(data.matrix)
        h, matrix = _preactivations(matrix, jax.device_put(self.weights))
        return self._samples(np.asarray(h).T, np.vstack([data.z, data.noise]).T), matrix

    def fresh_data(self, key: PRNGKeyArray, products: int) -> GaussianSamples:
        """New samples, whose inputs are held whole if that is cheaper than revealing them."""
        return _draw(Reused(self.is_cheaper_whole(products)), self.problem, key)

    def is_cheaper_whole(self, products: int) -> bool:
        """Whether all inputs take less room than what that many products would reveal of them."""
        (width, columns), rows = self.weights.shape, self.problem.samples
        return rows * columns <= 2 * (rows + columns) * width * products

    def fresh_axes(self) -> int:
        """The number of standard normals that describe one fresh sample."""
        return len(self._span()) + self.problem.task.data.noisy

    def on_nodes(self, nodes: Float[np.ndarray, "n axes"]) -> tuple[Samples, Revealed]:
        """Fresh samples, of which only the coordinates that the loss reads exist."""
        right, k = self._span(), self.problem.task.data.k
        images, noise = np.split(nodes.astype(self.weights.dtype), [len(right)], axis=1)
        z = images[:, :k] @ np.asarray(self.problem.instance.frame.root).T
        samples = self._samples(images @ (right @ self.weights.T), np.hstack([z, noise]))
        return samples, self._revealed(right, images, images.T[:0])

    def has_history(self) -> bool:
        """Whether the directions that training revealed are known. A dense matrix forgets them."""
        return self.data is None or isinstance(self.data.matrix, LazyMatrix)

    def directions(self) -> int:
        """A bound on the rows of `R` and `L` together, where they are known."""
        start, isolated = (
            self.problem.task.data.k + len(self.weights),
            np.size(self.isolated.factors),
        )
        if self.data is None or isinstance(self.data.matrix, DenseMatrix):
            return start + isolated
        # Each step adds an iterate and a gradient to `R`, and a slope to `L`.
        return 3 * int(self.data.matrix.columns.basis.written) - 2 * start + isolated

    def history(self, key: PRNGKeyArray) -> tuple[Samples, Revealed]:
        """The training samples with all that was revealed of them, and of `X` along `L X`."""
        assert self.data is not None and isinstance(self.data.matrix, LazyMatrix)
        right, images = _live(self.data.matrix.columns)
        # The last slopes have not moved the weights, so what they revealed can be forgotten.
        left, gradients = _live(self.data.matrix.rows, forget=len(self.weights))
        new = outside(np.vstack([gradients, self.isolated.directions]), right)
        # Along `L` the products with the new directions are known. The rest is new noise.
        noise = generator_of(key).standard_normal((len(new), images.shape[1]), np.float32)
        revealed = noise + (new @ gradients.T - noise @ left.T) @ left
        samples = self._samples(
            (self.weights @ right.T @ images).T, np.vstack([self.data.z, self.data.noise]).T
        )
        right, images = np.vstack([right, new]), np.vstack([images, revealed])
        return samples, self._revealed(right, images.T, left)

    def _split_variances(self) -> tuple[np.ndarray, Isolated]:
        given, copies = self.problem.task.data.variances, self.problem.copies
        given = np.ones(self.weights.shape[1] // copies) if given is None else given
        return split_variances(np.asarray(given, np.float64), copies)

    def _revealed(self, right: np.ndarray, images: np.ndarray, left: np.ndarray) -> Revealed:
        setting = self.teacher, self.weights, self.unequal, self.isolated
        return Revealed(right, images, left, *setting)

    def _span(self) -> np.ndarray:
        """Orthonormal rows for the signal of fresh samples, the teacher's first."""
        basis = np.tile(np.asarray(self.problem.instance.frame.basis), self.problem.copies)
        basis /= self.problem.copies**0.5
        others = np.vstack([self.weights, self.isolated.directions])
        return np.vstack([basis, outside(others, basis)])

    def _samples(self, h: np.ndarray, labels: np.ndarray) -> Samples:
        task, scales = self.problem.task, np.sqrt(self.variances).astype(h.dtype)
        assert isinstance(task, Task)
        loss = SampleLoss(task, self.problem.instance.fixed, self.head)
        return Samples(loss, self.flat_head, h, labels, self.teacher, scales, self.isolated)


def as_dense(matrix: Matrix) -> DenseMatrix:
    """`LazyMatrix.whole` in NumPy, which skips the empty rows and compiles nothing."""
    if isinstance(matrix, DenseMatrix):
        return matrix
    (right, on_right), (left, on_left) = _live(matrix.columns), _live(matrix.rows)
    shape = on_right.shape[1], right.shape[1]
    entries = generator_of(matrix.key).standard_normal(shape, np.float32).astype(right.dtype)
    entries += left.T @ (on_left - left @ entries)
    entries += (on_right.T - entries @ right.T) @ right
    return DenseMatrix(jax.device_put(entries))


def _live(side: Side, forget: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a side's basis that are in use, without the last `forget`, and their images."""
    basis, images = (np.concatenate(jax.device_get(part.pages)) for part in side)
    rows = np.flatnonzero(basis[: int(side.basis.written) - forget].any(1))
    return basis[rows], images[rows]


def _without_room(matrix: Matrix) -> Matrix:
    """A run stopped early leaves empty rows, which every product would read. Keep a power of two
    of the rows, so that nearby steps share their compiled code."""
    if isinstance(matrix, DenseMatrix):
        return matrix

    def trim(paged: PagedRows) -> PagedRows:
        kept = 2 ** int(paged.written).bit_length()
        rows = np.concatenate(jax.device_get(paged.pages))[:kept]
        return PagedRows((jax.device_put(rows),), paged.written)

    columns, rows = (Side(*map(trim, side)) for side in (matrix.columns, matrix.rows))
    return LazyMatrix(columns, rows, matrix.key)


@eqx.filter_jit
def _draw(source: Reused, problem: RunProblem, key: PRNGKeyArray) -> GaussianSamples:
    return source.begin(problem, key)


@eqx.filter_jit
def _preactivations(matrix: Matrix, weights: Array) -> tuple[Array, Matrix]:
    return matrix.grown(1, len(weights)).right(weights)
