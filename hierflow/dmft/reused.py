"""One solve of the reused-batch equations, marching forward in time.

The column process `w` is linear in `w*`, its start and the forces `u`. So it is stored exactly, as
coefficients `W` on orthonormal coordinates: `k` of the teacher, `m` of the start, and `m` new ones
per step for the part of `u_t` that earlier forces do not predict. Then `C(t, s) = W_t W_s^T`.

Each sampled path carries one feature per coordinate. Let `f_t` be `g_t` made orthonormal to the
earlier gradients, and `xi_t` new standard normals. The features of step `t` are
`xi_t + f_t / sqrt(ratio)`, and both effective processes become products with the features `x`:

    h_t = W_t x            xi gives the Gaussian field omega, and f the memory term
    gamma_t = E[g_t x^T]   xi gives the responses (Stein's lemma), and f the force u

No kernel is inverted, so a singular `C` does no harm, and no derivative of `g` is taken, so
neither does a kink.

With `N` paths, the sampling error of `E[g xi^T]` on each coordinate acts exactly as a further force
and memory of strength `1/N`. Left alone, it would turn `1/ratio` into `1/ratio + t m / N`. The new
features therefore take only the variance still owed, `1/ratio - t m / N`, and none once that is
spent. What remains is a bias of order `1/N` that does not grow with the count of coordinates.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from .._core.gaussian import normals
from .._core.linalg import dot, inner
from .._core.paged_rows import PagedRows
from .._core.trees import select
from ..dynamics.engine.process import Records
from ..task.gaussian.batches import Batch
from ..task.method import FinalState
from ..task.task import Instance
from .closure import AbstractClosure, Evaluation, LimitProblem, SolveState, occupied_directions
from .kernels import Responses, Shake, shake_strength
from .stepper import Gradient

DEFAULT_PATHS = 20_000
_SHAKE_STREAM = 2**31 - 1

# All solves together measure the kernels on about as many paths as one solve has, and on fewer in
# a long run, where the kernels would cost more than the curves.
_USUAL_SHAKEN, _FEWEST_SHAKEN, _MOST_SHAKEN_NUMBERS = 4096, 1024, 2**21


class Plan(NamedTuple):
    """The sizes of a solve.

    Attributes:
        blocks: How many steps may add coordinates.
        shaken: On how many paths the kernels are measured. Zero leaves them out.
        memory: Whether the memory term is kept.
    """

    steps: int
    samples: int
    blocks: int
    shaken: int
    memory: bool

    @classmethod
    def of(
        cls, steps: int, samples: int, sizes: tuple[int, int], ratio: float, memory: bool
    ) -> "Plan":
        """`sizes` are `m` and the axes of a point."""
        m, axes = sizes
        blocks = min(steps, math.ceil(samples / (ratio * m)))
        if not memory and samples < 4 * steps * m * ratio:
            raise ValueError(
                "Without the memory term, sampling error would restore much of it: use at "
                f"least 4 * steps * m * ratio = {math.ceil(4 * steps * m * ratio)} samples."
            )
        if samples < 2 * (m * blocks + axes):
            raise ValueError(
                f"{samples} samples are too few for {steps} steps of {m} rows: the paths span "
                f"{m * blocks + axes} directions, and need at least twice that many samples."
            )
        return cls(steps, samples, blocks, 0, bool(memory))

    def with_kernels(self, m: int, solves: int) -> "Plan":
        """The same solve, as one of `solves` that measure the kernels."""
        affordable = max(_MOST_SHAKEN_NUMBERS // (m * (self.steps + 1)), _FEWEST_SHAKEN)
        wanted = max(self.samples // solves, _USUAL_SHAKEN)
        return self._replace(shaken=min(self.samples, wanted, affordable))

    def numbers(self, m: int, solves: int) -> float:
        """An estimate from above of the numbers that the paths and kernels hold."""
        rows = m * (self.steps + 1)
        kernels = rows * (5 * self.shaken + (5 * solves + 20) * rows) if self.shaken else 0
        return 3 * m * self.blocks * self.samples + kernels


class _Paths(NamedTuple):
    """The sampled paths up to the present step.

    Attributes:
        initial: Their features on the coordinates of the teacher and of the start.
        features: `xi_t + f_t / sqrt(ratio)` of every step so far.
        forces: The `f_t` alone.
    """

    initial: Float[Array, "k+m samples"]
    features: PagedRows
    forces: PagedRows
    responses: Responses | None
    keys: PRNGKeyArray  # Of the minibatches, the forces and the shaking.


class ReusedClosure(AbstractClosure):
    """Extends every path step by step, in time of order `samples * m^2 * blocks * steps`."""

    problem: LimitProblem
    plan: Plan = eqx.field(static=True)
    kinked: Bool[ArrayLike, ""]  # Whether the kernels must see kinks of the loss.

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> SolveState:
        (m, k), plan, keys = self.sizes, self.plan, jax.random.split(key, 3)
        state = self.start(parameters, instance, keys[0])
        # A direction that W does not occupy gets no feature, or sampling error would fill it.
        directions = occupied_directions(state.iterate.rows[:m], k)
        occupied = dot(directions.T, directions)
        initial = jnp.concatenate([state.points[:k], dot(occupied, state.points[k : k + m])])
        empty = PagedRows.empty(plan.blocks, m, plan.samples, initial.dtype)
        iterate = state.iterate.widened(empty.rows)
        kernels = Responses.empty(iterate.rows, m, plan.steps, plan.shaken) if plan.shaken else None
        keys = jnp.stack([keys[1], keys[2], jax.random.fold_in(key, _SHAKE_STREAM)])
        paths = _Paths(initial, empty, empty, kernels, keys)
        return state._replace(iterate=iterate, own=paths)

    def step(
        self, state: SolveState, step: Array, until: Array
    ) -> tuple[SolveState, Callable[[], Records]]:
        m, now, paths = self.sizes[0], state.iterate, state.own
        batch_key, force_key, shake_key = (jax.random.fold_in(key, step) for key in paths.keys)
        chosen = minibatch_weights(self.problem.fraction, batch_key, state.shares)
        at_step = self._evaluate(state, now.rows[:m], now.head, chosen)
        paths, of_weights = self._extend(paths, at_step.found.g, step, force_key)
        gradient = Gradient(at_step.loss, of_weights, at_step.found.head)

        if paths.responses is None:
            after = self.problem.stepper.step(now, gradient)
        else:
            after, gain = self.problem.stepper.step_with_gain(now, gradient)
            shake = self._shake(state, at_step, shake_key)
            responses = paths.responses.extend(step, at_step.weights, gain, self._memory, shake)
            paths = paths._replace(responses=responses)
        after = select(step < until, self.kicked(state, after, step), now)

        def look() -> Records:
            if self.problem.averages or self.problem.fraction is not None:
                whole = self._evaluate(state, *self.scored(state), state.shares)
                return self.snapshot(state, step, whole)
            return self.snapshot(state, step, at_step)

        return state._replace(iterate=after, own=paths), look

    def _evaluate(
        self, state: SolveState, weights: Array, head: PyTree, shares: Array
    ) -> Evaluation:
        """`h = W x` on every path, and the gradients there."""
        (m, k), paths = self.sizes, state.own
        of_start, of_steps = jnp.split(weights, [k + m], axis=1)
        h = dot(of_start, paths.initial) + paths.features.combine(of_steps)
        if not self.plan.memory:
            owed = self._variance_owed(jnp.arange(paths.forces.rows) // m)
            h -= paths.forces.combine(of_steps * jnp.sqrt(owed))
        batch = Batch(h, state.instance.frame.to_teacher(state.points[:k]), state.points[k + m :])
        found = self.readout(state, head).gradients(batch, shares)
        return Evaluation(weights, head, batch, shares, found)

    def _extend(
        self, paths: _Paths, g: Float[Array, "m samples"], step: Array, key: PRNGKeyArray
    ) -> tuple[_Paths, Float[Array, "m coordinates"]]:
        """The paths with this step's features, and `gamma = E[g x^T]`."""
        force, noise = _innovations(g, paths.forces, key)
        owed = self._variance_owed(step)
        strength = jnp.where(owed > 0, jnp.sqrt(jnp.where(owed > 0, owed, 1)), 0)
        features = paths.features.append(noise + strength * force, owed > 0)
        # g is independent of the new normals, so on the new coordinates only the force counts.
        is_new = jnp.arange(features.rows) // len(g) == step
        on_new = jnp.tile(strength * inner(g, force), features.rows // len(g))
        of_steps = jnp.where(is_new, on_new, features.project(g))
        gamma = jnp.hstack([inner(g, paths.initial), of_steps]) / self.plan.samples
        return paths._replace(features=features, forces=paths.forces.append(force, owed > 0)), gamma

    def _shake(self, state: SolveState, now: Evaluation, key: PRNGKeyArray) -> Shake:
        """The first few paths, on which the kernels are measured."""
        batch, shares = jax.tree.map(lambda x: x[..., : self.plan.shaken], (now.batch, now.shares))

        def g_at(h: Array) -> Array:
            return self.readout(state, now.head).gradients(batch._replace(h=h), shares).g

        strength = shake_strength(self.plan.samples, self.kinked).astype(batch.h.dtype)
        return Shake(g_at, batch.h, strength, key)

    def end(self, state: SolveState) -> FinalState:
        responses = state.own.responses
        kernels = responses.kernels(self.problem.ratio, self._memory) if responses else {}
        return super().end(state)._replace(extras=kernels)

    @property
    def _memory(self) -> Array:
        """The factor on the memory term."""
        return self.plan.memory / self.problem.ratio

    def _variance_owed(self, step: Array) -> Array:
        ratio, plan = self.problem.ratio, self.plan
        supplied = step.astype(ratio.dtype) * (self.sizes[0] / plan.samples)
        return jnp.where(step < plan.blocks, jnp.maximum(1 / ratio - supplied, 0), 0)


def minibatch_weights(fraction: Array | None, key: PRNGKeyArray, ones: Array) -> Array:
    """Weights like `ones`, of mean one, that take each sample with probability `fraction`."""
    if fraction is None:
        return ones
    chosen = (jax.random.uniform(key, ones.shape, jnp.float32) < fraction).astype(ones.dtype)
    return chosen * (len(ones) / jnp.maximum(chosen.sum(), 1))


def _innovations(g: Array, forces: PagedRows, key: PRNGKeyArray) -> tuple[Array, Array]:
    """`g` made orthonormal to `forces`, and new normals that are orthogonal to both.

    On a smooth path `g` soon lies in the span of its past. A jitter keeps the new directions well
    defined there; it changes the covariance of the force by a fraction of order `1/samples`.
    """
    (m, samples), dtype = g.shape, g.dtype
    jitter, noise = jnp.split(normals(key, (2 * m, samples), dtype), 2)
    size = jnp.max(jnp.abs(jax.lax.stop_gradient(g)), axis=1, keepdims=True)
    g = g / jnp.where(size > 0, size, 1)
    g = g * jax.lax.rsqrt(jnp.where(size > 0, jnp.mean(g**2, axis=1, keepdims=True), 1))
    force = g + max(samples**-0.5, 32 * float(jnp.finfo(dtype).eps) ** 0.5) * jitter
    # One Gram-Schmidt pass would multiply the loss of orthogonality by up to 1 / jitter at every
    # step, which ruins float64 too within a few dozen steps.
    for _ in range(2):
        both = jnp.concatenate([force, noise])
        force, noise = jnp.split(both - forces.combine(forces.project(both) / samples), 2)
        factor = jnp.linalg.cholesky(inner(force, force) / samples)
        identity = jnp.eye(m, dtype=dtype)
        force = dot(jax.scipy.linalg.solve_triangular(factor, identity, lower=True), force)
    return force, noise - dot(inner(noise, force) / samples, force)
