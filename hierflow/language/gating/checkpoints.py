"""The file from which an interrupted fit goes on."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from ..._core.files import load_tensors, save_tensors
from ..._core.programs import digest_of_arrays
from ..._core.trees import is_key
from .trials import Trial

_KIND, _VERSION = "fit checkpoint", 1
_SECONDS_BETWEEN_WRITES = 1.0


class Checkpoint:
    """The trials of a fit, stored with a hash of each input that their numbers depend on.

    `inputs` are pytrees, each under the name that an error gives it. No `path` stores nothing.
    """

    def __init__(self, path: str | os.PathLike[str] | None, inputs: Mapping[str, PyTree]):
        self._path = None if path is None else Path(path)
        self._hashes = {n: digest_of_arrays(jax.tree.map(_plain, own)) for n, own in inputs.items()}
        self._written = -np.inf

    def restore(self, fresh: list[Trial]) -> list[Trial]:
        """The stored trials, or `fresh` if there is no file."""
        if self._path is None or not self._path.exists():
            return fresh
        tensors, metadata, _ = load_tensors(self._path, kind=_KIND, newest=_VERSION)
        for name, digest in self._hashes.items():
            if metadata["inputs"].get(name, digest) != digest:  # Early files have fewer.
                raise ValueError(
                    f"{self._path} is from a fit that differs in {name}. Repeat that fit's "
                    "options, or remove the file to start again."
                )
        blanks, structure = jax.tree.flatten(fresh)
        leaves = [_like(blank, tensors[str(index)]) for index, blank in enumerate(blanks)]
        trials = jax.tree.unflatten(structure, leaves)
        return [trial._replace(is_done=bool(trial.is_done)) for trial in trials]

    def store(self, trials: list[Trial], now: bool) -> None:
        """Write the trials atomically; unless `now`, at most once a second."""
        is_due = now or time.monotonic() - self._written >= _SECONDS_BETWEEN_WRITES
        if self._path is not None and is_due:
            tensors = {str(i): _plain(leaf) for i, leaf in enumerate(jax.tree.leaves(trials))}
            metadata = {"inputs": self._hashes}
            save_tensors(self._path, tensors, kind=_KIND, version=_VERSION, metadata=metadata)
            self._written = time.monotonic()


def _plain(leaf: PyTree) -> np.ndarray:
    """A leaf as a NumPy array. A noisy optimizer keeps a key in its state."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _like(blank: PyTree, stored: np.ndarray) -> np.ndarray | jax.Array:
    if is_key(blank) and blank.dtype != stored.dtype:
        return jax.random.wrap_key_data(jax.device_put(stored), impl=jax.random.key_impl(blank))
    return stored
