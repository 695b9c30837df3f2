"""The mean and the range over seeds, for a few contenders against several axes."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.figure import Figure

from .lines import Panels, band, panels, with_legend

Runs = tuple[Float[ArrayLike, " points"], Float[ArrayLike, "seeds points"]]

_MARGIN = 0.05


def ranges(
    curves: Mapping[str, Mapping[str, Runs]],
    *,
    ylabel: str = "",
    grids: Sequence[str] = (),
    ax: Panels = None,
) -> Figure:
    """One panel for each label of the horizontal axis, with `(x, values)` by contender.

    Values at `x = 0` set no vertical limit, since a shared start would dwarf the differences.

    Args:
        curves: The panels by label. Each names the same contenders in the same order.
        ylabel: Of all panels.
        grids: The labels of the panels whose `x` is a grid of rates. They get a logarithmic axis
            with a tick at each.
    """
    figure, axes = panels(ax, len(curves))
    for axis, (xlabel, contenders) in zip(axes, curves.items()):
        axis.set(xlabel=xlabel, xscale="log" if xlabel in grids else "linear")
        later = []
        for index, (name, given) in enumerate(contenders.items()):
            x, values = (np.asarray(part, float) for part in given)
            band(axis, x, [values.mean(0), values.min(0), values.max(0)], index, name)
            later += values[np.isfinite(values) & (x != 0)].tolist()
        if later and (room := _MARGIN * np.ptp(later)):
            axis.set_ylim(min(later) - room, max(later) + room)
        if xlabel in grids:
            axis.set_xticks(x, [f"{rate:g}" for rate in x])
            axis.minorticks_off()
    axes[0].set_ylabel(ylabel)
    return with_legend(figure, axes, ax)
