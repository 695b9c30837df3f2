import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow import dynamics
from tests.hermite.helpers import random_model


def test_fresh_batches_average_to_the_population_risk_plus_the_noise():
    teacher = hf.Teacher(hf.models.hierarchy_teacher())
    student = random_model(0, 5, (2, 2), scale=0.2)
    fresh = dynamics.FreshBatches(teacher, 1000, 5, noise=0.8)
    keys = jax.random.split(jax.random.key(0), 200)
    losses = np.asarray(jax.jit(jax.vmap(lambda key: fresh(student, key=key)))(keys))
    wanted, error = hf.PopulationRisk(teacher)(student) + 0.32, losses.std() / np.sqrt(200)
    assert abs(losses.mean() - wanted) < 3 * error < 0.1
    with pytest.raises(ValueError, match="pass key="):
        hf.train(student, fresh, optax.sgd(0.1), 1)


def test_minibatches_hold_distinct_examples_and_visit_all_evenly():
    counts = dynamics.FixedData((np.eye(8),), lambda _, rows: rows.sum(0), batch_size=6)
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = np.asarray(jax.jit(jax.vmap(lambda key: counts(None, key=key)))(keys))
    assert drawn.max() == 1 and (drawn.sum(1) == 6).all()
    np.testing.assert_allclose(drawn.mean(0), 0.75, atol=0.04)


def test_block_observables_read_known_spectra():
    model = {"W": np.diag([3.0, 1.0, 0.0]), "b": np.array([3.0, 4.0])}
    x, y = np.random.default_rng(0).normal(size=(2, 7, 3))
    held_out = lambda m, x, y: dynamics.squared_error(lambda row: m["W"] @ row, x, y)
    observables = {
        "gradient": dynamics.SingularValues("gradient"),
        "update": dynamics.SingularValues("update"),
        "rank": dynamics.EffectiveRank(),
        "norm": dynamics.Norms(),
        "held out": dynamics.HeldOutLoss((x, y), held_out, chunk_size=3),
    }
    objective = lambda m: (m["W"] ** 2).sum()
    run = hf.train(model, objective, hf.muon(0.1), 0, observables=observables)
    seen = jax.tree.map(lambda leaf: np.asarray(leaf)[0], run.records)
    np.testing.assert_allclose(seen["gradient"]["W"], [6, 2, 0])
    np.testing.assert_allclose(seen["update"]["W"], 0.3 * np.array([1, 1, 0]) / np.sqrt(2))
    np.testing.assert_allclose(seen["rank"]["W"], 0.75**-0.75 * 0.25**-0.25)
    np.testing.assert_allclose(seen["norm"]["b"], 5)
    np.testing.assert_allclose(seen["held out"], ((x @ model["W"] - y) ** 2).sum() / 14)


def test_bad_data_is_named():
    x = np.ones((4, 2))
    with pytest.raises(ValueError, match="leading axis"):
        dynamics.FixedData((x, np.ones(3)))
    with pytest.raises(ValueError, match=r"data\[1\] must be finite"):
        dynamics.FixedData((x, [1, 2, np.nan, 4]))
    with pytest.raises(ValueError, match="only 4 examples"):
        dynamics.FixedData((x, x), batch_size=5)
    with pytest.raises(ValueError, match=r"labels have shape \(4,\)"):
        dynamics.FixedData((x, np.ones(4)))(eqx.nn.Identity())


def test_spectra_of_a_sharded_ensemble_match_numpy():
    # Batched LAPACK calls of this size deadlock when several devices make them at once.
    matrices = np.random.default_rng(0).normal(size=(32, 32, 32))
    options = {"observables": {"s": dynamics.SingularValues()}, "mesh": hf.device_mesh()}
    runs = hf.train_ensemble({"W": matrices}, lambda m: m["W"].sum(), optax.sgd(0.0), 5, **options)
    np.testing.assert_allclose(
        runs.records["s"]["W"][:, -1], np.linalg.svdvals(matrices), atol=1e-12
    )
