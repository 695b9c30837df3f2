import jax
import numpy as np
import optax
import pytest
from scipy import stats

import hierflow as hf
from hierflow.dynamics import Comparison, PairedDifference, compare_optimizers


def test_paired_differences_match_the_paired_t_test_with_censoring():
    first, second = np.random.default_rng(0).exponential(60, (2, 20, 3))
    first[first > 100] = np.inf
    gap = PairedDifference.of(first, second, 100)
    wanted = stats.ttest_rel(first.clip(0, 100), second.clip(0, 100)).confidence_interval()
    np.testing.assert_allclose([gap.low, gap.high], wanted)
    with pytest.raises(ValueError, match="at least two seeds"):
        PairedDifference.of(first[:1], second[:1], 100)


def test_the_median_interval_takes_the_tabulated_order_statistics():
    class Ranked:
        crossings = np.tile(np.r_[1.0:15.0, [np.inf] * 6][:, None], 5)

    # With 20 values the sign test's 95% interval runs from the 6th to the 15th.
    assert Comparison({"x": Ranked()}).median("x")[:, 2].tolist() == [10.5, 6, np.inf]


def test_tuning_finds_the_known_best_rate_also_for_a_factory_that_cannot_be_traced():
    # Only alpha has a gradient here, and its error shrinks by 1 - 2 rate at each step.
    risk = hf.PopulationRisk({(2,): 1.0}, weights=[0, 0, 1, 0, 0])
    init = lambda key: hf.ThreeLayer([[1.0]], [0.0], [[0.0]], [[0.0]], [0.0], 0.0, [0.0], [0.0])
    only_vectors = lambda rate: hf.muon(rate, clocks={"V": 0.0})
    factories = {"traced": only_vectors, "concrete": lambda rate: only_vectors(float(rate))}
    options = {"steps": 20, "seeds": 2, "tuning_seeds": 1, "rates": [0.05, 0.1]}
    panel = compare_optimizers(factories, risk, init, key=jax.random.key(0), **options)
    for trial in panel.trials.values():
        np.testing.assert_allclose(trial.scores, [[11, 6], [11, 6]])
        assert trial.vector_rate == 0.1 and trial.at_edge
        assert trial.crossings[:, 2].tolist() == [6, 6]
    assert not panel.difference("traced", "concrete").mean.any()
    with pytest.raises(TypeError, match="factories"):
        compare_optimizers({"sgd": optax.sgd(0.1)}, risk, init, key=jax.random.key(0))
