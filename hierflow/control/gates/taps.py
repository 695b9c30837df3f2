"""The calling convention of a gated function, and the geometry of one tap."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from ..._core.signatures import takes

SiteName = int | str
# A tap names one site. Inside a scan it names several, and a traced index picks among them.
Tapped = SiteName | Sequence[SiteName]
Index = ArrayLike | None
Tap = Callable[..., Array]
GatedFunction = Callable[[PyTree, PyTree, Tap], PyTree]

_NO_SITE = "It reaches no site: pass `tap` on to it, or give it sites with hf.control.attach."


def site_name(site: object) -> SiteName:
    """`site` as a plain string or integer."""
    if isinstance(site, str):
        return str(site)
    try:
        return operator.index(site)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"A site must be a string or an integer, but one is {site!r}.") from None


def check_gated(name: str, function: GatedFunction) -> None:
    """Refuse what cannot be called as `function(model, batch, tap)`."""
    if not takes(function, 3):
        raise TypeError(f"{name} must be a function of three arguments: (model, batch, tap).")


def tapped_names(site: Tapped, index: Index) -> list[SiteName]:
    """The sites that one tap stands for: several when `index` picks among them inside a scan."""
    return [site_name(name) for name in ([site] if index is None else cast(Sequence, site))]


def channel_count(site: Tapped, hidden: Array, axis: int) -> int:
    """The length of the channel axis, after checking that `hidden` can be gated at all."""
    if not eqx.is_inexact_array(hidden):
        raise TypeError(f"Site {site!r} cannot be gated: its value is not a floating array.")
    if not -hidden.ndim <= axis < hidden.ndim:
        raise ValueError(
            f"Site {site!r} cannot be gated: its shape {hidden.shape} has no channel axis {axis}."
        )
    return hidden.shape[axis]


def position_mask(site: Tapped, hidden: Array, axis: int, mask: ArrayLike | None) -> Array:
    """`mask` in the shape of `hidden`, with a channel axis of length one."""
    axis %= hidden.ndim
    positions = hidden.shape[:axis] + hidden.shape[axis + 1 :]
    mask = jnp.asarray(True if mask is None else mask)
    try:
        return jnp.expand_dims(jnp.broadcast_to(mask, positions), axis)
    except ValueError:
        raise ValueError(
            f"The mask at site {site!r} has shape {mask.shape}, but the positions there have "
            f"shape {positions}."
        ) from None


def refuse_unreached(wanted: Collection[SiteName], reached: Sequence[SiteName]) -> None:
    """Raise unless every wanted site was reached: its gates would silently do nothing."""
    missing = [site for site in wanted if site not in reached]
    if missing:
        shown = ", ".join(map(repr, reached[:24])) + (", ..." if len(reached) > 24 else "")
        raise ValueError(
            f"The model never reaches site {', '.join(map(repr, missing))}. "
            + (f"It reaches {shown}." if reached else _NO_SITE)
        )


def list_sites(function: GatedFunction, model: PyTree, batch: PyTree) -> dict[SiteName, int]:
    """The sites that `function(model, batch, tap)` reaches, with their channel counts.

    The function is traced and never run, so this costs no arithmetic.

    Args:
        function: A gated function, such as a loss or an observable.
        model: Its first argument.
        batch: Its second argument.

    Returns:
        The number of channels at each site, in the order of first use.
    """
    check_gated("A loss or an observable", function)
    widths: dict[SiteName, int] = {}

    def tap(
        site: Tapped,
        hidden: Array,
        *,
        axis: int = -1,
        mask: ArrayLike | None = None,
        index: Index = None,
    ) -> Array:
        count = channel_count(site, hidden, axis)
        for name in tapped_names(site, index):
            if widths.setdefault(name, count) != count:
                raise ValueError(
                    f"Site {name!r} cannot be gated: it is reached with {widths[name]} channels "
                    f"and with {count}."
                )
        return hidden

    eqx.filter_eval_shape(lambda model, batch: function(model, batch, tap), model, batch)
    return widths
