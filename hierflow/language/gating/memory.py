"""A folder of named controllers, and the choice of one for a prompt."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._core.files import load_tensors, save_tensors
from ...control import Controller
from ..network.decoder import Decoder
from ..network.model import LanguageModel, bucket, check_controller, check_ids
from ..text.encoding import encode_prompt
from ..text.examples import Examples, as_examples
from ..text.samples import other_text
from ..text.splits import Progress, silent
from .generation import Decoding, Generation, Prompt, as_prompt, open_streams, run_streams
from .locks import claimed

_KIND, _VERSION = "memory keys", 1
_NAME = re.compile(r"\w[\w.-]{0,63}")
_MOST_KEYS, _MOST_TOKENS, _BATCH = 256, 256, 8
# A threshold lies this share of the way from the similarity that 95% of general texts stay under
# to the one that 90% of the controller's own prompts reach.
_TOWARDS_OWN, _GENERAL_QUANTILE, _OWN_QUANTILE = 2 / 3, 0.95, 0.1


class Entry(NamedTuple):
    """A stored controller for the model `identity`, and the similarity that a prompt must reach."""

    name: str
    gates: int
    examples: int
    threshold: float
    identity: str


class Match(NamedTuple):
    """The controller for a prompt, if any, and the cosine to each controller's nearest example."""

    name: str | None
    similarities: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Memory:
    """Controllers for one model, each used on the prompts that resemble its examples.

    A prompt's key is the base model's residual stream a third of the way up, averaged over its
    last 256 tokens, and standardised on built-in general text. Keys are compared by their cosine.
    One controller is used at a time, because their sum is often worse than each. For each, the
    `folder` holds an ordinary controller file, `NAME.controller`, and `NAME.keys`.
    """

    folder: str | os.PathLike[str]

    def add(
        self, name: str, model: LanguageModel, controller: Controller, examples: Examples
    ) -> Entry:
        """Store a controller under a new name, with up to 256 of the examples that it is for."""
        gates_file, keys_file = self._files(name)
        check_controller(model, controller)
        if gates_file.parent.is_dir():
            self._read(model)
        prompts = list(dict.fromkeys(e.prompt or e.completion for e in as_examples(examples)))
        if len(prompts) < 2:
            raise ValueError("A memory needs two or more different prompts to tell what is near.")
        general = _activations(model, [example.completion for example in other_text()])
        scale = {"mean": general.mean(0), "spread": general.std(0) + np.finfo(np.float32).tiny}
        keys = _unit(_activations(model, prompts[:: -(-len(prompts) // _MOST_KEYS)]), scale)
        threshold = _threshold(keys, _unit(general, scale))
        entry = Entry(name, controller.size, len(keys), threshold, model.fingerprint)
        gates_file.parent.mkdir(parents=True, exist_ok=True)
        tensors, metadata = {"keys": keys, **scale}, entry._asdict()
        with claimed(keys_file):
            if gates_file.exists() or keys_file.exists():
                raise FileExistsError(f"{self.folder} already has {name!r}. Remove or rename it.")
            controller.save(gates_file, model=model)
            save_tensors(keys_file, tensors, kind=_KIND, version=_VERSION, metadata=metadata)
        return entry

    def entries(self) -> list[Entry]:
        """What is stored, by name."""
        return list(self._read())

    def remove(self, name: str) -> None:
        """Delete a controller and its keys."""
        for file in reversed(self._existing(name)):
            file.unlink(missing_ok=True)

    def controller(self, name: str) -> Controller:
        """The controller of this name."""
        return Controller.load(self._existing(name)[0])

    def match(self, model: LanguageModel, prompts: Sequence[Prompt]) -> list[Match]:
        """The controller for each prompt. It costs a third of a pass of the base model."""
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError("prompts must be a list of one or more.")
        if not (stored := self._read(model)):
            raise ValueError(f"The memory {self.folder} holds no controller.")
        activations, matches = _activations(model, prompts), []
        nearest = [(_unit(activations, own) @ own["keys"].T).max(1) for own in stored.values()]
        for row in np.transpose(nearest).tolist():
            similarities = {entry.name: value for entry, value in zip(stored, row)}
            near = [entry.name for entry, value in zip(stored, row) if value >= entry.threshold]
            best = max(near, key=similarities.__getitem__, default=None)
            matches.append(Match(best, similarities))
        return matches

    def generate(
        self,
        model: LanguageModel,
        prompts: Sequence[Prompt],
        decoding: Decoding = Decoding(),
        *,
        key: PRNGKeyArray | None = None,
        progress: Progress = silent,
    ) -> list[Generation]:
        """`generate_batch`, each prompt with the controller that it matches or with none."""
        streams = open_streams(model, prompts, decoding, key)
        names = [match.name for match in self.match(model, prompts)]
        for name in dict.fromkeys(names):
            chosen = [stream for stream, own in zip(streams, names) if own == name]
            run_streams(model, chosen, self.controller(name) if name else None, progress)
        return [stream.result(name) for stream, name in zip(streams, names)]

    def _files(self, name: str) -> tuple[Path, Path]:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a controller: use up to 64 letters, digits, '_', '-' and "
                "'.', and start with a letter or a digit."
            )
        folder = Path(self.folder).expanduser()
        return folder / f"{name}.controller", folder / f"{name}.keys"

    def _existing(self, name: str) -> tuple[Path, Path]:
        if not any(file.exists() for file in self._files(name)):
            held = ", ".join(repr(entry.name) for entry in self.entries()) or "nothing"
            raise FileNotFoundError(f"The memory {self.folder} has no {name!r}; it holds {held}.")
        return self._files(name)

    def _read(self, model: LanguageModel | None = None) -> dict[Entry, dict[str, np.ndarray]]:
        """Each entry's keys and their scale. An entry that is not for `model` is refused."""
        folder, stored = Path(self.folder).expanduser(), {}
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no memory folder at {folder}.")
        for file in sorted(folder.glob("[!.]*.keys")):
            tensors, metadata, _ = load_tensors(file, kind=_KIND, newest=_VERSION)
            entry = Entry(**metadata)._replace(name=file.stem)
            if model is not None and entry.identity != model.fingerprint:
                raise ValueError(
                    f"The memory {self.folder} is for another model: {entry.name!r} has "
                    f"fingerprint {entry.identity[:12]}, and this model {model.fingerprint[:12]}."
                )
            stored[entry] = tensors
        return stored


def _threshold(keys: np.ndarray, general: np.ndarray) -> float:
    """A similarity between what general text reaches and what the controller's own prompts do."""
    to_others = np.where(np.eye(len(keys)), -np.inf, keys @ keys.T)
    own = np.quantile(to_others.max(1), _OWN_QUANTILE)
    foreign = np.quantile((general @ keys.T).max(1), _GENERAL_QUANTILE)
    return float(foreign + _TOWARDS_OWN * max(own - foreign, 0))


def _unit(activations: np.ndarray, scale: Mapping[str, np.ndarray]) -> np.ndarray:
    standard = (activations.astype(float) - scale["mean"]) / scale["spread"]
    return (standard / np.linalg.norm(standard, axis=1, keepdims=True)).astype(np.float32)


def _activations(model: LanguageModel, prompts: Sequence[Prompt]) -> np.ndarray:
    sequences, means = [_ids(model, prompt) for prompt in prompts], []
    for first in range(0, len(sequences), _BATCH):
        group = sequences[first : first + _BATCH]
        lengths = np.pad([len(ids) for ids in group], (0, _BATCH - len(group)), constant_values=1)
        tokens = np.zeros((_BATCH, bucket(int(lengths.max()), model.config.context)), np.int32)
        for row, ids in zip(tokens, group):
            row[: len(ids)] = ids
        means.append(np.asarray(_mean_stream(model.decoder, tokens, lengths))[: len(group)])
    return np.concatenate(means)


def _ids(model: LanguageModel, prompt: Prompt) -> np.ndarray:
    """The prompt's last tokens, without any chat template, which all prompts would share."""
    asked = as_prompt(prompt, chat=False)[0]
    if isinstance(asked[0], Mapping):
        asked = "\n".join(turn.get("content") or "" for turn in cast(Sequence[Mapping], asked))
    ids = encode_prompt(model.tokenizer, asked) if isinstance(asked, str) else asked
    return check_ids(model.config, ids[-min(_MOST_TOKENS, model.config.context) :])


@eqx.filter_jit
def _mean_stream(
    decoder: Decoder, tokens: Int[ArrayLike, "prompts tokens"], lengths: Int[ArrayLike, " prompts"]
) -> Float[Array, "prompts width"]:
    def of_prompt(tokens: Array, length: Array) -> Array:
        seen: dict[int | str, Array] = {}
        decoder.features(tokens, lambda site, h, mask: seen.setdefault(site, h))
        # The first token's activations are huge and alike in all prompts, so it is left out.
        order = jnp.arange(len(tokens))
        counted = (order < length) & ((order > 0) | (length == 1))
        return jnp.mean(seen[(decoder.config.blocks - 1) // 3], 0, where=counted[:, None])

    with jax.default_matmul_precision("highest"):
        return jax.vmap(of_prompt)(jnp.asarray(tokens), jnp.asarray(lengths))
