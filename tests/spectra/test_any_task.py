"""Curvature of a deep network on data that are not Gaussian, against its dense Hessian."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import hierflow as hf

KEY, RATE = jax.random.key(0), 0.3
MODEL = eqx.nn.MLP(3, 2, 4, 2, activation=jnp.tanh, key=KEY)
LOSS = optax.softmax_cross_entropy_with_integer_labels
X = np.random.default_rng(0).uniform(-1, 1, size=(2, 30, 3))
Y = (X[..., 0] * X[..., 1] > 0).astype(int)
DATASET = hf.Dataset(X[0], Y[0], test=(X[1], Y[1]))


@eqx.filter_jit
def eigenvalues(model, x, y):
    parameters, rest = eqx.partition(model, eqx.is_array)
    flat, unravel = ravel_pytree(parameters)
    mean = lambda flat: LOSS(jax.vmap(eqx.combine(unravel(flat), rest))(x), y).mean()
    return jnp.linalg.eigvalsh(jax.hessian(mean)(flat))


def evolved(data, method=None, **options):
    task, method = hf.Task(MODEL, data=data, loss=LOSS), method or hf.Simulate(1, test_samples=8)
    return hf.evolve(task, optax.sgd(RATE), 2, key=KEY, method=method, **options)


def test_a_dataset_and_the_observables_of_its_run():
    observables = {"sharpness": hf.spectra.Sharpness(), "margin": hf.spectra.StabilityMargin()}
    run = evolved(DATASET, observables=observables)
    for samples, x, y in zip(("fresh", "training"), X[::-1], Y[::-1]):
        spectrum = hf.hessian_spectrum(run, samples)
        values = np.asarray(eigenvalues(run.model(), x, y))
        assert spectrum.status and np.isnan(spectrum.edges.mean).all()
        np.testing.assert_allclose(spectrum.extremes.mean, [values[0], values[-1]], rtol=1e-6)
        np.testing.assert_allclose(spectrum.leading.mean, values[:-6:-1], rtol=1e-6)
        points = np.array([-0.01, 0.01, 0.1])
        shares = np.mean(values[:, None] <= points, axis=0)
        np.testing.assert_allclose(spectrum.distribution(points).mean, shares, atol=0.08)
    assert run.observables["sharpness"].mean[-1] == pytest.approx(values[-1], rel=1e-5)
    assert run.observables["margin"].mean[-1] == pytest.approx(RATE * values[-1] / 2, rel=1e-3)
    marks = hf.plot.spectrum(spectrum).axes[0].collections[-1].get_offsets()[:, 0]
    np.testing.assert_allclose(marks, spectrum.leading.mean)
    assert spectrum.outliers is None and spectrum.alignments is None
    with pytest.raises(ValueError, match="No outlier was looked for"):
        spectrum.on_side("right")


def test_a_mixture_is_measured_and_not_predicted():
    mixture = hf.Mixture(np.eye(2, 3), np.ones(3), samples=30)
    run = evolved(mixture)
    values = np.asarray(eigenvalues(run.model(0, 1), *run.training_samples(0, 1)))
    np.testing.assert_allclose(hf.hessian_spectrum(run, step=1).leading.mean, values[:-6:-1], 1e-6)
    fresh = hf.hessian_spectrum(run, "fresh", step=1).extremes.mean[1]
    assert fresh != pytest.approx(values[-1]) and fresh == pytest.approx(values[-1], rel=0.3)
    with pytest.raises(ValueError, match="needs hf.Gaussian data"):
        hf.hessian_spectrum(run, clip=1.0)


class Normalised(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self, share):
        self.first, self.dropout = eqx.nn.Linear(3, 2, key=KEY), eqx.nn.Dropout(share)
        self.norm = eqx.nn.BatchNorm(2, "batch", mode="batch", momentum=0.5)

    def __call__(self, x, state, key=None):
        h, state = self.norm(self.first(x), state)
        return self.dropout(jnp.tanh(h), key=key), state


def with_batch_norm(share):
    penalty = lambda model: 0.1 * jnp.sum(model[0].first.weight ** 4)
    model = eqx.nn.make_with_state(Normalised)(share)
    task = hf.Task(model, data=DATASET, loss=LOSS, penalty=penalty)
    observables = {"sharpness": hf.spectra.Sharpness(), "margin": hf.spectra.StabilityMargin()}
    options = {"key": KEY, "method": hf.Simulate(1), "observables": observables, "stride": 2}
    run = hf.evolve(task, optax.sgd(RATE), 2, **options)
    return run, run.observables["sharpness"].mean[-1], run.observables["margin"].mean[-1]


def test_batch_norm_and_a_penalty_in_each_mode():
    run, sharpness, margin = with_batch_norm(0.0)
    network, state = run.model()
    start = network.first.weight, network.first.bias, network.norm.weight, network.norm.bias
    flat, unravel = ravel_pytree(start)

    def training(flat):
        weight, bias, gain, shift = unravel(flat)
        h = X[0] @ weight.T + bias
        h = (h - h.mean(0)) / jnp.sqrt(h.var(0) + network.norm.eps) * gain + shift
        return LOSS(jnp.tanh(h), Y[0]).mean() + 0.1 * jnp.sum(weight**4)

    def inference(flat):
        leaves = lambda m: (m.first.weight, m.first.bias, m.norm.weight, m.norm.bias)
        model = eqx.nn.inference_mode(eqx.tree_at(leaves, network, unravel(flat)))
        outputs = jax.vmap(lambda x: model(x, state)[0])(X[1])
        return LOSS(outputs, Y[1]).mean() + 0.1 * jnp.sum(model.first.weight**4)

    for samples, loss in (("fresh", inference), ("training", training)):
        values = np.linalg.eigvalsh(jax.jit(jax.hessian(loss))(flat))
        np.testing.assert_allclose(hf.hessian_spectrum(run, samples).leading.mean, values[:-6:-1])
    assert (sharpness, margin) == pytest.approx((values[-1], RATE * values[-1] / 2), rel=1e-3)


def test_the_three_instruments_share_the_dropout_masks_of_the_step():
    run, sharpness, margin = with_batch_norm(0.3)
    top = hf.hessian_spectrum(run).extremes.mean[1]
    assert (sharpness, margin) == pytest.approx((top, RATE * top / 2), rel=1e-3)
