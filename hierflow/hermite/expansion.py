"""The coefficient map `theta -> c(theta)` of a model with `he2` links."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._core.checks import HIGHEST
from ..models.three_layer import ThreeLayer, check_single
from .indexing import basis, square_table

# Up to this dimension a dense product with the table of squares beats a scatter.
_DENSE_DIMENSION = 4
# Up to this length a sum written out term by term fuses into one loop.
_UNROLLED_TERMS = 8


def coefficients(model: ThreeLayer) -> Float[Array, " terms"]:
    """`c_g = E[f He_g] / g!` in the order of `basis(d)`, by exact polynomial algebra.

    The model needs `he2` links and `d <= 20`. The cost is of order `m2 d^4`.
    """
    check_quartic(model)
    return expand(model)


def coefficient_jacobian(model: ThreeLayer) -> Float[Array, "terms parameters"]:
    """`dc/dtheta`, with the parameters flattened in field order, each row-major."""
    flat, unravel = ravel_pytree(model)
    return jax.jacfwd(lambda theta: coefficients(unravel(theta)))(flat)


def check_quartic(model: Any) -> None:
    """Refuse a model whose expansion is not finite algebra."""
    check_single("The model", model)
    if not model.is_quartic:
        raise ValueError(
            "Exact Hermite coefficients need he2 links in both layers. For other links, "
            "PopulationRisk gives the risk, its curvature and the sector errors by quadrature."
        )


def expand(model: ThreeLayer) -> Float[Array, " terms *runs"]:
    """The coefficients of one model, or of many whose leaves share trailing axes.

    Both `q_i` and the second preactivations are quadratics, so only `s_j` needs a product.
    """
    V, b, d = model.V, model.b, model.V.shape[1]
    runs, quadratic = model.a0.shape, basis(d).sector(2)

    products = jnp.concatenate([V[:, i : i + 1] * V[:, i:] for i in range(d)], axis=1)
    counts = (2 / basis(d).factorials[quadratic]).astype(V.dtype).reshape(-1, *[1] * len(runs))
    mean = _total(jnp.swapaxes(V, 0, 1) ** 2) + b * b - 1
    q = jnp.concatenate([mean[:, None], 2 * b[:, None] * V, counts * products], axis=1)

    U = V if model.U is None else model.U
    skip = _extend(jnp.concatenate([model.c[:, None], U], axis=1), quadratic.stop, axis=1)
    h = skip + _total(jnp.swapaxes(model.A, 0, 1)[:, :, None] * q[:, None])
    squares = _square(_total((model.beta[:, None] * h)[:, :, None] * h[:, None]), d)

    first = _total(model.alpha[:, None] * q)
    constant = first[0] + model.a0 - _total(model.beta)
    return squares + _extend(jnp.concatenate([constant[None], first[1:]]), len(squares), axis=0)


def _square(outer: Float[Array, "a a *runs"], d: int) -> Float[Array, " terms *runs"]:
    """The coefficients of `sum_ab outer_ab He_a He_b`, for symmetric `outer`."""
    terms, pairs, weights = square_table(d)
    rows, columns = (index[pairs] for index in np.triu_indices(len(outer)))
    size, weights = len(basis(d).orders), weights.astype(outer.dtype)
    if d > _DENSE_DIMENSION:
        scaled = outer[rows, columns] * weights.reshape(-1, *[1] * (outer.ndim - 2))
        return jax.ops.segment_sum(scaled, terms, size)
    table = np.zeros((size, len(outer) ** 2), outer.dtype)
    table[terms, rows * len(outer) + columns] = weights
    flat = jnp.dot(table, outer.reshape(len(outer) ** 2, -1), precision=HIGHEST)
    return flat.reshape(size, *outer.shape[2:])


def _total(array: Array) -> Array:
    return sum(array[1:], array[0]) if len(array) <= _UNROLLED_TERMS else array.sum(0)


def _extend(array: Array, size: int, axis: int) -> Array:
    return jnp.pad(array, [(0, size - n if i == axis else 0) for i, n in enumerate(array.shape)])
