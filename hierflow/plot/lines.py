"""What the figures share: a panel to draw on, a line with its band, and a legend beside them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .style import literal, series, styled, subplots

Panels = Axes | Sequence[Axes] | np.ndarray | None

_MOST_POINTS = 150
"""A longer curve is drawn by its means over bins, so that an oscillation shows as a band."""

_MARKERS_PER_LINE = 7


def panels(ax: Panels, count: int, rows: int = 1, **keywords: Any) -> tuple[Figure, list]:
    """The user's axes and their figure, or `count` new panels in `rows` rows."""
    if ax is None:
        ax = subplots(rows, count // rows, **keywords)[1]
    axes = list(np.ravel(np.array(ax, object)))
    if len(axes) != count:
        raise ValueError(f"This figure has {count} panels, but ax holds {len(axes)}.")
    return cast(Figure, axes[0].get_figure(root=True)), axes


def legend(figure: Figure, axes: Sequence[Axes] | None = None, *, own: bool = True) -> None:
    """One legend for all panels. It stands above them, clear of the data, in a figure of our `own`.

    In a user's figure it goes inside the first of `axes`.
    """
    axes = figure.axes if axes is None else axes
    pairs = (zip(*axis.get_legend_handles_labels()) for axis in axes)
    entries = {label: handle for pair in pairs for handle, label in pair}
    given = list(entries.values()), list(entries)
    with styled():
        if entries and own:
            inches = 0.7 + 0.065 * max(map(len, entries))
            columns = min(len(entries), max(1, int(figure.get_figwidth() / inches)))
            style: dict[str, Any] = {"ncols": columns, "frameon": False, "handlelength": 3.2}
            figure.legend(*given, loc="outside upper center", **style)
        elif entries:
            axes[0].legend(*given)


def with_legend(figure: Figure, axes: Sequence[Axes], given: Panels) -> Figure:
    """The figure with its `legend`. It is our own unless the user has `given` the axes."""
    legend(figure, axes, own=given is None)
    return figure


def bands(
    times: Float[ArrayLike, " time"],
    runs: Mapping[Any, Float[ArrayLike, "runs time"] | None],
    *,
    level: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Medians and quartiles of positive records by name, on logarithmic axes.

    Args:
        times: Of the records.
        runs: `None` draws nothing and keeps a style free, so that panels can share a legend.
        level: Where a grey line marks a threshold.
        ax: On the user's axes, the legend is left to `legend`.
    """
    figure, (axis,) = panels(ax, 1)
    axis.set(xscale="log", yscale="log")
    for index, (name, values) in enumerate(runs.items()):
        if values is not None:
            band(axis, times, quartiles(values), index, str(name))
    if level is not None:
        axis.axhline(level, color="grey", linewidth=0.8)
    if ax is None:
        legend(figure)
    return figure


def band(
    ax: Axes,
    x: Float[ArrayLike, " points"],
    middle_low_high: Sequence[ArrayLike] | np.ndarray,
    index: int,
    label: str | None,
    **style: Any,
) -> None:
    """A line in the style of series `index`, in a band. Set the scales of `ax` first."""
    x, (middle, low, high) = np.asarray(x, float), np.asarray(middle_low_high, float)
    if ax.get_xscale() == "log":
        x, middle, low, high = (values[x > 0] for values in (x, middle, low, high))
    if len(x) > _MOST_POINTS:
        space = np.geomspace if ax.get_xscale() == "log" else np.linspace
        starts = np.unique(np.searchsorted(x, space(x[0], x[-1], _MOST_POINTS)[:-1]))
        counts = np.diff(starts, append=len(x))
        x, middle = (np.add.reduceat(values, starts) / counts for values in (x, middle))
        low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
    # Markers of different series are staggered, so that they do not hide each other.
    spacing = (0.03 * (index % 5), 1 / _MARKERS_PER_LINE) if len(x) > 2 * _MARKERS_PER_LINE else 1
    style = series(index) | {"markevery": spacing, "linewidth": 1.2} | style
    shown = np.where(np.isfinite(middle), middle, np.nan)
    ax.plot(x, shown, label=None if label is None else literal(label), **style)
    ax.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def points(
    ax: Axes, x: np.ndarray, mean: np.ndarray, error: np.ndarray, index: int, **style: Any
) -> None:
    """Open markers in the style of series `index`, with bars of two errors."""
    style |= series(index) | {"linestyle": "", "markerfacecolor": "white", "elinewidth": 0.8}
    ax.errorbar(x, mean, 2 * error, **style)


def quartiles(values: Float[ArrayLike, "runs points"]) -> Float[np.ndarray, "3 points"]:
    """The median and the quartiles over runs, for `band`. A run that diverged counts as largest."""
    values = np.where(np.isnan(values), np.inf, values)
    return np.quantile(values, [0.5, 0.25, 0.75], axis=0, method="nearest")


def plain_ticks(axis: Axes) -> None:
    """Over a decade or two, Matplotlib's labels on a logarithmic axis are too few, or overlap."""
    for side in (axis.xaxis, axis.yaxis):
        low, high = sorted(side.get_view_interval())
        if side.get_scale() == "log" and high / low < 300:
            spread = ticker.LogLocator(subs=(1, 2, 5) if high / low < 20 else (1, 3))
            side.set_major_locator(ticker.MaxNLocator(5) if high / low < 5 else spread)
            side.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            side.set_minor_formatter(ticker.NullFormatter())
