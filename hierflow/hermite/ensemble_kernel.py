"""The coefficient risk, with its own value and gradient for an ensemble on a CPU.

`vmap` puts the runs first, which leaves inner loops of two or three entries that a CPU cannot
vectorise. The kernel puts them last, so every loop is as long as the ensemble. Its sums are scans,
because XLA would fuse written-out sums into each consumer and compute them many times over.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, PyTree

from ..models import ThreeLayer
from .expansion import dense_square_table, expand

Inputs = tuple[ThreeLayer, Array, Array]
"""The model, the target coefficients, and the weight of each squared difference."""

_MAX_DIMENSION = 4


def coefficient_risk(inputs: Inputs) -> Float[Array, ""]:
    """`sum_g scale_g (c_g - target_g)^2`."""
    return (_with_kernel if inputs[0].dimension <= _MAX_DIMENSION else _plain)(inputs)


def _plain(inputs: Inputs) -> Float[Array, ""]:
    model, target, scale = inputs
    return (scale * (expand(model) - target) ** 2).sum()


_plain_with_gradient = jax.value_and_grad(_plain)
_batchable = custom_vmap(_plain_with_gradient)


@_batchable.def_vmap
def _batch(runs: int, mapped: list[PyTree], inputs: Inputs) -> tuple[PyTree, PyTree]:

    def spread(x: Array, yes: bool) -> Array:
        return x if yes else jnp.broadcast_to(x, (runs, *x.shape))

    inputs = jax.tree.map(spread, inputs, mapped[0])

    def on_cpu(inputs: Inputs) -> PyTree:
        out = _runs_last(*jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), inputs))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), out)

    out = jax.lax.platform_dependent(inputs, cpu=on_cpu, default=jax.vmap(_plain_with_gradient))
    return out, jax.tree.map(lambda _: True, out)


# A custom_vmap call cannot be transposed, so higher derivatives take the plain route.
_first_order = jax.custom_jvp(lambda inputs: _batchable(inputs))
_first_order.defjvp(lambda primals, tangents: jax.jvp(_plain_with_gradient, primals, tangents))
_with_kernel = jax.custom_jvp(_plain)


@_with_kernel.defjvp
def _derivative(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, gradient = _first_order(*primals)
    products = jax.tree.map(lambda g, t: (g * t).sum(), gradient, tangents[0])
    return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))


def _runs_last(model: ThreeLayer, target: Array, scale: Array) -> tuple[Array, Inputs]:
    """`_plain_with_gradient` for leaves that have the runs on their last axis."""
    d, runs = model.V.shape[1:]
    table = dense_square_table(d).astype(target.dtype)
    size, affine, beta = table.shape[1], d + 1, model.beta
    second = table.reshape(len(table), -1)
    first = table[:size, :affine, :affine].reshape(size, -1)

    # Quadratics are indexed (term, unit, run). The readout alpha is one more second-layer unit.
    U = model.V if model.U is None else model.U
    rows = jnp.concatenate([model.b[None], model.V.swapaxes(0, 1)])
    one = np.eye(size, 1, dtype=target.dtype)[..., None]
    q = _sparse(first, (rows[:, None] * rows).reshape(affine**2, -1, runs)) - one
    mixing = jnp.concatenate([model.A, model.alpha[None]])
    skip = jnp.concatenate([model.c[None], U.swapaxes(0, 1)])
    skip = jnp.pad(skip, ((0, size - affine), (0, 1), (0, 0)))
    mixed = _add_products(skip, q.swapaxes(0, 1)[:, :, None], mixing.swapaxes(0, 1))
    h = mixed[:, :-1]
    by_unit = h.swapaxes(0, 1)
    outer = _add_products(0, (beta[:, None] * by_unit)[:, :, None], by_unit)
    low = mixed[:, -1] + one[:, 0] * (model.a0 - sum(beta))
    gap = _sparse(second, outer.reshape(-1, runs)) + jnp.pad(low, ((0, len(table) - size), (0, 0)))
    gap -= target

    d_gap = 2 * scale * gap
    d_outer = _sparse(second.T, d_gap).reshape(size, size, runs)
    half = _add_products(0, d_outer[:, :, None], h)
    d_mixed = jnp.concatenate([2 * beta * half, d_gap[:size, None]], axis=1)
    d_mixing = _add_products(0, d_mixed[:, :, None], q)
    d_q = _add_products(0, d_mixed.swapaxes(0, 1)[:, :, None], mixing)
    d_rows = 2 * _add_products(0, _sparse(first.T, d_q).reshape(affine, affine, -1, runs), rows)
    d_V, d_U = d_rows[1:].swapaxes(0, 1), d_mixed[1:affine, :-1].swapaxes(0, 1)
    d_beta = _add_products(0, half, h) - d_gap[0]
    inputs = [d_V + d_U, d_rows[0]] if model.U is None else [d_V, d_rows[0], d_U]
    finite = [d_mixing[:-1], d_mixed[0, :-1], d_gap[0], d_mixing[-1], d_beta]
    gradient = jax.tree.unflatten(jax.tree.structure(model), inputs + finite)
    return _add_products(0, d_gap, gap) / 2, (gradient, -d_gap, gap * gap)


def _add_products(start: Array | float, left: Array, right: Array) -> Array:
    """`start + sum_i left[i] * right[i]`."""
    shape = jnp.broadcast_shapes(left.shape[1:], right.shape[1:])

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return (total + pair[0] * pair[1], None)

    return jax.lax.scan(add, start + jnp.zeros(shape, left.dtype), (left, right))[0]


def _sparse(matrix: np.ndarray, array: Array) -> Array:
    """`matrix @ array` along axis 0, in as many passes as the fullest row has entries."""
    columns = np.argsort(matrix == 0, axis=1)[:, : np.count_nonzero(matrix, axis=1).max()].T
    weights = np.take_along_axis(matrix.T, columns, 0).reshape(
        columns.shape + (1,) * (array.ndim - 1)
    )

    def add(total: Array, entries: tuple) -> tuple[Array, None]:
        return total + entries[1] * array.at[entries[0]].get(mode="promise_in_bounds"), None

    start = jnp.zeros((len(matrix), *array.shape[1:]), array.dtype)
    return jax.lax.scan(add, start, (columns, weights))[0]
