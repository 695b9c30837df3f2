import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

KEY = jax.random.key(0)
ZERO = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(8, "scalar", use_bias=False, key=KEY))
TASK = hf.Task(ZERO, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(None))


def tuning(rates, steps=40, seeds=1, threshold=0.005, **options):
    method = hf.Simulate(seeds, test_samples=1024)
    return hf.task.Tuning(
        steps, rates, [threshold], KEY, method=method, errors="test_loss", **options
    )


def test_the_search_extends_to_the_known_best_rate():
    # The risk is (1 - rate)^(2 t) / 2, so rate 1 is best and rate 2 never learns.
    sweep = tuning([0.125, 0.25], extend=5)(TASK, optax.sgd)
    assert sweep.rates.tolist() == [0.125, 0.25, 0.5, 1, 2] and sweep.rate == 1
    assert sweep.times.ravel().tolist() == [18, 9, 4, 1, np.inf] and not sweep.at_edge
    branching = lambda rate: optax.sgd(rate if rate < 1 else 0.5)
    assert tuning([4.0])(TASK, branching).times.item() == 4


def test_refining_rows_finds_the_known_best_setting():
    rows = np.random.default_rng(0).normal(0.3, 0.4, (12, 1))
    best = tuning(rows, steps=1, goal="risk").refine(TASK, lambda row: optax.sgd(row[0]), 4)
    assert abs(best[0, 0] - 1) < 0.1


def test_the_sample_search_finds_where_least_squares_halves_its_risk():
    # The interpolant of least norm misses a share 1 - n/d of the teacher.
    zero = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(40, "scalar", use_bias=False, key=KEY))
    task_of = lambda n: hf.Task(zero, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(n))
    tune = tuning([0.1], steps=300, seeds=32, threshold=0.25, stride=300, goal="risk")
    found = tune.over_samples(task_of, optax.sgd, [4, 8, 16, 26, 100, 200])
    assert found.sizes.tolist() == [16, 26]
    assert found.samples.low < 20 < found.samples.high < 24


def test_an_optimizer_that_cannot_train_the_task_is_named_before_any_work():
    broken = lambda rate: optax.stateless(lambda gradient, params: gradient.missing)
    with pytest.raises(ValueError, match="optimizer mine cannot train this task"):
        tuning([0.1]).check(TASK, {"sgd": optax.sgd, "mine": broken})


def test_the_rate_is_chosen_by_the_record_that_is_named():
    # Descent on hardly more noisy samples than weights fits the noise in the end.
    task = TASK.with_data(hf.Gaussian(12, noise=2.0))
    tune = hf.task.Tuning(60, [0.001, 0.3], key=KEY, method=hf.Simulate(4), stride=60, extend=0)
    by_default = tune(task, optax.sgd)
    assert by_default.rate == 0.001 and by_default.risk_name == "test_loss"
    sweep = dataclasses.replace(tune, errors="train_loss")(task, optax.sgd)
    assert sweep.rate == 0.3 and sweep.labels == ("train_loss",)
    again = tune.evolve(task, optax.sgd, sweep.rate)
    np.testing.assert_array_equal(again.runs["train_loss"], sweep.errors[..., 0])


def test_observables_keep_their_names():
    def miss(model):
        return jnp.abs(1 - model.weight[0, :2])

    def named(errors):
        return dataclasses.replace(tuning([0.5], 2, goal="risk"), errors=errors)(TASK, optax.sgd)

    assert named(miss).labels == ("miss[0]", "miss[1]")
    sweep = named({"gap": lambda model: miss(model)[0]})
    assert sweep.labels == ("gap",) and sweep.risk.value == pytest.approx(0.25)
    with pytest.raises(ValueError, match="but not 'loss'"):
        named("loss")
    with pytest.raises(TypeError, match="needs a key"):
        hf.task.Tuning(2, [0.5], KEY)


def test_all_rates_and_a_pilot_share_one_program_and_the_pilot_drops_poor_rates():
    traces = []

    def counted(rate):
        def update(gradient, params):
            traces.append(None)
            return optax.tree.scale(-rate, gradient)

        return optax.stateless(update)

    tuning([0.5])(TASK, counted)
    once, pilot = len(traces), hf.task.Pilot(tuning([1]).method, keep=2)
    traces.clear()
    sweep = tuning([0.125, 0.25, 0.5], extend=5, pilot=pilot)(TASK, counted)
    assert len(traces) == once and sweep.tried.tolist() == [0.125, 0.25, 0.5, 1, 2]
    assert sweep.rates.tolist() == [0.5, 1] and sweep.rate == 1 and not sweep.at_edge
    assert tuning([0.5, 1, 2], extend=5, pilot=pilot)(TASK, counted).tried.min() == 0.25


def test_two_rates_find_the_known_learning_times():
    # Only alpha has a gradient here, and its error shrinks by 1 - 2 rate at each step.
    student = hf.ThreeLayer([[1.0]], [0.0], [[0.0]], [[0.0]], [0.0], 0.0, [0.0], [0.0])
    teacher = hf.models.HermiteTable({(2,): 1.0})
    task = hf.Task(student, teacher, hf.Gaussian(None), sector_weights=[0, 0, 1, 0, 0])
    thresholds = hf.dynamics.SectorCrossings(hf.PopulationRisk(teacher)).thresholds
    tune = hf.task.Tuning(20, [[0, 0.05], [0, 0.1]], thresholds, KEY, method=hf.Simulate(1))
    sweep = tune(task, lambda row: hf.muon(row[1], clocks={"V": row[0]}))
    assert sweep.times[:, 0, 2].tolist() == [11, 6] and not sweep.at_edge


def test_an_optimizers_own_status_reaches_the_sweep():
    def troubled(rate):
        status = hf.Status.of("not_converged", step=2)
        keeping = optax.GradientTransformation(lambda _: status, lambda g, s, p=None: (g, s))
        return optax.chain(keeping, optax.sgd(rate))

    assert tuning([0.5])(TASK, troubled).trouble.name == "not_converged"


def test_the_sample_search_goes_on_while_an_interval_has_no_upper_end(monkeypatch):
    # Two rates each fail on other seeds at 40 samples, so some resamples have no threshold there.
    errors = {size: np.full((2, 10, 1, 1), 5.0 if size < 40 else 0.1) for size in (10, 20, 40, 80)}
    errors[160] = errors[80]
    errors[40][0, :2] = errors[40][1, 2:] = 5.0

    def tuned(self, size, factory):
        return hf.dynamics.Sweep.of([0.1, 0.2], errors[size], 1.0, [9], goal="risk")

    monkeypatch.setattr(hf.task.Tuning, "__call__", tuned)
    at_40 = hf.dynamics.SampleThreshold(np.array([20, 40]), (tuned(0, 20, 0), tuned(0, 40, 0)))
    assert at_40.sweeps[1].learned[0] >= 8 and np.isinf(at_40.samples.high[0])
    found = hf.task.Tuning(9, [0.1, 0.2], [1.0], key=KEY).over_samples(int, optax.sgd, list(errors))
    assert found.sizes.tolist() == [20, 40, 80] and found.samples.high[0] < 80
