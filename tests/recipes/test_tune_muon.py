import numpy as np
import pytest

import hierflow as hf


def test_the_learned_setting_beats_its_starting_point_on_unseen_seeds(tmp_path):
    run = hf.runner.run_recipe("tune-muon", tmp_path / "run", quick=True)
    ratio, _, high = run.summary["learned_over"]["starting point"]
    assert high < 1 and "beats the starting point" in run.answer
    learned, _, _, start = run.arrays["log_risk"]
    np.testing.assert_array_equal(learned[:, 0], start[:, 0])
    np.testing.assert_allclose(ratio, 10 ** (learned - start).mean())
    powers = run.arrays["path"][-1, :3]
    assert ((powers >= 0) & (powers <= 1)).all() and np.ptp(powers) > 0


def test_long_windows_are_refused(tmp_path):
    with pytest.raises(ValueError, match="longer derivatives explode"):
        hf.runner.run_recipe("tune-muon", tmp_path / "run", window=101)
