import jax
import numpy as np
import pytest
from hierflow.recipes import scaling
from numpy.testing import assert_allclose

import hierflow as hf

SMALL = {"features": 4, "ratios": (3, 10), "fit_ratio": 5}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("scaling")
    return hf.runner.run_recipe("scaling", out, quick=True, dtype="float32")


def test_the_error_follows_the_finite_sum(run):
    assert run.config["options"]["features"] >= 32
    rows = [row for row in run.tables["errors"] if row["r"] >= 128 and row["exponent"] <= 1]
    assert {row["exponent"] for row in rows} == {0.75, 1.0}
    for row in rows:
        energy = np.arange(1, 33) ** (-2.0 * row["exponent"])
        energy /= energy.sum()
        expected = sum(e * (1 - max(0, 1 - 1 / (2 * e * row["r"])) ** 2) for e in energy)
        assert row["finite sum"] == pytest.approx(expected)
        assert row["measured"] == pytest.approx(expected, rel=0.25)
    assert run.summary["holds"]["finite sum"] == [0.75, 1.0]


def test_a_steep_spectrum_needs_the_refined_sum(run):
    assert 1.5 in set(run.summary["holds"]["refined sum"]) - set(run.summary["holds"]["finite sum"])
    assert "fails at γ = 1.5" in run.answer.split("The refined")[0]
    for row in run.tables["errors"]:
        if row["exponent"] == 1.5 and row["r"] >= 128:
            assert row["measured"] > 1.3 * row["finite sum"]
            assert row["measured"] == pytest.approx(row["refined sum"], rel=0.15)


def test_features_appear_at_their_thresholds(run):
    arrays = run.arrays
    scaled = arrays["strengths"][:, None] ** 2 * arrays["ratios"][:, None]
    overlap = arrays["overlap"].mean(0)
    assert overlap[scaled < 0.1].mean() < 0.1 and overlap[scaled > 10].min() > 0.85
    # Half of a feature is found at about r = 1 / lambda^2.
    assert overlap[abs(scaled - 0.7) < 0.2].mean() < 0.5 < overlap[abs(scaled - 1.7) < 0.3].mean()


def test_the_closed_form_error_is_the_held_out_one(run):
    assert run.arrays["held_out"].mean() == pytest.approx(run.arrays["error"].mean(), rel=0.1)


def test_the_sum_tends_to_the_power_law():
    class Many:
        exponents, features = (1.0, 1.5), 1_000_000

    curves = scaling.theory(Many, np.array([1e6, 1e7]))
    assert_allclose(curves["finite sum"], curves["power law"], rtol=0.01)
    assert_allclose(np.diff(np.log10(curves["power law"]))[:, 0], [-1 / 2, -2 / 3])


def test_the_sharded_estimator_is_the_dense_one():
    options, key = scaling.Options((1.0,), dimension=4, degree=2, **SMALL), jax.random.key(0)
    found = scaling.estimate(options, key, hf.device_mesh())

    teacher_key, first_key, second_key = jax.random.split(key, 3)
    directions = np.linalg.qr(np.asarray(jax.random.normal(teacher_key, (10, 4))))[0]
    draw = jax.jit(lambda key, block: scaling.draw(options, jax.random.fold_in(key, block)))
    first, second = (np.vstack([draw(k, b) for b in range(10)]) for k in (first_key, second_key))

    def features(F, vectors):
        return ((F @ vectors) ** 2 - 1) / np.sqrt(2)

    y, labels = (features(F, directions) @ scaling.strengths(options)[0] for F in (first, second))
    values, vectors = np.linalg.eigh(first.T * y @ first / 100 - y.mean() * np.eye(10))
    design = features(second, vectors[:, np.argsort(-np.abs(values))[:4]])
    weights = np.linalg.lstsq(design[:50], labels[:50])[0]
    assert found["error"][0, 1] == pytest.approx(
        np.mean((design[50:] @ weights - labels[50:]) ** 2)
    )
    assert np.abs(first.T @ first / 100 - np.eye(10)).mean() < 0.15


def test_the_sampled_sums_lower_for_accelerators():
    options = scaling.Options((1.0,), dimension=6, **SMALL)
    export = jax.export.export(scaling.sum_blocks, platforms=["cuda", "tpu"])
    inputs = jax.random.key(0), 0, 3, np.eye(4, 6), None
    assert export(scaling.first_moment, options, hf.device_mesh(), *inputs).nr_devices == 4


@pytest.mark.parametrize(
    "bad",
    [
        {"features": 300},
        {"ratios": (8, 4)},
        {"seeds": 1},
        {"dimension": 400, "degree": 2},
        {"ratios": (4, 3 * 10**9)},
        {"ratios": (4, 10**30)},
        {"fit_ratio": 2**31},
    ],
)
def test_impossible_sizes_are_refused(bad):
    with pytest.raises(ValueError, match="must"):
        scaling.Options(**bad)
