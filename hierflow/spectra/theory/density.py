"""What the solution gives at each point: density, distribution, log-potential and the atom."""

import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from ..._core.checks import check_finite, is_traced, numpy_for
from ..._core.linalg import dot
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.trees import blank, select
from .equation import (
    Law,
    Point,
    change_of,
    coordinate_resolvents,
    eliminate,
    mean_block,
    mean_resolvent,
    sum_tiles,
)
from .upper_plane import no_solution, solve_above

_BATCH = 8
"""Points per compiled sweep."""


class BulkSolution(AbstractResult):
    """The limiting spectrum at real points `x`. A point whose status is not ok holds NaN.

    Attributes:
        stieltjes: `S(x + i0)`, which is NaN on an atom.
        density: Of the continuous part, so its integral is one minus the atom.
        distribution: The share of eigenvalues at or below `x`, the atom included.
        log_potential: The mean of `log |eigenvalue - x|`.
        status: One entry per point.
    """

    stieltjes: Complex[Array, "*points m m"]
    density: Float[Array, "*points"]
    distribution: Float[Array, "*points"]
    log_potential: Float[Array, "*points"]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.THEOREM)


@jax.custom_jvp
def _differentiable(law: Law, z: Array, solution: Point) -> tuple[Array, Array]:
    """`P` at `z` and at the lifted point, with the derivative of the implicit function."""
    return solution.at(z), solution.inverse


@_differentiable.defjvp
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple:
    law, _, solution = primals
    change = change_of(solution, law, tangents[:2])
    return _differentiable(*primals), (change, change)


def _log_determinant(law: Law, z: Array, inverse: Array, stieltjes: Array) -> Complex[Array, ""]:
    """The mean of `log(eigenvalue - z)`, from the potential whose extremum is `K(S) = z I`:

    `(ratio E log det(I + S T) - log det(ratio S) - ratio z tr S) / m - 1`, or with unequal
    variances `(ratio E log det(I + S T) + E log det(v D - z) - ratio tr S D) / m`.
    """

    def log_product(pivots: Array) -> Array:
        # Every pivot lies in the lower half plane; only rounding could put it across the cut.
        return jax.lax.complex(jnp.log(jnp.abs(pivots)), -jnp.abs(jnp.angle(pivots))).sum(0)

    def log_pivots(blocks: Array) -> Array:
        return log_product(eliminate(inverse[:, :, None] + blocks, blocks[:, :0])[1])

    def mean(blocks: Array, weights: Array) -> Array:
        return dot(log_pivots(blocks) - own, weights.astype(own.dtype))

    own = log_pivots(jnp.zeros_like(law.blocks[0, :, :, :1]))[0]
    total = sum_tiles(mean, law.blocks, law.weights)
    if law.variances is None:
        total -= z * jnp.trace(stieltjes)
        return (law.ratio * total + own) / law.width - jnp.log(law.ratio) - 1
    block = mean_block(law, inverse)
    coordinates = log_product(coordinate_resolvents(law.variances, block, z)[1])
    total -= jnp.sum(stieltjes * block)
    return (law.ratio * total + jnp.sum(law.variances.shares * coordinates)) / law.width


def _density(law: Law, z: Array, solution: Point) -> Float[Array, ""]:
    """The Stieltjes inversion formula, `Im tr (H - z)^(-1) / (pi m d)`."""
    inverse = _differentiable(law, z, solution)[0]
    value = mean_resolvent(law, inverse, z).imag / jnp.pi
    return jnp.where(solution.in_gap() & (z.imag == 0), 0, jnp.maximum(value, 0))


def _away_from_atom(law: Law, z: Array, solution: Point) -> Array:
    """Where to read the density if an atom inside a band drowns it in rounding; NaN otherwise."""
    stieltjes = jnp.linalg.inv(solution.inverse)
    noise = law.eps * law.ratio * jnp.linalg.norm(solution.inverse) * jnp.sum(abs(stieltjes) ** 2)
    radius = law.eps ** (1 / 3)
    drowned = noise > radius * (1 + _density(law, z, solution))
    drowned &= (z.imag == 0) & (jnp.abs(z) < radius) & ~solution.in_gap()
    return jnp.where(drowned, jnp.sign(z.real) * radius, jnp.nan).astype(z.dtype)


def _solve_with_detour(law: Law, z: Array, last: Point) -> tuple[Point, Array, Point]:
    """The solution at `z`, the point of `_away_from_atom`, and the solution there or again at `z`.

    The two solves are a loop, so that the solver is compiled once.
    """

    def attempt(carry: tuple, _: None) -> tuple:
        point, neighbour = carry
        found = select(jnp.isfinite(point), solve_above(law, point, neighbour), neighbour)
        return (_away_from_atom(law, point, found), found), (point, found)

    tried: Any = jax.lax.scan(attempt, (z, last), length=2)
    points, found = tried[1]
    first, second = (jax.tree.map(operator.itemgetter(index), found) for index in range(2))
    return first, points[1], second


def _visit(law: Law, last: Point, asked: Array, logarithm: bool) -> tuple[Point, BulkSolution]:
    """All values at a point in the law's units, starting from the solution at the one before."""
    # An atom at zero is a pole of `S`, so a point that close is solved at `law.floor` instead.
    at_zero = (asked.imag == 0) & (jnp.abs(asked) < law.floor)
    shift = jnp.where(at_zero, jnp.where(asked.real < 0, -law.floor, law.floor) - asked, 0)
    z = asked + jax.lax.stop_gradient(shift)
    # Derivatives come from the implicit function, and do not pass through the solver's loop.
    solution, detour, beside = _solve_with_detour(*jax.lax.stop_gradient((law, z)), last)
    density = _density(law, jnp.where(jnp.isfinite(detour), detour, z), beside)

    inverse, lifted = _differentiable(law, z, solution)
    stieltjes, lifted_stieltjes = jnp.linalg.inv(jnp.stack([inverse, lifted]))
    stieltjes = jnp.where(solution.in_gap() & (z.imag == 0), stieltjes.real, stieltjes)
    potential = jax.lax.cond(
        logarithm & jnp.isfinite(asked),
        lambda: _log_determinant(law, z, lifted, lifted_stieltjes),
        lambda: jnp.zeros_like(z),
    )
    # A point moved off zero keeps the singular part of an atom. A hard edge stays under this bar.
    mass = -law.ratio * (z * jnp.trace(stieltjes)).real / law.width
    on_atom = at_zero & (mass > jnp.sqrt(law.floor))
    closer = jnp.where(on_atom, asked.real / z.real, 1)
    # Moving the point must not have carried it past a visible share of the spectrum.
    blurred = logarithm & at_zero & (density * law.floor > 5e-3)
    failed = ~(jnp.isfinite(asked) & solution.ok & beside.ok) | blurred
    values = BulkSolution(
        stieltjes=jnp.where(on_atom, jnp.nan, stieltjes) / law.scale,
        density=density / law.scale,
        distribution=jnp.clip(-potential.imag / jnp.pi, 0, 1),
        log_potential=potential.real + mass * jnp.log(closer) + jnp.log(law.scale),
        status=Status.of("not_converged", where=failed),
    )
    return solution, blank(values, failed)


@jax.jit
def _sweep(law: Law, last: Point, points: Array, logarithm: bool) -> tuple[Point, BulkSolution]:
    """Solve at each point from the one before. NaN marks padding, and costs next to nothing."""
    return jax.lax.scan(lambda last, z: _visit(law, last, z, logarithm), last, points)


def values_at(law: Law, points: Array, *, logarithm: bool) -> BulkSolution:
    """At points of any shape with `Im z >= 0`, which are visited from left to right.

    Without `logarithm`, the distribution and the log-potential are left out and mean nothing.
    """
    check_finite("The points x", points)
    # Outside `jit`, NumPy and a Python loop reuse one compiled sweep for every number of points.
    xp, last = numpy_for(law, points), no_solution(law)
    flat = (xp.asarray(points).ravel() / xp.asarray(law.scale)).astype(last.z.dtype)
    order = xp.argsort(flat.real)
    if is_traced(flat) or not flat.size:
        found = _sweep(law, last, flat[order], logarithm)[1]
    else:
        padded, parts = np.pad(flat[order], (0, -flat.size % _BATCH), constant_values=np.nan), []
        for batch in padded.reshape(-1, _BATCH):
            last, part = _sweep(law, last, batch, logarithm)
            parts.append(part)
        found = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    places = xp.argsort(order).reshape(points.shape)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf[places]), found)


def solved_at(law: Law, points: Array, *, logarithm: bool) -> BulkSolution:
    """`values_at`, which outside `jit` raises where it fails."""
    values = values_at(law, points, logarithm=logarithm)
    if not is_traced(values):
        values.status.raise_if_failed("The bulk equation")
    return values


def atom_mass(law: Law) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The mass at zero: `eta ratio Im tr S(i eta) / m` as `eta -> 0`, and whether it is certain."""
    heights = law.scale * law.floor * jnp.array([64, 16, 4, 1], law.floor.dtype)
    return _extrapolate_mass(law, heights, values_at(law, 1j * heights, logarithm=False).stieltjes)


@jax.jit
def _extrapolate_mass(law: Law, heights: Array, stieltjes: Array) -> tuple[Array, Array]:
    """Aitken's method. The heights fall geometrically, and so does what the bands add at each."""
    masses = heights * jnp.trace(stieltjes, axis1=1, axis2=2).imag * law.ratio / law.width
    high, middle, low = masses[:2], masses[1:3], masses[2:]
    rate = jnp.clip((middle - low) / jnp.where(high > middle, high - middle, 1), 0, 0.8)
    rough, mass = low - (middle - low) * rate / (1 - rate)
    # The two estimates part when a band lies too near zero for this precision.
    ok = jnp.isfinite(stieltjes).all() & (jnp.abs(rough - mass) < 2e-3)
    return jnp.where(ok, jnp.where(mass > 0.25 * low[1], jnp.minimum(mass, 1), 0), jnp.nan), ok
