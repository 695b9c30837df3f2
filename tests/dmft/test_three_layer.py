"""Reused-batch theory against direct training of the three-layer model."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from tests.dmft.helpers import Closure, assert_within_errors, misfit, three_layer

STEPS, DIMENSION = 12, 700
RATES = {"descent": 0.3, "muon": 0.03}


class Either(eqx.Module):
    """Descent, or Muon with rows of unit length. A leaf chooses, so that one program serves."""

    rate: jax.Array
    plain: jax.Array

    def step(self, G):
        if G.ndim != 2:
            return -self.rate * G
        polar = hf.optim.spectral_power(G, 0.0, method="svd") / G.shape[1] ** 0.5
        return -self.rate * jnp.where(self.plain, G, polar)

    def init(self, params):
        return optax.EmptyState()

    def update(self, gradient, state, params=None):
        return jax.tree.map(self.step, gradient), state


def either(name):
    return Either(jnp.float32(RATES[name]), jnp.asarray(name == "descent"))


TASK = three_layer(DIMENSION, hf.Gaussian(2 * DIMENSION), dtype=np.float32)
HEAD, WEIGHTS = {"A": lambda model: model.A}, {"W": lambda model: model.W}


@functools.cache
def solve(name):
    optimizer = optax.GradientTransformation(either(name).init, either(name).update)
    evolve = functools.partial(hf.evolve, TASK, optimizer, STEPS, key=jax.random.key(1))
    theory = evolve(method=Closure(2048, 8), observables=HEAD)
    return theory, evolve(method=hf.Simulate(8, test_samples=2048), observables=HEAD | WEIGHTS)


@pytest.mark.parametrize("name", RATES)
def test_curves_agree_with_direct_training(name):
    theory, direct = solve(name)
    assert theory.status and direct.status
    assert direct.train_loss.mean[-1] < direct.train_loss.mean[0] / 2
    assert misfit(theory, direct, errors=3, share=0.02) < 1
    measured = direct.observables["A"]
    assert_within_errors(*theory.observables["A"], measured.mean, 3e-3, measured.error)


@pytest.mark.parametrize("name", RATES)
@pytest.mark.parametrize("layers", [("V",), ("U",), ("V", "U")])
def test_correlations_agree_with_direct_training(name, layers):
    theory, direct = solve(name)
    measured = hf.dmft.Kernels.from_weights(direct.runs["W"], theory.kernels.layers)
    ours, theirs = theory.kernels.between(*layers), measured.between(*layers)
    span = np.ptp(theirs.correlation, axis=(0, 1)).max()
    assert ours.correlation.shape[2:] == {"V": (3, 3), "U": (2, 2), "VU": (3, 2)}["".join(layers)]
    assert np.max(theirs.correlation_error) < 0.15 * span
    assert_within_errors(
        ours.correlation,
        ours.correlation_error,
        theirs.correlation,
        0.02 * span,
        theirs.correlation_error,
    )


@eqx.filter_jit
def kicked_training(rule, student, teacher, x, kick):
    """The whole student's weights, when `kick` is added to them after three steps."""
    y = jax.vmap(teacher)(x[:, :3])

    def advance(model, step):
        model = hf.ThreeLayer.from_parts(model.W + kick * (step == 3), model.head)
        gradient = jax.grad(lambda model: jnp.mean((jax.vmap(model)(x) - y) ** 2) / 2)(model)
        return optax.apply_updates(model, rule.update(gradient, None)[0]), model.W

    return jax.lax.scan(advance, student, jnp.arange(STEPS + 1))[1]


@pytest.mark.parametrize("name", RATES)
def test_response_matches_a_small_kick_to_the_weights(name):
    rng, dimension, measured = np.random.default_rng(0), 600, []
    task = three_layer(dimension, hf.Gaussian(None))
    train = functools.partial(kicked_training, either(name), task.model, task.teacher.target)
    for _ in range(6):
        x = rng.standard_normal((2 * dimension, dimension))
        kick = rng.standard_normal((5, dimension))
        change = train(x, 1e-7 * kick) - train(x, -1e-7 * kick)
        measured.append(np.asarray(change) / 2e-7 @ np.linalg.pinv(kick))
    kernels, error = solve(name)[0].kernels, np.std(measured, axis=0, ddof=1) / 6**0.5
    response = np.asarray(kernels.response[:, 3])
    assert_within_errors(response, kernels.response_error[:, 3], np.mean(measured, 0), 0.01, error)
    # The check has teeth: a kick that simply stayed in place would fail it.
    assert np.abs(response[-1] - np.eye(5)).max() > 4 * error.max() + 0.01
