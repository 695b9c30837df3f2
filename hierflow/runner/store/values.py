"""Results as plain Python values, and as strict JSON."""

import dataclasses
import enum
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np


def plain(value: Any, name: str) -> Any:
    """`value` as dicts, lists, strings, numbers and `None`. An error calls it `name`."""
    if isinstance(value, enum.Enum):
        return plain(value.value, name)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, name) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, name)
    if hasattr(value, "__array__") and not np.iscomplexobj(value):
        return plain(np.asarray(value).tolist(), name)
    raise TypeError(
        f"{name} must hold real numbers, strings, arrays, lists or dicts, but it holds a "
        f"{type(value).__name__}."
    )


def to_json(document: Mapping[str, Any]) -> bytes:
    """Strict JSON. NaN and infinities become `null`, and `non_finite` lists their places."""
    places: list[list[Any]] = []

    def finite(value: Any, path: list[Any]) -> Any:
        if isinstance(value, dict):
            return {key: finite(item, [*path, key]) for key, item in value.items()}
        if isinstance(value, list):
            return [finite(item, [*path, index]) for index, item in enumerate(value)]
        if isinstance(value, float) and not math.isfinite(value):
            places.append([*path, str(value)])
            return None
        return value

    strict = finite(dict(document), [])
    if places:
        strict["non_finite"] = places
    return (json.dumps(strict, indent=2, allow_nan=False) + "\n").encode()


def from_json(content: bytes) -> dict[str, Any]:
    """The document that `to_json` wrote, with its NaN and infinities back in place."""
    document = json.loads(content)
    if not isinstance(document, dict):
        raise ValueError("expected a JSON object")
    for *path, last, value in document.pop("non_finite", []):
        parent = document
        for step in path:
            parent = parent[step]
        parent[last] = float(value)
    return document
