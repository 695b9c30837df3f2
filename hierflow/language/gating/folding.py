"""Gates as scalings of the weights that they stand beside."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from ..._core.trees import path_name
from ...control import Controller
from ..network.model import LanguageModel, check_controller
from ..network.sites import HEAD_INPUT, Site, all_sites, stream_sites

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
    scales = foldable_scales(model, controller)

    def scale(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        layer, _, part = path_name(path).removeprefix("blocks.").rpartition(".")
        rows = scales.get(HEAD_INPUT if layer == "norm" else layer)
        columns = scales.get(f"{layer}.input") if part == "weight" else None
        if rows is None and columns is None:
            return leaf
        product = np.asarray(leaf, float) * (1 if columns is None else columns)
        product = product if rows is None else (product.T * rows).T
        return jax.device_put(product.astype(model.decoder.dtype))

    return dataclasses.replace(model, decoder=jax.tree.map_with_path(scale, model.decoder))
