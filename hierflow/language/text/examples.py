"""Examples: prompt and completion pairs, chats and plain text, read from files as they come."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from .fields import WANTED, Example, is_prompt, is_row, is_turn, parse, parse_prompt
from .rows import IsRow, Note, Rows, json_rows, table_rows
from .text_files import BadRow, read_text

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\xa0\u202f\ufeff]")

_Parse = Callable[[object], tuple[Example, list[str]]]
Examples = (
    str
    | os.PathLike[str]
    | Mapping[str, Any]
    | Iterable[Example | Mapping[str, Any] | tuple[str, str] | str]
)


def read_examples(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Example]:
    """Read a JSONL, JSON, CSV or TSV file, or a `.txt` file with one text a line.

    A row has `prompt` and `completion`, or `messages`, or `text`, in any letter case. Values stay
    text, spaces included; only line ends and Unicode composition (NFC) are made uniform. A warning
    names any text that is not used, and an error the line of a bad row.

    The content decides between JSON and a table, and gives the separator. An `encoding` is needed
    only for a file that is not UTF-8, UTF-16, UTF-32 or Windows-1252.
    """
    return _read(path, encoding, is_row, parse)


def read_prompts(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Example]:
    """A file of examples to continue, which need have no completions."""
    return _read(path, encoding, is_prompt, parse_prompt)


def _read(
    path: str | os.PathLike[str], encoding: str | None, is_row: IsRow, parse: _Parse
) -> list[Example]:
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        raise FileNotFoundError(f"There is no example file at {file}.")
    examples: list[Example] = []
    notes: list[str] = []
    unused: dict[str, int] = {}
    try:
        text = read_text(file, encoding)
        for line, row in _rows(text, file.suffix.lower(), is_row, notes.append):
            try:
                example, left = parse(row)
            except ValueError as error:
                raise BadRow(line, error) from None
            examples.append(dataclasses.replace(example, line=line))
            for what in left:
                unused.setdefault(what, line)
    except ValueError as error:
        raise ValueError(f"{file}{',' if isinstance(error, BadRow) else ':'} {error}.") from None
    if not examples:
        raise ValueError(f"{file} holds no examples.")
    notes += [f"{what} is not given to the model (line {line})" for what, line in unused.items()]
    for example in examples:
        if found := _INVISIBLE.search(example.prompt + example.completion):
            notes.append(
                f"line {example.line} holds a no-break space or a control character "
                f"(U+{ord(found[0]):04X}). All such are kept, and they change the tokens"
            )
            break
    for note in notes:
        warnings.warn(f"{file}: {note}.", stacklevel=3)
    return examples


def as_examples(examples: Examples) -> list[Example]:
    """Examples from a file's path, from named columns, or from records, pairs or texts."""
    if isinstance(examples, str | os.PathLike):
        return read_examples(examples)
    parsed, unused = [], {}
    # As for `dict`, whatever has keys is a mapping. Iterating over it would give only the names.
    items = _records(dict(examples)) if hasattr(examples, "keys") else examples  # type: ignore[arg-type]
    for index, item in enumerate(items):
        if isinstance(item, tuple) and len(item) == 2:
            item = dict(zip(("prompt", "completion"), item))
        try:
            row = list(item.items()) if isinstance(item, Mapping) else item
            example, left = (item, []) if isinstance(item, Example) else parse(row)
        except ValueError as error:
            raise ValueError(f"Example {index}: {error}.") from None
        parsed.append(example)
        unused.update({what: index for what in left if what not in unused})
    if not parsed:
        raise ValueError("There are no examples.")
    for what, index in unused.items():
        warnings.warn(f"Example {index}: {what} is not given to the model.", stacklevel=2)
    return parsed


def _records(table: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a mapping that holds columns, or the mapping itself if it is one row."""

    def column(value: object) -> list[object] | None:
        if isinstance(value, Mapping):  # A data frame is saved as {name: {index: value}}.
            return list(value.values()) if all(str(key).isdigit() for key in value) else None
        if isinstance(value, str) or not isinstance(value, Iterable):
            return None
        cells = list(value)
        return None if any(map(is_turn, cells[:1])) else cells

    columns = {name: cells for name, value in table.items() if (cells := column(value)) is not None}
    if len(columns) < len(table) or not is_prompt(table):
        return [table]
    if len({len(cells) for cells in columns.values()}) > 1:
        sizes = ", ".join(f"{name!r} has {len(cells)}" for name, cells in columns.items())
        raise ValueError(f"The columns differ in length: {sizes}")
    return [dict(zip(columns, cells)) for cells in zip(*columns.values())]


def _rows(text: str, suffix: str, is_row: IsRow, note: Note) -> Rows:
    opens_as_json = re.match(r'\s*(\{\s*"|\[\s*[{"\]])', text)
    if opens_as_json or suffix in (".json", ".jsonl", ".ndjson"):
        values = json_rows(text, is_row, note)
        return ((line, row) for line, value in values for row in _in_json(value))
    if (rows := table_rows(text, suffix == ".txt", is_row, note)) is not None:
        return rows
    lines = [(i, line.rstrip()) for i, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and suffix != ".txt":
        raise BadRow(lines[0][0], f"a header must name {WANTED}, but it is {lines[0][1][:80]!r}")
    return iter(lines)


def _in_json(value: object) -> list[object]:
    """The rows in one JSON value. An array in a row's place can only be a chat."""
    if isinstance(value, dict):
        return [list(record.items()) for record in _records(value)]
    return [[("messages", value)] if isinstance(value, list) else value]
