"""Atomic writes, and safetensors files that carry a kind and a format version."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

_HEADER_KEY = "hierflow"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block succeeds.

    A crash or a full disk leaves the old file whole.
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
    finally:
        scratch.unlink(missing_ok=True)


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
    header = json.dumps({"kind": kind, "version": version, "metadata": dict(metadata or {})})
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    write_bytes(path, safetensors.numpy.save(arrays, metadata={_HEADER_KEY: header}))


def load_tensors(
    path: str | os.PathLike[str], *, kind: str, newest: int
) -> tuple[dict[str, np.ndarray], dict[str, Any], int]:
    """The arrays, metadata and format version of a `kind` file no newer than `newest`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
            if header.get("kind") != kind:
                found = f"; it holds a {header['kind']}" if "kind" in header else ""
                raise ValueError(f"{path} is not a hierflow {kind} file{found}.")
            check_version(path, header.get("version"), newest)
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a {kind} file ({error}).") from None
    return tensors, header["metadata"], header["version"]


def check_version(path: str | os.PathLike[str], version: Any, newest: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(
            f"{path} has format version {version!r}, but this hierflow reads versions 1 to "
            f"{newest}. Upgrade hierflow to open it."
        )
