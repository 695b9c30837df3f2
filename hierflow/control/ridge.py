"""Solvers of `min |B u - d|^2 + ridge |u|^2` for a whitened tangent `B` and a unit field `d`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from .._core.checks import HIGHEST
from .tangent import Product, Tangent, normalise

_RESTARTS = 6


class Solve(NamedTuple):
    """An update, with its remainder `d - B u` and optimality recomputed from it."""

    update: Array
    remainder: Array
    optimality: Array
    converged: Array
    steps: Array


class RidgeProblem(NamedTuple):
    """A tangent, its largest singular value, and when to stop."""

    tangent: Tangent
    top: Array
    tolerance: Array
    max_steps: int

    @property
    def resolution(self) -> Array:
        """Singular values below this cannot be told from rounding."""
        size = max(self.tangent.rows, self.tangent.columns)
        return self.top * (max(size**0.5, 4) * float(jnp.finfo(self.tangent.dtype).eps))

    def judge(self, gradient: Array, pull: Array, update: Array) -> tuple[Array, Array]:
        """`|B^T (d - B u) - ridge u| / |B^T d|`, and whether it is small enough.

        What rounding alone would leave is allowed for: a field orthogonal to the range has a
        `B^T d` of pure noise, and no update could meet a tolerance relative to that.
        """
        size = normalise(gradient)[1]
        eps = float(jnp.finfo(self.tangent.dtype).eps)
        rounding = self.resolution + 4 * eps * self.top * (self.top * normalise(update)[1])
        return size / jnp.where(pull > 0, pull, 1), size <= self.tolerance * pull + rounding

    def check(self, field: Array, ridge: Array, update: Array, steps: Array) -> Solve:
        """Judge an update by the primal optimality condition, whichever route found it."""
        remainder = field - self.tangent.forward(update)
        pulled = jax.lax.map(self.tangent.transpose, jnp.stack([field, remainder]))
        verdict = self.judge(pulled[1] - ridge * update, normalise(pulled[0])[1], update)
        return Solve(update, remainder, *verdict, steps)

    def primal(self, field: Array, ridge: Array, start: Array) -> Solve:
        """CG on `(B^T B + ridge) u = B^T d`, from `start`."""
        forward, transpose = self.tangent.forward, self.tangent.transpose
        pull = normalise(transpose(field))[1]

        def residual(update: Array) -> tuple[Array, Array]:
            remainder = field - forward(update)
            return transpose(remainder) - ridge * update, remainder

        operator = lambda v: transpose(forward(v)) + ridge * v
        update, gradient, remainder, steps = self._restarted_cg(
            operator, residual, start, field, ridge, self.tolerance * pull
        )
        return Solve(update, remainder, *self.judge(gradient, pull, update), steps)

    def dual(self, field: Array, ridge: Array) -> Solve:
        """CG on `(B B^T + ridge) alpha = d`, then `u = B^T alpha`."""
        forward, transpose = self.tangent.forward, self.tangent.transpose
        pull = normalise(transpose(field))[1]

        def residual(multiplier: Array) -> tuple[Array, Array]:
            update = transpose(multiplier)
            return field - forward(update) - ridge * multiplier, update

        # The primal optimality residual is B^T times the dual one.
        goal = self.tolerance * pull / jnp.where(self.top > 0, self.top, 1)
        operator = lambda y: forward(transpose(y)) + ridge * y
        zero = jnp.zeros(self.tangent.columns, field.dtype)
        _, _, update, steps = self._restarted_cg(
            operator, residual, jnp.zeros_like(field), zero, ridge, goal
        )
        return self.check(field, ridge, update, steps)

    def sweep(self, method: str, fields: Array, ridges: Array, bias: bool) -> tuple[Solve, Solve]:
        """Solve each field at its ridge and, with `bias`, the first again at almost no ridge."""
        count, zero = len(fields), jnp.zeros(self.tangent.columns, fields.dtype)
        pick = lambda solves, index: jax.tree.map(lambda leaf: leaf[index], solves)
        # The floor follows the tangent's scale, so that it exposes a ridge that swamps all of it.
        floor = jnp.minimum(ridges[0] / 100, float(jnp.finfo(fields.dtype).eps) * self.top**2)
        if method == "dual":
            solves = jax.lax.map(lambda task: self.dual(*task), (fields, ridges))
            start = jnp.where(solves.converged[0], solves.update[0], zero)
            return solves, self.primal(fields[0], floor, start) if bias else pick(solves, 0)

        def one(first: Array, task: tuple[Array, Array, Array]) -> tuple[Array, Solve]:
            field, ridge, position = task
            solve = self.primal(field, ridge, jnp.where(position == count, first, zero))
            return jnp.where(position == 0, solve.update, first), solve

        if bias:  # In the same loop as the others, so that CG is compiled once.
            fields, ridges = jnp.vstack([fields, fields[0]]), jnp.append(ridges, floor)
        solves = jax.lax.scan(one, zero, (fields, ridges, jnp.arange(len(fields))))[1]
        return pick(solves, slice(count)), pick(solves, -1 if bias else 0)

    def _restarted_cg(
        self,
        operator: Product,
        residual: Callable[[Array], tuple[Array, Array]],
        start: Array,
        extra: Array,
        ridge: Array,
        goal: Array,
    ) -> tuple[Array, Array, Array, Array]:
        """Lineax's CG, restarted from the recomputed residual until that is below `goal`."""
        eps = float(jnp.finfo(start.dtype).eps)
        # Lineax takes a Rayleigh quotient under 200 eps n for a breakdown, so lift the spectrum.
        smallest = jnp.maximum(ridge, jnp.square(eps * self.top))
        lift = max(1.0, 2000 * eps * start.size) / jnp.where(smallest > 0, smallest, 1)
        lifted = lx.FunctionLinearOperator(
            lambda v: lift * operator(v),
            jax.ShapeDtypeStruct(start.shape, start.dtype),
            lx.positive_semidefinite_tag,
            closure_convert=False,
        )

        def cycle(state: tuple) -> tuple:
            point, _, _, steps, restarts, _ = state
            error, extra = residual(point)
            direction, size = normalise(error)
            done = ~(size > goal) | (steps >= self.max_steps) | (restarts == _RESTARTS)
            solver = lx.CG(
                rtol=0.0,
                atol=jnp.maximum(0.5 * goal / size, eps),  # type: ignore[arg-type]
                norm=jnp.linalg.norm,
                stabilise_every=None,
                max_steps=jnp.where(done, 0, self.max_steps - steps),  # type: ignore[arg-type]
            )
            change, _, statistics = solver.compute(solver.init(lifted, {}), direction, {})
            broke = ~jnp.isfinite(change).all()
            point = jnp.where(done | broke, point, point + size * lift * change)
            steps += jnp.asarray(statistics["num_steps"], jnp.int32)
            return point, error, extra, steps, restarts + 1, done | broke

        zero = jnp.zeros((), jnp.int32)
        state = (start, start, extra, zero, zero, jnp.asarray(False))
        return jax.lax.while_loop(lambda state: ~state[-1], cycle, state)[:4]


class Spectral(NamedTuple):
    """The thin SVD `B = left diag(values) right`, which gives every ridge at once."""

    problem: RidgeProblem
    left: Array
    values: Array
    right: Array

    @classmethod
    def of(cls, matrix: Array, tolerance: Array, max_steps: int) -> "Spectral":
        # LAPACK need not return on NaN; the caller reports it from the products.
        finite = jnp.where(jnp.isfinite(matrix), matrix, 0)
        left, values, right = jnp.linalg.svd(finite, full_matrices=False)
        problem = RidgeProblem(Tangent.of_matrix(matrix), values[0], tolerance, max_steps)
        return cls(problem, left, jnp.where(values > problem.resolution, values, 0), right)

    def coordinates(self, field: Array) -> Array:
        return jnp.matmul(field, self.left, precision=HIGHEST)

    def solve(self, field: Array, ridge: Array) -> Solve:
        """The filter `sigma / (sigma^2 + ridge)` on each singular direction."""
        kept = self.values > 0
        values = jnp.where(kept, self.values, 1)
        filtered = jnp.where(kept, self.coordinates(field) / (values + ridge / values), 0)
        update = jnp.matmul(filtered, self.right, precision=HIGHEST)
        return self.problem.check(field, ridge, update, jnp.zeros((), jnp.int32))

    def distance(self, field: Array) -> Array:
        """The norm of the part of `field` outside the numerical range."""
        inside = jnp.where(self.values > 0, self.coordinates(field), 0)
        return jnp.linalg.norm(field - jnp.matmul(self.left, inside, precision=HIGHEST))


def solve_in_box(
    problem: RidgeProblem, field: Array, ridge: Array, free: Solve, lower: Array, upper: Array
) -> Solve:
    """The ridge problem under `lower <= u <= upper`, by accelerated projected gradient.

    It starts from the clipped free solution and takes no step if that was inside already.
    Momentum restarts when it points uphill (O'Donoghue and Candes, 2015).
    """
    forward, transpose = problem.tangent.forward, problem.tangent.transpose
    # The margin covers a largest singular value that power iteration underestimates.
    curvature = 1.25 * jnp.square(problem.top) + ridge
    pull = normalise(transpose(field))[1]

    def step(state: tuple) -> tuple:
        last, ahead, momentum = state
        gradient = transpose(field - forward(ahead)) - ridge * ahead
        update = jnp.clip(ahead + gradient / curvature, lower, upper)
        verdict = problem.judge(curvature * (update - ahead), pull, update)
        uphill = jnp.sum((update - ahead) * (update - last.update)) < 0
        momentum = jnp.where(uphill, 1, momentum)
        following = (1 + jnp.sqrt(1 + 4 * momentum**2)) / 2
        ahead = update + (momentum - 1) / following * (update - last.update)
        return Solve(update, last.remainder, *verdict, last.steps + 1), ahead, following

    def running(state: tuple) -> Array:
        return ~inside & ~state[0].converged & (state[0].steps < problem.max_steps)

    start = jnp.clip(free.update, lower, upper)
    inside = jnp.all(start == free.update)
    first = Solve(
        start, free.remainder, free.optimality, inside & free.converged, jnp.zeros((), jnp.int32)
    )
    solve = jax.lax.while_loop(running, step, (first, start, jnp.ones((), field.dtype)))[0]
    return solve._replace(remainder=field - forward(solve.update))
