"""Reading a run folder back."""

import dataclasses
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..._core.files import check_version
from .folder import ARRAYS, CONFIG, MODELS, SUMMARY, VERSION, read_config
from .tables import from_csv
from .values import from_json


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SavedRun:
    """A finished run folder.

    Attributes:
        path: The folder.
        config: The name, options, seed, dtype, versions and device.
        answer: The finding, in words.
        notes: The warnings shown under the answer.
        summary: What the recipe passed to `Study.summary`.
        arrays: What the recipe passed to `Study.arrays`.
        tables: Each table as a list of rows, by name. An empty cell is `None`.
        trusted: Whether `model` may import the user's modules and files that a model names.
    """

    path: Path
    config: dict[str, Any]
    answer: str
    notes: list[str]
    summary: dict[str, Any]
    arrays: dict[str, np.ndarray]
    tables: dict[str, list[dict[str, Any]]]
    trusted: bool = False

    @property
    def models(self) -> list[str]:
        """The names that `model` accepts."""
        return [Path(file).stem for file in self.config["files"] if file.startswith(f"{MODELS}/")]

    def model(self, name: str, like: PyTree = None) -> Any:
        """A pytree that `Study.save_model` stored.

        It imports only hierflow and its dependencies. A class or function of your own, such as a
        link, comes from `like` or from a module that you have already imported; failing that, it
        needs `load_run(folder, trusted=True)`. A result whose class hierflow no longer has opens
        as a dict of its fields.

        Args:
            name: One of `models`.
            like: A tree of the same structure and shapes. Parts with no importable name, such as
                a lambda, and Flax NNX modules always need it.
        """
        from ..._core.trees import named_leaves
        from .storage import Packed, TemplateNeeded

        if name not in self.models:
            raise ValueError(f"{self.path} has no model {name!r}; it has {self.models}.")
        packed = Packed.load(self.path / MODELS / f"{name}.safetensors", "model")
        try:
            model = packed.unpack(like, trusted=self.trusted)
        except TemplateNeeded as error:
            raise TypeError(f"{error} Pass like=, a model of the same structure.") from None
        if like is not None:
            stored = {path: leaf.shape for path, leaf in named_leaves(model).items()}
            wanted = {path: leaf.shape for path, leaf in named_leaves(like).items()}
            for path in stored | wanted:
                if stored.get(path) != wanted.get(path):
                    raise ValueError(
                        f"{path} has shape {stored.get(path)} in the stored model {name!r}, but "
                        f"{wanted.get(path)} in like."
                    )
        return model

    def __repr__(self) -> str:
        parts = {key: list(getattr(self, key)) for key in ("summary", "arrays", "tables", "models")}
        listed = "".join(f"  {key}={names},\n" for key, names in parts.items())
        return f"SavedRun(\n  path={str(self.path)!r},\n  answer={self.answer!r},\n{listed})"


def load_run(path: str | os.PathLike[str], *, trusted: bool = False) -> SavedRun:
    """Read a finished run folder. This runs no code from it.

    Args:
        path: The folder.
        trusted: Lets `SavedRun.model` import, and so run, any module or file that a model names.
    """
    folder = Path(path).expanduser()
    config = read_config(folder)
    if config is None:
        raise FileNotFoundError(f"{folder} is not a run folder: it has no {CONFIG} of hierflow's.")
    if not (folder / SUMMARY).is_file():
        raise FileNotFoundError(
            f"The run in {folder} is unfinished. Repeat its command with --resume to finish it."
        )
    try:
        summary = from_json((folder / SUMMARY).read_bytes())
        with np.load(folder / ARRAYS, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{SUMMARY} or {ARRAYS} in {folder} is damaged ({error}). Repeat the run's command "
            "with --resume to write them again."
        ) from None
    check_version(folder / SUMMARY, summary.pop("format_version", None), VERSION)
    tables = {
        name: from_csv((folder / f"{name}.csv").read_bytes(), table["text_columns"])
        for name, table in config["tables"].items()
    }
    answer, notes = summary.pop("answer"), summary.pop("notes")
    return SavedRun(folder.resolve(), config, answer, notes, summary, arrays, tables, trusted)
