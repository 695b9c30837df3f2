"""A controller as files that transformers or PEFT load without hierflow."""

import contextlib
import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from ...control import Controller
from ..network.decoding import generation_settings
from ..network.hub import TOKENIZER_FILES, read_json
from ..network.model import LanguageModel
from ..network.sites import HEAD_INPUT, layer_sites, split_site
from ..network.weights import checkpoint_tensors, module_name
from ..text.encoding import stop_tokens
from .folding import Scales, fold, foldable_scales
from .locks import claimed

# Settings of a checkpoint's `generate` that hierflow's greedy text does not follow, with the
# values that turn them off. A merged folder drops them, but an adapter cannot.
_NOT_FOLLOWED = {
    "do_sample": False,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
}
_KEPT_SETTINGS = ("bos_token_id", "pad_token_id", "max_length", "max_new_tokens")


def export_merged(
    model: LanguageModel, controller: Controller, folder: str | os.PathLike[str]
) -> None:
    """Write a Hugging Face model folder, in float32, with the gates folded into the weights.

    By default transformers then generates the same greedy text as hierflow, and stops there too.
    The folder appears whole or not at all, and never replaces anything.
    """
    if model.source is None:
        raise ValueError("Only a model from `load` can be exported: its config files are needed.")
    source = model.source.folder
    with new_path(folder) as scratch:
        scratch.mkdir()
        tensors = checkpoint_tensors(fold(model, controller).decoder)
        _write_tensors(scratch / "model.safetensors", tensors)
        if not (config := read_json(source / "config.json")):
            raise FileNotFoundError(f"The model's config.json is no longer in {source}.")
        config["dtype"] = config["torch_dtype"] = "float32"  # Transformers 4 reads the second.
        _write_json(scratch / "config.json", config)
        own = generation_settings(source)
        settings = {name: own[name] for name in _KEPT_SETTINGS if name in own}
        settings |= {name: v for name, v in dataclasses.asdict(model.penalties).items() if v}
        settings["eos_token_id"] = stop_tokens(model.tokenizer) or None
        _write_json(scratch / "generation_config.json", settings)
        for pattern in TOKENIZER_FILES:
            for file in source.glob(pattern):
                (copy := scratch / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)


def export_peft(
    model: LanguageModel, controller: Controller, folder: str | os.PathLike[str]
) -> None:
    """Write a PEFT (IA)^3 adapter (Liu et al., 2022), which has one vector for each module.

    So gates may be on the input or the output of a linear layer, but not on both. The folder
    appears whole or not at all, and never replaces anything.
    """
    with new_path(folder) as scratch:
        scratch.mkdir()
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
        _write_tensors(scratch / "adapter_model.safetensors", tensors)
        _write_json(scratch / "adapter_config.json", config)
    settings = generation_settings(model.source.folder) if model.source else {}
    needed = [f"{n}={off}" for n, off in _NOT_FOLLOWED.items() if (settings.get(n) or off) != off]
    if stop_tokens(model.tokenizer) and not model.tokenizer.checkpoint_stops:
        needed.append(f"eos_token_id={list(stop_tokens(model.tokenizer))}")
    if needed:
        warnings.warn(
            "An adapter cannot change how its base model generates. For hierflow's greedy text, "
            f"give `generate` {', '.join(needed)}.",
            stacklevel=2,
        )


def _adapter_vectors(model: LanguageModel, scales: Scales) -> dict[tuple[str, bool], np.ndarray]:
    """The vector of each gated module, by its name and by whether it scales the input."""
    parts: dict[tuple[str, bool], list[np.ndarray]] = {}
    gated = []
    for site, width in layer_sites(model.config).items():
        block, layer, is_input = split_site(site)
        side = (module_name(model.config, block, layer), is_input)
        parts.setdefault(side, []).append(scales.get(site, np.ones(width)))
        if site in scales:
            gated.append(side)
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


@contextlib.contextmanager
def new_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A scratch path for a file or a folder, which becomes `path` if the block succeeds."""
    target = Path(path).expanduser()
    # The name is fixed, so that a rerun clears what a killed export left.
    scratch = target.with_name(f".{target.name}.partial")
    with claimed(target):
        shutil.rmtree(scratch, ignore_errors=True)
        if os.path.lexists(target):
            raise FileExistsError(f"{target} exists, and an export replaces nothing.")
        scratch.mkdir()
        try:
            yield scratch / "export"
            (scratch / "export").rename(target)
        finally:
            shutil.rmtree(scratch)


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
