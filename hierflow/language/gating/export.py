"""A controller as files that transformers or PEFT load without hierflow."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from ...control import Controller
from ..network.hub import TOKENIZER_FILES, read_json
from ..network.model import LanguageModel
from ..network.sites import HEAD_INPUT, layer_sites
from ..network.weights import checkpoint_tensors, module_name
from .folding import Scales, fold, foldable_scales


def export_merged(
    model: LanguageModel, controller: Controller, folder: str | os.PathLike[str]
) -> None:
    """Write a Hugging Face model folder, in float32, with the gates folded into the weights.

    Args:
        model: A model from `load`, whose config and tokenizer files are copied.
        controller: Gates on linear layers.
        folder: The new folder. It appears whole or not at all, and never replaces anything.
    """
    if model.source is None:
        raise ValueError("Only a model from `load` can be exported: its config files are needed.")
    source = model.source.folder
    with _new_folder(folder) as scratch:
        _write_tensors(
            scratch / "model.safetensors", checkpoint_tensors(fold(model, controller).decoder)
        )
        config = read_json(source / "config.json")
        if not config:
            raise FileNotFoundError(f"The model's config.json is no longer in {source}.")
        # Earlier releases of transformers read the second name.
        _write_json(
            scratch / "config.json", config | dict.fromkeys(("dtype", "torch_dtype"), "float32")
        )
        for pattern in ("generation_config.json", *TOKENIZER_FILES):
            for file in source.glob(pattern):
                (copy := scratch / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)


def export_peft(
    model: LanguageModel, controller: Controller, folder: str | os.PathLike[str]
) -> None:
    """Write a PEFT (IA)^3 adapter (Liu et al., 2022), which has one vector for each module.

    Args:
        model: The model that the adapter is for.
        controller: Gates on the input or the output of each linear layer, but not on both.
        folder: The new folder. It appears whole or not at all, and never replaces anything.
    """
    with _new_folder(folder) as scratch:
        vectors = _adapter_vectors(model, foldable_scales(model, controller))
        config = {
            "peft_type": "IA3",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.source and model.source.name,
            "revision": model.source and model.source.revision,
            "inference_mode": True,
            "fan_in_fan_out": model.config.family == "gpt2",
            "target_modules": [name for name, _ in vectors],
            # PEFT scales the input of these modules, and the output of the others.
            "feedforward_modules": [name for name, is_input in vectors if is_input],
        }
        tensors = {
            f"base_model.model.{name}.ia3_l": vector[None, :] if is_input else vector[:, None]
            for (name, is_input), vector in vectors.items()
        }
        _write_json(scratch / "adapter_config.json", config)
        _write_tensors(scratch / "adapter_model.safetensors", tensors)


def _adapter_vectors(model: LanguageModel, scales: Scales) -> dict[tuple[str, bool], np.ndarray]:
    """The vector of each gated module, by its name and by whether it scales the input."""
    parts: dict[tuple[str, bool], list[np.ndarray]] = {}
    gated = []
    for site, width in layer_sites(model.config).items():
        side = (module_name(model.config, site.block, site.layer), site.is_input)
        parts.setdefault(side, []).append(scales.get(site.name, np.ones(width)))
        gated += [side] * (site.name in scales)
    vectors = {}
    # GPT-2 has one module for queries, keys and values, so a side can have three parts.
    for name, is_input in dict.fromkeys(gated):
        own = parts[name, is_input]
        if (name, not is_input) in gated:
            raise _cannot_hold(f"{name} has gates on both its input and its output")
        if is_input and any((part != own[0]).any() for part in own):
            raise _cannot_hold(f"queries, keys and values share the input of {name}, but not gates")
        vectors[name, is_input] = own[0] if is_input else np.concatenate(own)
    if HEAD_INPUT in scales:
        if model.config.tied:
            raise _cannot_hold("the head is tied, so merging its gates would change the embedding")
        vectors["lm_head", True] = scales[HEAD_INPUT]
    if not vectors:
        raise ValueError("The controller has no gates, and PEFT loads no empty adapter.")
    return vectors


def _cannot_hold(cause: str) -> ValueError:
    return ValueError(
        f"A PEFT adapter cannot hold these gates: {cause}. Export in the format 'merged', or fit "
        "with the sites 'foldable'."
    )


def check_new(path: str | os.PathLike[str]) -> Path:
    """`path`, if an export can be written there."""
    target = Path(path).expanduser()
    if os.path.lexists(target):
        raise FileExistsError(f"{target} exists, and an export replaces nothing. Give a new path.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {target}: there is no folder {target.parent}.")
    return target


@contextlib.contextmanager
def _new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch folder that becomes `path` if the block succeeds."""
    target = check_new(path)
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as parent:
        (scratch := Path(parent, "export")).mkdir()
        yield scratch
        scratch.rename(check_new(target))


def _write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    arrays = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write the export's {path.name} ({error}).") from None
    # The library makes a file that only its owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
