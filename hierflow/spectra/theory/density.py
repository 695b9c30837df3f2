"""What the solution gives at each point: density, distribution, log-potential and the atom."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Complex, Float

from ..._core.checks import HIGHEST, check_finite, is_traced, numpy_for
from ..._core.results import Status
from ..._core.trees import select
from .equation import (
    Law,
    coordinate_resolvents,
    eliminate,
    linearise,
    mean_block,
    mean_resolvent,
    sum_tiles,
)
from .upper_plane import Solution, no_solution, solve_above

_BATCH = 8
"""Points per compiled sweep."""


@jax.custom_jvp
def _differentiable(law: Law, z: Array, solution: Solution) -> tuple[Array, Array]:
    """`P` at `z` and at the lifted point, with the derivative of the implicit function."""
    return solution.at(z), solution.inverse


@_differentiable.defjvp
def _implicit_derivative(primals: tuple, tangents: tuple) -> tuple:
    law, z, solution = primals

    # At a solution, the derivative of Newton's correction is that of the solution itself.
    def newton(law: Law, z: Array) -> Array:
        return linearise(law, solution.inverse, z).correction

    change = jax.jvp(newton, (law, solution.z), tangents[:2])[1]
    return _differentiable(*primals), (change, change)


class Values(NamedTuple):
    """What is known at each point."""

    stieltjes: Complex[Array, "m m"]
    density: Float[Array, ""]
    distribution: Float[Array, ""]
    log_potential: Float[Array, ""]
    ok: Bool[Array, ""]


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
        return jnp.dot(log_pivots(blocks) - own, weights.astype(own.dtype), precision=HIGHEST)

    own = log_pivots(jnp.zeros_like(law.blocks[0, :, :, :1]))[0]
    total = sum_tiles(mean, law.blocks, law.weights)
    if law.variances is None:
        total -= z * jnp.trace(stieltjes)
        return (law.ratio * total + own) / law.width - jnp.log(law.ratio) - 1
    block = mean_block(law, inverse)
    coordinates = log_product(coordinate_resolvents(law.variances, block, z)[1])
    total -= jnp.sum(stieltjes * block)
    return (law.ratio * total + jnp.sum(law.variances.shares * coordinates)) / law.width


def _density(law: Law, z: Array, solution: Solution) -> Float[Array, ""]:
    """The Stieltjes inversion formula, `Im tr (H - z)^(-1) / (pi m d)`."""
    inverse = _differentiable(law, z, solution)[0]
    value = mean_resolvent(law, inverse, z).imag / jnp.pi
    return jnp.where(solution.in_gap() & (z.imag == 0), 0, jnp.maximum(value, 0))


def _away_from_atom(law: Law, z: Array, solution: Solution) -> Array:
    """Where to read the density if an atom inside a band drowns it in rounding; NaN otherwise."""
    stieltjes = jnp.linalg.inv(solution.inverse)
    noise = law.eps * law.ratio * jnp.linalg.norm(solution.inverse) * jnp.sum(abs(stieltjes) ** 2)
    radius = law.eps ** (1 / 3)
    drowned = noise > radius * (1 + _density(law, z, solution))
    drowned &= (z.imag == 0) & (jnp.abs(z) < radius) & ~solution.in_gap()
    return jnp.where(drowned, jnp.sign(z.real) * radius, jnp.nan).astype(z.dtype)


def _solve_with_detour(law: Law, z: Array, last: Solution) -> tuple[Solution, Array, Solution]:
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


def _visit(law: Law, asked: Array, last: Solution, logarithm: ArrayLike) -> tuple[Solution, Values]:
    """All values at one point, starting from the solution at the one before."""
    wanted = jnp.isfinite(asked)
    # An atom at zero is a pole of `S`, so a point that close is solved at `law.floor` instead.
    at_zero = (asked.imag == 0) & (jnp.abs(asked) < law.floor)
    shift = jnp.where(at_zero, jnp.where(asked.real < 0, -law.floor, law.floor) - asked, 0)
    z = asked + jax.lax.stop_gradient(shift)
    # Derivatives come from the implicit function, and do not pass through the solver's loop.
    solution, detour, beside = _solve_with_detour(*jax.lax.stop_gradient((law, z)), last)
    # Padding borrows its neighbour's numbers, so that no NaN reaches a gradient.
    z = jnp.where(wanted, z, last.z)
    density = _density(law, jnp.where(jnp.isfinite(detour), detour, z), beside)

    inverse, lifted = _differentiable(law, z, solution)
    stieltjes, lifted_stieltjes = jnp.linalg.inv(jnp.stack([inverse, lifted]))
    stieltjes = jnp.where(solution.in_gap() & (z.imag == 0), stieltjes.real, stieltjes)
    potential = jax.lax.cond(
        wanted & logarithm,
        lambda: _log_determinant(law, z, lifted, lifted_stieltjes),
        lambda: jnp.zeros_like(z),
    )
    # A point moved off zero keeps the singular part of an atom. A hard edge stays under this bar.
    mass = -law.ratio * (z * jnp.trace(stieltjes)).real / law.width
    on_atom = at_zero & (mass > jnp.sqrt(law.floor))
    closer = jnp.where(on_atom, asked.real / z.real, 1)
    # Moving the point must not have carried it past a visible share of the spectrum.
    blurred = logarithm & at_zero & (density * law.floor > 5e-3)
    return solution, Values(
        jnp.where(on_atom, jnp.nan, stieltjes),
        density,
        jnp.clip(-potential.imag / jnp.pi, 0, 1),
        potential.real + mass * jnp.log(closer),
        wanted & solution.ok & beside.ok & ~blurred,
    )


@jax.jit
def sweep(
    law: Law, points: Complex[Array, " batch"], neighbour: Solution, logarithm: ArrayLike
) -> tuple[Solution, Values]:
    """Solve at each point from the one before. NaN marks padding, and costs next to nothing."""
    return jax.lax.scan(lambda last, z: _visit(law, z, last, logarithm), neighbour, points)


def evaluate(law: Law, points: Complex[Array, " points"], *, logarithm: bool) -> Values:
    """`Values` in the law's units at points with `Im z >= 0`, visited from left to right."""
    # Outside `jit`, NumPy and a Python loop reuse one compiled sweep for every number of points.
    xp, last = numpy_for(law, points), no_solution(law)
    order = xp.argsort(points.real)
    padding = xp.full(-len(points) % _BATCH if len(points) else _BATCH, np.nan, last.z.dtype)
    batches = xp.concatenate([points[order].astype(last.z.dtype), padding]).reshape(-1, _BATCH)
    if is_traced((law, points)):
        parts = jax.lax.scan(lambda last, z: sweep(law, z, last, logarithm), last, batches)[1]
        joined = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), parts)
    else:
        results = []
        for batch in batches:
            last, part = sweep(law, batch, last, logarithm)
            results.append(part)
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)
    return jax.tree.map(lambda leaf: leaf[xp.argsort(order)], joined)


def values_at(law: Law, points: Array, *, logarithm: bool) -> Values:
    """`evaluate` for points of any shape, in the blocks' own units. A failure gives NaN."""
    check_finite("The points x", points)
    xp = numpy_for(law, points)
    scale = xp.asarray(law.scale)
    values = evaluate(law, xp.ravel(xp.asarray(points)) / scale, logarithm=logarithm)
    ok = values.ok
    fields = (
        xp.where(ok[:, None, None], values.stieltjes / scale, np.nan),
        xp.where(ok, values.density / scale, np.nan),
        xp.where(ok, values.distribution, np.nan),
        xp.where(ok, values.log_potential + xp.log(scale), np.nan),
        ok,
    )
    return Values(*(jnp.asarray(f.reshape(points.shape + f.shape[1:])) for f in fields))


def solved_at(law: Law, points: Array, *, logarithm: bool) -> Values:
    """`values_at`, which outside `jit` raises where it fails."""
    values = values_at(law, points, logarithm=logarithm)
    if not is_traced(values.ok) and not np.all(values.ok):
        Status.of("not_converged", where=~values.ok).raise_if_failed("The bulk equation")
    return values


def atom_mass(law: Law) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The mass at zero: `eta ratio Im tr S(i eta) / m` as `eta -> 0`, by Aitken's extrapolation."""
    heights = law.floor * jnp.array([64, 16, 4, 1], law.floor.dtype)
    values = evaluate(law, 1j * heights, logarithm=False)
    return _extrapolate_mass(law, heights, values)


@jax.jit
def _extrapolate_mass(law: Law, heights: Array, values: Values) -> tuple[Array, Array]:
    """The heights fall geometrically, and so does what the bands add to the mass at each."""
    traces = jnp.trace(values.stieltjes, axis1=1, axis2=2).imag
    masses = heights * law.ratio * traces / law.width
    high, middle, low = masses[:2], masses[1:3], masses[2:]
    rate = jnp.clip((middle - low) / jnp.where(high > middle, high - middle, 1), 0, 0.8)
    rough, mass = low - (middle - low) * rate / (1 - rate)
    # The two estimates part when a band lies too near zero for this precision.
    ok = values.ok.all() & (jnp.abs(rough - mass) < 2e-3)
    return jnp.where(mass > 0.25 * low[1], jnp.minimum(mass, 1), 0), ok
