import numpy as np
import pytest

import hierflow as hf


def test_the_fresh_hessian_follows_its_prediction_as_muon_learns(tmp_path):
    run = hf.runner.run_recipe(
        "hessian-trajectory", tmp_path / "run", quick=True, dimensions=(100,)
    )
    predicted, fresh = run.arrays["predicted"], run.arrays["fresh"]
    errors = run.arrays["sector_errors"].sum(-1)
    assert errors[1, -1] < errors[1, 0] / 2
    np.testing.assert_allclose(fresh[:, :, 3], predicted[:, :, 3], rtol=0.2)
    # The right edge rises as features are learned, and is predicted at the end of both runs.
    np.testing.assert_allclose(fresh[:, -1, 2], predicted[:, -1, 2], rtol=0.2)
    assert predicted[1, -1, 2] > 3 * predicted[1, 0, 2]
    assert all(0 < row["distance"] < 0.2 for row in run.tables["gap"])


def test_bad_options(tmp_path):
    with pytest.raises(ValueError, match="multiple of --checkpoints"):
        hf.runner.run_recipe("hessian-trajectory", tmp_path / "run", steps=7, checkpoints=2)
