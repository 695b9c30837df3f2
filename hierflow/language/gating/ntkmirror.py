"""Gates on the residual stream, to and from the files of ntkmirror.

There a gate multiplies its channel by `exp(max_log_gate * tanh(raw))`. The file is a `torch.save`
dictionary, so reading and writing it needs PyTorch.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.checks import check_choice, check_count, check_finite
from ...control import Controller
from ...control.gates.controller import Origin
from ..network.hub import import_extra
from ..network.model import LanguageModel, check_controller
from ..network.sites import split_site
from .export import new_path

_SCHEMA = 2
# ntkmirror's names for the two places of gates, and ours.
_HOOKS = {"layer_output": "residual", "layer_input": "input"}
_ARRAYS = ("layer_indices", "channel_indices", "raw")
_MOST_LAYERS = 10_000
# A gate on the box would need an infinite `raw`. In float32, tanh of this is exactly one.
_LARGEST_RAW = 10.0


def export_ntkmirror(
    model: LanguageModel, controller: Controller, path: str | os.PathLike[str]
) -> None:
    """Write gates on the blocks' outputs, or on their inputs, as a new ntkmirror file."""
    with new_path(path) as scratch:
        state = to_state(model, controller)
        torch = import_extra("torch", "An ntkmirror file", "ntkmirror")
        torch.save(state | {name: torch.from_numpy(state[name]) for name in _ARRAYS}, scratch)


def import_ntkmirror(path: str | os.PathLike[str]) -> Controller:
    """Read an ntkmirror file. It has the model's name but no fingerprint, so it is tied to none."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no ntkmirror file at {file}.")
    torch = import_extra("torch", "An ntkmirror file", "ntkmirror")
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch raises many kinds, and advises an unsafe load.
        kind = type(error).__name__
        raise ValueError(f"{file} is damaged, or is not an ntkmirror file ({kind}).") from None
    if not isinstance(state, Mapping):
        raise ValueError(f"{file} is not an ntkmirror controller: it holds no dictionary.")
    lists = {name: state[name].tolist() for name in _ARRAYS if torch.is_tensor(state.get(name))}
    try:
        return from_state({**state, **lists})
    except (TypeError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"{file} is not a usable ntkmirror controller: {cause}.") from None


def to_state(model: LanguageModel, controller: Controller) -> dict[str, Any]:
    """ntkmirror's dictionary, with NumPy arrays for its tensors."""
    check_controller(model, controller)
    sites = controller.sites
    hooks = [name for name, ours in _HOOKS.items() if set(sites) <= set(model.sites(ours))]
    if not hooks:
        raise ValueError(
            "ntkmirror holds gates on the blocks' outputs or on their inputs, and no others. "
            "Gates on linear layers go to the formats 'merged' and 'peft'."
        )
    values = np.asarray(controller.values, float)
    largest = np.abs(values).max(initial=0)
    # Rounding may leave a clipped gate just outside. A sum of controllers can be far outside.
    box = controller.box if largest <= controller.box * (1 + 1e-6) else float(largest)
    limit = np.tanh(_LARGEST_RAW)
    source = model.source
    return {
        "schema_version": _SCHEMA,
        "layer_path": "transformer.h" if model.config.family == "gpt2" else "model.layers",
        "n_layers": model.config.blocks,
        "hidden_size": model.config.width,
        "layer_indices": np.array([split_site(site)[0] for site in sites], np.int64),
        "channel_indices": np.array(controller.channels, np.int64),
        "raw": np.arctanh(np.clip(values / box, -limit, limit)).astype(np.float32),
        "max_log_gate": box,
        "hook_site": hooks[0],
        "model_name": source and source.name,
        "model_revision": source and source.revision,
    }


def from_state(state: Mapping[str, Any]) -> Controller:
    """The controller in ntkmirror's dictionary."""
    for needed in (*_ARRAYS, "max_log_gate", "n_layers", "hidden_size"):
        if needed not in state:
            raise ValueError(f"it has no {needed!r}")
    check_choice("schema_version", state.get("schema_version", 1), range(1, _SCHEMA + 1))
    check_choice("hook_site", hook := state.get("hook_site", "layer_output"), _HOOKS)
    if check_count("n_layers", state["n_layers"]) > _MOST_LAYERS:
        raise ValueError(f"it claims {state['n_layers']} layers")
    check_finite("raw", raw := np.asarray(state["raw"], float))

    def site(layer: int) -> int | str:
        return layer if hook == "layer_output" else f"{layer}.input"

    width, name = check_count("hidden_size", state["hidden_size"]), state.get("model_name")
    return Controller(
        [site(layer) for layer in state["layer_indices"]],
        state["channel_indices"],
        (state["max_log_gate"] * np.tanh(raw)).astype(np.float32),
        box=state["max_log_gate"],
        widths={site(layer): width for layer in range(state["n_layers"])},
        origin=Origin(None if name is None else str(name)),
    )
