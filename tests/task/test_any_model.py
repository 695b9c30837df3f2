"""`Simulate` on data sets and samplers, with models that have no first layer."""

import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import hierflow as hf
from hierflow._core.random import minibatch_rows
from hierflow.task import whole_model
from tests.frameworks import nnx
from tests.task.plain import excess, smooth

KEY, ADAM = jax.random.key(0), optax.adam(0.02)
RNG = np.random.default_rng(0)
Y = np.sort(RNG.integers(0, 3, 90))  # Sorted by label, as many files are.
X = RNG.normal(size=(90, 1, 4, 4)) + Y[:, None, None, None]
TRAIN, TEST = (X[np.arange(90) % 3 > 0], Y[np.arange(90) % 3 > 0]), (X[::3], Y[::3])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Deep(eqx.Module):
    convolution: eqx.nn.Conv2d
    block: eqx.nn.MLP

    def __init__(self, key):
        self.convolution = eqx.nn.Conv2d(1, 2, 3, key=key)
        self.block = eqx.nn.MLP(8, 8, 5, 2, jnp.tanh, key=key)

    def __call__(self, x):
        h = jnp.tanh(self.convolution(x)).ravel()
        return (h + self.block(h))[:3]


def task_of(model=None, **data):
    return hf.Task(model or Deep(KEY), data=hf.Dataset(*TRAIN, TEST, **data), loss=cross_entropy)


def plain(model, steps, batch_size=None, key=KEY):
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    (x, y), size = map(jnp.asarray, TRAIN), len(TRAIN[1])

    def loss(parameters, x, y):
        return cross_entropy(jax.vmap(eqx.combine(parameters, rest))(x), y).mean()

    def step(carry, key):
        rows = jax.random.choice(key, size, (batch_size or size,), replace=False)
        value, gradient = jax.value_and_grad(loss)(carry[0], x[rows], y[rows])
        update, state = ADAM.update(gradient, carry[1])
        records = {"train_loss": value, "test_loss": loss(carry[0], *TEST)}
        return (optax.apply_updates(carry[0], update), state), records

    start = parameters, ADAM.init(parameters)
    return jax.lax.scan(step, start, jax.random.split(key, steps + 1))[1]


def test_full_batch_curves_equal_a_plain_loop_also_in_chunks_and_on_a_mesh(monkeypatch):
    seen = {
        "accuracy": hf.task.SampleMean(lambda output, label: output.argmax() == label),
        "again": hf.task.TestLoss(task_of()),
        "objective": lambda model, objective: objective(model),
        "moment": lambda model, optimizer_state: optimizer_state[0].count,
    }
    monkeypatch.setattr(whole_model, "_MOST_ACTIVATIONS", 1400)
    options = {"method": hf.Simulate(2), "mesh": hf.device_mesh(jax.devices()[:2]), "stride": 2}
    run = hf.evolve(task_of(), ADAM, 6, key=KEY, observables=seen, **options)
    assert 1 < run.replay()[0].source.chunk_size < 30
    for name, values in plain(Deep(KEY), 6).items():
        np.testing.assert_allclose(run.runs[name][1], values[::2], rtol=1e-10)
    np.testing.assert_allclose(run.runs["again"], run.runs["test_loss"])
    np.testing.assert_allclose(run.runs["objective"], run.runs["train_loss"])
    assert run.runs["moment"][0].tolist() == [0, 2, 4, 6] and run.status and run.overlap is None
    outputs = jax.vmap(run.model(1, 4))(TEST[0])
    assert run.runs["accuracy"][1, 2] == pytest.approx((outputs.argmax(1) == TEST[1]).mean())


def test_minibatch_curves_agree_with_a_plain_loop_in_law_and_the_data_is_no_constant(caplog):
    task, method = task_of(batch_size=8, order="random"), hf.Simulate(64)
    run = hf.evolve(task, ADAM, 12, key=KEY, method=method)
    keys = jax.random.split(jax.random.key(1), 64)
    others = jax.device_get(jax.vmap(lambda key: plain(Deep(KEY), 12, 8, key))(keys))
    assert excess(run.runs, others) < 1 and run.test_loss.error[-1] > 0
    other = task.with_data(hf.Dataset(-TRAIN[0], TRAIN[1], TEST, batch_size=8, order="random"))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        shifted = hf.evolve(other, ADAM, 12, key=KEY, method=method)
    assert "Compiling" not in caplog.text and excess(shifted.runs, others) > 1


def test_every_example_is_equally_likely_in_a_minibatch_and_none_repeats():
    rows = np.sort(jax.vmap(lambda k: minibatch_rows(k, 40, 10))(jax.random.split(KEY, 4000)))
    assert (np.diff(rows) > 0).all()
    assert np.abs(np.bincount(rows.ravel()) - 1000).max() < 4.5 * (1000 * 0.75) ** 0.5


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_flax_models_train_and_have_a_first_layer(library):
    if library == "nnx":
        model = nnx.Linear(16, 3, rngs=nnx.Rngs(0), param_dtype=float)
        kernel = model.kernel[...]
    else:
        dense = linen.Dense(3, param_dtype=float)
        variables = dense.init(KEY, jnp.zeros(16))
        model, kernel = jax.tree_util.Partial(dense.apply, variables), variables["params"]["kernel"]
    x, y = TRAIN[0].reshape(-1, 16), TRAIN[1]
    task = hf.Task(model, data=hf.Dataset(x, y), loss=cross_entropy)
    run = hf.evolve(task, optax.sgd(0.1), 1, key=KEY, method=hf.Simulate(1))
    miss = jax.nn.softmax(x @ kernel) - np.eye(3)[y]
    wanted = x @ (kernel - 0.1 * x.T @ miss / len(x)) - 0.1 * miss.mean(0)
    np.testing.assert_allclose(run.model()(x), wanted, atol=1e-12)
    assert run.test_loss is None and run.status and task.twin().data.reader.transposed


def test_a_sampler_with_vector_labels_and_a_vector_teacher_reach_the_same_least_squares():
    def draw(key):
        x = jax.random.normal(key, (6,))
        return x[:4], x[:2] * jnp.array([1.0, -2.0]) + 0.5 * x[4:]

    model, sgd = eqx.nn.Linear(4, 2, use_bias=False, key=KEY), optax.sgd(0.2)
    teacher = hf.Teacher(lambda z: z * jnp.array([1.0, -2.0]), k=2)
    for task in (
        hf.Task(model, data=hf.Sampler(draw, 400)),
        hf.Task(model, teacher, hf.Gaussian(400, reuse=False, noise=0.5)),
    ):
        run = hf.evolve(task, sgd, 40, key=KEY, method=hf.Simulate(4), stride=40)
        np.testing.assert_allclose(run.model().weight, np.eye(2, 4) * [[1], [-2]], atol=0.04)
        assert run.test_loss.mean[-1] == pytest.approx(0.25, abs=0.01)


class MaxNorm(eqx.Module):
    weights: jax.Array

    def __call__(self, x):
        return self.weights / jnp.maximum(1, jnp.linalg.norm(self.weights) / 2) @ x


def test_a_constraint_on_the_weights_is_kept():
    task = hf.Task(
        MaxNorm(jnp.full(10, 0.1)), hf.Teacher(lambda z: 4 * z[0], k=1), hf.Gaussian(400)
    )
    run = hf.evolve(task, optax.sgd(0.2), 40, key=KEY, stride=40)
    assert run.test_loss.mean[-1] == pytest.approx((4 - 2) ** 2 / 2, rel=0.04)


def test_a_wide_layer_trains_like_a_narrow_one_and_records_moments_only_on_request():
    model = eqx.nn.MLP(6, "scalar", 40, 1, jnp.tanh, key=KEY)
    task = hf.Task(model, hf.Teacher(smooth, k=2), hf.Gaussian(32, reuse=False))
    whole, split = (
        hf.evolve(task, ADAM, 10, key=KEY, method=hf.Simulate(32, moments=flag), stride=5)
        for flag in (None, True)
    )
    assert whole.gram is None and split.gram.mean.shape == (3, 40, 40)
    assert excess(split.runs, whole.runs) < 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: hf.Dataset(X, Y[1:]), "90 inputs and 89 labels"),
        (lambda: hf.Dataset(np.where(X > 3, np.nan, X), Y), "x must be finite"),
        (lambda: hf.Dataset(X, Y.astype(str)), "text as class numbers"),
        (lambda: hf.Dataset(X, Y, (X[:, 0], Y)), "An example of x_test"),
        (lambda: hf.Dataset(X, Y, batch_size=91), "there are 90 samples"),
        (lambda: hf.Task(Deep(KEY), hf.Dataset(X, Y)), "by name"),
        (lambda: hf.Task(Deep(KEY), data=hf.Gaussian(9)), "need a teacher"),
        (lambda: hf.Task(Deep(KEY), data=hf.Dataset(X[:, 0], Y)), "cannot be called on one input"),
        (lambda: hf.Task(Deep(KEY), data=hf.Dataset(X, Y)), "pass a loss of your own"),
        (lambda: task_of().with_data(hf.Dataset(X, Y + 1)), "reads past the end"),
        (lambda: hf.evolve(task_of(), ADAM, 1, key=KEY, method=hf.Limit()), "task.twin"),
        (lambda: task_of().with_data(hf.Dataset(X[:3], [0, 0, 1])).twin(), "only one example"),
        (lambda: hf.Mixture(np.eye(2), [[1, 2], [2, 1]], 9), "eigenvalue -1"),
        (lambda: hf.Mixture(np.eye(2), np.ones(3), 9), "covariances must have shape"),
        (lambda: hf.Sampler(jax.random.normal), "one pair"),
    ],
)
def test_bad_data_is_refused_before_any_work(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
