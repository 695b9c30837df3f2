"""Next-token losses, and the divergence from the base model, without holding all the logits."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from ..network.decoder import Decoder, Tap
from ..network.model import LanguageModel
from ..text.batches import Batch

# The output matrix is used twice for a gradient. A chunk of this many rows stays in a CPU's cache
# between the two products.
_VOCABULARY_CHUNK = 2048

Features = Float[Array, "places width"]
Matrix = Float[Array, "vocabulary width"]


class Anchor(NamedTuple):
    """The output matrix's mean row under the base model's predictions, and their entropy."""

    mean_rows: Features
    entropy: Float[Array, " places"]


def completion_loss(model: LanguageModel, batch: Batch, tap: Tap | None = None) -> Float[Array, ""]:
    """The mean next-token cross-entropy over the batch's supervised tokens, in nats.

    Logits are built at the supervised places only. All rows are held at once, so pass a large
    batch row by row, as `iter(batch)`.
    """
    rows = model.decoder.unembedding[jnp.ravel(batch.targets)]
    return _supervised_mean(batch, _cross_entropy(model, batch, tap, rows))


def divergence(model: LanguageModel, batch: Batch, tap: Tap, anchor: Anchor) -> Float[Array, ""]:
    """The mean `KL(base || gated)` over the batch's supervised places, in nats.

    Logits are linear in the output matrix, so this is exact: it is the cross-entropy against the
    base model's mean row, less the base model's entropy.
    """
    entropies = _cross_entropy(model, batch, tap, anchor.mean_rows)
    return _supervised_mean(batch, entropies - anchor.entropy)


@eqx.filter_jit
def anchor_of(model: LanguageModel, batch: Batch) -> Anchor:
    """What `divergence` compares with, from one pass of the base model."""
    features = _flat_features(model.decoder, batch, None)
    total, mean_rows = _softmax_moments(features, model.decoder.unembedding)
    return Anchor(mean_rows, total - (features * mean_rows).sum(-1))


@eqx.filter_jit
def supervised_logits(model: LanguageModel, batch: Batch, tap: Tap | None) -> Array:
    """The logits at the supervised places of all rows, one after another."""
    return _logits(_flat_features(model.decoder, batch, tap), model.decoder.unembedding)


@eqx.filter_jit
def token_scores(
    model: LanguageModel, batch: Batch, tap: Tap | None
) -> tuple[Float[Array, "rows places"], Bool[Array, "rows places"]]:
    """Each supervised token's loss, and whether it is the likeliest. Padding scores nothing."""
    logits = supervised_logits(model, batch, tap)
    targets, shape = jnp.ravel(batch.targets), jnp.shape(batch.targets)
    losses = jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(targets)), targets]
    correct = (logits.argmax(-1) == targets).reshape(shape)
    return jnp.where(batch.supervised, losses.reshape(shape), 0), correct & batch.supervised


def batch_features(
    decoder: Decoder, batch: Batch, tap: Tap | None, everywhere: bool
) -> Float[Array, "rows places width"]:
    """The features at the supervised places.

    With `everywhere`, the last block also sees the other tokens, as an activation metric needs.
    """

    def of_row(tokens: Array, positions: Array, real: Array, places: Array) -> Array:
        wanted = None if everywhere else places
        features, _ = decoder.features(
            tokens, tap, positions=positions, longest=batch.longest, mask=real, places=wanted
        )
        return features[places] if everywhere else features

    with jax.default_matmul_precision("highest"):
        rows = map(jnp.asarray, (batch.tokens, batch.positions, batch.real, batch.places))
        return jax.vmap(of_row)(*rows)


def _flat_features(decoder: Decoder, batch: Batch, tap: Tap | None) -> Features:
    return jax.lax.collapse(batch_features(decoder, batch, tap, everywhere=False), 0, 2)


def _cross_entropy(model: LanguageModel, batch: Batch, tap: Tap | None, rows: Features) -> Array:
    features = _flat_features(model.decoder, batch, tap)
    return _log_partition(features, model.decoder.unembedding) - (features * rows).sum(-1)


def _supervised_mean(batch: Batch, values: Float[Array, " places"]) -> Float[Array, ""]:
    supervised = jnp.ravel(batch.supervised)
    return jnp.where(supervised, values, 0).sum() / jnp.maximum(supervised.sum(), 1)


@jax.custom_jvp
def _log_partition(features: Features, matrix: Matrix) -> Float[Array, " places"]:
    return _softmax_moments(features, matrix)[0]


def _log_partition_jvp(primals: tuple[Features, Matrix], tangents: tuple) -> tuple[Array, Array]:
    (features, matrix), (feature_step, matrix_step) = primals, tangents
    total, mean_rows = _softmax_moments(features, matrix)
    change = jnp.zeros_like(total)
    if not isinstance(feature_step, SymbolicZero):
        change += (mean_rows * feature_step).sum(-1)
    if not isinstance(matrix_step, SymbolicZero):  # Only a step in the weights needs all logits.
        shares = jnp.exp(_logits(features, matrix) - total[:, None])
        change += (shares * _logits(features, matrix_step)).sum(-1)
    return total, change


_log_partition.defjvp(_log_partition_jvp, symbolic_zeros=True)


def _logits(features: Features, matrix: Matrix) -> Float[Array, "places vocabulary"]:
    return jnp.einsum("pc,vc->pv", features, matrix, precision="highest")


def _softmax_moments(features: Features, matrix: Matrix) -> tuple[Array, Features]:
    """The log of the softmax's denominator and its mean row, in one pass over the vocabulary.

    This is the online softmax of Milakov and Gimelshein (2018).
    """
    chunks = -(-len(matrix) // _VOCABULARY_CHUNK)
    size = -(-len(matrix) // chunks)

    def add(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, mass, rows = sums
        # The last chunk ends with the matrix, so it overlaps the one before; mask those rows.
        start = jnp.minimum(index * size, len(matrix) - size)
        chunk = jax.lax.dynamic_slice_in_dim(matrix, start, size)
        is_new = start + jnp.arange(size) >= index * size
        logits = jnp.where(is_new, _logits(features, chunk), -jnp.inf)
        new_top = jax.lax.stop_gradient(jnp.maximum(top, logits.max(-1, keepdims=True)))
        weights, decay = jnp.exp(logits - new_top), jnp.exp(top - new_top)
        more = jnp.matmul(weights, chunk, precision="highest")
        return new_top, decay * mass + weights.sum(-1, keepdims=True), decay * rows + more

    zero = jnp.zeros_like(features[:, :1])
    start = (zero - jnp.inf, zero, jnp.zeros_like(features))
    top, mass, rows = jax.lax.fori_loop(0, chunks, add, start)
    return (top + jnp.log(mass))[:, 0], rows / mass
