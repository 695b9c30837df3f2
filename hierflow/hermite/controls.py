"""Controls for a hierarchy: teachers without one, and a student without depth."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core.checks import Numbers, as_float, check_count
from .._core.linalg import dot, inner
from ..models import HermiteTable, Teacher
from ..models.table import hermite_values
from ..models.teachers import Target, as_teacher
from . import targets
from .indexing import SECTORS, basis

_ORDERS = np.arange(1, SECTORS)


def table_of(teacher: Target, factors: Numbers = (1,) * SECTORS) -> HermiteTable:
    """A teacher's orders 0 to 4, each times a factor. `[1, 1, 0, 1, 1]` takes order 2 out.

    All tables of `k` coordinates list the same terms, so they share compiled programs.
    """
    teacher, factors = as_teacher(teacher), as_float("factors", factors, 1)
    if len(factors) != SECTORS:
        raise ValueError(f"factors needs one entry per order 0..4, not {len(factors)}.")
    terms = targets.expansion_of(teacher).coefficients
    return _table(np.asarray(terms) * np.asarray(factors)[basis(teacher.k).orders], teacher.k)


def flat_teacher(teacher: Target) -> HermiteTable:
    """`c + a He_2(z_1) + b He_3(z_2) + e He_4(z_3)`, with a teacher's energy at each order.

    No order reveals the direction of another. An order 1 of the teacher goes along `z_1`.
    """
    table = table_of(teacher)
    terms, listed = np.asarray(table.coefficients), basis(table.dimension)
    if table.dimension < 3:
        raise ValueError(f"A flat teacher needs 3 coordinates, but this reads {table.dimension}.")
    flat = np.where(listed.orders == 0, terms, 0)
    for order, axis in zip(_ORDERS, (0, 0, 1, 2)):
        own = listed.orders == order
        square = (listed.factorials * terms**2)[own].sum() / math.factorial(order)
        flat[own & (listed.indices[:, axis] == order)] = np.sqrt(square)
    return _table(flat, table.dimension)


def _table(terms: np.ndarray, k: int) -> HermiteTable:
    return HermiteTable(dict(zip(map(tuple, basis(k).indices.tolist()), terms)))


class Shallow(eqx.Module):
    """`f(x) = a0 + sum_j sum_r a_rj He_r(W_j x)` for `r = 1..4`: one layer of learned quartics.

    It has `width (d + 4) + 1` parameters. Give a `Task` its `first_layer=lambda m: m.W`.
    """

    W: Float[Array, "width d"]
    a0: Float[Array, ""]
    readouts: tuple[Float[Array, " width"], ...]

    @classmethod
    def init(
        cls, key: PRNGKeyArray, dimension: int, width: int, *, row_norm: float = 0.3
    ) -> "Shallow":
        """Rows of about `row_norm`, and readouts that give each order a tenth of unit size."""
        shape = check_count("width", width), check_count("dimension", dimension) + len(_ORDERS)
        noise = jax.random.normal(key, shape)
        readouts = tuple(0.1 * noise[:, -r] / math.factorial(r) ** 0.5 for r in _ORDERS)
        return cls(row_norm * noise[:, :dimension] / dimension**0.5, jnp.zeros(()), readouts)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        values = hermite_values(dot(self.W, x)[:, None], _ORDERS[:, None])
        return self.a0 + jnp.sum(jnp.stack(self.readouts, axis=1) * values)

    def sector_errors(self, teacher: Teacher) -> Float[Array, " 5"]:
        """`E_0 .. E_4` for unit variances, against a Hermite table or a `ThreeLayer`. Exact."""
        if not targets.is_algebraic(teacher):
            raise TypeError("This needs the teacher's coefficients; see hf.hermite.table_of.")
        terms, listed = targets.exact_expansion(teacher.target).coefficients, basis(teacher.k)
        gram, overlap = inner(self.W, self.W), teacher.coordinates(self.W)
        # He_r of a row whose squared norm is 1 + e also has parts at the orders r - 2 and r - 4.
        (a1, a2, a3, a4), e = self.readouts, jnp.diag(gram) - 1
        pure = a1 + 3 * e * a3, a2 + 6 * e * a4, a3, a4
        errors = [(self.a0 + jnp.sum(e * a2 + 3 * e**2 * a4) - terms[0]) ** 2]
        for order, own in zip(_ORDERS.tolist(), pure):
            sector = listed.sector(order)
            along = dot(jnp.prod(overlap[:, None] ** listed.indices[sector], -1), terms[sector])
            mixed = dot(own, dot(gram**order, own) - 2 * along) * math.factorial(order)
            errors.append(mixed + jnp.sum(listed.factorials[sector] * terms[sector] ** 2))
        return jnp.stack(errors).astype(self.W.dtype) / 2
