"""Power-law random features, the standard model of scaling laws."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..._core.checks import check_count, check_finite, check_positive
from ..._core.gaussian import normals
from ..._core.linalg import dot
from ..._core.trees import replaced
from .base import AbstractData, Examples


class RandomFeatures(AbstractData):
    """Fresh batches of `x = F^T u`, labelled by `sum_j j^-beta u_j`.

    The latent `u_j` are independent Gaussians of variance `j^(-2 alpha)`. Each run draws its own
    `F`, with entries of variance `1 / size` (Paquette, Paquette, Xiao and Pennington, 2024).
    An input has `size` entries, a batch `samples` inputs, and `u` has `hidden`, or `4 * size`.
    """

    size: int = eqx.field(static=True)
    alpha: float = eqx.field(static=True)
    beta: float = eqx.field(static=True)
    samples: int = eqx.field(static=True)
    hidden: int = eqx.field(static=True)
    _key: Any = eqx.field(default=None, repr=False)

    def __init__(
        self, size: int, alpha: float, beta: float, samples: int = 1, hidden: int | None = None
    ) -> None:
        self.size, self.samples = check_count("size", size), check_count("samples", samples)
        self.hidden = check_count("hidden", 4 * size if hidden is None else hidden, size + 1)
        check_positive("alpha", alpha, allow_zero=True)
        check_finite("beta", float(beta))
        self.alpha, self.beta = float(alpha), float(beta)

    def draw_frame(self, key: PRNGKeyArray) -> PRNGKeyArray:
        return key  # It stands for `F`, which the theory never needs and which may not fit.

    def in_frame(self, frame: PRNGKeyArray) -> Self:
        return replaced(self, _key=frame)

    def begin(self, key: PRNGKeyArray, test_samples: int) -> tuple[Array, Examples]:
        features = normals(self._key, (self.hidden, self.size), float) / self.size**0.5
        return features, self._examples(features, key, test_samples)

    def batch(self, held: tuple, step: Array, key: PRNGKeyArray) -> Examples:
        return self._examples(held[0], key, self.samples)

    def unseen(self, held: tuple) -> dict:
        return {"test": held[1]}

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        return self.begin(key, count)[1]

    def _examples(self, features: Array, key: PRNGKeyArray, count: int) -> Examples:
        index = jnp.arange(1, self.hidden + 1, dtype=features.dtype)
        latent = normals(key, (count, self.hidden), features.dtype) * index**-self.alpha
        return Examples(dot(latent, features), dot(latent, index**-self.beta))
