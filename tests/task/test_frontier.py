"""`Frontier`, against descent's known laws and against curves with a closed form."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

KEY, DOUBLING = jax.random.key(0), 2 ** np.arange(5)


def descent(size, alpha, beta, steps=10**7, method=None):
    data = hf.task.RandomFeatures(size, alpha, beta)
    task = hf.Task(eqx.Partial(jnp.dot, jnp.zeros(size)), data=data)
    method = method or hf.dmft.Moments()
    return hf.evolve(task, optax.sgd(0.14), steps, key=KEY, method=method, stride="log")


@pytest.mark.parametrize(
    "alpha, beta, loss, size",
    [(0.75, 0.25, 0.4, 0.4), (1.25, 0.75, 0.75, 0.375), (1, 2, 0.75, 0.5)],
)
def test_descent_has_its_known_exponents(alpha, beta, loss, size):
    """From a size of 10,000 the same is in `tests/benchmarks/scaling.py --exponents`."""
    found = hf.task.Frontier.of({d: descent(d, alpha, beta) for d in (100 * DOUBLING).tolist()})
    # Such small sizes give wrong values, which the intervals must cover and still say something.
    assert found.loss_exponent.high - found.loss_exponent.low < loss / 2
    assert found.loss_exponent.side(loss) == found.size_exponent.side(size) == 0


@pytest.fixture(scope="module")
def made_up():
    """Runs whose loss is `t^-1/2 + 1/size`, times a factor for each of eight seeds."""
    real = descent(4, 1, 1, 10, hf.Simulate(8, test_samples=4))

    def at(size, scatter=0.0, last=1e9):
        steps = np.append(0, np.geomspace(1, last, 400))
        factors = 1 + scatter * np.random.default_rng(size).normal(size=(8, 1))
        losses = factors * (steps.clip(1) ** -0.5 + 1 / size)
        return dataclasses.replace(real, record_steps=steps, runs={"test_loss": losses})

    return at


def test_the_exponents_of_a_sum_of_two_power_laws(made_up):
    runs = {size: made_up(size) for size in (10 * DOUBLING).tolist()}
    found = hf.task.Frontier.of(runs)
    for value, low, high in (found.loss_exponent, found.size_exponent):
        assert value == pytest.approx(1 / 3, abs=0.001) and 0.31 < low < 1 / 3 < high < 0.36
    # At the compute C, the best size is (4 C)^(1/3), and its loss is three over that.
    inside = (found.takeovers[0, 0] < found.compute) & (found.compute < found.takeovers[0, -1])
    best = (4 * found.compute[inside]) ** (1 / 3)
    np.testing.assert_allclose(found.loss[inside], 3 / best, rtol=0.04)
    assert np.all(np.abs(np.log2(found.size[inside] / best)) < 0.55)
    dearer = hf.task.Frontier.of(runs, cost=lambda size, steps: size**2 * steps)
    assert dearer.loss_exponent.value == pytest.approx(1 / 4, abs=0.003)
    assert "exponent 0.333" in hf.plot.frontier(found).axes[0].get_legend_handles_labels()[1]


def test_the_intervals_cover_the_seeds(made_up):
    found = hf.task.Frontier.of({d: made_up(d, scatter=0.02) for d in (10 * DOUBLING).tolist()})
    value, low, high = found.loss_exponent
    assert low < 1 / 3 < high and 0.05 < high - low < 0.5 and value != pytest.approx(1 / 3)


def test_it_says_why_there_is_no_exponent(made_up):
    runs = {size: made_up(size) for size in (10 * DOUBLING).tolist()}
    failed = dataclasses.replace(runs[40], status=hf.Status.of("diverged"))
    cases = {
        "from 0 takeovers": {size: made_up(size, last=10) for size in runs},
        "0 takeovers": {10: runs[10]},
        "from 2 takeovers": {size: runs[size] for size in (10, 20, 40)},
        "in their order": runs | {40: made_up(25)},
        "diverged": runs | {40: failed},
    }
    for words, given in cases.items():
        found = hf.task.Frontier.of(given)
        assert words in found.summary and np.isnan([found.loss_exponent, found.size_exponent]).all()
        hf.plot.frontier(found)
    with pytest.raises(ValueError, match="cost"):
        hf.task.Frontier.of(runs, cost=lambda size, steps: -steps)
    with pytest.raises(ValueError, match=r"results of hf\.evolve"):
        hf.task.Frontier.of({})
