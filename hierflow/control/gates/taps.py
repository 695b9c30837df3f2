"""The calling convention of a gated function, and the geometry of one tap."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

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


class Place(NamedTuple):
    """The arguments of one call of a tap. `Controller.__call__` documents them."""

    site: Tapped
    hidden: Array
    axis: int = -1
    mask: ArrayLike | None = None
    index: Index = None  # type: ignore[assignment]  # The tap's keyword hides `tuple.index`.

    @property
    def names(self) -> list[SiteName]:
        """The sites that it stands for: several when `index` picks among them inside a scan."""
        sites = [self.site] if self.index is None else cast(Sequence, self.site)
        return list(map(site_name, sites))

    def channels(self) -> int:
        """The length of the channel axis, after checking that `hidden` can be gated at all."""
        refusal, hidden, axis = f"Site {self.site!r} cannot be gated", self.hidden, self.axis
        if not eqx.is_inexact_array(hidden):
            raise TypeError(f"{refusal}: its value is not a floating array.")
        if not -hidden.ndim <= axis < hidden.ndim:
            raise ValueError(f"{refusal}: its shape {hidden.shape} has no channel axis {axis}.")
        return hidden.shape[axis]

    def positions(self) -> Array:
        """`mask` in the shape of `hidden`, with a channel axis of length one."""
        axis = self.axis % self.hidden.ndim
        shape = self.hidden.shape[:axis] + self.hidden.shape[axis + 1 :]
        mask = jnp.asarray(True if self.mask is None else self.mask)
        try:
            return jnp.expand_dims(jnp.broadcast_to(mask, shape), axis)
        except ValueError:
            raise ValueError(
                f"The mask at site {self.site!r} has shape {mask.shape}, but the positions there "
                f"have shape {shape}."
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

    They come in the order of first use. The function, such as a loss or an observable, is traced
    and never run, so this costs no arithmetic.
    """
    check_gated("A loss or an observable", function)
    widths: dict[SiteName, int] = {}

    def tap(site: Tapped, hidden: Array, **where: Any) -> Array:
        place = Place(site, hidden, **where)
        count = place.channels()
        for name in place.names:
            if widths.setdefault(name, count) != count:
                raise ValueError(
                    f"Site {name!r} cannot be gated: it is reached with {widths[name]} channels "
                    f"and with {count}."
                )
        return hidden

    eqx.filter_eval_shape(lambda model, batch: function(model, batch, tap), model, batch)
    return widths
