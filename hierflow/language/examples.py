"""Examples: prompt and completion pairs, chats and plain text, read from files as they come."""

import dataclasses
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .rows import BadRow, Rows, decode, json_rows, table_rows

# The first name wins over the others; two of the others in one row are ambiguous.
_PROMPT = ("prompt", "instruction", "input", "question", "query")
_COMPLETION = ("completion", "response", "output", "answer", "target")
_MESSAGES = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\xa0\u202f\ufeff]")
_WANTED = "'prompt' and 'completion', or 'messages', or 'text'"


@dataclasses.dataclass(frozen=True)
class Example:
    """One example. Only its completion is supervised.

    Attributes:
        prompt: The text given to the model; empty for plain text. For a chat, the turns before
            the last reply, one to a line.
        completion: The text to predict. For a chat, the last reply.
        messages: A chat's `(role, content)` turns. Every assistant turn is supervised.
        line: Where the example starts in its file.
    """

    prompt: str
    completion: str
    messages: tuple[tuple[str, str], ...] = ()
    line: int | None = dataclasses.field(default=None, compare=False)


Examples = str | os.PathLike[str] | Iterable[Example | Mapping[str, Any] | tuple[str, str] | str]


def read_examples(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Example]:
    """Read a JSONL, JSON, CSV or TSV file, or a `.txt` file with one text a line.

    A row has `prompt` and `completion`, or `messages`, or `text`, in any letter case. Values stay
    text, spaces included; only line ends and Unicode composition (NFC) are made uniform.

    Args:
        path: The file. Its content decides between JSON and a table, and gives the separator.
        encoding: Needed only for a file that is not UTF-8, UTF-16, UTF-32 or Windows-1252.

    Returns:
        The examples, in order. A bad row raises a `ValueError` that names its line.
    """
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        raise FileNotFoundError(f"There is no example file at {file}.")
    try:
        examples = [_parse_at(line, row) for line, row in _rows(decode(file, encoding), file)]
    except ValueError as error:
        raise ValueError(f"{file}{',' if isinstance(error, BadRow) else ':'} {error}.") from None
    if not examples:
        raise ValueError(f"{file} holds no examples.")
    for example in examples:
        if found := _INVISIBLE.search(example.prompt + example.completion):
            warnings.warn(
                f"{file}, line {example.line}, holds a no-break space or a control character "
                f"(U+{ord(found[0]):04X}). All such are kept, and they change the tokens.",
                stacklevel=2,
            )
            break
    return examples


def sample_examples() -> list[Example]:
    """A small model-written set: questions about a made-up harbour, answered in a log's style."""
    return read_examples(Path(__file__).with_name("sample.jsonl"))


def as_examples(examples: Examples) -> list[Example]:
    """Examples from a file's path, or from records, dictionaries, pairs or texts."""
    if isinstance(examples, str | os.PathLike):
        return read_examples(examples)
    parsed = []
    for index, item in enumerate(examples):
        if isinstance(item, tuple) and len(item) == 2:
            item = dict(zip(("prompt", "completion"), item))
        try:
            row = list(item.items()) if isinstance(item, Mapping) else item
            parsed.append(item if isinstance(item, Example) else _parse(row))
        except ValueError as error:
            raise ValueError(f"Example {index}: {error}.") from None
    if not parsed:
        raise ValueError("There are no examples.")
    return parsed


def _rows(text: str, file: Path) -> Rows:
    suffix = file.suffix.lower()
    opens_as_json = re.match(r'\s*(\{\s*"|\[\s*[{"\]])', text)
    if opens_as_json or suffix in (".json", ".jsonl", ".ndjson"):
        values = json_rows(text, _is_row)
        return (
            (line, list(v.items()) if isinstance(v, dict) else _not_list(v)) for line, v in values
        )
    if (rows := table_rows(text, _is_row)) is not None:
        return rows
    lines = [(i, line.rstrip()) for i, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and suffix != ".txt":
        raise BadRow(lines[0][0], f"a header must name {_WANTED}, but it is {lines[0][1][:80]!r}")
    return iter(lines)


def _not_list(value: Any) -> Any:
    """A JSON array in a row's place can only be a chat."""
    return [("messages", value)] if isinstance(value, list) else value


def _is_row(names: Iterable[str]) -> bool:
    known = {_plain(name) for name in names}
    return bool(known & {*_MESSAGES, "text"} or known & {*_PROMPT} and known & {*_COMPLETION})


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def _parse_at(line: int, row: Any) -> Example:
    try:
        return dataclasses.replace(_parse(row), line=line)
    except ValueError as error:
        raise BadRow(line, error) from None


def _parse(row: Any) -> Example:
    """An example from a text, or from a list of `(name, value)`."""
    pairs = [("text", row)] if isinstance(row, str) else row
    if not isinstance(pairs, list) or not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError(f"a row must have {_WANTED}, but it is {row!r:.60}")
    names = [_plain(name) for name, _ in pairs]
    for name in (*_PROMPT, *_COMPLETION, *_MESSAGES, "text"):
        if names.count(name) > 1:
            raise ValueError(f"there are two fields named {name!r}")
    fields = {name: value for name, (_, value) in zip(names, pairs)}
    if (chat := _pick(fields, _MESSAGES)) and fields[chat]:
        return _chat(fields[chat])
    if "instruction" in fields and "input" in fields:  # Alpaca splits a prompt in two.
        parts = (_text(fields, "instruction"), fields["input"] and _text(fields, "input"))
        fields["instruction"] = "\n\n".join(filter(None, parts))
        del fields["input"]
    prompt, completion = _pick(fields, _PROMPT), _pick(fields, _COMPLETION)
    if prompt and completion and (fields[completion] or not fields.get("text")):
        if isinstance(fields[prompt], list) and isinstance(fields[completion], list):
            return _chat(fields[prompt] + fields[completion])
        return Example(_text(fields, prompt), _text(fields, completion, empty=False))
    if "text" in fields and not any(fields[name] for name in (prompt, completion) if name):
        return Example("", _text(fields, "text", empty=False))
    raise ValueError(
        f"a row must have {_WANTED}, but it has {', '.join(map(repr, names)) or 'none'}"
    )


def _pick(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    present = [name for name in names if name in fields]
    if len(present) > 1 and present[0] != names[0]:
        raise ValueError(f"both {present[0]!r} and {present[1]!r} could be the {names[0]}")
    return present[0] if present else None


def _text(fields: Mapping[str, Any], name: str, empty: bool = True) -> str:
    value = fields.get(name)
    if isinstance(value, int):
        value = json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"{name!r} must be text, but it is {json.dumps(value, default=str):.60}")
    if not value and not empty:
        raise ValueError(f"{name!r} is empty, so there is nothing to supervise")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{name!r} holds half of a Unicode surrogate pair")
    return unicodedata.normalize("NFC", value)


def _chat(messages: Any) -> Example:
    if isinstance(messages, str):  # A table holds a chat as JSON in one cell.
        try:
            messages = json.loads(messages)
        except ValueError as error:
            raise ValueError(f"'messages' is not valid JSON ({error})") from None
    if not isinstance(messages, list) or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError("'messages' must be a list of objects with 'role' and 'content'")
    turns = [_turn({_plain(name): value for name, value in m.items()}) for m in messages]
    replies = [i for i, (role, content) in enumerate(turns) if role == "assistant" and content]
    if not replies:
        raise ValueError("the chat has no assistant reply to supervise")
    *before, (_, reply) = turns = turns[: replies[-1] + 1]
    return Example("\n".join(content for _, content in before), reply, tuple(turns))


def _turn(message: dict[str, Any]) -> tuple[str, str]:
    if message.get("tool_calls") or message.get("function_call"):
        raise ValueError("tool calls are not supported")
    if "from" in message:  # ShareGPT's names.
        message = {"role": message["from"], "content": message.get("value")}
    parts = message.get("content")
    if isinstance(parts, list) and all(isinstance(p, Mapping) and "text" in p for p in parts):
        message["content"] = "".join(_text(part, "text") for part in parts)
    role = _plain(_text(message, "role"))
    role = _ROLES.get(role, role)
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"the role {role!r} is not one of 'system', 'user' and 'assistant'")
    return role, _text(message, "content")
