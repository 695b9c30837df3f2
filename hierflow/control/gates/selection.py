"""Choosing which channels to gate."""

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._core.checks import check_choice, check_count, check_finite
from ..._core.random import generator_of
from ..._core.tracing import jit_anew, one_trace
from .batches import Batches, Weight, each_batch, weighted_mean
from .controller import Controller
from .fitting import gated_loss
from .taps import GatedFunction, SiteName, list_sites, refuse_unreached, site_name


def saliency(
    model: PyTree,
    loss: GatedFunction,
    batches: Batches,
    *,
    sites: Sequence[SiteName] | None = None,
    weight: Weight = None,
) -> dict[SiteName, Float[Array, " channels"]]:
    """`|dL/ds|` at `s = 0` for each channel of each site, from one backward pass a batch.

    Args:
        model: The frozen model.
        loss: `loss(model, batch, tap)`, a scalar.
        batches: One batch, or an iterator of batches whose mean loss is differentiated.
        sites: The sites to score; by default all that the loss reaches.
        weight: The weight of a batch in that mean; equal by default.
    """
    widths, batches = _candidates(model, loss, batches, sites)
    gates = _controller(widths, np.arange(sum(widths.values())))
    on_batch = functools.partial(gate_gradient, gates, loss, model)
    (value, slope), _ = weighted_mean(on_batch, batches, weight)
    check_finite("The gradient of the loss in the gates", slope)
    check_finite("The loss", value)
    parts = np.split(np.abs(np.asarray(slope)), np.cumsum(list(widths.values()))[:-1])
    return dict(zip(widths, map(jax.device_put, parts)))


@one_trace()
def select_gates(
    model: PyTree,
    loss: GatedFunction,
    batches: Batches,
    *,
    gates: int | None = None,
    by: str | Mapping[SiteName, ArrayLike] = "saliency",
    sites: Sequence[SiteName] | None = None,
    key: PRNGKeyArray | None = None,
    box: float = 0.05,
    weight: Weight = None,
) -> Controller:
    """A controller at zero on the `gates` best channels, ranked across all the sites.

    They are ordered by site and channel, and a tie goes to the earlier gate. The arguments not
    listed here are those of `saliency`.

    Args:
        gates: The budget `k`; by default every channel.
        by: "saliency", "random", or your own score for each channel of each site, largest first.
        sites: The sites to choose from; by default all that the loss reaches or that you score.
        key: Needed for a random choice.
        box: The controller's bound.
    """
    if isinstance(by, Mapping):
        sites = list(by) if sites is None else sites
    else:
        check_choice("by", by, ("saliency", "random"))
    widths, batches = _candidates(model, loss, batches, sites)
    available = sum(widths.values())
    gates = available if gates is None else check_count("gates", gates)
    if gates > available:
        raise ValueError(f"gates is {gates}, but these sites have only {available} channels.")
    if gates == available:
        return _controller(widths, np.arange(available), box)
    if by == "random":
        if key is None:
            raise ValueError('by="random" needs a key.')
        return draw_gates(widths, gates, generator_of(key), box)
    scores: Any = by
    if by == "saliency":
        scores = saliency(model, loss, batches, sites=list(widths), weight=weight)
    for site, width in widths.items():
        if np.shape(scores.get(site, ())) != (width,):
            raise ValueError(f"Site {site!r} needs one score for each of its {width} channels.")
    flat = np.concatenate([np.asarray(scores[site], float) for site in widths])
    check_finite("The scores", flat)
    return _controller(widths, np.argsort(-flat, kind="stable")[:gates], box)


def draw_gates(
    widths: Mapping[SiteName, int], gates: int, generator: np.random.Generator, box: float
) -> Controller:
    """A controller at zero on `gates` channels drawn uniformly without replacement."""
    return _controller(widths, generator.permutation(sum(widths.values()))[:gates], box)


@jit_anew
def gate_gradient(
    controller: Controller, loss: GatedFunction, model: PyTree, batch: PyTree
) -> tuple[Array, Array]:
    """The loss and its gradient in the gate values."""
    objective = functools.partial(gated_loss, controller, loss, model, batch)
    with jax.default_matmul_precision("highest"):
        (value, _), gradient = jax.value_and_grad(objective, has_aux=True)(controller.values)
    return value, gradient


def _candidates(
    model: PyTree, loss: GatedFunction, batches: Batches, sites: Sequence[SiteName] | None
) -> tuple[dict[SiteName, int], Batches]:
    """The channel counts of the sites on offer, and the batches with none used up."""
    stream = each_batch(batches)
    first = next(stream, None)
    if first is None:
        raise ValueError("There is no batch; an iterator may be used up.")
    widths = list_sites(loss, model, first)
    if isinstance(sites, str | int):
        sites = [sites]
    wanted = list(widths) if sites is None else [site_name(site) for site in sites]
    refuse_unreached(wanted, list(widths))
    if not wanted:
        raise ValueError("There is no site to gate: the loss must pass `tap` on to the model.")
    return {site: widths[site] for site in widths if site in wanted}, chain([first], stream)


def _controller(
    widths: Mapping[SiteName, int], chosen: np.ndarray, box: float = 0.05
) -> Controller:
    """The gates at the `chosen` positions in the concatenation of all the sites' channels."""
    names, chosen = list(widths), np.sort(chosen)
    starts = np.cumsum([0, *widths.values()])
    owners = np.searchsorted(starts, chosen, side="right") - 1
    return Controller([names[i] for i in owners], chosen - starts[owners], box=box, widths=widths)
