"""One run of an evolution, brought back to a step, and the samples whose Hessian is wanted."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.ledger import Ledger
from .._core.parameters import as_real, from_real, split_parameters
from ..task import Evolution, Task
from ..task.engine import Training
from ..task.gaussian_sources import DataSet, Reused
from ..task.matrix import DenseMatrix, LazyMatrix, Side
from ..task.sources import Scene
from ..task.task import Instance
from .blocks import Loss, WithHead
from .inputs import outside
from .theory.determinant import Revealed

Matrix = DenseMatrix | LazyMatrix


class SampleLoss(eqx.Module):
    """A task's loss of a flat real head, `h`, and `z` followed by the label's noise if any."""

    task: Task
    fixed: PyTree
    like: PyTree

    def __call__(self, head: Float[Array, " p"], h: Array, labels: Array) -> Array:
        parameters = from_real(ravel_pytree(as_real(self.like))[1](head), self.like)
        z, noise = labels[: self.task.k], labels[self.task.k :]
        return self.task.sample_loss(self.fixed, parameters, h, z, noise)


class Samples(eqx.Module):
    """All that defines a Hessian apart from the inputs themselves. Copies lie side by side.

    Attributes:
        labels: What the loss reads from each sample besides `h`.
        teacher: The teacher's orthonormal rows, in the user's coordinates.
        scales: The standard deviation of each coordinate.
    """

    loss: Loss
    head: Float[ArrayLike, " p"]
    h: Float[ArrayLike, "n m"]
    labels: Float[ArrayLike, "n labels"]
    teacher: Float[ArrayLike, "k d"]
    scales: Float[ArrayLike, " d"]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return np.shape(self.h)[1] * np.size(self.scales) + np.size(self.head)

    def without_head(self) -> "Samples":
        """The same samples with the head held fixed, so that only `W` is left."""
        loss, head = WithHead(self.loss, self.head), np.asarray(self.head)[:0]
        return Samples(loss, head, self.h, self.labels, self.teacher, self.scales)


class Run(NamedTuple):
    """One run at one step.

    Attributes:
        weights: `W` of all copies, in white coordinates.
        data: The samples that were trained on, or `None` if the Hessian is that of fresh ones.
    """

    scene: Scene
    weights: Float[np.ndarray, "m d"]
    head: PyTree
    data: DataSet | None

    @classmethod
    def of(cls, evolution: Evolution, run: int, step: int, trained: bool) -> "Run":
        """Replay a run, and keep its samples if the Hessian is that of the `trained` ones."""
        process, state = evolution.replay(run, step)
        if isinstance(process, Training):
            scene = process.scene(state.instance)
            weights, head = scene.white(process.scored(state))
            return cls(scene, np.asarray(weights), head, state.held if trained else None)
        if trained:
            raise ValueError(
                f"{type(evolution.method).__name__} keeps no samples, so it gives the Hessian of "
                'fresh ones only. Use samples="fresh", or evolve with hf.Limit().'
            )
        task, frame = evolution.task, evolution.teacher(run).frame(evolution.task.dimension)
        parameters, rebuild = split_parameters(evolution.model(run, step), task.trainable)
        weights, head = task.reader.split(parameters)
        frame, root = frame.astype(weights.dtype), jnp.eye(task.k, dtype=weights.dtype)
        instance = Instance(eqx.filter(rebuild, eqx.is_array), frame, frame, root)
        return cls(Scene(task, instance, 1), np.asarray(weights), head, None)

    @property
    def variances(self) -> Float[np.ndarray, " d"]:
        """Of the coordinates of all copies."""
        given = self.scene.task.data.variances
        if given is None:
            return np.ones(self.weights.shape[1])
        return np.tile(np.asarray(given, np.float64), self.scene.copies)

    @property
    def unequal(self) -> Float[np.ndarray, " d"] | None:
        """The variances over their mean, or `None` if they are equal."""
        variances = self.variances
        return variances / variances.mean() if np.ptp(variances) else None

    @property
    def teacher(self) -> Float[np.ndarray, "k d"]:
        """The teacher's orthonormal rows over all copies, in the user's coordinates."""
        copies = self.scene.copies
        return np.tile(np.asarray(self.scene.instance.frame), copies) / copies**0.5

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

    def fresh_data(self, key: PRNGKeyArray, products: int) -> DataSet:
        """New samples, whose inputs are held whole if that is cheaper than revealing them."""
        (width, columns), rows = self.weights.shape, self.scene.samples
        dense = rows * columns <= 2 * (rows + columns) * width * products
        return _draw(Reused(dense), self.scene, key)

    def fresh_axes(self) -> int:
        """The number of standard normals that describe one fresh sample."""
        return len(self._span()) + self.scene.task.noisy

    def on_nodes(self, nodes: Float[np.ndarray, "n axes"]) -> tuple[Samples, Revealed]:
        """Fresh samples, of which only the coordinates that the loss reads exist."""
        right, k = self._span(), self.scene.task.k
        images, noise = np.split(nodes.astype(self.weights.dtype), [len(right)], axis=1)
        z = images[:, :k] @ np.asarray(self.scene.instance.root).T
        samples = self._samples(images @ (right @ self.weights.T), np.hstack([z, noise]))
        return samples, Revealed(
            right, images, images.T[:0], self.teacher, self.weights, self.unequal
        )

    def has_history(self) -> bool:
        """Whether the directions that training revealed are known. A dense matrix forgets them."""
        return self.data is None or isinstance(self.data.matrix, LazyMatrix)

    def directions(self) -> int:
        """A bound on the rows of `R` and `L` together, where they are known."""
        start = self.scene.task.k + len(self.weights)
        if self.data is None or isinstance(self.data.matrix, DenseMatrix):
            return start
        return 3 * int(self.data.matrix.columns.basis.written) - 2 * start

    def history(self, key: PRNGKeyArray) -> tuple[Samples, Revealed]:
        """The training samples with all that was revealed of them, and of `X` along `L X`."""
        assert self.data is not None and isinstance(self.data.matrix, LazyMatrix)
        right, images = _live(self.data.matrix.columns)
        # The last slopes have not moved the weights, so what they revealed can be forgotten.
        left, gradients = _live(self.data.matrix.rows, forget=len(self.weights))
        new = outside(gradients, right)
        seed = np.asarray(jax.random.key_data(key))
        noise = np.random.default_rng(seed).standard_normal((len(new), images.shape[1]), np.float32)
        revealed = noise + (new @ gradients.T - noise @ left.T) @ left
        samples = self._samples(
            (self.weights @ right.T @ images).T, np.vstack([self.data.z, self.data.noise]).T
        )
        right, images = np.vstack([right, new]), np.vstack([images, revealed])
        return samples, Revealed(right, images.T, left, self.teacher, self.weights, self.unequal)

    def _span(self) -> np.ndarray:
        basis = np.tile(np.asarray(self.scene.instance.basis), self.scene.copies)
        basis /= self.scene.copies**0.5
        return np.vstack([basis, outside(self.weights, basis)])

    def _samples(self, h: np.ndarray, labels: np.ndarray) -> Samples:
        task, scales = self.scene.task, np.sqrt(self.variances).astype(h.dtype)
        assert isinstance(task, Task)
        loss = SampleLoss(task, self.scene.instance.fixed, self.head)
        return Samples(loss, self.flat_head, h, labels, self.teacher, scales)


def _live(side: Side, forget: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a side's basis that are in use, without the last `forget`, and their images."""
    basis, images = (np.concatenate(jax.device_get(ledger.pages)) for ledger in side)
    rows = np.flatnonzero(basis[: int(side.basis.written) - forget].any(1))
    return basis[rows], images[rows]


def _without_room(matrix: Matrix) -> Matrix:
    """A run stopped early leaves empty rows, which every product would read. Keep a power of two
    of the rows, so that nearby steps share their compiled code."""
    if isinstance(matrix, DenseMatrix):
        return matrix

    def trim(ledger: Ledger) -> Ledger:
        rows = np.concatenate(jax.device_get(ledger.pages))[: 1 << int(ledger.written).bit_length()]
        return Ledger((jax.device_put(rows),), ledger.written)

    columns, rows = (Side(*map(trim, side)) for side in (matrix.columns, matrix.rows))
    return LazyMatrix(columns, rows, matrix.key)


@eqx.filter_jit
def _draw(source: Reused, scene: Scene, key: PRNGKeyArray) -> DataSet:
    return source.begin(scene, key)


@eqx.filter_jit
def _preactivations(matrix: Matrix, weights: Array) -> tuple[Array, Matrix]:
    return matrix.grown(1, len(weights)).right(weights)
