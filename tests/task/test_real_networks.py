"""BatchNorm, dropout, epochs and penalties in a task, against plain Optax loops."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import hierflow as hf
from hierflow._core.random import epoch_rows
from hierflow.dynamics.comparison.factories import at_rate
from hierflow.dynamics.engine import job, plan
from tests.frameworks import nnx
from tests.task.plain import excess

KEY, SGD, STEPS, ONE = jax.random.key(0), optax.sgd(0.1, momentum=0.5), 4, hf.Simulate(1)
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 3, 30)
X = RNG.normal(size=(30, 6, 1)) + Y[:, None, None]
TRAIN, TEST = (X[:20], Y[:20]), (X[20:], Y[20:])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Net(eqx.Module):
    convolution: eqx.nn.Conv1d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __init__(self, rate):
        self.convolution, self.drop = eqx.nn.Conv1d(1, 3, 3, key=KEY), eqx.nn.Dropout(rate)
        self.norm = eqx.nn.BatchNorm(3, "rows", momentum=0.5, mode="batch")

    def __call__(self, x, state, key=None):
        h, state = self.norm(self.convolution(x.T), state)
        return self.drop(jnp.tanh(h), key=key).mean(1), state


def call_equinox(model, x, key, training):
    net, keys = eqx.nn.inference_mode(model[0], not training), jax.random.split(key, len(x))
    outputs, state = jax.vmap(net, (0, None, 0), (0, None), "rows")(x, model[1], keys)
    return outputs, (model[0], state)


class NnxNet(nnx.Module):
    def __init__(self, rate):
        options = {"rngs": nnx.Rngs(0), "param_dtype": float}
        self.convolution, self.norm = (
            nnx.Conv(1, 3, 3, **options),
            nnx.BatchNorm(3, momentum=0.5, **options),
        )
        self.drop = nnx.Dropout(rate, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.drop(jnp.tanh(self.norm(self.convolution(x)))).mean(1)


def call_nnx(model, x, key, training):
    model = nnx.clone(model)
    model.train() if training else model.eval()
    return model(x), model


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, training):
        h = linen.Conv(3, (3,), param_dtype=float)(x)
        return jnp.tanh(linen.BatchNorm(not training, momentum=0.5, param_dtype=float)(h)).mean(1)


def call_linen(variables, x, key, training):
    outputs, changed = LinenNet().apply(variables, x, training, mutable=["batch_stats"])
    return outputs, {**variables, **changed}


def is_trained(model):
    """Says for each leaf whether it is a parameter, from its path alone."""
    words = ("weight", "kernel", "bias", "scale")
    return jax.tree.map_with_path(lambda path, _: any(w in str(path) for w in words), model)


def plain(model, call, batches, penalty=lambda model: 0):
    """The curves and the last model of a loop over `(rows, key)` pairs."""
    (x, y), mask = map(jnp.asarray, TRAIN), is_trained(model)

    def loss(parameters, rest, rows, key):
        model = eqx.combine(parameters, rest)
        outputs, after = call(model, x[rows], key, True)
        value = cross_entropy(outputs, y[rows]).mean()
        return value + penalty(model), (value, after)

    @eqx.filter_jit
    def step(model, state, rows, key):
        parameters, rest = eqx.partition(model, mask)
        tested = cross_entropy(
            call(eqx.combine(parameters, rest), TEST[0], key, False)[0], TEST[1]
        ).mean()
        gradient, (value, after) = eqx.filter_grad(loss, has_aux=True)(parameters, rest, rows, key)
        update, state = SGD.update(gradient, state)
        return eqx.apply_updates(after, update), state, {"train_loss": value, "test_loss": tested}

    for run in batches:
        now, state, records = model, SGD.init(eqx.filter(model, mask)), []
        for rows, key in run:
            last, (now, state, record) = now, step(now, state, rows, key)
            records.append(jax.device_get(record))
        yield jax.tree.map(lambda *x: np.stack(x), *records), last


def floats(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))


@pytest.mark.parametrize("library", ["equinox", "nnx", "linen"])
def test_batch_norm_on_the_full_batch_equals_a_plain_loop(library):
    model, call, options = {
        "equinox": lambda: (eqx.nn.make_with_state(Net)(0.0), call_equinox, {}),
        "nnx": lambda: (NnxNet(0.0), call_nnx, {}),
        "linen": lambda: (
            jax.jit(LinenNet().init, static_argnums=2)(KEY, X, True),
            call_linen,
            {"apply": call_linen},
        ),
    }[library]()
    penalty = lambda model: 0.1 * sum((x**2).sum() for x in floats(model) if x.ndim == 3)
    task = hf.Task(
        model, data=hf.Dataset(*TRAIN, TEST), loss=cross_entropy, penalty=penalty, **options
    )
    run = hf.evolve(task, SGD, STEPS, key=KEY, method=ONE)
    ((curves, last),) = plain(model, call, [[(np.arange(20), KEY)] * (STEPS + 1)], penalty)
    # Flax keeps its running statistics in float32.
    for name, wanted in curves.items():
        np.testing.assert_allclose(run.runs[name][0], wanted, rtol=1e-6)
    for found, wanted in zip(floats(run.model()), floats(last), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-12)
    assert task.losses(run.model(0, 2), TEST).mean() == pytest.approx(curves["test_loss"][2])
    with pytest.raises(ValueError, match="cannot take (BatchNorm|a model that is called through)"):
        hf.evolve(task.twin(), SGD, 1, key=KEY, method=hf.Limit())


def dropping():
    data = hf.Dataset(*TRAIN, TEST, batch_size=8)
    return hf.Task(eqx.nn.make_with_state(Net)(0.5), data=data, loss=cross_entropy)


def test_dropout_and_epochs_agree_with_a_plain_loop_in_law():
    run = hf.evolve(dropping(), SGD, STEPS, key=KEY, method=hf.Simulate(100))
    order = lambda: np.concatenate([RNG.permutation(20), RNG.permutation(20)]).reshape(5, 8)
    batches = [zip(order(), keys) for keys in jax.random.split(KEY, (100, 5))]
    curves = [each for each, _ in plain(dropping().model, call_equinox, batches)]
    others = jax.tree.map(lambda *x: np.stack(x), *curves)
    assert excess(run.runs, others) < 1
    np.testing.assert_allclose(
        run.runs["train_loss"].std(0), others["train_loss"].std(0), rtol=0.35
    )


def test_each_run_of_an_nnx_model_has_dropout_of_its_own_and_none_on_the_test_set():
    task = hf.Task(NnxNet(0.5), data=hf.Dataset(*TRAIN, TEST), loss=cross_entropy)
    run = hf.evolve(task, optax.sgd(0.0), 2, key=KEY, method=hf.Simulate(2))
    assert len(np.unique(run.runs["train_loss"])) == 6
    np.testing.assert_array_equal(*run.runs["test_loss"])


def test_a_killed_run_with_dropout_and_epochs_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNK_WORK", 1)
    for name in ("_SAVE_WORK", "_WRITE_COST"):
        monkeypatch.setattr(job, name, 0)
    evolve = lambda: hf.evolve(dropping(), SGD, STEPS, key=KEY, method=hf.Simulate(2))
    whole, advance, allowed = evolve(), job.advance, iter(range(7))
    monkeypatch.setattr(job, "advance", lambda *given: (next(allowed), advance(*given))[1])
    with pytest.raises(StopIteration), hf.runner.open_study(tmp_path, "test") as study:
        study.stage("real", evolve)
    allowed = iter(range(3))
    with hf.runner.open_study(tmp_path, "test", resume=True) as study:
        resumed = study.stage("real", evolve)
    assert eqx.tree_equal(
        (resumed.runs, floats(resumed.model(1))), (whole.runs, floats(whole.model(1)))
    )


def test_each_pass_holds_every_example_once_in_an_order_of_its_own():
    rows = jax.vmap(lambda step: epoch_rows(KEY, step, 10, 4))(jnp.arange(10_000)).reshape(-1, 10)
    assert (np.sort(rows) == np.arange(10)).all()
    # Every example is equally likely in every place, and after every other.
    for pairs in (10 * np.arange(10) + rows, 10 * rows[:, :-1] + rows[:, 1:]):
        counts = np.unique(pairs, return_counts=True)[1]
        assert len(counts) >= 90 and np.abs(counts - 400).max() < 4.5 * 400**0.5
    # Here the position in the stream is far beyond 32 bits. These steps are one whole pass.
    size, count = 2**20, 2**17
    late = [epoch_rows(KEY, 8 * 10**7 + step, size, count) for step in range(8)]
    assert len(np.unique(late)) == size


def test_a_validation_share_keeps_the_classes_and_augmentation_reaches_only_training():
    x, y = np.arange(100.0)[:, None], np.repeat([0, 1], [70, 30])
    data = hf.Dataset(x, y, (x, y), validation=0.1, augment=lambda x, key: 0 * x)
    assert np.bincount(data.validation.y).tolist() == [7, 3] and data.samples == 90
    assert sorted(np.append(data.x, data.validation.x)) == x.ravel().tolist()
    task = hf.Task(jax.tree_util.Partial(jnp.dot, jnp.ones(1)), data=data)
    run = hf.evolve(task, SGD, 0, key=KEY, method=ONE)
    assert run.train_loss.mean[0] == pytest.approx(0.15)
    assert run.validation_loss.mean[0] == pytest.approx(
        np.mean((data.validation.x[:, 0] - data.validation.y) ** 2) / 2
    )


def test_the_lazy_twin_follows_its_closed_form_and_both_controls_hold():
    x, y, rate = jnp.asarray(X[:8, :, 0]), jnp.asarray(Y[:8] - 1.0), 0.1
    net, data = eqx.nn.MLP(6, "scalar", 4, 1, jnp.tanh, key=KEY), hf.Dataset(x, y)
    seen = {"alignment": hf.task.KernelAlignment(x, y, layers=["layers.0"])}
    real, lazy = (
        hf.evolve(task, optax.sgd(rate), 5, key=KEY, method=ONE, observables=seen)
        for task in (hf.Task(net, data=data), hf.Task(net, data=data).linearised())
    )

    def kernel(net, leaves):
        slopes = eqx.filter_jit(eqx.filter_jacrev(lambda net: jax.vmap(net)(x)))(net)
        jacobian = np.hstack([np.reshape(each, (8, -1)) for each in floats(slopes)[leaves]])
        return jacobian @ jacobian.T

    step = np.eye(8) - rate * kernel(net, slice(None)) / 8
    residuals = np.linalg.matrix_power(step, 5) @ (jax.vmap(net)(x) - y)
    np.testing.assert_allclose(jax.vmap(lazy.model())(x) - y, residuals, atol=1e-13)
    assert lazy.train_loss.mean[-1] == pytest.approx(float(np.mean(residuals**2)) / 2, rel=1e-12)
    centre = np.eye(8) - 1 / 8
    for name, leaves in (("total", slice(None)), ("layers.0", slice(2))):
        both = [centre @ each @ centre for each in (kernel(real.model(), leaves), np.outer(y, y))]
        wanted = np.vdot(*both) / np.prod(np.linalg.norm(both, axis=(1, 2)))
        assert real.runs["alignment"][name][0, -1] == pytest.approx(wanted, rel=1e-10)
        assert np.ptp(lazy.runs["alignment"][name]) < 1e-13 < np.ptp(real.runs["alignment"][name])

    def gap(task, rate):
        curves = (
            hf.evolve(each, at_rate(optax.sgd, rate), 5, key=KEY, method=ONE).train_loss.mean
            for each in (task, task.linearised())
        )
        return np.abs(np.subtract(*curves)).max()

    def scaled(factor):
        apply = lambda model, x, *_: (factor * (jax.vmap(model)(x) - jax.vmap(net)(x)), model)
        return hf.Task(net, data=data, apply=apply)

    assert gap(hf.Task(eqx.nn.Linear(6, "scalar", key=KEY), data=data), rate) < 1e-14
    near, nearer = (gap(scaled(np.full(1, factor)), rate / factor**2) for factor in (1e2, 1e3))
    assert near / nearer == pytest.approx(10, rel=0.02)


def test_a_lazy_twin_with_batch_norm_and_dropout_is_right_to_first_order():
    def gaps(rate):
        real, lazy = (
            hf.evolve(task, at_rate(optax.sgd, rate), STEPS, key=KEY, method=ONE).runs
            for task in (dropping(), dropping().linearised())
        )
        return np.array([np.abs(real[name] - lazy[name]).max() for name in real])

    np.testing.assert_allclose(gaps(1e-3) / gaps(1e-4), 100, rtol=0.05)
