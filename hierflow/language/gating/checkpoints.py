"""The file from which an interrupted fit goes on."""

import dataclasses
import itertools
import os
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ... import __version__
from ..._core.files import load_metadata, load_tensors, save_tensors
from ..._core.programs import digest_of_arrays, digest_of_program
from ..._core.stepping import Slope, Stepper
from ..._core.trees import is_key
from .trials import Problem, Trial

_KIND, _VERSION = "fit checkpoint", 1
_SECONDS_BETWEEN_WRITES = 1.0
# Over this many steps another rate shows in the losses, and another rounding does not yet.
_REPLAYED_STEPS, _REPLAY_TOLERANCE = 5, 1e-3


class Checkpoint:
    """The trials of a fit, stored with a hash of each input that their numbers depend on."""

    def __init__(self, path: str | os.PathLike[str], problem: Problem):
        self._path, self._problem, self._written = path, problem, -np.inf
        self._fresh = list(problem.start())
        validation = problem.validation and dataclasses.replace(problem.validation, examples=None)
        inputs = {
            "the model": (problem.model.fingerprint, str(problem.model.decoder.dtype)),
            "the seed": problem.key,
            "the examples or their packing": (problem.batch, problem.checked),
            "the steps": problem.steps,
            "the validation": repr(validation),
            "the retention": (problem.other, problem.weight),
            "the gates": (problem.gates, repr(problem.gates.widths)),
            "the box or the optimizer": (repr(problem.settings), self._fresh),
            "the optimizer": problem.optimizer and _digest(problem.stepper, self._fresh[0]),
        }
        hashes = {name: digest_of_arrays(jax.tree.map(_plain, own)) for name, own in inputs.items()}
        releases = [__version__, jax.__version__, optax.__version__]
        self._metadata: dict = {"inputs": hashes, "releases": releases}

    def restore(self) -> list[Trial]:
        """The stored trials, or fresh ones if there is no file."""
        if not os.path.exists(self._path):
            return list(self._fresh)
        tensors, metadata, _ = load_tensors(self._path, kind=_KIND, newest=_VERSION)
        stored, hashes = metadata["inputs"], self._metadata["inputs"]
        # Early files have fewer hashes.
        changed = [name for name, own in hashes.items() if stored.get(name, own) != own]
        # The optimizer's hash is that of a traced program, which each release writes its own way.
        is_upgrade = metadata.get("releases") != self._metadata["releases"]
        if changed and not (is_upgrade and changed == ["the optimizer"]):
            raise self._differs_in(changed[0])
        blanks, structure = jax.tree.flatten(self._fresh)
        leaves = [_like(blank, tensors[str(index)]) for index, blank in enumerate(blanks)]
        trials = jax.tree.unflatten(structure, leaves)
        if changed:
            self._replay(trials[0].losses[:_REPLAYED_STEPS])
        return [trial._replace(is_done=bool(trial.is_done)) for trial in trials]

    def store(self, trials: list[Trial], now: bool) -> None:
        """Write the trials atomically; unless `now`, at most once a second."""
        if now or time.monotonic() - self._written >= _SECONDS_BETWEEN_WRITES:
            tensors = {str(i): _plain(leaf) for i, leaf in enumerate(jax.tree.leaves(trials))}
            save_tensors(self._path, tensors, kind=_KIND, version=_VERSION, metadata=self._metadata)
            self._written = time.monotonic()

    def _replay(self, losses: np.ndarray) -> None:
        """Know the optimizer by what it does: the first losses must come out again."""
        steps = self._problem.advance(self._fresh[0], self._problem.settings[0][0])
        *_, again = itertools.islice(steps, len(losses))
        found = np.resize(again.losses, len(losses))  # Another optimizer may have stopped sooner.
        if not np.allclose(found, losses, _REPLAY_TOLERANCE, equal_nan=True):
            raise self._differs_in("the optimizer")
        warnings.warn(
            f"{self._path} is from other releases of hierflow, JAX or Optax, so the optimizer was "
            f"checked only by repeating the first {len(losses)} losses.",
            stacklevel=5,
        )

    def _differs_in(self, name: str) -> ValueError:
        return ValueError(
            f"{self._path} is from a fit that differs in {name}. Repeat that fit's options, or "
            "remove the file to start again."
        )


def is_from_opt_in_end_token(path: str | os.PathLike[str] | None) -> bool:
    """Whether the file is from the releases in which a `Packing` had to ask for an end token."""
    metadata = load_metadata(path) if path else None
    return metadata is not None and "releases" not in metadata


def _digest(stepper: Stepper, trial: Trial) -> str:
    """A hash of the operations of an update, which hold the optimizer's settings."""
    step = jax.make_jaxpr(lambda v, state: stepper.update(Slope(v.sum(), v, jnp.sum), v, state))
    return digest_of_program(step(trial.values, trial.optimizer_state))


def _plain(leaf: PyTree) -> np.ndarray:
    """A leaf as a NumPy array. A noisy optimizer keeps a key in its state."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _like(blank: PyTree, stored: np.ndarray) -> np.ndarray | jax.Array:
    if is_key(blank) and blank.dtype != stored.dtype:
        return jax.random.wrap_key_data(jax.device_put(stored), impl=jax.random.key_impl(blank))
    return stored
