"""Following the real solution through a gap, up to the edge that ends it.

A real `P` is the true solution at `x` exactly when `dP/dx` is negative definite, and the inertia of
`P` and of every `P + T` tells one gap from another. So each accepted point is proved to lie in the
gap, and an edge is the limit of accepted points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._core.trees import select
from .equation import Law, Point, Step, change_of, is_negative_definite, newton

_MAX_PASSES = 2000
"""Passes over the nodes before a march gives up. An edge usually takes a few dozen."""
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


class Stop(NamedTuple):
    """Where a march ended: at its limit, or at an edge just beyond `point`."""

    point: Point
    edge: Float[Array, ""]
    ok: Bool[Array, ""]


class _March(NamedTuple):
    """The last point that was accepted, and what decides the next step from it.

    Attributes:
        distance: The estimated distance to the edge, of which a step leaves the share `margin`.
        blocked: The distance to the last point that failed. It is only a hint.
        streak: The number of points accepted in a row.
        radius: The longest step allowed. It grows after a success.
    """

    anchor: Point
    distance: Array
    margin: Array
    blocked: Array
    streak: Array
    radius: Array
    passes: Array
    done: Array
    ok: Array


def _resolution(law: Law, x: Array) -> Array:
    """The distance from an edge at which the march stops."""
    return jnp.maximum(law.resolution, _ABOVE_NOISE * law.tolerance(x))


def _steepness(law: Law, point: Point) -> Array:
    """`|dP/dx|` over its value far from the bulk."""
    return jnp.linalg.norm(point.slope) / (law.ratio * law.width**0.5)


def _propose(law: Law, state: _March, limit: Array, direction: Array) -> tuple[Array, Array]:
    """The next `x`, and a guess of `P` there. The first is the start itself."""
    anchor, distance = state.anchor, state.distance
    stride = jnp.minimum(state.radius, _BACK_OFF * state.blocked)
    here = direction * anchor.x
    wanted = here + jnp.minimum(stride, (1 - state.margin) * distance)
    # An atom may sit at zero, so stop at `floor` before it and resume past it.
    wanted = jnp.where(here < -law.floor, jnp.minimum(wanted, -law.floor), wanted)
    wanted = jnp.where((here >= -law.floor) & (here < law.floor), law.floor, wanted)
    x = jnp.where(anchor.ok, direction * jnp.minimum(wanted, direction * limit), anchor.x)
    # This guess follows a square root that has the anchor's slope and ends at the estimated edge.
    move = x - anchor.x
    guess = anchor.inverse + 2 * move / (1 + jnp.sqrt(1 - abs(move) / distance)) * anchor.slope
    return x, jnp.where(jnp.isfinite(guess), guess, anchor.inverse)


def _advance(law: Law, state: _March, limit: Array, direction: Array) -> _March:
    """Try one more point."""
    old, (x, guess) = state.anchor, _propose(law, state, limit, direction)
    length = jnp.abs(x - old.x)
    # A hop crosses zero, where an atom may change the inertia without ending the gap.
    hop = old.ok & (jnp.abs(old.x) <= law.floor) & (jnp.abs(x) <= law.floor)
    # A point on the way need not be solved exactly. A solution with error e is exact for a shift
    # of x by at most e, so the point is recorded that far back, where it is surely in the gap.
    rough = old.ok & (x != limit) & (jnp.abs(x) > law.floor)
    tolerance = jnp.maximum(law.tolerance(x), rough * _ROUGH_SHARE * state.margin * length)

    def is_valid(step: Step) -> Array:
        same_gap = ~old.ok | hop | (step.point.inertia == old.inertia).all()
        return is_negative_definite(step.point.slope) & same_gap

    def is_settled(step: Step) -> Array:
        return jnp.where(is_valid(step), step.error <= tolerance, old.ok)

    step, passes = newton(law, x, guess, is_settled, growth=1)
    accept = is_valid(step) & (step.error <= tolerance)
    back = jnp.where(rough, -direction * step.error, 0)
    new = step.point._replace(z=x + back, inverse=step.point.inverse + back * step.point.slope)
    anchor = select(accept, new, old)

    # Near a square-root edge 1 / |dP/dx|^2 is linear in x, so a secant finds its zero.
    growth = (jnp.trace(new.slope) / jnp.trace(old.slope)) ** 2 - 1
    grew = old.ok & ~hop & (growth > _VISIBLE_GROWTH)
    secant = jnp.where(grew, jnp.abs(new.x - old.x) / growth, jnp.inf)
    distance = jnp.where(accept, secant, state.distance)
    # The less the estimate of the edge has moved, the closer to it the next step may go.
    surprise = jnp.abs(length + secant - state.distance) / length
    steady = accept & (surprise < _MOST_MARGIN)
    # After several good steps, go past the point that failed before: it may have failed only
    # through a poor starting guess.
    streak = jnp.where(accept, state.streak + 1, 0)
    remembered = (streak < _RETRY_AFTER) & (state.blocked > length)
    ahead = jnp.where(remembered, state.blocked - length, jnp.inf)

    arrived = (accept & (x == limit)) | (distance < _resolution(law, anchor.x))
    cornered = ~accept & (hop | ~old.ok | (length < _SHORTEST_STEP * law.tolerance(anchor.x)))
    # If Newton's method stalls where the slope is still gentle, that is a failure and not an edge.
    is_edge = (_steepness(law, anchor) > _STEEP) | ~is_valid(step)
    return _March(
        anchor=anchor,
        distance=distance,
        margin=jnp.where(steady, jnp.maximum(surprise, _LEAST_MARGIN), _MOST_MARGIN),
        blocked=jnp.where(accept, ahead, length),
        streak=streak,
        radius=jnp.where(accept, jnp.maximum(state.radius, _RADIUS_GROWTH * length), length),
        passes=state.passes + passes,
        done=arrived | cornered,
        ok=anchor.ok & (arrived | (cornered & is_edge)),
    )


@jax.jit
def march(law: Law, x: Array, guess: Float[Array, "m m"], limit: Array) -> Stop:
    """Solve at `x` from `guess`, then follow the gap towards `limit`, passing an atom at zero."""
    direction = jnp.where(limit < x, -1, 1).astype(x.dtype)
    no, zero, far = jnp.bool_(False), jnp.int32(0), jnp.full_like(x, jnp.inf)
    margin, radius = jnp.full_like(x, _MOST_MARGIN), _FIRST_STRIDE * jnp.abs(x) + law.floor
    end = jax.lax.while_loop(
        lambda state: ~state.done & (state.passes < _MAX_PASSES),
        lambda state: _advance(law, state, limit, direction),
        _March(Point.unsolved(x, guess), far, margin, far, zero, radius, zero, no, no),
    )
    last, is_short = end.anchor.x, end.anchor.x != limit
    is_near = is_short & (end.distance < _TRUSTED_REACH * _resolution(law, last))
    edge = last + direction * jnp.where(is_near, end.distance, 0)
    return Stop(end.anchor, jnp.where(is_short & (jnp.abs(edge) <= law.floor), 0, edge), end.ok)


@jax.custom_jvp
def edge_of(law: Law, stop: Stop) -> Float[Array, ""]:
    """The edge in the blocks' own units, with the derivative of the implicit function."""
    return jnp.where(law.largest > 0, stop.edge * law.scale, 0)


@edge_of.defjvp
def _edge_derivative(primals: tuple, tangents: tuple) -> tuple:
    law, stop = primals
    point = stop.point
    change = change_of(point, law, (tangents[0], jnp.zeros_like(point.z)))
    # At an edge the equation's Jacobian is singular, so the change of `P` with the law and its
    # slope in `x` diverge along one direction, and their ratio is the motion of the edge. An edge
    # set by a node of negligible weight shows no such divergence, and gets no derivative.
    folds = _steepness(law, point) > _FOLDED
    factor = jnp.where(folds, -law.scale / jnp.trace(point.slope), jnp.nan)
    return edge_of(law, stop), factor * jnp.trace(change)
