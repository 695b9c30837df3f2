"""From a signal sector and the gaps of the bulk to the outliers and their overlaps."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._core.checks import is_traced
from ..._core.linalg import symmetric
from ..._core.results import AbstractResult, Evidence, Status
from ..inputs import as_working_float
from .determinant import OutlierEquation, Revealed
from .equation import Law
from .gaps import Gap, beside_atom
from .outlier_ratios import critical_ratios
from .outlier_search import Root, find_roots

MAX_SIGNAL = 1000


class Outliers(AbstractResult):
    """Eigenvalues outside the bulk, in ascending order, with a multiple one repeated.

    Attributes:
        locations: The eigenvalues.
        overlaps: The squared norm of each unit eigenvector in the whole signal sector. It is the
            sum of the next three.
        teacher_overlaps: The part in the teacher columns of `W`. Only this is teacher alignment.
        other_overlaps: The part in the other columns on which the blocks depend.
        head_overlaps: The part in the finite parameters.
        critical_ratios: If asked for, the ratio at which each outlier leaves the bulk, with the
            blocks held fixed. Zero means that it is still detached at a ratio of 0.001.
    """

    locations: Float[Array, " outliers"]
    overlaps: Float[Array, " outliers"]
    teacher_overlaps: Float[Array, " outliers"]
    other_overlaps: Float[Array, " outliers"]
    head_overlaps: Float[Array, " outliers"]
    critical_ratios: Float[Array, " outliers"] | None
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.CONJECTURE)


def as_equation(
    blocks: Array,
    weights: Array,
    z: ArrayLike,
    other: ArrayLike | None,
    mixed: ArrayLike | None,
    head_hessian: ArrayLike | None,
) -> tuple[OutlierEquation, int]:
    """From the arguments of `BlockWishart.outliers`, with the number of the teacher's columns."""
    if is_traced((z, other, mixed, head_hessian)):
        raise TypeError("outliers runs on the host, so call it outside jit, vmap and grad.")
    count, width, _ = blocks.shape
    if (mixed is None) != (head_hessian is None):
        raise ValueError("The finite parameters need both mixed and head_hessian.")

    def read(name: str, value: ArrayLike | None, *shape: int | str) -> np.ndarray:
        if value is None:
            return np.zeros([0 if isinstance(size, str) else size for size in shape], blocks.dtype)
        array = np.asarray(as_working_float(name, value), blocks.dtype)
        array = array[:, None] if array.ndim == 1 and len(shape) == 2 else array
        fits = (isinstance(size, str) or size == has for size, has in zip(shape, array.shape))
        if array.ndim != len(shape) or not all(fits):
            raise ValueError(
                f"{name} must have shape ({', '.join(map(str, shape))}) to go with blocks of "
                f"shape {blocks.shape}, but it has shape {array.shape}."
            )
        return array

    z, mixed = read("z", z, count, "k"), read("mixed", mixed, count, "p", width)
    coordinates = np.concatenate([z, read("other", other, count, "r")], axis=1)
    head = read("head_hessian", head_hessian, mixed.shape[1], mixed.shape[1])
    if abs(head - head.T).max(initial=0) > 1e-4 * abs(head).max(initial=0):
        raise ValueError("head_hessian must be symmetric.")
    size = width * coordinates.shape[1] + len(head)
    if not 0 < size <= MAX_SIGNAL:
        raise ValueError(
            f"The signal sector must hold 1 to {MAX_SIGNAL} parameters, but it holds {size}. It "
            "takes only the few directions that the blocks depend on, not the whole input."
        )
    axes = np.eye(coordinates.shape[1])  # Each eigenvector is read along all of them.
    known = Revealed(axes, coordinates, np.zeros((0, count)), teacher=axes, own=axes)
    symmetrised, shares = np.asarray(symmetric(blocks)), np.asarray(weights)
    return OutlierEquation(symmetrised, mixed, head, known, shares), z.shape[1]


def find_outliers(
    law_at: Callable[[float], Law],
    ratio: float,
    gaps: list[Gap],
    equation: OutlierEquation,
    k: int,
    critical: bool,
) -> Outliers:
    """The roots in every gap, with each eigenvector's signal part split three ways."""
    law, columns = law_at(ratio), equation.signal.columns
    roots: list[Root] = []
    ratios: list[float] = []
    for gap in (part for whole in gaps for part in beside_atom(law, whole)):
        found = find_roots(law, equation, gap)
        roots += found
        if critical:
            ratios += critical_ratios(law_at, equation, ratio, gap, [root.rank for root in found])

    split, size = law.width * columns, law.width * columns + len(equation.head)
    squares = np.reshape([root.vector for root in roots], (len(roots), size)) ** 2
    by_column = squares[:, :split].reshape(len(roots), law.width, columns).sum(1)
    parts = (squares, by_column[:, :k], by_column[:, k:], squares[:, split:])
    locations = float(law.scale) * np.array([root.x for root in roots])
    failed = not all(root.converged for root in roots) or bool(np.isnan(ratios).any())
    x, whole, teacher, other, head, detached = (
        jnp.asarray(np.asarray(values, law.scale.dtype))
        for values in (locations, *(part.sum(1) for part in parts), ratios)
    )
    status = Status.of("not_converged", where=failed)
    return Outliers(x, whole, teacher, other, head, detached if critical else None, status)
