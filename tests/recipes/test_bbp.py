import numpy as np
import pytest

import hierflow as hf

USER_FILE = """
import jax.numpy as jnp

def teacher(z):
    return jnp.tanh(z[0]) ** 2 + z[1] ** 2 / 2

def link(h):
    return 2 * jnp.sqrt(1 + h * h) - 3
"""
SMALL = {"ratios": (1.0,), "clips": (), "dimensions": (15, 100), "draws": 3, "clip": 2.0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bbp")
    (file := folder / "mine.py").write_text(USER_FILE)
    mine = {"teacher": f"{file}:teacher", "link": f"{file}:link", "k": 2}
    return hf.runner.run_recipe("bbp", folder / "run", quick=True, **mine, **SMALL)


def test_the_prediction_holds_for_a_users_teacher_and_link(run):
    small, large = run.tables["convergence"]
    assert large["distance"] < min(0.04, small["distance"])
    top = run.tables["critical ratios"][-1]
    assert top["measured"] == pytest.approx(top["location"], rel=0.1)
    assert top["critical_ratio"] < 8
    best = lambda ratio: max(r["teacher"] for r in run.tables["outliers"] if r["ratio"] == ratio)
    assert best(8) > 2 * best(1)
    clipped, raw = run.tables["clipping"]
    assert (clipped["blocks"], raw["blocks"]) == ("clipped at 2", "raw")
    assert raw["right"] is None and raw["measured_right"] > clipped["right"]


def test_a_saved_model_brings_its_teacher(run, tmp_path):
    options = SMALL | {"ratios": (), "dimensions": (15,)}
    again = hf.runner.run_recipe(
        "bbp", tmp_path / "run", quick=True, model=str(run.path), **options
    )
    np.testing.assert_allclose(again.arrays["locations"], run.arrays["locations"], rtol=1e-6)


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="positive ratios"):
        hf.runner.run_recipe("bbp", tmp_path / "run", quick=True, ratio=-1.0)
