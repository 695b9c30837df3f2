"""Tables: every digit in CSV, a readable few in the report, and text that stays text."""

import csv
import io
import json
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .values import plain

Row = dict[str, Any]

# A spreadsheet runs a cell that starts with one of these. The guard itself is listed, so that
# removing one leading apostrophe always gives the text back.
_GUARDED = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def as_rows(name: str, rows: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Plain rows that all have every column, in order of first appearance."""
    listed = [plain(row, f"The table {name}") for row in rows]
    if not all(isinstance(row, dict) for row in listed):
        raise TypeError(f"The table {name} must be a list of dicts, one for each row.")
    columns = list(dict.fromkeys(column for row in listed for column in row))
    return [{column: row.get(column) for column in columns} for row in listed]


def text_columns(rows: list[Row]) -> list[str]:
    """The columns that hold nothing but text, even where it looks like a number."""
    columns = rows[0] if rows else ()
    return [c for c in columns if all(isinstance(row[c], str | None) for row in rows)]


def to_csv(rows: list[Row]) -> bytes:
    """UTF-8 CSV with a header. Floats have the digits that read back to the same bits."""
    buffer = io.StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    csv.writer(buffer).writerows([_write_cell(cell) for cell in line] for line in lines)
    return buffer.getvalue().encode(errors="backslashreplace")


def from_csv(content: bytes, text: Collection[str]) -> list[Row]:
    """The rows that `to_csv` wrote, given the `text_columns`."""
    limit = csv.field_size_limit(max(len(content), csv.field_size_limit()))
    try:
        lines = list(csv.reader(io.StringIO(content.decode(), newline="")))
    finally:
        csv.field_size_limit(limit)
    columns = [column.removeprefix("'") for column in lines[0]] if lines else []
    return [
        {column: _read_cell(cell, column in text) for column, cell in zip(columns, line)}
        for line in lines[1:]
    ]


def readable(value: Any) -> str:
    """A plain value for the eye: four significant digits, and all of an integer."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}" if abs(value) >= 10_000 else str(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value).replace("nan", "NaN").replace("inf", "\N{INFINITY}")
        if 1e4 <= abs(value) < 1e7:
            return f"{value:,.0f}"
        digits, _, exponent = f"{value:.4g}".partition("e")
        return f"{digits}e{int(exponent)}" if exponent else digits
    if isinstance(value, list):
        return f"[{', '.join(map(readable, value))}]"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {readable(item)}" for key, item in value.items())
    return str(value)


def _write_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    guarded = isinstance(value, str) and (value.startswith(_GUARDED) or value.lstrip()[:1] == "=")
    return f"'{value}" if guarded else value


def _read_cell(cell: str, is_text: bool) -> Any:
    if not cell:
        return None
    if is_text or cell.startswith("'"):
        return cell.removeprefix("'")
    if cell in ("True", "False"):
        return cell == "True"
    for parse in (json.loads,) if cell.startswith(("[", "{")) else (int, float):
        try:
            return parse(cell)
        except ValueError:
            continue
    return cell
