import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import hierflow as hf
from hierflow.dynamics import Interval, Panel, Sweep, fit_exponent, learning_times, resample
from tests.recipes.made_up import sweep


def test_learning_times_match_their_definition_on_random_records():
    rng = np.random.default_rng(0)
    records = rng.choice([0.0, 1.0, 1.0, 2.0, np.nan], (4, 30, 6, 3))
    thresholds = np.array([1.0, 2.0, -np.inf])
    for found in (
        learning_times(records, thresholds),
        jax.jit(learning_times)(records, thresholds),
    ):
        for (a, b, r), time in np.ndenumerate(found):
            stays = [t for t in range(6) if (records[a, b, t:, r] <= thresholds[r]).all()]
            assert time == min(stays, default=np.inf)
    assert learning_times([[3], [0], [3], [1], [0]], 1, [0, 5, 10, 15, 20]).tolist() == [15]
    with pytest.raises(ValueError, match="one threshold for each sector"):
        learning_times(records, [1.0, 2.0])


def test_intervals_cover_the_truth_with_eight_seeds():
    samples = np.random.default_rng(0).normal(size=(8, 600))
    for statistic in (np.mean, np.median):
        found = Interval.of(statistic(resample(samples), axis=1), 8)
        assert 0.92 < ((found.low < 0) & (found.high > 0)).mean() < 0.995
    assert np.isinf(Interval.of(resample(samples[:3]).mean(1), 3).high).all()


def test_a_fitted_exponent_is_the_least_squares_slope():
    sizes, values = [4, 8, 32], np.array([[3.0, 1.0], [20.0, np.inf], [170.0, 2.0]])
    slope = stats.linregress(np.log(sizes), np.log(values[:, 0])).slope
    np.testing.assert_allclose(fit_exponent(sizes, values), [slope, np.nan])


def test_intervals_include_the_choice_of_rates():
    # Both rates score alike, but one learns the first sector early and the other the second.
    noise = np.random.default_rng(0).integers(-3, 4, (2, 8, 2))
    tied = sweep(np.array([[[20, 80]], [[80, 20]]]) + noise - noise.mean(1, keepdims=True).round())
    assert (tied.time.low < 25).all() and (tied.time.high > 75).all()
    clear = sweep(np.array([[[20, 30]], [[80, 90]]]) + noise)
    assert clear.best == 0 and (clear.time.high < 35).all()


def test_two_tunings_of_one_law_rarely_differ():
    rng = np.random.default_rng(0)
    draw = lambda: dataclasses.replace(sweep(rng.normal(50, 8, (3, 8, 1)).round()), edges=())
    verdicts = [draw().against(draw()).verdicts[0] for _ in range(60)]
    assert verdicts.count("unresolved") >= 57


def test_no_verdict_against_a_baseline_that_mostly_diverged_or_never_finished():
    early, late = np.full((1, 8, 2), 10.0), np.full((1, 8, 2), 60.0)
    assert sweep(early).against(sweep(late)).verdicts == ("earlier", "earlier")
    assert sweep(late).against(sweep(early)).delay.value.tolist() == [50, 50]
    late[0, :5, 1] = np.inf
    assert sweep(early).against(sweep(late)).verdicts == ("earlier", "no verdict")
    late[0, :7] = np.nan
    panel = Panel({"new": sweep(early), "old": sweep(late)})
    assert panel.changes("new", "old").startswith("No verdict")
    assert "risk no verdict (0 and 7 runs diverged)" in panel.contrast("new", "old")
    assert "7 of its runs diverged" in panel.describe("old")


def test_a_sample_threshold_interpolates_a_known_power_law():
    sizes = np.array([10, 40, 160])
    final = lambda n: np.reshape([[(50 / n) ** 2, 1e-2, 7.0 + s] for s in range(6)], (1, 6, 1, 3))
    sweeps = tuple(Sweep.of([0.1], final(n), 1.0, [9], goal="risk") for n in sizes)
    found = hf.dynamics.SampleThreshold(sizes, sweeps).samples
    np.testing.assert_allclose(found, [[50, 0, np.inf]] * 3)


def test_learning_times_skip_orders_that_the_teacher_lacks_and_runs_that_diverged():
    thresholds = hf.dynamics.SectorCrossings(hf.PopulationRisk({(2,): 1.0, (4,): 0.5})).thresholds
    errors = np.array([[0, 0, 1, 1, 1], [0, 0, 0.09, 0, 0.31], [np.nan] * 5])
    assert learning_times(errors[:2], thresholds, [0, 10]).tolist() == [
        *[np.inf] * 2,
        10,
        *[np.inf] * 2,
    ]
    assert np.isinf(learning_times(errors, thresholds)).all()


def final_risks(risks, name="loss"):
    """A sweep without thresholds, from `(rates, seeds)` final risks."""
    rates = 2.0 ** np.arange(len(risks))
    errors = np.asarray(risks, float)[..., None, None]
    return Sweep.of(rates, errors, None, [9], goal="risk", names=[name])


def test_a_delay_with_censoring_is_close_to_the_paired_t_test():
    first, second = np.random.default_rng(0).exponential(60, (2, 40, 3)).round()
    delay = sweep(first[None]).against(sweep(second[None])).delay
    wanted = stats.ttest_rel(first.clip(0, 100), second.clip(0, 100)).confidence_interval()
    np.testing.assert_allclose([delay.low, delay.high], wanted, atol=0.07 * np.ptp(wanted, 0).max())


def test_the_best_of_many_equal_rates_is_not_flattered():
    # Every rate has the median log risk 0. The best of 12 on its own seeds would be near -0.55.
    rng = np.random.default_rng(0)
    sweeps = [final_risks(np.exp(rng.normal(size=(12, 8)))) for _ in range(150)]
    value, low, high = np.log([each.risk for each in sweeps]).T
    assert np.mean([np.log(np.median(each.risks[each.best])) for each in sweeps]) < -0.45
    assert abs(value.mean()) < 3 * stats.sem(value) < 0.15
    assert ((low < 0) & (high > 0)).mean() > 0.93


def test_each_seed_is_read_at_the_best_rate_of_the_others():
    noise = np.random.default_rng(0).normal(size=(5, 6))
    found = final_risks(np.exp(noise - 0.9 * noise.mean(1, keepdims=True)))
    chosen = [np.delete(found.scores, seed, 1).mean(1).argmin() for seed in range(6)]
    assert len(set(chosen)) > 1
    np.testing.assert_array_equal(found.held_out(found.risks), found.risks[chosen, range(6)])
    np.testing.assert_array_equal(found.resample(found.risks)[0], found.held_out(found.risks))


def test_risks_may_be_zero_or_negative():
    noise = np.linspace(0, 0.01, 8)
    high, low = (final_risks(np.array([[-1], [best], [np.nan]]) + noise) for best in (-2, -3))
    assert high.best == 1 and low.against(high).risk_verdict == "lower"
    panel = Panel({"high": high, "low": low})
    assert panel.best == "low" and "a difference of -1 " in panel.changes("low", "high")
    # One run without a mistake does not make up for seven poor ones.
    assert final_risks([[0] + [0.5] * 7, [0.1] * 8]).best == 1


def test_a_baseline_whose_best_rate_is_at_an_edge_gives_no_verdict():
    enclosed, cut_short = (
        final_risks(np.outer(risks, [1, 1.01, 1.02, 1.03])) for risks in ([3, 1, 3], [3, 2])
    )
    answer = Panel({"new": enclosed, "old": cut_short}).changes("new", "old")
    assert answer.startswith("No verdict") and "best rate of old lies at the edge" in answer


def test_reports_use_the_errors_name_and_enough_digits_to_show_a_gap():
    noise = 1e-6 * np.arange(8)[None]
    panel = Panel(
        {"A": final_risks(0.69312 + noise, "$x"), "B": final_risks(0.69318 + noise, "$x")}
    )
    assert panel.describe("A").startswith("A ends at $x 0.69312")
    assert "$x lower (0.99991" in panel.contrast("A", "B") and "$x" in panel.tuning()[0]
    assert hf.plot.sectors(panel).axes[0].get_ylabel() == r"\$x"
    assert hf.plot.tuning(panel).axes[0].get_ylabel() == r"median final \$x"
    with pytest.raises(ValueError, match="need thresholds"):
        hf.plot.crossings(panel)


def test_trouble_in_the_runs_withholds_every_verdict():
    early, late = (sweep(np.full((1, 8, 1), time)) for time in (10, 60))
    early = dataclasses.replace(early, statuses=(hf.Status.of("unreliable", step=3),))
    found, panel = early.against(late), Panel({"new": early, "old": late})
    assert found.verdicts == ("no verdict",) and found.risk_verdict == "no verdict"
    assert found.status.name == "unreliable" and (early.status.name == "unreliable").all()
    assert "unreliable at step 3" in panel.changes("new", "old") and len(panel.warnings) == 1
