"""What the closures share: their start, their samples, and the model that stands for a solve."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.linalg import dot, factorising_in_turn, inner
from .._core.matrices import psd_power, row_basis, symmetric_factor
from .._core.results import status_within
from .._core.trees import as_floats
from ..dynamics.calling import observe
from ..task.batches import Batch, Gradients, losses
from ..task.gaussian_sources import split_moments
from ..task.observables import means_over, of_model
from ..task.population import Nodes
from ..task.process import AbstractProcess, Ending, Observables, Snapshot
from ..task.sources import Scene
from ..task.task import Instance, Task, to_teacher
from .kick import Kick
from .stepper import Iterate, Slope, Stepper


class Setting(NamedTuple):
    """A problem in the limit of large `d`, and the points over which a closure averages.

    Attributes:
        ratio: `n / d`. Infinity is population training.
        fraction: The share of the samples in a minibatch, or `None` for all.
        kick: A perturbation of one update, for `macroscopic_response`.
    """

    task: Task
    stepper: Stepper
    nodes: Nodes
    ratio: Float[Array, ""]
    fraction: Float[Array, ""] | None
    observables: Observables
    kick: Kick | None


class Solve(NamedTuple):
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
    own: PyTree = None


class AbstractClosure(AbstractProcess):
    """One solve of a closure, as a process for `evolve`."""

    setting: eqx.AbstractVar[Setting]

    @property
    def sizes(self) -> tuple[int, int]:
        """`m` and `k`."""
        return self.setting.task.reader.width, self.setting.task.k

    def start(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> Solve:
        """A solve whose weights are `[M, (Q - M M^T)^(1/2)]`."""
        task, stepper, nodes, *_ = self.setting
        weights, head = task.reader.split(parameters)
        white = weights * stepper.scale
        overlap, rest = split_moments(white, instance.basis)
        iterate = stepper.begin(jnp.hstack([overlap, symmetric_factor(rest)]), head)
        frame = row_basis(jnp.vstack([instance.basis, white]))[1]
        return Solve(iterate, instance, frame, *nodes.draw(key, white.dtype))

    def end(self, state: Solve) -> Ending:
        parameters = self.setting.task.reader.join(self._weights(state), state.iterate.head)
        return Ending(parameters, status_within(self.setting.stepper.state_of(state.iterate)), {})

    def moments(self, state: Solve) -> tuple[Float[Array, "m k"], Float[Array, "m m"]]:
        """`M` and `Q - M M^T`."""
        (m, k), rows = self.sizes, state.iterate.rows
        return rows[:m, :k], inner(rows[:m, k:], rows[:m, k:])

    def batch(self, state: Solve, h: Float[Array, "m n"]) -> Batch:
        """The solve's first `n` samples, with these fields."""
        (m, k), points = self.sizes, state.points[:, : h.shape[1]]
        return Batch(h, to_teacher(state.instance, points[:k]), points[k + m :])

    def scene(self, state: Solve) -> Scene:
        """The problem of this solve, whose `loss` is that of one sample."""
        return Scene(self.setting.task, state.instance, 1)

    def slope(
        self, state: Solve, batch: Batch, shares: Array, found: Gradients, of_weights: Array
    ) -> Slope:
        """What the optimizer is told about a batch."""
        loss_at = lambda head: jnp.mean(shares * losses(self.scene(state).loss, head, batch))
        return Slope(jnp.mean(shares * found.losses), of_weights, found.head, loss_at)

    def kicked(self, state: Solve, after: Iterate, step: Array) -> Iterate:
        """The iterate after `step`, with the kick added if it is due."""
        if self.setting.kick is None:
            return after
        (m, k), before = self.sizes, state.iterate.rows
        frame = jnp.pad(state.instance.root, ((0, 0), (0, before.shape[1] - k)))
        push = self.setting.kick.update(before[:m], frame, step)
        return after._replace(rows=after.rows.at[:m, : before.shape[1]].add(push))

    def snapshot(
        self, state: Solve, step: Array, batch: Batch, found: Gradients, effective: Array
    ) -> Snapshot:
        """The record of a step."""
        loss = jnp.mean(state.shares * found.losses)
        observed = self._observe(state, step, batch) if self.setting.observables else {}
        (m, k), rows = self.sizes, state.iterate.rows
        return Snapshot(rows[:m, :k], rows[:m, k:], state.iterate.head, loss, effective, observed)

    def _weights(self, state: Solve) -> Float[Array, "m d"]:
        """A matrix with the solve's `M` and `Q`, in the span of the teacher and of the start."""
        (m, k), rows = self.sizes, state.iterate.rows
        coordinates = jnp.hstack([rows[:m, :k], row_basis(rows[:m, k:])[0]])
        return dot(coordinates, state.frame) / self.setting.stepper.scale

    def _observe(self, state: Solve, step: Array, batch: Batch) -> dict[str, PyTree]:
        task, observables = self.setting.task, self.setting.observables
        fixed, head = state.instance.fixed, state.iterate.head

        @factorising_in_turn
        def of_weights(weights: Array) -> dict[str, PyTree]:
            model, teacher = task.build(fixed, weights, head), task.teacher_of(state.instance)
            return observe(of_model(observables), model, step=step, teacher=teacher)

        values = jax.tree.map(
            lambda x: as_floats(x, batch.h.dtype), of_weights(self._weights(state))
        )
        means = means_over(observables, "training").items()
        return values | {name: f(task, fixed, head, batch, state.shares) for name, f in means}


def outside_power(overlap: Array, outside: Float[Array, "m m"], power: float) -> Array:
    """A power of `outside = Q - M M^T`, on the directions that exceed the rounding of `Q`."""
    return psd_power(outside, power, jnp.sum(overlap**2) + jnp.trace(outside))


def widen(iterate: Iterate, count: int) -> Iterate:
    """The same rows, with `count` more coordinates that are zero."""
    return iterate._replace(rows=jnp.pad(iterate.rows, ((0, 0), (0, count))))
