"""Tuning several optimizers in a study, and reporting them."""

import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .. import plot
from .._core.results import Evidence
from ..dynamics import Panel, ScalingLaw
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
    figure = functools.partial(study.figure, evidence=Evidence.MEASUREMENT)
    table = functools.partial(study.table, evidence=Evidence.MEASUREMENT)
    level = " Below the grey line, it is learned." if panel.orders else ""
    figure("sectors", plot.sectors(panel), f"Medians and quartiles at the best rates.{level}")
    if panel.orders:
        figure("crossings", plot.crossings(panel), "Medians and 95% intervals. Ticks are runs.")
        table(times, panel.times(), "Median learning times, with 95% intervals.")
    if rows := panel.differences(pairs):
        caption = "Mean paired differences in steps. Never learning counts as the last step."
        table("differences", rows, caption)
    never = " Never counts as twice the steps." if panel.first.goal == "time" else ""
    figure("rates", plot.tuning(panel), f"The goal by rate. Rings mark the choice.{never}")
    if pairs:
        table("risks", panel.risks(pairs), "Median final risks compared, with 95% intervals.")
    table("tuning", panel.tuning(), "The best rates, and the median final risks.")
    study.table("seeds", panel.runs(), report=False)


def report_laws(study: Study, laws: Mapping[str, ScalingLaw], name: str, setting: str) -> None:
    """Answer whether each speed-up over the first law changes with the budget.

    Each sentence begins with `setting`, such as "At size 64". The table and figure are `name`.
    """
    (first, baseline), *others = laws.items()
    for optimizer, law in others:
        trend, status = law.trend(baseline), law.status.then(baseline.status)
        verdict = {1: "grows", -1: "shrinks", 0: "has no resolved trend"}[trend.side()]
        if not status or np.isnan(trend.value):
            verdict = f"has no known trend ({'too few budgets overlap' if status else status.name})"
        if not np.isnan(trend.value):
            speedups = ", ".join(f"{each:.2f}" for each in law.speedup(baseline))
            verdict += f": it is {speedups} at {law.budgets.tolist()} steps"
            verdict += f", and its slope in logarithms is {trend:.2f}"
        study.answer(f"{setting}, {optimizer}'s speed-up over {first} {verdict}.")
    rows = [
        {"optimizer": optimizer, "steps": steps, law.sweeps[0].risk_name: risk, "speedup": speedup}
        for optimizer, law in laws.items()
        for steps, risk, speedup in zip(law.budgets, law.risks, law.speedup(baseline))
    ]
    caption = f"{setting}, tuned at each budget. A speed-up is unknown beyond {first}'s risks."
    study.table(name, rows, caption, evidence=Evidence.MEASUREMENT)
    study.figure(name, plot.budgets(laws), caption, evidence=Evidence.MEASUREMENT)
