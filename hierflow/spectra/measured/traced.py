"""A symmetric Lineax operator that holds the traced program of its product."""

from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.tracing import Program, trace
from ..inputs import as_working_float
from .krylov import flatten

Operator: TypeAlias = lx.AbstractLinearOperator | ArrayLike


class TracedOperator(lx.AbstractLinearOperator):
    """What `product` computes now, on trees with the shapes and dtypes of `like`.

    `jit` would know a function by its identity, and miss a global that has changed. Unlike in
    `lx.FunctionLinearOperator`, equal programs share their compiled code, as do the Hessians of one
    model at different steps of training.
    """

    program: Program = eqx.field(repr=False)
    leaves: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    structure: jax.tree_util.PyTreeDef = eqx.field(static=True, repr=False)

    def __init__(self, product: Callable[[PyTree], PyTree], like: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(like)
        self.leaves = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        with jax.default_matmul_precision("highest"):
            self.program = trace(product, self.in_structure())[0]

    @jax.jit
    def mv(self, vector: PyTree) -> PyTree:
        given = zip(self.structure.flatten_up_to(vector), self.leaves)
        arrays = [jnp.asarray(leaf, like.dtype) for leaf, like in given]
        if (shapes := [x.shape for x in arrays]) != [like.shape for like in self.leaves]:
            raise ValueError(f"The operator acts on {self.leaves}, but got the shapes {shapes}.")
        return self.structure.unflatten(self.program(*arrays))

    def as_matrix(self) -> Array:
        flat = flatten(self.mv, self.in_structure())
        columns = jax.lax.map(flat.product, jnp.eye(flat.size, dtype=flat.dtype))
        return columns.astype(jnp.result_type(*self.leaves))

    def transpose(self) -> "TracedOperator":
        return self

    def in_structure(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    def out_structure(self) -> PyTree:
        return self.in_structure()


def _as_function(operator: TracedOperator) -> lx.FunctionLinearOperator:
    return lx.FunctionLinearOperator(operator.mv, operator.in_structure(), lx.symmetric_tag)


# Lineax asks these questions of every operator class.
for _same in (lx.linearise, lx.conj):
    _same.register(TracedOperator, lambda operator: operator)
for _dense in (lx.materialise, lx.diagonal, lx.tridiagonal):
    _dense.register(TracedOperator, lambda operator, dense=_dense: dense(_as_function(operator)))
lx.is_symmetric.register(TracedOperator, lambda operator: True)
for _unknown in (
    lx.is_diagonal,
    lx.is_tridiagonal,
    lx.has_unit_diagonal,
    lx.is_lower_triangular,
    lx.is_upper_triangular,
    lx.is_positive_semidefinite,
    lx.is_negative_semidefinite,
):
    _unknown.register(TracedOperator, lambda operator: False)


def as_operator(operator: Operator) -> TracedOperator:
    """From a square matrix or any square Lineax operator, which may be of a user's own class."""
    if not isinstance(operator, lx.AbstractLinearOperator):
        operator = lx.MatrixLinearOperator(as_working_float("A dense operator", operator, 2))
    if operator.in_size() != operator.out_size() or not operator.in_size():
        shape = operator.out_size(), operator.in_size()
        raise ValueError(f"The operator must be square and not empty, but it is {shape}.")
    if isinstance(operator, TracedOperator):
        return operator
    return TracedOperator(operator.mv, operator.in_structure())


def widened(dtype: jnp.dtype) -> jnp.dtype:
    """At least single precision."""
    return jnp.promote_types(dtype, "float32")
