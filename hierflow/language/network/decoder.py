"""GPT-2 and Llama-family decoders, with gate sites around each block and each linear layer."""

import functools
from collections.abc import Callable, Collection
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._core.taps import check_tap
from ..._core.trees import path_name, replaced
from ...control import Controller
from .config import DecoderConfig
from .layers import INITIAL_SCALE, Block, KeysAndValues, Linear, Norm, geometries
from .sites import HEAD_INPUT, Sites, all_sites, find_sites, stream_sites

Tap = Callable[..., Array]
Cache = tuple[KeysAndValues, ...]

# All blocks have one structure, so a deep model is traced and differentiated once, not per block.
_run_block = jax.jit(Block.__call__)

# These layers come before the last block drops the tokens whose features are not wanted.
_SEE_ALL_TOKENS = ("attention.query", "attention.key", "attention.value")


class Decoder(eqx.Module):
    """A causal transformer: `Decoder(config, key=key)(tokens)` gives next-token logits.

    It is a gated function. Site `i` is the output of block `i`, before any final norm, and site
    `"i.input"` is that block's input. A controller can also gate the output of a linear layer, as
    in `"i.attention.value"`, or its input, as in `"i.feed_forward.down.input"` and `"head.input"`.
    Any other tap is shown those sites after `with_sites`. There is no dropout. Matrices are stored
    (out, in).

    Args:
        config: The sizes and the family.
        key: Draws the weights, normal with deviation 0.02, divided by `sqrt(2 * blocks)` in the
            layers that write to the residual stream.
        dtype: Of the weights; JAX's default float if `None`.
    """

    embedding: Float[Array, "vocabulary width"]
    position_embedding: Float[Array, "context width"] | None
    blocks: tuple[Block, ...]
    norm: Norm
    head: Float[Array, "vocabulary width"] | None
    config: DecoderConfig = eqx.field(static=True)
    _opened: frozenset[int | str] = eqx.field(static=True, repr=False)

    def __init__(self, config: DecoderConfig, *, key: PRNGKeyArray, dtype: DTypeLike | None = None):
        dtype = jnp.result_type(float) if dtype is None else dtype
        keys = jax.random.split(key, 3 + config.blocks)

        def table(rows: int, key: PRNGKeyArray) -> Array:
            return INITIAL_SCALE * jax.random.normal(key, (rows, config.width), dtype)

        self.config = config
        self._opened = frozenset()
        self.embedding = table(config.vocabulary, keys[0])
        learned_positions = config.family == "gpt2"
        self.position_embedding = table(config.context, keys[1]) if learned_positions else None
        self.head = None if config.tied else table(config.vocabulary, keys[2])
        self.blocks = tuple(Block(config, block_key, dtype) for block_key in keys[3:])
        self.norm = Norm(config, config.width, dtype)

    def __call__(
        self, tokens: Int[ArrayLike, " tokens"], tap: Tap | None = None
    ) -> Float[Array, "tokens vocabulary"]:
        """The logits of one sequence. Use `jax.vmap` for several."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 1 or not 0 < len(tokens) <= self.config.context:
            raise ValueError(f"tokens must be 1 to {self.config.context} ids, not {tokens.shape}.")
        return self.read_out(self.features(tokens, tap)[0])

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the activations and the gates. The matrices may be held in a narrower one."""
        return self.norm.weight.dtype

    @property
    def unembedding(self) -> Float[Array, "vocabulary width"]:
        """The matrix that turns features into logits."""
        return self.embedding if self.head is None else self.head

    def read_out(self, features: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        """The logits of the whole vocabulary."""
        return jnp.einsum("...c,vc->...v", features, self.unembedding)

    def with_sites(self, sites: Sites) -> "Decoder":
        """The same network, which also shows every tap these sites of its linear layers."""
        inner = find_sites(self.config, sites).keys() - stream_sites(self.config).keys()
        return replaced(self, _opened=self._opened | inner)

    def features(
        self,
        tokens: Int[Array, " tokens"],
        tap: Tap | None = None,
        *,
        positions: Int[Array, " tokens"] | None = None,
        longest: int | None = None,
        mask: Bool[Array, " tokens"] | None = None,
        places: Int[Array, " places"] | None = None,
        cache: Cache | None = None,
    ) -> tuple[Float[Array, "tokens width"], Cache | None]:
        """The residual stream after the final norm, and the updated cache.

        Args:
            tokens: One sequence, or several end to end.
            tap: Called at each site as `tap(site, h, mask=mask)`.
            positions: Each token's position in its own sequence. A token at position `p` sees
                itself and the `p` tokens before it, so packed sequences stay apart.
            longest: A bound on the length of those sequences, which spares attention the rest.
            mask: Which tokens are real. It is only handed to `tap`.
            places: The tokens whose features are wanted. The last block then skips the others,
                and its output site sees only these.
            cache: Keys and values of the positions before `positions[0]`, one entry a block.
        """
        positions = jnp.arange(len(tokens)) if positions is None else positions
        opened = self._opened | set(tap.widths if isinstance(tap, Controller) else ())
        check_tap(tap, list(all_sites(self.config)))
        inner = opened - stream_sites(self.config).keys()
        if tap is None:
            tap, inner = (lambda site, h, mask: h), frozenset()
        # An id outside the table gives NaN: plain indexing would take the nearest row in silence.
        h = self.embedding.at[tokens].get(mode="fill", wrap_negative_indices=False)
        h = h.astype(self.dtype)
        if self.position_embedding is not None:
            h = h + self.position_embedding[positions]
        slots, entries = None if cache is None else len(cache[0].keys), []
        views = geometries(self.config, positions, longest, slots, h.dtype)
        for i, (block, geometry) in enumerate(zip(self.blocks, views)):
            wanted = places if i == len(self.blocks) - 1 else None
            kept = mask if wanted is None or mask is None else mask[wanted]
            entry = None if cache is None else cache[i]
            h = tap(f"{i}.input", h, mask=mask)
            if inner:
                h, entry = _tapped(block, i, tap, inner, mask, kept)(h, geometry, entry, wanted)
            else:
                h, entry = _run_block(block, h, geometry, entry, wanted)
            h = tap(i, h, mask=kept)
            entries.append(entry)
        h = self.norm(h)
        if HEAD_INPUT in inner:
            h = tap(HEAD_INPUT, h, mask=kept)
        return h, None if cache is None else cast(Cache, tuple(entries))


def _tapped(
    block: Block, index: int, tap: Tap, sites: Collection, mask: Array | None, kept: Array | None
) -> Block:
    """The block with `tap` on those sides of its linear layers that are among `sites`."""

    def run(name: str, layer: Linear, x: Array) -> Array:
        site, real = f"{index}.{name}", mask if name in _SEE_ALL_TOKENS else kept
        if f"{site}.input" in sites:
            x = tap(f"{site}.input", x, mask=real)
        return tap(site, layer(x), mask=real) if site in sites else layer(x)

    def wrap(path: jax.tree_util.KeyPath, node: object) -> object:
        return functools.partial(run, path_name(path), node) if isinstance(node, Linear) else node

    return jax.tree.map_with_path(wrap, block, is_leaf=lambda node: isinstance(node, Linear))
