"""Weighted sums of controllers, and what clipping takes from a step."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._core.checks import check_finite
from ..._core.results import AbstractResult, Evidence, Status
from .controller import Controller


def clipping_statistics(wanted: Array, applied: Array, step: Array, box: float) -> dict[str, Any]:
    """The share of gates that a clip changed, the share on the box, and `|lost| / |step|`."""
    size = jnp.linalg.norm(step)
    return {
        "clipped_fraction": jnp.mean(wanted != applied, dtype=applied.dtype),
        "boundary_fraction": jnp.mean(jnp.abs(applied) >= box, dtype=applied.dtype),
        "clipped_norm": jnp.linalg.norm(wanted - applied) / jnp.where(size > 0, size, 1),
    }


class Composition(AbstractResult):
    """A weighted sum of controllers, and what the box took from it.

    Attributes:
        controller: The sum, clipped to the box.
        unclipped: The sum before clipping.
        clipped: Whether the clip changed each gate.
        clipped_fraction: The share of gates that it changed.
        boundary_fraction: The share of gates that end on the box.
        clipped_norm: `|unclipped - clipped| / |unclipped|`.
    """

    controller: Controller
    unclipped: Controller
    clipped: Bool[Array, " gates"]
    clipped_fraction: Float[Array, ""]
    boundary_fraction: Float[Array, ""]
    clipped_norm: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.EXACT)


def compose(
    controllers: Sequence[Controller],
    weights: Sequence[float] | None = None,
    *,
    box: float | None = None,
) -> Composition:
    """`clip(sum_i weights[i] * controllers[i])` on the union of their gates.

    Args:
        controllers: Controllers for one model.
        weights: One number for each; ones by default.
        box: The bound of the result; by default the smallest of theirs.
    """
    weights = [1.0] * len(controllers) if weights is None else weights
    if not controllers or len(weights) != len(controllers):
        raise ValueError(
            f"compose needs at least one controller and one weight for each, but it has "
            f"{len(controllers)} controllers and {len(weights)} weights."
        )
    check_finite("weights", np.asarray(weights, float))
    first, *rest = [controller * weight for controller, weight in zip(controllers, weights)]
    total = sum(rest, first)
    inside = total.clip(box)
    statistics = clipping_statistics(total.values, inside.values, total.values, inside.box)
    clipped = total.values != inside.values
    return Composition(inside, total, clipped, **statistics, status=Status.of())
