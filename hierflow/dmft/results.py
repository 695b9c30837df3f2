"""Two-time kernels, with their standard errors."""

import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._core.checks import as_float, check_choice
from .._core.linalg import inner
from .._core.results import AbstractResult, Evidence
from ..task.gaussian.verdicts import has_parted

Kernel = Float[Array, "time time rows columns"]
Layers = tuple[tuple[str, int], ...]
"""The name and the count of rows of each block of `W`."""

_TOGETHER = 1.1
"""Solves diverge together if the last does so within this factor of the first one's step."""


class Kernels(AbstractResult):
    """Two-time kernels. Entry `[t, s]` is a matrix over the rows of `W`, for `t, s = 0..steps`.

    `w` is one column of `sqrt(d) W` at the weights where gradients are taken, and `g = dloss/dh`
    belongs to one sample. Each field `x` has its standard error in `x_error`. Direct training
    measures only the correlation.

    Attributes:
        correlation: `C(t, s) = W_t W_s^T`.
        response: `R(t, s) = dw_t/dw_s`, the response to a kick to the weights at step `s`.
        memory: `(dw_t/du_s) / ratio`, where `u` is a force added to the gradient. A sample feels
            its own past through `sum_s memory[t, s] g_s`.
        gradient_response: `E[dg_t/dh_s]`. At `s = t` it is the mean Hessian in `h`.
        noise_covariance: `E[g_t g_s^T] / ratio`, the covariance of the force `u`.
    """

    layers: Layers = eqx.field(static=True, repr=False)
    correlation: Kernel
    correlation_error: Kernel
    response: Kernel | None = None
    response_error: Kernel | None = None
    memory: Kernel | None = None
    memory_error: Kernel | None = None
    gradient_response: Kernel | None = None
    gradient_response_error: Kernel | None = None
    noise_covariance: Kernel | None = None
    noise_covariance_error: Kernel | None = None

    @classmethod
    def from_weights(
        cls, weights: Float[ArrayLike, "runs time m d"], layers: Layers | None = None
    ) -> "Kernels":
        """The correlation of simulated runs, from `W` as an observable at every step.

        `layers` names its blocks of rows, as the `layers` of a closure's kernels do. For inputs
        of another variance than one, multiply the weights by its root first.
        """
        weights = as_float("weights", weights, 4)
        m = weights.shape[2]
        layers = layers or (("W", m),)
        if sum(rows for _, rows in layers) != m:
            raise ValueError(f"The layers {dict(layers)} must add up to the {m} rows of weights.")
        flat = jax.lax.collapse(weights, 1, 3)
        return kernels_of(layers, {"correlation": jax.vmap(inner)(flat, flat)})

    @property
    def evidence(self) -> Evidence:
        """That of the curves which they came with."""
        return Evidence.MEASUREMENT if self.response is None else Evidence.CONJECTURE

    def between(self, first: str, second: str | None = None) -> "Kernels":
        """The kernels within one layer, or from `second` at step `s` to `first` at step `t`."""
        if not self.layers:
            raise ValueError("These kernels are already those of one pair of layers.")
        rows, second = layer_rows(self.layers), first if second is None else second
        check_choice("first", first, list(rows))
        check_choice("second", second, list(rows))
        block = jax.tree.map(lambda kernel: kernel[..., rows[first], rows[second]], self)
        return dataclasses.replace(block, layers=())


def with_errors(solves: dict[str, PyTree], exact: bool = False) -> dict[str, PyTree]:
    """The mean over axis 0 of each entry, and its standard error under `name_error`."""

    def error(values: Array) -> Array:
        if len(values) == 1:
            return values[0] * (0 if exact else jnp.nan)
        return jnp.std(values, axis=0, ddof=1) / len(values) ** 0.5

    means = jax.tree.map(lambda values: values.mean(0), solves)
    return means | {f"{name}_error": jax.tree.map(error, solves[name]) for name in solves}


def layer_rows(layers: Layers) -> dict[str, slice]:
    """The rows of `W` that each layer holds."""
    ends = itertools.accumulate(rows for _, rows in layers)
    return {name: slice(end - rows, end) for (name, rows), end in zip(layers, ends)}


def kernels_of(layers: Layers, solves: dict[str, Array]) -> Kernels:
    """The mean of matrices `(solves, time * m, time * m)` by name."""
    m = sum(rows for _, rows in layers)

    def by_step(matrices: Array) -> Array:
        solves, rows, _ = matrices.shape
        return jnp.asarray(matrices).reshape(solves, rows // m, m, -1, m).swapaxes(2, 3)

    return Kernels(layers, **with_errors(jax.tree.map(by_step, solves)))


def parted(overlap: Float[ArrayLike, "solves time m k"], gram: ArrayLike) -> Bool[Array, " time"]:
    """`has_parted`, unless all solves diverge together. Then the step is too large for each."""
    finite = jnp.isfinite(gram).all((-1, -2))
    ends = jnp.argmin(finite, axis=1)
    together = ~finite[:, -1].any() & (ends.max() <= _TOGETHER * ends.min() + 1)
    return has_parted(jnp.asarray(overlap), jnp.asarray(gram)) & ~together
