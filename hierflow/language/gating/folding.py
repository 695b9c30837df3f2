"""Gates as scalings of the weights that they stand beside."""

import operator

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from ...control import Controller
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
    blocks = list(decoder.blocks)
    for site in layer_sites(model.config):
        if site.name in scales:
            path = f"{site.layer}.weight" if site.is_input else site.layer
            axis, block = -1 if site.is_input else 0, blocks[site.block]
            blocks[site.block] = _scaled(block, path, scales[site.name], axis, decoder.dtype)
    decoder = eqx.tree_at(lambda own: own.blocks, decoder, tuple(blocks))
    if HEAD_INPUT in scales:
        decoder = _scaled(decoder, "norm", scales[HEAD_INPUT], 0, decoder.dtype)
    return eqx.tree_at(lambda own: own.decoder, model, decoder)


def _scaled(module: PyTree, path: str, factors: np.ndarray, axis: int, dtype: np.dtype) -> PyTree:
    """The module with each array under `path` multiplied along `axis`."""

    def scale(leaf: jax.Array) -> jax.Array:
        product = (np.asarray(leaf, float).swapaxes(axis, -1) * factors).swapaxes(axis, -1)
        return jax.device_put(product.astype(dtype))

    where = operator.attrgetter(path)
    return eqx.tree_at(where, module, replace_fn=lambda part: jax.tree.map(scale, part))
