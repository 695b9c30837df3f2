"""Which tokens of a chat are the assistant's, under any chat template.

The ids are always those of the whole chat, as transformers gives them. A template with a
`generation` tag marks the replies itself. Under any other, a message is found by rendering the chat
again with a marker in its place, which assumes nothing about how the text grows from turn to turn.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from ..network.tokenizer import PLAIN_TEMPLATE, Tokenizer
from .fields import Example

_MARKER = "\U0010fffd"  # A private-use character, which no template writes.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SAID = (*_REASONING, "tool_calls", "function_call")  # What a turn says besides its content.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TAG = r"<[^<>]*>|\[[^][]*\]"
_UNIT = re.compile(rf"{_TAG}|.", re.DOTALL)


def encode_chat(tokenizer: Tokenizer, example: Example) -> tuple[list[int], list[bool], list[str]]:
    """The ids up to the last reply's end, which are supervised, and what the template omits."""
    chat = _Chat(tokenizer, example)
    is_tagged = bool(_GENERATION_TAG.search(chat.template))
    encoded = tokenizer.apply(
        chat.messages,
        chat.variables,
        return_dict=True,
        return_assistant_tokens_mask=is_tagged,
        tokenizer_kwargs={"return_offsets_mapping": True, "verbose": False},
    )
    starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
    # Some tokenizers leave a token's spaces out of its offsets.
    starts = np.minimum(starts, np.r_[0, ends[:-1]])

    def overlapping(span: range) -> np.ndarray:
        return (starts < span.stop) & (ends > span.start)

    replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    supervised = np.zeros(len(starts), bool)
    if not is_tagged or example.context:
        for index in set(replies) - set(example.context):
            supervised |= overlapping(chat.reply(index))
    if is_tagged:
        marked = np.array(encoded["assistant_masks"], bool)
        runs = np.cumsum(np.r_[True, marked[1:] != marked[:-1]])
        unwanted = [run for i in example.context for run in runs[overlapping(chat.content(i))]]
        supervised = marked & (supervised | ~np.isin(runs, unwanted))
    end = np.flatnonzero(supervised).max(initial=-1) + 1
    return encoded["input_ids"][:end], supervised[:end].tolist(), list(chat.left_out())


class _Chat:
    """A rendered chat, and the places of its messages."""

    def __init__(self, tokenizer: Tokenizer, example: Example):
        self.tokenizer = tokenizer
        self.messages, self.variables = example.as_chat()
        self.template = tokenizer.template_for(self.variables)
        self.text = tokenizer.render(self.messages, **self.variables)

    def content(self, index: int) -> range:
        """The characters that depend on a message's content, reasoning and tool calls."""
        before, after = self._around(index, self.messages[index + 1 :])
        start = _shared_length(before, self.text)
        shared = _shared_length(after[::-1], self.text[start:][::-1])
        return range(start, len(self.text) - shared)

    def reply(self, index: int) -> range:
        """What the model writes in its turn: all from its header to its end-of-turn token."""
        own = self.content(index)
        closing = _shared_units(self._closing(index), self.text[own.stop :])
        start = self._after_header(index, own.start) if index else own.start
        return range(start, own.stop + closing)

    def left_out(self) -> Iterator[str]:
        """The parts of the example that never reach the rendered text."""
        for message in self.messages:
            for name, value in message.items():
                if name == "content" or name in _REASONING:
                    # Templates lay out a think block afresh, so its parts are looked for alone.
                    parts = re.split("</?think>", str(value or ""))
                    if not all(part.strip() in self.text for part in parts):
                        yield f"text in the {name!r} of a turn by {message['role']!r}"
                elif name != "role" and name not in self.template:
                    yield f"the {name!r} of a turn"
        for name, value in self.variables.items():
            if name not in self.template and name != "chat_template" and value != []:
                yield repr(name)

    def _after_header(self, index: int, content: int) -> int:
        """Where generation would begin, given the start of the reply's content."""
        previous = self.content(index - 1).stop
        asking = self._around(index - 1, [], reply=True)[1]
        if self.text.startswith(asking, previous):
            start = previous + len(asking)
            # A template with no generation prompt leaves the header between the two.
            is_header = asking == self._around(index - 1, [])[1] and start < content
            return content if is_header and self.text[start:content].strip() else start
        # The generation prompt opens something, such as a think block, that this reply lacks.
        return previous + _shared_units(asking, self.text[previous:content])

    def _closing(self, index: int) -> str:
        """What ends a reply, without anything that the template adds to the end of a chat."""
        last = self._around(index, [])[1]
        # A line break after an end-of-turn token belongs to the template, not to the reply.
        last = last if self.template == PLAIN_TEMPLATE else last.rstrip()
        if self._around(index, [{"role": "user", "content": "?"}])[1].startswith(last):
            return last
        stops = [re.escape(self.tokenizer.decode([i])) for i in self.tokenizer.stop_ids]
        to_stop = re.match(f".*?({'|'.join(filter(None, stops)) or '(?!)'})", last, re.DOTALL)
        found = to_stop or re.match(rf"\s*({_TAG})", last)
        return found[0] if found else ""

    def _around(self, index: int, following: list[dict], reply: bool = False) -> tuple[str, str]:
        """The text before and after a message's content, when `following` comes after it."""
        message = self.messages[index]
        marked = {n: v for n, v in message.items() if n not in _SAID} | {"content": _MARKER}
        messages = [*self.messages[:index], marked, *following]
        parts = self.tokenizer.render(messages, reply=reply, **self.variables).split(_MARKER)
        if len(parts) != 2:
            raise ValueError(
                f"the model's chat template writes turn {index + 1} ({message['role']}) "
                f"{len(parts) - 1} times, so the replies cannot be found; give the example as a "
                "prompt and a completion"
            )
        return parts[0], parts[1]


def _shared_length(first: Iterable[str], second: Iterable[str]) -> int:
    """The number of characters in the pieces with which both begin."""
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))
    return sum(len(piece) for piece, _ in shared)


def _shared_units(first: str, second: str) -> int:
    """The length of the common opening, in which a tag such as `<think>` is never split."""
    return _shared_length(_UNIT.findall(first), _UNIT.findall(second))
