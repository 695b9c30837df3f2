"""The recursion of the second moments `Z = E[z z^T]`, in strides that grow with the time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .problem import Regression
from .rule import ROUNDING, Coefficients, LinearRule

Second = Float[Array, "entries modes"]  # The upper triangle of each mode's `Z`.

_TOLERANCE = 1e-4  # Of a stride's first-order error in the loss. Extrapolation leaves far less.
_NEGLIGIBLE = 1e-36  # Following the decay of a smaller loss would only cost time.
_LONGEST = 1 / 32  # Of the time so far. This bounds the errors that the loss does not show.
_SAMPLES, _MOST_CHANGE = 128, 0.05  # At so many steps of a stride, the rule may differ so much.


class Progress(NamedTuple):
    """The moments at some step, with the next stride to try and the longest that is allowed."""

    second: Second
    clock: Array
    stride: Array
    longest: Array


class Recursion(NamedTuple):
    """Of one problem under one rule. With `skips`, the rule's clock can be set to any time."""

    problem: Regression
    rule: LinearRule
    skips: Bool[Array, ""]

    def begin(self, start: Float[Array, "2 2 modes"]) -> Progress:
        """From the moments of each mode's error and target."""
        of_error = self.rule.start[self.problem.parts].T
        basis = jnp.stack([of_error, jnp.zeros_like(of_error).at[-1].set(1)])
        i, j = np.triu_indices(len(of_error))
        second = (start[:, :, None] * basis[:, None, i] * basis[:, j]).sum((0, 1))
        return Progress(second, self.rule.first_clock, jnp.ones(()), jnp.array(2.0**31))

    def errors(self, second: Second, rule: Coefficients) -> Float[Array, " 2"]:
        """The mean squared errors of the weights that take the gradient, and of the scored ones."""
        score = rule.score[self.problem.parts].T
        i, j = np.triu_indices(len(score))
        scored = ((1 + (i != j))[:, None] * score[i] * score[j] * second).sum(0)
        return jnp.stack([second[0], scored]) @ self.problem.variances + self.problem.floor

    def stride(self, now: Progress, step: Array, until: Array) -> tuple[Progress, Array]:
        """One stride, taken whole and in two parts. If those differ, it is only made shorter."""
        allowed = jnp.minimum(jnp.minimum(now.stride, now.longest), _LONGEST * step)
        length = jnp.clip(jnp.floor(allowed), 1, until - step)
        offsets = jnp.floor(jnp.arange(_SAMPLES) * jnp.maximum(1, length / _SAMPLES))
        offsets = jnp.minimum(offsets, length - 1).at[-1].set(length - 1)
        clocks = self._clocks(now.clock, jnp.append(offsets, length))
        rules = jax.vmap(self.rule.coefficients)(clocks[:-1])
        middle = (jnp.minimum(length, _SAMPLES).astype(int) - 1) // 2
        a, b = offsets[middle] + 1, length - offsets[middle] - 1

        def part(latest: Second, given: tuple) -> tuple[Second, tuple]:
            sample, steps, continues = given
            rule = jax.tree.map(lambda x: x[sample], rules)
            second, is_stable = self._steps(jnp.where(continues, latest, now.second), rule, steps)
            return second, (second, is_stable, self.errors(second, rule))

        plan = jnp.array([-1, middle, -1]), jnp.array([length, a, b]), np.array([0, 0, 1], bool)
        parts, ((whole, *_), stable, (rough, _, fine)) = jax.lax.scan(part, now.second, plan)
        # `h` steps err in proportion to `h (h - 1)`, which Richardson's extrapolation cancels.
        weight = (a * (a - 1) + b * (b - 1)) / (2 * a * b)
        second = jnp.where(length <= 2, parts, parts + weight * (parts - whole))

        error = jnp.max(jnp.abs(fine - rough) / (jnp.abs(fine) + _NEGLIGIBLE))
        values = jnp.hstack([x.reshape(_SAMPLES, -1) for x in rules])
        largest, at_ends = jnp.abs(values).max(0), jnp.abs(values[:: _SAMPLES - 1]).max(0)
        change = jnp.max(jnp.ptp(values, axis=0) / (_MOST_CHANGE * largest + ROUNDING))
        strain = jnp.maximum(jnp.sqrt(error / _TOLERANCE), change)
        strain = jnp.where(stable.all() & jnp.isfinite(strain), strain, jnp.inf)
        # After a spike in the rule, strides stay short enough to see the next one.
        spiked = jnp.any(largest > (1 + _MOST_CHANGE) * at_ends + ROUNDING)
        longest = jnp.where(spiked, jnp.maximum(length, _SAMPLES), now.longest)

        is_taken = (strain <= 1) | (length <= 2)  # Single steps are exact.
        stride = jnp.maximum(length * jnp.clip(0.9 / strain, 0.25, 2), 2)
        second, clock = (jnp.where(is_taken, *pair) for pair in zip((second, clocks[-1]), now))
        return Progress(second, clock, stride, longest), step + is_taken * length

    def _clocks(self, clock: Array, offsets: Array) -> Float[Array, "offsets clock"]:
        def set_forward() -> Array:
            later = jax.vmap(self.rule.tick)(clock + (offsets[:, None] - 1) * self.rule.pace)
            return jnp.where(offsets[:, None] > 0, later, clock)

        def run_on(clock: Array, steps: Array) -> tuple[Array, Array]:
            return (jax.lax.fori_loop(0, steps, lambda _, x: self.rule.tick(x), clock),) * 2

        gaps = jnp.diff(offsets, prepend=0).astype(int)
        return jax.lax.cond(self.skips, set_forward, lambda: jax.lax.scan(run_on, clock, gaps)[1])

    def _steps(self, second: Second, rule: Coefficients, steps: Array) -> tuple[Second, Array]:
        """All steps but the last by implicit Euler, and that one exactly; and if that is stable."""
        variances, counts, parts, floor, noise, scale = self.problem[:6]
        push = scale * rule.push[parts].T
        drift = jnp.moveaxis(rule.drift[parts], 0, -1).at[:, 0].add(variances * push)
        # `T Z T^T - Z` is written in `T - 1`, since a slow mode's `T` is one to within rounding.
        (i, j), one = np.triu_indices(len(push)), np.eye(len(push))[..., None]
        left, right = drift[i][:, :, None], drift[j][:, None]
        change = left * right + left * one[j][:, None] + one[i][:, :, None] * right
        change = change[:, i, j] + (i != j)[:, None] * change[:, j, i]
        # A gradient's variance is `v (MSE + v e^2)` on a Gaussian input, and `MSE - e^2` on a bias.
        kick, sign = push[i] * push[j] * variances, jnp.where(parts == parts[0], 1, -1)
        change = change.at[:, 0].add(noise * kick * variances * sign)

        implicit, feed = jnp.maximum(steps - 1, 0), noise * counts
        matrix = np.eye(len(i))[..., None] - implicit * change
        free, response = _solve(matrix, jnp.stack([second, implicit * kick], axis=1))
        gain = variances @ (feed * response[0])
        source = feed * (variances @ free[0] + floor) / (1 - gain)
        second = free + source * response
        second += jnp.minimum(steps, 1) * ((change * second).sum(1) + source * kick)
        # An implicit step that is too long would damp a real instability. It shows in these signs.
        return second, (gain < 1) & jnp.all(variances * response[0] > -ROUNDING)


def _solve(matrix: Float[Array, "n n modes"], sides: Float[Array, "n k modes"]) -> Array:
    """Gauss-Jordan on all modes at once. A poor pivot spoils one stride, which is tried again."""

    def eliminate(row: Array, table: Array) -> Array:
        scaled = table[row] / table[row, row]
        return (table - table[:, row, None] * scaled).at[row].set(scaled)

    table = jax.lax.fori_loop(0, len(matrix), eliminate, jnp.concatenate([matrix, sides], axis=1))
    return jnp.moveaxis(table[:, len(matrix) :], 1, 0)
