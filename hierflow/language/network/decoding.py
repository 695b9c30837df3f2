"""What a checkpoint tells transformers' `generate` to do, which no adapter can change."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .hub import read_json


def generation_settings(folder: Path) -> dict[str, Any]:
    """The settings that transformers reads. `config.json` counts only without their own file."""
    own = folder / "generation_config.json"
    return read_json(own if own.is_file() else folder / "config.json")


@dataclasses.dataclass(frozen=True)
class Penalties:
    """The changes to the logits that a checkpoint asks for, under transformers' names."""

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "Penalties":
        settings = generation_settings(folder)
        return cls(
            settings.get("repetition_penalty") or 1.0,
            settings.get("no_repeat_ngram_size") or 0,
            tuple(settings.get("suppress_tokens") or ()),
        )

    def apply(self, logits: np.ndarray, before: Sequence[int]) -> np.ndarray:
        """The logits of the token that follows `before`, which includes the prompt."""
        logits, penalty, size = np.array(logits), self.repetition_penalty, self.no_repeat_ngram_size
        seen = logits[list(before)]
        logits[list(before)] = np.where(seen < 0, seen * penalty, seen / penalty)
        banned = [token for token in self.suppress_tokens if token < len(logits)]
        if size:
            ending = before[len(before) - size + 1 :]
            places = range(size - 1, len(before))
            banned += [before[i] for i in places if before[i - size + 1 : i] == ending]
        logits[banned] = -np.inf
        return logits
