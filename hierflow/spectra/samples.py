"""One run of an evolution, brought back to a step, and the samples whose Hessian is wanted."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.parameters import as_real, from_real
from ..task import Evolution, Mixture, Task
from ..task.gaussian.batches import sample_loss
from ..task.gaussian.data import Frame
from ..task.gaussian.matrix import DenseMatrix
from ..task.training import Training
from .blocks import Loss, SampledBlocks, WithHead, sampled_blocks
from .classes import Classes, Eigenbasis
from .history import History, Inputs, host_normals
from .inputs import outside
from .theory.determinant import Revealed
from .variances import Isolated, split_variances


class SampleLoss(eqx.Module):
    """A task's loss of a flat real head, `h`, and labels: `z` and the label's noise, or a class."""

    task: Task
    fixed: PyTree
    like: PyTree

    def __call__(self, head: Float[Array, " p"], h: Array, labels: Array) -> Array:
        parameters = from_real(ravel_pytree(as_real(self.like))[1](head), self.like)
        if isinstance(self.task.data, Mixture):
            z, noise = labels.astype(int), labels[:0]
        else:
            z, noise = labels[: self.task.data.k], labels[self.task.data.k :]
        return sample_loss(self.task, self.fixed, parameters, h, z, noise)


class Samples(NamedTuple):
    """All that defines a Hessian apart from the white inputs. Copies lie side by side.

    Attributes:
        labels: What the loss reads from each sample besides `h`.
        teacher: Orthonormal rows along which alignment is measured, in the user's coordinates.
        scales: The standard deviation of each coordinate in the bulk.
        members: Each input has the offset `members @ means`.
        shrink: The factors of a clip, as `sampled_blocks` gives them.
    """

    loss: Loss
    head: Float[np.ndarray, " p"]
    h: Float[np.ndarray, "n m"]
    labels: Float[np.ndarray, "n labels"]
    teacher: Float[np.ndarray, "k d"]
    scales: Float[np.ndarray, " d"]
    isolated: Isolated
    members: Float[np.ndarray, "n classes"]
    means: Float[np.ndarray, "classes d"]
    shrink: Float[np.ndarray, "n m m"] | None = None

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.h.shape[1] * self.scales.size + self.head.size

    def scaled(self, rows: Float[Array, "m d"]) -> Float[Array, "m d"]:
        """`rows` times the square root of the inputs' covariance."""
        return self.isolated.times(rows, 0.5) * self.scales

    def blocks(self, clip: float | None) -> SampledBlocks:
        return sampled_blocks(self.loss, self.head, self.h, self.labels, clip)

    def without_signal(self) -> "Samples":
        """The same blocks, with the head held fixed, no isolated variance and no offset."""
        return self._replace(
            loss=WithHead(self.loss, self.head),
            head=self.head[:0],
            isolated=Isolated(*(part[:0] for part in self.isolated)),
            means=0 * self.means,
        )


@dataclasses.dataclass(frozen=True)
class Run:
    """One run at one step.

    Attributes:
        fixed: The arrays of the model that are not trained.
        frame: The teacher's, over all copies. A mixture's is empty.
        weights: `W` of all copies, in white coordinates.
        variances: Of the coordinates of all copies, without the `isolated` ones.
        inputs: With `labels`, the samples that were trained on. For fresh ones both are `None`.
    """

    task: Task
    fixed: PyTree
    frame: Frame
    weights: Float[np.ndarray, "m d"]
    head: PyTree
    variances: Float[np.ndarray, " d"]
    isolated: Isolated
    classes: Classes
    inputs: Inputs | None
    labels: Float[np.ndarray, "n labels"] | None

    @classmethod
    def of(cls, evolution: Evolution, run: int, step: int, trained: bool) -> "Run":
        """Replay a run, and keep its samples if the Hessian is that of the `trained` ones."""
        task, (process, state) = evolution.task, evolution.replay(run, step)
        if isinstance(process, Training):
            (fixed, frame), parameters = state.instance, process.scored(state)
        elif trained:
            raise ValueError(
                f"{type(evolution.method).__name__} keeps no samples, so it gives the Hessian of "
                'fresh ones only. Use samples="fresh", or evolve with hf.Limit().'
            )
        else:
            parameters, fixed = task.split(evolution.model(run, step))
            rows = evolution.teacher(run).frame(task.dimension).astype(task.dtype)
            frame = Frame(rows, rows, np.eye(len(rows), dtype=task.dtype))
        weights, head = task.data.reader.split(parameters)
        weights, inputs, labels = np.asarray(weights), None, None
        width, copies = len(weights), weights.shape[1] // task.dimension
        if isinstance(task.data, Mixture):
            eigenbasis = Eigenbasis.of(task.data)
            frame = Frame(weights[:0], weights[:0], weights[:0, :0])
            given, (weights, classes) = eigenbasis.variances, eigenbasis.problem(task.data, weights)
            if trained:
                inputs = eigenbasis.inputs(state.held.training, width)
                labels = np.asarray(state.held.training.classes, weights.dtype)[:, None]
        else:
            given = np.ones(task.dimension) if task.data.variances is None else task.data.variances
            scales = np.sqrt(np.tile(np.asarray(given, np.float64), copies) / copies)
            weights = weights * scales.astype(weights.dtype)
            rows, basis = (np.tile(np.asarray(part), copies) / copies**0.5 for part in frame[:2])
            frame = Frame(rows, basis, np.asarray(frame.root))
            classes = Classes(weights[:0], np.zeros((0, width), weights.dtype), np.zeros(0))
            if trained:
                inputs, labels = state.held.matrix, np.vstack([state.held.z, state.held.noise]).T
                inputs = inputs if isinstance(inputs, DenseMatrix) else History.of(inputs, width)
        variances, isolated = split_variances(np.asarray(given, np.float64), copies)
        isolated = Isolated(*(part.astype(weights.dtype) for part in isolated))
        return cls(task, fixed, frame, weights, head, variances, isolated, classes, inputs, labels)

    @property
    def k(self) -> int:
        """The number of coordinates that the teacher reads."""
        return len(self.frame.rows)

    @property
    def copies(self) -> int:
        return self.weights.shape[1] // self.task.dimension

    @property
    def count(self) -> int:
        """The samples of all copies."""
        return self.copies * self.task.data.samples

    @property
    def ratio(self) -> float:
        """`n/d`."""
        return self.task.data.samples / self.task.dimension

    @property
    def unequal(self) -> Float[np.ndarray, " d"] | None:
        """The variances over their mean, or `None` if they are equal."""
        return self.variances / self.variances.mean() if np.ptp(self.variances) else None

    @property
    def flat_head(self) -> Float[np.ndarray, " p"]:
        """The real parameters outside `W`."""
        leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(as_real(self.head))]
        return np.concatenate([np.zeros(0), *leaves]).astype(self.weights.dtype)

    def on_inputs(self, key: PRNGKeyArray) -> tuple[Samples, Inputs]:
        """The training samples, or as many new ones, and their white inputs."""
        if self.inputs is None or self.labels is None:
            input_key, label_key = jax.random.split(key)
            new = History.fresh(self._span(), self.count, input_key)
            shape = self.count, self.fresh_axes() - len(new.right)
            nodes = np.hstack([new.images.T, host_normals(label_key, shape, new.right.dtype)])
            return self.on_nodes(nodes), new
        if isinstance(self.inputs, DenseMatrix):
            h = np.asarray(self.inputs.entries) @ self.weights.T
        else:
            h = self.inputs.images.T @ (self.inputs.right @ self.weights.T)
        return self._samples(h, self.labels), self.inputs

    def is_cheaper_whole(self, products: int) -> bool:
        """Whether all inputs take less room than what that many products would reveal of them."""
        width, columns = self.weights.shape
        return self.count * columns <= 2 * (self.count + columns) * width * products

    def fresh_axes(self) -> int:
        """The number of standard normals that describe one fresh sample."""
        return len(self._span()) + (1 if self.classes.shares.size else self.task.data.noisy)

    def on_nodes(self, nodes: Float[np.ndarray, "n axes"]) -> Samples:
        """Fresh samples, of which only the coordinates that the loss reads exist."""
        right = self._span()
        images, rest = np.split(nodes.astype(self.weights.dtype), [len(right)], axis=1)
        z = images[:, : self.k] @ self.frame.root.T
        labels = self.classes.pick(rest) if self.classes.shares.size else np.hstack([z, rest])
        return self._samples(images @ (right @ self.weights.T), labels.astype(images.dtype))

    def fresh(self, nodes: Float[np.ndarray, "n axes"]) -> tuple[Samples, Revealed]:
        """`on_nodes`, with what they reveal of the inputs."""
        samples, right = self.on_nodes(nodes), self._span()
        images = nodes[:, : len(right)].T.astype(right.dtype)
        return samples, self._revealed(samples, History(right, images, images[:0], right[:0]))

    def history(self, key: PRNGKeyArray) -> tuple[Samples, Revealed]:
        """The training samples with all that was revealed of them, and of `X` along `L X`."""
        samples, known = self.on_inputs(key)
        assert isinstance(known, History)
        new = outside(np.vstack([known.gradients, self.isolated.directions]), known.right)
        return samples, self._revealed(samples, known.extended(new, key))

    def has_history(self) -> bool:
        """Whether the directions that training revealed are known."""
        return not isinstance(self.inputs, DenseMatrix)

    def directions(self) -> int:
        """A bound on the rows of `R` and `L` together, where they are known."""
        added = len(self.isolated.factors) + len(self.classes.means)
        if isinstance(self.inputs, History):  # Each slope in `L` adds its gradient to `R`.
            return len(self.inputs.right) + 2 * len(self.inputs.left) + added
        return self.k + len(self.weights) + added

    def _revealed(self, samples: Samples, known: History) -> Revealed:
        """In units in which the bulk's variances have mean one."""
        right, isolated, unequal = known.right, self.isolated, self.unequal
        rows = right if unequal is None else right * np.sqrt(unequal)
        images = known.images.T @ (isolated.times(right, 0.5) @ right.T)
        own = np.vstack([self.weights, isolated.directions]) @ right.T
        if not len(samples.means):
            return Revealed(rows, images, known.left, samples.teacher, own, unequal)
        means = samples.means / np.sqrt(self.variances.mean())
        offsets = outside(means, scipy.linalg.orth(rows.T.astype(np.float64)).T)
        rows, added = np.vstack([rows, offsets]), ((0, 0), (0, len(offsets)))
        images = np.pad(images, added) + samples.members @ np.linalg.lstsq(rows.T, means.T)[0].T
        own = np.pad(own, added)
        return Revealed(rows, images, known.left, samples.teacher, own, unequal, len(offsets))

    def _span(self) -> np.ndarray:
        """Orthonormal rows for the signal of fresh samples, the teacher's first."""
        others = np.vstack([self.weights, self.isolated.directions])
        return np.vstack([self.frame.basis, outside(others, self.frame.basis)])

    def _samples(self, h: np.ndarray, labels: np.ndarray) -> Samples:
        """From the part of `h` that the white inputs make."""
        (means, centres, _), members = self.classes, self.classes.members(labels)
        return Samples(
            loss=SampleLoss(self.task, self.fixed, self.head),
            head=self.flat_head,
            h=h + members @ centres,
            labels=labels,
            teacher=np.vstack([self.frame.rows, outside(means, self.frame.rows)]),
            scales=np.sqrt(self.variances).astype(h.dtype),
            isolated=self.isolated,
            members=members,
            means=means,
        )
