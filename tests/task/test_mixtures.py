"""Mixtures and twins, against dense training on samples that NumPy draws."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from tests.task.plain import excess

KEY, STEPS, D, SAMPLES = jax.random.key(0), 8, 40, 150
RNG = np.random.default_rng(0)
MEANS, SHARES = RNG.normal(size=(3, D)) * 0.25, np.array([0.5, 0.3, 0.2])
FACTORS = RNG.normal(size=(3, D, 30)) * np.array([0.1, 0.15, 0.2])[:, None, None]  # Singular.
MODEL = eqx.nn.MLP(D, 3, 4, 1, jnp.tanh, key=KEY)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
CASES = {
    "sgd": (optax.sgd(0.5), {"reuse": False}),
    "adam": (optax.adam(0.02), {}),
    "muon": (hf.muon(0.02), {"batch_size": 100}),
}


def draw(shape):
    classes = RNG.choice(3, shape, p=SHARES)
    noise = RNG.normal(size=(*shape, 30))
    x = sum((classes == c)[..., None] * (MEANS[c] + noise @ FACTORS[c].T) for c in range(3))
    return x, classes


def train_plainly(optimizer, seeds, reuse=True, batch_size=SAMPLES):
    parameters, rest = eqx.partition(MODEL, eqx.is_array)

    def loss(parameters, x, y):
        return cross_entropy(jax.vmap(eqx.combine(parameters, rest))(x), y).mean()

    def one(batches, rows, test):
        def step(carry, index):
            x, y = (part[0 if reuse else index] for part in batches)
            gradient = jax.grad(loss)(carry[0], x[rows[index]], y[rows[index]])
            update, state = optimizer.update(gradient, carry[1], carry[0])
            records = {"train_loss": loss(carry[0], x, y), "test_loss": loss(carry[0], *test)}
            return (optax.apply_updates(carry[0], update), state), records

        start = parameters, optimizer.init(parameters)
        return jax.lax.scan(step, start, jnp.arange(STEPS + 1))[1]

    rows = RNG.random((seeds, STEPS + 1, SAMPLES)).argsort()[..., :batch_size]
    data = draw((seeds, 1 if reuse else STEPS + 1, SAMPLES)), rows, draw((seeds, 500))
    return jax.device_get(jax.jit(lambda data: jax.lax.map(lambda x: one(*x), data))(data))


@pytest.mark.parametrize("name", CASES)
def test_simulate_and_limit_match_dense_training(name):
    optimizer, options = CASES[name]
    data = hf.Mixture(MEANS, FACTORS @ FACTORS.mT, SAMPLES, weights=SHARES, **options)
    task, plain = (
        hf.Task(MODEL, data=data, loss=cross_entropy),
        train_plainly(optimizer, 48, **options),
    )
    assert plain["test_loss"][:, -1].mean() < 0.8 * plain["test_loss"][:, 0].mean()
    for matrix in ("auto", "lazy") if name == "adam" else ("auto",):
        method = hf.Simulate(48, matrix=matrix, test_samples=1024)
        real = hf.evolve(task, optimizer, STEPS, key=KEY, method=method)
        assert real.status and excess(real.runs, plain) < 1
    if data.reuse:
        x, y = real.training_samples(run=1, step=3)
        loss = float(cross_entropy(jax.vmap(real.model(1, 3))(x), y).mean())
        assert loss == pytest.approx(real.runs["train_loss"][1, 3])
    limit = hf.evolve(task, optimizer, STEPS, key=KEY, method=hf.Limit(12, 8, probes=0))
    assert limit.status and excess(limit.runs, plain, 0.02) < 1


def test_a_twin_has_the_moments_of_the_training_examples_alone():
    x, y = draw((400,))
    images, labels = x.reshape(-1, 5, 8), np.eye(3)[y]
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), MODEL])
    data = hf.Dataset(images, labels, test=(images + 100, labels), batch_size=50)
    task = hf.Task(model, data=data)
    twin, pooled = task.twin(), task.twin(pooled=True)
    assert twin.data.has_first_layer and (twin.data.samples, twin.data.batch_size) == (400, 50)
    drawn, one_hot = map(np.asarray, twin.examples(KEY, 60_000))
    assert drawn.shape[1:] == (5, 8)
    within = np.zeros((D, D))
    for c in range(3):
        own, real = drawn[one_hot[:, c] == 1].reshape(-1, D), x[y == c]
        within += np.cov(real.T, bias=True) * len(real) / 400
        assert len(own) / 60_000 == pytest.approx(len(real) / 400, abs=0.008)
        np.testing.assert_allclose(own.mean(0), real.mean(0), atol=0.05)
        np.testing.assert_allclose(np.cov(own.T), np.cov(real.T, bias=True), atol=0.1)
    np.testing.assert_allclose(pooled.data.covariances, within, atol=1e-12)
