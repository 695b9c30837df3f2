"""The two-time kernels along a solved set of paths.

The march needs only the action of the responses, and reading the kernels off it would invert a
nearly singular `C`. So each path is run again, with the field `omega_s` shaken by a small white
signal `zeta_s`. Correlating the change of `g_t` with `zeta_s` gives `E[dg_t/domega_s]` for every
`s` at once. It is a secant, so it sees kinks; and only the part of the change that comes through
the memory enters for `s < t`, so the noise does not grow with the count of steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._core.linalg import dot, inner
from .._core.paged_rows import PagedRows

_SMOOTH_STRENGTH = 3e-3
"""A secant this short is a derivative, and still far longer than the rounding of float32."""


def shake_strength(samples: int, kinked: ArrayLike) -> Float[Array, ""]:
    """At a kink, the bias goes as `strength^2` and the variance as `1 / (strength * samples)`."""
    return jnp.where(kinked, samples ** (-1 / 3), _SMOOTH_STRENGTH)


class Shake(NamedTuple):
    """The paths that are shaken at one step: `g` as a function of their fields, and the fields.

    Attributes:
        strength: The size of the signal, relative to that of the fields.
    """

    g_at: Callable[[Array], Array]
    h: Float[Array, "m shaken"]
    strength: Float[Array, ""]
    key: PRNGKeyArray


class Responses(NamedTuple):
    """The kernels up to the present step. A step takes time of order `shaken * m^2 * steps`.

    Rows are (step, unit). The columns of a response are all forces, and then all kicks.

    Attributes:
        latest: The response of the present column of `W` and of the optimizer's state.
        of_weights: That of `W` at every step so far.
        of_gradients: `E[dg_t/domega_s]`.
    """

    latest: Float[Array, "m+s 2*rows"]
    of_weights: PagedRows
    of_gradients: PagedRows
    weights: PagedRows
    g: PagedRows
    changes: PagedRows
    signals: PagedRows

    @classmethod
    def empty(cls, rows: Array, m: int, steps: int, shaken: int) -> "Responses":
        """Before the first step of a solve whose iterate has these `rows`."""
        size = (steps + 1) * m
        widths = 2 * size, size, rows.shape[1], shaken, shaken, shaken
        histories = (PagedRows.empty(steps + 1, m, width, rows.dtype) for width in widths)
        return cls(jnp.zeros((len(rows), 2 * size), rows.dtype), *histories)

    def extend(
        self, step: Array, weights: Array, gain: Array, memory: Array, shake: Shake
    ) -> "Responses":
        """Add a step. `gain` is the stepper's, and `memory` multiplies the memory term."""
        (m, count), dtype, size = shake.h.shape, shake.h.dtype, self.of_weights.rows
        this_step = (jnp.arange(size) == m * step + jnp.arange(m)[:, None]).astype(dtype)
        latest = self.latest.at[:m, size:].add(this_step)
        of_weights = self.of_weights.append(latest[:m])

        scale = jnp.maximum(jnp.sum(weights**2, axis=1), jnp.finfo(dtype).eps ** 0.5) ** 0.5
        width = shake.strength * scale[:, None]
        signs = jax.random.rademacher(shake.key, (m, count), dtype)
        shaken = shake.h + width * signs
        remembered = self.changes.combine(memory * latest[:m, :size])
        g, direct, total = jax.vmap(shake.g_at)(jnp.stack([shake.h, shaken, shaken + remembered]))
        signal = signs / (width * count)
        changes, signals = self.changes.append(total - g), self.signals.append(signal)
        instant = dot(inner(direct - g, signal), this_step)
        of_gradient = jnp.where(this_step.any(0), instant, signals.project(total - direct))

        gradient = of_weights.combine(of_gradient).at[:, :size].add(this_step)
        kept = self.of_gradients.append(of_gradient), self.weights.append(weights), self.g.append(g)
        following = dot(gain, jnp.vstack([latest, gradient]))
        return Responses(following, of_weights, *kept, changes, signals)

    def kernels(self, ratio: Array, memory: Array) -> dict[str, Array]:
        """The fields of `Kernels`, each of shape `(rows, rows)`."""
        to_forces, to_kicks = jnp.split(self.of_weights.matrix, 2, axis=1)
        weights, g = self.weights.matrix, self.g.matrix
        return {
            "correlation": inner(weights, weights),
            "response": to_kicks,
            "memory": memory * to_forces,
            "gradient_response": self.of_gradients.matrix,
            "noise_covariance": inner(g, g) / (g.shape[1] * ratio),
        }
