"""The spectrum of random features at a large size, where it no longer depends on their draw.

With latent variances `D`, the point `z = -k (1 - sum D / (D + k) / size)` has the Stieltjes
transform `size / k`. So paths are laid in `k`, and no equation has to be solved along them.
"""

import numpy as np
from scipy.optimize import brentq

from ...task import RandomFeatures

_GROUP_WIDTH, _BIN_WIDTH = 0.02, 0.1  # In the logarithm. The loss errs by a tenth of the square.
_NODES, _EMPTY = 48, 1e-5  # So many on an arc count a million eigenvalues to well within this.


def spectrum_of(data: RandomFeatures) -> tuple[np.ndarray, ...]:
    """Each bin's mean eigenvalue, count and sum of `w*^2`; and the floor."""
    index, size = np.arange(1.0, data.hidden + 1), data.size
    ends = np.geomspace(1, data.hidden + 1, int(np.log(data.hidden) / _GROUP_WIDTH))
    starts = np.unique(ends.astype(int))[:-1] - 1
    counts, powers = np.diff(starts, append=data.hidden), index ** (-2 * data.alpha)
    variances = np.add.reduceat(powers, starts) / counts
    label = np.add.reduceat(powers * index ** (-2 * data.beta), starts)

    def excess(log: complex, power: int) -> float:
        return np.abs(variances / (variances + np.exp(log))) ** power @ counts / size - 1

    # At these real `k`, `z` is zero, and is the lower edge of the spectrum.
    zero, least = (np.exp(brentq(excess, -700, 700, (power,))) for power in (1, 2))
    floor = label @ (zero / (variances + zero))
    beyond = 1.01 * (variances[0] + np.sqrt(variances**2 @ counts / size))
    logs = np.linspace(
        np.log(least), np.log(beyond), max(64, int(np.log(beyond / least) / _BIN_WIDTH))
    )

    # An arc may end as near as `size^-1/2` to a pole, so its nodes crowd geometrically there.
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    length = np.log1p(size**0.5)
    gaps = np.exp(length * (nodes + 1) / 2) / size**0.5
    shares, weights = 1 + size**-0.5 - gaps, weights * gaps * length / 2

    def below(log: float) -> np.ndarray:
        """The sum of the eigenvalues within one arc, their count, and the label's energy."""
        angle = np.pi  # The arc `|k| = r` ends where `z` is real again.
        if excess(log + 1j * angle, 2) > 0:
            angle = brentq(lambda angle: excess(log + 1j * angle, 2), 0, np.pi)
        k = np.exp(log + 1j * angle * shares)
        ratios = variances / (variances + k[:, None])
        z, slope = -k * (1 - ratios @ counts / size), 1 - ratios**2 @ counts / size
        energy = ratios @ (label / (variances + zero)) / (ratios @ (counts / (variances + zero)))
        return size * angle / np.pi * (np.stack([z, k**0, energy]) * slope).real @ weights

    total, count, energy = np.diff(list(map(below, logs[1:])), axis=0, prepend=0).T
    used = count > _EMPTY
    # Filled up to a multiple of 64 bins, most sizes share one compiled program.
    bins = total[used] / count[used], count[used], (energy * count)[used] / total[used]
    return *(np.pad(values, (0, -len(values) % 64)) for values in bins), floor
