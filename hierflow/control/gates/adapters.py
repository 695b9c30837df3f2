"""Gate sites on the submodules of a model whose source is not edited."""

import dataclasses
import difflib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import ArrayLike, PyTree

from ..._core.checks import check_choice, check_count
from ..._core.taps import check_tap
from ..._core.trees import nodes_of
from .batches import as_batch
from .frameworks import Backend, Hook, Layer, split_model
from .identity import fingerprint
from .taps import SiteName, Tap, list_sites
from .weights import AbstractWrapper

_MARK = "hierflow site "


@dataclasses.dataclass(frozen=True)
class Site:
    """Where on a submodule the gates sit.

    Attributes:
        path: The submodule, as `list_submodules` names it.
        where: "output" or "input".
        axis: The channel axis; by default the last. An Equinox model with convolutions must say.
        mask: A function of the model's input that gives the positions to gate and to average the
            metric over, in the shape of the value without its channel axis.
        element: Which argument is the input, or which item of a tuple or mapping is the output.
        stacked: The number of layers that a scan runs through this submodule. Each gets its own
            site, `name[0]`, `name[1]` and so on.
        shared: Lets one set of gates act on every call of a submodule that is called repeatedly.
        name: The site's name; by default `path`, or `path:input`.
    """

    path: str
    _: dataclasses.KW_ONLY
    where: str = "output"
    axis: int | None = None
    mask: Callable[[PyTree], ArrayLike] | None = None
    element: int | str = 0
    stacked: int | None = None
    shared: bool = False
    name: SiteName | None = None

    def __post_init__(self) -> None:
        check_choice("where", self.where, ("output", "input"))
        if self.stacked is not None:
            check_count("stacked", self.stacked)


class Submodule(NamedTuple):
    """The shapes of the first input and output (`None` if not floating), and the call count."""

    input: tuple[int, ...] | None
    output: tuple[int, ...] | None
    calls: int


class Attached(AbstractWrapper):
    """A model with gate sites, called as `model(x, tap=None)`. Make one with `attach`.

    A `Controller` given as the tap is refused if it has a site that the model lacks. For one that
    spans several models, use `Controller.apply`.

    Attributes:
        params: The weights: the Equinox model, the `nnx.Param` state or Linen's `"params"`.
        state: The other arrays, such as batch statistics. No step moves them.
        sites: Where the gates can sit.
    """

    params: PyTree
    state: PyTree
    sites: tuple[Site, ...] = eqx.field(static=True)
    _backend: Backend = eqx.field(static=True, repr=False)
    _call: Callable | None = eqx.field(static=True, repr=False)

    @property
    def batched(self) -> bool:
        """Whether a call takes a batch, as in Flax, or one example, as in Equinox."""
        return self._backend.batched

    @property
    def fingerprint(self) -> str:
        """The identity of the model, whatever sites it was given."""
        return fingerprint((self.params, self.state, getattr(self._backend, "module", None)))

    def __call__(self, x: PyTree, tap: Tap | None = None) -> PyTree:
        check_tap(tap, [name for site in self.sites for name in _names(site)])
        sites = () if tap is None else self.sites

        def gate(site: Site, value: PyTree, layer: Layer) -> PyTree:
            assert tap is not None
            where: dict[str, Any] = {"axis": -1 if site.axis is None else site.axis}
            if site.mask is not None:
                where["mask"] = site.mask(x)
            if site.stacked is None:
                return tap(_name(site), value, **where)
            if layer is None or layer.ndim:
                raise ValueError(f"Site {_name(site)!r} is not in a scan over stacked weights.")
            return tap(_names(site), value, index=layer, **where)

        def around(path: str, call: Callable, args: tuple, kwargs: dict, layer: Layer) -> PyTree:
            here = [site for site in sites if site.path == path]
            for site in (site for site in here if site.where == "input"):
                if isinstance(site.element, str):
                    kwargs = _change(site, kwargs, gate, layer)
                else:
                    args = _change(site, args, gate, layer)
            output = call(*args, **kwargs)
            for site in (site for site in here if site.where == "output"):
                output = _change(site, output, gate, layer)
            return output

        stacks = {site.path: site.stacked for site in sorted(sites, key=lambda s: s.stacked or 0)}
        return self._backend.run(self.params, self.state, x, self._call, Hook(around, stacks))


def list_submodules(
    model: PyTree, example: PyTree, *, state: PyTree = None, call: Callable | None = None
) -> dict[str, Submodule]:
    """Every submodule that the model calls on `example`, and so every possible site.

    It gives their shapes and numbers of calls by path. A scan counts once for each of its steps.
    The model is traced and never run. The arguments are those of `attach`.
    """
    backend, params, rest = split_model(model, state)
    shapes: dict[str, tuple] = {}

    def around(path: str, call: Callable, args: tuple, kwargs: dict, layer: Layer) -> PyTree:
        output = call(*args, **kwargs)
        # Calls are counted by their marks in the traced program. The mark goes on the output,
        # because Linen's scan would copy a mark on a constant out of the loop and add a count.
        checkpoint_name(jax.tree.leaves(eqx.filter(output, eqx.is_array))[:1], _MARK + path)
        first = output[0] if isinstance(output, tuple | list) and output else output
        values: PyTree = (args[0] if args else None, first)
        shapes.setdefault(path, tuple(v.shape if eqx.is_inexact_array(v) else None for v in values))
        return output

    def run(params: PyTree, rest: PyTree, x: PyTree) -> None:
        backend.run(params, rest, x, call, Hook(around))

    program = eqx.filter_make_jaxpr(run)(params, rest, as_batch(example))[0]
    calls = _count_calls(program.jaxpr)
    return {path: Submodule(*shapes[path], count) for path, count in calls.items()}  # type: ignore


def attach(
    model: PyTree,
    example: PyTree,
    sites: Sequence[str | Site],
    *,
    state: PyTree = None,
    call: Callable | None = None,
) -> Attached:
    """Put gate sites on submodules of an Equinox, Flax NNX or Flax Linen model.

    Equinox and NNX models run in inference mode; for Linen, say so in `call`. The model itself is
    left as it is, and later changes to it are not seen. A site that could not act as asked is
    refused by name.

    Args:
        model: The module.
        example: An input of the model: one example for Equinox, a batch for Flax.
        sites: Paths of submodules for their outputs, `"path:input"` for their inputs, or `Site`s.
        state: The `eqx.nn.State` of a stateful Equinox model, or all the variables of a Linen one.
        call: `call(model, x)` if a plain call will not do: `lambda m, x: m(x, train=False)`.
            With an Equinox state it is `call(model, x, state)`, and returns the output alone.
    """
    backend, params, rest = split_model(model, state)
    chosen = tuple(map(_as_site, [sites] if isinstance(sites, str | Site) else sites))
    called = list_submodules(model, example, state=state, call=call)
    channels_first = bool(nodes_of(params, (eqx.nn.Conv, eqx.nn.ConvTranspose)))
    for site in chosen:
        _check_site(site, called, channels_first)
    for name, count in Counter(map(_name, chosen)).items():
        if count > 1:
            raise ValueError(f"Site {name!r} is listed {count} times; give each its own name=.")
    attached = Attached(params, rest, chosen, backend, call)
    list_sites(lambda model, x, tap: model(x, tap), attached, as_batch(example))
    return attached


def _check_site(site: Site, called: Mapping[str, Submodule], channels_first: bool) -> None:
    if site.path not in called:
        near = difflib.get_close_matches(site.path, called, 8, 0)
        raise ValueError(
            f"Site {site.path!r} is unknown or never reached: the model calls no submodule of that "
            f"name (reading its weights is not a call). The nearest that it calls are {near}."
        )
    found = called[site.path]
    if site.stacked not in (None, found.calls) and not site.shared:
        raise ValueError(f"Site {site.path!r} has stacked={site.stacked}, but {found.calls} calls.")
    if found.calls > 1 and site.stacked is None and not site.shared:
        raise ValueError(
            f"Site {site.path!r} is called {found.calls} times. For layers stacked under a scan, "
            f"pass Site({site.path!r}, stacked={found.calls}); to gate every call alike, "
            "pass shared=True."
        )
    shape = getattr(found, site.where)
    if site.axis is None and channels_first and len(shape or ()) > 1:
        raise ValueError(
            f"Site {site.path!r} has shape {shape} in a model with Equinox convolutions, which put "
            f"channels first. Name its channel axis, as in Site({site.path!r}, axis=0)."
        )


def _as_site(site: str | Site) -> Site:
    if isinstance(site, Site):
        return site
    if not isinstance(site, str):
        raise TypeError(f"A site must be a submodule's path or a Site, but one is {site!r}.")
    path = site.removesuffix(":input")
    return Site(path, where="output" if path == site else "input")


def _name(site: Site) -> SiteName:
    default = site.path if site.where == "output" else f"{site.path}:input"
    return default if site.name is None else site.name


def _names(site: Site) -> list[SiteName]:
    if site.stacked is None:
        return [_name(site)]
    return [f"{_name(site)}[{index}]" for index in range(site.stacked)]


def _change(site: Site, value: PyTree, gate: Callable, layer: Layer) -> PyTree:
    """`value` with the site's element of it gated."""
    items: Any = None  # A single value has no element but the first, which is itself.
    if isinstance(value, tuple | list | dict):
        items = dict(value) if isinstance(value, dict) else list(value)
    elif site.element == 0:
        return gate(site, value, layer)
    try:
        item = items[site.element]
    except (KeyError, IndexError, TypeError):
        raise ValueError(
            f"Site {_name(site)!r} cannot be gated: its {site.where} has no element "
            f"{site.element!r}."
        ) from None
    items[site.element] = gate(site, item, layer)
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _count_calls(program: Jaxpr) -> Counter[str]:
    """How often each marked submodule runs, in the order in which they first return."""
    calls: Counter[str] = Counter()
    for equation in program.eqns:
        name = equation.params.get("name")
        if equation.primitive.name == "name" and str(name).startswith(_MARK):
            calls[str(name).removeprefix(_MARK)] += 1
        repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            for path, count in _count_calls(inner).items():
                calls[path] += repeats * count
    return calls
