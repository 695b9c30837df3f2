"""The theory of training on a new batch at every step. It has no memory.

On a new sample `(h, z)` is Gaussian, so in the coordinates of `W` the gradient of a batch is

    G = E[g x^T] + noise,        noise noise^T = E[g g^T] / ratio,

where the mean lies in the span of `W` and the teacher, and the noise in `m` new directions. The
optimizer takes `G`, and `M` and `Q` are inner products of the rows that result.
"""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.linalg import dot, inner
from .._core.matrices import gram_factor, row_basis
from .._core.trees import select
from ..dynamics.engine.process import Records
from ..task.gaussian.batches import batch_at, in_tails
from ..task.gaussian.population import MOST_NODES, Nodes
from ..task.task import Instance
from .closure import AbstractClosure, Evaluation, LimitProblem, SolveState, occupied_directions
from .stepper import Gradient

DEFAULT_POINTS = 2**14


def exact_nodes(degree: int | None, axes: int) -> Nodes | None:
    """A grid that is exact for a polynomial loss of this degree, if it is small enough."""
    # g g^T has degree 2 degree - 2, and n nodes per axis are exact up to degree 2 n - 1.
    if degree is None or max(degree, 1) ** axes > MOST_NODES:
        return None
    return Nodes.exact_grid(axes, max(degree, 1))


class AbstractFreshClosure(AbstractClosure):
    """The Gaussian averages of the recursion and of its flow.

    Attributes:
        heavy_tails: Whether the points must be stretched into the tails of the loss.
    """

    heavy_tails: eqx.AbstractVar[bool]

    def average(
        self, state: SolveState, weights: Float[Array, "m coordinates"], head: PyTree
    ) -> tuple[Gradient, Evaluation]:
        """The gradient of a batch, on the coordinates of `weights` and then `m` new ones."""
        k, directions = self.sizes[1], occupied_directions(weights, self.sizes[1])
        rows = jnp.hstack([weights[:, :k], inner(weights[:, k:], directions)])
        frame, points, shares = state.instance.frame, state.points, state.shares
        if self.heavy_tails:
            points, shares = in_tails(frame, rows, points)
        batch = batch_at(frame, rows, points)
        found = self.readout(state, head).gradients(batch, shares)
        now = Evaluation(weights, head, batch, shares, found)

        # By Stein's lemma E[g x^T] equals T W + T_z W*. This form needs no derivative of g.
        mean = inner(now.found.g, points[: rows.shape[1]]) / len(shares)
        second_moment = inner(now.root_weighted_g, now.root_weighted_g) / len(shares)
        noise = gram_factor(second_moment) / jnp.sqrt(self.problem.ratio)
        of_weights = jnp.hstack([mean[:, :k], dot(mean[:, k:], directions), noise])
        return Gradient(now.loss, of_weights, now.found.head), now


class FreshClosure(AbstractFreshClosure):
    """A recursion for `M`, `Q` and the head, with one pass over the points per step.

    Each step adds `m` coordinates for its noise. The future depends only on inner products of
    rows, so a QR factorisation then brings the `m + s` rows back to as many coordinates.
    """

    problem: LimitProblem
    heavy_tails: bool = eqx.field(static=True)

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> SolveState:
        state = self.start(parameters, instance, key)
        return state._replace(iterate=state.iterate.widened(self.problem.stepper.layout.rows))

    def step(
        self, state: SolveState, step: Array, until: Array
    ) -> tuple[SolveState, Callable[[], Records]]:
        (m, k), now = self.sizes, state.iterate
        gradient, evaluation = self.average(state, now.rows[:m], now.head)
        after = self.kicked(state, self.problem.stepper.step(now.widened(m), gradient), step)
        rows = jnp.hstack([after.rows[:, :k], row_basis(after.rows[:, k:])[0]])
        following = state._replace(iterate=select(step < until, after._replace(rows=rows), now))

        def look() -> Records:
            if self.problem.averages:
                return self.snapshot(state, step, self.average(state, *self.scored(state))[1])
            return self.snapshot(state, step, evaluation)

        return following, look
