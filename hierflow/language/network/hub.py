"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import dataclasses
import importlib
import json
import os
from collections.abc import Iterator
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
_MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    *TOKENIZER_FILES,
]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model was loaded from. All are equal, so that copies share compiled programs.

    Attributes:
        name: Its name on the hub, or the full path of its folder.
        revision: The revision that was asked for.
        folder: Where its files are.
    """

    name: str = dataclasses.field(compare=False)
    revision: str | None = dataclasses.field(compare=False)
    folder: Path = dataclasses.field(compare=False)


def import_extra(module: str, purpose: str, extra: str = "language") -> ModuleType:
    """A module of an optional extra, or one message that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs the package {package}, of hierflow's {extra} extra. Run "
            f"`pip install {package}`."
        ) from None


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


def find_config(source: str | os.PathLike[str], revision: str | None) -> Path:
    """The model's `config.json`. It comes first, so that no unusable weights are downloaded."""
    if _is_hub_name(source):
        with _hub(str(source), revision) as hub:
            return Path(hub.hf_hub_download(source, "config.json", revision=revision))
    folder = Path(source).expanduser()
    if revision is not None:
        raise ValueError(f"A revision applies to a hub name, but {folder} is a local path.")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"There is no model folder at {folder}. Give the folder that holds config.json, or a "
            "hub name such as 'distilbert/distilgpt2'."
        )
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no config.json.")
    return folder / "config.json"


def find_source(source: str | os.PathLike[str], revision: str | None) -> Source:
    """The model's weights and tokenizer files, downloaded if need be."""
    if not _is_hub_name(source):
        folder = Path(source).expanduser().resolve()
        return Source(str(folder), None, folder)
    with _hub(str(source), revision) as hub:

        class DelayedBar(importlib.import_module("huggingface_hub.utils").tqdm):  # type: ignore[misc]
            """Stays hidden when every file is in the cache already."""

            def __init__(self, *arguments: Any, **keywords: Any):
                super().__init__(*arguments, **{**keywords, "delay": 3})

        snapshot = hub.snapshot_download(
            source, revision=revision, allow_patterns=_MODEL_FILES, tqdm_class=DelayedBar
        )
    return Source(str(source), revision, Path(snapshot))


def _is_hub_name(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or not source or os.path.exists(source):
        return False
    return source.count("/") <= 1 and not source.startswith((".", "/", "~")) and "\\" not in source


@contextlib.contextmanager
def _hub(name: str, revision: str | None) -> Iterator[ModuleType]:
    """The hub's client, with its failures turned into one sentence each."""
    hub = import_extra("huggingface_hub", f"There is no folder {name!r}, and downloading a model")
    errors = importlib.import_module("huggingface_hub.errors")
    try:
        yield hub
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name!r} is neither a folder nor a valid hub name.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # The client reports most refusals as a cache miss, caused by the hub's real answer.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(response, "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            raise PermissionError(
                f"The model {name!r} is gated. Accept its terms on the Hugging Face Hub, then run "
                "`hf auth login`."
            ) from None
        if status in (401, 403, 404):
            version = "" if revision is None else f" at revision {revision!r}"
            raise FileNotFoundError(
                f"There is no folder {name!r}, and the Hugging Face Hub offers no such model"
                f"{version} (HTTP {status}). Check the spelling; for a private model, run "
                "`hf auth login`."
            ) from None
        raise _unreachable(name) from None
    except Exception as error:
        # A connection that drops midway raises the HTTP library's own error, which is no OSError.
        if not any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            raise
        raise _unreachable(name) from None


def _unreachable(name: str) -> ConnectionError:
    return ConnectionError(
        f"The model {name!r} is not a folder and is not in the local cache, and the Hugging Face "
        "Hub cannot be reached. Check the network and HF_HUB_OFFLINE, or give a model folder."
    )
