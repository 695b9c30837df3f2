"""A model's identity: a hash of what it computes with, never its name or path."""

import dataclasses
import hashlib
import json
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..._core.trees import stored_name


def fingerprint(model: PyTree, config: object = None) -> str:
    """The hexadecimal SHA-256 of a model's floating weights, their paths and shapes, and config.

    Values are hashed as float32, so a copy that was only widened keeps its identity. A model with
    a string attribute `fingerprint` answers for itself. The cost is one pass over the weights on
    the host.

    Args:
        model: Any pytree of weights.
        config: Further settings, as anything that JSON can store. The numbers, strings and names of
            functions in the fields of your own modules are included without it.
    """
    own = getattr(model, "fingerprint", None)
    if isinstance(own, str) and config is None:
        return own
    digest = hashlib.sha256(json.dumps([config, _settings(model)], sort_keys=True).encode())
    for path, leaf in jax.tree.leaves_with_path(model):
        if eqx.is_inexact_array(leaf):
            digest.update(f"{stored_name(path)}{leaf.shape}".encode())
            single = np.ascontiguousarray(leaf, "<c8" if np.iscomplexobj(leaf) else "<f4")
            digest.update(single.data)
    return digest.hexdigest()


def _settings(node: Any) -> list[str]:
    """What a model holds besides arrays, in a form that is the same in every process."""
    if isinstance(node, bool | int | float | str):
        return [repr(node)]
    if isinstance(node, dict):
        return _settings([node[key] for key in sorted(node, key=str)])
    if isinstance(node, list | tuple):
        return [setting for item in node for setting in _settings(item)]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        values = [getattr(node, field.name, None) for field in dataclasses.fields(node)]
        # A framework may add options to its layers, and saved controllers must still match.
        if type(node).__module__.startswith(("equinox.", "flax.")):
            values = list(filter(callable, jax.tree.leaves(values, is_leaf=callable)))
        return _settings(values)
    return [node.__name__] if callable(node) and hasattr(node, "__name__") else []
