"""Gaussian expectations by fixed rules: Gauss-Hermite grids, or Sobol points in more dimensions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._core.checks import HIGHEST
from .._core.chunks import chunked_sum
from .._core.gaussian import MAX_GRID, gauss_hermite, sobol_normals, with_tails
from .._core.jaxlib import as_written
from .._core.polynomials import growth_degree
from ..models.table import hermite_values
from .indexing import basis

_GRID_DIMENSION = 4
_CHUNK_ENTRIES = 2**20


class Rule(NamedTuple):
    """One set of weighted points, or two independent sets whose product estimates a square.

    Squaring noisy coefficients would add their variance to every sector's error.
    """

    points: Float[np.ndarray, "sets n k"]
    weights: Float[np.ndarray, "sets n"]


def variants(k: int) -> range:
    """The variants of `rule` against which its error is estimated."""
    return range(1, 3 if k <= _GRID_DIMENSION else 5)


@functools.lru_cache(maxsize=32)
def rule(k: int, points: int, variant: int = 0, stretched: int = 0) -> Rule:
    """A rule of about `points` points. Other variants are finer grids, or other scramblings.

    With `stretched`, Sobol points reach into the tails, along that many first axes together and
    along each axis alone. A grid does so anyway.
    """
    if k <= _GRID_DIMENSION:
        nodes = min(max(round(points ** (1 / k)), 5), 100)
        finest = min(2 * nodes, int(MAX_GRID ** (1 / k)))
        grid, weights = gauss_hermite(k, (nodes, nodes + 1, finest)[variant])
        return Rule(grid[None], weights[None])
    count = 2 ** (max(points - 1, 2).bit_length() - 1)
    sets = [sobol_normals(k, count, seed) for seed in (2 * variant, 2 * variant + 1)]
    if not stretched:
        return Rule(np.stack(sets), np.full((2, count), 1 / count))
    with jax.core.eval_context():
        moved = jax.vmap(jax.jit(with_tails), (0, None, None))(
            np.stack(sets).mT, np.eye(stretched, k), np.eye(k)
        )
    return Rule(np.asarray(moved[0], float).mT, np.asarray(moved[1], float) / count)


def has_heavy_tails(function: Callable[[Array], Array], inputs: int) -> bool:
    """Whether a function may grow faster than a square, so that plain points miss its norm."""
    return growth_degree(lambda x: function(x), jax.ShapeDtypeStruct((inputs,), jnp.float32)) > 2


def points_of(on: Rule, dtype: DTypeLike) -> Float[Array, "sets n k"]:
    """The points, as an array for compiled code."""
    return as_written(jnp.asarray(on.points, dtype))


def mean(values: Float[Array, "sets n"], on: Rule) -> Float[Array, ""]:
    """The expectation of a function, from its values at the rule's points."""
    return (on.weights.astype(values.dtype) * values).sum(1).mean()


def project(values: Float[Array, "sets n"], on: Rule) -> Float[Array, "sets terms"]:
    """Each set's estimate of the Hermite coefficients through order four."""
    terms, dtype = basis(on.points.shape[-1]), values.dtype

    def moments(chunk: tuple[Array, Array]) -> Array:
        polynomials = hermite_values(chunk[0], terms.indices)
        return jnp.einsum("ns,nst->st", chunk[1], polynomials, precision=HIGHEST)

    data = points_of(on, dtype).swapaxes(0, 1), (on.weights.astype(dtype) * values).T
    total = chunked_sum(moments, data, max(1, _CHUNK_ENTRIES // len(terms.orders)))
    return total / terms.factorials.astype(dtype)
