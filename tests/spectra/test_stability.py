"""The margin against closed forms, and against the rate at which a plain loop really diverges."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy.optimize import brentq

import hierflow as hf
from hierflow._core.parameters import split_parameters
from hierflow._core.stepping import Stepper, TrainingPoint
from tests.spectra.helpers import lower, rotated

TOP, RATE = 5.0, 0.01
MATRIX = rotated([np.r_[TOP, np.linspace(-1, 4, 39)]])[0]
START = np.random.default_rng(1).normal(size=40)


def quadratic(w):
    return w @ MATRIX @ w / 2


def observed(observable, optimizer, loss=quadratic, start=START, state=None):
    """The observable at one point. This compiles no training loop."""

    def at(start):
        (parameters, rebuild), stepper = split_parameters(start), Stepper(optimizer)
        own = stepper.init(parameters) if state is None else state
        return observable(start, point=TrainingPoint(parameters, rebuild, loss, stepper, own))

    return float(jax.jit(at)(start))


def margin(*arguments, **keywords):
    return observed(hf.spectra.StabilityMargin(), *arguments, **keywords)


def in_parallel(rate):
    """The sum of a fast and a slow momentum."""

    def update(gradient, state, parameters=None):
        state = {"fast": 0.5 * state["fast"] + gradient, "slow": 0.99 * state["slow"] + gradient}
        return -rate * (state["fast"] + 0.1 * state["slow"]), state

    return optax.GradientTransformation(lambda w: {"fast": 0 * w, "slow": 0 * w}, update)


def in_series(rate):
    return optax.chain(optax.trace(0.9), optax.trace(0.9), optax.sgd(rate))


def delayed(rate):
    return optax.GradientTransformation(jnp.zeros_like, lambda g, last, _=None: (-rate * last, g))


@pytest.mark.parametrize(
    ("optimizer", "factor"),
    [
        (optax.sgd(RATE), 1 / 2),
        (optax.sgd(RATE, 0.9), 1 / 3.8),
        (optax.sgd(RATE, 0.9, nesterov=True), 2.8 / 3.8),
    ],
)
def test_closed_forms(optimizer, factor):
    assert margin(optimizer) == pytest.approx(RATE * TOP * factor, rel=1e-3)


@pytest.mark.parametrize("factory", [in_parallel, in_series, delayed])
def test_a_quadratic_diverges_where_the_margin_passes_one(factory):
    edge = RATE / margin(factory(RATE))

    @jax.jit
    def growth(rate):
        def step(carry, _):
            update, state = factory(rate).update(TOP * carry[0], carry[1])
            return (carry[0] + update, state), abs(carry[0])

        w = jnp.ones(())
        sizes = jax.lax.scan(step, (w, factory(rate).init(w)), length=6000)[1]
        return sizes[-1000:].max() / sizes[:1000].max()

    assert growth(0.98 * edge) < 1 < growth(1.02 * edge)


def test_adam_in_float32_with_a_weight_whose_gradient_is_always_zero():
    matrix = np.pad(MATRIX, (0, 1)).astype(np.float32)
    moments = np.r_[np.geomspace(0.01, 100, 40), 0].astype(np.float32)
    # Cohen et al., arXiv 2207.14484: at a minimum, Adam is preconditioned heavy ball.
    roots = (0.999 * moments[:40]) ** 0.25
    wanted = RATE * np.linalg.eigvalsh(MATRIX / np.outer(roots, roots))[-1] / 38
    with jax.enable_x64(False):
        optimizer = optax.chain(optax.adam(RATE), optax.clip_by_global_norm(1e3))
        start = np.zeros(41, np.float32)
        state = optax.tree.set(optimizer.init(start), nu=moments, count=np.int32(10**6))
        found = margin(optimizer, lambda w: w @ matrix @ w / 2, start, state)
    assert found == pytest.approx(wanted, rel=0.005)


@pytest.mark.parametrize("optimizer", [optax.lion(RATE), optax.lookahead(optax.sgd(RATE), 5, 0.5)])
def test_an_undefined_margin_is_nan(optimizer):
    assert np.isnan(margin(optimizer))


def test_each_group_of_a_partition_is_searched_at_its_own_period():
    optimizer = optax.partition({"a": in_series(RATE), "b": optax.sgd(0.5)}, {"a": "a", "b": "b"})
    start, curvature = {"a": np.ones(3), "b": np.ones(3)}, np.array([0.01, 0.5, 1.0])
    apart = lambda w: (curvature @ w["a"] ** 2 + curvature @ w["b"] ** 2) / 2
    # The roots of (z - 1)(z - b)^2 + gain z^2 reach the unit circle at this gain.
    radius = lambda gain: abs(np.roots(np.poly([1, 0.9, 0.9]) + [0, gain, 0, 0])).max()
    critical = brentq(lambda gain: radius(gain) - 1, 1e-4, 1)
    assert margin(optimizer, apart, start) == pytest.approx(RATE / critical, rel=0.005)
    assert np.isnan(margin(optimizer, lambda w: apart(w) + 0.4 * w["a"][2] * w["b"][2], start))


@pytest.mark.parametrize("optimizer", [optax.lamb(RATE), optax.adam(RATE)])
def test_early_steps_on_a_loss_that_is_not_convex_against_a_dense_jacobian(optimizer):
    # The frozen bias correction must not pass for a slow oscillation of the second moments.
    state = optimizer.update(MATRIX @ START, optimizer.init(START), START)[1]
    floating, counters = eqx.partition(state, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(floating)

    def step(w, flat):
        update, after = optimizer.update(MATRIX @ w, eqx.combine(unravel(flat), counters), w)
        return update, ravel_pytree(eqx.filter(after, eqx.is_inexact_array))[0]

    (D, C), (B, A) = jax.jit(jax.jacfwd(step, (0, 1)))(START, flat)
    wanted = np.linalg.eigvals(C @ np.linalg.solve(np.eye(len(A)) + A, B) - D).real.max() / 2
    assert margin(optimizer, state=state) == pytest.approx(wanted, rel=0.005)


def test_a_step_that_refreshes_soap_has_the_margin_of_the_next():
    x = np.random.default_rng(0).normal(size=(3, 20))
    loss = lambda w: jnp.mean((w["weight"] @ x - np.tanh(x)) ** 2)
    start, optimizer = {"weight": MATRIX[:3, :3]}, hf.optim.soap(RATE, refresh_every=4)
    run = hf.train(start, loss, optimizer, 13, observables={"m": hf.spectra.StabilityMargin()})
    margins = np.asarray(run.records["m"])
    np.testing.assert_allclose(margins[[4, 8, 12]], margins[[5, 9, 13]], 1e-6, equal_nan=False)
    assert margins[6] != pytest.approx(margins[7], rel=1e-3)


def test_a_complex_pair_gives_its_real_part():
    turn = np.array([[1.3, -0.5], [0.9, 0.7]])
    turning = optax.stateless(lambda gradient, _: -RATE * turn @ gradient)
    assert margin(turning, lambda w: w @ w / 2, np.ones(2)) == pytest.approx(RATE / 2, rel=1e-6)


def test_both_observables_in_train_with_a_custom_vjp():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (square(x), x), lambda x, slope: (2 * x * slope,))
    model = {"a": jnp.ones(2), "b": jnp.ones(3)}
    loss = lambda m: square(m["a"]).sum() / 2 + square(square(m["b"])).sum() / 4
    observables = {
        "all": hf.spectra.Sharpness(),
        "a": hf.spectra.Sharpness(parameters="a"),
        "margin": hf.spectra.StabilityMargin(),
    }
    records = hf.train(model, loss, optax.sgd(0.1), 1, observables=observables).records
    np.testing.assert_allclose(records["all"], [3, 3 * 0.9**2])
    np.testing.assert_allclose(records["a"], [1, 1])
    np.testing.assert_allclose(records["margin"], 0.05 * records["all"], rtol=1e-4)


def test_both_observables_lower_for_accelerators():
    def both(w):
        (parameters, rebuild), stepper = split_parameters(w), Stepper(optax.adam(RATE))
        loss = lambda w: jnp.sum(jnp.tanh(w))
        point = TrainingPoint(parameters, rebuild, loss, stepper, stepper.init(w))
        return [f(w, point=point) for f in (hf.spectra.Sharpness(), hf.spectra.StabilityMargin())]

    with jax.enable_x64(False):
        lower(both, START.astype(np.float32))
