"""Sparse signed log-gates, their arithmetic and their file format."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..._core.checks import as_float, check_finite, check_positive
from ..._core.files import load_tensors, save_tensors
from ..._core.taps import AbstractTap
from ..._core.trees import replaced
from .identity import fingerprint
from .taps import GatedFunction, Place, SiteName, Tapped, check_gated, refuse_unreached, site_name

_KIND, _VERSION = "controller", 3  # Version 2 added the origin, and 3 its end token.


class Origin(NamedTuple):
    """How a controller was made, as far as that is known. Another use of it gives a warning.

    Attributes:
        model: The name or the folder of its model.
        chat: Whether its prompts went through a chat template.
        end_token: Whether it was taught to write an end token after its answers.
    """

    model: str | None = None
    chat: bool | None = None
    end_token: bool | None = None


class Controller(AbstractTap):
    """Gates that multiply channel `channels[j]` at site `sites[j]` by `exp(values[j])`.

    A controller is itself a tap, so `model(x, controller)` runs the gated model; `apply` does the
    same and also refuses a site that is never reached. Values act as given. Fitting, `compose`
    and `clip` enforce the box. Controllers add and scale in log space: `a + 0.5 * b`.

    Args:
        sites: One string or integer for each gate.
        channels: One channel index for each gate.
        values: One log-scale for each gate; zeros by default.
        box: The bound on `|value|`.
        identity: The `fingerprint` of the one model that this controller is for.
        widths: The channel counts of the sites that the gates were chosen from. Controllers of
            equal size and widths share compiled programs.
        origin: Its model's name, and whether it was fitted on chats and with an end token.
    """

    values: Float[Array, " gates"]
    channels: Int[Array, " gates"]
    _site_index: Int[Array, " gates"]
    _widths: tuple[tuple[SiteName, int], ...] = eqx.field(static=True)
    box: float = eqx.field(static=True)
    identity: str | None = eqx.field(static=True)
    origin: Origin = eqx.field(static=True)

    def __init__(
        self,
        sites: Sequence[SiteName],
        channels: ArrayLike | Sequence[int],
        values: ArrayLike | Sequence[float] | None = None,
        *,
        box: float = 0.05,
        identity: str | None = None,
        widths: Mapping[SiteName, int] | None = None,
        origin: Origin | None = None,
    ):
        if isinstance(sites, str | int):
            raise TypeError(f"sites must hold one site for each gate, such as [{sites!r}, ...].")
        names = [site_name(site) for site in sites]
        indices = np.asarray(channels)
        if indices.size and not np.issubdtype(indices.dtype, np.integer):
            raise TypeError(f"channels must be integers, but they have dtype {indices.dtype}.")
        self.values = as_float("values", [0.0] * len(names) if values is None else values, ndim=1)
        if not indices.shape == self.values.shape == (len(names),):
            raise ValueError(
                f"Each gate needs a site, a channel and a value, but there are {len(names)} sites, "
                f"channels of shape {indices.shape} and {self.values.size} values."
            )
        check_finite("values", self.values)
        check_positive("box", box)
        self._widths = _check_gates(names, indices.tolist(), widths)
        positions = {name: position for position, (name, _) in enumerate(self._widths)}
        self._site_index = jnp.asarray(np.array([positions[name] for name in names], np.int32))
        self.channels = jnp.asarray(indices.astype(np.int32))
        self.box = float(box)
        self.identity = identity
        self.origin = origin or Origin()

    @property
    def sites(self) -> tuple[SiteName, ...]:
        """The site of each gate. Not available under `jit`."""
        return tuple(self._widths[index][0] for index in np.asarray(self._site_index))

    @property
    def widths(self) -> dict[SiteName, int]:
        """The fewest channels that a model must have at each site."""
        return dict(self._widths)

    @property
    def size(self) -> int:
        """The number of gates, `k`."""
        return self.values.shape[-1]

    def __call__(
        self,
        site: Tapped,
        hidden: Array,
        *,
        axis: int = -1,
        mask: ArrayLike | None = None,
        index: ArrayLike | None = None,
    ) -> Array:
        """Gate `hidden` along its channel `axis`, at the positions where `mask` holds.

        A mask of numbers holds where it is not zero, and weights the positions in the metric.
        Inside a scan over stacked blocks, pass all their sites and the traced `index` of this one.
        """
        place = Place(site, hidden, axis, mask, index)
        logs = spread(self, self.values, place)
        if logs is None:
            return hidden
        shape = [1] * hidden.ndim
        shape[axis] = -1
        gated = hidden * jnp.exp(logs).astype(hidden.dtype).reshape(shape)
        return gated if mask is None else jnp.where(place.positions() != 0, gated, hidden)

    def apply(self, function: GatedFunction, model: PyTree, batch: PyTree) -> PyTree:
        """`function(model, batch, tap)` with these gates; an unreached site is an error."""
        check_gated("A loss or an observable", function)
        reached: dict[SiteName, None] = {}

        def tap(site: Tapped, hidden: Array, **where: Any) -> Array:
            reached.update(dict.fromkeys(Place(site, hidden, **where).names))
            return self(site, hidden, **where)

        output = function(model, batch, tap)
        self.check_sites(list(reached))
        return output

    def check_sites(self, offered: Sequence[SiteName]) -> None:
        """Refuse a model that offers only these sites, if a gate sits elsewhere."""
        refuse_unreached(self.widths, offered)

    def with_values(self, values: ArrayLike | Sequence[float]) -> "Controller":
        """The same gates at other values. Works under `jit` and `grad`."""
        array = as_float("values", values)
        if array.shape != self.values.shape:
            raise ValueError(f"values must have shape {self.values.shape}, not {array.shape}.")
        check_finite("values", array)
        return replaced(self, values=array)

    def clip(self, box: float | None = None) -> "Controller":
        """The nearest controller inside `box`, by default its own."""
        box = self.box if box is None else box
        check_positive("box", box)
        return replaced(self, values=jnp.clip(self.values, -box, box), box=float(box))

    def for_model(self, model: PyTree | str, origin: Origin | None = None) -> "Controller":
        """The same gates, tied to `model` or to a fingerprint, and with any new `origin`."""
        return replaced(self, identity=_identity(model), origin=origin or self.origin)

    def without_identity(self) -> "Controller":
        """The same gates, free to run on any model of the right shape."""
        return replaced(self, identity=None, origin=Origin())

    def check_model(self, model: PyTree | str) -> None:
        """Refuse a model, or a fingerprint, other than the one this controller is tied to."""
        if self.identity is not None and (found := _identity(model)) != self.identity:
            raise ValueError(
                f"This controller is for another model: it has fingerprint {self.identity[:12]}, "
                f"and this model has {found[:12]}. Use the model that it was fitted on, or call "
                "`without_identity()` to apply it anyway."
            )

    def save(self, path: str | os.PathLike[str], *, model: PyTree | str | None = None) -> None:
        """Write a safetensors file atomically, tied to `model` if one is given."""
        identity = self.identity if model is None else _identity(model)
        if identity is not None:
            self.check_model(identity)
        tensors = {"values": self.values, "channels": self.channels, "sites": self._site_index}
        origin = self.origin._asdict()
        metadata = {"widths": self._widths, "box": self.box, "identity": identity, "origin": origin}
        save_tensors(path, tensors, kind=_KIND, version=_VERSION, metadata=metadata)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, model: PyTree | str | None = None
    ) -> "Controller":
        """Read a file that `save` wrote, and refuse it if it is not for `model`."""
        tensors, metadata, _ = load_tensors(path, kind=_KIND, newest=_VERSION)
        try:
            names = dict(enumerate(name for name, _ in metadata["widths"]))
            controller = cls(
                [names[index] for index in tensors["sites"].tolist()],
                tensors["channels"],
                tensors["values"],
                box=metadata["box"],
                identity=metadata["identity"],
                widths=dict(metadata["widths"]),
                origin=Origin(**metadata.get("origin", {})),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is a damaged controller file ({error}).") from None
        if model is not None:
            controller.check_model(model)
        return controller

    def __add__(self, other: "Controller") -> "Controller":
        if not isinstance(other, Controller):
            return NotImplemented
        if self.identity and other.identity and self.identity != other.identity:
            raise ValueError(
                f"These controllers are for different models, with fingerprints "
                f"{self.identity[:12]} and {other.identity[:12]}."
            )
        if {self.origin.chat, other.origin.chat} == {True, False}:
            warnings.warn("Only one of these controllers was fitted on chats.", stacklevel=2)
        gates = gates_of(self) + gates_of(other)
        slots = {gate: slot for slot, gate in enumerate(dict.fromkeys(gates))}
        values = jnp.concatenate([self.values, other.values])
        targets = np.array([slots[gate] for gate in gates], np.int32)
        mine, theirs = self.widths, other.widths
        return Controller(
            [site for site, _ in slots],
            [channel for _, channel in slots],
            jnp.zeros(len(slots), values.dtype).at[targets].add(values),
            box=min(self.box, other.box),
            identity=self.identity or other.identity,
            widths={site: max(mine.get(site, 0), theirs.get(site, 0)) for site in mine | theirs},
            origin=Origin(*map(_agreed, self.origin, other.origin)),
        )

    def __mul__(self, weight: ArrayLike) -> "Controller":
        factor = as_float("A weight", weight).astype(self.values.dtype)
        return self.with_values(self.values * factor)

    __rmul__ = __mul__
    __array_ufunc__ = None  # Makes NumPy scalars defer to __rmul__.

    def __neg__(self) -> "Controller":
        return self * -1.0

    def __sub__(self, other: "Controller") -> "Controller":
        return self + -other


def gates_of(controller: Controller) -> list[tuple[SiteName, int]]:
    """The site and the channel of each gate."""
    return list(zip(controller.sites, controller.channels.tolist()))


def spread(controller: Controller, per_gate: Array, place: Place) -> Array | None:
    """`per_gate` scattered over the channels of one tap, or `None` where there are no gates."""
    names, index, widths = place.names, place.index, controller.widths
    if not any(name in widths for name in names):
        return None
    count = place.channels()
    for name in names:
        if widths.get(name, 0) > count:
            raise ValueError(
                f"Channel {widths[name] - 1} is out of range at site {name!r}, which has {count} "
                "channels."
            )
    order = list(widths)
    positions = [order.index(name) if name in widths else -1 for name in names]
    position = positions[0] if index is None else jnp.asarray(positions, jnp.int32)[index]
    channels = jnp.where(controller._site_index == position, controller.channels, count)
    dense = jnp.zeros((count, *per_gate.shape[1:]), per_gate.dtype)
    return dense.at[channels].add(per_gate, mode="drop")


def _agreed(first: Any, second: Any) -> Any:
    """What two origins say of one thing, or `None` where they disagree."""
    known = {first, second} - {None}
    return known.pop() if len(known) == 1 else None


def _identity(model: PyTree | str) -> str:
    return model if isinstance(model, str) else fingerprint(model)


def _check_gates(
    sites: list[SiteName], channels: list[int], widths: Mapping[SiteName, int] | None
) -> tuple[tuple[SiteName, int], ...]:
    """The channel count that each site needs, once every gate is known to be valid and single."""
    needed = {site_name(site): int(count) for site, count in (widths or {}).items()}
    for (site, channel), count in Counter(zip(sites, channels)).items():
        if count > 1:
            raise ValueError(f"Channel {channel} of site {site!r} is listed {count} times.")
        if widths is not None and site not in needed:
            raise ValueError(f"Site {site!r} is unknown; the sites are {list(needed)}.")
        if not 0 <= channel < (2**31 if widths is None else needed[site]):
            raise ValueError(f"Channel {channel} is out of range at site {site!r}.")
        needed[site] = max(needed.get(site, 0), channel + 1)
    return tuple(needed.items())
