"""Averages over a standard Gaussian: Gauss-Hermite grids, and Sobol points."""

import functools
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, UInt32

from .checks import check_count, is_traced
from .jaxlib import random_bits
from .linalg import dot

MAX_GRID = 2**24
_MAX_NODES = 256
_STRETCH = 3.0
_LEAST_WEIGHT = 1e-16  # That of a point nine standard deviations out.
_OVERFLOW_WEIGHT = 1e-3  # About 4.5 out, beyond all plain points.


def gauss_hermite(k: int, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Points `(nodes^k, k)` and weights that sum to one, for a standard Gaussian in `k` dimensions.

    The rule is exact for polynomials of degree below `2 nodes` in each coordinate, so five nodes
    give the risk of `he2` models. It takes at most 256 nodes and `2^24` points.
    """
    k, nodes = check_count("k", k), check_count("nodes", nodes)
    if nodes > _MAX_NODES or nodes**k > MAX_GRID:
        raise ValueError(
            f"A grid takes at most {_MAX_NODES} nodes per axis and {MAX_GRID:,} points, but "
            f"{nodes}^{k} were asked for."
        )
    line, weights = np.polynomial.hermite_e.hermegauss(nodes)
    index = np.indices((nodes,) * k).reshape(k, -1).T
    return line[index], (weights / weights.sum())[index].prod(1)


@functools.lru_cache(maxsize=4)
def sobol_grid(axes: int, samples: int, seed: int = 0) -> UInt32[np.ndarray, "axes samples"]:
    """The first points of a scrambled Sobol sequence, as 32-bit fractions."""
    from scipy.stats import qmc  # Importing scipy.stats takes half a second.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Counts other than 2^j are still unbiased.
        points = qmc.Sobol(axes, bits=32, seed=seed).random(samples)
    return np.ascontiguousarray((points.T * 2**32).astype(np.uint32))


def sobol_normals(axes: int, samples: int, seed: int = 0) -> Float[np.ndarray, "samples axes"]:
    """`sobol_grid` as standard normals on the host, in float64. Each seed is independent."""
    from scipy.special import ndtri

    return ndtri((sobol_grid(axes, samples, seed).T + 0.5) / 2.0**32)


def shifted_normals(grid: ArrayLike, key: PRNGKeyArray, sets: int, dtype: DTypeLike) -> Array:
    """Normals `(sets, axes, samples)`, each set from a random digital shift of `grid`.

    Each column is exactly standard normal, while the columns together cover the space more evenly
    than independent draws. Different sets give independent averages.
    """
    grid = jnp.asarray(grid)
    bits = grid ^ jax.random.bits(key, (sets, len(grid), 1), jnp.uint32)
    # The top bit is the sign, so that float32 resolves both tails equally well.
    tail = ((bits & 0x7FFFFFFF).astype(dtype) + 0.5) / 2.0**32
    return jnp.where(bits >> 31 == 1, -1, 1).astype(dtype) * jax.scipy.special.ndtri(tail)


def with_tails(
    points: Float[Array, "axes n"],
    subspace: Float[Array, "k axes"],
    directions: Float[Array, "count axes"],
) -> tuple[Float[Array, "axes n"], Float[Array, " n"]]:
    """Standard normal `points` moved into the tails, and their weights, of mean one.

    Half of the mean of `He_8(z)^2` lies beyond `|z| = 3.7`, where 4,096 plain points have one. So
    half of the points stay, a quarter is stretched in the span of the orthonormal rows `subspace`,
    and the rest along one of the `directions` each. Every point is weighted by the normal density
    over that of this whole mixture, which is at most two (defensive importance sampling).
    """
    (axes, n), k = points.shape, len(subspace)
    directions = jax.lax.stop_gradient(directions)
    lengths = jnp.linalg.norm(directions, axis=1, keepdims=True)
    units = jnp.where(lengths > 0, directions / lengths, jnp.eye(1, axes, dtype=points.dtype))
    # A polynomial of degree 16 has its mean near the squared radius `k + 16`.
    joint_scale = min(math.sqrt(1 + 16 / k), _STRETCH)
    # Consecutive Sobol points cover the space evenly, so each part takes a run of them.
    plain, jointly, singly = jnp.split(points, [n - 2 * (n // 4), n - n // 4], axis=1)
    jointly += (joint_scale - 1) * dot(subspace.T, dot(subspace, jointly))
    owners = np.arange(n // 4) * len(units) // max(n // 4, 1)
    own = units[owners].T
    singly += (_STRETCH - 1) * own * jnp.sum(own * singly, axis=0)
    points = jnp.hstack([plain, jointly, singly])

    def density_ratio(squares: Array, scale: float, rank: int) -> Array:
        return jnp.exp(jnp.minimum(squares * (1 - scale**-2) / 2 - rank * math.log(scale), 60))

    counts = jnp.asarray(np.bincount(owners, minlength=len(units)), points.dtype)
    in_subspace = jnp.sum(dot(subspace, points) ** 2, axis=0)
    mixture = plain.shape[1] + jointly.shape[1] * density_ratio(in_subspace, joint_scale, k)
    mixture += dot(counts, density_ratio(dot(units, points) ** 2, _STRETCH, 1))
    # Points so far out that they cannot matter are dropped, before they overflow a loss.
    matters = n / mixture > _LEAST_WEIGHT
    weights = jnp.where(matters, n / mixture, 0)
    return jnp.where(matters, points, 0), weights / weights.mean()


def weighted_mean(values: PyTree, weights: Float[Array, " n"] | None) -> PyTree:
    """The mean over the last axis of each array, with weights of mean one."""
    if weights is None:
        return jax.tree.map(lambda x: x.mean(-1), values)
    # A loss such as `-log(sigmoid)` overflows far out in a tail, where its true value is harmless.
    is_far_out = weights < _OVERFLOW_WEIGHT
    return jax.tree.map(
        lambda x: jnp.mean(weights * jnp.where(is_far_out & ~jnp.isfinite(x), 0, x), -1), values
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def normals(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Those of `jax.random.normal` in float32, so that both precisions get the same data."""
    bits = random_bits(key, math.prod(shape))
    # The top 23 bits fill the fraction of a float32 between 1 and 2.
    uniform = jax.lax.bitcast_convert_type(bits >> 9 | 0x3F800000, jnp.float32) - 1
    centred = 2 * uniform + np.nextafter(np.float32(-1), np.float32(0))
    return (np.float32(2**0.5) * jax.lax.erf_inv(centred)).reshape(shape).astype(dtype)


def check_moments(overlap: Float[ArrayLike, "m k"], gram: Float[ArrayLike, "m m"]) -> None:
    """Refuse `M` and `Q` unless some `W` has `W W*^T = M` and `W W^T = Q`."""
    shapes = np.shape(overlap), np.shape(gram)
    if len(shapes[0]) != 2 or shapes[1] != (shapes[0][0],) * 2 or not shapes[0][0]:
        raise ValueError(
            f"overlap must be (m, k) and gram (m, m), with m at least 1, but their shapes are "
            f"{shapes[0]} and {shapes[1]}."
        )
    if is_traced((overlap, gram)):
        return
    M, Q = np.asarray(overlap, np.float64), np.asarray(gram, np.float64)
    # Moments are often computed in float32, as sums over many columns, and handed over in float64.
    slack = 1e-4 * np.abs(Q).max()
    if np.abs(Q - Q.T).max() > slack:
        raise ValueError(
            "No weights have this gram: it is W W^T, so it must be symmetric, but it is not."
        )
    lowest = np.linalg.eigvalsh(Q - M @ M.T)[0]
    if lowest < -slack:
        raise ValueError(
            "No weights have this overlap and gram: gram - overlap @ overlap.T must be positive "
            "semidefinite, since it is the Gram matrix of W outside the teacher's subspace, but it "
            f"has the eigenvalue {lowest:.3g}."
        )
