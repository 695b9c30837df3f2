"""Figures in one colour-blind-safe style."""

import contextlib
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .._core.scope import keep_for_the_study

# Okabe and Ito's palette, with its faint yellow replaced by three of Paul Tol's muted colours.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222"),
    *("#882255", "#999933", "#332288"),
)
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler('color', {list(_COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "errorbar.capsize": 2,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.6,
    "legend.edgecolor": "#DDDDDD",
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Many journals refuse the default Type 3 fonts.
    "ps.fonttype": 42,
}
_PANEL_INCHES = (3.7, 2.9)
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 3)))
_MARKERS = "osD^vP*Xh<"


class _StyledFigure(Figure):
    """Fonts are chosen when a figure is saved, so the style must hold then too."""

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with styled():
            super().savefig(*arguments, **keywords)


def subplots(rows: int = 1, columns: int = 1, **keywords: Any) -> tuple[Figure, Any]:
    """A figure and its axes, as from `pyplot.subplots` but with no window and no global figure.

    The size follows the grid unless `figsize` is given. `"C0"` to `"C9"` are colour-blind-safe.
    Inside a study the style holds until the study ends; Matplotlib's settings are then restored.

    Args:
        rows: Rows of panels.
        columns: Columns of panels.
        **keywords: `figsize`, and whatever `Figure.subplots` takes, such as `sharey`.
    """
    keep_for_the_study(styled())
    width, height = _PANEL_INCHES
    size = keywords.pop("figsize", (max(width * columns, 5.6), max(height * rows, 3.3)))
    with styled():
        figure = _StyledFigure(figsize=size, layout=keywords.pop("layout", "constrained"))
        return figure, figure.subplots(rows, columns, **keywords)


def series(index: int) -> dict[str, Any]:
    """The colour, dashes and marker of a series, which tell it from the others also in grey."""
    cycles = {"color": _COLOURS, "linestyle": _DASHES, "marker": _MARKERS}
    return {name: choices[index % len(choices)] for name, choices in cycles.items()}


def literal(text: object) -> str:
    """Someone's text as a Matplotlib label: `$` opens no formula, and `_` hides no legend entry."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


def styled() -> contextlib.AbstractContextManager[None]:
    """Matplotlib's settings for the style, within a block."""
    return matplotlib.rc_context(_STYLE)
