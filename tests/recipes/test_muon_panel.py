import jax
import numpy as np
import pytest

import hierflow as hf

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


def test_muon_learns_order_two_before_gradient_descent_and_its_own_control(tmp_path):
    run = hf.runner.run_recipe("muon-panel", tmp_path / "run", quick=True)
    for baseline in ("gradient descent", "Muon a=1"):
        (gap,) = rows_of(run, "differences", optimizer="Muon a=0", against=baseline, order=2)
        assert gap["high"] < 0
    assert run.answer.startswith("Yes") and run.summary["orders"] == [2, 3, 4]
    medians = np.median(run.arrays["crossings"], axis=1)
    assert (medians[:, 2] < medians[:, 3]).all() and (medians[:, 2] < medians[:, 4]).all()

    best = run.summary["optimizers"].index(run.summary["best"])
    assert np.isfinite(run.arrays["crossings"][best, :, 4]).mean() > 0.5
    errors = hf.PopulationRisk(hf.models.hierarchy_teacher(2.0)).sector_errors(run.model("student"))
    np.testing.assert_allclose(errors, run.arrays["sector_errors"][best, 0, -1], atol=1e-12)
    assert len(run.tables["seeds"]) == 6 * 16 and (run.path / "crossings.pdf").exists()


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
    crossings = dict(zip(run.summary["optimizers"], run.arrays["crossings"][..., 2]))
    # Momentum is faster at these small rates, and a step that always helps is never refused.
    assert (crossings["mine.py:heavy_ball"] < crossings["gradient descent"]).all()
    np.testing.assert_array_equal(crossings["mine.py:cautious"], crossings["gradient descent"])
    assert any("edge" in note for note in run.notes)
    assert jax.tree.leaves(run.model("student"))[0].shape == (2, 1)


def test_noise_without_samples_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Label noise needs samples"):
        hf.runner.run_recipe("muon-panel", tmp_path / "run", noise=0.1)
