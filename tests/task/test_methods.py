"""`Simulate` and `Limit` against plain dense training. The whole grid is a benchmark."""

import jax
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dynamics.engine.process import Schedule
from hierflow.task.method import Request
from tests.task.plain import OPTIMIZERS, excess, make_task, train_plainly

KEY, STEPS = jax.random.key(0), 10
CASES = {
    "adam": {"unequal": True, "noise": 0.2},
    "lion": {"reuse": False, "classify": True, "unequal": True},
    "clipped": {"batch_size": 120},
}


@pytest.mark.parametrize("name", CASES)
def test_simulate_and_limit_match_plain_dense_training(name):
    task, optimizer = make_task(120, 360, **CASES[name]), OPTIMIZERS[name]
    plain = train_plainly(task, optimizer, STEPS, 32, jax.random.key(1))
    real = hf.evolve(task, optimizer, STEPS, key=KEY, method=hf.Simulate(32, matrix="lazy"))
    assert real.status and excess(real.runs, plain) < 1
    assert plain["train_loss"][:, -1].mean() < 0.9 * plain["train_loss"][:, 0].mean()
    limit = hf.evolve(task, optimizer, STEPS, key=KEY, method=hf.Limit(20, 8, probes=0))
    assert limit.status and excess(limit.runs, plain, 0.02) < 1
    assert hf.compare(limit, real).verdict == "agree"
    if name == "adam":  # The control: fresh batches are another problem.
        fresh = task.with_data(hf.Gaussian(360, False, task.data.variances, 0.2))
        other = hf.evolve(fresh, optimizer, STEPS, key=KEY, method=hf.Simulate(32))
        assert excess(other.runs, plain, 0.02) > 2
        found = hf.compare(limit, other)
        assert not found and found.summary.startswith("The two disagree")


def test_a_dense_simulation_with_minibatches_matches_too():
    task, optimizer = make_task(12, 40, batch_size=5, unequal=True), OPTIMIZERS["adam"]
    plain = train_plainly(task, optimizer, STEPS, 200, jax.random.key(1))
    real = hf.evolve(task, optimizer, STEPS, key=KEY, method=hf.Simulate(200, matrix="dense"))
    assert excess(real.runs, plain) < 1


def test_the_matrix_is_chosen_by_cost():
    def is_dense(d, steps, **data):
        request = Request(
            make_task(d, 2 * d, **data), OPTIMIZERS["adam"], {}, Schedule(steps), 2**32
        )
        return hf.Simulate().prepare(request).source.dense

    assert is_dense(100, 1000) and not is_dense(5000, 20) and not is_dense(5000, 9, reuse=False)


def test_the_limit_says_when_runs_do_not_concentrate():
    # From an overlap of order 1/sqrt(d), the noise of each run decides when and where it escapes.
    d = 100
    start = np.eye(1, d, 1)
    model = lambda x, w: (w @ x).sum() ** 2 - 1
    task = hf.Task(
        jax.tree_util.Partial(model, w=jax.numpy.asarray(start)),
        hf.Teacher(lambda z: z[0] ** 2 - 1, k=1),
        hf.Gaussian(200, reuse=False),
        first_layer=lambda m: m.keywords["w"],
    )
    limit = hf.evolve(task, optax.sgd(0.04), 60, key=KEY, method=hf.Limit())
    assert limit.status.name == "not_concentrated" and 10 < limit.status.step < 60


def test_the_limit_says_when_a_few_samples_dominate():
    student = hf.ThreeLayer.init(KEY, 100, (2, 1), scale=0.5, row_norm=1.0)
    task = hf.Task(student, hf.models.hierarchy_teacher(2.0), hf.Gaussian(400))
    limit = hf.evolve(task, optax.sgd(1e-4), 2, key=KEY, method=hf.Limit(8, probes=0))
    assert limit.status.name == "unreliable"
