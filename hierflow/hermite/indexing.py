"""The Hermite basis through order four, and how its members multiply."""

import functools
import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checks import check_count

SECTORS = 5
MAX_DIMENSION = 20


class Basis(NamedTuple):
    """The multi-indices `g` with `|g| <= 4`, by order and then in falling lexicographic order.

    Attributes:
        indices: `(terms, k)` integers.
        orders: `|g|`.
        factorials: `g!`, the squared norm of `He_g`.
    """

    indices: np.ndarray
    orders: np.ndarray
    factorials: np.ndarray

    def sector(self, order: int) -> slice:
        """The positions of the terms of one order."""
        start, stop = np.searchsorted(self.orders, [order, order + 1])
        return slice(int(start), int(stop))


@functools.cache
def basis(k: int) -> Basis:
    """The `C(k + 4, 4)` Hermite polynomials of order at most four in `k <= 20` coordinates.

    The result has their `indices`, `orders` and `factorials`, and `sector(order)` as a slice.
    """
    if check_count("k", k) > MAX_DIMENSION:
        raise ValueError(
            f"Hermite coefficients are listed for at most {MAX_DIMENSION} coordinates, and {k} "
            f"would need {math.comb(k + 4, 4):,} of them. With he2 links the risk, its curvature "
            "and the sector errors need no list, and work in any dimension."
        )
    indices = np.array(
        [
            np.bincount(np.array(axes, int), minlength=k)
            for order in range(SECTORS)
            for axes in itertools.combinations_with_replacement(range(k), order)
        ]
    )
    table = Basis(indices, indices.sum(1), np.array([1, 1, 2, 6, 24])[indices].prod(1))
    for array in table:
        array.flags.writeable = False
    return table


@functools.cache
def positions(k: int) -> dict[tuple[int, ...], int]:
    """Where each multi-index stands in `basis(k)`."""
    return {tuple(index): place for place, index in enumerate(basis(k).indices.tolist())}


@functools.cache
def square_table(k: int) -> tuple[np.ndarray, ...]:
    """`(term, a, b, weight)`: the square of a quadratic `sum p_a He_a`, as a sparse matrix.

    Each entry has `a <= b`, and adds `weight p_a p_b` to one term. It rests on the product rule
    `He_a He_b = sum_j C(a, j) C(b, j) j! He_(a + b - 2j)` along each axis.
    """
    quadratic = basis(k).indices[basis(k).orders <= 2].tolist()
    entries = []
    for (row, a), (column, b) in itertools.combinations_with_replacement(enumerate(quadratic), 2):
        for shared in itertools.product(*(range(min(x, y) + 1) for x, y in zip(a, b))):
            axes = list(zip(a, b, shared))
            weight = math.prod(math.comb(x, j) * math.perm(y, j) for x, y, j in axes if j)
            term = positions(k)[tuple(x + y - 2 * j for x, y, j in axes)]
            entries.append((term, row, column, weight if a == b else 2 * weight))
    return tuple(np.array(entries).T)


def sector_products(
    left: Float[Array, " terms"], right: Float[Array, " terms"], k: int
) -> Float[Array, " 5"]:
    """`E[f f']` by order, from the coefficients of `f` and `f'`."""
    terms = basis(k).factorials.astype(left.dtype) * left * right
    return jnp.stack([terms[basis(k).sector(order)].sum() for order in range(SECTORS)])
