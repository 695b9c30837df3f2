"""Turning a figure into the files of a report."""

import io
import sys

from matplotlib import cbook, mathtext, text
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from .report import DOTS_PER_INCH


def render(figure: Figure) -> dict[str, bytes]:
    """The figure as PNG and as PDF, by suffix."""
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


def _thin_log_ticks(figure: Figure) -> None:
    """Minor ticks over several decades say little, and each is costly to lay out."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log" and isinstance(axis.get_minor_locator(), LogLocator):
            low, high = sorted(axis.get_view_interval())
            if high > 100 * low:
                axis.set_minor_locator(NullLocator())


def _keep_broken_formulas_as_text(figure: Figure) -> None:
    """A label that only looks like a formula must not cost a study its report."""
    for label in figure.findobj(text.Text):
        if label.get_parse_math() and cbook.is_math_text(label.get_text()):
            try:
                for line in filter(cbook.is_math_text, label.get_text().split("\n")):
                    mathtext.MathTextParser("path").parse(line)
            except ValueError:
                label.set_parse_math(False)
