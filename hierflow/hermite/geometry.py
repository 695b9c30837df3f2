"""Row spaces: the sectors' Gram blocks and Schur complements, and angles to the teacher."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.jaxlib import in_turn
from .._core.linalg import dot, inner
from ..models import Teacher, ThreeLayer
from .expansion import coefficient_jacobian
from .indexing import SECTORS, basis
from .results import Overlaps


def gram_blocks(model: ThreeLayer) -> dict[tuple[int, int], Array]:
    """`J_r J_s^T` for every pair of orders."""
    blocks = list(enumerate(_sector_jacobians(model)))
    return {(r, s): inner(left, right) for r, left in blocks for s, right in blocks}


def schur_complements(model: ThreeLayer) -> dict[int, Array]:
    """`S_r` for orders two to four."""
    blocks, complements = _sector_jacobians(model), {}
    for order in range(2, SECTORS):
        lower = _row_space(jnp.concatenate(blocks[:order]))
        new = blocks[order] - dot(inner(blocks[order], lower), lower)
        complements[order] = inner(new, new)
    return complements


def overlaps(model: ThreeLayer, teacher: Teacher) -> Overlaps:
    """The student's input weights against the teacher subspace."""

    def share(rows: Array) -> Array:
        total = (rows**2).sum()
        return (teacher.coordinates(rows) ** 2).sum() / jnp.where(total == 0, 1, total)

    cosines = in_turn(jnp.linalg.svdvals, teacher.coordinates(_row_space(model.V)))
    return Overlaps(
        overlap=teacher.coordinates(model.W),
        alignment={"V": share(model.V), "U": share(model.V if model.U is None else model.U)},
        cosines=jnp.pad(jnp.minimum(cosines, 1), (0, teacher.k - len(cosines))),
    )


def _sector_jacobians(model: ThreeLayer) -> list[Float[Array, "terms parameters"]]:
    jacobian, terms = coefficient_jacobian(model), basis(model.dimension)
    weighted = np.sqrt(terms.factorials).astype(jacobian.dtype)[:, None] * jacobian
    return [weighted[terms.sector(order)] for order in range(SECTORS)]


def _row_space(matrix: Array) -> Array:
    """Orthonormal rows that span those of `matrix`, padded with zero rows to a fixed shape."""
    _, singular, rows = in_turn(lambda x: jnp.linalg.svd(x, full_matrices=False), matrix)
    tolerance = min(matrix.shape) * jnp.finfo(matrix.dtype).eps * singular[0]
    return rows * (singular > tolerance)[:, None]
