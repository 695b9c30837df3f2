"""The Hessian of a three-layer model on given inputs, diagonalised directly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ..._core.checks import check_count, check_finite, check_memory, check_positive, leading_size
from ..._core.chunks import chunked_sum
from ..._core.linalg import dot
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.sharding import memory_budget
from ..._core.trees import all_finite
from ...models import Head, HermiteTable, Teacher, ThreeLayer, loss_view
from ...models.losses import half_squared_error
from ...models.teachers import as_teacher
from ..blocks import Loss, clip_label, sampled_blocks
from ..inputs import as_working_float, outside_factor


class Measurement(AbstractResult):
    """Every eigenvalue of one sampled Hessian, ascending, and where each eigenvector lies.

    Attributes:
        label: `"raw"`, or for example `"clipped at 20"`.
        eigenvalues: Of the Hessian in all parameters.
        teacher_overlaps: Each unit eigenvector's squared norm in the teacher columns of `W`.
        other_overlaps: The same in the directions that `W` has outside the teacher subspace.
        head_overlaps: The same in the finite parameters.
        bulk_eigenvalues: Of `H_perp`, the block that is orthogonal to all three parts.
        clipped_fraction: The share of samples whose block was changed by the clip.
        clip_effect: The operator norm of the change that the clip makes to the Hessian.
    """

    label: str = eqx.field(static=True)
    eigenvalues: Float[Array, " parameters"]
    teacher_overlaps: Float[Array, " parameters"]
    other_overlaps: Float[Array, " parameters"]
    head_overlaps: Float[Array, " parameters"]
    bulk_eigenvalues: Float[Array, " bulk"]
    clipped_fraction: Float[Array, ""]
    clip_effect: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def measure(
    student: ThreeLayer,
    teacher: Teacher | ThreeLayer | HermiteTable,
    inputs: Float[ArrayLike, "n d"],
    *,
    clip: float | None,
    labels: Float[ArrayLike, " n"] | None = None,
    chunk_size: int = 1024,
    mesh: Mesh | None = None,
    max_bytes: float | None = None,
) -> Measurement:
    """Build the Hessian of half the mean squared error on `inputs`, and diagonalise it.

    It costs `n m^2 d^2 + (m d)^3`. For larger models use `hessian` with `eigenpairs`.

    Args:
        student: If its dimension is less than the inputs', `W` is padded with zeros.
        teacher: Anything that `hf.Teacher` accepts.
        inputs: `(n, d)`. `predict` is for inputs that the student was not trained on.
        clip: As in `hessian_blocks`.
        labels: `(n,)`, in place of the teacher's outputs.
        chunk_size: Samples summed at once.
        mesh: Devices to share the samples over.
        max_bytes: Refuse a Hessian whose diagonalisation would need more memory.
    """
    check_finite("student", student)
    check_count("chunk_size", chunk_size)
    if clip is not None:
        check_positive("clip", clip)
    teacher, inputs = as_teacher(teacher), as_working_float("inputs", inputs, 2)
    leading_size("inputs", inputs)
    view, dimension = loss_view(student, teacher), inputs.shape[1]
    if dimension < student.dimension:
        raise ValueError(
            f"The student reads {student.dimension} coordinates, but the inputs have {dimension}."
        )
    W = np.pad(np.asarray(student.W), ((0, 0), (0, dimension - student.dimension)))
    needed = 6 * W.size**2 * W.itemsize  # The matrix, its eigenvectors, and the work of both.
    check_memory(needed, memory_budget(max_bytes, mesh), "use hf.spectra.hessian with eigenpairs")
    # Rotate the inputs so that the teacher's directions come first, then the other ones of `W`.
    frame = np.asarray(teacher.frame(dimension), W.dtype)
    outside = min(outside_factor(view.overlap, view.gram).shape[1], dimension - teacher.k)
    others = np.linalg.svd(W - W @ frame.T @ frame, full_matrices=False)[2][:outside]
    rotation = np.linalg.qr(np.vstack([frame, others]).T, mode="complete")[0]
    inputs = np.asarray(inputs, W.dtype)
    loss: Loss = view.loss
    z = inputs @ frame.T
    if labels is not None:
        loss, z = _labelled_loss, np.asarray(as_working_float("labels", labels, 1), W.dtype)
        leading_size("inputs and labels", (inputs, z))

    def build(clip: float | None) -> tuple[Array, Array]:
        found = sampled_blocks(loss, view.head, inputs @ W.T, z, clip, chunk_size, mesh)
        data, corner = (inputs @ rotation, found.blocks, found.mixed), found.head_hessian
        matrix = _dense_hessian(data, jnp.asarray(corner, W.dtype), chunk_size, mesh)
        return matrix, jnp.asarray(found.clipped_fraction, W.dtype)

    matrix, fraction = build(clip)
    effect = jnp.abs(jnp.linalg.eigvalsh(build(None)[0] - matrix)).max() if fraction else fraction
    values, along, other, head, bulk, status = _diagonalise(
        matrix, (len(W), W.shape[1]), teacher.k, teacher.k + outside
    )
    return Measurement(clip_label(clip), values, along, other, head, bulk, fraction, effect, status)


def _labelled_loss(head: Head, h: Array, label: Array) -> Array:
    return half_squared_error(head(h), label)


@eqx.filter_jit
def _dense_hessian(data: tuple, corner: Array, chunk_size: int, mesh: Mesh | None) -> Array:
    """From inputs, blocks and mixed derivatives: `W` row by row, and then the finite parameters."""
    (count, dimension), width = data[0].shape, data[1].shape[1]
    rows, columns = np.triu_indices(width)

    def sums(share: tuple[Array, ...]) -> tuple[Array, Array]:
        x, blocks, mixed = share
        upper = jax.lax.map(lambda entry: dot(x.T * entry, x), blocks[:, rows, columns].T)
        return upper / count, dot(mixed.reshape(len(x), -1).T, x) / count

    upper, cross = chunked_sum(sums, data, chunk_size, mesh)
    place = np.zeros((width, width), int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    in_weights = upper[place].transpose(0, 2, 1, 3).reshape(width * dimension, -1)
    cross = cross.reshape(len(corner), -1)
    return jnp.block([[in_weights, cross.T], [cross, corner]])


@eqx.filter_jit
def _diagonalise(matrix: Array, shape: tuple[int, int], k: int, signal: int) -> tuple:
    size = shape[0] * shape[1]
    values, vectors = jnp.linalg.eigh(matrix)
    by_column = (vectors[:size] ** 2).reshape(*shape, -1).sum(0)
    parts = (by_column[:k], by_column[k:signal], vectors[size:] ** 2)
    orthogonal = matrix[:size, :size].reshape(shape + shape)[:, signal:, :, signal:]
    bulk = jnp.linalg.eigvalsh(orthogonal.reshape((size - shape[0] * signal,) * 2))
    status = Status.of("non_finite", where=~all_finite((matrix, values)))
    return values, *(part.sum(0) for part in parts), bulk, status
