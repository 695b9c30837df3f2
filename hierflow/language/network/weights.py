"""Filling a `Decoder` from safetensors files, one tensor at a time."""

import json
import math
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from ..._core.trees import path_name
from .config import DecoderConfig
from .decoder import Decoder
from .hub import read_json

_FLOATS = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
}

# Our name for a module, and its name in a GPT-2 and in a Llama checkpoint.
_NAMES = {
    "embedding": ("wte.weight", "embed_tokens.weight"),
    "position_embedding": ("wpe.weight", ""),
    "head": ("lm_head.weight", "lm_head.weight"),
    "norm": ("ln_f", "norm"),
    "attention_norm": ("ln_1", "input_layernorm"),
    "attention.query": ("attn.c_attn", "self_attn.q_proj"),
    "attention.key": ("attn.c_attn", "self_attn.k_proj"),
    "attention.value": ("attn.c_attn", "self_attn.v_proj"),
    "attention.output": ("attn.c_proj", "self_attn.o_proj"),
    "attention.query_norm": ("", "self_attn.q_norm"),
    "attention.key_norm": ("", "self_attn.k_norm"),
    "feed_forward_norm": ("ln_2", "post_attention_layernorm"),
    "feed_forward.up": ("mlp.c_fc", "mlp.up_proj"),
    "feed_forward.gate": ("", "mlp.gate_proj"),
    "feed_forward.down": ("mlp.c_proj", "mlp.down_proj"),
}
_FUSED = ("attention.query", "attention.key", "attention.value")
_LEAF = re.compile(r"(?:blocks\.(\d+)\.)?(.+?)(\.weight|\.bias|)")
_MASKS_AND_TABLES = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class _Stored(NamedTuple):
    """Where one tensor lies in a file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, name: str, dtype: np.dtype) -> np.ndarray:
        if self.dtype not in _FLOATS:
            raise ValueError(f"The tensor {name!r} in {self.path} is quantised ({self.dtype}).")
        kind = np.dtype(_FLOATS[self.dtype])
        raw = np.fromfile(self.path, kind, math.prod(self.shape), offset=self.offset)
        tensor = raw.astype(dtype, copy=False).reshape(self.shape)
        if not np.isfinite(tensor).all():
            raise ValueError(f"The tensor {name!r} in {self.path} holds NaN or infinity.")
        return tensor


def read_decoder(folder: Path, config: DecoderConfig, dtype: np.dtype) -> Decoder:
    """The decoder stored in `folder`. A missing, misshapen or unused tensor is refused by name."""
    stored, gpt2 = _list_tensors(folder), config.family == "gpt2"
    unused = {name for name in stored if not name.endswith(_MASKS_AND_TABLES)}
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    rounded: list[str] = []

    def fill(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        name, module, flipped = _locate(config, path)
        name, fused = _short(name), gpt2 and module in _FUSED
        if name not in stored:
            raise ValueError(f"The checkpoint in {folder} has no tensor {name!r}.")
        # GPT-2 stores a block's matrices (in, out), with queries, keys and values side by side.
        shape = (leaf.shape[0] * (3 if fused else 1), *leaf.shape[1:])[:: -1 if flipped else 1]
        if stored[name].shape != shape:
            raise ValueError(
                f"The tensor {name!r} in {folder} has shape {stored[name].shape}, but config.json "
                f"implies {shape}."
            )
        unused.discard(name)
        tensor = stored[name].read(name, wide)
        if dtype != wide and leaf.ndim == 2:
            exact, tensor = tensor, tensor.astype(dtype)
            if not np.array_equal(exact, tensor.astype(wide)):
                rounded.append(name)
        tensor = tensor.T if flipped else tensor
        tensor = np.split(tensor, 3)[_FUSED.index(module)] if fused else tensor
        return jax.device_put(np.ascontiguousarray(tensor))

    embedding, head = _NAMES["embedding"][not gpt2], "lm_head.weight"
    if config.tied and head in stored:
        # A tied matrix may be stored under either name, or under both.
        first, second = stored.setdefault(embedding, stored[head]), stored[head]
        if not np.array_equal(first.read(embedding, wide), second.read(head, wide)):
            raise ValueError(
                f"config.json in {folder} ties the embeddings, but {head!r} differs from "
                f"{embedding!r}. Set tie_word_embeddings to false to use both."
            )
        unused.discard(head)
    skeleton = eqx.filter_eval_shape(lambda: Decoder(config, key=jax.random.key(0), dtype=dtype))
    decoder = jax.tree.map_with_path(fill, skeleton)
    if unused:
        raise ValueError(
            f"The checkpoint in {folder} has {len(unused)} tensor(s) that its config.json gives no "
            f"place to, such as {min(unused)!r}."
        )
    if rounded:
        warnings.warn(
            f"The weights in {folder} are finer than bfloat16 and were rounded to it. That makes "
            "another model, with other logits and its own fingerprint.",
            stacklevel=3,
        )
    return decoder


def checkpoint_tensors(decoder: Decoder) -> dict[str, np.ndarray]:
    """The weights under transformers' names and in its layout. It undoes `read_decoder`."""
    parts: dict[str, list[np.ndarray]] = {}
    for path, leaf in jax.tree.leaves_with_path(decoder):
        name, _, flipped = _locate(decoder.config, path)
        parts.setdefault(name, []).append(np.asarray(leaf).T if flipped else np.asarray(leaf))
    return {name: np.concatenate(own, -1) if own[1:] else own[0] for name, own in parts.items()}


def module_name(config: DecoderConfig, block: int | str | None, module: str) -> str:
    """The full name that transformers gives to one of our modules, in a block or outside."""
    gpt2 = config.family == "gpt2"
    body, blocks = ("transformer.", "h") if gpt2 else ("model.", "layers")
    prefix = "" if module == "head" else body if block is None else f"{body}{blocks}.{block}."
    return prefix + _NAMES[module][not gpt2]


def _locate(config: DecoderConfig, path: jax.tree_util.KeyPath) -> tuple[str, str, bool]:
    """A leaf's name in a checkpoint, our name for its module, and whether it is transposed."""
    block, module, suffix = _LEAF.fullmatch(path_name(path)).groups()  # type: ignore[union-attr]
    is_flipped = config.family == "gpt2" and block is not None
    return module_name(config, block, module) + suffix, module, is_flipped


def _short(name: str) -> str:
    """Without the prefix that only some writers add."""
    return name.removeprefix("transformer.").removeprefix("model.")


def _list_tensors(folder: Path) -> dict[str, _Stored]:
    """Each tensor, by its short name."""
    stored = {}
    for path in _list_files(folder):
        if not path.is_file():
            raise FileNotFoundError(f"The checkpoint's shard {path} is missing.")
        try:
            # The library only validates the layout here, because its reader lacks 8-bit floats.
            safetensors.safe_open(path, framework="np")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error}).") from None
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start = 8 + size + entry["data_offsets"][0]
            stored[_short(name)] = _Stored(path, entry["dtype"], tuple(entry["shape"]), start)
    return stored


def _list_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if not shards:
        raise FileNotFoundError(
            f"{folder} has neither model.safetensors nor model.safetensors.index.json. Only "
            "safetensors weights are read; convert .bin or .gguf files first."
        )
    return [folder / name for name in sorted(set(shards.values()))]
