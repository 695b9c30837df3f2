"""Iterative solvers of `min |B u - d|^2 + ridge |u|^2` for a whitened `B` and a unit `d`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from ..._core.linalg import norm, normalise
from .tangent import Product, Tangent, fixed_noise

# CG's recurrence drifts from the true residual, so it is started again at most this often.
_RESTARTS = 6
# A column below this share of the largest is scaled up to it before a solve is judged.
_FAINT = 0.01
# A column within this many roundings of the largest holds no signal.
NOISE_ROUNDINGS = 8
# The least that a short matrix product is assumed to round, in units of eps.
PRODUCT_ROUNDINGS = 4
# The solve that measures the ridge bias keeps at most these shares of the ridge and of the
# faintest column's squared norm as its own ridge.
_BIAS_RIDGE_SHARE, _BIAS_COLUMN_SHARE = 1e-2, 1e-3
# Lineax takes a Rayleigh quotient under `200 eps n` for a breakdown. This is ten times that.
_BREAKDOWN_ROUNDINGS = 2000
# Each run of CG aims at this share of the goal, so that the recomputed residual meets it.
_GOAL_MARGIN = 0.5
# Power iteration underestimates the largest curvature, which sets the box solver's step.
_CURVATURE_MARGIN = 1.25
# An update is trusted while rounding moves it by less than this share of its size.
TRUSTED_SHARE = 0.2
# A field outside the range has no update to speak of. Errors are then compared with the update
# that would move the observable by this share of the field.
_LEAST_EFFECT = 0.01
# The error of CG is found from a random gradient with entries of up to this many times its goal.
# That is solved far below the goal, so that no direction is missed for getting little by chance.
_PUSH, _PUSH_GOAL = 6, 1e-3


class Solve(NamedTuple):
    """An update, with its remainder `d - B u` and optimality recomputed from it."""

    update: Array
    remainder: Array
    optimality: Array
    converged: Array
    steps: Array

    def pick(self, index: int | slice) -> "Solve":
        """One or some of a stack of solves."""
        return Solve(*(leaf[index] for leaf in self))


class Solved(NamedTuple):
    """The solves of some unit fields, and what the projection needs to check and to bound them.

    Attributes:
        doubt: In float32, the size of a change of the first update that the solver cannot tell
            from none, and the size of a gradient that it could have overlooked.
    """

    problem: "RidgeProblem"
    solves: Solve
    distance: Array
    distance_converged: Array
    singular_values: Array | None
    probed: Tangent
    doubt: tuple[Array, Array] | None

    def rounding_errors(self, ridge: Array) -> tuple[Array, Array]:
        """The relative error of the first update, and the least that its residual could be."""
        problem, solve = self.problem, self.solves.pick(0)
        residual = norm(solve.remainder)
        if self.doubt is None:
            return jnp.zeros_like(residual), residual
        error, unseen = self.doubt
        # An update is never wrong by more than it takes to fit all of the remainder at this ridge.
        error = jnp.fmin(error, residual / (2 * jnp.sqrt(ridge)))
        share = error / problem.size_of(solve.update)
        # An overlooked gradient lowers the objective by at most its size times the distance to the
        # minimum, and the squared residual by twice that. If some direction is unresolved, only the
        # ridge bounds that distance.
        distance = jnp.where(share <= TRUSTED_SHARE, error, unseen / ridge)
        least = jnp.sqrt(jnp.fmax(residual**2 - 2 * unseen * distance, 0))
        return share, jnp.maximum(least - problem.eps * norm(problem.norms * solve.update), 0)


class RidgeProblem(NamedTuple):
    """A tangent, its largest singular value and column norms (or estimates), and when to stop."""

    tangent: Tangent
    top: Array
    norms: Array
    tolerance: Array
    max_steps: int

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.tangent.dtype).eps)

    @property
    def resolution(self) -> float:
        """Singular values below this share of the largest cannot be told from rounding."""
        longest = max(self.tangent.rows, self.tangent.columns)
        return max(longest**0.5, PRODUCT_ROUNDINGS) * self.eps

    @property
    def significant(self) -> Array:
        """Which columns are larger than the rounding error of the largest."""
        return self.norms > NOISE_ROUNDINGS * self.eps * self.norms.max()

    def gains(self, ridge: Array) -> Array:
        """Scales that raise each faint column to a hundredth of the largest.

        A faint column spans as much as a large one, but hardly shows in the optimality residual, so
        a solve could stop without it and overstate the residual. Scaling only those columns keeps
        the iterates of a well-scaled problem in the row space.
        """
        sizes = jnp.sqrt(jnp.square(self.norms) + ridge)
        return jnp.where(self.significant, jnp.maximum(1, _FAINT * sizes.max() / sizes), 1)

    def judge(
        self, gradient: Array, pull: Array, update: Array, gains: Array
    ) -> tuple[Array, Array]:
        """`|gradient| / |pull|` after scaling by `gains`, and whether it is small enough.

        Here `gradient = B^T (d - B u) - ridge u` and `pull = B^T d`. What rounding alone would
        leave is allowed for: a field orthogonal to the range has a `pull` of pure noise, and no
        update could meet a tolerance relative to that.
        """
        vectors = jnp.stack([gains * gradient, gains * pull, update / gains])
        size, scale, length = jax.vmap(normalise)(vectors)[1]
        rounding = self.top * (self.resolution + PRODUCT_ROUNDINGS * self.eps * self.top * length)
        return size / jnp.where(scale > 0, scale, 1), size <= self.tolerance * scale + rounding

    def check(self, field: Array, ridge: Array, update: Array, steps: Array) -> Solve:
        """Judge an update by the primal optimality condition, whichever route found it."""
        remainder = field - self.tangent.forward(update)
        pull, left = jax.lax.map(self.tangent.transpose, jnp.stack([field, remainder]))
        verdict = self.judge(left - ridge * update, pull, update, self.gains(ridge))
        return Solve(update, remainder, *verdict, steps)

    def size_of(self, update: Array) -> Array:
        """What an error of this update is compared with."""
        return jnp.maximum(norm(update), _LEAST_EFFECT / jnp.where(self.top > 0, self.top, 1))

    def primal(
        self,
        field: Array,
        ridge: Array,
        start: Array,
        goal: Array | None = None,
        push: Array | int = 0,
    ) -> Solve:
        """CG on `(B^T B + ridge) u = B^T d + push` from `start`, preconditioned by the gains.

        It stops when the gradient is below `goal`, by default the tolerance times `|B^T d|`.
        """
        forward, transpose = self.tangent.forward, self.tangent.transpose
        pull, gains = transpose(field), self.gains(ridge)

        def residual(point: Array, *_: Array) -> tuple[Array, Array]:
            remainder = field - forward(gains * point)
            return gains * (transpose(remainder) + push - ridge * gains * point), remainder

        def operator(vector: Array) -> Array:
            return gains * (transpose(forward(gains * vector)) + ridge * gains * vector)

        goal = self.tolerance * norm(gains * pull) if goal is None else goal
        point, error, remainder, steps = self._restarted_cg(
            operator, residual, start / gains, field, ridge, goal
        )
        update = gains * point
        return Solve(update, remainder, *self.judge(error / gains, pull, update, gains), steps)

    def refine(self, fields: Array, ridges: Array, solves: Solve) -> tuple[Solve, tuple]:
        """Take converged solves as far as float32 allows, and find what the first cannot see.

        A direction of singular value `sigma` shows in the gradient only in proportion to `sigma`,
        so a solve can meet its tolerance and yet miss a weak one altogether. The error of the
        update is at most the gradient over the ridge, so CG goes on until that is small, or the
        gradient is rounding. In the second case one more solve shows how far a random gradient of
        that size moves the update.
        """
        sizes = jax.vmap(self.size_of)(solves.update)
        residuals = jnp.linalg.norm(solves.remainder, axis=1)
        harmless = _GOAL_MARGIN * TRUSTED_SHARE * ridges * sizes
        goals = jnp.maximum(harmless, self.eps * self.top * residuals)
        may_be_blind = solves.converged[0] & (goals[0] > harmless[0])
        noise = fixed_noise(self.tangent.columns, fields.dtype) * (self.norms > 0)
        push = jnp.where(may_be_blind, _PUSH * goals[0] * noise / self.gains(ridges[0]), 0)
        tasks = (
            jnp.vstack([fields, 0 * fields[0]]),
            jnp.append(ridges, ridges[0]),
            jnp.vstack([solves.update, 0 * push]),
            jnp.append(jnp.where(solves.converged, goals, jnp.inf), _PUSH_GOAL * goals[0]),
            jnp.vstack([0 * solves.update, push]),
        )
        runs = jax.lax.map(lambda task: self.primal(*task), tasks)
        refined, probe = runs.pick(slice(-1)), runs.pick(-1)
        # Near the limit of float32, CG can also run away from the minimum.
        is_better = jnp.linalg.norm(refined.remainder, axis=1) <= residuals + self.tolerance**0.5
        # A run that uses up its steps has not reached the weak directions. Its gradient can pass
        # for rounding all the same, so only the count of steps tells.
        is_finished = runs.steps < self.max_steps
        converged = solves.converged & refined.converged & is_better & is_finished[:-1]
        at_most = goals[0] / ridges[0]
        # With no field, `optimality` is the size of the gradient that the last solve left.
        rounding = PRODUCT_ROUNDINGS * self.eps * self.top**2 * norm(probe.update)
        is_measured = may_be_blind & (probe.optimality <= _PUSH_GOAL * goals[0] + rounding)
        is_measured &= is_finished[-1]
        error = jnp.where(is_measured, jnp.fmin(norm(probe.update), at_most), at_most)
        refined = refined._replace(converged=converged, steps=solves.steps + refined.steps)
        return refined, (jnp.where(goals[0] > 0, error, 0), goals[0])

    def dual(self, field: Array, ridge: Array) -> Solve:
        """CG on `(B B^T + ridge) alpha = d`, then `u = B^T alpha`."""
        forward, transpose = self.tangent.forward, self.tangent.transpose
        pull = norm(transpose(field))

        def residual(multiplier: Array, moved: Array, update: Array) -> tuple[Array, Array]:
            # Outside the range alpha grows as 1 / ridge, and `B^T alpha` rounds in proportion.
            # Summing the changes of `u` lets a restart remove that error.
            update = update + transpose(moved)
            return field - forward(update) - ridge * multiplier, update

        def operator(multiplier: Array) -> Array:
            return forward(transpose(multiplier)) + ridge * multiplier

        # The primal optimality residual is B^T times the dual one.
        goal = self.tolerance * pull / jnp.where(self.top > 0, self.top, 1)
        start, zero = jnp.zeros_like(field), jnp.zeros(self.tangent.columns, field.dtype)
        update, steps = self._restarted_cg(operator, residual, start, zero, ridge, goal)[2:]
        return self.check(field, ridge, update, steps)

    def sweep(
        self, other: Callable | None, fields: Array, ridges: Array, bias: bool
    ) -> tuple[Solve, Solve]:
        """Solve each field at its ridge and, with `bias`, the first again at almost no ridge.

        `other(problem, field, ridge)` takes the place of `primal` in all but that last solve.
        """
        count, zero = len(fields), jnp.zeros(self.tangent.columns, fields.dtype)
        # The small ridge is also relative to the tangent. A fixed share of the user's ridge could
        # still be far larger than all of the tangent, and would then hide the bias.
        faintest = jnp.min(jnp.where(self.significant, self.norms, self.top))
        shares = _BIAS_RIDGE_SHARE * ridges[0], _BIAS_COLUMN_SHARE * faintest**2
        floor = jnp.min(jnp.stack([*shares, self.eps * self.top**2]))
        if other is not None:
            solves = jax.lax.map(lambda task: other(self, *task), (fields, ridges))
            start = jnp.where(solves.converged[0], solves.update[0], zero)
            return solves, self.primal(fields[0], floor, start) if bias else solves.pick(0)

        def one(first: Array, task: tuple[Array, Array, Array]) -> tuple[Array, Solve]:
            field, ridge, position = task
            solve = self.primal(field, ridge, jnp.where(position == count, first, zero))
            return jnp.where(position == 0, solve.update, first), solve

        if bias:  # In the same loop as the others, so that CG is compiled once.
            fields, ridges = jnp.vstack([fields, fields[0]]), jnp.append(ridges, floor)
        solves = jax.lax.scan(one, zero, (fields, ridges, jnp.arange(len(fields))))[1]
        return solves.pick(slice(count)), solves.pick(-1 if bias else 0)

    def _restarted_cg(
        self,
        operator: Product,
        residual: Callable[[Array, Array, Array], tuple[Array, Array]],
        start: Array,
        extra: Array,
        ridge: Array,
        goal: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """Lineax's CG, restarted from the recomputed residual until that is below `goal`.

        `residual` takes the point, its last change and `extra`, and returns the next `extra` too.
        """
        eps = self.eps
        # Scale the operator up until its smallest eigenvalue cannot pass for a breakdown.
        smallest = jnp.maximum(ridge, jnp.square(eps * self.top))
        least = max(1.0, _BREAKDOWN_ROUNDINGS * eps * start.size)
        lift = least / jnp.where(smallest > 0, smallest, 1)
        lifted = lx.FunctionLinearOperator(
            lambda v: lift * operator(v),
            jax.ShapeDtypeStruct(start.shape, start.dtype),
            lx.positive_semidefinite_tag,
            closure_convert=False,
        )

        def cycle(state: tuple) -> tuple:
            point, _, extra, steps, moved, restarts, _ = state
            error, extra = residual(point, moved, extra)
            direction, size = normalise(error)
            done = ~(size > goal) | (steps >= self.max_steps) | (restarts == _RESTARTS)
            solver = lx.CG(
                rtol=0.0,
                atol=jnp.maximum(_GOAL_MARGIN * goal / size, eps),  # type: ignore[arg-type]
                norm=jnp.linalg.norm,
                stabilise_every=None,
                max_steps=jnp.where(done, 0, self.max_steps - steps),  # type: ignore[arg-type]
            )
            change, _, statistics = solver.compute(solver.init(lifted, {}), direction, {})
            broke = ~jnp.isfinite(change).all()
            moved = jnp.where(done | broke, 0, size * lift * change)
            steps += jnp.asarray(statistics["num_steps"], jnp.int32)
            return point + moved, error, extra, steps, moved, restarts + 1, done | broke

        zero = jnp.zeros((), jnp.int32)
        state = (start, start, extra, zero, jnp.zeros_like(start), zero, jnp.asarray(False))
        return jax.lax.while_loop(lambda state: ~state[-1], cycle, state)[:4]


def solve_in_box(
    problem: RidgeProblem, field: Array, ridge: Array, free: Solve, lower: Array, upper: Array
) -> Solve:
    """The ridge problem under `lower <= u <= upper`, by accelerated projected gradient.

    It starts from the clipped free solution and takes no step if that was inside already.
    Momentum restarts when it points uphill (O'Donoghue and Candes, 2015).
    """
    forward, transpose = problem.tangent.forward, problem.tangent.transpose
    pull, gains = transpose(field), problem.gains(ridge)
    raised = jnp.sum((gains**2 - 1) * (jnp.square(problem.norms) + ridge))
    # The largest curvature after scaling: the tangent's own, plus what the raised columns add.
    curvature = (_CURVATURE_MARGIN * jnp.square(problem.top) + 2 * raised + ridge) / gains**2

    def step(state: tuple) -> tuple:
        last, ahead, momentum = state
        gradient = transpose(field - forward(ahead)) - ridge * ahead
        update = jnp.clip(ahead + gradient / curvature, lower, upper)
        verdict = problem.judge(curvature * (update - ahead), pull, update, gains)
        uphill = jnp.sum(curvature * (update - ahead) * (update - last.update)) < 0
        momentum = jnp.where(uphill, 1, momentum)
        following = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
        ahead = update + (momentum - 1) / following * (update - last.update)
        return Solve(update, last.remainder, *verdict, last.steps + 1), ahead, following

    def running(state: tuple) -> Array:
        return ~inside & ~state[0].converged & (state[0].steps < problem.max_steps)

    start = jnp.clip(free.update, lower, upper)
    inside = jnp.all(start == free.update)
    first = free._replace(update=start, converged=inside & free.converged, steps=jnp.int32(0))
    solve = jax.lax.while_loop(running, step, (first, start, jnp.ones((), field.dtype)))[0]
    return solve._replace(remainder=field - forward(solve.update))
