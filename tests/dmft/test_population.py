"""Both closures against population training, which is their limit at a large ratio."""

import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.dmft.helpers import KEY, Closure, committee, label, muon_on_rows

D = 20


def test_exact_quadrature_reproduces_population_training_under_muon():
    rng = np.random.default_rng(0)

    def draw(m1, d):
        shapes = [(m1, d), m1, (1, d), (1, m1), 1, (), m1, 1]
        return hf.ThreeLayer(*(0.4 * rng.standard_normal(shape) for shape in shapes))

    student, teacher = draw(2, 4), draw(1, 1)
    student = hf.ThreeLayer.from_parts(np.pad(student.W, ((0, 0), (0, 4))), student.head)
    optimizer = hf.muon(0.007, 1 / 3, powers={"U": 0.0}, clocks={"U": 0.5, "A": 2.0})
    task = hf.Task(student, teacher, hf.Gaussian(None))
    theory = hf.evolve(task, optimizer, 10, key=KEY, method=Closure(solves=1))
    run = hf.train(student, hf.PopulationRisk(hf.Teacher(teacher)), optimizer, steps=10)
    np.testing.assert_allclose(theory.train_loss.mean, run.records["loss"], rtol=1e-9)
    np.testing.assert_allclose(theory.gram.mean[-1], run.model.W @ run.model.W.T, atol=1e-9)
    assert theory.status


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


def solve(start, ratio, reuse, power, rate, steps, samples, teacher=None):
    data = hf.Gaussian(None if ratio is None else int(ratio * D), reuse)
    method = Closure(samples, 1, kernels=False, test_samples=16)
    optimizer = muon_on_rows(rate, power, D)
    return hf.evolve(committee(D, data, start, teacher), optimizer, steps, key=KEY, method=method)


@pytest.mark.parametrize("reuse", [True, False])
def test_large_ratio_approaches_population_training(reuse):
    W = np.array([[0.2, -0.1, 0.6, 0.1], [0.1, 0.5, -0.2, 0.5]])

    def gap(ratio, power):
        path = population_training(W, power, 0.05, 4)
        return np.abs(
            solve(W, ratio, reuse, power, 0.05, 4, 2**14).gram.mean - path @ path.mT
        ).max()

    for power in (0.0, 1 / 3):
        assert gap(1e7, power) < 2e-3 and gap(10, power) > 5 * gap(1e7, power)


def one_direction(z):
    return label(jnp.stack([z[0], z[0]]))


@pytest.mark.parametrize("reuse", [True, False])
def test_noise_fills_the_null_direction_of_a_rank_deficient_gradient(reuse):
    # Two rows inside a teacher subspace of one dimension: the population gradient has rank one,
    # and population training never leaves that subspace.
    start, teacher = np.array([[0.2], [0.6]]), hf.Teacher(one_direction, k=1)

    def escape(power, ratio):
        run = solve(start, ratio, reuse, power, 0.1, 1, 1024, teacher)
        return np.sqrt(np.abs(np.trace(run.gram.mean[1]) - np.sum(run.overlap.mean[1] ** 2)))

    assert escape(0.0, 1e9) == pytest.approx(0.1, rel=1e-3)
    assert escape(1 / 3, 1e9) / escape(1 / 3, 1e6) == pytest.approx(1e3 ** (-1 / 6), rel=0.02)
    if not reuse:
        assert escape(0.0, None) < 1e-7
