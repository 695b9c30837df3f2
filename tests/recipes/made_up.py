"""Results that are made up, so that a recipe's verdict can be fed the opposite of the real one."""

import numpy as np

import hierflow as hf


def sweep(times, thresholds=None, final=0.5):
    """Runs of 100 steps with these `(rates, seeds, sectors)` learning times. NaN diverges."""
    times, steps = np.asarray(times, float)[:, :, None], np.arange(101)
    start = 2 + 1e-3 * np.arange(times.shape[1])[:, None, None]  # Each seed is a run of its own.
    errors = np.where(np.isnan(times), np.nan, np.where(steps[:, None] >= times, final, start))
    thresholds = 1.0 if thresholds is None else thresholds
    return hf.dynamics.Sweep.of(0.1 * 2.0 ** np.arange(len(times)), errors, thresholds, steps)


def orders(time, **options):
    """Eight runs that learn orders 2 to 4 at about this step."""
    times = time + np.arange(8)[None, :, None] % 3 + np.zeros(5)
    return sweep(times, [-np.inf, -np.inf, 1, 1, 1], **options)


class Listener:
    """Stands in for a study, and keeps its answer."""

    def __init__(self):
        self.said = ""

    def answer(self, text):
        self.said += text + "\n"

    def __getattr__(self, name):
        return lambda *arguments, **keywords: None


def said(report, *arguments):
    report(study := Listener(), *arguments)
    return study.said
