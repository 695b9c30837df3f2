"""The muon-transformer recipe: its finding at small size, and the fairness of its comparison."""

import numpy as np
import pytest
from hierflow.recipes import muon_transformer as recipe

import hierflow as hf

COPY_OF_THE_BASELINE = """
import jax
import optax

def adamw(learning_rate):
    hidden = lambda path, leaf: leaf.ndim == 2 and path[0].name == "blocks"
    mask = lambda params: jax.tree.map_with_path(hidden, params)
    return optax.adamw(learning_rate, b2=0.95, weight_decay=0.01, mask=mask)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformer")
    (folder / "mine.py").write_text(COPY_OF_THE_BASELINE)
    optimizer = (f"{folder / 'mine.py'}:adamw",)
    return hf.runner.run_recipe("muon-transformer", folder / "run", quick=True, optimizer=optimizer)


def test_polar_muon_beats_adamw_and_a_higher_power_gives_up_the_gain(finished):
    loss = finished.summary["loss"]
    assert loss["AdamW"] < np.log(256) - 2
    for name in ("Optax Muon", "Muon a=0"):
        assert loss[name] < min(loss["AdamW"], loss["Muon a=1/3"])
    assert f"{min(loss.values()):.3f} nats per byte, from {min(loss, key=loss.get)}" in (
        finished.answer
    )


def test_a_users_optimizer_joins_on_equal_terms(finished):
    losses = dict(zip(finished.arrays["optimizers"], finished.arrays["held_out_loss"]))
    np.testing.assert_array_equal(losses["mine.py:adamw"], losses["AdamW"])
    starts = finished.arrays["held_out_loss"][..., 0]
    np.testing.assert_allclose(starts, np.broadcast_to(starts[0], starts.shape), rtol=1e-6)
    assert starts[0, 0] != starts[0, 1]


def test_the_default_route_computes_the_power_that_it_names():
    left, right = (np.linalg.qr(np.random.default_rng(i).normal(size=(32, 32)))[0] for i in (0, 1))
    values = np.arange(1, 33) ** -2.0
    gradient = {"embedding": np.ones((2, 2), "f4"), "W": (left * values @ right).astype("f4")}
    optimizer = recipe.contenders(recipe.Options())["Muon a=1/7"](1.0)
    zeros = {name: 0 * leaf for name, leaf in gradient.items()}
    step = optimizer.update(gradient, optimizer.init(zeros), zeros)[0]["W"]
    found = np.linalg.svd(step, compute_uv=False)
    np.testing.assert_allclose(found / found[0], values ** (1 / 7), rtol=1e-3)


def test_held_out_text_is_apart_from_the_training_text():
    training, held_out = recipe.split(bytes(range(250)), recipe.Options(context=4))
    assert (training.max(), held_out.min(), held_out.max()) == (224, 225, 249)
    with pytest.raises(ValueError, match="nothing is held out"):
        recipe.split(b"abcdefg" * 99, recipe.Options(context=4))
    paragraphs = [p for p in recipe.read_text(None)[0].split(b"\n\n") if len(p) > 40]
    assert len(set(paragraphs)) == len(paragraphs) > 500


def test_bad_input_is_refused_before_training(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    cases = [
        ({"text": tmp_path / "short.txt"}, "needs at least 340 bytes"),
        ({"text": tmp_path / "missing.txt"}, "missing.txt"),
        ({"seeds": 0}, "--seeds must be at least 1"),
        ({"powers": (2.0,), "method": "polynomial"}, r"power in \[0, 1\]"),
    ]
    for index, (options, message) in enumerate(cases):
        with pytest.raises((ValueError, OSError), match=message):
            hf.runner.run_recipe("muon-transformer", tmp_path / str(index), quick=True, **options)


@pytest.mark.parametrize("sizes", [{"width": 160_000}, {"context": 10**5}, {"steps": 10**12}])
def test_absurd_sizes_are_refused_before_any_work(tmp_path, sizes):
    with pytest.raises(ValueError, match="must be at most"):
        hf.runner.run_recipe("muon-transformer", tmp_path / "run", quick=True, **sizes)
    assert not (tmp_path / "run").exists()
