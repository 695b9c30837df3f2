"""Functions given by a table of Hermite coefficients."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import HIGHEST, as_float, check_count, check_finite


class HermiteTable(eqx.Module):
    """`f(z) = sum_g c_g He_g(z)`, with probabilists' polynomials of any order.

    Args:
        table: The coefficient `c_g` of each multi-index `g`. For example
            `{(2, 0): 1.0, (1, 2): 0.5}` is `He_2(z_1) + 0.5 z_1 He_2(z_2)`.
    """

    coefficients: Float[Array, " terms"]
    indices: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(self, table: Mapping[tuple[int, ...], Any]) -> None:
        keys = list(table) if isinstance(table, Mapping) else []
        if not keys or not all(isinstance(g, tuple) and 0 < len(g) == len(keys[0]) for g in keys):
            raise ValueError(
                "A Hermite table maps multi-indices of one length to coefficients, as in "
                f"{{(2, 0): 1.0, (1, 2): 0.5}}, but it is {table!r}."
            )
        self.indices = tuple(tuple(check_count(f"An order in {g}", n, 0) for n in g) for g in keys)
        self.coefficients = as_float("The table's coefficients", list(table.values()), 1)
        check_finite("The table's coefficients", self.coefficients)

    @property
    def dimension(self) -> int:
        """The number of coordinates."""
        return len(self.indices[0])

    def __call__(self, z: Any) -> Float[Array, ""]:
        z = as_float("z", z)
        if z.shape != (self.dimension,):
            raise ValueError(f"The table takes shape ({self.dimension},), but got {z.shape}.")
        values = hermite_values(z, self.indices)
        return jnp.dot(values, self.coefficients.astype(z.dtype), precision=HIGHEST)


def hermite_values(
    z: Float[Array, "*batch k"], indices: Sequence[Sequence[int]] | np.ndarray
) -> Float[Array, "*batch terms"]:
    """`He_g(z)` for each multi-index `g`, by the three-term recurrence."""
    degrees = np.asarray(indices)
    powers = [jnp.ones_like(z), z]
    for n in range(1, degrees.max()):
        powers.append(z * powers[n] - n * powers[n - 1])
    stacked = jnp.stack(powers, axis=-1)
    # An index of order r has at most r factors other than He_0, however large k is.
    factors = max(1, (degrees > 0).sum(1).max())
    values = jnp.ones((), z.dtype)
    for axes in np.argsort(-degrees, axis=1)[:, :factors].T:
        values = values * stacked[..., axes, degrees[np.arange(len(degrees)), axes]]
    return values
