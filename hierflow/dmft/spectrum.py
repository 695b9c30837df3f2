"""The spectrum of a frozen feature map."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from .._core.checks import as_float, check_count, check_finite, check_positive


class Spectrum(eqx.Module):
    """Feature variances `lambda_i` and teacher weights `w*_i`.

    Args:
        variances: One for each mode.
        teacher: The teacher's weight on each mode. By default all are one.
        counts: How many equal modes each entry stands for. By default one.
    """

    variances: Float[Array, " modes"]
    teacher: Float[Array, " modes"]
    counts: Float[Array, " modes"]

    def __init__(
        self,
        variances: ArrayLike,
        teacher: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
    ) -> None:
        dtype = _common_dtype(variances, teacher)
        given = {"variances": variances, "teacher": teacher, "counts": counts}
        self.variances = as_float("variances", variances, 1).astype(dtype)
        for name, value in given.items():
            array = jnp.ones_like(self.variances) if value is None else as_float(name, value, 1)
            if array.shape != self.variances.shape or not array.size:
                raise ValueError(
                    f"{name} must have one entry for each of one or more modes, but it has "
                    f"{array.size} and there are {self.variances.size} variances."
                )
            setattr(self, name, array.astype(dtype))
        check_positive("variances", self.variances, allow_zero=True)
        check_positive("counts", self.counts)
        check_finite("teacher", self.teacher)

    @classmethod
    def power_law(cls, modes: int, exponent: float, *, resolution: float = 0.0) -> "Spectrum":
        """`lambda_i = i^-exponent` for `i = 1..modes`, with unit teacher weights.

        With a `resolution` such as 0.01, modes whose indices differ by less than that fraction
        share one entry with their mean variance. A million modes then take a thousand entries.
        """
        modes = check_count("modes", modes)
        check_finite("exponent", float(exponent))
        check_positive("resolution", resolution, allow_zero=True)
        if modes > 10**8:
            raise ValueError(f"A power law takes at most 10^8 modes, but {modes} were asked for.")
        variances = np.arange(1.0, modes + 1) ** -exponent
        if not resolution:
            return cls(variances)
        starts = [0]
        while (following := starts[-1] + max(1, int(resolution * starts[-1]))) < modes:
            starts.append(following)
        counts = np.diff([*starts, modes])
        return cls(np.add.reduceat(variances, starts) / counts, counts=counts)


def _common_dtype(*given: ArrayLike | None) -> DTypeLike:
    """The widest float type of the arrays given, at least float32. Lists follow the arrays."""
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(given))
    typed = [leaf.dtype for leaf in arrays if not getattr(leaf, "weak_type", False)]
    typed = [jax.dtypes.canonicalize_dtype(dtype) for dtype in typed]
    return jnp.result_type(jnp.float32, *typed) if typed else jnp.result_type(float)
