"""Teachers: functions of `k` orthonormal coordinates of the input."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.checks import HIGHEST, Numbers, as_float, check_count, check_finite, is_traced
from .._core.indexing import check_indices
from .links import Links, he2
from .table import HermiteTable
from .three_layer import ThreeLayer, check_single

Target = Callable[[Array], ArrayLike] | Mapping[tuple[int, ...], ArrayLike]
"""A `ThreeLayer`, a Hermite table or its dictionary, a `Teacher`, or any function of `z`."""


class Teacher(eqx.Module):
    """`y = target(z)`, where `z` holds `k` orthonormal coordinates of an input of any dimension.

    Args:
        target: A `ThreeLayer`, a `HermiteTable` or its dictionary, or a function from `(k,)` to a
            number or an array. A `ThreeLayer` whose rows span less than its input space is
            rewritten in coordinates of that span, so `k` is its rank.
        k: The number of coordinates. Only a function needs it.
        basis: Orthonormal rows, `(k, d)`, with `z = basis @ x`. By default `z` is the first `k`
            entries of `x`, which loses nothing while inputs and initial weights are isotropic.
    """

    target: Any
    basis: Float[Array, "k d"] | None
    k: int = eqx.field(static=True)

    def __init__(self, target: Target, k: int | None = None, basis: Numbers | None = None) -> None:
        target = HermiteTable(target) if isinstance(target, Mapping) else target
        if basis is not None:
            basis = _orthonormal(basis)
        k = _count_coordinates(target, k, basis)
        check_finite("teacher", target)
        if isinstance(target, ThreeLayer):
            check_single("The teacher", target)
            span = _row_span(target.W)
            if span is not None:
                W = jnp.dot(target.W, span.T, precision=HIGHEST)
                target, k = ThreeLayer.from_parts(W, target.head), len(span)
                basis = span if basis is None else jnp.dot(span, basis, precision=HIGHEST)
        self.target, self.basis, self.k = target, basis, k

    @property
    def dimension(self) -> int:
        """The least input dimension that the teacher can read."""
        return self.k if self.basis is None else self.basis.shape[1]

    def frame(self, dimension: int) -> Float[Array, "k d"]:
        """The orthonormal rows `W*` with `z = W* x`, for inputs of `dimension` entries."""
        self._check_dimension(dimension)
        if self.basis is None:
            arrays = jax.tree.leaves(eqx.filter(self.target, eqx.is_inexact_array))
            return jnp.eye(self.k, dimension, dtype=jnp.result_type(float, *arrays))
        return jnp.pad(self.basis, ((0, 0), (0, dimension - self.basis.shape[1])))

    def coordinates(self, x: Numbers) -> Float[Array, "*batch k"]:
        """`z = W* x` along the last axis. On a student's `W` it gives the overlap `M`."""
        x = as_float("x", x)
        self._check_dimension(x.shape[-1] if x.ndim else 0)
        if self.basis is None:
            return x[..., : self.k]
        used = x[..., : self.basis.shape[1]]
        return jnp.dot(used, self.basis.T.astype(x.dtype), precision=HIGHEST)

    def __call__(self, x: Numbers) -> Float[Array, "*label"]:
        """The label of one input, in the input's dtype."""
        z = self.coordinates(as_float("The teacher's input", x, 1))
        return jnp.asarray(self.target(z), z.dtype)

    def _check_dimension(self, dimension: int) -> None:
        if dimension < self.dimension:
            raise ValueError(
                f"The teacher reads {self.dimension} input coordinates, but the input dimension "
                f"is only {dimension}."
            )


def as_teacher(teacher: Target) -> Teacher:
    """`teacher` itself if it is a `Teacher`, and `Teacher(teacher)` otherwise."""
    return teacher if isinstance(teacher, Teacher) else Teacher(teacher)


def hierarchy_teacher(coupling: ArrayLike = 1.0, links: Links = he2) -> ThreeLayer:
    """A teacher on three coordinates, of widths (3, 2), whose sectors are learned in order.

    Args:
        coupling: Multiplies `A`. With `he2` links the energy at order three grows as its square,
            and that at order four as its fourth power.
        links: One elementwise function for both layers, or a pair.
    """
    return ThreeLayer(
        V=np.eye(3),
        b=np.zeros(3),
        U=[[0, 0, 0.6], [0.5, 0, 0]],
        A=coupling * np.array([[0.25, -0.15, 0], [0, 0.15, 0.2]]),
        c=np.zeros(2),
        a0=0.0,
        alpha=[0.6, 0.4, 0.25],
        beta=[0.5, 0.3],
        links=links,
    )


def _orthonormal(basis: Numbers) -> Array:
    basis = as_float("basis", basis, 2)
    if not is_traced(basis):
        rows = np.asarray(basis, np.float64)
        gap = np.abs(rows @ rows.T - np.eye(len(rows))).max()
        if not gap < np.sqrt(jnp.finfo(basis.dtype).eps):
            raise ValueError(
                f"The rows of basis must be orthonormal, but basis @ basis.T is {gap:.2g} away "
                "from the identity. Orthonormalise them, for example with a QR factorisation."
            )
    return basis


def _count_coordinates(target: Any, k: int | None, basis: Array | None) -> int:
    if not callable(target):
        raise TypeError(
            "A teacher is a ThreeLayer, a table of Hermite coefficients or a function, but this "
            f"is a {type(target).__name__}."
        )
    known = isinstance(target, ThreeLayer | HermiteTable)
    claims = {"k": k, "the basis": None if basis is None else len(basis)}
    claims["the target"] = target.dimension if known else None
    stated = {name: count for name, count in claims.items() if count is not None}
    if not stated:
        raise ValueError("Say how many coordinates the function reads: hf.Teacher(function, k=3).")
    if len(set(stated.values())) > 1:
        raise ValueError(f"The counts of teacher coordinates disagree: {stated}.")
    k = check_count("k", next(iter(stated.values())))
    if not known:
        z = jax.ShapeDtypeStruct((k,), jnp.result_type(float))
        check_indices(target, z, name=f"The teacher, whose z has {k} entries,")
    return k


def _row_span(W: Array) -> Array | None:
    """Orthonormal rows that span those of `W`, or `None` if they span the whole space."""
    if is_traced(W):
        return jnp.linalg.qr(W.T)[0].T if W.shape[0] < W.shape[1] else None
    rows = np.asarray(W, np.float64)
    _, singular, right = np.linalg.svd(rows, full_matrices=False)
    rank = max(1, int((singular > len(W) * jnp.finfo(W.dtype).eps * singular[0]).sum()))
    if rank == W.shape[1]:
        return None
    used = np.flatnonzero(rows.any(axis=0))
    if len(used) == rank:  # A teacher that reads a few axes keeps them as its coordinates.
        return jnp.asarray(used[:, None] == np.arange(W.shape[1]), W.dtype)
    return jnp.asarray(right[:rank], W.dtype)
