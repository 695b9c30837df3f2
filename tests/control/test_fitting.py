import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hierflow import control
from tests.control.helpers import (
    HIDDEN,
    by_hand,
    compilations,
    hidden_gates,
    logits,
    loss,
    problem,
    ridge_solve,
)

PARAMS, SUPPORT, CALIBRATION = problem()
MOMENTUM = optax.sgd(0.02, momentum=0.5)


def fit(batches, gates=None, **options):
    return control.fit_gates(PARAMS, loss, batches, gates or hidden_gates(), MOMENTUM, **options)


def test_gate_fitting_is_projected_descent():
    batches, seen = [SUPPORT, CALIBRATION] * 3, []
    result = fit(iter(batches), steps=6, progress=lambda *report: seen.append(report))
    values = trace = np.zeros(HIDDEN)
    for batch in batches:
        exact = by_hand(PARAMS, batch, batch, values)
        trace = 0.5 * trace + exact["error"] @ exact["tangent"]
        values = np.clip(values - 0.02 * trace, -0.05, 0.05)
    assert np.abs(values).max() == 0.05
    assert_allclose(result.controller.values, values)
    assert seen == list(zip(range(1, 7), result.losses.tolist())) and len(result.losses) == 7
    assert result.controller.identity == control.fingerprint(PARAMS)


def test_a_fit_continues_from_its_state():
    half = fit(SUPPORT, steps=2)
    rest = fit(SUPPORT, half.controller, steps=2, optimizer_state=half.optimizer_state)
    whole = fit(SUPPORT, steps=4)
    assert_array_equal(rest.controller.values, whole.controller.values)
    assert whole.losses[-1] < whole.losses[0]


@pytest.mark.parametrize("name", ["schedule-free", "lookahead"])
def test_an_averaging_optimizer_is_scored_and_returned_at_its_evaluation_weights(name):
    gates = hidden_gates().clip(box=5.0)
    if name == "lookahead":
        optimizer = optax.lookahead(optax.sgd(0.1), 2, 0.5)
        weights = optax.LookaheadParams.init_synced(gates.values)
    else:
        optimizer, weights = optax.contrib.schedule_free_sgd(0.1), gates.values
    state = optimizer.init(weights)
    for _ in range(5):
        exact = by_hand(PARAMS, SUPPORT, SUPPORT, np.asarray(getattr(weights, "fast", weights)))
        update, state = jax.jit(optimizer.update)(exact["error"] @ exact["tangent"], state, weights)
        weights = optax.apply_updates(weights, update)
    if name == "lookahead":
        expected = weights.slow
    else:
        expected = optax.contrib.schedule_free_eval_params(state, weights)
    half = control.fit_gates(PARAMS, loss, SUPPORT, gates, optimizer, steps=3)
    options = {"steps": 2, "optimizer_state": half.optimizer_state}
    rest = control.fit_gates(PARAMS, loss, SUPPORT, half.controller, optimizer, **options)
    assert_allclose(rest.controller.values, expected, atol=1e-7)
    assert rest.losses[-1] == pytest.approx(rest.controller.apply(loss, PARAMS, SUPPORT))
    boxed = control.fit_gates(PARAMS, loss, SUPPORT, hidden_gates(), optimizer, steps=60)
    assert_allclose(boxed.controller.values, fit(SUPPORT, steps=200).controller.values, atol=0.02)


def test_a_bad_or_short_stream_loses_nothing():
    broken = (np.nan * SUPPORT[0], SUPPORT[1])
    result = fit(iter([SUPPORT, SUPPORT, broken, SUPPORT]), steps=4)
    assert result.status.name == "diverged" and result.status.step == 2
    assert np.isnan(result.losses).tolist() == [False, False, True, True, True]
    assert_array_equal(result.controller.values, fit(SUPPORT, steps=1).controller.values)
    with pytest.warns(UserWarning, match="ran out after 1 of 4 steps"):
        assert len(fit(iter([SUPPORT]), steps=4).losses) == 2


def locked(steps, support=SUPPORT, gain=1.0, eta=2e-3, progress=None, **options):
    probe = control.Probe(CALIBRATION, logits)
    step, following = (
        control.WeightStep(loss, support, eta=eta, **options),
        control.Following(steps, gain),
    )
    return control.follow_field(PARAMS, probe, step, hidden_gates(), following, progress=progress)


def test_field_locked_fitting_matches_both_runs_by_hand():
    result = locked(4, gain=0.5)
    gradient = jax.jit(jax.value_and_grad(lambda p: loss(p, SUPPORT, lambda site, h: h)))
    observe = lambda p, s: np.maximum(CALIBRATION[0][0] @ p["W1"].T, 0) * np.exp(s) @ p["W2"].T
    values, frozen, total = np.zeros(HIDDEN), jax.tree.map(np.asarray, PARAMS), 0
    moving, origin = frozen, observe(frozen, 0)
    for step in range(4):
        exact = by_hand(PARAMS, SUPPORT, CALIBRATION, values)
        field = 2e-3 * (exact["W1"] + exact["W2"])
        update, residual = ridge_solve(exact["tangent"], field, exact["energy"], 1e-4)
        values, total = values + 0.5 * update, total + 0.5 * field
        value, slope = gradient(moving)
        moving = {name: moving[name] - 1e-3 * np.asarray(slope[name]) for name in moving}
        reached, real = observe(frozen, values) - origin, observe(moving, 0) - origin
        distance = lambda target, reached=reached: np.linalg.norm(reached - target)
        assert_allclose(result.ledger["range_residual"][step], residual)
        assert_allclose(result.weight_losses[step], value)
        assert_allclose(result.weight_gap[step], distance(real) / np.linalg.norm(real))
        assert_allclose(result.tracking_error[step], distance(total) / np.linalg.norm(total))
    assert_allclose(result.controller.values, values, atol=1e-14)
    assert result.verdicts == ("refuted",) * 4 and len(result.losses) == 5


def test_gates_track_upstream_weights_and_the_loop_compiles_once():
    options = {"parameters": "W1", "optimizer": MOMENTUM, "eta": 0.02}
    counts = []
    with compilations() as events:
        result = locked(6, progress=lambda *_: counts.append(len(events)), **options)
    assert counts[0] > 0 and counts == [counts[0]] * 6
    assert set(result.verdicts) == {"dual"} and result.weight_gap.max() < 0.02


def test_field_locked_fitting_stops_at_a_non_finite_field():
    result = locked(3, iter([SUPPORT, (np.nan * SUPPORT[0], SUPPORT[1]), SUPPORT]))
    assert result.status.name == "non_finite" and result.status.step == 1
    assert_array_equal(result.controller.values, locked(1).controller.values)
