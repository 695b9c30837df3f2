"""Examples packed end to end into rows of one length, so that a data set compiles once."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from ..._core.checks import check_count
from ..network.model import LanguageModel, bucket
from .encoding import Encoded, encode, truncate
from .examples import Examples, as_examples

DEFAULT_MAX_LENGTH = 1024
_EXAMPLES_IN_A_ROW, _ROW_TOKENS = 8, (64, 512)


class Batch(eqx.Module):
    """Rows of packed examples. Padding is known by position, never by a token's id.

    Attributes:
        tokens: The inputs. An example's last token is only a target, so it is not among them.
        positions: Each token's position in its own example.
        real: False on padding.
        places: Where in the row each supervised prediction is made.
        targets: The token to predict there.
        supervised: False where `places` is padding.
        candidates: For the top-k observable, the target and then the best other tokens.
        longest: A bound on the examples' length, where that is far below the row's.
    """

    tokens: Int[ArrayLike, "rows length"]
    positions: Int[ArrayLike, "rows length"]
    real: Bool[ArrayLike, "rows length"]
    places: Int[ArrayLike, "rows places"]
    targets: Int[ArrayLike, "rows places"]
    supervised: Bool[ArrayLike, "rows places"]
    candidates: Int[ArrayLike, "rows places kept"] | None = None
    longest: int | None = eqx.field(static=True, default=None)

    def __len__(self) -> int:
        return np.shape(self.tokens)[0]

    def __getitem__(self, row: int) -> "Batch":
        """One row, as a batch."""
        start = range(len(self))[row]
        return jax.tree.map(lambda leaf: leaf[start : start + 1], self)

    def __iter__(self) -> Iterator["Batch"]:
        return (self[row] for row in range(len(self)))

    def count(self) -> int:
        """The number of supervised tokens."""
        return int(np.sum(self.supervised))


@dataclasses.dataclass(frozen=True)
class Usage:
    """How many `examples` of those `available` were used, and their supervised `tokens`.

    Of these, `truncated` were cut to `max_length`, which lost `lost_tokens`, supervised or not.
    """

    examples: int
    available: int
    tokens: int
    max_length: int
    truncated: int
    lost_tokens: int

    def __str__(self) -> str:
        share = "" if self.examples == self.available else f" of {self.available}"
        cut = f"; {self.truncated} cut to {self.max_length} tokens" if self.truncated else ""
        return f"{self.examples}{share} examples, {self.tokens} supervised tokens{cut}"


@dataclasses.dataclass(frozen=True)
class Packing:
    """How examples become rows of tokens.

    Attributes:
        batch_tokens: The most tokens in a row, unless one example is longer. With `None`, as in
            a default fit, a row holds about eight examples, in 64 to 512 tokens.
        max_length: Longer examples lose the start of their prompt and then their end, with a
            warning. By default the model's context, up to 1,024.
        chat: Put pairs through the chat template. Chats always go through it.
        end_token: End each example with a token that stops generation, in transformers too.
            By default `fit_controller` does, if the model has one, and nothing else does.
    """

    batch_tokens: int | None = 256
    max_length: int | None = None
    chat: bool = False
    end_token: bool | None = None

    def __post_init__(self) -> None:
        if self.batch_tokens is not None:
            check_count("batch_tokens", self.batch_tokens)
        if self.max_length is not None:
            check_count("max_length", self.max_length, 2)

    def pack(self, model: LanguageModel, examples: Examples) -> tuple[Batch, Usage]:
        """Tokenise examples and pack them, in order, into rows. No example sees another."""
        given, context = as_examples(examples), model.config.context
        limit = self.max_length or min(context, DEFAULT_MAX_LENGTH)
        if limit > context:
            raise ValueError(f"max_length is {limit}, but the model's context is {context} tokens.")
        has_template = model.tokenizer.chat_template or model.tokenizer.named_templates
        if not has_template and any(example.is_chat(self.chat) for example in given):
            warnings.warn("The model has no chat template; turns read 'User: ...'.", stacklevel=3)
        sequences, cut, lost, ends = [], [], 0, bool(self.end_token)
        remarks = collections.defaultdict(list)  # The examples to which each thing was done.
        for example in given:
            # Callers shuffle, so an index would not lead the user back to the example.
            opening = (example.prompt + example.completion)[:20]
            where = repr(opening) if example.line is None else f"line {example.line}"
            try:
                encoded, left_out = encode(model.tokenizer, example, self.chat, ends)
                if encoded.ids.max(initial=0) >= model.config.vocabulary:
                    raise ValueError(f"its token {encoded.ids.max()} is outside the vocabulary")
            except ValueError as error:
                raise ValueError(f"An example ({where}) cannot be used: {error}.") from None
            for what in dict.fromkeys(left_out):
                remarks[f"written by the chat template without {what}"].append(where)
            if not encoded.supervised.any():
                remarks["skipped, having no token to supervise"].append(where)
                continue
            if len(encoded.ids) > limit:
                cut.append(where)
                lost += len(encoded.ids) - limit
                encoded = truncate(encoded, limit, len(model.tokenizer.start_ids))
            sequences.append(encoded)
        if not sequences:
            raise ValueError("No example has a token to supervise: a plain text needs two or more.")
        if cut:
            remarks[f"truncated to {limit} tokens, losing {lost} in all"] = cut
        for what, places in remarks.items():
            listed = ", ".join(places[:5]) + (", ..." if len(places) > 5 else "")
            warnings.warn(f"{len(places)} example(s) were {what} ({listed}).", stacklevel=3)
        batch = _fill(_assign_rows(sequences, self.batch_tokens))
        return batch, Usage(len(sequences), len(given), batch.count(), limit, len(cut), lost)


def pack(model: LanguageModel, examples: Examples, **options: Any) -> tuple[Batch, Usage]:
    """Rows of tokens as NumPy arrays, and what was used and cut, with the `options` of `Packing`.

    `examples` is a file's path, a dictionary of columns, or a list of `Example`s, dictionaries,
    `(prompt, completion)` or texts.
    """
    return Packing(**options).pack(model, examples)


def _assign_rows(sequences: Sequence[Encoded], batch_tokens: int | None) -> list[list[Encoded]]:
    sizes = [len(ids) - 1 for ids, _ in sequences]
    usual = int(np.clip(_EXAMPLES_IN_A_ROW * np.mean(sizes), *_ROW_TOKENS))
    capacity = max(batch_tokens or usual, *sizes)
    rows: list[list[Encoded]] = []
    used = capacity
    for sequence, size in zip(sequences, sizes):
        if used + size > capacity:
            rows.append([])
            used = 0
        rows[-1].append(sequence)
        used += size
    return rows


def _fill(rows: Sequence[Sequence[Encoded]]) -> Batch:
    tokens = [np.concatenate([ids[:-1] for ids, _ in row]) for row in rows]
    positions = [np.concatenate([np.arange(len(ids) - 1) for ids, _ in row]) for row in rows]
    places = [np.flatnonzero(np.concatenate([flags[1:] for _, flags in row])) for row in rows]
    targets = [np.concatenate([ids[flags] for ids, flags in row]) for row in rows]
    length = max(map(len, tokens))
    longest = bucket(1 + int(max(row.max() for row in positions)), length)
    return Batch(
        longest=longest if 4 * longest <= length else None,
        tokens=_stack(tokens, np.int32),
        positions=_stack(positions, np.int32),
        real=_stack([np.ones(len(row)) for row in tokens], bool),
        places=_stack(places, np.int32),
        targets=_stack(targets, np.int32),
        supervised=_stack([np.ones(len(row)) for row in places], bool),
    )


def _stack(rows: Sequence[np.ndarray], dtype: type[np.int32 | bool]) -> np.ndarray:
    """Pad to a multiple of 8, and above 128 to one of eight lengths between powers of two."""
    longest = max(map(len, rows))
    step = max(8, 2 ** (longest.bit_length() - 4))
    stacked: np.ndarray = np.zeros((len(rows), longest + -longest % step), dtype)
    for target, row in zip(stacked, rows):
        target[: len(row)] = row
    return stacked
