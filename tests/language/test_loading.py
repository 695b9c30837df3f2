"""Checkpoints give transformers' logits, and what is not supported is refused by name."""

import json
import sys

import equinox as eqx
import huggingface_hub.constants
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.language.helpers import SETTINGS, TOKENS, weights, write_checkpoint


@pytest.mark.parametrize("kind", SETTINGS)
def test_gated_logits_match_transformers(kind, tmp_path, tiny_reference, gates):
    model = hf.language.load(write_checkpoint(tmp_path, kind), dtype="float64")
    logits = np.asarray(model.logits(TOKENS, gates))
    # transformers keeps Llama's norms and rotary tables in float32.
    np.testing.assert_allclose(logits[:, :3].ravel(), tiny_reference["logits"][kind], atol=2e-6)


@pytest.mark.parametrize("x64", [True, False])
def test_float32_is_the_default_and_detaching_restores_the_logits(
    x64, folders, gpt2, tiny_reference
):
    exact = np.asarray(gpt2.logits(TOKENS))
    with jax.enable_x64(x64):
        model = hf.language.load(folders["gpt2"])
        before = np.asarray(model.logits(TOKENS))
        gated = np.asarray(model.logits(TOKENS, hf.Controller(*zip(*tiny_reference["gates"]))))
        np.testing.assert_array_equal(model.logits(TOKENS), before)
    assert before.dtype == gated.dtype == np.float32
    np.testing.assert_allclose(before, exact, atol=1e-5)
    assert np.abs(gated - before).max() > 0.01


@pytest.mark.parametrize(
    "stored", [np.float64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
)
def test_any_float_type_and_sharding_give_the_same_model(stored, tmp_path, llama):
    tensors = {name: w.astype(stored) for name, w in weights(SETTINGS["llama"]).items()}
    model = hf.language.load(write_checkpoint(tmp_path, "llama", tensors=tensors, shards=3))
    assert model.decoder.embedding.dtype == np.float32
    assert model.fingerprint == llama.fingerprint


def test_bfloat16_matrices_compute_in_float32(folders, gates, tmp_path):
    narrow, wide = (hf.language.load(folders["llama"], dtype=d) for d in ("bfloat16", "float32"))
    assert narrow.decoder.blocks[0].attention.key.weight.dtype == jnp.bfloat16
    assert narrow.fingerprint == wide.fingerprint
    batch = hf.language.pack(wide, [("12+", "345")])[0]
    loss = lambda values, m: hf.language.completion_loss(m, batch, gates.with_values(values))
    found, expected = (jax.jit(jax.value_and_grad(loss))(gates.values, m) for m in (narrow, wide))
    assert found[0].dtype == np.float32
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-4)
    finer = {name: w * 1.001 for name, w in weights(SETTINGS["gpt2"]).items()}
    with pytest.warns(UserWarning, match="rounded"):
        hf.language.load(write_checkpoint(tmp_path, tensors=finer), dtype="bfloat16")


def test_names_without_a_prefix_masks_and_a_stored_tied_head_are_read(tmp_path, gpt2):
    tensors = {n.removeprefix("transformer."): w for n, w in weights(SETTINGS["gpt2"]).items()}
    tensors |= {"lm_head.weight": tensors["wte.weight"], "h.0.attn.bias": np.ones((2, 2), bool)}
    model = hf.language.load(write_checkpoint(tmp_path, tensors=tensors))
    assert model.fingerprint == gpt2.fingerprint


def test_identity_follows_the_weights_and_the_config(tmp_path, gpt2, gates):
    changed = eqx.tree_at(lambda m: m.decoder.norm.bias, gpt2, replace_fn=lambda bias: bias + 1)
    other = hf.language.load(write_checkpoint(tmp_path, layer_norm_epsilon=1e-3))
    tied = gates.for_model(gpt2)
    for model in (changed, other):
        with pytest.raises(ValueError, match="another model"):
            model.logits(TOKENS, tied)


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ("gpt2", {"model_type": "bert"}, "model_type = 'bert'"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "ForTokenClassification"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"activation_function": "mish"}, "activation_function = 'mish'"),
        ("gpt2", {"n_head": 3}, "multiple of heads"),
        ("gpt2", {"n_embd": None}, "'n_embd' is missing"),
        ("gpt2", {"n_layer": 3}, "no tensor 'h.2"),
        ("gpt2", {"n_layer": 1}, "no place to, such as 'h.1"),
        ("gpt2", {"n_positions": 32}, r"'wpe.weight'.*\(64, 16\).*\(32, 16\)"),
        ("gpt2_untied", {"tie_word_embeddings": True}, "'lm_head.weight' differs"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling.*'yarn'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(kind, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf.language.load(write_checkpoint(tmp_path, kind, **changes))


def test_an_unknown_option_can_be_waived(tmp_path, gpt2):
    folder = write_checkpoint(tmp_path, lab_notebook="page 3")
    with pytest.raises(ValueError, match="--ignore lab_notebook"):
        hf.language.load(folder)
    assert hf.language.load(folder, ignore=["lab_notebook"]).fingerprint == gpt2.fingerprint


@pytest.mark.parametrize("value, message", [(np.int8(1), "quantised"), (np.nan, "NaN")])
def test_unusable_tensors_are_named(value, message, tmp_path):
    tensors = weights(SETTINGS["gpt2"]) | {"transformer.ln_f.bias": np.full(16, value)}
    with pytest.raises(ValueError, match=f"ln_f.bias.*{message}"):
        hf.language.load(write_checkpoint(tmp_path, tensors=tensors))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model folder"):
        hf.language.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="no config.json"):
        hf.language.load(tmp_path)
    shard = write_checkpoint(tmp_path, shards=2) / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match="model-1.safetensors is truncated"):
        hf.language.load(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match="model-1.safetensors is missing"):
        hf.language.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match="Only safetensors"):
        hf.language.load(tmp_path)


def test_offline_mode_with_an_empty_cache_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="cache"):
        hf.language.load("distilbert/distilgpt2")


def test_a_folder_needs_no_extra_until_text_is_used(folders, llama, monkeypatch):
    for module in ("huggingface_hub", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    model = hf.language.load(folders["llama"])
    assert model.fingerprint == llama.fingerprint
    for call, package in [
        (lambda: hf.language.load("some/model"), "huggingface_hub"),
        (lambda: model.tokenizer.encode("a"), "transformers"),
        (lambda: model.tokenizer.render([]), "transformers"),
    ]:
        with pytest.raises(ImportError, match=f"package {package}.*pip install"):
            call()


def test_the_two_file_tokenizer_is_read_and_a_missing_one_is_named(tmp_path, gpt2):
    definition = write_checkpoint(tmp_path) / "tokenizer.json"
    pairs = json.loads(definition.read_text())["model"]
    definition.unlink()
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        hf.language.load(tmp_path).tokenizer.encode("a")
    (tmp_path / "vocab.json").write_text(json.dumps(pairs["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *pairs["merges"]]), "utf-8")
    tokenizer, text = hf.language.load(tmp_path).tokenizer, "a cab, é an"
    assert tokenizer.encode(text) == gpt2.tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "tokens, controller, message",
    [
        ([], None, "non-empty"),
        ("text", None, "tokenizer.encode"),
        ([[1, 2]], None, "one non-empty sequence"),
        ([1, 264], None, "Token 264 is outside"),
        ([-1], None, "Token -1 is outside"),
        ([1] * 65, None, "context is 64"),
        ([1], ([2], [0]), "no site 2"),
        ([1], ([1], [16]), "Channel 16 is out of range"),
    ],
)
def test_bad_tokens_and_gates_are_refused(tokens, controller, message, gpt2):
    with pytest.raises(ValueError, match=message):
        gpt2.logits(tokens, controller and hf.Controller(*controller))
