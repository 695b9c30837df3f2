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
SMALL = {"points": 0, "clips": (), "dimensions": (15, 100), "draws": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bbp")
    (file := folder / "mine.py").write_text(USER_FILE)
    mine = {"teacher": f"{file}:teacher", "link": f"{file}:link", "k": 2}
    return hf.runner.run_recipe("bbp", folder / "run", quick=True, **mine, **SMALL)


def test_training_detaches_a_learned_direction(tmp_path):
    options = SMALL | {"ratios": (), "clips": (1.0,), "dimensions": (100,)}
    run = hf.runner.run_recipe("bbp", tmp_path / "run", quick=True, **options)
    rows = run.tables["outliers"]
    best = max((row for row in rows if row["kind"] == "learned"), key=lambda row: row["alignment"])
    assert best["location"] > run.summary["edges"][1] and best["critical_ratio"] < 16
    assert best["agrees"] and best["measured_alignment"] > 0.1
    assert run.summary["learned_before_training"] == 0
    raw, clipped = run.tables["clipping"]
    assert raw["clipped_fraction"] == 0 and clipped["measured_right"] < raw["measured_right"]
    assert "clipped" not in run.answer


def test_a_users_teacher_and_unbounded_link(run):
    small, large = run.tables["convergence"]
    assert large["distance"] < min(0.04, small["distance"])
    raw, clipped = run.tables["clipping"]
    assert (raw["blocks"], clipped["blocks"]) == ("raw", "clipped at 4") and raw["right"] is None
    assert f"changes {clipped['clipped_fraction']:.1%} of them" in run.answer
    # This student has aligned outliers above its bulk before training, and the answer must say so.
    assert run.summary["learned_before_training"] and "does not show learning" in run.answer


def test_a_saved_model_brings_its_teacher(run, tmp_path):
    options = SMALL | {"ratios": (), "dimensions": (15,)}
    again = hf.runner.run_recipe(
        "bbp", tmp_path / "run", quick=True, model=str(run.path), **options
    )
    np.testing.assert_allclose(again.arrays["locations"], run.arrays["locations"], rtol=1e-6)


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="positive ratios"):
        hf.runner.run_recipe("bbp", tmp_path / "run", quick=True, ratio=-1.0)
