"""Exports hold the gated model. `tests/benchmarks/language_export.py` loads them in PyTorch."""

import json

import numpy as np
import pytest
import safetensors.numpy

import hierflow as hf
from hierflow.language import export_merged, export_peft
from hierflow.language.gating.ntkmirror import from_state, to_state
from tests.language.helpers import SETTINGS, TOKENS, weights, write_checkpoint


def everywhere(model, sites):
    """A gate of a random size on every channel of these sites."""
    gates = [(site, i) for site, width in model.sites(sites).items() for i in range(width)]
    values = np.random.default_rng(0).uniform(-0.3, 0.3, len(gates))
    return hf.Controller(*zip(*gates), values, box=0.3)


@pytest.mark.parametrize("kind", ["gpt2", "llama3"])
def test_a_merged_folder_gives_the_gated_logits(kind, tmp_path):
    source = write_checkpoint(tmp_path / "base", kind, torch_dtype="bfloat16")
    model = hf.language.load(source, dtype="float64")
    gates = everywhere(model, ["attention.*", "feed_forward.*", "head.input"])
    export_merged(model, gates, tmp_path / "merged")
    merged = hf.language.load(tmp_path / "merged", dtype="float64")
    expected = model.logits(TOKENS, gates)
    np.testing.assert_allclose(merged.logits(TOKENS), expected, atol=1e-5)
    np.testing.assert_allclose(hf.language.fold(model, gates).logits(TOKENS), expected, atol=1e-12)
    assert np.abs(expected - model.logits(TOKENS)).max() > 0.1
    stored = safetensors.numpy.load_file(tmp_path / "merged/model.safetensors")
    assert stored.keys() == weights(SETTINGS[kind]).keys() and merged.tokenizer == model.tokenizer
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "float32"


@pytest.mark.parametrize(
    "kind, sites",
    [
        ("gpt2", ["attention.value", "attention.output", "feed_forward.down.input"]),
        ("llama3", ["attention.key.input", "feed_forward.gate", "head.input"]),
    ],
)
def test_an_adapter_applied_by_the_rule_of_ia3_gives_the_gated_logits(kind, sites, tmp_path):
    model = hf.language.load(write_checkpoint(tmp_path / "base", kind), dtype="float64")
    export_peft(model, gates := everywhere(model, sites), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    vectors = safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors")
    tensors = weights(SETTINGS[kind])
    for name in config["target_modules"]:
        vector = vectors.pop(f"base_model.model.{name}.ia3_l")
        tensors[f"{name}.weight"] *= vector.T if config["fan_in_fan_out"] else vector
        if name not in config["feedforward_modules"]:
            tensors[f"{name}.bias"] *= vector[:, 0]
    folder = write_checkpoint(tmp_path / "applied", kind, tensors=tensors)
    applied = hf.language.load(folder, dtype="float64")
    np.testing.assert_allclose(applied.logits(TOKENS), model.logits(TOKENS, gates), atol=1e-5)
    assert not vectors


@pytest.mark.parametrize(
    "export, sites, message",
    [
        (export_merged, ["foldable", 1], "residual stream .*site 1.* next norm"),
        (export_peft, "0.input", "residual stream"),
        (export_peft, "feed_forward.up*", "both its input and its output"),
        (export_peft, "attention.key.input", "share the input of transformer.h.0.attn.c_attn"),
        (export_peft, "head.input", "head is tied"),
        (hf.language.export_ntkmirror, "foldable", "'merged' and 'peft'"),
        (hf.language.export_ntkmirror, [0, "1.input"], "outputs or on their inputs"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(export, sites, message, gpt2, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(gpt2, everywhere(gpt2, sites), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export", [export_merged, export_peft, hf.language.export_ntkmirror])
def test_an_export_replaces_nothing_and_refuses_another_model(export, gpt2, llama, tmp_path):
    gates = everywhere(gpt2, "foldable")
    with pytest.raises(FileExistsError, match="replaces nothing"):
        export(gpt2, gates, tmp_path)
    with pytest.raises(ValueError, match="another model"):
        export(gpt2, gates.for_model(llama), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_rerun_clears_what_a_killed_export_left(gpt2, tmp_path):
    (tmp_path / ".out.partial/export").mkdir(parents=True)
    (tmp_path / ".out.lock").touch()
    export_peft(gpt2, everywhere(gpt2, "foldable"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "sites, hook", [([0, 1], "layer_output"), (["0.input", "1.input"], "layer_input")]
)
@pytest.mark.parametrize("values", [[0.05, -0.02], [-0.4, 0.01]])
def test_ntkmirror_holds_gates_on_the_box_and_beyond_it(sites, hook, values, llama):
    state = to_state(llama, hf.Controller(sites, [3, 15], values))
    assert (state["hook_site"], state["layer_path"]) == (hook, "model.layers")
    assert state["layer_indices"].tolist() == [0, 1] and np.isfinite(state["raw"]).all()
    np.testing.assert_allclose(state["max_log_gate"] * np.tanh(state["raw"]), values, rtol=1e-6)
    back = from_state(state)
    assert (list(back.sites), back.channels.tolist()) == (sites, [3, 15])
    np.testing.assert_allclose(back.values, values, rtol=1e-6)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"schema_version": 3}, "schema_version"),
        ({"hook_site": "mlp"}, "hook_site"),
        ({"raw": [np.nan]}, "raw"),
        ({"layer_indices": [2]}, "Site 2 is unknown"),
        ({"channel_indices": [16]}, "out of range"),
    ],
)
def test_a_bad_ntkmirror_dictionary_is_refused(change, message, gpt2):
    with pytest.raises(ValueError, match=message):
        from_state(to_state(gpt2, hf.Controller([0], [3], [0.01])) | change)


def test_an_ntkmirror_file_survives_a_round_trip_and_others_are_refused(gpt2, tmp_path):
    torch, gates = pytest.importorskip("torch"), everywhere(gpt2, "residual")
    hf.language.export_ntkmirror(gpt2, gates, file := tmp_path / "gates.pt")
    np.testing.assert_allclose(hf.language.import_ntkmirror(file).values, gates.values, rtol=1e-6)
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(ValueError, match="is damaged"):
        hf.language.import_ntkmirror(file)
    torch.save({"weight": torch.ones(2)}, file)
    with pytest.raises(ValueError, match="it has no 'layer_indices'"):
        hf.language.import_ntkmirror(file)
