"""The rows of a JSON, JSONL or delimited file, each with the line on which it starts."""

import collections
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .fields import SIDE_NAMES, Number, is_pair, plain_name
from .text_files import BadRow

Rows = Iterator[tuple[int, Any]]
Note = Callable[[str], None]
IsRow = Callable[[Iterable[object]], bool]

_SEPARATORS = ",\t;|"
# These code points are no characters, so no text holds them.
_NO_SEPARATOR, _KEPT_SPACE = "\uffff", "\ufdd0"
_HEADER_LINES = 50
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?://|#|```)[^\n]*)*")
# Strings and comments are matched whole, closed or not, so the text is passed over only once.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?|(?://|#)[^\n]*)|,(?=\s*+[}\]])', re.DOTALL)
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_NAME = re.compile(r"[^\s.!?]*")


def json_rows(text: str, is_row: IsRow, note: Note) -> Rows:
    """The values of JSON lines, of an array, or of the one array in a wrapping object."""
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_unique_keys)
    decoder.strict = False
    position, line, counted, opened = 0, 1, 0, 0

    def skip(start: int) -> int:
        return _BETWEEN_VALUES.match(text, start).end()  # type: ignore[union-attr]

    first, wrapped = skip(0), False
    while (position := skip(position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        is_first = wrapped or position == first
        if (text[position] == "]") if opened else (text[position] == "[" and is_first):
            position, opened = position + 1, 0 if opened else line
            if wrapped and not opened:
                return
            continue
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            mended = text[:position] + _TRAILING_COMMA.sub(r"\1", text[position:])
            if mended != text:
                text = mended
                continue
            where = f"line {error.lineno}, column {error.colno}"
            raise BadRow(line, f"this is not valid JSON ({error.msg}: {where})") from None
        except (ValueError, RecursionError) as error:
            raise BadRow(line, error) from None
        if text[position] not in '{["':
            raise BadRow(line, f"a row must be an object or a text, but it is {text[position:end]}")
        alone = position == first and skip(end) == len(text)
        if alone and isinstance(value, dict) and not is_row(value):
            lists = [name for name, item in value.items() if isinstance(item, list)]
            pattern = rf'"{re.escape(lists[0])}"\s*:\s*(?=\[)' if len(lists) == 1 else "(?!)"
            if found := re.search(pattern, text):
                for name in value:
                    if name != lists[0] and plain_name(name) in SIDE_NAMES:
                        note(f"{name!r} stands outside the rows and is not used; put it in each")
                position, wrapped = found.end(), True
                continue
        yield line, value
        position = end
    if opened:
        raise BadRow(opened, "the array that opens here is never closed; the file is cut short")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {name!r} appears twice")
    return dict(pairs)


def table_rows(text: str, may_be_prose: bool, is_row: IsRow, note: Note) -> Rows | None:
    """The rows under the header, or `None` if there is none."""
    lines = text.split("\n")
    if (header := _find_header(lines[:_HEADER_LINES], may_be_prose, is_row)) is None:
        return None
    row, mark = header
    above = [line for line in lines[:row] if line.strip(f'{_SEPARATORS} "')]
    if titles := [line for line in above if not re.fullmatch('"?sep=."?', line, re.IGNORECASE)]:
        count = f"{len(titles)} line(s) above the header on line {row + 1}"
        note(f"{count} are not used, starting with {titles[0][:40]!r}")
    elif may_be_prose and mark == _NO_SEPARATOR:
        note(f"the first line, {lines[row]!r}, is taken for a header")
    is_quoted = mark != "\t" or _quotes_pair_up(lines[row:])
    if not is_quoted:
        note("its quotes do not pair up within cells, so they are kept as text")
    return _under_header(_records(lines[row:], row + 1, mark, is_quoted))


def _find_header(lines: list[str], may_be_prose: bool, is_row: IsRow) -> tuple[int, str] | None:
    """The header's row and separator. A title or a sentence may well start with "Text"."""
    found = []
    for row, line in enumerate(lines):
        for mark in [mark for mark in _SEPARATORS if mark in line] or [_NO_SEPARATOR]:
            names = [name.strip().strip('"') for name in line.split(mark)]
            is_tidy = mark == "\t" or all(map(_NAME.fullmatch, names))
            is_sure = is_pair(names) or (is_tidy and sum(map(bool, names)) > 1)
            is_first = not "".join(lines[:row]).strip()
            if is_row(names) and (not may_be_prose or (is_tidy and (is_first or is_pair(names)))):
                found.append((0 if is_sure else 1 if is_tidy else 2, row, mark))
    return min(found, key=lambda header: header[:2])[1:] if found else None


def _quotes_pair_up(lines: list[str]) -> bool:
    """Many TSV writers never quote. Then each line is a whole row, and a quote can stay open."""
    rows = [line.split("\t") for line in lines if line.strip()]
    opened = [cell for row in rows for cell in row if cell.startswith('"')]
    return any(len(row) != len(rows[0]) for row in rows) or all(map(_QUOTED.fullmatch, opened))


def _records(lines: list[str], first_line: int, mark: str, is_quoted: bool) -> Rows:
    text, line = "\n".join(lines), first_line
    # Spaces are part of a prompt. Only where the header has one after each separator is the first
    # of them padding, but `csv` would skip them all.
    is_padded = mark in lines[0] and all(c.startswith(" ") for c in lines[0].split(mark)[1:])
    if is_padded:
        text = text.replace(f"{mark}  ", f"{mark} {_KEPT_SPACE}").replace("\n ", f"\n{_KEPT_SPACE}")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quoting = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    options = {"delimiter": mark, "quoting": quoting, "skipinitialspace": is_padded, "strict": True}
    reader = csv.reader(io.StringIO(text), **options)  # type: ignore[arg-type]
    try:
        for cells in reader:
            yield line, [cell.replace(_KEPT_SPACE, " ") for cell in cells]
            line = first_line + reader.line_num
    except csv.Error:
        raise BadRow(line, 'a quoted cell is not closed; write a quote inside it as ""') from None


def _under_header(rows: Rows) -> Rows:
    _, header = next(rows)
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    for line, cells in rows:
        if (cells == header and width > 1) or not "".join(cells).strip():
            continue
        if "".join(cells[width:]).strip():
            cause = f"it has {len(cells)} cells, but the header has {width}"
            raise BadRow(line, f"{cause}; put quotes around text that holds the separator")
        yield line, list(zip(header, cells))
