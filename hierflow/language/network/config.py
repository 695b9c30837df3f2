"""The shape and the options of a decoder."""

import dataclasses
from typing import Literal

from ..._core.checks import check_choice, check_count, check_positive

ACTIVATIONS = ("gelu_tanh", "gelu", "relu", "silu")


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """Everything about a decoder but its weights. A `None` takes the family's usual value.

    Attributes:
        vocabulary: Number of tokens.
        width: Channels of the residual stream.
        blocks: Number of blocks.
        heads: Query heads in a block.
        context: The longest sequence, in tokens.
        family: `"gpt2"` has learned positions, layer norm and a plain feed-forward layer.
            `"llama"` has rotary positions, RMS norm and a gated one.
        key_value_heads: Key and value heads, a divisor of `heads` (default `heads`).
        head_size: Channels of one head (default `width / heads`).
        hidden_size: Channels of the feed-forward layer (default `4 * width`).
        activation: `"gelu_tanh"` (GPT-2's default), `"gelu"`, `"relu"` or `"silu"` (Llama's).
        tied: Whether the output head is the embedding matrix.
        norm_epsilon: Added to the variance in each norm.
        projection_bias: Whether queries, keys and values have biases (default: in GPT-2).
        output_bias: Whether the attention output has one (default: in GPT-2).
        hidden_bias: Whether the feed-forward layers have them (default: in GPT-2).
        head_norm: Whether each head's queries and keys pass through a norm, as in Qwen3.
        window: How many tokens a query sees, itself included (default all).
        full_blocks: The blocks that see all tokens in spite of a `window`.
        rotary_base: The base of the rotary frequencies.
        rotary_stretch: The factor by which rotary wavelengths are lengthened.
        rotary_band: Wavelengths `(short, long)` between which the stretch fades in, as in
            Llama 3. By default all wavelengths are stretched.
    """

    vocabulary: int
    width: int
    blocks: int
    heads: int
    context: int = 1024
    _: dataclasses.KW_ONLY
    family: Literal["gpt2", "llama"] = "gpt2"
    key_value_heads: int | None = None
    head_size: int | None = None
    hidden_size: int | None = None
    activation: str | None = None
    tied: bool = True
    norm_epsilon: float = 1e-5
    projection_bias: bool | None = None
    output_bias: bool | None = None
    hidden_bias: bool | None = None
    head_norm: bool = False
    window: int | None = None
    full_blocks: tuple[int, ...] = ()
    rotary_base: float = 10_000.0
    rotary_stretch: float = 1.0
    rotary_band: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        check_choice("family", self.family, ("gpt2", "llama"))
        for name in ("vocabulary", "width", "blocks", "heads", "context"):
            check_count(name, getattr(self, name))
        if self.head_size is None and self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        gpt2 = self.family == "gpt2"
        usual = {
            "key_value_heads": self.heads,
            "head_size": self.width // self.heads,
            "hidden_size": 4 * self.width,
            "activation": "gelu_tanh" if gpt2 else "silu",
            "projection_bias": gpt2,
            "output_bias": gpt2,
            "hidden_bias": gpt2,
        }
        for name, value in usual.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_count("hidden_size", self.hidden_size)
        if self.heads % check_count("key_value_heads", self.key_value_heads):
            raise ValueError(
                f"heads ({self.heads}) must be a multiple of key_value_heads "
                f"({self.key_value_heads})."
            )
        if check_count("head_size", self.head_size) % 2 and not gpt2:
            raise ValueError(f"Rotary positions need an even head_size, not {self.head_size}.")
        if self.window is not None:
            check_count("window", self.window)
        for block in self.full_blocks:
            check_choice("full_blocks", block, range(self.blocks))
        for name in ("norm_epsilon", "rotary_base", "rotary_stretch"):
            check_positive(name, getattr(self, name))
