"""From an example to its tokens: the one path of fitting, scoring and generation."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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

    With `chat`, a pair becomes a user's turn and the assistant's reply. With `end_token`, the last
    answer is laid out as generation meets it: after its prompt's own tokens, and up to a stop.
    """
    left_out: list[str] = []
    if example.is_chat(chat):
        ids, flags, left_out = encode_chat(tokenizer, example)
        start = _start(tokenizer, ids, templated=True)
        ids, flags = start + ids, [False] * len(start) + flags
        if end_token and any(flags):
            ids, flags = _after_own_prompt(tokenizer, example, ids, flags)
    else:
        ids = tokenizer.encode(example.prompt)
        completion = _continuation(tokenizer, example.prompt, example.completion)
        ids = _start(tokenizer, ids + completion, templated=False) + ids
        ids, flags = ids + completion, [False] * len(ids) + [True] * len(completion)
    if end_token and any(flags):
        ids = _ended(tokenizer, ids)
        flags = [*flags, True][: len(ids)]
    supervised = np.array(flags, bool)
    supervised[:1] = False  # Nothing comes before the first token to predict it from.
    return Encoded(np.array(ids, np.int32), supervised), left_out


def encode_prompt(
    tokenizer: Tokenizer, prompt: str | Sequence[Mapping[str, Any]], **variables: Any
) -> list[int]:
    """The tokens before an answer to a text, or to messages and the template's `variables`."""
    is_text = isinstance(prompt, str)
    text = prompt if isinstance(prompt, str) else tokenizer.render(prompt, reply=True, **variables)
    ids = tokenizer.encode(text)
    return _start(tokenizer, ids, templated=not is_text) + ids


@functools.lru_cache(maxsize=8)
def stop_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens at which a text ends: the model's end tokens, and that of its template's turns."""
    if tokenizer.chat_template is None:
        return tokenizer.stop_ids
    try:
        ids = _without_trailing_space(tokenizer, encode_chat(tokenizer, Example("Q", "A"))[0])
    except ValueError:  # A template that fails on a plain chat is reported when a chat is used.
        return tokenizer.stop_ids
    added = tokenizer.backend.added_tokens_decoder
    closing = [token for token in ids[-1:] if token in added and added[token].special]
    return tuple(dict.fromkeys([*tokenizer.stop_ids, *closing]))


def is_templated(examples: Iterable[Example], chat: bool) -> bool:
    """Whether the examples go through the chat template, by the flag or by all being chats."""
    return chat or all(example.messages for example in examples)


def truncate(encoded: Encoded, max_length: int, kept_start: int) -> Encoded:
    """Cut the prompt's oldest tokens, after the first `kept_start`, and then the end.

    A long completion leaves the prompt at least half of `max_length`.
    """
    prompt = int(encoded.supervised.argmax())
    room = max(max_length - (len(encoded.ids) - prompt), max_length // 2, 1)
    kept_start = min(kept_start, room - 1)
    kept = np.r_[:kept_start, kept_start + max(prompt - room, 0) : len(encoded.ids)][:max_length]
    return Encoded(encoded.ids[kept], encoded.supervised[kept])


def _ended(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The tokens up to one at which transformers stops too.

    PEFT takes its stop tokens from the base checkpoint alone. So a turn's end that is not among
    those is followed by one that is.
    """
    honoured = tokenizer.checkpoint_stops or stop_tokens(tokenizer)
    if not honoured:
        raise ValueError("the model names no end token to put after it")
    trimmed = _without_trailing_space(tokenizer, ids)
    if trimmed and trimmed[-1] in stop_tokens(tokenizer):
        ids = trimmed
    final = next(token for token in stop_tokens(tokenizer) if token in honoured)
    return ids if ids[-1] in honoured else [*ids, final]


def _after_own_prompt(
    tokenizer: Tokenizer, example: Example, ids: list[int], flags: list[bool]
) -> tuple[list[int], list[bool]]:
    """A chat whose last reply follows the very tokens from which generation would start.

    In the whole chat they can differ: the reply merges with the header's last space, or the
    template writes earlier turns otherwise when it asks for a reply.
    """
    messages, variables = example.as_chat()
    prompt = encode_prompt(tokenizer, messages[:-1], **variables) if messages[1:] else []
    if ids[: len(prompt)] == prompt:
        return ids, flags
    reply_start = len(flags) - [*reversed(flags), False].index(False)
    asked, whole = tokenizer.decode(prompt), tokenizer.decode(ids)
    start = len(asked if whole.startswith(asked) else tokenizer.decode(ids[:reply_start]))
    if whole[start : start + 1].isspace() and asked.startswith(whole[: start + 1]):
        start += 1  # That space is the header's.
    reply = _continuation(tokenizer, asked, whole[start:])
    # Earlier replies stay supervised as far as both layouts agree.
    agreed = np.cumprod([own == other for own, other in zip(ids[:reply_start], prompt)]).sum()
    return prompt + reply, flags[:agreed] + [False] * (len(prompt) - agreed) + [True] * len(reply)


def _start(tokenizer: Tokenizer, ids: list[int], templated: bool) -> list[int]:
    """The start token, unless `ids` have it, or come from a template, which writes its own."""
    has_own = templated and bool(tokenizer.chat_template or tokenizer.named_templates)
    return [] if has_own or tuple(ids[:1]) == tokenizer.start_ids else list(tokenizer.start_ids)


def _without_trailing_space(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    end = len(ids)
    while end and not tokenizer.decode(ids[end - 1 : end]).strip():
        end -= 1
    return ids[:end]


def _continuation(tokenizer: Tokenizer, text: str, piece: str) -> list[int]:
    """The tokens of `piece` after those of `text`, none of which straddles the two.

    Encoded alone, the piece could gain a start-of-text space. So if it merges with the end of
    `text`, it is encoded after something else with which it does not.
    """
    for context in (text, "\n", "0", "."):
        before, together = tokenizer.encode(context), tokenizer.encode(context + piece)
        if together[: len(before)] == before and len(together) > len(before):
            return together[len(before) :]
    return tokenizer.encode(piece)
