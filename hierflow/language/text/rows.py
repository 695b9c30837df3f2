"""The rows of a JSON, JSONL or delimited file, each with the line on which it starts."""

import collections
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .fields import SIDE_NAMES, Number, is_pair, plain_name
from .text_files import BadRow

Rows = Iterator[tuple[int, Any]]
Note = Callable[[str], None]
IsRow = Callable[[Iterable[object]], bool]

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\uffff"
_HEADER_LINES = 50
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?://|#|```)[^\n]*)*")
# Strings and comments are matched whole, closed or not, so the text is passed over only once.
_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?|(?://|#)[^\n]*)|,(?=\s*+[}\]])', re.DOTALL)
_QUOTED = r'"((?:[^"]|"")*+)" *'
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
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(name, _)] = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} appears twice")
    return unique


class _Header(NamedTuple):
    """A line that could be a table's header."""

    row: int
    mark: str
    names: list[str]


def table_rows(text: str, may_be_prose: bool, is_row: IsRow, note: Note) -> Rows | None:
    """The rows under the header, or `None` if there is none."""
    lines = text.split("\n")
    header = _find_header(lines[:_HEADER_LINES], may_be_prose, is_row)
    if header is None:
        return None
    above = [line for line in lines[: header.row] if line.strip(f'{_SEPARATORS} "')]
    if titles := [line for line in above if not re.fullmatch('"?sep=."?', line, re.IGNORECASE)]:
        count = f"{len(titles)} line(s) above the header on line {header.row + 1}"
        note(f"{count} are not used, starting with {titles[0][:40]!r}")
    elif may_be_prose and len(header.names) == 1:
        note(f"the first line, {header.names[0]!r}, is taken for a header")
    lines, first = lines[header.row :], header.row + 1
    if header.mark == "\t" and _quotes_are_text(lines):
        note("its quotes do not pair up within cells, so they are kept as text")
        return _under_header(enumerate((line.split("\t") for line in lines), first))
    # Spaces are part of a prompt, so only a header's own style makes one padding.
    padded = all(cell.startswith(" ") for cell in lines[0].split(header.mark)[1:])
    return _under_header(_split("\n".join(lines), first, header.mark, padded))


def _find_header(lines: list[str], may_be_prose: bool, is_row: IsRow) -> _Header | None:
    """The likeliest header. A title or a sentence may well start with a word such as "Text"."""
    found = [
        _Header(index, mark, names)
        for index, line in enumerate(lines)
        for mark in [mark for mark in _SEPARATORS if mark in line] or [_NO_SEPARATOR]
        if is_row(names := [name.strip().strip('"') for name in line.split(mark)])
    ]

    def is_tidy(header: _Header) -> bool:
        return header.mark == "\t" or all(map(_NAME.fullmatch, header.names))

    def is_sure(header: _Header) -> bool:
        return is_pair(header.names) or is_tidy(header) and len([*filter(None, header.names)]) > 1

    if may_be_prose:
        opens = lambda header: not "".join(lines[: header.row]).strip()
        found = [h for h in found if is_tidy(h) and (opens(h) or is_pair(h.names))]
    return min(
        found, key=lambda h: (not is_sure(h), not is_tidy(h) and not is_sure(h)), default=None
    )


def _quotes_are_text(lines: list[str]) -> bool:
    """Many TSV writers never quote. Then each line is a whole row, and a quote can stay open."""
    rows = [line.split("\t") for line in lines if line.strip()]
    opened = (cell for row in rows[1:] for cell in row if cell.startswith('"'))
    return all(len(row) == len(rows[0]) for row in rows) and not all(
        re.fullmatch(_QUOTED, cell) for cell in opened
    )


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


def _split(text: str, line: int, mark: str, padded: bool) -> Rows:
    """Cells with quotes removed. The `csv` module would drop stray quotes or significant spaces."""
    separator = re.escape(mark)
    end = rf"({separator}{' ?' if padded else ''}|\n|\Z)"
    quoted = re.compile(_QUOTED + end)
    plain = re.compile(rf"([^{separator}\n]*){end}")
    cells: list[str] = []
    position = row_start = 0
    while position < len(text) or cells:
        if match := quoted.match(text, position):
            cells.append(match[1].replace('""', '"'))
        elif text.startswith('"', position) and mark != "\t":
            raise BadRow(line, 'a quoted cell is not closed; write a quote inside it as ""')
        else:
            match = plain.match(text, position)
            assert match is not None
            cells.append(match[1])
        position = match.end()
        if not match[2].startswith(mark):
            yield line, cells
            line += text.count("\n", row_start, position)
            cells, row_start = [], position
