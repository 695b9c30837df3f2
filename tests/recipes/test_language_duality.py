import pytest

import hierflow as hf


def test_gates_predict_part_of_a_step_and_a_refuted_step_does_not_stop_a_fit(tmp_path):
    options = {"quick": True, "families": ("residual", "foldable")}
    run = hf.runner.run_recipe("language-duality", tmp_path, **options)
    steps = {(row["family"], row["optimizer"], row["gates"]): row for row in run.tables["steps"]}
    assert all(row["chance"] > 0.98 for row in steps.values())
    assert all(steps["foldable", name, 48]["residual"] < 0.9 for name in ("sgd", "adam", "muon"))
    # Adam and Muon differ on the blocks' matrices.
    adam, muon = (steps["residual", name, 48]["matrices"] for name in ("adam", "muon"))
    assert len(steps) == 12 and abs(adam - muon) > 1e-3
    assert [row["verdict"] for row in run.tables["diagnoses"]] == ["refuted"]
    for fit in run.tables["fits"]:
        assert fit["loss"] < fit["base_loss"] and fit["fitted_residual"] < fit["residual"]
        assert fit["residual"] == steps[fit["family"], "sgd", fit["gates"]]["residual"]
    assert f"{steps['residual', 'sgd', 48]['residual']:.2f}" in run.answer
    first = run.tables["locked"][0]
    assert first["weight_gap"] == pytest.approx(first["residual"], abs=0.02)
    resumed = hf.runner.run_recipe("language-duality", tmp_path, resume=True, **options)
    assert resumed.answer == run.answer


@pytest.mark.parametrize("sizes", [{"batches": 10**9}, {"budgets": (0,)}, {"fit_steps": 0}])
def test_absurd_sizes_are_refused_before_any_work(tmp_path, sizes):
    with pytest.raises(ValueError, match="must be at (least|most)|positive --budgets"):
        hf.runner.run_recipe("language-duality", tmp_path / "run", quick=True, **sizes)
    assert not (tmp_path / "run").exists()
