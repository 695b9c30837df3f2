"""Velocity fields for flows: `field(gradient, params, time)` gives `d params / d time`."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._core.checks import check_positive
from .._core.patterns import best_match, check_patterns
from ..optim import spectral_power
from ..optim.leaves import flatten
from ..optim.settings import Moment, Setting, check_blocks, check_scalar, evaluate


class GradientFlow(eqx.Module):
    """`d theta / dt = -clock * gradient`. Time `t` matches `t / learning_rate` small steps.

    Args:
        clocks: Multipliers by leaf path, as in `hf.muon`, with the time in place of the step. A
            clock of zero freezes its block.
    """

    clocks: dict[str, Setting]

    def __init__(self, *, clocks: Mapping[str, Setting] | None = None) -> None:
        self.clocks = check_blocks("clocks", clocks)

    def __call__(self, gradient: PyTree, params: PyTree, time: Array) -> PyTree:
        return _descend(gradient, self.clocks, Moment(time, gradient, params))


class MuonFlow(eqx.Module):
    """Muon in continuous time: matrices follow the spectral map, and vectors the gradient.

    The unit-RMS map jumps at a zero gradient, and for power 0 at every drop in rank, which no
    solver can follow. So each singular value `s` becomes `s (s^2 + smoothing^2)^((power - 1) / 2)`,
    scaled by the root mean square of the `(s^2 + smoothing^2)^(power / 2)`. Well above `smoothing`
    this is `hf.spectral_power`, and well below it the direction slows to a gradient flow.

    Args:
        power: The spectral power of every matrix.
        smoothing: In units of the gradient's singular values. A smaller one makes the flow stiffer.
        powers: Powers by leaf path, as in `hf.muon`, with the time in place of the step.
        clocks: Multipliers on the velocity, given like `powers`.
    """

    power: ArrayLike
    smoothing: ArrayLike
    powers: dict[str, Setting]
    clocks: dict[str, Setting]

    def __init__(
        self,
        power: ArrayLike = 0.0,
        *,
        smoothing: ArrayLike = 1e-3,
        powers: Mapping[str, Setting] | None = None,
        clocks: Mapping[str, Setting] | None = None,
    ) -> None:
        check_scalar("power", power)
        check_positive("smoothing", smoothing)
        self.power, self.smoothing = power, smoothing
        self.powers, self.clocks = check_blocks("powers", powers), check_blocks("clocks", clocks)

    def __call__(self, gradient: PyTree, params: PyTree, time: Array) -> PyTree:
        moment, (names, leaves, structure) = Moment(time, gradient, params), flatten(gradient)
        matrices = [name for name, leaf in zip(names, leaves) if leaf is None or leaf.ndim == 2]
        check_patterns("powers", self.powers, matrices, "matrix")

        def direction(name: str, leaf: Any) -> Any:
            if leaf is None or leaf.ndim < 2:
                return leaf
            if leaf.ndim > 2:
                raise ValueError(f"MuonFlow takes matrices and vectors, not {name} {leaf.shape}.")
            power = _setting("powers", self.powers, self.power, name, leaf, moment)
            return _smoothed(leaf, power, self.smoothing)

        return _descend(structure.unflatten(map(direction, names, leaves)), self.clocks, moment)


def _smoothed(matrix: Float[Array, "m n"], power: Array, smoothing: ArrayLike) -> Array:
    rows, columns = matrix.shape
    if rows > columns:
        return _smoothed(matrix.T, power, smoothing).T
    # [G, smoothing I] has the left singular vectors of G, and full rank whatever G is.
    extra = jnp.asarray(smoothing, matrix.dtype) * jnp.eye(rows, dtype=matrix.dtype)
    mapped = spectral_power(jnp.hstack([matrix, extra]), power)
    return mapped[:, :columns] * (columns / (rows + columns)) ** 0.5


def _descend(directions: PyTree, clocks: dict[str, Setting], moment: Moment) -> PyTree:
    names, gradients, structure = flatten(moment.gradient)
    check_patterns("clocks", clocks, names, "leaf")
    return structure.unflatten(
        None if leaf is None else -_setting("clocks", clocks, 1.0, name, gradient, moment) * leaf
        for name, gradient, leaf in zip(names, gradients, structure.flatten_up_to(directions))
    )


def _setting(
    option: str, given: dict[str, Setting], default: Setting, name: str, leaf: Array, moment: Moment
) -> Array:
    label = best_match(given, name)
    setting = default if label is None else given[label]
    return evaluate(f"{option}[{label!r}]", setting, moment, leaf.dtype, leaf)
