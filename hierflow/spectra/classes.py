"""A `Mixture` with one covariance, as Gaussian inputs of unequal variances plus an offset.

In the covariance's eigenbasis an input is `sqrt(v) x + mean[c]`, for a white `x` and a class `c`.
The offsets have a small rank, so they leave the bulk as it is and make outliers. The means are
never whitened, so they may have a part along which no class varies.
"""

import operator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from ..task import Mixture
from ..task.gaussian.matrix import DenseMatrix
from ..task.gaussian.mixture_source import ClassSamples
from .history import History, Inputs

_WHOLE = 1 - 1e-4
"""A direction lies in a span if this share of its squared length does, which float32 can tell."""


class Classes(NamedTuple):
    """The offsets of a run's inputs. `Gaussian` data have none.

    Attributes:
        means: Over all copies, each of which holds `1 / sqrt(copies)` of the mean.
        centres: The mean of `h` in each class.
    """

    means: Float[np.ndarray, "classes d"]
    centres: Float[np.ndarray, "classes m"]
    shares: Float[np.ndarray, " classes"]

    def pick(self, normals: Float[np.ndarray, "n 1"]) -> Int[np.ndarray, "n 1"]:
        """A class for each standard normal, so that quasi-random nodes get the right shares."""
        return np.searchsorted(np.cumsum(self.shares)[:-1], ndtr(normals))

    def members(self, labels: Float[np.ndarray, "n labels"]) -> Float[np.ndarray, "n classes"]:
        """One-hot rows. The only label of a mixture's sample is its class."""
        return (labels[:, :1] == np.arange(len(self.shares))).astype(labels.dtype)


class Eigenbasis(NamedTuple):
    """Of a mixture's covariance. `axes` are its columns, or `None` if it is diagonal already."""

    variances: Float[np.ndarray, " d"]
    axes: Float[np.ndarray, "d d"] | None

    @classmethod
    def of(cls, data: Mixture) -> "Eigenbasis":
        covariance = np.asarray(data.covariances, np.float64)
        if covariance.ndim == 1:
            return cls(covariance, None)
        values, axes = np.linalg.eigh(covariance)
        # A blank pixel's variance comes out as rounding, which would pass for one that is isolated.
        rounding = 8 * np.finfo(data.covariances.dtype).eps * values[-1]
        return cls(np.where(values > rounding, values, 0), axes)

    def turn(self, rows: Float[np.ndarray, "rows copies*d"]) -> np.ndarray:
        """The same vectors, with each copy in the eigenbasis."""
        if self.axes is None:
            return rows
        return (rows.reshape(-1, len(self.axes)) @ self.axes.astype(rows.dtype)).reshape(rows.shape)

    def problem(self, data: Mixture, weights: np.ndarray) -> tuple[np.ndarray, Classes]:
        """The weights of all copies in white coordinates, and the classes."""
        copies = weights.shape[1] // len(self.variances)
        means = np.asarray(data.means, weights.dtype).reshape(len(data.means), -1)
        means, weights = np.tile(means, copies) / copies**0.5, weights / copies**0.5
        white = self.turn(weights) * np.tile(np.sqrt(self.variances), copies).astype(weights.dtype)
        return white, Classes(self.turn(means), means @ weights.T, np.asarray(data.weights, float))

    def inputs(self, samples: ClassSamples, width: int) -> Inputs:
        """One white matrix of all samples, from the one that training keeps for each class."""
        matrices, classes, places = jax.device_get(samples)
        if isinstance(matrices, DenseMatrix):
            return DenseMatrix(
                jax.device_put(self.turn(np.asarray(matrices.entries[classes, places])))
            )
        count = len(matrices.columns.basis.written)
        each = [
            History.of(jax.tree.map(operator.itemgetter(index), samples.matrices), width)
            for index in range(count)
        ]
        # All classes were asked about the same weights. But where a query held nothing new, each
        # made up a direction. Training never used those, so they are forgotten on both sides.
        overlaps = np.hstack([each[0].right @ own.right.T for own in each])
        right = _whole(overlaps / count**0.5) @ each[0].right
        images = np.zeros((len(right), len(classes)), right.dtype)
        lefts, gradients = [], []
        for index, own in enumerate(each):
            members = np.flatnonzero(classes == index)
            images[:, members] = right @ own.right.T @ own.images[:, places[members]]
            mixing = _whole(own.left[:, places[members]])
            lefts.append(np.zeros((len(mixing), len(classes)), right.dtype))
            lefts[-1][:, members] = mixing @ own.left[:, places[members]]
            gradients.append(mixing @ own.gradients)
        return History(self.turn(right), images, np.vstack(lefts), self.turn(np.vstack(gradients)))


def _whole(parts: np.ndarray) -> np.ndarray:
    """The combinations of orthonormal rows that lose no length when only `parts` of them count."""
    lengths, axes = np.linalg.eigh(parts @ parts.T)
    return axes[:, lengths > _WHOLE].T
