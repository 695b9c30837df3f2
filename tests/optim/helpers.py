"""NumPy references for the spectral map."""

import numpy as np


def unit_rms(matrix):
    matrix = np.asarray(matrix, float)
    return matrix / np.sqrt(np.mean(matrix**2, axis=(-2, -1), keepdims=True))


def reference(matrix, power):
    """The map by NumPy's SVD in float64."""
    left, values, right = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    live = values > 1e-13 * values[..., :1]
    mapped = np.where(live, np.where(live, values, 1) ** np.asarray(power)[..., None], 0)
    return unit_rms(left * mapped[..., None, :] @ right)


def with_values(values, shape, seed=0):
    """A matrix with these singular values. The same seed gives the same singular vectors."""
    generator = np.random.default_rng(seed)
    left, right = (np.linalg.qr(generator.normal(size=(side, len(values))))[0] for side in shape)
    return left * np.asarray(values) @ right.T


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def distance(found, wanted):
    """The largest root mean square difference of a matrix; relative, for matrices of unit RMS."""
    difference = np.asarray(found, float) - wanted
    return np.sqrt(np.mean(difference**2, axis=(-2, -1))).max()


def central_difference(function, step=1e-6):
    return (function(step) - function(-step)) / (2 * step)
