"""When a sector counts as learned: its error falls below a fraction of the teacher's energy."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.checks import as_float, check_positive, is_traced, numpy_for
from ..hermite import PopulationRisk
from ..models import ThreeLayer


class SectorCrossings(eqx.Module):
    """`E_r - threshold_r` for each order, which turns negative when the sector is crossed.

    It serves as the `events` of a flow, and gives the thresholds for `learning_times`.

    Args:
        risk: Gives the sector errors and the teacher's energy.
        fraction: The threshold, as a share of the teacher's energy at each order.
    """

    risk: PopulationRisk
    fraction: Any = eqx.field(default=0.1, converter=functools.partial(as_float, "fraction"))

    def __check_init__(self) -> None:
        check_positive("fraction", self.fraction)
        if not is_traced(self.fraction) and (self.fraction > 1).any():
            raise ValueError(
                f"fraction is a share of the teacher's energy, so it is at most 1, but it is "
                f"{self.fraction}. Write 10% as 0.1."
            )

    @property
    def thresholds(self) -> Float[Array, " 5"]:
        """By order. One that the teacher lacks has `-inf`, and is never crossed."""
        return _thresholds(self.risk.teacher_energy, self.fraction)

    @property
    def feature_thresholds(self) -> Float[Array, " 5"]:
        """`thresholds` with order 0 left out, since a function's mean is no feature."""
        return self.thresholds.at[0].set(-jnp.inf)

    def __call__(self, model: ThreeLayer) -> Float[Array, " 5"]:
        errors = self.risk.sector_errors(model)
        return errors - self.thresholds.astype(errors.dtype)


@jax.jit
def _thresholds(energy: Array, fraction: Array) -> Array:
    present = energy > 100 * jnp.finfo(energy.dtype).eps * energy.sum()
    return jnp.where(present, fraction * energy, -jnp.inf)


def learning_times(
    records: Float[ArrayLike, "*runs time sectors"],
    thresholds: Float[ArrayLike, " sectors"],
    steps: Float[ArrayLike, " time"] | None = None,
) -> Float[np.ndarray, "*runs sectors"]:
    """The first index from which each record stays at or below its threshold, or `inf`.

    A record that dips below and rises again has not been learned, and NaN counts as above.

    Args:
        records: Such as `evolution.runs["sector_errors"]`.
        thresholds: One for each sector, or one for all.
        steps: The step of each record. If given, the result is a step and not an index.
    """
    xp = numpy_for(records, thresholds, steps)
    records, thresholds = xp.asarray(records), xp.asarray(thresholds)
    if records.ndim < 2 or thresholds.shape[-1:] not in ((), (1,), records.shape[-1:]):
        raise ValueError(
            "records must have shape (..., time, sectors), with one threshold for each sector, but "
            f"the shapes are {records.shape} and {thresholds.shape}."
        )
    if xp is np and np.isnan(thresholds).any():
        raise ValueError(f"A threshold is NaN: {thresholds}. Use -inf to leave a sector out.")
    count = records.shape[-2]
    steps = xp.arange(count) if steps is None else xp.asarray(steps)
    if steps.shape != (count,):
        raise ValueError(f"There are {count} records in time, but steps has shape {steps.shape}.")
    above = ~(records <= (thresholds[..., None, :] if thresholds.ndim else thresholds))
    # The index just after the last record that is above. Past the end, it picks the `inf` below.
    first = (above * xp.arange(1, count + 1)[:, None]).max(-2, initial=0)
    return xp.append(steps.astype(float), xp.inf)[first]
