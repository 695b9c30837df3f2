"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
]
_SETTINGS = ["config.json", "generation_config.json"]
_MODEL_FILES = [*_SETTINGS, "model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model was loaded from. All are equal, so that copies share compiled programs."""

    name: str = dataclasses.field(compare=False)  # On the hub, or the full path of its folder.
    revision: str | None = dataclasses.field(compare=False)
    folder: Path = dataclasses.field(compare=False)


def import_extra(module: str, purpose: str, extra: str = "language") -> ModuleType:
    """A module of an optional extra, or one message that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        needs = f"{purpose} needs the package {module}, of hierflow's {extra} extra."
        raise ImportError(f"{needs} Run `pip install {module}`.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def find_source(
    source: str | os.PathLike[str], revision: str | None, files: list[str] = _MODEL_FILES
) -> Source:
    """The model's folder. Of a model on the hub, the `files` are downloaded if need be."""
    folder = Path(source).expanduser()
    if _is_hub_name(source):
        found = Source(str(source), revision, _download(str(source), revision, files))
    elif revision is not None:
        raise ValueError(f"A revision applies to a hub name, but {folder} is a local path.")
    elif folder.is_dir():
        found = Source(str(folder.resolve()), None, folder.resolve())
    else:
        raise FileNotFoundError(
            f"There is no model folder at {folder}. Give the folder that holds config.json, or a "
            "hub name such as 'distilbert/distilgpt2'."
        )
    if not (found.folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no config.json.")
    return found


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    hub = import_extra("huggingface_hub", f"There is no folder {name!r}, and downloading a model")

    class DelayedBar(importlib.import_module("huggingface_hub.utils").tqdm):  # type: ignore[misc]
        """Stays hidden when every file is in the cache already."""

        def __init__(self, *arguments: Any, **keywords: Any):
            super().__init__(*arguments, **{**keywords, "delay": 3})

    options = {"revision": revision, "allow_patterns": files, "tqdm_class": DelayedBar}
    return Path(hub.snapshot_download(name, **options))


def _is_hub_name(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or not source or os.path.exists(source):
        return False
    return source.count("/") <= 1 and not source.startswith((".", "/", "~")) and "\\" not in source
