"""The fresh-batch closure and its flow, and the limit of both closures at a large ratio."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.dmft.helpers import START, committee, linear

KEY = jax.random.key(0)


def test_exact_quadrature_reproduces_population_training_under_muon():
    rng, shapes = (
        np.random.default_rng(0),
        lambda m1, d: [(m1, d), m1, (1, d), (1, m1), 1, (), m1, 1],
    )
    student, teacher = (
        hf.ThreeLayer(*(0.4 * rng.standard_normal(shape) for shape in shapes(*sizes)))
        for sizes in [(2, 4), (1, 1)]
    )
    rule = {"V": hf.dmft.Muon(1 / 3), "U": hf.dmft.Muon(clock=0.5), "A": hf.dmft.Muon(1 / 3)}
    problem = hf.dmft.Problem.from_models(
        student, teacher, rule=rule, ratio=np.inf, learning_rate=0.02
    )
    theory = hf.dmft.fresh_batch(problem, steps=10)
    clocks = {"V": 4**-0.5, "U": 0.5 * 4**-0.5, "A": 2**-0.5}
    risk = hf.PopulationRisk(hf.Teacher(teacher))
    run = hf.train(student, risk, hf.muon(0.02, 1 / 3, clocks=clocks), steps=10)
    np.testing.assert_allclose(theory.test_loss, run.records["loss"], rtol=1e-9)
    np.testing.assert_allclose(theory.gram[-1], run.model.W @ run.model.W.T, atol=1e-9)
    assert theory.status and not np.any(theory.test_loss_error)


LINEAR = {"overlap": [[0.3]], "gram": [[0.5]], "ratio": 0.5, "noise": 0.4, "degree": 2}


def test_linear_regression_has_its_known_recursion_and_flow():
    # With e = |w - w*|^2, each step gives e <- (1 - eta)^2 e + (eta^2 / ratio) (e + sigma^2).
    errors = [0.5 - 0.6 + 1]
    for _ in range(30):
        errors.append(0.81 * errors[-1] + 0.02 * (errors[-1] + 0.16))
    discrete = hf.dmft.fresh_batch(linear, **LINEAR, learning_rate=0.1, steps=30)
    np.testing.assert_allclose(discrete.test_loss, (np.array(errors) + 0.16) / 2, rtol=1e-12)

    times, floor = np.array([0, 2.5, 10, 30]), 0.02 * 0.16 / 0.18
    flow = hf.dmft.fresh_flow(linear, **LINEAR, learning_rate=0.1, times=times, tolerance=1e-9)
    expected = floor + (0.9 - floor) * np.exp(-0.18 * times)
    np.testing.assert_allclose(flow.test_loss, (expected + 0.16) / 2, rtol=1e-7)

    far = hf.dmft.fresh_flow(
        linear, **LINEAR, learning_rate=0.1, times=[0, 1, 2, 1e8], tolerance=1e-9
    )
    assert far.status.name == "out_of_steps" and far.status.step == 3
    assert np.isfinite(far.test_loss[:3]).all() and np.isnan(far.test_loss[3])


def test_muon_flow_is_the_small_step_limit_on_four_devices():
    def loss(head, h, z):
        return committee(None, head @ h, z)

    muon = hf.dmft.Muon(1 / 7)
    problem = hf.dmft.Problem(
        loss, [[1, 0.2], [0, 1]], **START, ratio=0.1, learning_rate=0.002, rule=muon, head_rule=muon
    )
    options = {"samples": 255, "solves": 2, "key": KEY}
    discrete = hf.dmft.fresh_batch(problem, steps=100, **options)
    flow = hf.dmft.fresh_flow(problem, times=[50, 100], mesh=hf.device_mesh(), **options)
    for name in ("overlap", "gram", "head"):
        path = np.asarray(getattr(discrete, name))
        np.testing.assert_allclose(getattr(flow, name), path[[50, 100]], atol=1e-3)
        assert np.abs(path[-1] - path[0]).max() > 0.03


def population_training(W, power, rate, steps):
    """Muon on the committee's exact risk, for `W` in four dimensions of which two teach."""
    x, weights = hf.hermite.gauss_hermite(4, 14)
    labels, path = np.tanh(x[:, 0]) + 0.5 * np.tanh(2 * x[:, 1]), [W]
    for _ in range(steps):
        unit = np.tanh(x @ W.T)
        g = ((unit @ [1, 0.7] - labels) * weights)[:, None] * [1, 0.7] * (1 - unit**2)
        left, values, right = np.linalg.svd(g.T @ x, full_matrices=False)
        values = np.where(values > 1e-10, values**power, 0)
        path.append(W := W - rate * left * values @ right / np.mean(values**2) ** 0.5)
    return np.array(path)


@jax.jit
def both_closures(W, power, ratio):
    start = {"overlap": W[:, :2], "gram": W @ W.T, "rule": hf.dmft.Muon(power), "ratio": ratio}
    problem = hf.dmft.Problem(committee, **start, learning_rate=0.05)
    options = {"steps": 4, "samples": 2**14, "solves": 1, "key": KEY}
    reused = hf.dmft.reused_batch(problem, kernels=False, **options)
    return jnp.stack([reused.gram, hf.dmft.fresh_batch(problem, **options).gram])


@pytest.mark.parametrize("power", [0.0, 1 / 3])
def test_large_ratio_approaches_population_training(power):
    W = np.array([[0.2, -0.1, 0.6, 0.1], [0.1, 0.5, -0.2, 0.5]])
    path = population_training(W, power, 0.05, 4)
    gap = lambda ratio: np.abs(both_closures(W, power, ratio) - path @ path.mT).max((1, 2, 3))
    assert np.all(gap(1e7) < 2e-3) and np.all(gap(10.0) > 5 * gap(1e7))


def test_noise_fills_the_null_direction_of_a_rank_deficient_gradient():
    # Two rows inside a teacher subspace of one dimension: the population gradient has rank one,
    # and population training never leaves that subspace.
    def loss(head, h, z):
        return committee(None, h, jnp.stack([z[0], z[0]]))

    @jax.jit
    def escape(power, ratio):
        start = {"overlap": [[0.2], [0.6]], "gram": [[0.04, 0.12], [0.12, 0.36]], "ratio": ratio}
        problem = hf.dmft.Problem(loss, **start, learning_rate=0.1, rule=hf.dmft.Muon(power))
        options = {"steps": 1, "samples": 1024, "solves": 1, "key": KEY}
        both = (
            hf.dmft.reused_batch(problem, kernels=False, **options),
            hf.dmft.fresh_batch(problem, **options),
        )
        return jnp.sqrt(
            jnp.abs(jnp.array([jnp.trace(c.gram[1]) - jnp.sum(c.overlap[1] ** 2) for c in both]))
        )

    np.testing.assert_allclose(escape(0.0, 1e8), 0.1, rtol=1e-3)
    np.testing.assert_allclose(escape(1 / 3, 1e9) / escape(1 / 3, 1e6), 1e3 ** (-1 / 6), rtol=0.02)
    np.testing.assert_allclose(escape(0.0, np.inf), 0, atol=1e-7)
