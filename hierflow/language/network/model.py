"""A pretrained decoder with its tokenizer, and how to load one."""

import dataclasses
import os
import warnings
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._core.checks import is_traced
from ...control import Controller, fingerprint
from ...control.gates.controller import Origin
from .architectures import translate
from .config import DecoderConfig
from .decoder import Decoder, Tap
from .decoding import Penalties
from .hub import Source, find_source, read_json
from .sites import Site, Sites, all_sites, find_sites, no_such_site
from .tokenizer import ByteTokenizer, Tokenizer, read_tokenizer
from .weights import read_decoder

# JAX arrays are immutable, so a hash holds for as long as the very same arrays live.
_FINGERPRINTS: dict[tuple[object, ...], str] = {}


class LanguageModel(eqx.Module):
    """A `Decoder` and its tokenizer, as `load` returns them.

    Attributes:
        decoder: The network. Its leaves are the model's only leaves.
        tokenizer: Has `encode(text)`, `decode(ids)` and `render(messages)`.
        source: The `name`, `revision` and `folder` that it was loaded from, if it was.
        penalties: The repetition penalty and the like, which its checkpoint sets for generation.
    """

    decoder: Decoder
    tokenizer: Tokenizer = eqx.field(static=True, default=Tokenizer())
    source: Source | None = eqx.field(static=True, default=None)
    penalties: Penalties = eqx.field(static=True, default=Penalties())

    @property
    def config(self) -> DecoderConfig:
        """The decoder's sizes and options."""
        return self.decoder.config

    @property
    def fingerprint(self) -> str:
        """A hash of the config and the weights, whatever their files' names, shards and types."""
        leaves = jax.tree.leaves(self.decoder)
        key = (self.config, *map(id, leaves))
        if key not in _FINGERPRINTS:
            settings = dataclasses.asdict(self.config)
            if not self.config.full_blocks:  # Saved controllers hold hashes without this option.
                del settings["full_blocks"]
            _FINGERPRINTS[key] = fingerprint(self.decoder, settings)
            for leaf in leaves:
                weakref.finalize(leaf, _FINGERPRINTS.pop, key, None)
        return _FINGERPRINTS[key]

    def sites(self, wanted: Sites = "*") -> dict[Site, int]:
        """The sites that `wanted` names, with their channel counts; by default all of them.

        An entry is a preset (`"residual"`, `"foldable"`), a site (`3`, `"3.attention.key"`), a site
        of every block (`"feed_forward.down.input"`) or a pattern (`"5.attention.*"`).
        """
        return find_sites(self.config, wanted)

    def with_sites(self, wanted: Sites) -> "LanguageModel":
        """The same model, with the same fingerprint, in which `hf.control` reaches these sites.

        Without it, `hf.control` reaches the residual stream only.
        """
        return dataclasses.replace(self, decoder=self.decoder.with_sites(wanted))

    def logits(
        self,
        token_ids: Int[ArrayLike, " tokens"] | Sequence[int],
        controller: Controller | None = None,
    ) -> Float[Array, "tokens vocabulary"]:
        """The next-token logits at each position, with the controller's gates if one is given.

        The length is padded to a power of two, so nearby lengths share one compilation.
        """
        ids = check_ids(self.config, token_ids)
        check_controller(self, controller)
        padding = bucket(len(ids), self.config.context) - len(ids)
        padded = (jnp if is_traced(ids) else np).pad(ids, (0, padding))
        return _logits(self.decoder, padded, controller)[: len(ids)]


def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
    ignore: Collection[str] = (),
) -> LanguageModel:
    """Load a GPT-2, Llama, Mistral, Qwen2 or Qwen3 checkpoint in safetensors form.

    Args:
        source: A folder, or a name on the Hugging Face Hub.
        revision: A branch, tag or commit of a hub model.
        dtype: `"float32"` or `"float64"`, whatever type the weights are stored in. `"bfloat16"`
            holds the matrices in half the memory, and still computes in float32: anything coarser
            would drown the effect of a small weight step in rounding.
        ignore: Options of `config.json` to pass over. An option that is not known to be harmless
            is otherwise refused.
    """
    kind = jnp.dtype(dtype)
    if kind not in (np.float32, np.float64, jnp.bfloat16):
        raise ValueError(f"dtype must be float32, float64 or bfloat16, but it is {kind}.")
    if kind == np.float64 and jnp.result_type(float) != kind:
        raise ValueError("float64 needs `jax.config.update('jax_enable_x64', True)` first.")
    # The config comes first, so that no unusable weights are downloaded.
    settings = read_json(find_source(source, revision, ["config.json"]).folder / "config.json")
    try:
        config = translate(settings, [ignore] if isinstance(ignore, str) else ignore)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot load {source}: {str(error).rstrip('.')}.") from None
    found = find_source(source, revision)
    decoder = read_decoder(found.folder, config, kind)
    return LanguageModel(decoder, read_tokenizer(found), found, Penalties.read(found.folder))


def toy_model(key: PRNGKeyArray, *, dtype: DTypeLike | None = None) -> LanguageModel:
    """An untrained two-block GPT-2 over bytes, for trying calls with no download and no extra."""
    config = DecoderConfig(vocabulary=256, width=32, blocks=2, heads=2, context=256)
    build = jax.jit(lambda key: Decoder(config, key=key, dtype=dtype))
    return LanguageModel(build(key), ByteTokenizer())


def bucket(length: int, limit: int) -> int:
    """The next power of two, at least 16 and at most `limit`."""
    return min(max(16, 1 << (length - 1).bit_length()), limit)


def check_ids(config: DecoderConfig, token_ids: ArrayLike | Sequence[object]) -> Any:
    """One sequence of token ids that the model can read."""
    ids = jnp.asarray(token_ids) if is_traced(token_ids) else np.asarray(token_ids)
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(
            f"token_ids must be one non-empty sequence of integers, but it has shape {ids.shape} "
            f"and dtype {ids.dtype}. `model.tokenizer.encode(text)` gives one."
        )
    if len(ids) > config.context:
        raise ValueError(f"There are {len(ids)} tokens, but the context is {config.context}.")
    if not is_traced(ids) and (outside := ids[(ids < 0) | (ids >= config.vocabulary)]).size:
        raise ValueError(f"Token {outside[0]} is outside the vocabulary of {config.vocabulary}.")
    return ids.astype(np.int32)


def tied_to(model: LanguageModel, gates: Controller, chat: bool, ends: bool | None) -> Controller:
    """The gates with a record of their model, and whether they saw chats and end tokens."""
    name = model.source.name if model.source else None
    return gates.for_model(model, Origin(name, chat, bool(ends)))


def check_controller(
    model: LanguageModel, controller: Controller | None, chat: bool | None = None
) -> None:
    """Refuse a controller that is tied to another model, or whose gates have no place in this.

    Another name for the model, or another `chat` than it was fitted with, gives a warning.
    """
    if controller is None:
        return
    if not isinstance(controller, Controller):
        raise TypeError(
            f"controller must be a Controller, not {type(controller).__name__}; "
            "`hf.Controller.load(path)` reads a file."
        )
    if not is_traced(model) and controller.identity not in (None, model.fingerprint):
        raise ValueError(
            f"The controller is for another model: {controller.origin.model or 'one'} with "
            f"fingerprint {str(controller.identity)[:12]}, not {model.fingerprint[:12]}. Check the "
            "name, the revision and the dtype, since bfloat16 rounds finer weights."
        )
    sites = all_sites(model.config)
    for site, width in controller.widths.items():
        if site not in sites:
            raise no_such_site(model.config, site)
        if width > sites[site]:
            raise ValueError(f"Channel {width - 1} is out of range at site {site!r}.")
    name, fitted = model.source and model.source.name, controller.origin
    if name and fitted.model not in (None, name):
        same = "the same weights" if controller.identity else "no fingerprint to check"
        warnings.warn(
            f"The controller was made for {fitted.model!r} and is used on {name!r}, with {same}.",
            stacklevel=3,
        )
    if {chat, fitted.chat} == {True, False}:
        then, now = ("with", "without") if fitted.chat else ("without", "with")
        warnings.warn(
            f"The controller was fitted {then} the chat template (--chat), but is used {now} it.",
            stacklevel=3,
        )


@eqx.filter_jit
def _logits(decoder: Decoder, tokens: Array, tap: Tap | None) -> Array:
    with jax.default_matmul_precision("highest"):
        return decoder(tokens, tap)
