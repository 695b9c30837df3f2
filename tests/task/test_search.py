"""Named settings, validation, tables and budgets."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dynamics import Aids, Panel, ScalingLaw, Sweep
from hierflow.dynamics.engine.job import Job
from hierflow.task import Bounded, Choices, Tuning
from hierflow.task.tuning.search import Axis, Search

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(160, 6))
Y = (X[:, 0] + RNG.normal(size=160) > 0).astype(int)


def searched(score, extend=20, **settings):
    axes = [Axis.of(name, given, extend) for name, given in settings.items()]
    search = Search(axes, lambda points: np.array([[score(*point)] for point in points]))
    search.run()
    return search.ranked[0], search.edges(search.ranked[0]), len(search.points)


def test_the_search_encloses_a_known_optimum_without_running_the_grid():
    for rate, decay in 2.0 ** RNG.integers(-8, 8, (20, 2)):
        bowl = lambda a, b, r=rate, d=decay: np.log2(a / r) ** 2 + np.log2(b / d) ** 2
        best, edges, count = searched(bowl, learning_rate=[1, 2], weight_decay=[1, 2])
        assert best == (rate, decay) and not edges and count < 30


def test_a_flat_or_bounded_end_is_no_edge_but_a_flat_rate_is():
    no_decay = lambda rate, decay: np.log(rate) ** 2 + decay
    best, edges, _ = searched(no_decay, learning_rate=[1, 2], weight_decay=[0.1, 1])
    assert 1e-5 < best[1] < 0.003 and not edges
    # The decay does nothing at the given values, and helps far above them.
    late = lambda rate, decay: (
        1e-6 * decay + (decay > 0.05) * np.log(decay / 0.05) * np.log(decay / 20)
    )
    assert searched(late, learning_rate=1.0, weight_decay=[1e-3, 1e-2])[0] == (1, pytest.approx(1))
    rising = lambda rate, momentum, kind: -momentum - (kind == "b")
    settings = {"momentum": Bounded([0.5, 0.8], high=0.99), "kind": Choices("abc")}
    assert searched(rising, learning_rate=1.0, **settings)[:2] == ((1, 0.99, "b"), ())
    assert searched(lambda rate: -1e-9 * rate, 0, learning_rate=[1, 2])[1] == ("learning_rate",)
    with pytest.raises(ValueError, match="within its bounds"):
        Tuning(1, {"b1": Bounded([0.5, 2], high=1)}, key=KEY)


@pytest.mark.parametrize("seeds, noise", [(1, 0.01), (2, 0.01), (8, 0.03)])
def test_noise_does_not_stop_the_way_up_through_a_flat_decay(seeds, noise):
    def finds_the_gain(trial):
        rng = np.random.default_rng(trial)
        gain = lambda decay: (decay > 0.05) * 0.04 * np.log(decay / 0.05) * np.log(decay / 20)
        score = functools.cache(lambda _, decay: gain(decay) + noise * rng.normal(size=seeds))
        axes = [Axis.of("learning_rate", 1.0, 20), Axis.of("decay", [3**-6, 3**-5], 20)]
        search = Search(axes, lambda points: np.array([score(*point) for point in points]))
        search.run()
        return search.ranked[0][1] > 0.2

    assert np.mean([finds_the_gain(trial) for trial in range(100)]) >= 0.95


def task_of(test_labels):
    draw = lambda key: eqx.nn.Linear(6, 2, key=key)
    data = hf.Dataset(X[:100], Y[:100], (X[100:], test_labels), batch_size=20)
    return hf.Task(
        draw(KEY), data=data, loss=optax.softmax_cross_entropy_with_integer_labels, init=draw
    )


def scheduled(learning_rate, weight_decay, steps):
    return Aids(decay_steps=steps).adam(learning_rate, weight_decay=weight_decay)


def test_settings_are_chosen_on_validation_and_reported_on_test():
    settings = {"learning_rate": [0.03, 0.1], "weight_decay": [0.1, 1.0]}
    report = {"right & wrong": lambda output, label: output.argmax() == label}
    tune = Tuning(20, settings, key=KEY, method=hf.Simulate(4), report=report)
    sweep, flipped = (tune(task_of(labels), scheduled) for labels in (Y[100:], 1 - Y[100:]))
    assert sweep.named == flipped.named and sweep.settings == flipped.settings and sweep.objection
    accuracies = [each.reported["right & wrong"].value for each in (sweep, flipped)]
    assert sum(accuracies) == pytest.approx(1) and accuracies[0] > 0.6
    assert tune.evolve(task_of(Y[100:]), scheduled, sweep.settings).task.data.samples == 100

    panel = Panel({"mine_50%": sweep, "[flipped]": flipped})
    row = panel.table()[0]
    assert row["weight_decay"] == sweep.settings["weight_decay"] and row["rate_unit"] == "per row"
    assert row["tried"] == len(sweep.rates) and 0 < row["step_seconds"] < 0.1
    for text in (r"mine\_50\%", r"right \& wrong", "{}[flipped]", r"\toprule", "per row", r"95\%"):
        assert text in panel.latex()
    assert [axis.get_xlabel() for axis in hf.plot.tuning(panel).axes] == [
        "learning rate",
        "weight decay",
    ]


def sweep_of(risks, start=1.0, steps=9):
    errors = np.stack([np.broadcast_to(start, np.shape(risks)), risks], -1)[..., None]
    return Sweep.of(
        2.0 ** np.arange(len(risks)), errors, None, [0, steps], goal="risk", names=["rate"]
    )


def test_two_copies_of_one_optimizer_rarely_get_a_verdict():
    draw = lambda: sweep_of(np.exp(RNG.normal([[1], [0], [0], [0], [1]], 0.2, (5, 6))))
    verdicts = [draw().against(draw()).risk_verdict for _ in range(200)]
    assert verdicts.count("unresolved") >= 190


def test_there_is_no_verdict_from_one_run_or_after_a_blow_up():
    good = sweep_of(RNG.uniform(0.1, 0.2, (1, 6)))
    for name, risks in {"one_run": np.full((1, 6), 0.5), "blown_up": 1e6 * good.risks}.items():
        found = good.against(sweep_of(risks))
        assert found.risk_verdict == "no verdict" and found.status.name == name
    assert sweep_of(np.full((1, 6), 0.5)).risk.high == np.inf
    assert Panel({"A": good}).tuning()[0]["rate"] == 1


def test_a_parting_and_a_sample_threshold_say_when_all_seeds_are_one_run():
    curves = np.linspace([1.0] * 6, [0.5] * 6, 4).T, np.linspace([1.0] * 6, [0.1] * 6, 4).T
    parting = hf.dynamics.Parting.of(*curves, range(4))
    assert parting.status.name == "one_run" and parting.gap == (pytest.approx(0.4), -np.inf, np.inf)
    errors = np.full((1, 6, 2, 1), 1.0), np.full((1, 6, 2, 1), 0.01)
    sweeps = tuple(hf.dynamics.Sweep.of([1], each, [0.1], [0, 9]) for each in errors)
    assert hf.dynamics.SampleThreshold(np.array([10, 1000]), sweeps).status.name == "one_run"


def test_aids_give_optax_s_adamw_and_decay_only_the_rate():
    start, loss = {"W": jnp.ones((2, 2)), "b": jnp.ones(2)}, lambda p: optax.tree.norm(p) ** 2
    end = lambda optimizer: jax.tree.leaves(hf.train(start, loss, optimizer, 6).model)
    aids, rate = Aids(clip=None, decay_steps=6), optax.cosine_decay_schedule(0.1, 6)
    wanted = end(optax.adamw(rate, weight_decay=0.5))
    for optimizer in (
        aids.adamw(0.1, 0.5),
        aids.own(optax.adam)(0.1, weight_decay=0.5),
        aids.own(optax.adamw)(0.1, weight_decay=0.5, b1=0.9),
        aids.own(lambda row: optax.adamw(row[0], weight_decay=row[1]))(jnp.array([0.1, 0.5])),
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), end(optimizer), wanted)


def test_a_known_power_law_gives_its_exponent_and_its_speed_up():
    def law(budgets, factor, exponent):
        noise = lambda: RNG.lognormal(0, 0.002, (1, 8))
        sweeps = [sweep_of(0.1 + (factor * t) ** -exponent * noise(), steps=t) for t in budgets]
        return ScalingLaw(np.array(budgets), tuple(sweeps), floor=0.1)

    baseline, faster, steeper = (
        law([10, 100, 1000], 1, 0.5),
        law([10, 100, 1000], 3, 0.5),
        law([10, 100], 1, 0.6),
    )
    assert baseline.exponent.low < 0.5 < baseline.exponent.high < 0.51
    np.testing.assert_allclose([x.value for x in faster.speedup(baseline)], [3, 3, np.nan], 0.01)
    assert faster.trend(baseline).side() == 0
    assert steeper.trend(baseline).value == pytest.approx(0.2, abs=0.01)
    assert "local slope" in repr(dataclasses.replace(baseline, floor=None))
    assert len(hf.plot.budgets({"A": baseline, "B": faster}).axes) == 2


def test_each_budget_completes_its_schedule_and_a_fixed_one_is_refused():
    tune, task = Tuning(1, [0.1], key=KEY, method=hf.Simulate(1)), task_of(Y[100:])
    for fixed in (
        Aids(decay_steps=9).sgd,
        lambda rate: optax.sgd(optax.linear_schedule(rate, 0, 9)),
        lambda rate: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(rate, 0, 9)),
        lambda rate: hf.muon(optax.linear_schedule(rate, 0, 9)),
        lambda rate: hf.optim.soap(optax.linear_schedule(rate, 0, 9)),
        lambda rate: optax.chain(optax.clip(1), hf.muon(optax.linear_schedule(rate, 0, 9))),
        lambda rate: optax.apply_if_finite(hf.optim.soap(optax.linear_schedule(rate, 0, 9)), 1),
        lambda rate, steps: optax.chain(optax.clip(1), Aids(decay_steps=9).own(optax.sgd)(rate)),
    ):
        with pytest.raises(ValueError, match="same schedule at every budget"):
            tune.over_budgets(task, fixed, [2, 4])
    line = hf.Task(jax.tree_util.Partial(jnp.dot, jnp.ones(1)), data=hf.Dataset([[1.0]], [0.0]))
    law = tune.over_budgets(line, lambda rate, steps: optax.sgd(rate / steps), [2, 4])
    np.testing.assert_allclose([x.value for x in law.risks], [0.95**4 / 2, 0.975**8 / 2])


def test_timing_in_turn_removes_a_drift_of_the_machine(monkeypatch):
    tune, task = Tuning(2, [0.1], key=KEY, method=hf.Simulate(1)), task_of(Y[100:])
    factories = {"one": optax.sgd, "other": optax.sgd}
    sweeps = dict.fromkeys(factories, tune(task, optax.sgd))
    assert all(0 < x.step_seconds < 0.01 for x in tune.timed(task, factories, sweeps).values())
    # The other is twice as slow, and the machine gets three times slower within the fourth round.
    clock = iter(np.tile([1.0, 2.0], 7) * np.where(np.arange(14) < 7, 1, 3))
    monkeypatch.setattr(Job, "step_seconds", lambda job: next(clock))
    timed = tune.timed(task, factories, sweeps)
    assert timed["other"].step_seconds == pytest.approx(2 * timed["one"].step_seconds)
    assert timed["one"].risk == sweeps["one"].risk


def test_curves_take_seconds_training_runs_and_dicts():
    norms = {"norms": hf.dynamics.Norms()}
    run = hf.train(
        {"a": 1.0, "b": 2.0},
        lambda p: p["a"] * p["b"],
        optax.sgd(0.1),
        4,
        observables=norms,
        stride=2,
    )
    loss, by_leaf = hf.plot.curves(simulation=run, quantities=["loss", "norms"]).axes
    np.testing.assert_array_equal(loss.lines[0].get_ydata(), run.records["loss"])
    assert [line.get_label() for line in by_leaf.lines] == ["a", "b"]
    real = hf.evolve(task_of(Y[100:]), optax.sgd(0.1), 4, key=KEY, method=hf.Simulate(1))
    assert (
        hf.plot.curves(simulation=real, x="seconds").axes[0].lines[0].get_xdata()[-1]
        == 4 * real.step_seconds
    )
