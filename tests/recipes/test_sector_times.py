import numpy as np
import pytest

import hierflow as hf


def test_order_two_comes_first_and_an_outside_optimizer_is_named(tmp_path):
    options = {"dimension": 30, "samples": 200, "widths": (4, 4), "optimizer": "optax:sign_sgd"}
    options |= {"rates": (0.04, 0.1), "extend": 0, "devices": 2}
    run = hf.runner.run_recipe("sector-times", tmp_path / "run", quick=True, **options)
    medians = np.median(run.arrays["learning_times"], axis=1)
    assert np.isfinite(medians[:4, 2]).all() and (medians[:4, 2] < medians[:4, 3]).all()
    assert "optax:sign_sgd against SGD" in run.answer


def test_an_optimizer_that_cannot_train_is_refused_before_any_work(tmp_path):
    (mine := tmp_path / "mine.py").write_text(
        "import optax\nbroken = lambda rate: optax.stateless(lambda g, p: g.missing)\n"
    )
    with pytest.raises(ValueError, match="mine.py:broken cannot train"):
        hf.runner.run_recipe(
            "sector-times", tmp_path / "run", quick=True, optimizer=f"{mine}:broken"
        )
    assert not list(tmp_path.rglob("*.safetensors"))
