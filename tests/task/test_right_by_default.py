"""Inputs that once gave a plausible wrong number, or hung."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

KEY, ONE = jax.random.key(0), hf.Simulate(1)
X = np.random.default_rng(0).normal(size=(12, 3))
SIGNS = np.where(X[:, 0] > 0, 1, -1)
LINE = eqx.nn.Linear(3, "scalar", use_bias=False, key=KEY)
TASK = hf.Task(LINE, data=hf.Dataset(X, X[:, 0]))
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
FACTOR = 1.0


def scaled_loss(output, label):
    return FACTOR * (output - label) ** 2


def test_each_call_sees_the_present_value_of_a_global(monkeypatch):
    task = hf.Task(LINE, data=TASK.data, loss=scaled_loss)
    objective, sgd = lambda model: scaled_loss(model(X[0]), 5.0), optax.sgd(0.1)

    outputs = lambda w, x, tap: FACTOR * tap("h", w * x).sum(1)
    gated, gates = lambda *given: outputs(*given).sum(), hf.Controller(["h"], [0])

    def losses():
        return np.array(
            [
                hf.evolve(task, sgd, 0, key=KEY, method=ONE).train_loss.mean[0],
                hf.train(LINE, objective, sgd, 0).records["loss"][0],
                hf.task.Tuning(0, [0.1], key=KEY, method=ONE)(task, optax.sgd).risk.value,
                hf.control.fit_gates(jnp.ones(3), gated, X, gates, sgd, steps=1).losses[0],
                hf.control.ntk(jnp.ones(3), X, observable=outputs).matrix[0, 0] ** 0.5,
            ]
        )

    before = losses()
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    np.testing.assert_allclose(losses(), 3 * before)


@pytest.mark.parametrize("counter", [jnp.int32(0), 0.0])
def test_what_an_objective_returns_passes_to_the_next_step(counter):
    def objective(model, step):
        w, count = model
        return (w - jax.lax.stop_gradient(count) - step) ** 2 / 2, (w, count + 1)

    w, count = hf.train((0.0, counter), objective, optax.sgd(1.0), 5).model
    assert (w, count) == (8, 5)
    with pytest.raises(ValueError, match="only arrays can change"):
        hf.train((0.0, 0), objective, optax.sgd(1.0), 5)


def test_a_misspelt_keyword_is_told_the_valid_ones():
    with pytest.raises(TypeError, match="'stpe'.*key, step"):
        hf.train(1.0, lambda w, stpe: w, optax.sgd(1.0), 1)
    with pytest.raises(TypeError, match="'gradeint'.*gradient"):
        hf.evolve(TASK, optax.sgd(1.0), 1, key=KEY, observables={"g": lambda m, gradeint: 0})


def test_a_run_is_replayed_with_any_kind_of_key_also_if_its_sampler_factorises():
    def draw(key):
        x = jax.random.orthogonal(key, 3)[0]
        return x, x[0]

    task, seen = hf.Task(LINE, data=hf.Sampler(draw, 4)), {"y": lambda model, batch: batch.y}
    key, method = jax.random.key(0, impl="rbg"), hf.Simulate(3, test_samples=4)
    run = hf.evolve(task, optax.sgd(0.1), 0, key=key, method=method, observables=seen)
    np.testing.assert_allclose(run.training_samples(2, 0).y, run.runs["y"][2, 0])


def test_every_product_is_at_the_highest_precision_unless_the_user_says_otherwise():
    def products():
        curve = lambda rate: hf.evolve(TASK, optax.sgd(rate), 1, key=KEY).train_loss.mean
        text = jax.jit(curve).lower(0.1).as_text()
        return {"HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line}

    assert products() == {True}
    with jax.default_matmul_precision("bfloat16"):
        assert products() == {False}


def test_the_budget_counts_observables_and_data_and_a_tuning_can_raise_it():
    large = {"large": lambda model: jnp.sort(model.weight[0, 0] * jnp.arange(2.0**24))[0]}
    with pytest.raises(ValueError, match="Raise max_bytes"):
        hf.evolve(TASK, optax.sgd(0.1), 1, key=KEY, observables=large, max_bytes=2**26)
    task = TASK.with_data(hf.Dataset(np.zeros((10**5, 3)), np.zeros(10**5), batch_size=2))
    with pytest.raises(ValueError, match="allows 1,048,576 bytes"):
        hf.task.Tuning(1, [0.1], key=KEY, max_bytes=2**20)(task, optax.sgd)


def test_arrays_in_other_forms_give_the_clean_result():
    table = np.array([[0.5, 2, True]] * 12, object)
    for given, clean in ((X.astype(">f8"), X), (table, [[0.5, 2, 1]] * 12), (np.ma.array(X), X)):
        np.testing.assert_array_equal(hf.Dataset(given, SIGNS).x, clean)
        np.testing.assert_array_equal(hf.dynamics.FixedData((given,)).data[0], clean)
    with pytest.raises(ValueError, match="masked entries"):
        hf.Dataset(np.ma.masked_greater(X, 1), SIGNS)
    with jax.enable_x64(False), pytest.raises(ValueError, match="do not fit into int32"):
        hf.Dataset(np.full((12, 3), 2**40), SIGNS)


def test_a_negative_label_may_be_a_sign_or_a_mark_but_no_index():
    model = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(3, 2, key=KEY))
    task = lambda loss: hf.Task(model, data=hf.Dataset(X, SIGNS), loss=loss)
    task(lambda output, y: cross_entropy(output, (y + 1) // 2))
    task(lambda output, y: jnp.where(y >= 0, cross_entropy(output, y), 0))
    with pytest.raises(ValueError, match="-1 is the last class"):
        task(cross_entropy)
    mean = lambda model, x, y: cross_entropy(jax.vmap(model)(x), y).mean()
    with pytest.raises(ValueError, match="-1 is the last class"):
        hf.train(model, hf.dynamics.FixedData((X, SIGNS), mean), optax.sgd(0.1), 1)


def summing():
    """Its state starts as an integer and becomes a float."""
    update = lambda g, total, _=None: (-0.1 * (total + g), total + g)
    return optax.GradientTransformation(lambda w: jnp.zeros(w.shape, int), update)


def sam():
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.chain(optax.clip(9.0), optax.contrib.sam(optax.sgd(0.1), ascent, opaque_mode=True))


@pytest.mark.parametrize("optimizer", [summing(), sam(), optax.apply_if_finite(sam(), 2)])
def test_an_optimizer_behaves_as_in_a_plain_loop(optimizer):
    w = start = jnp.array([0.7, -0.4])
    optimizer = optax.with_extra_args_support(optimizer)
    state = optimizer.init(w)
    for _ in range(3):
        update, state = optimizer.update(w, state, w, grad_fn=lambda w, _: w)
        w = w + update
    np.testing.assert_allclose(hf.train(start, lambda w: w @ w / 2, optimizer, 3).model, w)


def test_a_logarithmic_stride_records_the_same_numbers():
    every, some = (
        hf.evolve(TASK, optax.sgd(0.01), 1000, key=KEY, method=ONE, stride=s) for s in (1, "log")
    )
    assert (some.record_steps > 100).sum() == 20 and some.record_steps[:3].tolist() == [0, 1, 2]
    np.testing.assert_allclose(some.train_loss.mean, every.train_loss.mean[some.record_steps])
    assert 0 < some.step_seconds < 0.1
