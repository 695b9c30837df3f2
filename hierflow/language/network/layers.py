"""The parts of a decoder block. Each acts on all the tokens of one sequence at once."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .config import DecoderConfig

INITIAL_SCALE = 0.02

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class KeysAndValues(NamedTuple):
    """One block's cache. Slot `t` belongs to the token at position `t`."""

    keys: Float[Array, "slots heads head_size"]
    values: Float[Array, "slots heads head_size"]


class Geometry(NamedTuple):
    """Where the tokens stand, and which keys each may see. Blocks share it.

    Short packed sequences are attended to in bands, which keeps the cost linear in the row.
    """

    positions: Int[Array, " tokens"]
    visible: Bool[Array, "bands queries keys"]
    angles: Float[Array, "tokens half_head"] | None


def geometries(
    config: DecoderConfig, positions: Array, longest: int | None, slots: int | None, dtype: Any
) -> list[Geometry]:
    """Each block's view of the tokens, or of a cache with this many `slots`."""
    if slots is None:
        bands = 1 if longest is None else max(len(positions) // longest, 1)
        order = jnp.arange(len(positions) + -len(positions) % bands)
        distance = _in_bands(order, bands)[:, :, None] - _in_wide_bands(order, bands)[:, None]
    else:
        bands, distance = 1, positions[None, :, None] - jnp.arange(slots)
    visible = (distance >= 0) & (distance <= _in_bands(positions, bands)[:, :, None])
    angles = None if config.family == "gpt2" else _rotary_angles(config, positions, dtype)
    full = windowed = Geometry(positions, visible, angles)
    if config.window is not None:
        windowed = full._replace(visible=visible & (distance < config.window))
    return [full if block in config.full_blocks else windowed for block in range(config.blocks)]


def _in_bands(x: Array, bands: int) -> Array:
    """Axis 0 as `bands` equal runs, padded with zeros."""
    padded = jnp.pad(x, [(0, -len(x) % bands)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(bands, -1, *x.shape[1:])


def _in_wide_bands(x: Array, bands: int) -> Array:
    """Each band after the one before it, which holds all else that its tokens can see."""
    own = _in_bands(x, bands)
    return own if bands == 1 else jnp.concatenate([jnp.roll(own, 1, axis=0), own], axis=1)


def _rotary_angles(config: DecoderConfig, positions: Array, dtype: DTypeLike) -> Array:
    """Position times frequency, with frequencies `base^(-2i / head_size)` before any stretch."""
    size = cast(int, config.head_size)
    frequencies = config.rotary_base ** -(np.arange(0, size, 2) / size)
    unstretched = np.zeros_like(frequencies)
    if config.rotary_band is not None:
        fast, slow = (2 * np.pi / wavelength for wavelength in config.rotary_band)
        unstretched = np.clip((frequencies - slow) / (fast - slow), 0, 1)
    frequencies = frequencies * (unstretched + (1 - unstretched) / config.rotary_stretch)
    wide = jnp.promote_types(dtype, jnp.float32)
    return positions[:, None].astype(wide) * frequencies.astype(wide)


def _rotate(x: Float[Array, "tokens heads head_size"], angles: Array | None) -> Array:
    if angles is None:
        return x
    cos, sin = (wave(angles)[:, None].astype(x.dtype) for wave in (jnp.cos, jnp.sin))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activate(name: str | None, x: Array) -> Array:
    return _ACTIVATIONS[name](x)


@_activate.defjvp
def _activate_jvp(
    name: str | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # A linearisation then stores one slope per entry, not each intermediate of the formula.
    value, slope = jax.jvp(_ACTIVATIONS[name], primals, (jnp.ones_like(primals[0]),))
    return value, slope * tangents[0]


def _product(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight)


def _widened_after(x: Array, weight: Array) -> Array:
    """`weight` in the type of `x`, in a form that cannot be computed before `x` is."""
    return weight.astype(x.dtype) * (1 + 0 * jax.lax.stop_gradient(x).ravel()[0])


def _narrow_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, _widened_after(x, weight)), (x, weight)


def _narrow_backward(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, weight = saved
    in_weight = jnp.tensordot(slope, x, [tuple(range(x.ndim - 1))] * 2).astype(weight.dtype)
    return jnp.matmul(slope, _widened_after(slope, weight), precision="highest"), in_weight


# In a backward pass XLA would widen all the bfloat16 matrices at the start, and hold them. This
# rule widens each when it is needed.
_narrow_product = jax.custom_vjp(_product)
_narrow_product.defvjp(_narrow_forward, _narrow_backward)


class Linear(eqx.Module):
    """`x W^T + b` on the last axis. The weight is stored (out, in), as elsewhere in Equinox."""

    weight: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"] | None

    def __init__(
        self,
        shape: tuple[int, int],
        bias: bool | None,
        key: Array,
        dtype: DTypeLike,
        scale: float = 1,
    ):
        self.weight = scale * INITIAL_SCALE * jax.random.normal(key, shape, dtype)
        self.bias = jnp.zeros(shape[0], dtype) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        is_narrow = self.weight.dtype.itemsize < x.dtype.itemsize == 4
        y = (_narrow_product if is_narrow else _product)(x, self.weight)
        return y if self.bias is None else y + self.bias


class Norm(eqx.Module):
    """Layer norm in GPT-2; RMS norm, which neither centres nor shifts, in Llama."""

    weight: Float[Array, " channels"]
    bias: Float[Array, " channels"] | None
    epsilon: float = eqx.field(static=True)

    def __init__(self, config: DecoderConfig, channels: int, dtype: DTypeLike):
        self.weight = jnp.ones(channels, dtype)
        self.bias = jnp.zeros(channels, dtype) if config.family == "gpt2" else None
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.bias is not None:
            y = y - y.mean(-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.epsilon)
        y = y.astype(x.dtype) * self.weight
        return y if self.bias is None else y + self.bias


class Attention(eqx.Module):
    """Causal attention, in which a group of query heads may share one key and value head."""

    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    head_size: int = eqx.field(static=True)

    def __init__(self, config: DecoderConfig, key: PRNGKeyArray, dtype: DTypeLike):
        keys, width = jax.random.split(key, 4), config.width
        self.head_size = size = cast(int, config.head_size)
        queries, shared = config.heads * size, cast(int, config.key_value_heads) * size
        self.query = Linear((queries, width), config.projection_bias, keys[0], dtype)
        self.key = Linear((shared, width), config.projection_bias, keys[1], dtype)
        self.value = Linear((shared, width), config.projection_bias, keys[2], dtype)
        scale = _residual_scale(config)
        self.output = Linear((width, queries), config.output_bias, keys[3], dtype, scale)
        self.query_norm = Norm(config, size, dtype) if config.head_norm else None
        self.key_norm = Norm(config, size, dtype) if config.head_norm else None

    def __call__(
        self, x: Array, geometry: Geometry, cache: KeysAndValues | None, wanted: Array | slice
    ) -> tuple[Array, KeysAndValues | None]:
        """The output at the tokens `wanted`, and the cache with all of `x` written into it."""
        queries = self._heads(self.query(x), self.query_norm)
        keys = self._heads(self.key(x), self.key_norm)
        values = self._heads(self.value(x), None)
        queries, keys = _rotate(queries, geometry.angles), _rotate(keys, geometry.angles)
        if cache is not None:
            write, start = jax.lax.dynamic_update_slice_in_dim, geometry.positions[0]
            keys, values = write(cache.keys, keys, start, 0), write(cache.values, values, start, 0)
            cache = KeysAndValues(keys, values)
        bands, size = len(geometry.visible), self.head_size
        grouped = queries.reshape(len(x), keys.shape[1], -1, size) / math.sqrt(size)
        grouped = _in_bands(grouped, bands)
        keys, values = _in_wide_bands(keys, bands), _in_wide_bands(values, bands)
        scores = jnp.einsum("bqhgc,bkhc->bhgqk", grouped, keys)
        scores = scores.astype(jnp.promote_types(x.dtype, jnp.float32))
        weights = jax.nn.softmax(jnp.where(geometry.visible[:, None, None], scores, -jnp.inf))
        mixed = jnp.einsum("bhgqk,bkhc->bqhgc", weights.astype(x.dtype), values)
        mixed = mixed.reshape(-1, queries[0].size)[: len(x)][wanted]
        return self.output(mixed), cache

    def _heads(self, x: Array, norm: Norm | None) -> Array:
        heads = x.reshape(len(x), -1, self.head_size)
        return heads if norm is None else norm(heads)


class FeedForward(eqx.Module):
    """`down(f(up(x)))` in GPT-2, and `down(f(gate(x)) * up(x))` in Llama."""

    up: Linear
    gate: Linear | None
    down: Linear
    activation: str | None = eqx.field(static=True)

    def __init__(self, config: DecoderConfig, key: PRNGKeyArray, dtype: DTypeLike):
        keys, bias = jax.random.split(key, 3), config.hidden_bias
        shape = (cast(int, config.hidden_size), config.width)
        self.up = Linear(shape, bias, keys[0], dtype)
        self.gate = Linear(shape, bias, keys[1], dtype) if config.family == "llama" else None
        self.down = Linear(shape[::-1], bias, keys[2], dtype, _residual_scale(config))
        self.activation = config.activation

    def __call__(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens width"]:
        if self.gate is None:
            return self.down(_activate(self.activation, self.up(x)))
        return self.down(_activate(self.activation, self.gate(x)) * self.up(x))


class Block(eqx.Module):
    """Attention and a feed-forward layer, each after a norm and added to the residual stream."""

    attention_norm: Norm
    attention: Attention
    feed_forward_norm: Norm
    feed_forward: FeedForward

    def __init__(self, config: DecoderConfig, key: PRNGKeyArray, dtype: DTypeLike):
        keys = jax.random.split(key)
        self.attention_norm = Norm(config, config.width, dtype)
        self.attention = Attention(config, keys[0], dtype)
        self.feed_forward_norm = Norm(config, config.width, dtype)
        self.feed_forward = FeedForward(config, keys[1], dtype)

    def __call__(
        self, h: Array, geometry: Geometry, cache: KeysAndValues | None, places: Array | None
    ) -> tuple[Array, KeysAndValues | None]:
        """The residual stream after the block, at `places` or everywhere, and the new cache."""
        wanted = slice(None) if places is None else places
        update, cache = self.attention(self.attention_norm(h), geometry, cache, wanted)
        h = h[wanted] + update
        return h + self.feed_forward(self.feed_forward_norm(h)), cache


def _residual_scale(config: DecoderConfig) -> float:
    """Keeps the stream's variance at initialisation independent of the depth."""
    return 1 / math.sqrt(2 * config.blocks)
