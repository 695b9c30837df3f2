import jax.numpy as jnp
import numpy as np
from hierflow.recipes import tune_muon

import hierflow as hf


def test_the_rule_on_the_rank_shows_no_gain(tmp_path):
    run = hf.runner.run_recipe("tune-muon", tmp_path / "run", quick=True)
    assert set(run.summary["rule_against"].values()) <= {"higher", "unresolved"}
    constant = [row for row in run.tables["rules"] if row["family"] == "constant"]
    assert len(constant) == 6 and not any(row["by time"] or row["by rank"] for row in constant)


def test_a_setting_gives_the_power_and_the_rate_that_it_describes():
    # Singular values 0.4 and 0.2 fill 25/34 of the rank, and the first step is at time -1.
    gradient = dict.fromkeys(tune_muon.BLOCKS, jnp.diag(jnp.array([0.4, 0.2])))
    setting = np.zeros(tune_muon.SETTING_SHAPE)
    setting[:, 0] = [[0.2, -0.3, 0], [-2, 0, 0.5]]
    optimizer = tune_muon.varying_muon(10, jnp.ravel(setting))
    step = optimizer.update(gradient, optimizer.init(gradient), gradient)[0]
    direction = np.sqrt([0.4, 0.2]) * np.sqrt(2 / 0.6)
    rate = 10 ** (-2 + 0.5 * (4 * 25 / 34 - 2))
    np.testing.assert_allclose(np.diag(step["V"]), -rate * direction, 1e-6)
