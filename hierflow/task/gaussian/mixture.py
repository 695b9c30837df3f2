"""Gaussian mixtures, and the one that has a data set's class means and covariances."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._core import checks
from ..._core.checks import Numbers, as_examples, as_float, check_finite, check_positive
from ..._core.gaussian import normals
from ..._core.linalg import dot
from ..._core.random import ORDERS, Order
from ..._core.sharding import memory_budget
from ..calling import Learner
from ..data.base import AbstractData, Examples, checked_batch_size
from ..data.dataset import Dataset
from .base import AbstractGaussianData
from .reader import named_places

_SPARE_DEVIATIONS = 7
"""A class has room for this many standard deviations more than its expected count of samples.
Fewer than one draw in 10^10 needs more, and then repeats a sample."""

_COPIES_IN_EIGH = 3  # Taking the roots of covariances holds them three times.


class Mixture(AbstractGaussianData):
    """Gaussian classes: an input is `means[c]` plus noise, for a class `c` drawn at random.

    Args:
        means: `(classes, d)`. With more axes, as for images, `d` counts the entries of an input.
        covariances: `(d,)` variances, one `(d, d)` matrix, or `(classes, d, d)`. They may be
            singular.
        samples: As in `Gaussian`, like `reuse` and `batch_size`.
        weights: The shares of the classes, equal by default.
        labels: The label of each class, a number or an array. By default it is `c`.
        order: Of the minibatches, as in `Dataset`.
    """

    means: Float[Array, "classes *input"]
    covariances: Float[Array, "..."]
    labels: Array
    weights: Float[Array, " classes"]
    samples: int = eqx.field(static=True)
    reuse: bool = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)
    _largest_share: float = eqx.field(static=True, repr=False)
    _roots: Float[Array, "..."] = eqx.field(repr=False)
    order: Order = eqx.field(static=True, default="random")

    def __init__(
        self,
        means: Numbers,
        covariances: Numbers,
        samples: int,
        reuse: bool = True,
        *,
        weights: Numbers | None = None,
        labels: Numbers | None = None,
        batch_size: int | None = None,
        order: Order = "random",
    ) -> None:
        checks.check_choice("order", order, ORDERS)
        self.order, self.means = order, as_float("means", means)
        self.covariances = as_float("covariances", covariances)
        check_finite("means", self.means)
        check_finite("covariances", self.covariances)
        if self.means.ndim < 2 or not self.means.size:
            raise ValueError(f"means must be (classes, d), but it has shape {self.means.shape}.")
        classes, d = len(self.means), self.means[0].size
        if self.covariances.shape not in ((d,), (d, d), (classes, d, d)):
            raise ValueError(
                f"For {classes} classes of {d} inputs, covariances must have shape ({d},), "
                f"({d}, {d}) or ({classes}, {d}, {d}), but it has {self.covariances.shape}."
            )
        self._roots = jnp.asarray(_square_roots(covariances), self.covariances.dtype)
        self.labels = jnp.arange(classes) if labels is None else as_examples("labels", labels)
        shares = np.ones(classes) if weights is None else np.asarray(weights)
        check_positive("weights", shares)
        for name, given in (("labels", self.labels), ("weights", shares)):
            if np.shape(given)[:1] != (classes,):
                raise ValueError(
                    f"{name} needs one entry for each of {classes} classes, but it has shape "
                    f"{np.shape(given)}."
                )
        self.weights = jnp.asarray(shares / shares.sum())
        # Rounded up, so that mixtures with similar shares have the same compiled programs.
        steps = 4 * classes
        self._largest_share = math.ceil(steps * shares.max() / shares.sum()) / steps
        self.samples, self.reuse = checks.check_count("samples", samples), bool(reuse)
        self.batch_size = checked_batch_size(batch_size, self.samples, self.reuse)

    @property
    def classes(self) -> int:
        """Their number."""
        return len(self.means)

    @property
    def inputs(self) -> int:
        """The number `d` of entries of an input."""
        return math.prod(self.means.shape[1:])

    @property
    def known(self) -> list[Examples]:
        return [Examples(self.means, self.labels)]

    def for_learner(self, learner: Learner, first_layer: Any, **labelling: Any) -> Self:
        super().for_learner(learner, first_layer, **labelling)
        return self._read_by(learner, named_places(*learner[:2], first_layer), self.means.shape[1:])

    def label(self, z: Int[Array, " 1"], noise: Array) -> Array:
        return self.labels[z[0]]

    def draw(self, key: PRNGKeyArray, count: int) -> Examples:
        class_key, noise_key = jax.random.split(key)
        classes, places = self.draw_classes(class_key, count)
        if self._roots.ndim < 3:  # One covariance needs no block for each class.
            white = normals(noise_key, (1, count, self.inputs), self.dtype)
            return self.examples(classes, self.times_roots(white)[0])
        white = normals(noise_key, (self.classes, self.room(count), self.inputs), self.dtype)
        return self.examples(classes, self.times_roots(white)[classes, places])

    def examples(self, classes: Int[Array, " n"], noise: Float[Array, "n d"]) -> Examples:
        """The inputs of these classes with this noise around their means, and their labels."""
        means = self.means.astype(noise.dtype)[classes]
        return Examples(means + noise.reshape(means.shape), self.labels[classes])

    def room(self, count: int) -> int:
        """The rows of a block that holds one class's share of `count` samples."""
        expected = count * self._largest_share
        return min(count, math.ceil(expected + _SPARE_DEVIATIONS * (math.sqrt(expected) + 1)))

    def draw_classes(self, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
        """Independent classes, and each sample's place in the block of its class."""
        ends = jnp.cumsum(self.weights[:-1])
        chance = jax.random.uniform(key, (count,), jnp.float32)
        classes = (chance[:, None] >= ends).sum(1)
        seen = jnp.cumsum(classes[:, None] == jnp.arange(self.classes), axis=0)
        places = jnp.take_along_axis(seen, classes[:, None], axis=1)[:, 0] - 1
        return classes, jnp.minimum(places, self.room(count) - 1)

    def times_roots(self, rows: Float[Array, "classes rows d"]) -> Float[Array, "classes rows d"]:
        """Each class's rows times the symmetric square root of its covariance."""
        roots = self._roots.astype(rows.dtype)
        return rows * roots if roots.ndim == 1 else dot(rows, roots)


def twin_of(data: AbstractData, pooled: bool) -> Mixture:
    """The mixture with each class's share, mean and covariance in the training examples.

    Covariances divide by the count, so that the mixture has exactly the examples' first two
    moments.
    """
    if not isinstance(data, Dataset):
        raise TypeError(
            f"A twin is made from a hf.Dataset, but this task has a {type(data).__name__}."
        )
    if not (eqx.is_array(data.x) and eqx.is_array(data.y)) or data.x.ndim < 2:
        raise ValueError("A twin needs one array of inputs, (examples, ...), and one of labels.")
    labels, classes, counts = np.unique(data.y, axis=0, return_inverse=True, return_counts=True)
    if counts.min() < 2:
        raise ValueError(
            f"The class {labels[counts.argmin()].tolist()} has only one example, which gives no "
            "covariance. A twin needs labels that are classes, with at least two examples of each."
        )
    x = np.asarray(data.x).reshape(data.samples, -1)
    d, matrices = x.shape[1], 1 if pooled else len(labels)
    if 8 * matrices * d**2 > (budget := memory_budget(None) / _COPIES_IN_EIGH):
        raise ValueError(
            f"The twin needs {matrices} covariances of {d:,} x {d:,}, above the limit of "
            f"{budget / 2**30:.1f} GiB. Reduce the inputs first, as by pooling pixels."
        )
    means, covariances = np.zeros((len(labels), d)), np.zeros((matrices, d, d))
    for index, count in enumerate(counts):
        members = x[classes.ravel() == index].astype(np.float64)
        means[index] = members.mean(0)
        members -= means[index]
        covariances[index % matrices] += members.T @ members / (len(x) if pooled else count)
    return Mixture(
        means.reshape(-1, *data.x.shape[1:]),
        covariances[0] if pooled else covariances,
        data.samples,
        weights=counts,
        labels=labels,
        batch_size=data.batch_size,
        order=data.order,
    )


def _square_roots(covariances: Numbers) -> np.ndarray:
    """By `eigh` and not by Cholesky, since the covariances of pixels are singular."""
    matrices = np.asarray(covariances, np.float64)
    if matrices.ndim == 1:
        check_positive("covariances", matrices, allow_zero=True)
        return np.sqrt(matrices)
    values, vectors = np.linalg.eigh(matrices)
    # Covariances are often computed in float32, whose rounding makes a zero slightly negative.
    slack = 64 * np.finfo(np.float32).eps * np.abs(values).max(-1)
    if (np.abs(matrices - matrices.mT).max((-1, -2)) > slack).any():
        raise ValueError("A covariance must be symmetric and positive semidefinite; one is not.")
    if (values[..., 0] < -slack).any():
        raise ValueError(
            "A covariance must be positive semidefinite, but one has the eigenvalue "
            f"{values.min():.3g}."
        )
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :] @ vectors.mT
