"""`Closure` and `ClosureFlow` under `evolve`, against `Limit`, closed forms and each other."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dmft import ClosureFlow
from hierflow.dmft.probe import Schedule, commutes
from hierflow.dmft.stepper import CoordinateStepper
from tests.dmft.helpers import KEY, Closure, committee, first, misfit, regression

MUON = optax.chain(
    optax.clip_by_global_norm(0.3),
    hf.muon(0.008, 1 / 3, momentum=0.6, weight_decay=3.0, vector_optimizer=optax.adam(0.02)),
)


@functools.cache
def both_limits(reuse):
    batch = {"batch_size": 75} if reuse else {}
    task = committee(100, hf.Gaussian(150, reuse, np.full(100, 1.7), noise=0.3, **batch))
    evolve = functools.partial(hf.evolve, task, MUON, steps=8, key=KEY)
    return evolve(method=Closure(4096, 8, kernels=False)), evolve(method=hf.Limit(30, 8, probes=0))


@pytest.mark.parametrize("reuse", [True, False])
def test_the_closure_agrees_with_the_limit_of_copies_and_not_with_that_of_other_data(reuse):
    closure, limit = both_limits(reuse)
    assert closure.status and limit.status and closure.evidence == hf.Evidence.CONJECTURE
    assert closure.test_loss.mean[-1] < 0.6 * closure.test_loss.mean[0]
    assert misfit(closure, limit) < 1 < 3 < misfit(closure, both_limits(not reuse)[1])


def test_a_model_from_a_closure_has_its_moments_and_begins_as_the_task_does():
    closure = both_limits(False)[0]
    W = np.asarray(closure.model(run=1).W)
    np.testing.assert_allclose(1.7 * W @ W.T, closure.runs["gram"][1, -1], atol=1e-12)
    np.testing.assert_allclose(1.7 * W[:, :2], closure.runs["overlap"][1, -1], atol=1e-12)
    np.testing.assert_allclose(closure.model(step=0).W, closure.task.model.W, atol=1e-12)


def test_linear_regression_has_its_known_recursion_under_a_schedule():
    # With e = |w - w*|^2, each step gives e <- (1 - eta)^2 e + (eta^2 / ratio) (e + sigma^2).
    schedule, errors = optax.linear_schedule(0.25, 0.125, 8), [0.65]
    for rate in np.linspace(0.25, 0.125, 9)[:-1]:
        errors.append((1 - rate) ** 2 * errors[-1] + 2 * rate**2 * (errors[-1] + 0.16))
    observables = {
        "norm": lambda model: jnp.sum(model.weight**2),
        "error": hf.task.SampleMean(lambda output, y: (output - y) ** 2 / 2, "training"),
    }
    task = regression(hf.Gaussian(25, reuse=False, noise=0.4))
    found = hf.evolve(
        task, optax.sgd(schedule), 8, key=KEY, method=Closure(), observables=observables
    )
    np.testing.assert_allclose(found.train_loss.mean, (np.array(errors) + 0.16) / 2, rtol=1e-6)
    np.testing.assert_allclose(found.observables["error"].mean, found.train_loss.mean)
    np.testing.assert_allclose(found.observables["norm"].mean, found.gram.mean[:, 0, 0])
    assert found.status and found.kernels is None and not np.any(found.gram.error > 1e-14)


def test_the_flow_follows_a_schedule_between_records_and_says_when_its_steps_run_out():
    task, method = regression(hf.Gaussian(25, reuse=False)), ClosureFlow(None, 1, tolerance=1e-9)
    evolve = functools.partial(hf.evolve, task, optax.sgd(lambda t: 0.1 + t / 1000), key=KEY)
    flow = evolve(steps=25, stride=10, method=method)
    # de/dt = (-2 eta + eta^2 / ratio) e
    t = np.array([0, 10, 20, 25])
    exponent = -2 * (0.1 * t + t**2 / 2000) + 2000 * ((0.1 + t / 1000) ** 3 - 0.1**3) / 3
    np.testing.assert_allclose(flow.train_loss.mean, 0.65 / 2 * np.exp(exponent), rtol=1e-6)
    short = evolve(steps=25, stride=10, method=ClosureFlow(None, 1, tolerance=1e-9, max_steps=25))
    assert flow.status and short.status.name == "out_of_steps"
    assert np.isfinite(short.train_loss.mean[1]) and np.isnan(short.train_loss.mean[-1])


def test_the_flow_of_muon_is_the_small_step_limit_with_its_noise():
    task = committee(100, hf.Gaussian(10, reuse=False))
    evolve = functools.partial(hf.evolve, task, hf.muon(1e-3, 1 / 7), 100, key=KEY, stride=50)
    flow, discrete = (evolve(method=kind(256, 2)) for kind in (ClosureFlow, Closure))
    assert np.abs(discrete.gram.mean[-1] - discrete.gram.mean[0]).max() > 0.03
    # The noise adds about 100 eta^2 d = 0.01 to the diagonal.
    np.testing.assert_allclose(flow.runs["gram"], discrete.runs["gram"], atol=1e-3)


FRESH = hf.Gaussian(100, reuse=False)
L1 = optax.stateless(lambda g, w: jax.tree.map(lambda g, w: -g - 1e-4 * jnp.sign(w), g, w))


@pytest.mark.parametrize(
    ("optimizer", "method", "data", "message"),
    [
        (optax.adam(0.01), Closure(), FRESH, "rotated.*hf.Limit"),
        (optax.chain(optax.clip(5.0), optax.sgd(0.1)), Closure(), FRESH, "rotated"),
        (L1, Closure(), FRESH, "rotated"),
        (optax.flatten(optax.sgd(0.1, 0.9)), Closure(), FRESH, "mixes the columns"),
        (optax.lbfgs(), Closure(), FRESH, "line search"),
        (optax.sgd(0.1), Closure(), hf.Gaussian(9, variances=np.arange(20) + 1), "hf.Limit"),
        (optax.sgd(0.1), Closure(10**9), FRESH, "max_bytes"),
        (optax.sgd(0.1), Closure(12), hf.Gaussian(40), "too few"),
        (optax.sgd(0.1), Closure(40, memory=False), hf.Gaussian(40), "Without the memory term"),
        (optax.sgd(0.1), ClosureFlow(), hf.Gaussian(100), "fresh batches"),
        (optax.sgd(0.1, 0.1), ClosureFlow(), FRESH, "remembers past steps"),
    ],
)
def test_what_does_not_close_is_refused(optimizer, method, data, message):
    with pytest.raises(ValueError, match=message):
        hf.evolve(committee(20, data), optimizer, 3, key=KEY, method=method)


def every_16th(optimizer):
    return optax.MultiSteps(optimizer, 16).gradient_transformation()


def sign_at_step_700(gradient, state, params=None):
    chosen = jax.tree.map(lambda g: jnp.where(state.count == 700, jnp.sign(g), g), gradient)
    return optax.scale_by_schedule(lambda _: -0.1).update(chosen, state)


@pytest.mark.parametrize(
    ("optimizer", "method", "message"),
    [
        (every_16th(optax.adam(0.01)), Closure(), "rotated"),
        (every_16th(optax.sgd(0.1)), ClosureFlow(), "remembers past steps"),
        (optax.sgd(lambda t: 0.1 * (t % 16 == 15)), ClosureFlow(), "abruptly"),
        (optax.scale_by_schedule(abs)._replace(update=sign_at_step_700), Closure(), "rotated"),
    ],
)
def test_an_optimizer_that_shows_its_nature_late_is_refused(optimizer, method, message):
    with pytest.raises(ValueError, match=message):
        hf.evolve(regression(FRESH), optimizer, 2000, key=KEY, method=method, stride=1000)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.schedule_free_sgd(0.1),
        optax.sgd(0.1, 0.99, accumulator_dtype=jnp.bfloat16),
        optax.contrib.muon(0.02),
    ],
)
def test_rounding_over_a_long_run_is_no_reason_to_refuse(optimizer):
    with jax.enable_x64(False):
        task = committee(30, FRESH)
        head = task.data.reader.split(task.parameters)[1]
        stepper = CoordinateStepper.of(
            optimizer, task.data.reader, head, jnp.ones(()), task.dimension
        )
        assert commutes(stepper, head, Schedule.of(2000, may_skip=False))


def test_a_schedule_free_run_is_scored_and_returned_at_its_average():
    x = z = np.array([0.3, 0.4])  # The risk is |w - (1, 0)|^2 / 2.
    for step in range(12):
        z = z - 0.2 * (0.5 * x + 0.5 * z - [1, 0])
        x = x + (z - x) / (step + 1)
    optimizer, task = optax.contrib.schedule_free_sgd(0.2, b1=0.5), regression(hf.Gaussian(None))
    found = hf.evolve(task, optimizer, 12, key=KEY, method=Closure(solves=1))
    assert found.train_loss.mean[-1] == pytest.approx(np.sum((x - [1, 0]) ** 2) / 2, rel=1e-5)
    np.testing.assert_allclose(found.model().weight[0, :2], x, rtol=1e-5)


def test_lookahead_on_reused_data_is_scored_at_its_slow_weights():
    optimizer = optax.lookahead(optax.sgd(0.3), sync_period=3, slow_step_size=0.5)
    evolve = functools.partial(hf.evolve, regression(hf.Gaussian(600), 400), optimizer, 7, key=KEY)
    theory = evolve(method=Closure(4096, 8, kernels=False))
    assert misfit(theory, evolve(method=hf.Simulate(16))) < 1
    assert theory.train_loss.mean[3] == pytest.approx(theory.train_loss.mean[5])


def test_float32_keeps_a_loss_that_the_gram_matrix_would_round_away():
    """The readout's combination of the rows decays, while the rows themselves stay long."""
    with jax.enable_x64(False):
        net = eqx.nn.MLP(
            30, "scalar", 3, 1, lambda h: h, use_bias=False, use_final_bias=False, key=KEY
        )
        task = hf.Task(net, hf.Teacher(first, k=1), hf.Gaussian(None))
        evolve = functools.partial(hf.evolve, task, optax.sgd(0.05), 200, key=KEY, stride=10)
        theory, flow = evolve(method=Closure(solves=1)), evolve(method=ClosureFlow(solves=1))
    inner, outer = (np.asarray(layer.weight, float) for layer in net.layers)
    exact = []
    for _ in range(201):
        miss = outer @ inner - np.eye(1, 30)
        exact.append(np.sum(miss**2) / 2)
        inner, outer = inner - 0.05 * outer.T @ miss, outer - 0.05 * miss @ inner.T
    exact = np.array(exact[::10])
    resolved = exact > 1e-10
    assert exact[resolved].min() < 1e-9 and flow.status.name == "unresolved"
    for found in (theory.train_loss, theory.test_loss):
        np.testing.assert_allclose(found.mean[resolved], exact[resolved], rtol=0.1)


def test_the_tails_of_a_hermite_teacher_are_sampled_or_flagged():
    def he6(z):
        return (z[0] ** 6 - 15 * z[0] ** 4 + 45 * z[0] ** 2 - 15) / 720**0.5

    model = eqx.tree_at(lambda m: m.readout, committee(20, FRESH).model, jnp.zeros(2))
    task = hf.Task(model, hf.Teacher(he6, k=1), FRESH, first_layer=lambda m: m.W)
    fresh = hf.evolve(task, optax.sgd(0.1), 0, key=KEY, method=Closure())
    assert fresh.status and fresh.train_loss.mean[0] == pytest.approx(0.5, rel=0.01)
    reused = task.with_data(hf.Gaussian(100))
    method = Closure(kernels=False)
    assert hf.evolve(reused, optax.sgd(0.1), 1, key=KEY, method=method).status.name == "unreliable"


def test_a_small_dimension_and_an_observable_of_the_gradient_are_refused():
    evolve = functools.partial(
        hf.evolve, optimizer=optax.sgd(1), steps=1, key=KEY, method=Closure()
    )
    with pytest.raises(ValueError, match="need it above 6"):
        evolve(committee(6, FRESH))
    with pytest.raises(ValueError, match="takes gradient"):
        evolve(committee(20, FRESH), observables={"g": lambda model, gradient: gradient.readout})
