import pytest

import hierflow as hf


def test_descent_and_normalised_descent_settle_at_the_edge(tmp_path):
    pytest.importorskip("sklearn")
    run = hf.runner.run_recipe("edge-of-stability", tmp_path / "run", quick=True)
    margins = {row["optimizer"]: row["margin"] for row in run.tables["settled"]}
    assert margins["descent"] == pytest.approx(1, abs=0.15)
    assert margins["Muon a=1"] == pytest.approx(1, abs=0.15)
    assert run.arrays["margins"][0, :, 0].max() < 0.7  # Descent starts below the edge.
    assert "At the edge of stability: descent" in run.answer


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="--rivals from descent"):
        hf.runner.run_recipe("edge-of-stability", tmp_path / "run", rivals=("Lion",))
