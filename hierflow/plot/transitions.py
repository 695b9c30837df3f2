"""Spectra along a ratio or along training: the outliers' branches, and where they exist."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from ..spectra import Agreement, Prediction, Region, Spectrum
from .lines import Panels, panels, with_legend
from .style import literal

Path = Mapping[float, Spectrum | Prediction]
Points = Mapping[float, Spectrum | Agreement]

ALIGNED = 0.1
"""From this teacher alignment on, an outlier is drawn as aligned."""
_FINE = 64
_DOTS: dict = {"fmt": "o", "color": "C1", "markerfacecolor": "white", "markersize": 3, "capsize": 0}
_THIN: dict = {"color": "0.35", "linewidth": 0.7, "linestyle": "--", "label": "other outlier"}
_REGIONS = {"left": ("C0", "///", "below the bulk"), "right": ("C1", "\\\\\\\\", "above the bulk")}


def branches(
    predicted: Path,
    measured: Points | None = None,
    *,
    against: Literal["step", "ratio"] = "step",
    ax: Axes | None = None,
) -> Figure:
    """The predicted bulk and its outliers as lines, over measured eigenvalues as points.

    Outliers are joined by their rank from the outside, and a branch is bold where its alignment
    with the teacher is at least 0.1. If a prediction has critical ratios, each branch
    starts at its own. The bulk is shaded from edge to edge, so a point inside it is an outlier in a
    gap between bands. The axis of eigenvalues is linear near zero and logarithmic beyond.

    Args:
        predicted: By step or by ratio.
        measured: Likewise. Their edges and outliers are drawn with two standard errors.
        against: What the keys are.
    """
    figure, (axis,) = panels(ax, 1)
    _draw_path(axis, predicted, measured or {})
    _eigenvalue_axis(axis, predicted.values())
    if against == "ratio":
        ratio_axis(axis.xaxis)
    return with_legend(figure, [axis], ax)


def trajectories(
    runs: Mapping[str, tuple[Mapping[str, Path], Mapping[str, Points]]], *, ax: Panels = None
) -> Figure:
    """A grid of `branches` along training, with a column for each run.

    Args:
        runs: By name, the predicted and the measured paths, each by the kind of samples.
    """
    cells = [(name, kind) for kind in next(iter(runs.values()))[0] for name in runs]
    figure, axes = panels(ax, len(cells), len(cells) // len(runs), sharex=True, sharey=True)
    for axis, (name, kind) in zip(axes, cells):
        _draw_path(axis, runs[name][0][kind], runs[name][1].get(kind, {}))
        axis.set_title(literal(f"{name}, {kind} samples"))
    every = [each for name, kind in cells for each in runs[name][0][kind].values()]
    for axis in axes:
        _eigenvalue_axis(axis, every)
        if ax is None:
            axis.label_outer()
    return with_legend(figure, axes, ax)


def _draw_path(axis: Axes, predicted: Path, measured: Points) -> None:
    x, path = np.array(sorted(predicted), float), [predicted[key] for key in sorted(predicted)]
    unpacked = [_unpack(each) for each in path]
    edges = np.array([each[0] for each in unpacked])
    shade: dict = {"color": "0.85", "linewidth": 0, "label": "predicted bulk"}
    axis.fill_between(x, *np.where(np.isfinite(edges), edges, [*map(_ends, path)]).T, **shade)
    critical = {
        index: np.asarray(found.critical_ratios)
        for index, found in enumerate(path)
        if isinstance(found, Prediction) and found.critical_ratios is not None
    }
    for side, edge in zip((-1, 1), edges.T):
        outside = [side * (found[1] - end) > 0 for found, end in zip(unpacked, edge)]
        ranked = [np.flatnonzero(each)[::-side] for each in outside]  # The outermost first.
        for rank in range(max(map(len, ranked))):
            table = np.c_[x, edge, np.full((len(x), 2), np.nan)]
            start = np.nan
            for index in (i for i, places in enumerate(ranked) if rank < len(places)):
                place = ranked[index][rank]
                table[index, 2:] = [part[place] for part in unpacked[index][1:]]
                start = critical[index][place] if index in critical else start
            _branch(axis, table, start, getattr(path[0], "along", "the teacher"))
    for key, found in measured.items():
        mean, error = np.hstack([found.edges, found.outliers])
        axis.errorbar(key + 0 * mean, mean, 2 * error, elinewidth=0.7, label="measured", **_DOTS)
    _step_axis(axis)


def _step_axis(axis: Axes) -> None:
    axis.set_xlabel("step")
    axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))


def _unpack(found: Spectrum | Prediction) -> tuple[np.ndarray, ...]:
    """The edges, the outliers and their alignments."""
    if isinstance(found, Spectrum):
        if found.outliers is None:
            raise ValueError("A spectrum without a bulk has no branches. Plot its `leading`.")
        return found.edges.mean, found.outliers.mean, found.alignments.mean
    return tuple(map(np.asarray, (found.edges, found.locations, found.teacher_overlaps)))


def _ends(found: Spectrum | Prediction) -> np.ndarray:
    """Where the shading stops on a side that has no edge."""
    return found.extremes.mean if isinstance(found, Spectrum) else np.asarray(found.edges)


def _branch(axis: Axes, table: Float[np.ndarray, "points 4"], start: float, along: str) -> None:
    """One outlier, from rows of `(x, edge, location or NaN, alignment)`. It may `start` between."""
    x, edge, values, alignments = table.T
    if x[0] < start < x[-1]:
        place, height = np.searchsorted(x, start), np.interp(np.log(start), np.log(x), edge)
        row = np.array([start, height, np.nan, 0])
        x, edge, values, alignments = np.insert(table, place, row, 0).T
        axis.plot(start, height, "D", color="0.1", markersize=3, zorder=4, label="critical ratio")
    there = np.isfinite(values)
    values, aligned = np.where(there, values, edge), alignments >= ALIGNED
    bold: dict = {"color": "C0", "linewidth": 1.5, "label": f"outlier aligned with {along}"}
    for i in np.flatnonzero(there[:-1] | there[1:]):
        axis.plot(x[i : i + 2], values[i : i + 2], **bold if aligned[i : i + 2].any() else _THIN)


def _eigenvalue_axis(axis: Axes, path: Iterable[Spectrum | Prediction]) -> None:
    """Linear up to the edge nearer zero, and with ticks of like spacing on both sides of zero."""
    edges = np.abs([np.clip(_unpack(each)[0], *_ends(each)) for each in path])
    size = max(np.quantile(edges.min(1), 0.25), np.median(edges.max(1)) / 20)
    axis.set_yscale("asinh", linear_width=size)
    axis.autoscale_view()
    round_numbers = np.outer(10.0 ** (np.floor(np.log10(size)) + np.arange(-1, 6)), [1, 2, 5])
    ticks = round_numbers[round_numbers > size / 2]
    ticks, (low, high) = np.concatenate([-ticks, [0], ticks]), axis.get_ylim()
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    axis.set_yticks(ticks, [f"{tick:g}".replace("-", "\N{MINUS SIGN}") for tick in ticks])
    axis.set_yticks([], minor=True)
    axis.set_ylabel("eigenvalue")


def outlier_region(region: Region | Mapping[str, Region], *, ax: Panels = None) -> Figure:
    """The steps and ratios with an outlier that is aligned with the teacher, hatched by its side.

    Dots mark the points that were solved, and the boundary is interpolated between them.

    Args:
        region: From `hf.spectra.outlier_region`, or several by name, one for each panel.
    """
    named = dict(region) if isinstance(region, Mapping) else {"": region}
    figure, axes = panels(ax, len(named), sharey=True)
    for axis, (name, each) in zip(axes, named.items()):
        if min(len(each.ratios), len(each.steps)) < 2:
            raise ValueError("Drawing a region takes at least two ratios and two steps.")
        # The boundary is interpolated in the logarithm of the ratio, as in `Region.critical_ratio`.
        fine = np.geomspace(each.ratios[0], each.ratios[-1], _FINE)
        for side, margins in each.margins.items():
            colour, hatch, words = _REGIONS[side]
            look = {"edgecolor": colour, "facecolor": "none", "linewidth": 1.2}
            values = [np.interp(np.log(fine), np.log(each.ratios), row) for row in margins.mean.T]
            grid = each.steps, fine, np.transpose(values)
            axis.contourf(*grid, [0, np.abs(values).max() + 1], hatches=[hatch]).set(**look)
            axis.fill_between([], [], label=f"aligned outlier {words}", hatch=hatch, **look)
        solved = np.reshape(np.meshgrid(each.steps, each.ratios), (2, -1))
        axis.plot(*solved, ".", color="0.2", markersize=3, clip_on=False)
        ratio_axis(axis.yaxis)
        axis.set(yticks=each.ratios, title=literal(name))
        _step_axis(axis)
        axis.grid(False)
        if ax is None:
            axis.label_outer()
    return with_legend(figure, axes, ax)


def ratio_axis(axis: Axis) -> None:
    """A logarithmic axis of the ratio, whose ticks are plain numbers."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())
    axis.set_label_text("ratio $n/d$")
