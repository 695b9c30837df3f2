"""Each answer is computed: made-up results turn it either way."""

import numpy as np
import pytest
from hierflow.recipes import (
    escape_times,
    hierarchy,
    muon_panel,
    published,
    sample_threshold,
    sector_times,
    tune_muon,
)

import hierflow as hf
from tests.recipes.made_up import orders, said, sweep


@pytest.mark.parametrize(
    "time, words",
    [
        (20, "learns orders 2, 3 and 4 earlier"),
        (80, "learns orders 2, 3 and 4 later"),
        (50, "show no order"),
        (np.nan, "No verdict"),
    ],
)
def test_sector_times_and_the_panel(time, words):
    names = ["SGD", "gradient descent", "Adam", "Muon a=1", muon_panel.AIDED]
    panel = hf.dynamics.Panel({name: orders(50) for name in names} | {"Muon a=0": orders(time)})
    assert words in said(sector_times.report, panel, "")
    assert words in said(muon_panel.report, panel)


def test_hierarchy():
    def answer(dropped, flat, plain=50):
        cases = lambda **times: {getattr(hierarchy, name): orders(t) for name, t in times.items()}
        found = {("time", "Adam"): cases(PLAIN=plain, DROPPED=dropped, FLAT=flat)}
        found["samples", "Adam"] = cases(PLAIN=plain, FLAT=flat, SHALLOW=50)
        return said(hierarchy.report_controls, hierarchy.Options(seeds=8), found)

    assert "in time for Adam, and in samples for none" in answer(np.inf, 50)
    assert "in time for none of the optimizers, and in samples for Adam" in answer(20, 80)
    assert hierarchy.effect(orders(20), orders(50), 3) == "hastened"
    assert "2 controls get no verdict" in answer(np.nan, 50)
    assert "8 controls get no verdict" in answer(80, 80, np.inf)


def test_sample_threshold():
    def series(factor, power):
        sizes, levels = 4 ** np.arange(8), [-np.inf, -np.inf, 1, 1, 1]
        errors = lambda n, d: np.full((1, 6, 1, 5), factor * d**power / n)
        at = lambda n, d: hf.dynamics.Sweep.of([0.1], errors(n, d), levels, [9], goal="risk")
        return [hf.dynamics.SampleThreshold(sizes, [at(n, d) for n in sizes]) for d in (4, 16)]

    answer = lambda muon: said(
        sample_threshold.report, [4, 16], {"SGD": series(8, 1), "Muon a=0": muon}
    )
    assert "fewer samples for order 2" in answer(series(4, 1))
    assert "more samples" in answer(series(8, 2)) and "order 3 2.00 [2.00" in answer(series(8, 2))
    assert "do not show" in answer(series(8, 1)) and "No verdict" in answer(series(1e9, 1))


def test_escape_times():
    def answer(sgd, muon):
        runs = lambda times: [sweep(t + np.arange(-4, 4)[None, :, None]) for t in times]
        sweeps = {(1, "SGD"): runs(sgd), (1, "Muon"): runs(muon)}
        return said(escape_times.report, [10**4, 4 * 10**4], [1, 1], sweeps)

    assert "consistent with the law d" in answer((20, 80), (20, 80))
    assert "flatter than the law" in answer((40, 40), (20, 80))
    assert "steeper than SGD" in answer((40, 40), (20, 80))
    assert "flatter than SGD" in answer((20, 80), (40, 40))
    assert "most runs of Muon never left" in answer((20, 80), (20, np.inf))


def test_tune_muon():
    def answer(*finals):
        errors = np.reshape(finals, (3, 1, 1, 1, 1)) * np.linspace(1, 1.001, 16).reshape(1, 8, 2, 1)
        sweeps = [
            hf.dynamics.Sweep.of(np.zeros((1, 18)), each, None, [0, 9], goal="risk")
            for each in errors
        ]
        return said(tune_muon.report, hf.dynamics.Panel(dict(zip(tune_muon.FAMILIES, sweeps))))

    assert "beats the best constant" in answer(0.5, 0.1, 0.2)
    assert "loses to the best schedule" in answer(0.5, 0.1, 0.2)
    assert "loses to the best constant" in answer(0.1, 0.5, 0.2)


def test_the_trend_of_a_speed_up():
    def law(budgets, power, factor=1.0):
        risks = lambda n: factor * n**-power * np.linspace(1, 1.01, 8).reshape(1, 8, 1, 1)
        sweeps = [hf.dynamics.Sweep.of([0.1], risks(n), None, [n], goal="risk") for n in budgets]
        return hf.dynamics.ScalingLaw(np.array(budgets), tuple(sweeps))

    def answer(mine):
        laws = {"SGD": law([1, 100, 10_000], 1.0), "Mine": mine}
        return said(hf.runner.report_laws, laws, "budgets", "Here")

    assert "Here, Mine's speed-up over SGD grows: it is 3.16" in answer(law([10, 100], 1.5))
    assert "shrinks" in answer(law([10, 100], 0.5))
    assert answer(law([10, 100], 1.0, 1e-9)).endswith("(too few budgets overlap).\n")
    figure = hf.plot.budgets({"SGD": law([20, 40], 1.0), "Mine": law([20, 40], 1.0, 1e-9)})
    assert figure.axes[1].get_ylim() == (0.8, 1.25)


def test_published():
    answer = lambda value: said(published.report, [published.Check("x", "y", 1.0, value, 0.1)])
    assert answer(1.05).startswith("1 of 1") and "Not reproduced" not in answer(1.05)
    assert all("Not reproduced: x (" in answer(value) for value in (1.2, np.nan))
