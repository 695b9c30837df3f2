import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dynamics import Sweep, Transfer

KEY = jax.random.key(0)


class Sum(eqx.Module):
    """The sum of `width` linear units, on which descent moves `width` times as fast as on one."""

    rows: jax.Array

    def __call__(self, x):
        return jnp.sum(self.rows @ x)


def sum_task(width, spread=0.0):
    data = hf.Dataset(3**0.5 * np.eye(3), np.array([1.0, -2.0, 0.5]))
    init = lambda key: Sum(spread * jax.random.normal(key, (width, 3)))
    return hf.Task(Sum(jnp.zeros((width, 3))), data=data, init=init if spread else None)


def made_up(optima, noise, rng, offsets=0):
    """Six seeds, whose log risk grows with the squared log distance from each size's optimum."""
    rates, sweeps = 2.0 ** np.arange(-8, 1), []
    for optimum in optima:
        scatter = offsets + noise * rng.normal(size=(len(rates), 6))
        logs = 0.3 * np.log(rates / optimum)[:, None] ** 2 + scatter
        sweeps.append(Sweep.of(rates, np.exp(logs)[..., None, None], None, [9], goal="risk"))
    return Transfer(4 ** np.arange(1, len(optima) + 1), tuple(sweeps))


def test_the_best_rate_is_read_between_the_rates_and_the_carried_one_costs_what_it_should():
    offsets = np.array([-0.2, -0.1, 0, 0, 0.1, 0.2])
    transfer = made_up([0.1, 0.05, 0.025], 0, np.random.default_rng(0), offsets)
    np.testing.assert_allclose([rate.value for rate in transfer.rates], [0.1, 0.05, 0.025])
    assert transfer.exponent.value == pytest.approx(-0.5) and transfer.status
    carried = np.exp(0.3 * np.log([1.25, 2.5, 5]) ** 2)
    np.testing.assert_allclose([each.value for each in transfer.given_up], carried - carried[0])
    (axis,) = hf.plot.transfer({"A": transfer}, size="width").axes
    assert axis.get_legend_handles_labels()[1] == ["width 4", "width 16", "width 64"]


def test_the_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    found = [made_up([0.1, 0.025], 0.2, rng) for _ in range(60)]
    assert np.mean([each.exponent.side(-1) == 0 for each in found]) > 0.92
    assert np.mean([each.rates[0].side(0.1) == 0 for each in found]) > 0.92


def test_a_best_rate_at_the_edge_gives_no_exponent():
    transfer = made_up([0.1, 5], 0, np.random.default_rng(0))
    assert transfer.rates[1].value == np.inf and np.isnan(transfer.exponent.value)
    assert transfer.status.name == "not_converged"


def test_seeds_that_are_all_one_run_bound_no_interval():
    transfer = made_up([0.1, 0.05], 0, np.random.default_rng(0))
    assert transfer.exponent[1:] == transfer.given_up[1][1:] == (-np.inf, np.inf)
    assert transfer.status.name == "one_run"


def test_the_search_finds_the_known_law_and_matching_removes_it():
    # One step multiplies the residual by 1 - width * rate, and the floor keeps the optimum smooth.
    def residual(model):
        return 0.1 + jnp.sum((3**0.5 * model.rows.sum(0) - jnp.array([1.0, -2.0, 0.5])) ** 2)

    tune = hf.task.Tuning(1, [0.1, 0.2], key=KEY, method=hf.Simulate(4), errors=residual)
    task_of = lambda width: sum_task(width, spread=1e-4)  # Only seeds that differ give intervals.
    plain = tune.over_sizes(task_of, optax.sgd, [32, 2])
    assert plain.status and plain.sizes.tolist() == [2, 32]
    assert [rate.side(1 / width) for rate, width in zip(plain.rates, (2, 32))] == [0, 0]
    assert -1.2 < plain.exponent.low < -1 < plain.exponent.high < -0.8
    assert plain.given_up[0].value == 0 and plain.given_up[1].low > 100
    matched = tune.over_sizes(task_of, optax.sgd, [2, 32], match=True)
    assert matched.exponent.side() == 0 and matched.exponent.high < 0.2
    np.testing.assert_allclose(matched.given_up[1], 0, atol=1e-6)


def test_the_step_in_function_space_is_each_leafs_change_of_the_outputs():
    model, x = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=KEY), jax.random.normal(KEY, (5, 3))
    observables = {"leaves": hf.task.FunctionStep(x), "all": hf.task.FunctionStep(x, by_leaf=False)}
    run = hf.train(
        model, lambda m: jnp.sum(jax.vmap(m)(x) ** 2), optax.sgd(1e-7), 1, observables=observables
    )

    def change(moved):
        return np.sqrt(np.mean((jax.vmap(moved)(x) - jax.vmap(model)(x)) ** 2))

    first = eqx.tree_at(lambda m: m.layers[0].weight, model, run.model.layers[0].weight)
    np.testing.assert_allclose(run.records["leaves"]["layers.0.weight"][0], change(first), 1e-5)
    np.testing.assert_allclose(run.records["all"][0], change(run.model), 1e-5)


def test_matching_finds_the_known_factor_and_refuses_what_it_cannot_scale():
    small, large = sum_task(2), sum_task(32)
    factory = hf.task.matched(optax.sgd, base=small, task=large, key=KEY, steps=1)
    assert factory.factors["rows"] == pytest.approx(1 / 16) and "rows: 0.0625" in repr(factory)
    np.testing.assert_allclose(factory.paces, 1)
    with pytest.raises(ValueError, match="schedule-free optimizer cannot be scaled"):
        hf.task.matched(optax.contrib.schedule_free_sgd, base=small, task=large, key=KEY)
    other = hf.Task(eqx.nn.Linear(3, "scalar", key=KEY), data=small.data)
    with pytest.raises(ValueError, match="must have the same leaves"):
        hf.task.matched(optax.sgd, base=small, task=other, key=KEY)


def test_the_pace_follows_the_sum_of_the_rates_so_far():
    progress, paces = np.array([0.0, 0.2, 0.4]), np.array([1.0, 4.0, 2.0])
    factory = hf.task.Matched(optax.sgd, {"w": np.array(0.5)}, progress, paces, np.array(3.0))
    rates = jnp.array([0.1, 0.1, 0.3, 0.2, 0.0])
    run = hf.train({"w": jnp.zeros(())}, lambda m: m["w"], factory(lambda step: rates[step]), 4)
    np.testing.assert_allclose(
        -np.diff(run.records["loss"]), 0.5 * rates[:4] * np.array([3, 2, 4, 2])
    )


def test_a_wide_network_keeps_up_with_a_narrow_one_as_that_leaves_its_plateau():
    pytest.importorskip("sklearn")
    from tests.benchmarks.matching import changes, task_of

    with jax.enable_x64(False):
        base, wide = task_of(32), task_of(256)
        factory = hf.task.matched(optax.sgd, base=base, task=wide, key=KEY, rate=1.0)
        constant = dataclasses.replace(factory, paces=np.full_like(factory.paces, factory.paces[0]))
        wanted = changes(base, optax.sgd, 0.3, 16)
        paced, unpaced = (changes(wide, own, 0.3, 4) / wanted for own in (factory, constant))
    assert unpaced.min() < 1 / 1.5 < paced.min() and paced.max() < 1.5
