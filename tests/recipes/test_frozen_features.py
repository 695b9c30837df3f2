import numpy as np

import hierflow as hf


def test_the_theory_fits_frozen_features_and_not_moving_ones(tmp_path):
    run = hf.runner.run_recipe("frozen-features", tmp_path / "run", quick=True, dtype="float32")
    summary, arrays = run.summary, run.arrays
    assert summary["largest_gap"] < 0.04 + 2 * summary["uncertainty"]
    assert abs(summary["slope"] + 1 / 3) < 0.01
    gap = np.abs(arrays["moving_test_loss"] - arrays["theory_test_loss"])[1:]
    assert np.max(gap / arrays["moving_test_loss_error"][1:]) > 4
