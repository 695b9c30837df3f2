"""The text of a file, whichever common encoding and line ends it was saved with."""

import math
import re
import warnings
from pathlib import Path

import charset_normalizer

# In order of preference, where the bytes are valid in several.
_ENCODINGS = ["utf_8", "cp1252", "utf_16_le", "utf_16_be", "utf_16", "utf_32"]
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")
_LARGEST_FILE = 2**30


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
    encoding = encoding or _encoding_of(raw, path)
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


def _encoding_of(raw: bytes, path: Path) -> str:
    """The encoding to read with. Where none is believable it is UTF-8, which names the bad line."""
    # The library's own ranking takes a short French file for UTF-16, so it only lists readings.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    rank = lambda r: (not r.bom, -_ascii_opening(str(r)), _ENCODINGS.index(r.encoding))
    best = min(filter(_is_believable, readings), key=rank, default=None)
    if best is not None and best.encoding == "cp1252":
        warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252.", stacklevel=5)
    return "utf-8" if best is None else best.encoding


def _ascii_opening(text: str) -> int:
    """How much like ASCII a text starts. UTF-16 that is read byte by byte is half zeros."""
    return len(re.findall("[\x01-\x7f]", text[:8])) - text[:8].count("\0")


def _is_believable(reading: charset_normalizer.CharsetMatch) -> bool:
    """Nearly any bytes are valid in Windows-1252 and UTF-16, so those need a further sign."""
    if reading.encoding == "cp1252":
        # Accents stand alone or in pairs. Longer runs mean another script, or damaged UTF-8.
        has_utf8 = not reading.raw.decode("utf-8", "ignore").isascii()
        return not has_utf8 and not re.search(rb"[\x80-\xff]{3}", reading.raw)
    return reading.bom or reading.encoding == "utf_8" or _ascii_opening(str(reading)) >= 3
