import jax
import numpy as np
import pytest

import hierflow as hf

SIDES = "optimizer", "against"
OUTSIDE = """
import jax
import jax.numpy as jnp
import optax


def heavy_ball(rate):
    def update(gradient, velocity, params=None):
        velocity = jax.tree.map(lambda v, g: 0.8 * v + g, velocity, gradient)
        return jax.tree.map(lambda v: -rate * v, velocity), velocity

    return optax.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, p), update)


def cautious(rate):
    def update(gradient, state, params, *, value, value_fn, **extras):
        step = jax.tree.map(lambda g: -rate * g, gradient)
        better = value_fn(optax.apply_updates(params, step)) < value
        return jax.tree.map(lambda s: better * s, step), state

    return optax.GradientTransformationExtraArgs(lambda p: (), update)


def teacher(z):
    return z[0] ** 2 - 1


def link(h):
    return 2 * jnp.sqrt(1 + h * h) - 3
"""


def rows_of(run, table, **wanted):
    return [row for row in run.tables[table] if all(row[k] == v for k, v in wanted.items())]


def test_order_two_comes_first_and_the_answer_rests_on_learning_times(tmp_path):
    run = hf.runner.run_recipe("muon-panel", tmp_path / "run", quick=True, seeds=4)
    assert run.summary["orders"] == [2, 3, 4]
    medians = np.median(run.arrays["learning_times"], axis=1)
    assert (medians[:, 2] < medians[:, 3]).all() and (medians[:, 2] < medians[:, 4]).all()
    for gap in run.tables["differences"]:
        pair = [rows_of(run, "medians", optimizer=gap[n], order=gap["order"]) for n in SIDES]
        assert (gap["verdict"] == "no verdict") == any(2 * r["learned"] <= 4 for (r,) in pair)
    assert not rows_of(run, "differences", optimizer="Muon a=0", against="Adam")

    best = run.summary["optimizers"].index(run.summary["best"])
    errors = hf.PopulationRisk(hf.models.hierarchy_teacher(2.0)).sector_errors(run.model("student"))
    np.testing.assert_allclose(errors, run.arrays["sector_errors"][best, 0, -1], atol=1e-12)
    assert run.arrays["learning_times"].shape == (7, 4, 5) and (run.path / "crossings.pdf").exists()


def test_outside_optimizers_teacher_and_link_run_on_noisy_reused_data(tmp_path):
    (mine := tmp_path / "mine.py").write_text(OUTSIDE)
    run = hf.runner.run_recipe(
        "muon-panel",
        tmp_path / "run",
        quick=True,
        optimizer=(f"{mine}:heavy_ball", f"{mine}:cautious"),
        teacher=f"{mine}:teacher",
        link=f"{mine}:link",
        **{"k": 1, "widths": (2, 1), "points": 16, "data": "reused", "samples": 64, "noise": 0.1},
        **{"steps": 150, "seeds": 4, "rates": 2, "rate_range": (0.02, 0.06)},
    )
    assert run.summary["orders"] == [2]
    crossings = dict(zip(run.summary["optimizers"], run.arrays["learning_times"][..., 2]))
    # Momentum is faster at these small rates, and a step that always helps is never refused.
    assert (crossings["mine.py:heavy_ball"] < crossings["gradient descent"]).all()
    np.testing.assert_array_equal(crossings["mine.py:cautious"], crossings["gradient descent"])
    assert any("edge" in note for note in run.notes)
    assert jax.tree.leaves(run.model("student"))[0].shape == (2, 1)


def test_noise_without_samples_and_absurd_sizes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="max_bytes allows"):
        hf.runner.run_recipe("muon-panel", tmp_path / "big", data="fresh", samples=10**9)
    with pytest.raises(ValueError, match="Label noise needs samples"):
        hf.runner.run_recipe("muon-panel", tmp_path / "run", noise=0.1)
