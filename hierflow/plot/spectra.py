"""One spectrum in a figure: the density of its bulk, and a mark for each outlier."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import spectra
from .._core.results import Estimate, Evidence
from .lines import panels, with_legend
from .style import literal, series
from .transitions import ALIGNED, outlier_region, ratio_axis

Result = (
    spectra.Spectrum
    | spectra.Prediction
    | spectra.Measurement
    | spectra.BlockWishart
    | spectra.BulkSolution
    | spectra.Blocks
    | spectra.Edges
    | spectra.Outliers
    | spectra.Eigenpairs
    | spectra.LanczosDensity
    | spectra.Agreement
    | spectra.Spikes
    | spectra.Detachment
    | spectra.Region
)

_POINTS, _BINS, _NODES = 160, 60, 1024
_PEAKED, _DEPTH = 20, 1e-4
"""A peak of this many times the median calls for a logarithmic axis, down to this share of it."""
_TAG = "spectrum"


class _Parts(NamedTuple):
    """What a result has to show. `marks` are eigenvalues, and `curve` is `(x, density)`."""

    label: str
    curve: tuple = ((), ())
    marks: Estimate = Estimate((), ())
    alignments: ArrayLike = 0.0
    along: str = "the teacher"


def spectrum(
    result: Result | Mapping[str, Result],
    *,
    x: Float[ArrayLike, " points"] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw any result of `hf.spectra`, or several by name. Calls on one `ax` add up.

    A density is a line, and outliers are marks with two standard errors, filled if their alignment
    is at least 0.1. `Blocks` show their own eigenvalues. A `Detachment` shows its
    margins, `Spikes` the chance of an eigenvalue beyond each point, and a `Region` its map.

    Args:
        result: A dict's keys become the labels.
        x: Where to draw a density. A `BulkSolution` needs the points at which it was solved.
    """
    if isinstance(result, spectra.Region):
        return outlier_region(result, ax=ax)
    figure, (axis,) = panels(ax, 1)
    for name, each in result.items() if isinstance(result, Mapping) else [(None, result)]:
        style = series(sum(line.get_gid() == _TAG for line in axis.lines)) | {"gid": _TAG}
        if isinstance(each, spectra.Detachment):
            _margins(axis, each, name, style)
        elif isinstance(each, spectra.Spikes):
            chance = each.chance_beyond(points := each.span() if x is None else x)
            label = literal(name or f"d = {each.dimension}")
            axis.plot(points, chance, **style | {"marker": "", "label": label})
            axis.set(xlabel="eigenvalue", ylabel="chance that some sample passes it")
        else:
            parts = _parts(each, x)
            _draw(axis, parts._replace(label=literal(name or parts.label)), style)
    return with_legend(figure, [axis], ax)


def _parts(result: Result, x: ArrayLike | None) -> _Parts:
    def over(low: ArrayLike, high: ArrayLike) -> np.ndarray:
        spread = np.linspace(np.asarray(low), np.asarray(high), _POINTS)
        return spread if x is None else np.asarray(x, float)

    def exact(values: ArrayLike | list) -> Estimate:
        return Estimate(np.asarray(values), np.zeros(np.shape(values)))

    match result:
        case spectra.Spectrum():
            measured = result.evidence is Evidence.MEASUREMENT
            label = f"{'measured' if measured else 'predicted'}, {result.samples} samples"
            edges = result.edges.mean
            points = over(*np.where(np.isfinite(edges), edges, result.extremes.mean))
            curve = points, result.density(points).mean
            if np.isnan(edges).all():  # Without a bulk, the leading eigenvalues get the marks.
                return _Parts(label, curve, result.leading)
            return _Parts(label, curve, result.outliers, result.alignments.mean, result.along)
        case spectra.Prediction():
            curve, marks = _parts(result.bulk, x).curve, result.estimate("locations")
            return _Parts(f"predicted, {result.label}", curve, marks, result.teacher_overlaps)
        case spectra.BlockWishart():
            points = over(*result.edges())
            return _Parts("predicted bulk", (points, result.thinned(_NODES).density(points)))
        case spectra.BulkSolution():
            if np.shape(x) != result.density.shape:  # type: ignore[arg-type]
                raise ValueError("Pass as x= the points at which this BulkSolution was solved.")
            return _Parts("predicted bulk", (np.ravel(over(0, 1)), np.ravel(result.density)))
        case spectra.Measurement():
            values, bulk = np.asarray(result.eigenvalues), np.asarray(result.bulk_eigenvalues)
            outside = (values < bulk.min(initial=np.inf)) | (values > bulk.max(initial=-np.inf))
            marks, aligned = exact(values[outside]), result.teacher_overlaps[outside]
            return _Parts(f"measured, {result.label}", _histogram(bulk), marks, aligned)
        case spectra.Blocks():
            return _Parts(f"blocks, {result.label}", _histogram(np.linalg.eigvalsh(result.blocks)))
        case spectra.LanczosDensity():
            low, high = result.nodes.min(), result.nodes.max()
            points = over(low - (high - low) / 20, high + (high - low) / 20)
            return _Parts("Lanczos quadrature", (points, result.density(points).mean))
        case spectra.Agreement():
            return _Parts("measured", marks=result.outliers, alignments=result.alignments.mean)
        case spectra.Outliers():
            marks = exact(result.locations)
            return _Parts("outliers", marks=marks, alignments=result.teacher_overlaps)
        case spectra.Edges():
            return _Parts("edges", marks=exact([result.left, result.right]))
        case spectra.Eigenpairs():
            return _Parts("eigenvalues", marks=Estimate(result.values, result.residual_norms / 2))
    raise TypeError(f"Pass a result of hf.spectra, or a dict of them, not {type(result).__name__}.")


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    heights, bins = np.histogram(values, _BINS)
    return np.repeat(bins, 2)[1:-1], np.repeat(heights / max(values.size, 1) / np.diff(bins), 2)


def _draw(axis: Axes, parts: _Parts, style: dict) -> None:
    (points, density), (marks, errors) = np.asarray(parts.curve), np.asarray(parts.marks, float)
    style |= {"markerfacecolor": "white", "marker": style["marker"] if marks.size else ""}
    row = sum(line.get_gid() == _TAG for line in axis.lines)
    style |= {"linestyle": style["linestyle"] if points.size else "", "linewidth": 1.2}
    axis.plot(points, density, markevery=[], label=parts.label, **style)
    if (density > 0).any() and np.nanmax(density) > _PEAKED * np.median(density[density > 0]):
        peak = max(np.nanmax(each.get_ydata(), initial=0) for each in axis.lines)
        axis.set(yscale="log", ylim=(_DEPTH * peak, 2 * peak))
    # The marks of each result have a row of their own, at a fixed share of the panel's height.
    heights, place = np.full(len(marks), 0.1 + 0.07 * row), axis.get_xaxis_transform()
    reach, colour = 2 * np.nan_to_num(errors), style["color"]
    axis.hlines(heights, marks - reach, marks + reach, colour, linewidth=0.8, transform=place)
    faces = np.where(np.broadcast_to(parts.alignments, marks.shape) >= ALIGNED, colour, "white")
    dots = {"marker": style["marker"] or "o", "edgecolors": colour, "zorder": 3, "s": 22}
    axis.scatter(marks, heights, facecolors=faces, transform=place, **dots)
    axis.update_datalim(np.c_[marks, heights], updatey=False)
    axis.autoscale_view()
    axis.set(xlabel="eigenvalue", ylabel="density")
    if (faces == colour).any():
        axis.plot([], [], "o", color="0.2", label=f"filled: aligned with {parts.along}")


def _margins(axis: Axes, found: spectra.Detachment, name: str | None, style: dict) -> None:
    mean, error = found.margins
    axis.plot(found.points, mean, label=literal(name or f"{found.side} edge"), **style)
    axis.vlines(found.points, mean - 2 * error, mean + 2 * error, style["color"], linewidth=0.8)
    axis.axhline(0, color="0.2", linewidth=0.6)
    if found.outcome == "detaches":
        axis.plot(found.value.mean, 0, "*", color=style["color"], markersize=11)
    axis.set(xlabel="step", ylabel="margin: an outlier where it is positive")
    if found.varied == "ratio":
        ratio_axis(axis.xaxis)
