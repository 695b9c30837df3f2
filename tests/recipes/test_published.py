"""The table, and the published values in it that we derive again by another route."""

import importlib.util

import numpy as np
import pytest
from scipy import integrate, optimize, stats

import hierflow as hf

OPTIMISED = True  # See conftest.py.


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return hf.runner.run_recipe("published", tmp_path_factory.mktemp("run"), quick=True)


@pytest.fixture
def checks(run):
    return {row["name"]: row for row in run.tables["checks"]}


def test_every_published_result_comes_out_within_a_tenth(run, checks):
    assert len(checks) >= 8 and len({row["source"] for row in checks.values()}) >= 6
    of_authors = [row for row in run.tables["checks"] if row["reference"] == "the authors' number"]
    assert {row["method"] for row in of_authors} == {"Simulate", "Limit", "Closure", "Moments"}
    for row in run.tables["checks"]:
        assert abs(row["computed"] - row["published"]) <= row["tolerance"], row
        assert row["tolerance"] <= 0.1 * abs(row["published"])


def test_the_plateau_is_the_least_risk_of_two_equal_units(checks):
    # E[erf(u / sqrt 2) erf(v / sqrt 2)] = 2 / pi arcsin(C_uv / sqrt((1 + C_uu)(1 + C_vv))).
    def risk(r):
        own, mixed = np.arcsin(2 * r**2 / (1 + 2 * r**2)), np.arcsin(r / np.sqrt(2 + 4 * r**2))
        return (4 * own + 2 * np.arcsin(1 / 2) - 8 * mixed) / np.pi

    best = optimize.minimize_scalar(risk, (0.1, 0.9))
    assert checks["committee: risk on the plateau"]["published"] == pytest.approx(best.fun)
    assert checks["committee: overlap on the plateau"]["published"] == pytest.approx(best.x)


def test_the_regression_risks_are_integrals_over_the_marchenko_pastur_law(checks):
    low, high = (1 - 2**0.5) ** 2, (1 + 2**0.5) ** 2
    density = lambda x: np.sqrt((high - x) * (x - low)) / (4 * np.pi * x)
    for name, ridge in (("the least norm", 0), ("the best ridge", 0.5)):
        part = lambda x, ridge=ridge: density(x) * (ridge**2 + 0.5 * x) / (x + ridge) ** 2
        (row,) = (row for key, row in checks.items() if key.endswith(name))
        assert row["published"] == pytest.approx(0.5 + integrate.quad(part, low, high)[0])


def test_the_spectral_values_solve_the_scalar_equations(checks):
    # With D = T / (1 + s T), the bulk has x = E[D] - 1 / (ratio s), an edge ratio s^2 E[D^2] = 1,
    # and an outlier x = E[D z^2].
    line = np.linspace(-8, 8, 801)
    weights = stats.norm.pdf(line) * 0.02
    z, h = line[:, None], line
    mean = lambda values: weights @ np.broadcast_to(values, (801, 801)) @ weights

    def parts(blocks, s):
        d = blocks / (1 + s * blocks)
        return s * mean(d * (1 - z**2)), s**2 * mean(d**2)

    for a in (0.01, 0.1, 1):
        blocks = (3 * h**2 - z**2) / (a + z**2)
        s = optimize.brentq(lambda s, blocks=blocks: np.subtract(*parts(blocks, s)), 1e-3, 0.99)
        published = checks[f"critical ratio at a = {a:g}"]["published"]
        assert published == pytest.approx(1 / parts(blocks, s)[1], abs=2e-3)

    blocks = (z**2 - 1) / (z**2 + 1)
    s = optimize.brentq(lambda s: parts(blocks, s)[0] - 1 / 2, -0.99, -1e-3)
    gap, along = 1 / 2 - parts(blocks, s)[1], mean((s * blocks / (1 + s * blocks) * z) ** 2)
    published = checks["spectral method: overlap at ratio 2"]["published"]
    assert published == pytest.approx(gap / (gap + along), abs=1e-4)


def test_the_floor_is_the_least_error_on_drawn_features(checks):
    index, floors = np.arange(1.0, 2501), []
    for seed in range(4):
        features = np.random.default_rng(seed).normal(size=(2500, 500)) / index[:, None]
        floors.append(np.linalg.lstsq(features, index**-1.4)[1][0])
    assert checks["random features: floor"]["computed"] == pytest.approx(np.mean(floors), rel=0.06)


def test_a_quick_run_trains_one_network_on_mnist1d_or_says_why_not(run, checks):
    trained = [name for name in checks if name.startswith("MNIST-1D")]
    if importlib.util.find_spec("mnist1d"):
        assert trained == ["MNIST-1D: linear"]
    else:
        assert not trained and "hierflow[data]" in str(run.notes)
