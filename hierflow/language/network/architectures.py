"""From a checkpoint's `config.json` to a `DecoderConfig`. Every option is used or refused."""

from collections.abc import Collection, Mapping
from typing import Any

from .config import DecoderConfig

_CLASSES = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Model"),
    "llama": ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"),
    "mistral": ("MistralForCausalLM", "MistralModel"),
    "ministral": ("MinistralForCausalLM", "MinistralModel"),
    "qwen2": ("Qwen2ForCausalLM", "Qwen2Model"),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Model"),
}
_ACTIVATIONS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_ACTIVATIONS |= {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}

# Options that change the logits, with the one value that the decoders implement.
_FIXED = {
    "add_cross_attention": False,
    "attention_bias": False,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_encoder_decoder": False,
    "use_mrope": False,
    "use_sliding_window": False,
}

# Options that cannot change the logits: bookkeeping, training, other heads, sampling defaults,
# and orders of summation.
_INERT_PREFIXES = ("_", "summary_", "output_", "transformers", "unsloth_")
_INERT_SUFFIXES = ("_token_id", "_pdrop", "_dropout", "dtype")
_INERT = """
    attn_implementation bad_words_ids begin_suppress_tokens chunk_size_feed_forward
    diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size finetuning_task
    gradient_checkpointing id2label initializer_range is_decoder is_llama_config label2id
    length_penalty max_length max_window_layers min_length n_ctx n_special no_repeat_ngram_size
    num_beam_groups num_beams num_labels num_return_sequences predict_special_tokens prefix
    pretraining_tp problem_type remove_invalid_values reorder_and_upcast_attn repetition_penalty
    return_dict return_dict_in_generate suppress_tokens task_specific_params temperature
    tf_legacy_loss tokenizer_class top_k top_p torchscript typical_p use_bfloat16 use_cache
"""


class _Options(dict[str, Any]):
    """The options that have not been read yet."""

    def take(self, name: str, default: Any = ...) -> Any:
        value = self.pop(name, None)
        if value is None and default is ...:
            raise ValueError(f"the option {name!r} is missing")
        return default if value is None else value

    def activation(self, name: str, default: str) -> str:
        return _ACTIVATIONS[_supported(name, self.take(name, default), _ACTIVATIONS)]


def translate(settings: Mapping[str, Any], ignore: Collection[str] = ()) -> DecoderConfig:
    """The decoder that `settings` describes, leaving out the options named in `ignore`."""
    options = _Options({name: value for name, value in settings.items() if name not in ignore})
    kind = _supported("model_type", options.take("model_type"), _CLASSES)
    for name in options.take("architectures", ()):
        _supported("architectures", name, _CLASSES[kind])
    config = _gpt2(options) if kind == "gpt2" else _llama(options, kind)
    for name, value in options.items():
        inert = name.startswith(_INERT_PREFIXES) or name.endswith(_INERT_SUFFIXES)
        if value is None or inert or name in _INERT.split():
            continue
        if name not in _FIXED:
            raise ValueError(
                f"the option {name!r} is not supported. If it has no effect on the logits, pass "
                f"ignore=[{name!r}] (on the command line, --ignore {name})"
            )
        _supported(name, value, [_FIXED[name]])
    return config


def _gpt2(options: _Options) -> DecoderConfig:
    return DecoderConfig(
        options.take("vocab_size"),
        options.take("n_embd"),
        options.take("n_layer"),
        options.take("n_head"),
        options.take("n_positions", 1024),
        hidden_size=options.take("n_inner", None),
        activation=options.activation("activation_function", "gelu_new"),
        tied=bool(options.take("tie_word_embeddings", True)),
        norm_epsilon=options.take("layer_norm_epsilon", 1e-5),
    )


def _llama(options: _Options, kind: str) -> DecoderConfig:
    """Llama, and the models that differ from it by a window, biases or a norm on each head."""
    blocks = options.take("num_hidden_layers")
    window, full_blocks = _windows(options, kind, blocks)
    bias = kind in ("llama", "qwen3") and bool(options.take("attention_bias", False))
    return DecoderConfig(
        options.take("vocab_size"),
        options.take("hidden_size"),
        blocks,
        options.take("num_attention_heads"),
        options.take("max_position_embeddings", 2048),
        family="llama",
        key_value_heads=options.take("num_key_value_heads", None),
        head_size=options.take("head_dim", 128 if kind == "qwen3" else None),
        hidden_size=options.take("intermediate_size"),
        activation=options.activation("hidden_act", "silu"),
        tied=bool(options.take("tie_word_embeddings", False)),
        norm_epsilon=options.take("rms_norm_eps", 1e-6),
        projection_bias=bias or kind == "qwen2",
        output_bias=bias,
        hidden_bias=bool(options.take("mlp_bias", False)),
        head_norm=kind == "qwen3",
        window=window,
        full_blocks=full_blocks,
        **_rotary(options),
    )


def _windows(options: _Options, kind: str, blocks: int) -> tuple[int | None, tuple[int, ...]]:
    """The attention window, and the blocks that `layer_types` frees from it."""
    slides = kind in ("mistral", "ministral")
    known = ["full_attention", "sliding_attention"] if slides else ["full_attention"]
    layers = options.take("layer_types", ())
    for layer in layers:
        _supported("layer_types", layer, known)
    if layers and len(layers) != blocks:
        raise ValueError(f"layer_types has {len(layers)} entries for {blocks} layers")
    # Mistral tells a missing window (4,096) from a null one. Qwen's needs `use_sliding_window`.
    window = None if kind == "llama" else options.pop("sliding_window", 4096)
    full = tuple(i for i, layer in enumerate(layers) if layer == "full_attention")
    return (window, full) if slides and window is not None and len(full) < blocks else (None, ())


def _rotary(options: _Options) -> dict[str, Any]:
    name = "rope_scaling" if options.get("rope_scaling") else "rope_parameters"
    rope = _Options({**options.take("rope_parameters", {}), **options.take("rope_scaling", {})})
    kind = rope.take("rope_type", rope.take("type", "default"))
    _supported(f"{name}.rope_type", kind, ("default", "linear", "llama3"))
    base = rope.take("rope_theta", options.take("rope_theta", 10_000))
    fields: dict[str, Any] = {"rotary_base": float(base)}
    if kind != "default":
        fields["rotary_stretch"] = float(rope.take("factor"))
    if kind == "llama3":
        trained = rope.take("original_max_position_embeddings")
        fields["rotary_band"] = tuple(
            trained / rope.take(f"{end}_freq_factor") for end in ("high", "low")
        )
    for left, value in rope.items():
        if value not in (None, _FIXED.get(left)):
            raise ValueError(f"the option '{name}.{left}' is not supported")
    return fields


def _supported(name: str, value: Any, choices: Collection[object]) -> Any:
    """`value`, which must be among the `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} = {value!r} is not supported (supported: {listed})")
    return value
