"""The figures and tables with which a study reports tuned optimizers."""

from collections.abc import Callable, Iterable

from .. import plot
from .._core.results import Evidence
from ..dynamics import Panel
from .study import Study


def report_panel(
    study: Study, panel: Panel, pairs: Iterable[tuple[str, str]], *, times: str = "times"
) -> None:
    """Add the figures `sectors` and `rates`, and the tables `tuning`, `risks` and `seeds`.

    A panel with thresholds also gets the figure `crossings`, and the tables behind it.

    Args:
        study: Receives them.
        panel: The tuned optimizers.
        pairs: Names with their baselines, for the tables `differences` and `risks`.
        times: The name of the table of learning times.
    """
    pairs = list(pairs)

    def figure(name: str, draw: Callable, caption: str) -> None:
        study.figure(name, draw(panel), caption=caption, evidence=Evidence.MEASUREMENT)

    def table(name: str, rows: list, caption: str) -> None:
        if rows:
            study.table(name, rows, caption=caption, evidence=Evidence.MEASUREMENT)

    level = " Below the grey line, it is learned." if panel.orders else ""
    figure("sectors", plot.sectors, f"Medians and quartiles at the best rates.{level}")
    if panel.orders:
        caption = "Median learning times and 95% intervals. Ticks are runs."
        figure("crossings", plot.crossings, caption)
    never = " Never counts as twice the steps." if panel.first.goal == "time" else ""
    figure("rates", plot.tuning, f"The goal by rate. Rings mark the choice.{never}")

    table(times, panel.times(), "Median learning times, with 95% intervals.")
    caption = "Mean paired differences in steps. A run that never learns counts as the last step."
    table("differences", panel.differences(pairs), caption)
    table("risks", panel.risks(pairs), "Median final risks compared, with 95% intervals.")
    table("tuning", panel.tuning(), "The best rates, and the median final risks.")
    study.table("seeds", panel.runs(), report=False)
