"""Following the real solution through a gap, up to the edge that ends it.

A real `P` is the true solution at `x` exactly when `dP/dx` is negative definite, and the inertia of
`P` and of every `P + T` tells one gap from another. So each accepted point is proved to lie in the
gap, and an edge is the limit of accepted points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.trees import select
from .dyson import Law, is_negative_definite, linearise

_MAX_PASSES = 2000
_NEWTON_STEPS = 7


class Point(NamedTuple):
    """The solution at a real `x` outside the support."""

    x: Float[Array, ""]
    inverse: Float[Array, "m m"]
    slope: Float[Array, "m m"]
    inertia: Int[Array, " 2"]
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
    radius: Array
    slack: Array
    x: Array
    inverse: Array
    error: Array
    tries: Array
    passes: Array
    done: Array
    edge: Array
    ok: Array


def _resolution(law: Law, x: Array) -> Array:
    return jnp.maximum(law.eps**0.6, 8 * law.tolerance(x))


def _propose(law: Law, anchor: Point, step: Array, limit: Array, direction: Array) -> Array:
    """The next `x`. An atom may sit at zero, so zero is passed in one hop of two floors."""
    here, wanted = direction * anchor.x, direction * anchor.x + step
    wanted = jnp.where(here < -law.floor, jnp.minimum(wanted, -law.floor), wanted)
    wanted = jnp.where((here >= -law.floor) & (here < law.floor), law.floor, wanted)
    return direction * jnp.minimum(wanted, direction * limit)


def _one_pass(law: Law, state: _March, limit: Array, direction: Array) -> _March:
    old, step = state.anchor, linearise(law, state.inverse, state.x)
    length = jnp.abs(state.x - old.x)
    hop = old.ok & (jnp.abs(old.x) <= law.floor) & (jnp.abs(state.x) <= law.floor)
    same_gap = ~old.ok | hop | (step.inertia == old.inertia).all()
    valid = is_negative_definite(step.slope) & same_gap
    # On the way a rough solve is enough, since stepping back by its error stays inside the gap.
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
    secant = jnp.where(old.ok & ~hop & (growth > 1e-3), jnp.abs(new.x - old.x) / growth, jnp.inf)
    distance = jnp.where(accept, secant, state.distance)
    surprise = jnp.abs(length + secant - state.distance) / length
    margin = jnp.where(accept & (surprise < 0.3), jnp.maximum(surprise, 0.02), 0.3)
    # A failure may have been a poor guess, so a run of successes forgets it.
    streak = jnp.where(accept, state.streak + 1, 0)
    ahead = jnp.where((streak < 4) & (state.blocked > length), state.blocked - length, jnp.inf)
    blocked = jnp.where(accept, ahead, length)
    radius = jnp.where(accept, jnp.maximum(state.radius, 2 * length), length)
    stride = jnp.minimum(jnp.minimum(radius, 0.55 * blocked), (1 - margin) * distance)
    x = _propose(law, anchor, stride, limit, direction)
    move = x - anchor.x
    guess = anchor.inverse + 2 * move / (1 + jnp.sqrt(1 - abs(move) / distance)) * anchor.slope

    close = distance < _resolution(law, anchor.x)
    cornered = reject & (hop | ~old.ok | (length < 2 * law.tolerance(anchor.x)))
    arrived = accept & (state.x == limit)
    beyond = jnp.where(~arrived & (distance < 4 * _resolution(law, anchor.x)), distance, 0)
    edge = anchor.x + direction * beyond
    # A Newton iteration that merely stalls on a gentle slope has not shown an edge.
    steep = jnp.linalg.norm(anchor.slope) > 1.5 * law.ratio * law.width**0.5
    moved = state._replace(
        anchor=anchor,
        distance=distance,
        blocked=blocked,
        streak=streak,
        radius=radius,
        slack=0.05 * margin * jnp.abs(move),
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
        anchor=Point(x, guess, guess, jnp.zeros(2, jnp.int32), no),
        distance=infinity,
        blocked=infinity,
        streak=count,
        radius=0.7 * jnp.abs(x) + law.floor,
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
    newton = lambda law: linearise(law, point.inverse, point.x).correction
    change = jax.jvp(newton, (law,), tangents[:1])[1]
    # At a fold `P` can only move along the fold, so `x` absorbs the change. An edge that is set
    # by a node of negligible weight shows no fold, and gets no derivative.
    folds = jnp.linalg.norm(point.slope) > 5 * law.ratio * law.width**0.5
    factor = jnp.where(folds, -law.scale / jnp.trace(point.slope), jnp.nan)
    return edge_of(law, stop), factor * jnp.trace(change)
