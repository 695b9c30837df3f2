"""What the closures share: their start, their samples, and the model that stands for a solve.

`W` is held as coordinates `[M, F]`: its overlap `M` with the teacher's `k` rows, and any factor `F`
of `Q - M M^T`. A factor keeps the short rows and the small singular values that `Q` rounds away.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from .._core.linalg import dot
from .._core.matrices import row_basis
from .._core.results import Status, status_within
from .._core.trees import as_floats
from ..dynamics.calling import Observables, observe
from ..dynamics.engine.process import AbstractProcess, Cost, Records
from ..optim import spectral_power
from ..task.gaussian.batches import Batch, Gradients, Readout, effective_samples, snapshot
from ..task.gaussian.population import Nodes
from ..task.method import FinalState
from ..task.observables import means_over, of_model
from ..task.task import Instance, Task
from .kick import Kick
from .stepper import CoordinateStepper, Iterate

_ROUNDINGS_IN_A_ROW = 16


class LimitProblem(NamedTuple):
    """A task in the limit of large `d`, and the points over which a closure averages.

    Attributes:
        ratio: `n / d`. Infinity is population training.
        fraction: The share of the samples in a minibatch, or `None` for all.
        kick: A perturbation of one update, for `macroscopic_response`.
        averages: Whether the optimizer is scored at other weights than it takes gradients at.
        closes: Whether the closure's assumptions hold. Only a traced call gets here if they do not.
    """

    task: Task
    stepper: CoordinateStepper
    nodes: Nodes
    ratio: Float[Array, ""]
    fraction: Float[Array, ""] | None
    observables: Observables
    kick: Kick | None
    averages: bool
    closes: Bool[Array, ""]


class SolveState(NamedTuple):
    """One solve between two steps. The first `k` coordinates of its rows are the teacher's.

    Attributes:
        frame: Orthonormal rows in white coordinates, on which a model is built from the solve.
        points: Standard normals: `k` for the teacher, `m` for the rest of `h`, and the label noise.
        shares: The weight of each point, of mean one.
        own: What only one kind of closure keeps.
    """

    iterate: Iterate
    instance: Instance
    frame: Float[Array, "k+m d"]
    points: Float[Array, "axes n"]
    shares: Float[Array, " n"]
    key: PRNGKeyArray
    own: PyTree = None


class Evaluation(NamedTuple):
    """A model `(weights, head)` on weighted samples. `found.g` includes the weights."""

    weights: Float[Array, "m coordinates"]
    head: PyTree
    batch: Batch
    shares: Float[Array, " n"]
    found: Gradients

    @property
    def loss(self) -> Float[Array, ""]:
        """The mean loss."""
        return jnp.mean(self.shares * self.found.losses)

    @property
    def root_weighted_g(self) -> Float[Array, "m n"]:
        """`g sqrt(share)`, whose mean square is `E[g g^T]`."""
        return self.found.g / jnp.sqrt(jnp.where(self.shares > 0, self.shares, 1))


class AbstractClosure(AbstractProcess):
    """One solve of a closure, as a process for `evolve`."""

    problem: eqx.AbstractVar[LimitProblem]
    estimate: Cost = eqx.field(static=True, kw_only=True)
    reports_moments: ClassVar[bool] = True

    @property
    def cost(self) -> Cost:
        return self.estimate._replace(held=self.estimate.held * self.problem.task.dtype.itemsize)

    @property
    def sizes(self) -> tuple[int, int]:
        """`m` and `k`."""
        return self.problem.task.data.reader.width, self.problem.task.data.k

    def start(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> SolveState:
        """A solve on `k + m` coordinates."""
        task, stepper = self.problem.task, self.problem.stepper
        weights, head = task.data.reader.split(parameters)
        # NaN as a factor also reaches every derivative, which `where` would make zero.
        white = weights * stepper.scale * jnp.where(self.problem.closes, 1, jnp.nan)
        coordinates, frame = row_basis(jnp.vstack([instance.frame.basis, white]))
        iterate = stepper.begin(coordinates[task.data.k :], head, jax.random.fold_in(key, 2))
        return SolveState(iterate, instance, frame, *self.problem.nodes.draw(key, white.dtype), key)

    def end(self, state: SolveState) -> FinalState:
        weights, head = self.scored(state)
        parameters = self.problem.task.data.reader.join(self._on_frame(state, weights), head)
        refused = Status.of("no_closure", where=~self.problem.closes)
        own = status_within(self.problem.stepper.state_of(state.iterate))
        return FinalState(parameters, refused.then(own))

    def scored(self, state: SolveState) -> tuple[Float[Array, "m coordinates"], PyTree]:
        """The weights and the head that are recorded and returned."""
        if self.problem.averages:
            return self.problem.stepper.scored(state.iterate)
        return state.iterate.rows[: self.sizes[0]], state.iterate.head

    def readout(self, state: SolveState, head: PyTree) -> Readout:
        """The solve's model behind its first layer."""
        return Readout(self.problem.task, state.instance.fixed, head)

    def kicked(self, state: SolveState, after: Iterate, step: Array) -> Iterate:
        """The iterate after `step`, with the kick added if it is due."""
        if self.problem.kick is None:
            return after
        (m, k), before = self.sizes, state.iterate.rows
        frame = jnp.pad(state.instance.frame.root, ((0, 0), (0, before.shape[1] - k)))
        push = self.problem.kick.update(before[:m], frame, step)
        return after._replace(rows=after.rows.at[:m, : before.shape[1]].add(push))

    def snapshot(self, state: SolveState, step: Array, scored: Evaluation) -> Records:
        """The record of a step."""
        # A few samples can carry the loss and not the gradient, as under a readout of zero.
        of_loss = jnp.sqrt(scored.shares * jnp.abs(jax.lax.stop_gradient(scored.found.losses)))
        effective = jnp.minimum(
            effective_samples(scored.root_weighted_g), effective_samples(of_loss[None])
        )
        overlap, rest = jnp.split(scored.weights, [self.sizes[1]], axis=1)
        if rest.shape[1] > len(rest):  # A record must not grow with the length of the run.
            rest = row_basis(rest)[0]
        observed = self._observe(state, step, scored) if self.problem.observables else {}
        records = snapshot(overlap, rest, scored.head, scored.loss)
        return records | {"effective_samples": effective} | observed

    def _on_frame(self, state: SolveState, weights: Array) -> Float[Array, "m d"]:
        """A matrix with the same `M` and `Q`, in the span of the teacher and of the start."""
        k = self.sizes[1]
        coordinates = jnp.hstack([weights[:, :k], row_basis(weights[:, k:])[0]])
        return dot(coordinates, state.frame) / self.problem.stepper.scale

    def _observe(self, state: SolveState, step: Array, scored: Evaluation) -> dict[str, PyTree]:
        task, observables = self.problem.task, self.problem.observables
        readout, key = self.readout(state, scored.head), jax.random.fold_in(state.key, step)
        model = readout.model(self._on_frame(state, scored.weights))
        teacher = task.data.in_frame(state.instance.frame).teacher
        values = observe(of_model(observables), model, step=step, key=key, teacher=teacher)
        means = readout.means(means_over(observables, "training"), scored.batch, scored.shares)
        return as_floats(values, task.dtype) | means


def occupied_directions(weights: Float[Array, "m k+r"], k: int) -> Float[Array, "m r"]:
    """`D` with `F = (F D^T) D`, for the part `F` of `W` outside the teacher's span.

    `D` is the polar factor of `F` with its rows measured against those of `W`. It leaves out what
    is only their rounding, so that sampling error fills no direction that `W` does not occupy.
    """
    squares = jnp.sum(weights**2, axis=1, keepdims=True)
    relative = weights[:, k:] / jnp.sqrt(jnp.where(squares > 0, squares, 1))
    # The spectral map cuts relative to the largest singular value, so a one is set beside them.
    padded = jnp.pad(relative, (0, 1)).at[-1, -1].set(1)
    tolerance = _ROUNDINGS_IN_A_ROW * float(jnp.finfo(weights.dtype).eps)
    polar = spectral_power(padded, 0.0, method="svd", tolerance=tolerance)
    return polar[:-1, :-1] / polar[-1, -1]
