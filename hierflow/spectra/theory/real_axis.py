"""Following the real solution through a gap, up to the edge that ends it.

A real `P` is the true solution at `x` exactly when `dP/dx` is negative definite, and the inertia of
`P` and of every `P + T` tells one gap from another. So each accepted point is proved to lie in the
gap, and an edge is the limit of accepted points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..._core.trees import select
from .equation import Law, is_negative_definite, linearise

_MAX_PASSES = 2000
"""Passes over the nodes before a march gives up. An edge usually takes a few dozen."""
_NEWTON_STEPS = 7
"""Newton's method converges in fewer from a good guess, so after these the step is too long."""
_FIRST_STRIDE = 0.7
"""The first step, as a share of the distance to zero, where an atom may sit."""
_VISIBLE_GROWTH = 1e-3
"""A smaller relative growth of `|dP/dx|^2` may be rounding, and says nothing about the edge."""
_LEAST_MARGIN, _MOST_MARGIN = 0.02, 0.3
"""The share of the estimated distance to the edge that a step leaves untravelled."""
_BACK_OFF = 0.55
"""After a failure, go a little over half of the way to the point that failed."""
_RETRY_AFTER = 4
"""The number of good steps in a row after which a point that failed is tried again."""
_ROUGH_SHARE = 0.05
"""The error allowed at a point on the way, as a share of the margin that its step left."""
_RADIUS_GROWTH = 2
"""After a success, the next step may be this many times as long."""
_SHORTEST_STEP = 2
"""In Newton tolerances. If a step this short fails, a shorter one would differ only by rounding."""
_ABOVE_NOISE = 8
"""In Newton tolerances. A march stops this far from an edge, where solutions are still distinct."""
_TRUSTED_REACH = 4
"""In resolutions. The estimated rest of the way is added to the edge only if it is this short."""
_STEEP, _FOLDED = 1.5, 5.0
"""Multiples of the far value of `|dP/dx|`, which diverges at an edge. Above the first a stalled
march has reached an edge, and above the second that edge has a usable derivative."""


class Point(NamedTuple):
    """The solution at a real `x` outside the support."""

    x: Float[Array, ""]
    inverse: Float[Array, "m m"]
    slope: Float[Array, "m m"]
    inertia: Int[Array, " 3"]
    ok: Bool[Array, ""]


class Stop(NamedTuple):
    """Where a march ended: at its limit, or at an edge just beyond `point`."""

    point: Point
    edge: Float[Array, ""]
    ok: Bool[Array, ""]


class _March(NamedTuple):
    anchor: Point
    distance: Array
    """The estimated distance from the anchor to the edge."""
    blocked: Array
    """The distance from the anchor to the last point that failed. It is only a hint."""
    streak: Array
    """The number of points accepted in a row."""
    radius: Array
    """The longest step allowed. It grows after a success."""
    slack: Array
    """The error allowed at the point being solved."""
    x: Array
    inverse: Array
    error: Array
    tries: Array
    """The Newton steps spent on the point being solved."""
    passes: Array
    done: Array
    edge: Array
    ok: Array


def _resolution(law: Law, x: Array) -> Array:
    """The distance from an edge at which the march stops."""
    return jnp.maximum(law.resolution, _ABOVE_NOISE * law.tolerance(x))


def _steepness(law: Law, point: Point) -> Array:
    """`|dP/dx|` over its value far from the bulk."""
    return jnp.linalg.norm(point.slope) / (law.ratio * law.width**0.5)


def _propose(law: Law, anchor: Point, step: Array, limit: Array, direction: Array) -> Array:
    """The next `x`. An atom may sit at zero, so stop at `floor` before it and resume past it."""
    here, wanted = direction * anchor.x, direction * anchor.x + step
    wanted = jnp.where(here < -law.floor, jnp.minimum(wanted, -law.floor), wanted)
    wanted = jnp.where((here >= -law.floor) & (here < law.floor), law.floor, wanted)
    return direction * jnp.minimum(wanted, direction * limit)


def _one_pass(law: Law, state: _March, limit: Array, direction: Array) -> _March:
    old, step = state.anchor, linearise(law, state.inverse, state.x)
    length = jnp.abs(state.x - old.x)
    # A hop crosses zero, where an atom may change the inertia without ending the gap.
    hop = old.ok & (jnp.abs(old.x) <= law.floor) & (jnp.abs(state.x) <= law.floor)
    same_gap = ~old.ok | hop | (step.inertia == old.inertia).all()
    valid = is_negative_definite(step.slope) & same_gap
    # A point on the way need not be solved exactly. A solution with error e is exact for a shift
    # of x by at most e, so the point is recorded that far back, where it is surely in the gap.
    rough = old.ok & (state.x != limit) & (jnp.abs(state.x) > law.floor)
    tolerance = jnp.maximum(law.tolerance(state.x), jnp.where(rough, state.slack, 0))
    accept = valid & (step.error <= tolerance)
    stalled = ~(step.error < state.error) | (state.tries >= _NEWTON_STEPS)
    reject = ~accept & ((~valid & old.ok) | stalled)

    back = jnp.where(rough, -direction * step.error, 0)
    improved = state.inverse + step.correction
    new = Point(state.x + back, improved + back * step.slope, step.slope, step.inertia, accept)
    anchor = select(accept, new, old)

    # Near a square-root edge 1 / |dP/dx|^2 is linear in x, so a secant finds its zero.
    growth = (jnp.trace(step.slope) / jnp.trace(old.slope)) ** 2 - 1
    grew = old.ok & ~hop & (growth > _VISIBLE_GROWTH)
    secant = jnp.where(grew, jnp.abs(new.x - old.x) / growth, jnp.inf)
    distance = jnp.where(accept, secant, state.distance)
    # The less the estimate of the edge has moved, the closer to it the next step may go.
    surprise = jnp.abs(length + secant - state.distance) / length
    steady = accept & (surprise < _MOST_MARGIN)
    margin = jnp.where(steady, jnp.maximum(surprise, _LEAST_MARGIN), _MOST_MARGIN)
    # After several good steps, go past the point that failed before: it may have failed only
    # through a poor starting guess.
    streak = jnp.where(accept, state.streak + 1, 0)
    remembered = (streak < _RETRY_AFTER) & (state.blocked > length)
    ahead = jnp.where(remembered, state.blocked - length, jnp.inf)
    blocked = jnp.where(accept, ahead, length)
    radius = jnp.where(accept, jnp.maximum(state.radius, _RADIUS_GROWTH * length), length)
    stride = jnp.minimum(jnp.minimum(radius, _BACK_OFF * blocked), (1 - margin) * distance)
    x = _propose(law, anchor, stride, limit, direction)
    move = x - anchor.x
    # This guess follows a square root that has the anchor's slope and ends at the estimated edge.
    guess = anchor.inverse + 2 * move / (1 + jnp.sqrt(1 - abs(move) / distance)) * anchor.slope

    close = distance < _resolution(law, anchor.x)
    cornered = reject & (hop | ~old.ok | (length < _SHORTEST_STEP * law.tolerance(anchor.x)))
    arrived = accept & (state.x == limit)
    beyond = jnp.where(
        ~arrived & (distance < _TRUSTED_REACH * _resolution(law, anchor.x)), distance, 0
    )
    edge = anchor.x + direction * beyond
    # If Newton's method stalls where the slope is still gentle, that is a failure and not an edge.
    steep = _steepness(law, anchor) > _STEEP
    moved = state._replace(
        anchor=anchor,
        distance=distance,
        blocked=blocked,
        streak=streak,
        radius=radius,
        slack=_ROUGH_SHARE * margin * jnp.abs(move),
        x=x,
        inverse=jnp.where(jnp.isfinite(guess), guess, anchor.inverse),
        error=jnp.full_like(step.error, jnp.inf),
        tries=jnp.zeros_like(state.tries),
        done=arrived | close | cornered,
        edge=jnp.where(~arrived & (jnp.abs(edge) <= law.floor), 0, edge),
        ok=anchor.ok & (arrived | close | (cornered & (steep | ~valid))),
    )
    stayed = state._replace(inverse=improved, error=step.error, tries=state.tries + 1)
    return select(accept | reject, moved, stayed)._replace(passes=state.passes + 1)


@jax.jit
def march(law: Law, x: Array, guess: Float[Array, "m m"], limit: Array) -> Stop:
    """Solve at `x` from `guess`, then follow the gap towards `limit`, passing an atom at zero."""
    direction = jnp.where(limit < x, -1, 1).astype(x.dtype)
    no, count, infinity = jnp.asarray(False), jnp.zeros((), jnp.int32), jnp.full_like(x, jnp.inf)
    start = _March(
        anchor=Point(x, guess, guess, jnp.zeros(3, jnp.int32), no),
        distance=infinity,
        blocked=infinity,
        streak=count,
        radius=_FIRST_STRIDE * jnp.abs(x) + law.floor,
        slack=jnp.zeros_like(x),
        x=x,
        inverse=guess,
        error=infinity,
        tries=count,
        passes=count,
        done=no,
        edge=x,
        ok=no,
    )
    end = jax.lax.while_loop(
        lambda state: ~state.done & (state.passes < _MAX_PASSES),
        lambda state: _one_pass(law, state, limit, direction),
        start,
    )
    return Stop(end.anchor, end.edge, end.ok)


@jax.jit
def far_start(law: Law, side: Array) -> tuple[Array, Array, Array]:
    """The arguments of a `march` from beyond the spectrum, on its left (-1) or right (+1)."""
    x = side * law.bound
    return x, law.far_solution(x), -x


@jax.custom_jvp
def edge_of(law: Law, stop: Stop) -> Float[Array, ""]:
    """The edge in the blocks' own units, with the derivative of the implicit function."""
    return jnp.where(law.largest > 0, stop.edge * law.scale, 0)


@edge_of.defjvp
def _edge_derivative(primals: tuple, tangents: tuple) -> tuple:
    law, stop = primals
    point = stop.point

    def newton(law: Law) -> Array:
        return linearise(law, point.inverse, point.x).correction

    change = jax.jvp(newton, (law,), tangents[:1])[1]
    # At an edge the equation's Jacobian is singular, so the change of `P` with the law and its
    # slope in `x` diverge along one direction, and their ratio is the motion of the edge. An edge
    # set by a node of negligible weight shows no such divergence, and gets no derivative.
    folds = _steepness(law, point) > _FOLDED
    factor = jnp.where(folds, -law.scale / jnp.trace(point.slope), jnp.nan)
    return edge_of(law, stop), factor * jnp.trace(change)
