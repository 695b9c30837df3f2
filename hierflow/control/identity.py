"""A model's identity: a hash of what it computes with, never its name or path."""

import hashlib
import json
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._core.trees import path_name


def fingerprint(model: PyTree, config: Any = None) -> str:
    """The SHA-256 of a model's floating weights, their paths and shapes, and its config.

    Values are hashed as float32, so a copy that was only widened keeps its identity. A model with
    a string attribute `fingerprint` answers for itself. The cost is one pass over the weights on
    the host.

    Args:
        model: Any pytree of weights.
        config: Settings that are not leaves, as anything that JSON can store.

    Returns:
        64 hexadecimal digits.
    """
    own = getattr(model, "fingerprint", None)
    if isinstance(own, str) and config is None:
        return own
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path, leaf in jax.tree.leaves_with_path(model):
        if eqx.is_inexact_array(leaf):
            digest.update(f"{path_name(path)}{leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf, dtype="<f4").data)
    return digest.hexdigest()
