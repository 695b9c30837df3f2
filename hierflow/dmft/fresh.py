"""The theory of training on a new batch at every step. It has no memory."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from .._core.linalg import dot, inner
from .._core.matrices import gram_factor, row_basis
from .._core.trees import select
from ..task.batches import Batch, Gradients, effective_samples, gradients
from ..task.population import MOST_NODES, Nodes
from ..task.process import Snapshot
from ..task.task import Instance
from .closure import AbstractClosure, Setting, Solve, outside_power, widen

DEFAULT_POINTS = 2**14


def exact_nodes(degree: int | None, axes: int) -> Nodes | None:
    """A grid that is exact for a polynomial loss of this degree, if it is small enough."""
    # g g^T has degree 2 degree - 2, and n nodes per axis are exact up to degree 2 n - 1.
    if degree is None or max(degree, 1) ** axes > MOST_NODES:
        return None
    return Nodes.exact_grid(axes, max(degree, 1))


class Averages(NamedTuple):
    """The gradient of `W = [M, (Q - M M^T)^(1/2)]` in those coordinates.

    Attributes:
        mean: `E[g x^T]`. It equals `T W + T_z W*` by Stein's lemma, and needs no derivative of `g`.
        noise: The sampling noise of one batch, on `m` new coordinates. Its Gram matrix is
            `E[g g^T] / ratio`.
    """

    mean: Float[Array, "m k+m"]
    noise: Float[Array, "m m"]
    batch: Batch
    found: Gradients
    effective: Float[Array, ""]


def average(
    closure: AbstractClosure, state: Solve, overlap: Array, outside: Array, head: PyTree
) -> Averages:
    """The Gaussian averages at overlap `M` and `outside = Q - M M^T`."""
    (m, k), setting, shares = closure.sizes, closure.setting, state.shares
    z, residual = state.points[:k], state.points[k : k + m]
    root, occupied = (outside_power(overlap, outside, power) for power in (0.5, 0.0))
    batch = closure.batch(state, dot(overlap, z) + dot(root, residual))
    found = gradients(closure.scene(state).loss, head, batch, shares)
    # Quadrature error must not fill a direction that W does not occupy.
    mean = jnp.hstack([inner(found.g, z), dot(inner(found.g, residual), occupied)]) / len(shares)
    g = found.g / jnp.sqrt(shares)
    ratio = setting.ratio * (1 if setting.fraction is None else setting.fraction)
    noise = gram_factor(inner(g, g) / len(shares)) / jnp.sqrt(ratio)
    return Averages(mean, noise, batch, found, effective_samples(g))


class FreshClosure(AbstractClosure):
    """A recursion for `M`, `Q` and the head, with one pass over the points per step.

    Each step adds `m` coordinates for its noise. The future depends only on inner products of
    rows, so a QR factorisation then brings the `m + s` rows back to as many coordinates.
    """

    setting: Setting

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> Solve:
        state = self.start(parameters, instance, key)
        spare = self.setting.stepper.height - self.sizes[0]
        return state._replace(iterate=widen(state.iterate, spare))

    def step(self, state: Solve, step: Array, last: Array) -> tuple[Solve, Callable[[], Snapshot]]:
        (m, k), now, moments = self.sizes, state.iterate, self.moments(state)
        mean, noise, batch, found, effective = average(self, state, *moments, now.head)
        directions = dot(outside_power(*moments, -0.5), now.rows[:m, k:])
        gradient = jnp.hstack([mean[:, :k], dot(mean[:, k:], directions), noise])
        slope = self.slope(state, batch, state.shares, found, gradient)
        after = self.kicked(state, self.setting.stepper.step(widen(now, m), slope), step)
        after = after._replace(
            rows=jnp.hstack([after.rows[:, :k], row_basis(after.rows[:, k:])[0]])
        )
        following = state._replace(iterate=select(step < last, after, now))
        return following, lambda: self.snapshot(state, step, batch, found, effective)
