"""Padding, centring, chunks, devices and precision leave a diagnosis as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hierflow as hf
from hierflow import control
from hierflow.control.duality.chart import Chart
from hierflow.control.duality.ladder import measure_ladder, observed_space
from hierflow.control.duality.projection import Inputs
from tests.control.helpers import CLASSES, HIDDEN, loss, problem, ridge_solve

PARAMS, SUPPORT, (INPUTS, _) = problem(examples=11)
KEPT = np.arange(11) < 8
GATES = hf.Controller(["h"] * 2, [0, 3], [0.04, -0.03], widths={"h": HIDDEN})


def centred(params, batch, tap):
    def one(x, kept):
        hidden = tap("h", jax.nn.relu(params["W1"] @ x), mask=kept)
        z = params["W2"] @ hidden
        return jnp.where(kept, z - z.mean(), 0)

    return jax.vmap(one)(*batch)


def diagnose(params=PARAMS, batches=(SUPPORT, (INPUTS, KEPT)), blocks=None, **options):
    others = {name: options.pop(name) for name in ("solver", "random_gates") if name in options}
    probe = control.Probe(batches[1], centred, **options)
    step = control.WeightStep(loss, batches[0], eta=1e-2, blocks=blocks)
    return control.diagnose_step(params, probe, step, GATES, **others)


def dense(channels):
    """The tangent and the energies of some hidden channels, on the unpadded rows."""
    hidden = np.maximum(INPUTS[KEPT] @ np.asarray(PARAMS["W1"]).T, 0)
    hidden = hidden * np.exp([0.04, 0, 0, -0.03, 0, 0])
    tangent = hidden[:, None] * np.asarray(PARAMS["W2"] - PARAMS["W2"].mean(0))
    return tangent.reshape(-1, HIDDEN)[:, channels], np.mean(hidden**2, axis=0)[channels]


@pytest.fixture(scope="module")
def whole():
    return diagnose(blocks={"first": "W1"}, random_gates=4)


def test_padding_and_centring_are_not_counted(whole):
    tangent, energies = dense([0, 3])
    assert whole.dimension == 8 * (CLASSES - 1)
    assert_allclose(whole.metric, energies)
    residual = lambda field: ridge_solve(tangent, np.ravel(field[:8]), energies, 1e-4)[1]
    assert_allclose(whole.range_residual, residual(whole.target.exact))
    assert_allclose(whole.block_residuals["first"], residual(whole.target.blocks["first"]))


def test_probabilities_have_one_dimension_less_in_each_row():
    shares, change = np.array([[0.2, 0.8], [0.5, 0.5]]), np.array([[0.1, -0.1], [-0.3, 0.3]])
    random = np.random.default_rng(0)
    assert [observed_space(own, change, random)[0] for own in (shares, 2 * shares)] == [2, 4]


def test_random_gates_face_the_same_field_at_the_same_state(whole):
    pairs = [dense([i, j]) for i in range(HIDDEN) for j in range(i)]
    field = np.ravel(whole.target.exact[:8])
    possible = np.array([ridge_solve(tangent, field, m, 1e-4)[1] for tangent, m in pairs])
    drawn = np.asarray(whole.random_gate_residuals)
    assert np.abs(drawn[:, None] - possible).min(axis=1).max() < 1e-10 and np.ptp(drawn) > 1e-3


def test_four_devices_and_chunks_match_one(whole):
    split = diagnose(mesh=hf.device_mesh(), chunk_size=2, solver=control.PrimalCG())
    assert split.verdict == whole.verdict and split.projection.adjoint_gap < 1e-12
    assert_allclose(split.target.exact, whole.target.exact, atol=1e-15)
    for name in ("metric", "range_residual", "realized_residual"):
        assert_allclose(getattr(split, name), getattr(whole, name), rtol=1e-9)


def test_bfloat16_weights_are_measured_in_float32(whole):
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), PARAMS)
    batches = ((np.float32(SUPPORT[0]), SUPPORT[1]), (np.float32(INPUTS), KEPT))
    result = diagnose(narrow, batches, metric="identity")
    assert result.range_residual.dtype == np.float32 and result.dimension == whole.dimension
    assert result.target.gap < 0.01 and result.metric.tolist() == [1, 1]
    assert result.range_residual == pytest.approx(float(whole.range_residual), abs=0.01)


def test_the_sharded_ladder_lowers_for_accelerators():
    def ladder(params, inputs, field):
        chart = Chart(centred, (inputs, KEPT), GATES, 2, hf.device_mesh())
        fields = Inputs(field, np.asarray(1e-3), other_fields=field.reshape(1, -1))
        result = measure_ladder(
            params, chart, GATES, fields, control.AutoSolver(), np.asarray(0.05)
        )
        return result["range_residual"], result["clipped_residual"]

    arguments = jax.tree.map(np.float32, (PARAMS, INPUTS, np.ones((11, CLASSES))))
    exported = jax.export.export(jax.jit(ladder), platforms=("cuda", "tpu"))(*arguments)
    assert exported.nr_devices == 4 and "callback" not in exported.mlir_module()
