"""The fresh-batch closure for small steps, as an ordinary differential equation.

The optimizer's update `[dM, dF, N]` of `W = [M, F]`, with `N` its action on the noise, gives

    dM/dt = dM,        d(Q - M M^T)/dt = dF F^T + F dF^T + N N^T.
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._core.linalg import inner
from .._core.matrices import gram_factor
from .._core.results import Status
from .._core.trees import blank, select
from ..dynamics.engine.process import Records
from ..task.method import FinalState
from ..task.task import Instance
from .closure import LimitProblem, SolveState
from .fresh import AbstractFreshClosure

Moments = tuple[Float[Array, "m k"], Float[Array, "m m"], PyTree]
"""`M`, `Q - M M^T` and the head."""


class _Clock(NamedTuple):
    time: Float[Array, ""]
    used: Int[Array, ""]  # The solver's steps, beyond the first of each interval.
    status: Status


class FlowClosure(AbstractFreshClosure):
    """The optimizer's update is the velocity, and its action on the noise gives the diffusion.

    Once the solver has failed, the state is NaN.
    """

    problem: LimitProblem
    heavy_tails: bool = eqx.field(static=True)
    tolerance: Float[Array, ""]
    smoothing: Float[Array, ""]
    max_steps: int = eqx.field(static=True)
    traced: bool = eqx.field(static=True)  # Only then is the loop built for reverse derivatives.

    @property
    def jumps(self) -> bool:
        return True

    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> SolveState:
        clock = _Clock(jnp.zeros_like(self.tolerance), jnp.zeros((), jnp.int32), Status.of())
        return self.start(parameters, instance, key)._replace(own=clock)

    def step(
        self, state: SolveState, step: Array, until: Array
    ) -> tuple[SolveState, Callable[[], Records]]:
        following = self.advance(state, until.astype(self.tolerance.dtype))

        def look() -> Records:
            return self.snapshot(state, step, self.average(state, *self.scored(state))[1])

        return following, look

    def end(self, state: SolveState) -> FinalState:
        ending = super().end(state)
        return ending._replace(status=ending.status.then(state.own.status))

    def advance(self, state: SolveState, time: Float[Array, ""]) -> SolveState:
        """The state at a later time, or at the same one."""
        m, k = self.sizes

        def integrate(carry: tuple) -> tuple:
            iterate, clock = carry
            rest = iterate.rows[:m, k:]
            start = iterate.rows[:m, :k], inner(rest, rest), iterate.head
            end, steps, arrived = self._solve(state, start, clock.time, time)
            used = clock.used + steps - 1
            spent = used >= self.max_steps - 1
            failure = Status.of("out_of_steps", where=spent, step=clock.time.astype(jnp.int32))
            overlap, outside, head = blank(end, spent | ~arrived)
            rows = iterate.rows.at[:m].set(jnp.hstack([overlap, gram_factor(outside)]))
            return iterate._replace(rows=rows, head=head), _Clock(time, used, failure)

        # Under `vmap` a branch on each solve's own condition would always compute both sides.
        now = state.iterate, state.own
        due = (state.own.time < time) & jnp.isfinite(state.iterate.rows).all()
        iterate, clock = jax.lax.cond(
            unvmap_any(due), lambda: select(due, integrate(now), now), lambda: now
        )
        return state._replace(iterate=iterate, own=clock)

    def _velocity(self, state: SolveState, time: Array, moments: Moments) -> Moments:
        (m, k), stepper, (overlap, outside, head) = self.sizes, self.problem.stepper, moments
        root = gram_factor(outside)
        weights = jnp.hstack([overlap, root])
        gradient = self.average(state, weights, head)[0]
        # The last coordinates add smoothing^2 I to the Gram matrix of the gradient, and no more.
        smoothed = jnp.hstack([gradient.of_weights, self.smoothing * jnp.eye(m, dtype=root.dtype)])
        rows = jnp.pad(weights, ((0, stepper.layout.rows), (0, 2 * m)))
        iterate = stepper.at_time(state.iterate._replace(rows=rows, head=head), time)
        change = stepper.change(iterate, gradient._replace(of_weights=smoothed))
        along, across, noise, _ = jnp.split(change.rows[:m], [k, k + m, k + 2 * m], axis=1)
        half = inner(across, root)
        return along, half + half.T + inner(noise, noise), change.head

    def _solve(
        self, state: SolveState, start: Moments, begin: Array, end: Array
    ) -> tuple[Moments, Array, Array]:
        """The end of one interval, the solver's count of steps, and whether it arrived.

        The interval is rescaled to [0, 1]: Diffrax checks traced times and step sizes by host
        callbacks, which cannot be exported or cached.
        """

        def field(share: Array, moments: Moments, _: None) -> Moments:
            time = (begin + share * (end - begin)).astype(begin.dtype)
            velocity = self._velocity(state, time, moments)
            return jax.tree.map(lambda v, x: ((end - begin) * v).astype(x.dtype), velocity, moments)

        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),  # type: ignore[arg-type]
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=1.0,
            y0=start,
            stepsize_controller=diffrax.PIDController(self.tolerance, self.tolerance / 100),
            adjoint=diffrax.DirectAdjoint() if self.traced else diffrax.ForwardMode(),
            max_steps=self.max_steps,
            throw=False,
        )
        steps = jnp.asarray(solution.stats["num_steps"], jnp.int32)
        arrived = solution.result == diffrax.RESULTS.successful
        return jax.tree.map(lambda leaf: leaf[0], solution.ys), steps, arrived
