"""The option objects, and the residual against the gate budget."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import hierflow as hf
from hierflow.control.duality.budget import _folds, nested_residuals
from tests.control.helpers import by_hand, hidden_gates, logits, loss, problem

PARAMS, SUPPORT, CALIBRATION = problem(examples=3)
PROBE, STEP = hf.control.Probe(CALIBRATION, logits), hf.control.WeightStep(loss, SUPPORT)
FAMILIES = {"inputs": ["x"], "hidden": "h", "both": ["h", "x"]}


def distance(columns, field):
    return np.linalg.norm(field - columns @ np.linalg.lstsq(columns, field, 1e-10)[0])


@pytest.fixture(scope="module")
def budget():
    return hf.control.gate_budget(PARAMS, PROBE, STEP, FAMILIES)


def test_each_point_is_the_least_squares_residual_of_the_most_salient_gates(budget):
    plain = lambda site, hidden: hidden
    gradient = jax.grad(loss)(PARAMS, SUPPORT, plain)
    field = jax.jvp(lambda p: logits(p, CALIBRATION, plain), (PARAMS,), (gradient,))[1].ravel()
    gated = lambda f, batch: lambda s: f(PARAMS, batch, lambda site, h: h * (1 + s[site]))
    zero = {"x": np.zeros(4), "h": np.zeros(6)}
    tangent = jax.jit(jax.jacobian(gated(logits, CALIBRATION)))(zero)
    slope = jax.jit(jax.grad(gated(loss, SUPPORT)))(zero)
    for name, sites in {"inputs": "x", "hidden": "h", "both": "xh"}.items():
        order = np.argsort(-np.abs(np.concatenate([slope[site] for site in sites])))
        columns = np.hstack([tangent[site].reshape(48, -1) for site in sites])[:, order]
        wanted = [distance(columns[:, :k], field) for k in range(len(order) + 1)]
        assert_allclose(budget.fitted[name], wanted / np.linalg.norm(field), atol=1e-6)
        example = np.arange(48) // 16
        for k in range(len(order) + 1):
            missed = []
            for held in (example == index for index in range(3)):
                update = np.linalg.lstsq(columns[~held, :k], field[~held], 1e-10)[0]
                missed.extend(field[held] - columns[held, :k] @ update)
            expected = np.linalg.norm(missed) / np.linalg.norm(field)
            assert budget.residuals[name][k] == pytest.approx(expected, rel=1e-4)


def test_gates_that_only_memorise_the_observed_numbers_score_nothing():
    """Each example is observed twice, so leaving out single numbers would not be enough."""
    random = np.random.default_rng(0)
    matrix, field = np.repeat(random.normal(size=(200, 100)), 2, 0), random.normal(size=200)
    field = np.repeat(field, 2) / np.linalg.norm(field) / 2**0.5
    fitted, held_out = nested_residuals(matrix, field[None], _folds(np.arange(400), (1, 200, 2)))
    assert fitted[0, -1] == pytest.approx(0.5**0.5, abs=0.08) and held_out.min() > 0.98


def test_the_advised_gates_reach_the_residual_in_a_diagnosis_and_one_fewer_do_not(budget):
    curve = budget.residuals["hidden"]
    count = int(curve.argmin())
    goal = curve[count] + 1e-9
    assert budget.needed(goal)["hidden"] == count and budget.needed(1e-3)["hidden"] is None
    gates, solver = budget.controller("hidden", count), hf.control.DirectSolver(1e-12)
    found = hf.control.diagnose_step(PARAMS, PROBE, STEP, gates, solver=solver)
    assert found.range_residual == pytest.approx(budget.fitted["hidden"][count])
    assert found.range_residual <= goal < curve[count - 1]
    assert found.verdict == "refuted" and "does not mean a failed fit" in found.advice
    fewest = min(count for count in budget.needed(goal).values() if count)
    assert f"takes {fewest} gate" in budget.advice(goal) and "at site" in budget.advice(goal)
    least = min(curve.min() for curve in budget.residuals.values())
    assert f"The least is {least:.2f}" in budget.advice(1e-3)


def test_chunks_streams_and_further_fields_give_the_same_curves(budget):
    probe = dataclasses.replace(PROBE, chunk_size=2)
    rows = (jax.tree.map(lambda x, i=i: x[i : i + 1], SUPPORT) for i in range(3))
    step = hf.control.WeightStep(loss, rows, blocks=["W1"])
    again = {"again": 3 * hf.control.step_field(PARAMS, PROBE, STEP).exact}
    found = hf.control.gate_budget(PARAMS, probe, step, FAMILIES, other_fields=again)
    for curves in (found.residuals, found.others["again"]):
        assert_allclose(curves["both"], budget.residuals["both"], atol=1e-6)
    assert set(found.others) == {"W1", "again"}


def test_the_worked_example_and_the_end_of_a_curve_at_half_the_dimension():
    params, support, calibration = problem()
    known = by_hand(params, support, calibration, np.zeros(6))
    probe = hf.control.Probe(calibration, logits)
    step = hf.control.WeightStep(loss, support, parameters="W2")
    upstream = hf.control.step_field(params, probe, dataclasses.replace(step, parameters="W1"))
    families, others = {"own": hidden_gates(), "all": ["x", "h"]}, {"W1": upstream.exact}
    found = hf.control.gate_budget(params, probe, step, families, other_fields=others)
    wanted = distance(known["tangent"], known["W2"]) / np.linalg.norm(known["W2"])
    assert_allclose([found.others["W1"]["own"][6], found.fitted["own"][6]], [0, wanted], atol=1e-6)
    assert found.dimension == 16 and len(found.residuals["all"]) == 9


def test_repeated_faint_and_silent_columns_in_float32_fit_no_noise():
    random = np.random.default_rng(0)
    base, field = random.normal(size=(40, 6)), random.normal(size=40)
    columns = np.hstack([base * [1, 1, 1, 1, 1, 1e-4], base @ random.normal(size=(6, 8)), 0 * base])
    curve = nested_residuals(columns.astype(np.float32), field[None], np.arange(40) % 8)[0][0]
    assert_allclose(curve[6:], distance(base, field), rtol=2e-3)


MUON = hf.muon(1.0, momentum=0.9, exclude=["W2"], vector_optimizer=optax.adam(1.0))


@pytest.mark.parametrize("optimizer", [MUON, optax.adam(1.0)], ids=["with a status", "without"])
def test_a_warmed_up_step_has_the_state_of_an_optimizer_that_saw_those_gradients(optimizer):
    batches = [problem(seed, 3)[1] for seed in (1, 2)]
    step = hf.control.WeightStep(loss, SUPPORT, optimizer).warmed_up(PARAMS, iter(batches))
    state, plain = optimizer.init(PARAMS), lambda site, hidden: hidden
    advance = jax.jit(lambda b, state: optimizer.update(jax.grad(loss)(PARAMS, b, plain), state))
    for batch in (*batches, SUPPORT):
        update, state = advance(batch, state)
    wanted = jax.jvp(lambda p: logits(p, CALIBRATION, plain), (PARAMS,), (update,))[1]
    assert_allclose(hf.control.step_field(PARAMS, PROBE, step).exact, 1e-5 * wanted, atol=1e-14)


def test_bad_input_is_named(budget):
    call = lambda *given, **options: hf.control.gate_budget(PARAMS, *given, **options)
    flat = hf.control.WeightStep(lambda *given: 0 * loss(*given), SUPPORT)
    for message, attempt in {
        "never reaches site 'g'": lambda: call(PROBE, STEP, {"typo": ["g"]}),
        "probe must be": lambda: call(STEP, PROBE),
        "nothing to fit": lambda: call(PROBE, flat),
        "Raise max_bytes": lambda: call(PROBE, STEP, FAMILIES, max_bytes=100),
        "of the probe's shape": lambda: call(PROBE, STEP, other_fields={"short": np.ones(3)}),
        "between 0 and 1": lambda: budget.advice(30),
        "curve up to 4": lambda: budget.controller("inputs", 5),
        "solver must be": lambda: hf.control.project(abs, [1.0], [1.0], solver="direct"),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()
