"""`Moments`, against the full covariance taken step by step, and against plain simulation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf

KEY, STEPS = jax.random.key(0), 4000
VARIANCES = np.arange(1.0, 7) ** -3
TARGET = np.array([0.5, -0.5, 0.1, 0.3, 0.2, 0.6])
TEACHER = hf.Teacher(lambda z: 2 * z[0] + 0.3, basis=TARGET[None])


def linear(size, key=KEY, bias=True):
    return eqx.nn.Linear(size, "scalar", use_bias=bias, key=key)


def gaussian(noise=0.2, **keywords):
    data = hf.Gaussian(4, reuse=False, variances=VARIANCES, noise=noise)
    return hf.Task(keywords.pop("model", linear(6)), TEACHER, data, **keywords)


def features(size, alpha=0.7, beta=0.7, **keywords):
    model = jax.tree.map(jnp.zeros_like, linear(size, bias=False))
    return hf.Task(model, data=hf.task.RandomFeatures(size, alpha, beta, **keywords))


def predict(task, optimizer, steps, stride="log"):
    return hf.evolve(task, optimizer, steps, key=KEY, method=hf.dmft.Moments(), stride=stride)


def dana(rate, power=0.7, delta=4.0):
    def update(gradient, state, parameters=None):
        t, y = state
        y = jax.tree.map(lambda y, g: (1 - delta / (delta + t)) * y + g, y, gradient)
        slow = rate / 4 * (1.0 + t) ** -power
        return jax.tree.map(lambda y, g: -rate * g - slow * y, y, gradient), (t + 1, y)

    return optax.GradientTransformation(lambda w: (jnp.int32(0), optax.tree.zeros_like(w)), update)


def dropping(t):
    return np.where(t < 3950, 0.3, 0.003)


def spiking(t):
    return np.where(t % 500 == 499, 3.0, 0.02)


def on_jax(schedule):
    table = jnp.asarray(schedule(np.arange(STEPS + 1)))
    return lambda t: table[t]


def cosine(t):
    return 0.02 * (1 + np.cos(np.pi * t / STEPS)) / 2


def free_rule(t):
    """In `(y, z)`, after a warm-up. The average counts from one, and descent from zero."""
    rates = 0.2 * np.minimum(np.arange(1, t + 2) / 100, 1)
    c = rates[-1] ** 2 / np.sum(rates**2)
    base = 0.2 * min(t / 100, 1)
    return [[1 - c, c], [0, 1]], [-base * (0.1 + 0.9 * c), -base]


# Each has the optimizer, and by hand `(A, b)` of `(w, memory) <- A (w, memory) + b g`.
RULES = {
    "a sudden drop": (optax.sgd(on_jax(dropping)), lambda t: ([[1, 0], [0, 0]], [-dropping(t), 0])),
    "spikes": (optax.sgd(on_jax(spiking)), lambda t: ([[1, 0], [0, 0]], [-spiking(t), 0])),
    "Nesterov with a cosine": (
        optax.sgd(optax.cosine_decay_schedule(0.02, STEPS), 0.9, nesterov=True),
        lambda t: ([[1, -0.81 * cosine(t)], [0, 0.9]], [-1.9 * cosine(t), 1]),
    ),
    "weight decay": (
        optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.2)),
        lambda t: ([[1 - 0.002, 0], [0, 0]], [-0.2, 0]),
    ),
    "DANA": (
        dana(0.2),
        lambda t: (
            [[1, -0.05 * (1 + t) ** -0.7 * t / (4 + t)], [0, t / (4 + t)]],
            [-0.2 - 0.05 * (1 + t) ** -0.7, 1],
        ),
    ),
    "schedule-free": (
        optax.contrib.schedule_free(
            optax.sgd(optax.linear_schedule(0.0, 0.2, 100)), optax.linear_schedule(0.0, 0.2, 100)
        ),
        free_rule,
    ),
}


def step_by_step(task, rule, is_free):
    """The losses from the covariance of all weights, memories and a one, by Isserlis' theorem."""
    start = np.append(task.model.weight, task.model.bias)
    v, one = np.diag(np.append(VARIANCES, 1)), np.eye(7)
    z = np.concatenate([start, is_free * start, [1]])
    target = np.append(2 * TARGET, 0.3)[:, None]
    error = np.hstack([one, 0 * one, -target])
    scored = np.hstack([one / 0.9, -one / 9, -target]) if is_free else error
    second, losses = np.outer(z, z), []
    for t in range(STEPS + 1):
        losses.append((np.trace(v @ scored @ second @ scored.T) + 0.04) / 2)
        a, b = rule(t)
        push, move = np.vstack([np.kron(np.c_[b], one), np.zeros(7)]), np.eye(15)
        move[:14, :14] = np.kron(a, one)
        move += push @ v @ error
        e = error @ second @ error.T
        noise = v * (np.trace(v @ e) + 0.04) + v @ e @ v
        noise[-1, -1] -= 2 * e[-1, -1]  # The constant input has a fourth moment of one.
        second = move @ second @ move.T + push @ noise @ push.T / 4
    return np.array(losses)


@pytest.mark.parametrize("name", RULES)
def test_it_follows_the_recursion_and_plain_simulation(name):
    (optimizer, rule), task = RULES[name], gaussian()
    theory = predict(task, optimizer, STEPS)
    assert theory.status and not theory.test_loss.error.any()
    exact = step_by_step(task, rule, name == "schedule-free")
    np.testing.assert_allclose(theory.test_loss.mean, exact[theory.record_steps], rtol=1e-3)

    def run(key):
        def step(carry, key):
            (w, state), normal = carry, jax.random.normal(key, (4, 7))
            x = jnp.column_stack([normal[:, :6] * VARIANCES**0.5, jnp.ones(4)])
            gradient = x.T @ (x @ (w - target) - 0.2 * normal[:, 6]) / 4
            free = name == "schedule-free"
            scored = optax.contrib.schedule_free_eval_params(state, w) if free else w
            update, state = optimizer.update(gradient, state, w)
            error = (scored - target) ** 2 @ np.append(VARIANCES, 1) + 0.04
            return (w + update, state), error / 2

        w, target = jnp.append(task.model.weight, task.model.bias), np.append(2 * TARGET, 0.3)
        return jax.lax.scan(step, (w, optimizer.init(w)), jax.random.split(key, STEPS + 1))[1]

    real = hf.Estimate.of(jax.vmap(run)(jax.random.split(KEY, 200))[:, theory.record_steps])
    assert np.all(np.abs(theory.test_loss.mean - real.mean) <= 4.5 * real.error + 1e-9)


def test_random_features_with_a_bias_and_drawn_starts_agree_with_simulate():
    data = hf.task.RandomFeatures(60, 0.7, 0.4, samples=4)
    task = hf.Task(linear(60), data=data, init=lambda key: linear(60, key))
    theory = predict(task, optax.sgd(0.2), 500)
    method = hf.Simulate(64, test_samples=512)
    real = hf.evolve(task, optax.sgd(0.2), 500, key=KEY, method=method, stride="log").test_loss
    assert np.all(np.abs(theory.test_loss.mean - real.mean) < 4 * real.error)
    assert np.all(real.error < 0.05 * real.mean)
    assert 0 < theory.test_loss.error[0] < 0.01 * theory.test_loss.mean[0]


def test_the_spectrum_is_that_of_drawn_features():
    size, index = 300, np.arange(1.0, 1201)
    theory, curves = predict(features(size, samples=10**9), optax.sgd(0.5), 10**6), []
    for seed in range(6):
        drawn = np.random.default_rng(seed).normal(size=(1200, size)) / size**0.5
        left, singular, _ = np.linalg.svd(index[:, None] ** -0.7 * drawn, full_matrices=False)
        learned = 1 - (1 - 0.5 * singular**2) ** (2 * theory.record_steps[:, None])
        curves.append((np.sum(index**-2.8) - learned @ (index**-1.4 @ left) ** 2) / 2)
    real = hf.Estimate.of(curves)
    assert np.all(np.abs(theory.test_loss.mean - real.mean) < 4 * real.error + 0.005 * real.mean)


def test_many_variances_and_a_long_exponential_decay_have_their_closed_form():
    variances = np.random.default_rng(0).uniform(0.5, 1, 20_000)
    task = hf.Task(
        linear(20_000, bias=False),
        hf.Teacher(lambda z: 0 * z[0], k=1),
        hf.Gaussian(None, variances=variances),
        loss=optax.squared_error,
    )
    theory = predict(task, optax.sgd(1e-6), 10**7)
    left = np.exp(2 * theory.record_steps[:, None] * np.log1p(-2e-6 * variances))
    exact = left @ (variances * task.model.weight[0] ** 2)
    assert exact[-1] < 1e-9 * exact[0]
    np.testing.assert_allclose(theory.test_loss.mean, exact, rtol=2e-3)


def test_a_rate_that_turns_unstable_late_diverges_there():
    # With unit variances, noise returns with the gain d r / (2 B - (B + 1) r), which is 1 at 8/11.
    task = hf.Task(linear(6, bias=False), TEACHER, hf.Gaussian(4, reuse=False))
    theory = predict(task, optax.sgd(optax.linear_schedule(0.0, 1.0, 10**8)), 10**8, 10**6)
    assert theory.status.name == "diverged" and theory.status.step == 73 * 10**6
    rate = theory.record_steps[1:73] / 1e8
    np.testing.assert_allclose(
        theory.test_loss.mean[1:73], 0.045 / (1 - 6 * rate / (8 - 5 * rate)), rtol=2e-3
    )


def test_float32_keeps_a_momentum_near_one_for_the_longest_run():
    double = predict(gaussian(), dana(0.1), 2**31 - 2)
    model = jax.tree.map(lambda x: x.astype(np.float32), linear(6))
    with jax.enable_x64(False):
        teacher = hf.Teacher(TEACHER.target, basis=TARGET[None])
        as_float32 = hf.Task(model, teacher, hf.Gaussian(4, False, VARIANCES, 0.2))
        single = predict(as_float32, dana(0.1), 2**31 - 2)
    assert single.status and single.test_loss.mean.dtype == np.float32
    np.testing.assert_allclose(single.test_loss.mean, double.test_loss.mean, rtol=1e-4)


def test_the_bias_may_have_a_rule_of_its_own():
    def labels(model):
        return jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "vector", model)

    rules = {"matrix": optax.sgd(0.03, momentum=0.9), "vector": optax.sgd(0.01)}
    task, optimizer = gaussian(), optax.partition(rules, labels)
    real = hf.evolve(task, optimizer, 200, key=KEY, method=hf.Simulate(400), stride="log")
    assert hf.compare(predict(task, optimizer, 200), real, quantities=["test_loss"], tolerance=0)


def after(function):
    def update(gradient, state, parameters=None):
        return jax.tree.map(function, gradient), state

    return optax.chain(optax.sgd(0.1), optax.GradientTransformation(lambda _: (), update))


@pytest.mark.parametrize(
    "optimizer, words",
    [
        (optax.adam(0.1), "not linear"),
        (optax.chain(optax.clip(1e20), optax.sgd(0.1)), "not linear"),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)), "not linear"),
        (optax.noisy_sgd(0.1, key=0), "draws noise"),
        (optax.lookahead(optax.sgd(0.1), 4, 0.5), "in turn"),
        (after(lambda g: g - g.mean()), "mixes coordinates"),
        (after(lambda g: g + 1e-3), "adds a constant"),
    ],
)
def test_other_optimizers_are_refused(optimizer, words):
    with pytest.raises(ValueError, match=f"linear optimizer.*{words}"):
        predict(gaussian(), optimizer, 10)


def test_other_tasks_are_refused():
    fresh, layers = hf.Gaussian(4, reuse=False), eqx.nn.Sequential
    clipped = eqx.nn.Lambda(lambda y: jnp.clip(y, -1e6, 1e6))
    nearly_unbiased = eqx.tree_at(lambda model: model.bias, linear(6), jnp.full(1, 1e-5))
    tasks = {
        "penalty=": gaussian(penalty=lambda model: jnp.sum(model.weight**2)),
        "dropout": gaussian(model=layers([eqx.nn.Dropout(0.1), linear(6)])),
        "a linear model": gaussian(model=layers([linear(6), clipped])),
        "one output": gaussian(model=eqx.nn.MLP(6, "scalar", 3, 1, key=KEY)),
        "all of it trained": gaussian(model=nearly_unbiased, trainable="weight"),
        "squared error": gaussian(loss=lambda a, b: optax.huber_loss(a, b, delta=100.0)),
        "teacher": hf.Task(linear(6), hf.Teacher(lambda z: z[0] ** 2, k=1), fresh),
        "fresh batches": hf.Task(linear(6), TEACHER, hf.Gaussian(4)),
    }
    for words, task in tasks.items():
        with pytest.raises(ValueError, match=f"Moments needs.*{words}"):
            predict(task, optax.sgd(0.1), 10)


def test_simulate_refuses_features_that_do_not_fit():
    with pytest.raises(ValueError, match="max_bytes"):
        hf.evolve(features(10**6), optax.sgd(0.1), 10, key=KEY)
