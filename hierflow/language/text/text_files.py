"""The text of a file, whichever common encoding and line ends it was saved with."""

import re
import warnings
from pathlib import Path

import chardet

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")
_LARGEST_FILE = 2**30
# Nearly any bytes are valid Windows-1252, but its accents stand alone or in pairs. A longer run
# is another script, and the second pattern is how an accent looks in UTF-8.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]")


class BadRow(ValueError):
    """A fault at one line. The reader adds the file's name."""

    def __init__(self, line: int, cause: object):
        super().__init__(f"line {line}: {cause}")


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with `\\n` for every line end and no byte-order mark or code fence."""
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError("it is larger than 1 GiB, and examples are held in memory; use a part")
    raw = path.read_bytes()
    if raw.startswith(_ARCHIVES):
        raise ValueError("it is a spreadsheet, an archive or Parquet; save it as CSV or JSONL")
    if encoding is None:
        found = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "utf-8"
        if encoding == "Windows-1252" and not raw.isascii():
            if odd := _NOT_WESTERN.search(raw):
                cause = "the text is neither UTF-8 nor Western European; name its encoding"
                raise BadRow(raw.count(b"\n", 0, odd.start()) + 1, cause)
            warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252.", stacklevel=4)
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known encoding") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"the text is not valid {encoding}; save it as UTF-8, or name its encoding"
        raise BadRow(line, cause) from None
    text = re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):
        return fenced[1] + fenced[2]
    return text
