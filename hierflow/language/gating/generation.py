"""Text generation with a key-value cache, for several prompts at once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._core.checks import check_count, check_positive
from ..._core.random import generator_of
from ...control import Controller
from ..network.decoder import Cache, Decoder
from ..network.layers import KeysAndValues
from ..network.model import LanguageModel, bucket, check_controller, check_ids
from ..text.encoding import encode_prompt, stop_tokens
from ..text.fields import Example, parse_prompt
from ..text.splits import Progress, silent

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any] | Example


@dataclasses.dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and when a continuation ends.

    Attributes:
        max_tokens: The most new tokens.
        temperature: Zero takes the likeliest token; otherwise logits are divided by it.
        top_k: Sample among this many likeliest tokens.
        top_p: Then sample among the fewest likeliest tokens with this much probability.
        stop: Texts that end a continuation, and are left out of it.
        chat: Put a text through the chat template, as the user's turn.
        batch_size: The most prompts that are computed together.
    """

    max_tokens: int = 40
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: str | Sequence[str] = ()
    chat: bool = False
    batch_size: int = 16

    def __post_init__(self) -> None:
        stops = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", stops)
        check_count("max_tokens", self.max_tokens)
        check_count("batch_size", self.batch_size)
        check_positive("temperature", self.temperature, allow_zero=True)
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but it is {self.top_p}.")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise ValueError("top_k and top_p apply to sampling; give a temperature above zero.")
        if not all(stops):
            raise ValueError("A stop string is empty, so it would end every text at once.")

    def sampler(self, key: PRNGKeyArray | None) -> Callable[[np.ndarray], int]:
        """The rule that picks a token. It runs on the host, which reads each token anyway."""
        if self.temperature and key is None:
            raise ValueError("Sampling needs a key, such as key=jax.random.key(0).")
        random = generator_of(key)

        def choose(logits: np.ndarray) -> int:
            if not self.temperature:
                return int(logits.argmax())
            logits = logits.astype(float)
            order = np.argsort(-logits, kind="stable")[: self.top_k]
            mass = np.cumsum(np.exp((logits[order] - logits.max()) / self.temperature))
            kept = mass[np.searchsorted(mass, self.top_p * mass[-1])]
            return int(order[np.searchsorted(mass, random.random() * kept)])

        return choose


@dataclasses.dataclass(frozen=True)
class Generation:
    """A continuation of a prompt.

    Attributes:
        text: The new text, without any end token or stop string; `None` for a prompt of token ids.
        token_ids: The new tokens, with those that ended it.
        stop: Why it ended: `"end_token"`, `"stop_string"`, `"max_tokens"` or `"context"`.
        controller: The name of the controller, if a `Memory` picked one.
    """

    text: str | None
    token_ids: tuple[int, ...]
    stop: str
    controller: str | None = None


def generate_batch(
    model: LanguageModel,
    prompts: Sequence[Prompt],
    controller: Controller | None = None,
    decoding: Decoding = Decoding(),
    *,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
) -> list[Generation]:
    """Continue each prompt. After one pass over a batch, each step is a pass over its new tokens.

    A prompt is a text, a list of chat messages, token ids, or an example as for `pack`, whose last
    answer is left out. Sampling needs a `key`, from which each prompt gets a stream of its own.
    """
    streams = open_streams(model, prompts, decoding, key)
    run_streams(model, streams, controller, progress)
    return [stream.result() for stream in streams]


def generate(
    model: LanguageModel,
    prompt: Prompt,
    controller: Controller | None = None,
    *,
    key: PRNGKeyArray | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Generation:
    """`generate_batch` for one prompt, with the fields of `Decoding` as keywords."""
    decoding = Decoding(**options)
    return generate_batch(model, [prompt], controller, decoding, key=key, progress=progress)[0]


class Stream:
    """One prompt, and its continuation so far."""

    def __init__(
        self, model: LanguageModel, prompt: Prompt, decoding: Decoding, key: PRNGKeyArray | None
    ):
        self._tokenizer, self.decoding = model.tokenizer, decoding
        self._penalties, self._stops = model.penalties, stop_tokens(model.tokenizer)
        self._choose = decoding.sampler(key)
        ids, variables = as_prompt(prompt, decoding.chat)
        self.is_chat = None  # Token ids are neither a chat nor plain text.
        if isinstance(ids[0], str | Mapping):
            self.is_chat = not isinstance(ids, str)
            ids = encode_prompt(model.tokenizer, ids, **variables)
        self.ids = check_ids(model.config, ids)
        self.room = min(decoding.max_tokens, model.config.context - len(self.ids) + 1)
        self.new: list[int] = []
        self.stop = ""

    def take(self, logits: np.ndarray) -> None:
        if not np.isfinite(logits).all():
            raise ValueError("The logits are not finite; check the controller's values.")
        self.new.append(self._choose(self._penalties.apply(logits, self.ids.tolist() + self.new)))
        if self.new[-1] in self._stops:
            self.stop = "end_token"
        elif self.decoding.stop and self._stop_places(self._text()):
            self.stop = "stop_string"
        elif len(self.new) == self.room:
            self.stop = "max_tokens" if self.room == self.decoding.max_tokens else "context"

    def result(self, controller: str | None = None) -> Generation:
        text = None if self.is_chat is None else self._text()
        shown = text and text[: min(self._stop_places(text), default=None)]
        return Generation(shown, tuple(self.new), self.stop, controller)

    def _stop_places(self, text: str) -> list[int]:
        return [text.index(stop) for stop in self.decoding.stop if stop in text]

    def _text(self) -> str:
        # Some tokenizers drop a leading space, so the new tokens are decoded after the prompt's.
        shown, decode = self.new[: -1 if self.stop == "end_token" else None], self._tokenizer.decode
        return decode([*self.ids, *shown])[len(decode(self.ids)) :]


def open_streams(
    model: LanguageModel, prompts: Sequence[Prompt], decoding: Decoding, key: PRNGKeyArray | None
) -> list[Stream]:
    """A stream for each prompt, with a key of its own, of which the first is `key` itself."""
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError("prompts must be a list of one or more; `generate` takes a single one.")
    others = [None if key is None else jax.random.fold_in(key, i) for i in range(1, len(prompts))]
    return [Stream(model, prompt, decoding, own) for prompt, own in zip(prompts, [key, *others])]


def run_streams(
    model: LanguageModel, streams: list[Stream], controller: Controller | None, progress: Progress
) -> None:
    """Continue the streams, a batch at a time, until each has stopped."""
    for chat in {stream.is_chat for stream in streams}:
        check_controller(model, controller, chat)
    size = streams[0].decoding.batch_size
    for first in range(0, len(streams), size):
        _continue(model, controller, streams[first : first + size], progress)


def as_prompt(prompt: Prompt, chat: bool) -> tuple[str | Sequence[Any], dict[str, Any]]:
    """A text, messages or token ids, and the variables of the chat template."""
    if isinstance(prompt, Mapping):
        prompt = parse_prompt(list(prompt.items()))[0]
    if isinstance(prompt, str) and prompt:
        prompt = Example(prompt, "")
    variables: dict[str, Any] = {}
    if isinstance(prompt, Example) and prompt.is_chat(chat):
        messages, variables = prompt.as_chat()
        prompt = messages[:-1]
    elif isinstance(prompt, Example):
        prompt = prompt.prompt or prompt.completion
    if not len(prompt):
        raise ValueError("The prompt is empty; the model needs a token to continue from.")
    return prompt, variables


def _continue(
    model: LanguageModel, controller: Controller | None, streams: list[Stream], progress: Progress
) -> None:
    """Run the streams side by side until each has stopped."""
    config, dtype = model.config, model.decoder.dtype
    lengths = np.array([len(stream.ids) for stream in streams], np.int32)
    slots = bucket(max(len(stream.ids) + stream.room - 1 for stream in streams), config.context)
    shape = (len(streams), slots, config.key_value_heads, config.head_size)
    empty = functools.partial(jnp.zeros, shape, dtype)  # Each buffer is donated, so none is shared.
    cache = tuple(KeysAndValues(empty(), empty()) for _ in range(config.blocks))
    # Padding's cache entries lie after the prompt, and each is overwritten before it is seen.
    width = bucket(int(lengths.max()), slots)
    tokens = np.stack([np.pad(stream.ids, (0, width - len(stream.ids))) for stream in streams])
    start, last, steps = 0 * lengths, lengths - 1, max(stream.room for stream in streams)
    progress("Generating", 0, steps)
    for step in range(steps):
        logits, cache = _advance(model.decoder, controller, cache, tokens, start, last)
        for stream, own in zip(streams, np.asarray(logits)):
            if not stream.stop:
                stream.take(own)
        progress("Generating", step + 1, steps)
        if all(stream.stop for stream in streams):
            return
        # A stream that has stopped repeats its last token, and nothing reads the result.
        tokens = np.array([stream.new[-1:] for stream in streams], np.int32)
        start, last = np.minimum(lengths + step, slots - 1), 0 * lengths


@functools.partial(jax.jit, donate_argnames="cache")
def _advance(
    decoder: Decoder,
    tap: Controller | None,
    cache: Cache,
    tokens: Int[Array, "prompts tokens"],
    start: Int[Array, " prompts"],
    last: Int[Array, " prompts"],
) -> tuple[Float[Array, "prompts vocabulary"], Cache]:
    """Each row's logits after `tokens[last]`, and the cache with `tokens` written from `start`."""

    def of_prompt(cache: Cache, tokens: Array, start: Array, last: Array) -> tuple[Array, Cache]:
        positions = start + jnp.arange(len(tokens))
        features, written = decoder.features(
            tokens, tap, positions=positions, places=last[None], cache=cache
        )
        return features[0], cast(Cache, written)

    with jax.default_matmul_precision("highest"):
        features, written = jax.vmap(of_prompt)(cache, tokens, start, last)
        return decoder.read_out(features), written
