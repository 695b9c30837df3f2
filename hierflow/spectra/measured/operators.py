"""Curvature as matrix-free Lineax operators, summed over the data in chunks.

Every product is made of reverse passes. Forward mode would cost about the same, but JAX refuses it
for a function with a custom VJP.
"""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.checks import check_count, leading_size
from ..._core.chunks import chunked_sum
from ..._core.linalg import dot
from ..._core.parameters import Rebuild, as_real, from_real, split_parameters
from ..._core.patterns import Selection
from ..._core.sharding import device_count
from ..._core.tracing import version_of
from ...models.losses import half_squared_error
from ..inputs import as_blocks, as_working_float
from .traced import TracedOperator, widened
from .training_mode import refuse_training_mode


def hessian(
    loss: Callable[..., Array],
    model: PyTree,
    data: PyTree = None,
    *,
    parameters: Selection = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> lx.AbstractLinearOperator:
    """The Hessian of `loss(model)`, or of the mean of `loss(model, example)` over `data`.

    The operator acts on the parameters that `hf.train` would move, in the tree of the model with
    `None` elsewhere. So batch statistics are left out, and a shared NNX variable counts once. A
    complex leaf is given as its real and imaginary parts, stacked on a new first axis. A product
    costs about three gradients. The operator keeps the present values of all that `loss` reads.

    With `data`, each example is scored alone, so a layer in training mode such as BatchNorm is
    refused. For the curvature under the batch's own statistics, pass a `loss(model)` of the batch.

    Args:
        loss: Returns a scalar.
        model: Any pytree, such as an Equinox or Flax NNX module, or Flax Linen parameters.
        data: Arrays with one row per example, such as `(x, y)`.
        parameters: The leaves to differentiate in, given like `trainable` in `hf.train`. The
            result is that diagonal block of the whole Hessian.
        chunk_size: Examples held in memory at once; by default all.
        mesh: Devices to share the examples over.
    """
    context = _Context(loss, None, *split_parameters(model, parameters, option="parameters"))
    return _on_model(_hessian_product, context, data, chunk_size, mesh)


def gauss_newton(
    function: Callable[[PyTree, PyTree], PyTree],
    model: PyTree,
    data: tuple[PyTree, PyTree],
    *,
    loss: Callable[[PyTree, PyTree], Array] = half_squared_error,
    parameters: Selection = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> lx.AbstractLinearOperator:
    """The mean of `J^T (d^2 loss / d output^2) J`, where `J` is the Jacobian of `function`.

    Args:
        function: `function(model, x)`, the output on one input.
        data: `(x, y)`, with one row per example.
        loss: `loss(output, y)` on one example; by default half the squared error.
        model: As in `hessian`, like the remaining arguments.
    """
    context = _Context(loss, function, *split_parameters(model, parameters, option="parameters"))
    return _on_model(_gauss_newton_product, context, _pair(data), chunk_size, mesh)


def residual_curvature(
    function: Callable[[PyTree, PyTree], PyTree],
    model: PyTree,
    data: tuple[PyTree, PyTree],
    *,
    loss: Callable[[PyTree, PyTree], Array] = half_squared_error,
    parameters: Selection = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> lx.AbstractLinearOperator:
    """The Hessian less its `gauss_newton` term: `(d loss / d output) . d^2 function`, averaged.

    It is computed directly, so it stays accurate near zero loss. Arguments as in `gauss_newton`.
    """
    context = _Context(loss, function, *split_parameters(model, parameters, option="parameters"))
    return _on_model(_residual_product, context, _pair(data), chunk_size, mesh)


def weight_hessian(
    blocks: ArrayLike, inputs: ArrayLike, *, chunk_size: int | None = None, mesh: Mesh | None = None
) -> lx.AbstractLinearOperator:
    """`H_W = (1/n) sum_i T_i (x) x_i x_i^T`, acting on `(m, d)` arrays at a cost of `n m d`.

    Args:
        blocks: `(n, m, m)`, as from `hessian_blocks`.
        inputs: `(n, d)`.
        chunk_size: As in `hessian`, like `mesh`.
    """
    blocks, inputs = as_blocks(blocks), as_working_float("inputs", inputs, 2)
    leading_size("blocks and inputs", (blocks, inputs))
    like = jnp.zeros((blocks.shape[1], inputs.shape[1]), jnp.result_type(blocks, inputs))
    return TracedOperator(_Mean(_kronecker_product, (blocks, inputs), chunk_size, mesh), like)


def orthogonal_hessian(
    blocks: ArrayLike,
    inputs: ArrayLike,
    signal: ArrayLike,
    *,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> lx.AbstractLinearOperator:
    """`H_perp`: `weight_hessian` on the input directions orthogonal to the rows of `signal`.

    It acts on `(m, d - rank)` arrays, so it has no spurious zero eigenvalues. It is block-Wishart
    on fresh inputs if `signal`, a `(rows, d)` matrix of any rank, spans all that the blocks depend
    on: stack the teacher's frame and `W`. The rank is found on the host.
    """
    inputs = as_working_float("inputs", inputs, 2)
    signal = np.asarray(as_working_float("signal", signal, 2))
    if signal.shape[1] != inputs.shape[1]:
        raise ValueError(f"signal has {signal.shape[1]} columns, but inputs {inputs.shape[1]}.")
    rank = np.linalg.matrix_rank(signal)
    if rank == inputs.shape[1]:
        raise ValueError("signal spans every input direction, so nothing is orthogonal to it.")
    # Householder reflections turn the signal into the first axes without a d x d rotation.
    basis = np.linalg.svd(signal, full_matrices=False)[2][:rank]
    for _ in range(rank):
        mirror = basis[0].copy()
        mirror[0] += np.copysign(1, mirror[0])
        mirror *= 2**0.5 / np.linalg.norm(mirror)
        basis = (basis - np.outer(basis @ mirror, mirror))[1:, 1:]
        inputs = (inputs - jnp.outer(dot(inputs, mirror), mirror))[:, 1:]
    return weight_hessian(blocks, inputs, chunk_size=chunk_size, mesh=mesh)


class _Mean(eqx.Module):
    """`v -> product(v, data) / rows`, for a `product` that adds over the rows of the data.

    Attributes:
        version: What the user's functions compute now. While it stays, so does the product's trace.
    """

    product: Callable
    data: PyTree
    chunk_size: int | None
    mesh: Mesh | None
    version: Hashable = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        device_count(self.mesh)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)

    @eqx.filter_jit
    def __call__(self, vector: PyTree) -> PyTree:
        if self.data is None:
            return self.product(vector, None)

        # Summing in at least float32 keeps a half-precision model's chunks from being rounded away.
        def on_rows(rows: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x.astype(widened(x.dtype)), self.product(vector, rows))

        total = chunked_sum(on_rows, self.data, self.chunk_size, self.mesh)
        count = leading_size("data", self.data)
        return jax.tree.map(lambda x, like: (x / count).astype(like.dtype), total, vector)


class _Context(eqx.Module):
    """The user's functions and model. Without a `function`, the loss itself calls the model."""

    loss: Callable
    function: Any
    parameters: PyTree
    rebuild: Rebuild

    @property
    def point(self) -> PyTree:
        """The parameters as real coordinates."""
        return as_real(self.parameters)

    def model_at(self, point: PyTree) -> PyTree:
        return self.rebuild(from_real(point, self.parameters))

    def score(self, model: PyTree, example: PyTree) -> Array:
        """The loss of one example, or with `None` that of the model alone."""
        if self.function:
            return self.loss(self.function(model, example[0]), example[1])
        return self.loss(model) if example is None else self.loss(model, example)

    def outputs(self, point: PyTree, x: PyTree) -> tuple[PyTree, Callable]:
        """The outputs on all rows of `x`, and the product with `J^T`."""
        each = jax.vmap(lambda point, row: self.function(self.model_at(point), row), (None, 0))
        return jax.vjp(lambda point: each(point, x), point)


def _on_model(
    product: Callable, context: _Context, data: PyTree, chunk_size: int | None, mesh: Mesh | None
) -> TracedOperator:
    example, parameters, rebuild = None, context.parameters, context.rebuild
    if data is not None:
        data = jax.tree.map(jnp.asarray, data, is_leaf=_is_list_of_numbers)
        leading_size("data", data)
        example = jax.tree.map(lambda leaf: leaf[0], data)
        refuse_training_mode(lambda model: context.score(model, example), parameters, rebuild)
    arguments = context.point, context, example
    version = version_of(lambda point, own, x: own.score(own.model_at(point), x), *arguments)
    mean = _Mean(eqx.Partial(product, context), data, chunk_size, mesh, version)
    return TracedOperator(mean, context.point)


def _is_list_of_numbers(node: object) -> bool:
    return isinstance(node, list) and not any(map(eqx.is_array, jax.tree.leaves(node)))


def _pair(data: PyTree) -> tuple:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError("data must be a pair (x, y), each with one row per example.")
    return tuple(data)


def _total(loss: Callable, *arguments: PyTree) -> Array:
    values = jax.vmap(loss)(*arguments)
    if jnp.ndim(values) != 1:
        raise ValueError(f"The loss must be a scalar, but it has shape {jnp.shape(values)[1:]}.")
    return values.sum()


def _transposed_product(function: Callable, point: PyTree, vector: PyTree) -> PyTree:
    """`J^T vector`, for the Jacobian `J` of `function`. That of a gradient is symmetric."""
    return jax.vjp(function, point)[1](vector)[0]


def _hessian_product(context: _Context, vector: PyTree, rows: PyTree) -> PyTree:
    def total(point: PyTree) -> Array:
        if rows is None:
            return context.loss(context.model_at(point))
        return _total(lambda row: context.loss(context.model_at(point), row), rows)

    return _transposed_product(jax.grad(total), context.point, vector)


def _gauss_newton_product(context: _Context, vector: PyTree, rows: tuple) -> PyTree:
    values, pull = context.outputs(context.point, rows[0])
    slope = jax.grad(lambda values: _total(context.loss, values, rows[1]))
    change = _transposed_product(pull, values, (vector,))  # `pull` is `J^T`, so this is `J vector`.
    return pull(_transposed_product(slope, values, change))[0]


def _residual_product(context: _Context, vector: PyTree, rows: tuple) -> PyTree:
    def gradient_at_fixed_slope(point: PyTree) -> PyTree:
        values, pull = context.outputs(point, rows[0])
        return pull(jax.lax.stop_gradient(jax.grad(_total, 1)(context.loss, values, rows[1])))[0]

    return _transposed_product(gradient_at_fixed_slope, context.point, vector)


def _kronecker_product(vector: Array, rows: tuple[Array, Array]) -> Array:
    blocks, inputs = rows
    return jnp.einsum("nab,nb->an", blocks, inputs @ vector.T) @ inputs
