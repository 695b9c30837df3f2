"""Atomic writes, and safetensors files that carry a kind, a format version and a checksum."""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

_HEADER_KEY, _CHECKSUM_KEY = "hierflow", "crc32"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds.

    A crash or a full disk leaves the old file whole. A failed write names `path`.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial{target.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, scratch, os.fspath(scratch)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(target)) from None
    finally:
        with contextlib.suppress(OSError):  # It must not hide the error that names the file.
            scratch.unlink()


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a whole file atomically."""
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)


def save_tensors(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    kind: str,
    version: int,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write named arrays and JSON `metadata` atomically, as format `version` of `kind`."""
    described = {"kind": kind, "version": version, "metadata": dict(metadata or {})}
    header = json.dumps(described)
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    stored = {_HEADER_KEY: header, _CHECKSUM_KEY: _checksum(header, arrays)}
    write_bytes(path, safetensors.numpy.save(arrays, metadata=stored))


def load_tensors(
    path: str | os.PathLike[str], *, kind: str, newest: int
) -> tuple[dict[str, np.ndarray], dict[str, Any], int]:
    """The arrays, metadata and format version of a `kind` file no newer than `newest`.

    The checksum must match. Only a file of version 1 may lack one.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            stored = file.metadata() or {}
            header = json.loads(stored.get(_HEADER_KEY, "{}"))
            if header.get("kind") != kind:
                found = f"; it holds a {header['kind']}" if "kind" in header else ""
                raise ValueError(f"{path} is not a hierflow {kind} file{found}.")
            check_version(path, header.get("version"), newest)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a {kind} file ({error}).") from None
    checked = _CHECKSUM_KEY in stored or header["version"] > 1
    if checked and stored.get(_CHECKSUM_KEY) != _checksum(stored[_HEADER_KEY], tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors, header["metadata"], header["version"]


def load_metadata(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The JSON metadata alone, unchecked. It is `None` for a damaged file, or another program's."""
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            return json.loads((file.metadata() or {})[_HEADER_KEY])["metadata"]
    except (safetensors.SafetensorError, OSError, ValueError, KeyError):
        return None


def _checksum(header: str, arrays: Mapping[str, np.ndarray]) -> str:
    """The CRC-32 of the header, and of each array's name, type, shape and bytes."""
    value = zlib.crc32(header.encode())
    for name in sorted(arrays):
        array = arrays[name].astype(arrays[name].dtype.newbyteorder("<"), copy=False)
        value = zlib.crc32(ascii((name, array.dtype.name, array.shape)).encode(), value)
        value = zlib.crc32(array.ravel().view(np.uint8).data, value)
    return f"{value:08x}"


def check_version(path: str | os.PathLike[str], version: object, newest: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(
            f"{path} has format version {version!r}, but this hierflow reads versions 1 to "
            f"{newest}. Upgrade hierflow to open it."
        )
