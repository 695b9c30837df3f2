"""What the risk needs of a teacher: its coefficients through order four, and the energy above."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.tracing import jit_anew
from ..models import HermiteTable, Teacher, ThreeLayer
from . import quadrature
from .expansion import expand
from .indexing import SECTORS, basis, positions, sector_products

_POINTS = 2**16


class Expansion(NamedTuple):
    """Coefficients on `basis(k)`, and half the mean square of everything above order four."""

    coefficients: Float[Array, " terms"]
    floor: Float[Array, ""]


def is_quartic(teacher: Teacher) -> bool:
    """Whether the teacher is a `ThreeLayer` with `he2` links."""
    return isinstance(teacher.target, ThreeLayer) and teacher.target.is_quartic


def is_algebraic(teacher: Teacher) -> bool:
    """Whether the teacher's expansion is known without quadrature."""
    return is_quartic(teacher) or isinstance(teacher.target, HermiteTable)


def exact_expansion(target: ThreeLayer | HermiteTable) -> Expansion:
    """The expansion of an algebraic teacher."""
    if isinstance(target, ThreeLayer):
        return Expansion(expand(target), jnp.zeros_like(target.a0))
    places, values = positions(target.dimension), target.coefficients
    low = np.array([sum(index) < SECTORS for index in target.indices])
    where = np.array([places[index] for index in target.indices if sum(index) < SECTORS], int)
    norms = np.array([math.prod(map(math.factorial, g)) for g in target.indices], float)
    floor = (np.where(low, 0, norms).astype(values.dtype) * values**2).sum() / 2
    return Expansion(jnp.zeros(len(places), values.dtype).at[where].set(values[low]), floor)


def expansion_of(teacher: Teacher, points: int | None = None, variant: int = 0) -> Expansion:
    """The expansion of any teacher: exact, or else by quadrature in its own `k` coordinates."""
    if is_algebraic(teacher):
        return exact_expansion(teacher.target)
    basis(teacher.k)  # Refuses too many coordinates before any points are made.
    shape = jax.eval_shape(lambda z: jnp.asarray(teacher.target(z)), jnp.zeros(teacher.k)).shape
    if shape != ():
        raise ValueError(
            f"For a Hermite expansion the teacher must map ({teacher.k},) to a scalar, but it gave "
            f"shape {shape}."
        )
    stretched = teacher.k if quadrature.has_heavy_tails(teacher.target, teacher.k) else 0
    return _project(teacher, quadrature.rule(teacher.k, points or _POINTS, variant, stretched))


@jit_anew
def _project(teacher: Teacher, rule: quadrature.Rule) -> Expansion:
    values = jax.vmap(jax.vmap(teacher.target))(quadrature.points_of(rule, float)).astype(float)
    sets = quadrature.project(values, rule)
    low = sector_products(sets[0], sets[-1], teacher.k).sum()
    return Expansion(sets.mean(0), jnp.maximum(quadrature.mean(values**2, rule) - low, 0) / 2)


def embed(terms: Float[Array, " terms"], k: int, dimension: int) -> Float[Array, " more"]:
    """Coefficients on the first `k` of `dimension` coordinates, listed on `basis(dimension)`."""
    if k == dimension:
        return terms
    places = positions(dimension)
    where = np.array([places[index + (0,) * (dimension - k)] for index in positions(k)])
    return jnp.zeros(len(places), terms.dtype).at[where].set(terms)
