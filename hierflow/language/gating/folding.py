"""Gates as scalings of the weights that they stand beside."""

import functools
import operator
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from ...control import Controller
from ..network.decoder import Decoder
from ..network.model import LanguageModel, check_controller
from ..network.sites import HEAD_INPUT, Site, all_sites, layer_sites, stream_sites

Scales = dict[Site, Float[np.ndarray, " channels"]]


def foldable_scales(model: LanguageModel, controller: Controller) -> Scales:
    """Each channel's factor at the sites that have gates, none of which may be on the stream."""
    check_controller(model, controller)
    widths, scales = all_sites(model.config), {}
    factors = np.exp(np.asarray(controller.values, float))
    for site, channel, factor in zip(controller.sites, controller.channels.tolist(), factors):
        if site not in scales:
            scales[site] = np.ones(widths[site])
        scales[site][channel] = factor
    if on_stream := [site for site in stream_sites(model.config) if site in scales]:
        raise ValueError(
            f"Gates on the residual stream (here at site {on_stream[0]!r}) do not fold into "
            "weights: the next norm divides by the size of the gated stream, which differs from "
            "token to token. Fit with the sites 'foldable', or export in the format 'ntkmirror'."
        )
    return scales


def fold(model: LanguageModel, controller: Controller) -> LanguageModel:
    """A model that gives the gated logits with no controller. This is exact algebra.

    A gate on a linear layer's input scales a column of its matrix. One on its output scales a row
    and the bias. One on the head's input scales the final norm, so a tied head stays tied. The
    layers that change are in float32 at least, since bfloat16 would round small gates away.
    """
    scales, decoder = foldable_scales(model, controller), model.decoder
    for site in layer_sites(model.config):
        if site.name in scales:
            path = f"{site.layer}.weight" if site.is_input else site.layer
            where = functools.partial(_in_block, site.block, path)
            decoder = _scaled(decoder, where, scales[site.name], -1 if site.is_input else 0)
    if HEAD_INPUT in scales:
        decoder = _scaled(decoder, lambda own: own.norm, scales[HEAD_INPUT], 0)
    return eqx.tree_at(lambda own: own.decoder, model, decoder)


def _in_block(block: int, path: str, decoder: Decoder) -> PyTree:
    return operator.attrgetter(path)(decoder.blocks[block])


def _scaled(
    decoder: Decoder, where: Callable[[Decoder], PyTree], factors: np.ndarray, axis: int
) -> Decoder:
    """The decoder with each array of `where(decoder)` multiplied along `axis`."""

    def scale(leaf: jax.Array) -> jax.Array:
        product = (np.asarray(leaf, float).swapaxes(axis, -1) * factors).swapaxes(axis, -1)
        return jax.device_put(product.astype(decoder.dtype))

    return eqx.tree_at(where, decoder, replace_fn=lambda part: jax.tree.map(scale, part))
