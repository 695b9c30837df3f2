"""The rows of a JSON, JSONL or delimited file, each with the line on which it starts."""

import codecs
import json
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Rows = Iterator[tuple[int, Any]]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # It begins with UTF-16's mark, so it is tried first.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SEPARATORS = ",\t;|"
_HEADER_LINES = 50
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?://|#|```)[^\n]*)*")
_TRAILING_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+")|,(?=\s*[}\]])')


class BadRow(ValueError):
    """A fault at one line. The reader adds the file's name."""

    def __init__(self, line: int, cause: object):
        super().__init__(f"line {line}: {cause}")


def decode(path: Path, encoding: str | None) -> str:
    """The file's text, with `\\n` for every line end and no byte-order mark or code fence."""
    raw = path.read_bytes()
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a spreadsheet, an archive or Parquet; save it as CSV or JSONL")
    chosen = encoding or _sniff_encoding(raw)
    try:
        text = raw.decode(chosen)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known encoding") from None
    except UnicodeDecodeError as error:
        if encoding or chosen != "utf-8" or not _looks_western(raw):
            line = raw[: error.start].decode(chosen, "replace").count("\n") + 1
            raise BadRow(
                line, f"the text is not valid {chosen}; save it as UTF-8, or name its encoding"
            ) from None
        warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252.", stacklevel=3)
        text = raw.decode("cp1252")
    text = re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):
        return fenced[1] + fenced[2]
    return text


def _sniff_encoding(raw: bytes) -> str:
    for mark, name in _MARKS:
        if raw.startswith(mark):
            return name
    # Every format opens with ASCII keys or punctuation, whose high bytes are zero in UTF-16.
    even, odd = raw[0:16:2].count(0), raw[1:16:2].count(0)
    return "utf-8" if abs(even - odd) < 3 else "utf-16-be" if even > odd else "utf-16-le"


def _looks_western(raw: bytes) -> bool:
    """Accents stand alone or in pairs. Longer runs mean another script, or damaged UTF-8."""
    has_utf8 = not raw.decode("utf-8", "ignore").isascii()
    return not has_utf8 and not re.search(rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]", raw)


def json_rows(text: str, is_row: Callable[[list[str]], bool]) -> Rows:
    """The values of JSON lines, of an array, or of the one array in a wrapping object."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_unique_keys)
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
        if alone and isinstance(value, dict) and not is_row(list(value)):
            lists = [name for name, item in value.items() if isinstance(item, list)]
            pattern = rf'"{re.escape(lists[0])}"\s*:\s*(?=\[)' if len(lists) == 1 else "(?!)"
            if found := re.search(pattern, text):
                position, wrapped = found.end(), True
                continue
        yield line, value
        position = end
    if opened:
        raise BadRow(opened, "the array that opens here is never closed; the file is cut short")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"the key {max(names, key=names.count)!r} appears twice")
    return dict(pairs)


def table_rows(text: str, is_row: Callable[[list[str]], bool]) -> Rows | None:
    """The rows under the first line that `is_row` takes for a header, or `None` without one."""
    start = 0
    for number, line in enumerate(text.split("\n", _HEADER_LINES)[:_HEADER_LINES], 1):
        for mark in [mark for mark in _SEPARATORS if mark in line] or ["\uffff"]:
            names = [name.strip().strip('"') for name in line.split(mark)]
            if is_row(names):
                # Spaces are part of a prompt, so only a header's own style makes one padding.
                padded = all(cell.startswith(" ") for cell in line.split(mark)[1:])
                return _under_header(_split(text, start, number, mark, padded))
        start += len(line) + 1
    return None


def _under_header(rows: Rows) -> Rows:
    _, header = next(rows)
    width = max(i for i, name in enumerate(header) if name.strip()) + 1
    for line, cells in rows:
        if cells == header or not "".join(cells).strip():
            continue
        if "".join(cells[width:]).strip():
            cause = f"it has {len(cells)} cells, but the header has {width}"
            raise BadRow(line, f"{cause}; put quotes around text that holds the separator")
        yield line, list(zip(header, cells))


def _split(text: str, position: int, line: int, mark: str, padded: bool) -> Rows:
    """Cells with quotes removed. The `csv` module would drop stray quotes or significant spaces."""
    separator = re.escape(mark)
    end = rf"({separator}{' ?' if padded else ''}|\n|\Z)"
    quoted = re.compile(rf'"((?:[^"]|"")*+)" *{end}')
    plain = re.compile(rf"([^{separator}\n]*){end}")
    cells: list[str] = []
    row_start = position
    while position < len(text) or cells:
        if match := quoted.match(text, position):
            cells.append(match[1].replace('""', '"'))
        elif text.startswith('"', position) and mark != "\t":  # Many TSV writers never quote.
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
