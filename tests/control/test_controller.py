from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hierflow as hf
from hierflow import control
from tests.control.helpers import HIDDEN, INPUTS, by_hand, logits, loss, problem

STORED = Path(__file__).parents[1] / "data" / "controller_v1.safetensors"
WEIGHTS = {"w": np.arange(6.0).reshape(2, 3)}


def as_dict(controller):
    return dict(
        zip(zip(controller.sites, controller.channels.tolist()), controller.values.tolist())
    )


def test_gates_act_as_given_on_their_axis_and_mask():
    gates = hf.Controller(sites=[0, "0"], channels=[1, 0], values=[2.0, -1.0])
    ones = jnp.ones((2, 3), jnp.float32)
    assert gates(0, ones).dtype == np.float32 and gates("other", ones) is ones
    assert_allclose(gates(0, ones), np.exp([[0, 2, 0]] * 2), rtol=1e-6)
    masked = gates("0", ones, axis=0, mask=[True, False, True])
    assert_allclose(masked, np.exp([[-1, 0, -1], [0, 0, 0]]), rtol=1e-6)
    assert_array_equal(gates((5, "0"), ones, index=jnp.asarray(1)), gates("0", ones))
    assert_array_equal(gates((5, "0"), ones, index=jnp.asarray(0)), ones)


def test_controllers_add_scale_and_clip_in_log_space():
    first = hf.Controller(["a", "b"], [0, 1], [0.04, -0.02])
    second = hf.Controller(["a", "a"], [2, 0], [0.01, 0.02])
    ones = jnp.ones(3)
    assert_allclose((first + second)("a", ones), first("a", second("a", ones)))
    assert_allclose((np.float64(2) * first - first).values, first.values)
    both = control.compose([first, second], [1, 2])
    assert as_dict(both.controller) == {("a", 0): 0.05, ("b", 1): -0.02, ("a", 2): 0.02}
    assert both.clipped.tolist() == [True, False, False]
    assert both.clipped_fraction == both.boundary_fraction == pytest.approx(1 / 3)
    assert_allclose(both.clipped_norm, 0.03 / np.linalg.norm([0.08, 0.02, 0.02]))
    with pytest.raises(ValueError, match="different models"):
        first.for_model("one") + second.for_model("two")


def test_version_one_opens_and_survives_a_round_trip(tmp_path):
    stored = hf.Controller.load(STORED, model=WEIGHTS)
    assert as_dict(stored) == {(0, 3): 0.05, ("0", 3): -0.03, ("mlp:input", 7): 0.25}
    assert stored.box == 0.3
    stored.save(tmp_path / "again.safetensors")
    assert eqx.tree_equal(hf.Controller.load(tmp_path / "again.safetensors"), stored)


def test_the_wrong_model_and_a_truncated_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match="for another model"):
        hf.Controller.load(STORED, model={"w": WEIGHTS["w"] + 1e-3})
    params, support, calibration = problem()
    foreign = hf.Controller(["h"], [0]).for_model(WEIGHTS)
    with pytest.raises(ValueError, match="for another model"):
        control.diagnose_step(
            params, control.Probe(calibration, logits), control.WeightStep(loss, support), foreign
        )
    content = STORED.read_bytes()
    for length in (0, 5, len(content) // 2, len(content) - 1):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            hf.Controller.load(tmp_path / "cut")


def test_the_fingerprint_follows_config_and_weights_but_not_float_width():
    class Model(eqx.Module):
        weight: np.ndarray
        link: object = eqx.field(static=True)

    narrow = control.fingerprint(Model(np.float32([0.1]), jnp.tanh))
    assert narrow == control.fingerprint(Model(np.float32([0.1]).astype(float), jnp.tanh))
    assert narrow != control.fingerprint(Model(np.float32([0.1]), jnp.sin))
    assert narrow != control.fingerprint(Model(np.float32([0.1]), jnp.tanh), {"heads": 2})


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ((["h"], [HIDDEN]), "Channel 6 is out of range at site 'h', which has 6 channels"),
        ((["h"], [-1]), "Channel -1 is out of range"),
        ((["hidden"], [0]), "never reaches site 'hidden'. It reaches 'x', 'h'"),
        ((["h", "h"], [1, 1]), "listed 2 times"),
        ((["h"], [1, 2]), "Each gate needs a site, a channel and a value"),
        ((["h"], [1], [np.inf]), "values must be finite"),
    ],
)
def test_bad_gates_are_named(gates, message):
    params, support, _ = problem()
    with pytest.raises(ValueError, match=message):
        eqx.filter_eval_shape(hf.Controller(*gates).apply, logits, params, support)


def test_saliency_is_the_slope_of_the_mean_loss():
    params, first, second = problem()
    slopes = []
    for batch in (first, second):
        exact = by_hand(params, batch, batch, np.zeros(HIDDEN))
        slopes.append(exact["error"] @ exact["tangent"])
    weight = lambda batch: 1 if np.array_equal(batch[0], first[0]) else 3
    scores = control.saliency(params, loss, iter([first, second]), sites=["h"], weight=weight)
    assert_allclose(scores["h"], np.abs(slopes[0] + 3 * slopes[1]) / 4, atol=1e-14)
    chosen = control.select_gates(params, loss, first, gates=2, sites=["h"])
    assert chosen.channels.tolist() == sorted(np.argsort(-np.abs(slopes[0]))[:2])


def test_selection_by_score_at_random_and_of_all():
    params, batch, _ = problem()
    select = lambda **options: control.select_gates(params, loss, batch, **options)
    assert control.list_sites(loss, params, batch) == {"x": INPUTS, "h": HIDDEN}
    assert select().size == INPUTS + HIDDEN
    scores = {"h": [0, 0, 5, 0, 0, 1], "x": [0, 3, 0, 0]}
    assert list(as_dict(select(gates=2, by=scores))) == [("x", 1), ("h", 2)]
    draws = [select(gates=3, by="random", key=jax.random.key(seed)) for seed in range(20)]
    assert len({gate for draw in draws for gate in as_dict(draw)}) == INPUTS + HIDDEN
    assert len({jax.tree.structure(draw) for draw in draws}) == 1
    for options, message in [
        ({"gates": 11}, "only 10 channels"),
        ({"sites": ["y"]}, "never reaches site 'y'"),
        ({"gates": 1, "by": "random"}, "needs a key"),
        ({"gates": 1, "by": {"h": [1, 2]}}, "one score for each of its 6 channels"),
    ]:
        with pytest.raises(ValueError, match=message):
            select(**options)
