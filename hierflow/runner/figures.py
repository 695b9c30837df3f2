"""Figures in one colour-blind-safe style. Matplotlib is imported by the first figure."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
}
_PANEL_INCHES = (3.7, 2.9)
DOTS_PER_INCH = 150

_scopes: list[contextlib.ExitStack] = []


def subplots(rows: int = 1, columns: int = 1, **keywords: Any) -> tuple["Figure", Any]:
    """A figure and its axes, as from `pyplot.subplots` but with no window and no global figure.

    The size follows the grid unless `figsize` is given. `"C0"` to `"C9"` are colour-blind-safe.
    Inside a study the style holds until the study ends; Matplotlib's settings are then restored.

    Args:
        rows: Rows of panels.
        columns: Columns of panels.
        **keywords: `figsize`, and whatever `Figure.subplots` takes, such as `sharey`.
    """
    from matplotlib.figure import Figure

    if _scopes:
        _scopes[-1].enter_context(_style())
    width, height = _PANEL_INCHES
    size = keywords.pop("figsize", (max(width * columns, 5.6), max(height * rows, 3.3)))
    with _style():
        figure = Figure(figsize=size, layout=keywords.pop("layout", "constrained"))
        return figure, figure.subplots(rows, columns, **keywords)


def literal(text: object) -> str:
    """Someone's text as a Matplotlib label: `$` opens no formula, and `_` hides no legend entry."""
    escaped = str(text).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + escaped if escaped.startswith("_") else escaped


@contextlib.contextmanager
def style_scope() -> Iterator[None]:
    """Within this block, the style stays on from the first `subplots`."""
    with contextlib.ExitStack() as scope:
        _scopes.append(scope)
        scope.callback(_scopes.pop)
        yield


def render(figure: "Figure") -> dict[str, bytes]:
    """The figure as PNG and as PDF, by suffix."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    if not isinstance(figure, Figure):
        raise TypeError(f"Expected a Matplotlib figure, but got a {type(figure).__name__}.")
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(figure)
    _thin_log_ticks(figure)
    _keep_broken_formulas_as_text(figure)
    # With a layout engine in place, each `savefig` would lay the figure out and draw it twice.
    FigureCanvasAgg(figure)
    figure.set_dpi(DOTS_PER_INCH)
    if (engine := figure.get_layout_engine()) is not None:
        engine.execute(figure)
        figure.set_layout_engine(None)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DOTS_PER_INCH)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def _style() -> contextlib.AbstractContextManager[None]:
    import matplotlib

    return matplotlib.rc_context(_STYLE)


def _thin_log_ticks(figure: "Figure") -> None:
    """Minor ticks over several decades say little, and each is costly to lay out."""
    from matplotlib.ticker import LogLocator, NullLocator

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log" and isinstance(axis.get_minor_locator(), LogLocator):
            low, high = sorted(axis.get_view_interval())
            if high > 100 * low:
                axis.set_minor_locator(NullLocator())


def _keep_broken_formulas_as_text(figure: "Figure") -> None:
    """A label that only looks like a formula must not cost a study its report."""
    from matplotlib import cbook, mathtext, text

    for label in figure.findobj(text.Text):
        if label.get_parse_math() and cbook.is_math_text(label.get_text()):
            try:
                for line in filter(cbook.is_math_text, label.get_text().split("\n")):
                    mathtext.MathTextParser("path").parse(line)
            except ValueError:
                label.set_parse_math(False)
