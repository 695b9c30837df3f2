"""The test loss where it is hardest: in float32, and on labels with heavy tails."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

KEY, SGD = jax.random.key(0), optax.sgd(0.05)


def hermite(order):
    """Of unit variance, and padded so that all orders share a program."""
    coefficients = np.polynomial.hermite_e.herme2poly([0] * order + [1])[::-1]
    return jnp.array(np.pad(coefficients / math.sqrt(math.factorial(order)), (8 - order, 0)))


class SingleIndex(eqx.Module):
    weights: jax.Array
    link: jax.Array

    def __call__(self, x):
        return jnp.polyval(self.link, self.weights @ x)


class Spherical(SingleIndex):
    def __call__(self, x):
        return super().__call__(x / jnp.linalg.norm(self.weights))


def label(link, z):
    return jnp.polyval(link, (z[0] + z[1]) / 2**0.5)


@pytest.mark.parametrize("samples", [50, None])
def test_hermite_links_of_high_order_give_the_exact_risk(samples):
    weights = jnp.array([0.3, 0.3, 0.82**0.5, 0, 0])
    for order in (4, 6, 8):
        teacher = hf.Teacher(eqx.Partial(label, hermite(order)), k=2)
        model = SingleIndex(weights, hermite(order))
        task = hf.Task(model, teacher, hf.Gaussian(samples), trainable="weights")
        run = hf.evolve(task, SGD, 0, key=KEY)
        exact = 1 - (0.6 / 2**0.5) ** order
        for curve in [run.test_loss] + [run.train_loss] * (samples is None):
            assert abs(curve.mean[0] - exact) < 4 * curve.error[0] < 0.25 * exact


def test_the_tails_are_sampled_also_without_a_first_layer():
    teacher = hf.Teacher(eqx.Partial(label, hermite(8)), k=2)
    model = Spherical(jnp.array([0.0, 0, 0, 3, 4]), hermite(8))
    task = hf.Task(model, teacher, hf.Gaussian(9), trainable="weights")
    loss = hf.evolve(task, SGD, 0, key=KEY).test_loss
    assert not task.data.has_first_layer and abs(loss.mean[0] - 1) < 4 * loss.error[0] < 0.2


def test_float32_keeps_short_rows_and_small_losses():
    with jax.enable_x64(False):
        net = eqx.nn.MLP(
            20, "scalar", 3, 1, lambda h: h, use_bias=False, use_final_bias=False, key=KEY
        )
        scales = jnp.array([3000.0, 1, 1])
        first, second = net.layers[0].weight, net.layers[1].weight
        uneven = eqx.tree_at(
            jax.tree.leaves,
            eqx.filter(net, eqx.is_array),
            [first * scales[:, None], second / scales],
        )
        for model, rate, steps in ((eqx.combine(uneven, net), 0.0, 0), (net, 0.05, 200)):
            task = hf.Task(model, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(200, reuse=False))
            run = hf.evolve(
                task, optax.sgd(rate), steps, key=KEY, method=hf.Simulate(1), stride=200
            )
            first, second = (np.asarray(layer.weight, float) for layer in run.model().layers)
            exact = (((second @ first)[0] - np.eye(20)[0]) ** 2).sum() / 2
            assert run.test_loss.mean[-1] == pytest.approx(exact, rel=0.02)
        assert exact < 1e-8


def test_float32_keeps_a_loss_below_the_rounding_of_the_closed_form():
    teacher = hf.models.hierarchy_teacher()
    rows = np.pad(teacher.W, ((0, 0), (0, 7))) + 1e-5 * np.random.default_rng(0).normal(
        size=(5, 10)
    )
    student = hf.ThreeLayer.from_parts(jnp.asarray(rows), teacher.head)
    exact = float(hf.PopulationRisk(hf.Teacher(teacher))(student))
    with jax.enable_x64(False):
        student, teacher = jax.tree.map(lambda x: jnp.asarray(np.float32(x)), (student, teacher))
        task = hf.Task(student, hf.Teacher(teacher), hf.Gaussian(9, reuse=False))
        run = hf.evolve(task, SGD, 0, key=KEY)
    assert exact < 1e-7 and run.test_loss.mean[0] == pytest.approx(exact, rel=0.05)


def test_the_population_risk_samples_the_tails_of_a_teacher_on_many_coordinates():
    teacher = hf.Teacher(eqx.Partial(label, hermite(8)), k=5)
    silent = hf.ThreeLayer.init(KEY, 5, (1, 1), links=hf.models.saturating)
    silent = jax.tree.map(jnp.zeros_like, silent)
    risk = hf.PopulationRisk(teacher)
    np.testing.assert_allclose([risk.floor, risk(silent)], 0.5, rtol=0.1)
