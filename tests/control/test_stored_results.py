"""What a release stored names its classes by the paths that they had then."""

from pathlib import Path

import numpy as np
import optax

import hierflow as hf
from tests.control.helpers import loss, problem

FOLDER = Path(__file__).parents[1] / "data" / "gate_results_0_2"


def test_released_results_open_as_their_classes_and_a_fit_goes_on():
    run = hf.runner.load_run(FOLDER)
    assert run.model("diagnosis").summary()["verdict"] == "refuted"
    assert "The least is 0.44, with 7 gates" in run.model("budget").advice()
    assert isinstance(run.model("locked"), hf.control.LockedFit)
    assert isinstance(run.model("solvers")[3], hf.control.DualCG)
    assert isinstance(run.model("lfit").forgetting, hf.language.Evaluation)
    (weights, support, _), fit = problem(examples=6), run.model("fit")
    given = weights, loss, support, fit.controller, optax.contrib.schedule_free_sgd(0.1)
    more = hf.control.fit_gates(*given, steps=1, optimizer_state=fit.optimizer_state)
    np.testing.assert_allclose(more.losses[0], fit.losses[-1])
