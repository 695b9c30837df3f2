"""From an example to its tokens, and the choice of those that are supervised."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..network.tokenizer import Tokenizer
from .chats import encode_chat
from .fields import Example


class Encoded(NamedTuple):
    """One example's token ids, and which of them are to be predicted."""

    ids: np.ndarray
    supervised: np.ndarray


def encode(
    tokenizer: Tokenizer, example: Example, chat: bool, end_token: bool = False
) -> tuple[Encoded, list[str]]:
    """An example's tokens, and what of it the chat template leaves out.

    With `chat`, a pair becomes a user's turn and the assistant's reply. With `end_token`, any other
    pair is followed by the token that ends generation.
    """
    if example.messages or (chat and example.prompt):
        ids, flags, left_out = encode_chat(tokenizer, example)
        end = np.flatnonzero(flags).max(initial=-1) + 1
        return _started(tokenizer, ids[:end].tolist(), flags[:end].tolist(), True), left_out
    prompt = tokenizer.encode(example.prompt)
    completion = _continuation(tokenizer, example.prompt, example.completion)
    if end_token and not tokenizer.stop_ids:
        raise ValueError("the model names no end token to put after it")
    if end_token and not set(completion[-1:]) & set(tokenizer.stop_ids):
        completion.append(tokenizer.stop_ids[0])
    supervised = [False] * len(prompt) + [True] * len(completion)
    return _started(tokenizer, prompt + completion, supervised, False), []


def is_templated(examples: Iterable[Example], chat: bool) -> bool:
    """Whether the examples go through the chat template, by the flag or by all being chats."""
    return chat or all(example.messages for example in examples)


def encode_prompt(tokenizer: Tokenizer, text: str, templated: bool) -> np.ndarray:
    """The tokens that `encode` puts before the completion of this prompt."""
    ids = tokenizer.encode(text)
    return _started(tokenizer, ids, [False] * len(ids), templated).ids


def truncate(encoded: Encoded, max_length: int, kept_start: int) -> Encoded:
    """Cut the prompt's oldest tokens, after the first `kept_start`, and then the end.

    A long completion leaves the prompt at least half of `max_length`.
    """
    prompt = int(encoded.supervised.argmax())
    room = max(max_length - (len(encoded.ids) - prompt), max_length // 2, 1)
    kept_start = min(kept_start, room - 1)
    kept = np.r_[:kept_start, kept_start + max(prompt - room, 0) : len(encoded.ids)][:max_length]
    return Encoded(encoded.ids[kept], encoded.supervised[kept])


def _started(
    tokenizer: Tokenizer, ids: list[int], supervised: list[bool], templated: bool
) -> Encoded:
    """The tokens after the tokenizer's start token, which a chat template writes by itself."""
    own_start = templated and tokenizer.chat_template is not None
    start = [] if own_start or tuple(ids[:1]) == tokenizer.start_ids else [*tokenizer.start_ids]
    flags = np.array([False] * len(start) + supervised, bool)
    flags[:1] = False  # Nothing comes before the first token to predict it from.
    return Encoded(np.array(start + ids, np.int32), flags)


def _continuation(tokenizer: Tokenizer, text: str, piece: str) -> list[int]:
    """The tokens of `piece` after `text`, none of which straddles the two.

    Alone, the piece could gain a start-of-text space.
    """
    for context in (text, "\n"):
        before, together = tokenizer.encode(context), tokenizer.encode(context + piece)
        if together[: len(before)] == before:
            return together[len(before) :]
    return tokenizer.encode(piece)
