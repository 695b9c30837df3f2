"""Two-time kernels as maps over pairs of steps."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from .._core.checks import check_choice
from ..dmft import Kernels
from ..task import Evolution
from .lines import Panels, panels
from .style import literal, styled

_KERNELS = ("correlation", "response", "memory", "gradient_response", "noise_covariance")
_CAUSAL = ("response", "memory", "gradient_response")
_PANEL_INCHES = (3.1, 2.5)


def kernels(
    result: Evolution | Kernels,
    simulation: Kernels | None = None,
    *,
    quantities: str | Sequence[str] = ("correlation", "response"),
    layers: Sequence[tuple[str, str]] | None = None,
    ax: Panels = None,
) -> Figure:
    """Each kernel over the steps `t` and `s`, as the mean of the diagonal of its matrix.

    Args:
        result: Kernels, or a result that has them, as that of `dmft.Closure` on reused data does.
        simulation: Measured kernels, as from `Kernels.from_weights`. Their correlation is drawn
            beside the theory's, on the same scale.
        quantities: Fields of `Kernels`, one for each column. Those that were not computed are left
            out.
        layers: Pairs such as `("V", "U")`, one for each row. By default there is one row, for all
            of `W`.
    """
    theory = _kernels_of(result)
    measured = None if simulation is None else _kernels_of(simulation)
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    for name in quantities:
        check_choice("Each quantity", name, _KERNELS)
    quantities = [name for name in quantities if getattr(theory, name) is not None]
    if not quantities:
        raise ValueError("A simulation measures only the kernel 'correlation'.")
    pairs: Sequence[tuple[str, str] | None] = layers or (None,)
    rows = [_row(theory, measured, quantities, pair) for pair in pairs]
    size = _PANEL_INCHES[0] * len(rows[0]), _PANEL_INCHES[1] * len(rows)
    maps = [each for row in rows for each in row]
    figure, axes = panels(ax, len(maps), len(rows), figsize=size)
    with styled():
        for axis, (title, values, (low, high)) in zip(axes, maps):
            figure.colorbar(axis.imshow(values, origin="lower", vmin=low, vmax=high), ax=axis)
            axis.set(title=literal(title), xlabel="step $s$", ylabel="step $t$")
            axis.locator_params(integer=True, nbins=5)
            axis.grid(False)
    return figure


def _kernels_of(result: Evolution | Kernels) -> Kernels:
    found = result.kernels if isinstance(result, Evolution) else result
    if not isinstance(found, Kernels):
        raise TypeError(
            f"This {type(result).__name__} has no kernels. They come from hf.dmft.Closure on "
            "reused data, or from hf.dmft.Kernels.from_weights."
        )
    return found


def _row(
    theory: Kernels, measured: Kernels | None, quantities: list[str], pair: tuple[str, str] | None
) -> list[tuple[str, np.ndarray, tuple[float, float]]]:
    """The title, the values and the range of each panel of one pair of layers."""
    row, prefix = [], "" if pair is None else f"{pair[0]}, {pair[1]}: "
    for name in quantities:
        sources = {"": theory}
        if name == "correlation" and measured is not None:
            sources = {", theory": theory, ", simulation": measured}
        maps = {label: _map(each, name, pair) for label, each in sources.items()}
        finite = np.concatenate([values[np.isfinite(values)] for values in maps.values()])
        limits = (finite.min(), finite.max()) if finite.size else (0, 1)
        row += [(prefix + name.replace("_", " ") + label, x, limits) for label, x in maps.items()]
    return row


def _map(found: Kernels, name: str, pair: tuple[str, str] | None) -> Float[np.ndarray, "t s"]:
    block = found if pair is None else found.between(*pair)
    values = np.asarray(getattr(block, name)).diagonal(0, 2, 3).mean(-1)
    return np.where(np.tri(len(values), dtype=bool), values, np.nan) if name in _CAUSAL else values
