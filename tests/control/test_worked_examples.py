"""The article's two examples. Equation numbers are its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose

import hierflow as hf
from hierflow import control
from tests.control.helpers import HIDDEN, by_hand, hidden_gates, logits, loss, problem

ETA = 1e-3


def linear(weight, batch, tap):
    return weight @ tap("x", batch[0])


def linear_loss(weight, batch, tap):
    return optax.softmax_cross_entropy_with_integer_labels(linear(weight, batch, tap), batch[1])


def diagnose_linear(weight, support, calibration, values):
    gates = hf.Controller(["x", "x"], [0, 1], values)
    probe = control.Probe((calibration,), linear)
    step = control.WeightStep(linear_loss, (support, 1), eta=ETA)
    return control.diagnose_step(weight, probe, step, gates, solver=control.AutoSolver(1e-12))


WEIGHT, SUPPORT, CALIBRATION, GATES = np.random.default_rng(0).normal(size=(4, 2, 2))
SUPPORT, CALIBRATION, GATES = SUPPORT[0], CALIBRATION[0], 0.02 * GATES[0]
SCALED = np.exp(GATES) * CALIBRATION


def test_the_miniature_leaves_one_over_root_two():
    result = diagnose_linear(np.array([[1.0, 1], [0, 1]]), [1.0, 1.0], [1.0, 0.0], [0.0, 0.0])
    assert result.range_residual == pytest.approx(2**-0.5, abs=1e-12)
    assert_allclose(result.target.measured / ETA, [-0.731, 0.731], atol=1e-3)
    assert result.verdict == "refuted" and (result.gates, result.projection.active) == (2, 1)


def test_l2_the_tangent():
    gates = hf.Controller(["x", "x"], [0, 1])
    observe = lambda values: gates.with_values(values).apply(linear, WEIGHT, (CALIBRATION,))
    assert_allclose(jax.jit(jax.jacfwd(observe))(GATES), WEIGHT * SCALED)


def test_l5_the_field():
    result = diagnose_linear(WEIGHT, SUPPORT, CALIBRATION, GATES)
    error = scipy.special.softmax(WEIGHT @ (np.exp(GATES) * SUPPORT)) - [0, 1]
    expected = -ETA * (np.exp(GATES) * SUPPORT @ SCALED) * error
    assert_allclose(result.target.exact, expected)
    assert_allclose(result.target.measured, expected, rtol=1e-8)


def test_l7_the_activation_metric_cancels_loudness():
    gates = hf.Controller(["x", "x"], [0, 1], GATES)
    kernel = lambda x: control.gate_kernel(WEIGHT, (x,), gates, observable=linear).matrix
    assert_allclose(kernel(1000 * CALIBRATION), WEIGHT @ WEIGHT.T)
    assert_allclose(kernel(CALIBRATION * [1, 0]), np.outer(WEIGHT[:, 0], WEIGHT[:, 0]))


def test_l8_the_realized_residual_is_the_curvature_term():
    result = diagnose_linear(WEIGHT, SUPPORT, CALIBRATION, GATES)
    update, size = np.asarray(result.projection.update), np.linalg.norm(result.target.exact)
    curvature = np.linalg.norm(WEIGHT @ (SCALED * update**2) / 2) / size
    assert result.range_residual < 1e-4 * curvature
    assert result.realized_residual == pytest.approx(curvature, rel=np.abs(update).max())


def test_l9_the_secant_error():
    gates = hf.Controller(["x", "x"], [0, 1], [1.0, -0.7])
    result = control.secant(WEIGHT, linear, (CALIBRATION,), gates)
    logs = np.outer(result.fractions, gates.values)
    size = lambda factors: np.linalg.norm((factors * CALIBRATION) @ WEIGHT.T, axis=-1)
    assert_allclose(result.errors, size(np.expm1(logs) - logs) / size(np.expm1(logs)))
    slopes = (np.exp(logs) * gates.values * CALIBRATION) @ WEIGHT.T
    first = WEIGHT @ (gates.values * CALIBRATION)
    lengths = np.linalg.norm(slopes, axis=1) * np.linalg.norm(first)
    assert_allclose(result.cosines, slopes @ first / lengths)


STATE = np.linspace(-0.03, 0.03, HIDDEN)


def test_m2_the_tangent_and_m7_the_field():
    params, support, calibration = problem()
    exact, gates = by_hand(params, support, calibration, STATE), hidden_gates(STATE)
    observe = lambda values: gates.with_values(values).apply(logits, params, calibration)[0]
    assert_allclose(jax.jit(jax.jacfwd(observe))(STATE), exact["tangent"])
    step = control.WeightStep(loss, support, eta=ETA, blocks="layers")
    field = control.step_field(params, control.Probe(calibration, logits), step, gates)
    assert_allclose(field.exact[0], ETA * (exact["W1"] + exact["W2"]))
    for layer in ("W1", "W2"):
        assert_allclose(field.blocks[layer][0], ETA * exact[layer])


def test_m8_gates_absorb_the_upstream_step_exactly():
    params, support, calibration = problem()
    exact = by_hand(params, support, calibration, STATE)
    probe, solver = control.Probe(calibration, logits), control.AutoSolver(1e-12)
    step = control.WeightStep(loss, support, eta=ETA, parameters="W1")
    result = control.diagnose_step(params, probe, step, hidden_gates(STATE), solver=solver)
    assert_allclose(result.projection.update, ETA * exact["update"], atol=1e-13)
    assert_allclose(result.metric, exact["energy"])
    assert result.range_residual < 1e-10 and result.parameters == ("W1",)


def test_m9_a_downstream_gate_changes_an_upstream_tangent():
    params, _, calibration = problem()
    gates = hf.Controller(["x", "h"], [2, 1], [0.3, -0.2])
    observe = lambda values: gates.with_values(values).apply(logits, params, calibration)[0]
    first, second, x = np.asarray(params["W1"]), np.asarray(params["W2"]), calibration[0][0]
    active = first @ (x * np.exp([0, 0, 0.3, 0])) > 0
    path = np.exp([0, -0.2, 0, 0, 0, 0]) * active * first[:, 2] * np.exp(0.3) * x[2]
    assert_allclose(jax.jit(jax.jacfwd(observe))(gates.values)[:, 0], second @ path)
    mixed = jax.jit(jax.hessian(observe))(gates.values)[:, 0, 1]
    assert_allclose(mixed, second[:, 1] * path[1])
    assert jnp.abs(mixed).max() > 0.01
