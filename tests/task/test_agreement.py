"""The verdicts of `compare`, on made-up curves. Its calibration on real runs is a benchmark."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from scipy import stats

import hierflow as hf
from hierflow.task.agreement import Pair, judge
from hierflow.task.gaussian import verdicts


def verdict_on(theory, simulation, name="test_loss", paired=False, margin=0.2, tolerance=0.02):
    curves, steps = {name: Pair(theory, simulation, paired)}, np.arange(theory.shape[1])
    return judge(curves, steps, hf.Status.of(), margin=margin, tolerance=tolerance)


def noisy(mean, runs, noise, seed=0):
    return mean * np.exp(noise * np.random.default_rng(seed).normal(size=(runs, *np.shape(mean))))


def test_a_fourfold_gap_at_the_small_end_of_a_loss_never_agrees():
    loss = np.geomspace(1, 1e-5, 6, dtype=np.float32)
    for noise, wanted in ((0.01, "disagree"), (0.8, "inconclusive")):
        spread = noise * np.eye(6)[-1]
        theory, real = noisy(loss * (1 + 3 * np.eye(6)[-1]), 4, spread), noisy(loss, 8, spread, 1)
        assert verdict_on(theory.astype(np.float32), real).verdict == wanted


def test_the_bound_is_where_the_one_sided_t_test_of_a_ratio_turns():
    theory, real = noisy([1.05], 6, 0), noisy([1.0], 9, 0.05, 1)
    found = verdict_on(theory, real)
    bound = found.bounds["test_loss"]
    test = stats.ttest_1samp((1 + bound) * real[:, 0], 1.05, alternative="greater")
    assert test.pvalue == pytest.approx(0.005, rel=1e-3)
    assert found and f"not ruled out is {100 * bound:.3g}%" in found.summary
    assert verdict_on(theory, real, margin=0.99 * bound).verdict == "inconclusive"


def test_a_matrix_is_measured_against_its_largest_entry_over_the_run():
    real = np.broadcast_to([[[0.0, 0.01]], [[-2.0, 0.0]]], (4, 2, 1, 2))
    found = verdict_on(real + [0, 0.1], real, "overlap", tolerance=0.1)
    assert found and found.bounds["overlap"] == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize("paired", [False, True])
def test_either_verdict_is_wrong_in_at_most_one_call_of_a_hundred(paired):
    loss, wrong = np.ones(5), {"agree": 0, "disagree": 0}
    for seed in range(0, 600, 2):
        theory, real = noisy(loss, 4, 0.02, seed), noisy(loss, 8, 0.05, seed + 1)
        wrong["disagree"] += verdict_on(theory, real, paired=paired).verdict == "disagree"
        off = theory * [1, 1, 1, 1, 1.2]
        wrong["agree"] += verdict_on(off, real, paired=paired, tolerance=1).verdict == "agree"
    assert max(wrong.values()) <= 3


@pytest.fixture(scope="module")
def real():
    key = jax.random.key(0)
    model = eqx.nn.Linear(20, "scalar", key=key)
    task = hf.Task(model, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(4000, reuse=False))
    return hf.evolve(task, optax.sgd(0.3), 3, key=key, method=hf.Simulate(8))


def test_concentration_is_judged_for_each_quantity(real):
    signs = np.resize([1, -1], (8, 1, 1, 1))
    strayed = real.runs | {
        "overlap": real.runs["overlap"] + signs * (real.record_steps > 1)[:, None, None]
    }
    status = verdicts.scattered_in(
        verdicts.JUDGED, real.task, real.runs, strayed, real.record_steps, paired=False
    )
    assert status.name == "not_concentrated" and status.step == 2 and "overlap" in status.message
    limit = eqx.tree_at(lambda evolution: evolution.status, real, status)
    assert hf.compare(limit, real, quantities="test_loss")
    assert "around the limit in overlap" in hf.compare(limit, real).summary
    # The status names only the first quantity at fault.
    gram = eqx.tree_at(lambda each: each.runs["gram"], real, real.runs["gram"] + signs)
    assert "around the limit in gram" in hf.compare(limit, gram, quantities="gram").summary


def test_quantities_that_an_evolution_lacks_are_left_out_by_default(real):
    losses = {name: real.runs[name] for name in ("train_loss", "test_loss")}
    general = eqx.tree_at(lambda evolution: evolution.runs, real, losses)
    assert list(hf.compare(general, real).bounds) == ["train_loss", "test_loss"]
    with pytest.raises(ValueError, match="but not 'gram'"):
        hf.compare(general, real, quantities="gram")
