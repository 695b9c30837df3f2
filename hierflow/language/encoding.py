"""From an example to its tokens, and the choice of those that are supervised."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .examples import Example
from .tokenizer import Tokenizer


class Encoded(NamedTuple):
    """One example's token ids, and which of them are to be predicted."""

    ids: np.ndarray
    supervised: np.ndarray


def encode(tokenizer: Tokenizer, example: Example, chat: bool) -> Encoded:
    """Tokenise an example. With `chat`, a pair becomes a user's turn and the assistant's reply."""
    turns = example.messages
    if chat and example.prompt and not turns:
        turns = (("user", example.prompt), ("assistant", example.completion))
    if turns:
        return _join(tokenizer, _chat_pieces(tokenizer, turns), templated=True)
    return _join(tokenizer, [(example.prompt, False), (example.completion, True)], templated=False)


def encode_prompt(tokenizer: Tokenizer, text: str, templated: bool) -> np.ndarray:
    """The tokens that `encode` puts before the completion of this prompt."""
    return _join(tokenizer, [(text, False)], templated).ids


def truncate(encoded: Encoded, max_length: int, kept_start: int) -> Encoded:
    """Cut the prompt's oldest tokens, after the first `kept_start`, and then the end.

    A long completion leaves the prompt at least half of `max_length`.
    """
    prompt = int(encoded.supervised.argmax())
    room = max(max_length - (len(encoded.ids) - prompt), max_length // 2, 1)
    kept_start = min(kept_start, room - 1)
    kept = np.r_[:kept_start, kept_start + max(prompt - room, 0) : len(encoded.ids)][:max_length]
    return Encoded(encoded.ids[kept], encoded.supervised[kept])


def _chat_pieces(tokenizer: Tokenizer, turns: Iterable[tuple[str, str]]) -> list[tuple[str, bool]]:
    """The rendered chat, cut around each reply. A reply includes its end-of-turn token."""
    messages = [{"role": role, "content": content} for role, content in turns]
    pieces, written = [], ""
    for i, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before = tokenizer.render(messages[:i], reply=True)
        after = tokenizer.render(messages[: i + 1])
        # A line break after an end-of-turn token belongs to the template, not to the reply.
        if tokenizer.chat_template is not None:
            after = after.rstrip()
        if not (before.startswith(written) and after.startswith(before)):
            raise ValueError(
                "the model's chat template rewrites earlier turns as a chat grows, so the replies "
                "cannot be found; give it as a prompt and a completion"
            )
        pieces += [(before[len(written) :], False), (after[len(before) :], True)]
        written = after
    return pieces


def _join(tokenizer: Tokenizer, pieces: Iterable[tuple[str, bool]], templated: bool) -> Encoded:
    """Tokenise piece after piece, so that no token straddles a prompt and its completion."""
    own_start = templated and tokenizer.chat_template is not None
    ids: list[int] = []
    supervised: list[bool] = []
    text = ""
    for piece, wanted in pieces:
        new = _continuation(tokenizer, text, piece)
        ids, supervised, text = ids + new, supervised + [wanted] * len(new), text + piece
    start = [] if own_start or tuple(ids[:1]) == tokenizer.start_ids else [*tokenizer.start_ids]
    flags = np.array([False] * len(start) + supervised, bool)
    flags[:1] = False  # Nothing comes before the first token to predict it from.
    return Encoded(np.array(start + ids, np.int32), flags)


def _continuation(tokenizer: Tokenizer, text: str, piece: str) -> list[int]:
    """The tokens of `piece` after `text`. Alone, it could gain a start-of-text space."""
    for context in (text, "\n"):
        before, together = tokenizer.encode(context), tokenizer.encode(context + piece)
        if together[: len(before)] == before:
            return together[len(before) :]
    return tokenizer.encode(piece)
