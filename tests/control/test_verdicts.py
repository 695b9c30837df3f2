"""A constructed case for each row of the article's reading table, and for each further verdict."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from hierflow import control
from tests.control.helpers import (
    CLASSES,
    HIDDEN,
    by_hand,
    hidden_gates,
    logits,
    loss,
    problem,
    ridge_solve,
)

PARAMS, SUPPORT, CALIBRATION = problem()
EXACT = by_hand(PARAMS, SUPPORT, CALIBRATION, np.zeros(HIDDEN))
FIELD = EXACT["W1"] + EXACT["W2"]


def diagnose(values=0.0, params=PARAMS, support=SUPPORT, **options):
    def take(*names):
        return {name: options.pop(name) for name in names if name in options}

    options = {"observable": logits, "eta": 1e-3} | options
    probe = control.Probe(CALIBRATION, **take("observable", "metric", "dimension"))
    others = take("solver", "thresholds", "random_gates", "key")
    step = control.WeightStep(loss, support, **options)
    return control.diagnose_step(params, probe, step, hidden_gates(values), **others)


def test_a_wrong_adjoint_gives_no_verdict():
    def mistransposed(params, batch, tap):
        gains = np.linspace(1, 2, CLASSES)
        solves = (lambda _, b: b, lambda _, b: gains * b)
        return jax.lax.custom_linear_solve(lambda x: x, logits(params, batch, tap), *solves)

    result = diagnose(observable=mistransposed)
    assert result.verdict == "failed_probe" and result.status.name == "failed_probe"
    assert result.reason.startswith("No verdict")


def test_an_unconverged_solve_can_establish_but_never_refute():
    options = {"solver": control.PrimalCG(max_steps=1), "parameters": "W1"}
    result = diagnose(thresholds=control.Thresholds(epsilon=0.01), **options)
    assert result.verdict == "unconverged" and result.range_residual > 0.01
    assert result.summary()["random_field_residual"] is None
    result = diagnose(thresholds=control.Thresholds(epsilon=0.9), **options)
    assert result.verdict == "dual" and not result.projection.converged


def test_a_direction_near_rounding_never_gives_a_false_refutation():
    """The model is linear in its gates. Exactly, the residual is 0.06 whatever the condition."""
    random = np.random.default_rng(0)
    left = np.linalg.qr(random.normal(size=(2048, 13)))[0]
    right = np.linalg.qr(random.normal(size=(12, 12)))[0]
    field = np.float32(left @ np.r_[np.full(11, 0.3), 0.15, 0.06])

    def observable(model, batch, tap):
        return (tap("h", batch[0]) - 1) @ batch[1].T + model["bias"]

    def linear_loss(model, batch, tap):
        return -(observable(model, batch, tap) * field).sum()

    for condition, expected in ((3e5, 0.06), (1e7, None)):
        sizes = 1e7 * np.r_[np.geomspace(1, 0.1, 11), 1 / condition]
        with jax.enable_x64(False):
            batch = jnp.ones((1, 12)), jnp.asarray((left[:, :12] * sizes) @ right.T)
            probe, step = control.Probe(batch, observable), control.WeightStep(linear_loss, batch)
            gates = control.Controller(["h"] * 12, range(12))
            result = control.diagnose_step({"bias": jnp.zeros(2048)}, probe, step, gates)
        assert result.verdict != "refuted" and (result.verdict == "unconverged") == (not expected)
        assert not expected or result.range_residual == pytest.approx(expected, abs=3e-3)


def teacher_logit(params, batch, tap):
    return logits(params, batch, tap)[:, 0]


def test_a_narrow_observable_is_unable_to_refute():
    result = diagnose(observable=teacher_logit)
    assert result.verdict == "unable_to_refute" and result.power == "unable to refute"
    assert result.dimension == 1 and result.range_residual < 1e-3


def test_a_long_step_is_curved():
    result = diagnose(parameters="W1", eta=2.0)
    assert result.verdict == "curved" and result.range_residual < 1e-3 < result.realized_residual


def test_gates_on_the_boundary_are_box_limited():
    result = diagnose(0.05 * np.sign(EXACT["update"]), parameters="W1")
    assert result.verdict == "box_limited" and result.bounded_residual > 0.5
    assert result.realized_residual < 0.01 and result.clipped_residual > 0.5
    update = np.asarray(result.projection.update)
    outward = update * EXACT["update"] > 0
    assert outward.sum() >= 4
    assert result.clipped_fraction == result.boundary_fraction == pytest.approx(outward.mean())
    assert_allclose(result.clipped_norm, np.linalg.norm(update[outward]) / np.linalg.norm(update))


def test_a_bounded_update_succeeds_where_the_clipped_one_fails():
    """Two units point the same way, so one can take the load of its twin on the boundary."""
    twins = PARAMS | {"W2": PARAMS["W2"].at[:, :2].set(3 * PARAMS["W2"][:, :1])}
    outward = np.sign(by_hand(twins, SUPPORT, CALIBRATION, np.zeros(HIDDEN))["update"][0])
    result = diagnose(0.05 * outward * np.eye(HIDDEN)[0], twins, parameters="W1")
    assert result.clipped_residual > 0.3 and result.bounded_realized_residual < 0.02
    assert result.verdict == "dual" and "box-constrained" in result.reason


def test_a_failed_secant_does_not_refute():
    values = np.array([2.0, -2, 2, -2, 2, 0])
    far = hidden_gates(values).clip(box=3.0)
    assert control.secant(PARAMS, logits, CALIBRATION, far).errors[-1] > 0.5
    probe, step = (
        control.Probe(CALIBRATION, logits),
        control.WeightStep(loss, SUPPORT, parameters="W1"),
    )
    assert control.diagnose_step(PARAMS, probe, step, far).verdict == "dual"


def test_a_small_gate_norm_is_no_evidence():
    result = diagnose(eta=1e-9)
    assert np.linalg.norm(result.projection.update) < 1e-8 and result.verdict == "refuted"


def test_a_genuine_refutation_and_what_it_stores():
    result = diagnose(random_gates=2)
    residual = ridge_solve(EXACT["tangent"], FIELD, EXACT["energy"], 1e-4)[1]
    assert result.verdict == "refuted" and result.power == "full"
    assert_allclose(result.range_residual, residual)
    assert_allclose(result.random_gate_residuals, [residual] * 2)  # Six of six channels.
    summary = json.loads(json.dumps(result.summary(), allow_nan=False))
    stored = {"dimension": CLASSES, "gates": HIDDEN, "active_gates": 5, "eta": 1e-3, "epsilon": 0.1}
    assert stored.items() <= summary.items() and result.parameters == ("W1", "W2")
    assert diagnose(dimension=9).power == "weak" and "weak" in diagnose(dimension=9).reason
    assert diagnose(dimension=5).verdict == "unable_to_refute"


def test_a_random_field_scores_the_share_outside_the_range():
    squares = [diagnose(key=jax.random.key(seed)).random_field_residual ** 2 for seed in range(40)]
    assert np.mean(squares) == pytest.approx(1 - 5 / CLASSES, abs=0.08)


def test_a_ridge_dominated_solve_never_refutes():
    assert diagnose(parameters="W1", solver=control.AutoSolver(10.0)).verdict == "ridge_dominated"
    assert diagnose(solver=control.AutoSolver(1e6)).verdict == "ridge_dominated"


def test_a_zero_field_is_said_to_be_zero():
    result = diagnose(support=(0 * SUPPORT[0], SUPPORT[1]))
    assert result.verdict == "zero_field" and result.range_residual == 0


def test_rounding_neither_refutes_nor_counts_as_curvature():
    result = diagnose(parameters="W1", eta=1e-16, field="measured")
    assert result.range_residual > 0.1 and result.verdict == "noisy_field"
    assert diagnose(parameters="W1", eta=1e-17).verdict == "noisy_field"
    assert diagnose(parameters="W1", field="measured").verdict == "dual"


def test_the_eta_sweep_shows_rounding_a_plateau_and_curvature():
    field = diagnose(etas=[1e-16, 1e-8, 1e-6, 1e-4, 10.0]).target
    assert field.plateau.tolist() == [False, True, True, True, True, False]
    assert field.gaps[4] / field.gaps[3] == pytest.approx(10, rel=1e-3)
    assert field.gap == field.gaps[4] and field.best_eta == 1e-8


def velocity(step):
    """The first-order change of the calibration logits under a change of the weights."""
    x, first, second = CALIBRATION[0][0], np.asarray(PARAMS["W1"]), np.asarray(PARAMS["W2"])
    return step["W2"] @ np.maximum(first @ x, 0) + second @ ((first @ x > 0) * (step["W1"] @ x))


GRADIENT = jax.jit(jax.grad(lambda params, batch: loss(params, batch, lambda site, h: h)))


@pytest.mark.parametrize("parameters", [None, "W1"])
def test_the_step_comes_from_the_optimizer_and_its_state(parameters):
    adam = optax.adam(1.0)
    update = jax.jit(adam.update)
    state = update(GRADIENT(PARAMS, CALIBRATION), adam.init(PARAMS))[1]
    step = jax.tree.map(np.asarray, update(GRADIENT(PARAMS, SUPPORT), state)[0])
    step["W2"] = step["W2"] * (parameters is None)
    result = diagnose(optimizer=adam, optimizer_state=state, parameters=parameters)
    assert_allclose(result.target.exact[0], 1e-3 * velocity(step))


def test_the_field_averages_over_a_stream_of_batches():
    batches = [problem(seed)[1] for seed in range(3)]
    result = diagnose(support=iter(batches))
    fields = [velocity(jax.tree.map(np.asarray, GRADIENT(PARAMS, batch))) for batch in batches]
    assert_allclose(result.target.exact[0], -1e-3 * np.mean(fields, axis=0))
    assert result.target.batches == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": PARAMS | {"W2": jnp.nan * PARAMS["W2"]}}, "target field is not finite"),
        ({"parameters": "W3"}, "names 'W3', which matches no weight. There are: 'W1', 'W2'"),
        ({"support": iter([])}, "no batch"),
        ({"eta": 0.0}, "eta must be finite and positive"),
        ({"metric": "fisher"}, "metric must be one of"),
        ({"optimizer_state": ()}, "needs the optimizer"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        diagnose(**options)
