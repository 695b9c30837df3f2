"""What the named fields of one row mean, and the `Example` that they make."""

import dataclasses
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# All the parts of a prompt that a row has are joined, in this order.
_PROMPT = ("instruction", "prompt", "context", "input", "question", "query")
# In these, the first name wins over the others; two of the others in one row are ambiguous.
_COMPLETION = ("completion", "response", "output", "answer", "target")
_MESSAGES = ("messages", "conversations", "conversation")
_SYSTEM = ("system", "system_prompt", "system_message")
_FOR_TEMPLATE = ("tools", "documents", "chat_template_kwargs")
SIDE_NAMES = (*_PROMPT, *_SYSTEM, "history", *_FOR_TEMPLATE)
_KNOWN = (*SIDE_NAMES, *_COMPLETION, *_MESSAGES, "text")
_BOOKKEEPING = re.compile(r"|unnamed: \d+|(.*[_ ])?(id|idx|index|uuid)|source|category|split|url")

_SPEAKERS = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
# Each flag that says whether a reply is a target, and the value that makes it one.
_TARGET_FLAGS = {"weight": 1, "train": 1, "training": 1, "loss_mask": 1, "masked": 0}
_FLAG_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_CALLS = {"tool_calls", "function_call"}
_BREAK = "\n\n"
WANTED = "'prompt' and 'completion', or 'messages', or 'text'"


class Number(str):
    """A JSON number as it was spelled, since `1.50` and `1.5` are different tokens."""


@dataclasses.dataclass(frozen=True)
class Example:
    """One example. Only its completion is supervised.

    Attributes:
        prompt: The text given to the model; empty for plain text. For a chat, the turns before
            the last reply, one to a line.
        completion: The text to predict. For a chat, the last reply.
        messages: A chat's `(role, content)` turns.
        line: Where the example starts in its file.
        context: The positions of the assistant's turns that are read but not supervised.
        system: For a pair, the opening of `prompt` that a chat template gets as the system turn.
        extras: As JSON, the further fields of each turn and of the row, for the chat template.
    """

    prompt: str
    completion: str
    messages: tuple[tuple[str, str], ...] = ()
    line: int | None = dataclasses.field(default=None, compare=False)
    context: tuple[int, ...] = ()
    system: str = ""
    extras: str = ""

    def is_chat(self, chat: bool) -> bool:
        """Whether it goes through the chat template. With `chat`, a pair does too."""
        return bool(self.messages or (chat and self.prompt))

    def as_chat(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages and the further variables that a chat template takes."""
        question = self.prompt.removeprefix(self.system + _BREAK) if self.system else self.prompt
        pair = [("system", self.system), ("user", question), ("assistant", self.completion)]
        turns = self.messages or pair[not self.system :]
        own, variables = json.loads(self.extras or "[[], {}]")
        messages = [{"role": role, "content": content} for role, content in turns]
        for message, more in zip(messages, own):
            if not message["content"] and more.keys() & _CALLS:
                del message["content"]  # `more` has it if the row did, even as null.
            message.update(more)
        return messages, variables


class _Turn(NamedTuple):
    role: str
    content: str
    is_target: bool
    more: dict[str, Any]


def plain_name(name: object) -> str:
    """A field's name, whatever its letter case and padding."""
    return str(name).strip().lower()


def is_pair(names: Iterable[object]) -> bool:
    """Whether fields of these names hold a prompt and a completion."""
    known = set(map(plain_name, names))
    return bool(known & {*_PROMPT} and known & {*_COMPLETION})


def is_row(names: Iterable[object]) -> bool:
    """Whether fields of these names make an example."""
    known = set(map(plain_name, names))
    return is_pair(known) or bool(known & {*_MESSAGES, "text"})


def is_prompt(names: Iterable[object]) -> bool:
    """Whether fields of these names hold something to continue."""
    return is_row([*names, "completion"])


def parse_prompt(row: object) -> tuple[Example, list[str]]:
    """`parse` for a row that needs no completion. If it lacks one, it gets a placeholder."""
    if not isinstance(row, list):
        return parse(row)
    row = [pair for pair in row if plain_name(pair[0]) not in _COMPLETION]
    asks = any(plain_name(name) in (*_PROMPT, *_MESSAGES) for name, _ in row)
    example, unused = parse([*row, ("completion", " ")] if asks else row)
    if asks and not example.prompt:
        raise ValueError("the prompt is empty, so there is nothing to continue")
    return example, unused


def parse(row: object) -> tuple[Example, list[str]]:
    """The example in a text or a list of `(name, value)`, and what of it is left unused."""
    pairs = [("text", row)] if isinstance(row, str) else row
    if not isinstance(pairs, list) or not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(f"a row must have {WANTED}, but it is {row!r:.60}")
    names = [plain_name(name) for name, _ in pairs]
    for name in _KNOWN:
        if names.count(name) > 1:
            raise ValueError(f"there are two fields named {name!r}")
    fields = {name: value for name, (_, value) in zip(names, pairs)}
    example, unused = _take_example(fields, names)
    whole = example.prompt + example.completion
    for name, value in fields.items():
        text = _composed(value).strip() if isinstance(value, str) else None
        # Alpaca's column `text` is the example written out in full.
        is_whole = name == "text" and bool(text and text.endswith(example.completion.strip()))
        repeats = is_whole or (text is not None and text in whole)
        if not (_is_blank(value) or repeats or _BOOKKEEPING.fullmatch(name)):
            unused.append(f"the field {name!r}")
    return example, unused


def _take_example(fields: dict[str, Any], names: list[str]) -> tuple[Example, list[str]]:
    """The example, made of the fields that this removes from `fields`."""
    chat, answer, system = (_pick(fields, own) for own in (_MESSAGES, _COMPLETION, _SYSTEM))
    opening = _text(fields.pop(system), system) if system and fields[system] else ""
    history = _history(fields.pop("history", None))
    has_variables = any(fields.get(name) for name in _FOR_TEMPLATE)
    # A template can tell an empty list of tools from none.
    present = [name for name in _FOR_TEMPLATE if fields.get(name) or fields.get(name) == []]
    variables = {name: _json(fields.pop(name), name) for name in present}
    if not isinstance(keywords := variables.pop("chat_template_kwargs", None) or {}, dict):
        raise ValueError("'chat_template_kwargs' must be an object of names and values")
    variables |= keywords
    asked = [name for name in _PROMPT if name in fields]
    answered = answer is not None and not _is_blank(fields[answer])
    if chat and fields[chat]:
        turns = _turns(fields.pop(chat))
        if answered and answer and turns and turns[-1].role != "assistant":
            turns = _as_context(turns) + _side(_as_answer(fields.pop(answer)), answer, "assistant")
    elif asked and answer and (answered or not fields.get("text")):
        prompt, completion = _take_prompt(fields, asked), _as_answer(fields.pop(answer))
        is_chat = history or has_variables or isinstance(completion, list)
        if isinstance(prompt, str) and not is_chat:
            prompt = _BREAK.join([opening, prompt]) if opening else prompt
            return Example(prompt, _text(completion, answer, empty=False), system=opening), []
        turns = _as_context(_side(prompt, "prompt", "user"))
        turns += _side(completion, answer, "assistant")
    elif "text" in fields and not answered and not any(fields[name] for name in asked):
        if not (opening or history or has_variables):
            return Example("", _text(fields.pop("text"), "text", empty=False)), []
        raise ValueError("a plain 'text' has no place for a system prompt, a history or tools")
    elif "text" in fields:
        has, lacks = (answer, "prompt") if answered else (asked[0], "completion")
        raise ValueError(
            f"it has 'text' and {has!r}, but no {lacks}. Rename 'text' to {lacks!r} to learn "
            f"pairs, or remove {has!r} to learn the text alone"
        )
    else:
        listed = ", ".join(map(repr, names)) or "none"
        raise ValueError(f"a row must have {WANTED}, but it has {listed}")
    own = turns[:1] if turns and turns[0].role == "system" else []
    if opening and own and own[0].content != opening:
        raise ValueError(f"{system!r} differs from the chat's own system turn; keep one of them")
    first = own or ([_Turn("system", opening, False, {})] if opening else [])
    return _chat(first + history + turns[len(own) :], variables)


def _take_prompt(fields: dict[str, Any], names: list[str]) -> str | list[Any]:
    """The turns in the prompt's field, or all its parts with an empty line between them."""
    filled = [name for name in names if not _is_blank(fields[name])] or names[:1]
    for name in filled:
        value = fields[name]
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            return fields.pop(name)
        if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
            fields[name] = _BREAK.join(value)
    parts = {name: _text(fields.pop(name), name) for name in filled}
    if "instruction" in parts and parts["instruction"] in parts.get("prompt", ""):
        # Such a prompt is the other parts already laid out for the model.
        parts = {n: t for n, t in parts.items() if n == "prompt" or t not in parts["prompt"]}
    return _BREAK.join(dict.fromkeys(parts.values()))


def _as_answer(value: object) -> object:
    """An object or a list as its JSON text, unless it is the turns of a chat."""
    if not isinstance(value, Mapping | list):
        return value
    items = value if isinstance(value, list) else [value]
    return items if any(map(is_turn, items)) else _json_text(value)


def is_turn(value: object) -> bool:
    """Whether it is a chat's message. A record with a `role` or a `from` alone is none."""
    fields = {plain_name(n): v for n, v in value.items()} if isinstance(value, Mapping) else {}
    is_spoken = plain_name(fields.get("from")) in (*_ROLES, *_SPEAKERS) and "value" in fields
    return is_spoken or ("role" in fields and bool(fields.keys() & {"content", *_CALLS}))


def _json_text(value: object, default: type[str] | None = None) -> str:
    """As `json.dumps` lays it out, but with numbers as they were spelled, and no escapes."""
    if isinstance(value, Mapping):
        pairs = (f"{_json_text(str(k))}: {_json_text(item, default)}" for k, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_json_text(item, default) for item in value) + "]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False, default=default)


def _pick(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    present = [name for name in names if name in fields]
    if len(present) > 1 and present[0] != names[0]:
        raise ValueError(f"both {present[0]!r} and {present[1]!r} could be the {names[0]}")
    return present[0] if present else None


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", str(text))


def _text(value: object, name: str, empty: bool = True) -> str:
    if isinstance(value, int):
        value = json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"{name!r} must be text, but it is {json.dumps(value, default=str):.60}")
    if not value and not empty:
        raise ValueError(f"{name!r} is empty, so there is nothing to supervise")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name!r} holds half of a Unicode surrogate pair")
    return _composed(value)


def _json(value: object, name: str) -> Any:
    """Structured data, which a table holds as JSON in one cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name!r} is not valid JSON ({error})") from None


def _history(history: object) -> list[_Turn]:
    """Earlier turns, given as messages or as `[question, reply]` pairs."""
    if _is_blank(history):
        return []
    items = _json(history, "history") if isinstance(history, str) else history
    if isinstance(items, list) and all(isinstance(i, list | tuple) and len(i) == 2 for i in items):
        roles = ("user", "assistant")
        items = [{"role": r, "content": text} for pair in items for r, text in zip(roles, pair)]
    return _as_context(_turns(items, "history"))


def _side(value: object, name: str, role: str) -> list[_Turn]:
    """The turns of a prompt or a completion, which is a list of messages or one text."""
    if isinstance(value, list):
        return _turns(value, name)
    return [_Turn(role, _text(value, name), role == "assistant", {})]


def _as_context(turns: list[_Turn]) -> list[_Turn]:
    return [turn._replace(is_target=False) for turn in turns]


def _turns(messages: object, name: str = "messages") -> list[_Turn]:
    messages = _json(messages, name) if isinstance(messages, str) else messages
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError(f"{name!r} must be a list of objects with 'role' and 'content'")
    return [_turn({plain_name(key): value for key, value in m.items()}) for m in messages]


def _turn(message: dict[str, Any]) -> _Turn:
    as_given = {}
    if any(message.get(name) for name in _CALLS) and not message.get("content"):
        # Templates tell a call's null content from an empty or an absent one.
        as_given = {"content": message["content"]} if "content" in message else {}
        message["content"] = ""
    keys = ("from", "value") if "from" in message else ("role", "content")  # ShareGPT's names.
    role, content = (message.pop(key, None) for key in keys)
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(_text(part["text"], "text") for part in content)
    role = plain_name(_text(role, "role"))
    role = _ROLES.get(role, role)
    if role in ("assistant", "tool") and isinstance(content, Mapping):
        content = _json_text(content)
    if role not in _SPEAKERS:
        raise ValueError(f"the role {role!r} is not 'system', 'user', 'assistant' or 'tool'")
    is_target = role == "assistant"
    for flag, wanted in _TARGET_FLAGS.items():
        if (value := message.pop(flag, None)) is not None:
            if plain_name(value) not in _FLAG_VALUES:
                raise ValueError(f"a turn's {flag!r} must be 0 or 1, but it is {value}")
            is_target &= _FLAG_VALUES[plain_name(value)] == wanted
    more = {key: value for key, value in message.items() if not _is_blank(value)}
    return _Turn(role, _text(content, "content"), is_target, more | as_given)


def _chat(turns: list[_Turn], variables: dict[str, Any]) -> tuple[Example, list[str]]:
    targets = [i for i, turn in enumerate(turns) if turn.is_target and (turn.content or turn.more)]
    if not targets:
        masked = any(turn.role == "assistant" and turn.content for turn in turns)
        cause = " (each has weight 0, or lies in the prompt)" if masked else ""
        raise ValueError(f"the chat has no assistant reply to supervise{cause}")
    kept, after = turns[: targets[-1] + 1], turns[targets[-1] + 1 :]
    more = [turn.more for turn in kept]
    example = Example(
        "\n".join(turn.content for turn in kept[:-1]),
        kept[-1].content,
        tuple((turn.role, turn.content) for turn in kept),
        context=tuple(i for i, t in enumerate(kept) if t.role == "assistant" and not t.is_target),
        extras=_json_text([more, variables], str) if any(more) or variables else "",
    )
    is_cut = any(turn.content for turn in after)
    return example, ["a turn after the last supervised reply"] if is_cut else []
