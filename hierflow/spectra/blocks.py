"""Per-sample Hessian blocks of a loss `loss(head, h, z)`, raw or clipped."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from .._core.checks import HIGHEST, as_float, check_positive
from .._core.chunks import chunked_map, chunked_sum
from .._core.jaxlib import in_turn
from .._core.linalg import dot, symmetric
from .._core.results import AbstractResult, Evidence, Status
from .._core.tracing import jit_anew, one_trace
from .._core.trees import all_finite
from .inputs import as_weights, as_working_float

Loss = Callable[[PyTree, Array, Array], Array]

_CHUNK = 4096
_STRETCHES = (1.0, 4.0, 64.0)
_GROWTH = 3.0
"""Between the last two stretches a bounded block hardly grows, and a square root grows fourfold."""


class Blocks(AbstractResult):
    """Second derivatives of a loss in the preactivations `h` and `p` finite parameters.

    Attributes:
        blocks: `T`, the Hessian in `h` of each sample.
        mixed: The derivative in the finite parameters, flattened in order, and in `h`.
        head_hessian: The mean Hessian in the finite parameters, which is never clipped.
        clip: The clip level, or `None` for raw blocks. `label` says the same in words.
        clipped_fraction: The share of samples whose block was changed.
        clip_effect: The operator norm of the mean change of `T`, which is that of the change of
            `H_W` at infinite ratio.
        largest_raw: The largest operator norm of a raw block.
    """

    blocks: Float[Array, "N m m"]
    mixed: Float[Array, "N p m"]
    head_hessian: Float[Array, "p p"]
    clip: Float[Array, ""] | None
    clipped_fraction: Float[Array, ""]
    clip_effect: Float[Array, ""]
    largest_raw: Float[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.EXACT)

    @property
    def label(self) -> str:
        """`"raw"`, or for example `"clipped at 20"`."""
        return clip_label(self.clip)


def clip_label(clip: Array | float | None) -> str:
    return "raw" if clip is None else f"clipped at {float(clip):g}"


def hessian_blocks(
    loss: Loss,
    head: PyTree,
    h: ArrayLike,
    z: ArrayLike,
    *,
    clip: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    chunk_size: int | None = 4096,
    mesh: Mesh | None = None,
) -> Blocks:
    """The blocks `T = d^2 loss / dh^2` of each sample, with the terms of the finite parameters.

    Clipping is a congruence. With `T = v diag(e) v^T` and `B = v diag(min(1, clip/|e|)^(1/2)) v^T`,
    `T` becomes `B T B` and the mixed derivative is multiplied by `B`. So a sample whose whole
    Hessian is positive semidefinite stays so, which clipping `T` alone would break.

    Args:
        loss: `loss(head, h, z)` on one sample. `hf.models.loss_view` gives a three-layer model's.
        head: The finite parameters, any pytree, or `None`.
        h: Preactivations `W x`, `(N, m)`.
        z: Teacher coordinates, `(N, k)`, or whatever else the loss reads from a sample.
        clip: The largest absolute eigenvalue left in a block. `None` leaves them raw.
        weights: Of the samples, in the means.
        chunk_size: Samples differentiated at once.
        mesh: Devices to share the samples over.
    """
    h, z = as_working_float("h", h, 2), as_working_float("z", z)
    if z.ndim == 0 or len(z) != len(h) or 0 in h.shape:
        raise ValueError(f"h and z need one row per sample, but have shapes {h.shape}, {z.shape}.")
    if clip is not None:
        check_positive("clip", clip)
        clip = jnp.asarray(as_float("clip", clip, 0), h.dtype)
    head = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, h.dtype) if type(leaf) is float else leaf, head
    )
    weights = as_weights(weights, h)
    return _as_result(*_derivatives(loss, head, (h, z, weights), chunk_size, mesh), weights, clip)


@jax.jit
def _as_result(
    raw: Array, mixed: Array, head_hessian: Array, weights: Array, clip: Array | None
) -> Blocks:
    status = Status.of("non_finite", where=~all_finite((raw, mixed, head_hessian)))
    blocks, shrink, norms = _clipped(raw, jnp.inf if clip is None else clip)
    zero = jnp.zeros((), raw.dtype)
    if clip is None:
        return Blocks(raw, mixed, head_hessian, None, zero, zero, norms.max(), status)
    effect = jnp.abs(jnp.linalg.eigvalsh(jnp.sum(weights[:, None, None] * (raw - blocks), 0))).max()
    fraction, mixed = jnp.sum(weights * (norms > clip)), dot(mixed, shrink)
    return Blocks(blocks, mixed, head_hessian, clip, fraction, effect, norms.max(), status)


@jit_anew
def _derivatives(
    loss: Loss, head: PyTree, samples: tuple, chunk_size: int | None, mesh: Mesh | None
) -> tuple[Array, Array, Array]:
    """The raw blocks, mixed derivatives and mean head Hessian of `samples = (h, z, weights)`."""
    arrays, rest = eqx.partition(head, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(arrays)
    dtype = samples[0].dtype
    flat = flat.astype(flat.dtype if flat.size else dtype)

    def of_sample(flat: Array, h: Array, z: Array) -> Array:
        value = jnp.asarray(loss(eqx.combine(unravel(flat), rest), h, z))
        if value.shape != ():
            raise ValueError(f"loss(head, h, z) must be a scalar, but it has shape {value.shape}.")
        return value

    def in_h(h: Array, z: Array) -> tuple[Array, Array]:
        # Reverse mode twice, since a loss with a custom VJP has no forward mode.
        mixed, block = jax.jacrev(jax.grad(of_sample, 1), (0, 1))(flat, h, z)
        return symmetric(block).astype(dtype), mixed.T.astype(dtype)

    def mean(flat: Array, h: Array, z: Array, weights: Array) -> Array:
        return jnp.sum(weights * jax.vmap(of_sample, (None, 0, 0))(flat, h, z))

    def in_head(chunk: tuple[Array, Array, Array]) -> Array:
        return jax.jacrev(jax.grad(mean))(flat, *chunk).astype(dtype)

    with jax.default_matmul_precision("highest"):
        raw, mixed = chunked_map(lambda rows: jax.vmap(in_h)(*rows), samples[:2], chunk_size, mesh)
        if not flat.size:
            return raw, mixed, jnp.zeros((0, 0), dtype)
        return raw, mixed, symmetric(chunked_sum(in_head, samples, chunk_size, mesh))


@jax.jit
def _clipped(raw: Array, clip: Array | float) -> tuple[Array, Array, Array]:
    """The clipped blocks `B T B`, the factors `B`, and the operator norms of the raw blocks."""
    values, axes = jax.vmap(lambda block: in_turn(jnp.linalg.eigh, block))(raw)
    norms = jnp.abs(values).max(1)

    def where_changed(diagonal: Array, otherwise: Array) -> Array:
        rebuilt = jnp.einsum("nai,ni,nbi->nab", axes, diagonal, axes, precision=HIGHEST)
        return jnp.where((norms > clip)[:, None, None], symmetric(rebuilt), otherwise)

    factors = jnp.sqrt(clip / jnp.maximum(jnp.abs(values), clip))
    shrink = where_changed(factors, jnp.eye(raw.shape[1], dtype=raw.dtype))
    return where_changed(jnp.clip(values, -clip, clip), raw), shrink, norms


class WithHead(eqx.Module):
    """`loss` with its head held fixed, for when only the blocks are wanted."""

    loss: Loss
    head: PyTree

    def __call__(self, _: None, h: Array, z: Array) -> Array:
        return self.loss(self.head, h, z)


class SampledBlocks(NamedTuple):
    """The derivatives of equally likely samples, on the host.

    Attributes:
        shrink: The factors `B` of the clip, or `None` for raw blocks.
    """

    blocks: Float[np.ndarray, "N m m"]
    mixed: Float[np.ndarray, "N p m"]
    head_hessian: Float[np.ndarray, "p p"]
    shrink: Float[np.ndarray, "N m m"] | None
    clipped_fraction: float


@one_trace()
def sampled_blocks(
    loss: Loss,
    head: PyTree,
    h: ArrayLike,
    z: ArrayLike,
    clip: float | None = None,
    size: int = _CHUNK,
    mesh: Mesh | None = None,
) -> SampledBlocks:
    """`hessian_blocks` in chunks of one `size`, so that any number of samples shares its code."""
    h, z = np.asarray(h), np.asarray(z)
    count, chunks, heads = len(h), [], []
    for start in range(0, count, size):
        rows = np.arange(start, start + size)
        weights, rows = ((rows < count) / count).astype(h.dtype), np.minimum(rows, count - 1)
        chunk = jax.device_put((h[rows], z[rows], weights))
        raw, cross, part = _derivatives(loss, head, chunk, None, mesh)
        chunks.append((cross, raw) if clip is None else (cross, *_clipped(raw, clip)))
        heads.append(part)
    head_hessian = np.array(jax.device_get(heads), np.float64).sum(0)
    mixed, blocks, *clipping = (np.concatenate(parts)[:count] for parts in zip(*chunks))
    if clip is None:
        return SampledBlocks(blocks, mixed, head_hessian, None, 0.0)
    shrink, fraction = clipping[0], float(np.mean(clipping[1] > clip))
    return SampledBlocks(blocks, mixed @ shrink, head_hessian, shrink, fraction)


def unbounded_sides(loss: Loss, h: np.ndarray, z: np.ndarray, inputs: int) -> Bool[np.ndarray, "2"]:
    """Whether the lowest and the highest eigenvalue of `T` grow without bound with the input.

    Samples are stretched far into the tails, and a side is unbounded if it keeps growing there.
    `loss` takes no head. The columns of `z` after `inputs` hold label noise, and are left alone.
    """

    def reach(stretch: float) -> tuple[np.ndarray, float]:
        factors = np.where(np.arange(z.shape[1]) < inputs, stretch, 1).astype(z.dtype)
        blocks = sampled_blocks(loss, None, stretch * h[:_CHUNK], factors * z[:_CHUNK]).blocks
        values = np.linalg.eigvalsh(blocks[np.isfinite(blocks).all((1, 2))].astype(np.float64))
        norms = np.abs(values).max(1, keepdims=True)
        beyond_rounding = values[:, [0, -1]] * [-1, 1] - 64 * np.finfo(h.dtype).eps * norms
        return beyond_rounding.max(0, initial=0), float(norms.sum() / max(len(norms), 1))

    (near, typical), (middle, _), (far, _) = map(reach, _STRETCHES)
    return far > _GROWTH * np.maximum(np.maximum(near, middle), typical)
