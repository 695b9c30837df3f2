"""Gates as scalings of the weights that they stand beside."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from ..._core.trees import path_name
from ...control import Controller
from ..network.model import LanguageModel, check_controller
from ..network.sites import HEAD_INPUT, Site, all_sites, layer_sites, split_site, stream_sites

Scales = dict[Site, Float[np.ndarray, " channels"]]


def foldable_scales(model: LanguageModel, controller: Controller) -> Scales:
    """Each channel's factor at the sites that have gates, none of which may be on the stream."""
    check_controller(model, controller)
    widths = all_sites(model.config)
    scales = {site: np.ones(widths[site]) for site in dict.fromkeys(controller.sites)}
    factors = np.exp(np.asarray(controller.values, float))
    for site, channel, factor in zip(controller.sites, controller.channels.tolist(), factors):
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
    scales, layers = foldable_scales(model, controller), layer_sites(model.config)
    # The factors of the arrays under each path, and the axis along which they multiply.
    plan = [("norm.", 0, scales[HEAD_INPUT])] if HEAD_INPUT in scales else []
    for site in filter(scales.__contains__, layers):
        block, layer, is_input = split_site(site)
        part, axis = ("weight", -1) if is_input else ("", 0)
        plan.append((f"blocks.{block}.{layer}.{part}", axis, scales[site]))

    def scale(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        name = path_name(path)
        for prefix, axis, factors in plan:
            if name.startswith(prefix):
                product = (np.asarray(leaf, float).swapaxes(axis, -1) * factors).swapaxes(axis, -1)
                leaf = jax.device_put(product.astype(model.decoder.dtype))
        return leaf

    return dataclasses.replace(model, decoder=jax.tree.map_with_path(scale, model.decoder))
