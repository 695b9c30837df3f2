"""Tuning several optimizers in a study, and reporting them."""

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .. import plot
from .._core.results import Evidence
from ..dynamics import Panel
from ..task import Task, Tuning
from .study import Study


def tune_panel(study: Study, tune: Tuning, task: Task, optimizers: Mapping[str, Callable]) -> Panel:
    """Check that every optimizer can train the task, then tune each in a stage of its own."""
    tune.check(task, optimizers)
    return Panel(study.stages("Tuning", functools.partial(tune, task), optimizers))


def answer_panel(study: Study, panel: Panel, pairs: list[tuple[str, str]], setting: str) -> None:
    """Answer whether an optimizer learns at other times than its baseline, and store the runs.

    The summary gets `best`, `optimizers` and `orders`. The arrays get `steps`, `thresholds`,
    `sector_errors` and `learning_times`.

    Args:
        study: Receives the answer, and the panel's warnings as notes.
        panel: The tuned optimizers.
        pairs: Names with their baselines. The first is the question, and each gets a sentence.
        setting: A sentence on where the finding holds.
    """
    study.answer(panel.changes(*pairs[0]))
    for name, baseline in pairs:
        study.answer(panel.contrast(name, baseline))
    study.answer(f"Brackets are 95% intervals over {panel.first.seeds} paired seeds. {setting}")
    for warning in panel.warnings:
        study.note(warning)
    study.summary(optimizers=list(panel.sweeps), orders=panel.orders, best=panel.best)
    study.arrays(
        steps=panel.first.record_steps,
        thresholds=panel.first.thresholds,
        sector_errors=np.stack([sweep.errors for sweep in panel.sweeps.values()]),
        learning_times=np.stack([sweep.held_out(sweep.times) for sweep in panel.sweeps.values()]),
    )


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
