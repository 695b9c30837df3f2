"""Text generation with a key-value cache."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._core.checks import check_count, check_positive
from .._core.random import generator_of
from ..control import Controller
from .decoder import Cache, Decoder
from .encoding import encode_prompt
from .experiment import Progress, silent
from .layers import KeysAndValues
from .model import LanguageModel, bucket, check_controller, check_ids


@dataclasses.dataclass(frozen=True)
class Generation:
    """A continuation of a prompt.

    Attributes:
        text: The new text, without any end token; `None` if the prompt was token ids.
        token_ids: The new tokens, with the end token if one came.
        stop: Why it ended: `"end_token"`, `"max_tokens"` or `"context"`.
    """

    text: str | None
    token_ids: tuple[int, ...]
    stop: str


def generate(
    model: LanguageModel,
    prompt: str | Sequence[Mapping[str, str]] | Sequence[int],
    controller: Controller | None = None,
    *,
    max_tokens: int = 40,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    chat: bool = False,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> Generation:
    """Continue a prompt. After one pass over it, each new token costs a pass over one token.

    Args:
        model: The language model.
        prompt: A text, a list of chat messages, or token ids.
        controller: Gates to attach, on the prompt and on the new tokens.
        max_tokens: The most new tokens.
        temperature: Zero takes the likeliest token; otherwise logits are divided by it.
        top_k: Sample among this many likeliest tokens.
        top_p: Then sample among the fewest likeliest tokens with this much probability.
        chat: Put a text through the chat template, as the user's turn.
        key: Needed for sampling.
        progress: Called as `progress(label, done, total)`.

    Returns:
        The new text and tokens, and why they ended.
    """
    config, tokenizer = model.config, model.tokenizer
    check_controller(model, controller)
    check_count("max_tokens", max_tokens)
    choose = _sampler(temperature, top_k, top_p, key)
    ids, textual = _prompt_ids(model, prompt, chat)
    room = min(max_tokens, config.context - len(ids) + 1)
    slots = bucket(len(ids) + room - 1, config.context)
    shape, dtype = (slots, config.key_value_heads, config.head_size), model.decoder.embedding.dtype
    cache = tuple(
        KeysAndValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        for _ in range(config.blocks)
    )
    # Padding's cache entries lie after the prompt, and each is overwritten before it is seen.
    tokens = np.pad(ids, (0, bucket(len(ids), slots) - len(ids)))
    start, last, new = 0, len(ids) - 1, []
    stop = "max_tokens" if room == max_tokens else "context"
    progress("Generating", 0, room)
    for step in range(room):
        logits, cache = _advance(model.decoder, controller, cache, tokens, start, last)
        new.append(choose(np.asarray(logits, float)))
        progress("Generating", step + 1, room)
        if new[-1] in tokenizer.stop_ids:
            stop = "end_token"
            break
        tokens, start, last = np.array(new[-1:], np.int32), len(ids) + step, 0
    text = None
    if textual:
        # Some tokenizers drop a leading space, so the new tokens are decoded after the prompt's.
        shown = new[:-1] if stop == "end_token" else new
        text = tokenizer.decode([*ids, *shown])[len(tokenizer.decode(ids)) :]
    return Generation(text, tuple(new), stop)


def _prompt_ids(model: LanguageModel, prompt: Any, chat: bool) -> tuple[np.ndarray, bool]:
    if not len(prompt):
        raise ValueError("The prompt is empty; the model needs a token to continue from.")
    if chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, str):
        ids = encode_prompt(model.tokenizer, prompt, templated=False)
    elif isinstance(prompt[0], Mapping):
        text = model.tokenizer.render(prompt, reply=True)
        ids = encode_prompt(model.tokenizer, text, templated=True)
    else:
        return check_ids(model.config, prompt), False
    return check_ids(model.config, ids), True


def _sampler(
    temperature: float, top_k: int | None, top_p: float, key: PRNGKeyArray | None
) -> Callable[[np.ndarray], int]:
    """The rule that picks a token. It runs on the host, which reads each token anyway."""
    check_positive("temperature", temperature, allow_zero=True)
    if top_k is not None:
        check_count("top_k", top_k)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, but it is {top_p}.")
    if not temperature and (top_k is not None or top_p < 1):
        raise ValueError("top_k and top_p apply to sampling; give a temperature above zero.")
    if temperature and key is None:
        raise ValueError("Sampling needs a key, such as key=jax.random.key(0).")
    random = generator_of(key)

    def choose(logits: np.ndarray) -> int:
        if not np.isfinite(logits).all():
            raise ValueError("The logits are not finite; check the controller's values.")
        if not temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[:top_k]
        mass = np.cumsum(np.exp((logits[order] - logits.max()) / temperature))
        kept = mass[np.searchsorted(mass, top_p * mass[-1])]
        return int(order[np.searchsorted(mass, random.random() * kept)])

    return choose


@functools.partial(jax.jit, donate_argnames="cache")
def _advance(
    decoder: Decoder, tap: Controller | None, cache: Cache, tokens: Array, start: Array, last: Array
) -> tuple[Array, Any]:
    """The logits after `tokens[last]`, and the cache with `tokens` written from `start`."""
    with jax.default_matmul_precision("highest"):
        positions = start + jnp.arange(len(tokens))
        features, written = decoder.features(
            tokens, tap, positions=positions, places=last[None], cache=cache
        )
        return decoder.read_out(features[0]), written
