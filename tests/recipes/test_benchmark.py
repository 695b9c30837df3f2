"""The benchmark recipe: its finding at small size, and the fairness of its comparison."""

import jax
import numpy as np
import pytest
from hierflow.recipes import benchmark as recipe

import hierflow as hf

COPY_OF_THE_BASELINE = """
import optax

def adamw(learning_rate, weight_decay):
    return optax.adamw(learning_rate, b2=0.95, weight_decay=weight_decay)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    (folder / "mine.py").write_text(COPY_OF_THE_BASELINE)
    optimizer = (f"{folder / 'mine.py'}:adamw",)
    return hf.runner.run_recipe("benchmark", folder / "run", quick=True, optimizer=optimizer)


def test_muon_ends_below_adamw_and_gets_fewer_steps_in_the_same_time(finished):
    steps, seconds = (
        {row["optimizer"]: row for row in finished.tables[f"decoder-{clock}"]}
        for clock in ("steps", "seconds")
    )
    assert steps["Muon"]["test_loss"] < steps["AdamW"]["test_loss"] < np.log(256) - 2
    assert all(row["status"] == "ok" and 0.1 < row["accuracy"] < 1 for row in steps.values())
    for name, row in seconds.items():
        wanted = 60 * steps["AdamW"]["step_seconds"] / steps[name]["step_seconds"]
        assert row["steps"] == pytest.approx(wanted, abs=0.6)


def test_a_users_optimizer_joins_on_equal_terms(finished):
    rows = {row["optimizer"]: row for row in finished.tables["decoder-steps"]}
    for column in ("learning_rate", "tried", "test_loss"):
        assert rows["mine.py:adamw"][column] == pytest.approx(rows["AdamW"][column], rel=1e-3)
    assert "mine.py:adamw against SOAP" in finished.answer


def test_the_default_route_computes_the_power_that_it_names():
    left, right = (np.linalg.qr(np.random.default_rng(i).normal(size=(32, 32)))[0] for i in (0, 1))
    values = np.arange(1, 33) ** -2.0
    gradient = {"embedding": np.ones((2, 2), "f4"), "W": (left * values @ right).astype("f4")}
    optimizer = recipe.muon(1.0, 1 / 7, "embedding")
    zeros = {name: 0 * leaf for name, leaf in gradient.items()}
    step = jax.jit(optimizer.update)(gradient, optimizer.init(zeros), zeros)[0]["W"]
    found = np.linalg.svd(step, compute_uv=False)
    np.testing.assert_allclose(found / found[0], values ** (1 / 7), rtol=1e-3)


def test_held_out_text_is_apart_from_the_training_text():
    spans = [(x.min(), y.max()) for x, y in recipe.split(bytes(range(250)), 4)]
    assert spans == [(0, 199), (200, 224), (225, 249)]
    with pytest.raises(ValueError, match="nothing is held out"):
        recipe.split(b"abcdefg" * 99, 4)
    paragraphs = [p for p in recipe.read_text(None)[0].split(b"\n\n") if len(p) > 40]
    assert len(set(paragraphs)) == len(paragraphs) > 500


def test_the_convnet_learns_a_users_images(tmp_path):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).normal(size=(60, 4, 4)) + 2 * y[:, None, None]
    np.savez(tmp_path / "own.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    with hf.runner.open_study(tmp_path / "run", "test") as study:
        task = recipe.convnet_task(recipe.Options(data=tmp_path / "own.npz", width=16), study)
    optimizer = recipe.contenders(recipe.Options(), "*.head")["AdamW"](0.01, 0.1, 20)
    run = hf.evolve(task, optimizer, 20, key=jax.random.key(0), method=hf.Simulate(1))
    assert run.test_loss.mean[-1] < 0.1 and task.data.x.shape == (40, 4, 4)


def test_bad_input_is_refused_before_training(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    cases = [
        ({"text": tmp_path / "short.txt"}, "needs at least 340 bytes"),
        ({"text": tmp_path / "missing.txt"}, "missing.txt"),
        ({"seeds": 0}, "--seeds must be at least 1"),
        ({"workloads": ("resnet",)}, "--workloads takes convnet and decoder"),
    ]
    for index, (options, message) in enumerate(cases):
        with pytest.raises((ValueError, OSError), match=message):
            hf.runner.run_recipe("benchmark", tmp_path / str(index), quick=True, **options)


@pytest.mark.parametrize("sizes", [{"width": 160_000}, {"context": 10**5}, {"steps": 10**12}])
def test_absurd_sizes_are_refused_before_any_work(tmp_path, sizes):
    with pytest.raises(ValueError, match="must be at most"):
        hf.runner.run_recipe("benchmark", tmp_path / "run", quick=True, **sizes)
    assert not (tmp_path / "run").exists()
