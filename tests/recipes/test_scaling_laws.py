import pytest

import hierflow as hf


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return hf.runner.run_recipe("scaling-laws", out, quick=True, optimizer="optax:lion")


def test_dana_changes_the_exponent_and_heavy_ball_does_not(run):
    rows = {row["optimizer"]: row for row in run.tables["exponents"]}
    assert set(rows) == {"descent", "heavy ball", "DANA"}
    for name in ("descent", "heavy ball"):
        # At alpha = 0.75 and beta = 0.25, the law is (2 alpha + 2 beta - 1) / (2 alpha + 1).
        assert rows[name]["loss_low"] < 1 / 2.5 < rows[name]["loss_high"]
    assert rows["DANA"]["loss"] > rows["descent"]["loss"] + 0.02


def test_an_optimizer_that_is_not_linear_is_only_simulated(run):
    assert any("optax:lion has no frontier" in note for note in run.notes)
    for name in ("Adam", "Muon", "optax:lion"):
        assert f"{name}'s speed-up over SGD" in run.answer
