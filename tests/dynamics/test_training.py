import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import hierflow as hf
from hierflow.dynamics import FixedData
from tests.frameworks import nnx
from tests.hermite.helpers import assert_trees_close, random_model

CURVATURE = np.array([1.0, 4.0])
START = {"w": np.array([1.0, -2.0])}


def bowl(params):
    return (CURVATURE * params["w"] ** 2).sum() / 2


def noisy_bowl(params, *, key):
    return bowl(params) + params["w"] @ jax.random.normal(key, (2,))


def test_gradient_descent_on_a_quadratic_follows_its_closed_form():
    def everything(model, step, gradient, update):
        return model["w"], step, gradient["w"], update["w"]

    run = hf.train(START, bowl, optax.sgd(0.1), 11, observables={"all": everything}, stride=4)
    path = START["w"] * (1 - 0.1 * CURVATURE) ** np.arange(12)[:, None]
    np.testing.assert_allclose(run.records["loss"], path**2 @ CURVATURE / 2, rtol=1e-13)
    np.testing.assert_allclose(run.model["w"], path[-1], rtol=1e-13)
    at = [0, 4, 8, 11]
    assert run.record_steps.tolist() == at and run.steps == 11 and run.status.ok
    wanted = path[at], np.array(at), path[at] * CURVATURE, -0.1 * path[at] * CURVATURE
    assert_trees_close(run.records["all"], wanted, rtol=1e-13)


def test_a_continued_run_is_the_uninterrupted_one_bit_for_bit():
    options = {"observables": {"w": lambda model: model["w"]}, "stride": 3}
    optimizer, key = optax.adam(optax.linear_schedule(0.1, 0.0, 20)), jax.random.key(0)
    whole = hf.train(START, noisy_bowl, optimizer, 16, key=key, **options)
    run = hf.train(START, noisy_bowl, optimizer, 4, key=key, **options)
    for _ in range(3):
        run = hf.train(START, noisy_bowl, optimizer, 4, resume=run, **options)
    assert eqx.tree_equal(run, whole)
    with pytest.raises(ValueError, match="same observables"):
        hf.train(START, noisy_bowl, optimizer, 4, resume=run)
    with pytest.raises(ValueError, match="does not fit this optimizer"):
        hf.train(START, noisy_bowl, optax.sgd(0.1), 4, resume=run, **options)


def test_a_sweep_marks_the_diverged_run_and_leaves_the_others_alone():
    rates = np.array([0.1, 1e40, 0.2])
    models = {"w": np.tile(START["w"], (3, 1))}
    options = {"optimizer_args": {"learning_rate": rates}, "observables": {"w": lambda m: m["w"]}}
    runs = hf.train_ensemble(models, bowl, optax.sgd, 8, **options)
    assert list(runs.status.name) == ["ok", "diverged", "ok"]
    assert runs.status.step.tolist() == [-1, 4, -1]
    assert np.isfinite(runs.records["loss"][1, :4]).all()
    assert np.isnan(runs.records["loss"][1, 4:]).all() and np.isnan(runs.records["w"][1, 4:]).all()
    steps = np.array([8, 3, 8])[:, None]
    wanted = START["w"] * (1 - rates[:, None] * CURVATURE) ** steps
    np.testing.assert_allclose(runs.model["w"], wanted, rtol=1e-12)
    more = hf.train_ensemble(models, bowl, optax.sgd, 8, resume=runs, **options)
    assert more.status.step.tolist() == [-1, 4, -1] and np.isnan(more.records["loss"][1, 4:]).all()
    np.testing.assert_array_equal(more.model["w"][1], runs.model["w"][1])


def test_a_muon_ensemble_matches_a_plain_loop_on_one_device_and_on_four():
    teacher = hf.models.hierarchy_teacher()
    risk, (points, weights) = hf.PopulationRisk(teacher), hf.hermite.gauss_hermite(3, 5)
    students = [random_model(seed, 3, (3, 2), scale=0.2) for seed in range(5)]
    models = jax.tree.map(lambda *leaves: np.stack(leaves), *students)
    one, four = (
        hf.train_ensemble(models, risk, hf.muon(0.003, 1 / 3), 50, mesh=mesh)
        for mesh in (None, hf.device_mesh())
    )
    np.testing.assert_allclose(four.records["loss"], one.records["loss"], rtol=1e-10)

    def step(weight, gradient):
        if gradient.ndim == 2:
            left, values, right = np.linalg.svd(gradient, full_matrices=False)
            gradient = (left * values ** (1 / 3)) @ right
            gradient /= np.sqrt(np.mean(gradient**2))
        return np.asarray(weight) - 0.003 * np.asarray(gradient)

    plain = lambda m: weights @ (jax.vmap(m)(points) - jax.vmap(teacher)(points)) ** 2 / 2
    plain, model = jax.jit(jax.value_and_grad(plain)), students[4]
    for loss in np.asarray(one.records["loss"])[4]:
        wanted, gradient = plain(model)
        np.testing.assert_allclose(loss, wanted, rtol=1e-9)
        model = jax.tree.map(step, model, gradient)


def test_keys_belong_to_runs_and_objectives_can_differ_by_run():
    key, shifts = jax.random.key(1), np.arange(3.0)
    shifted = lambda shift: lambda params, key: noisy_bowl({"w": params["w"] - shift}, key=key)
    models, options = {"w": np.ones((3, 2))}, {"key": key, "objective_args": {"shift": shifts}}
    runs = hf.train_ensemble(models, shifted, optax.sgd(0.1), 5, mesh=hf.device_mesh(), **options)
    alone = hf.train(
        {"w": np.ones(2)}, shifted(2.0), optax.sgd(0.1), 5, key=jax.random.fold_in(key, 2)
    )
    np.testing.assert_allclose(runs.records["loss"][2], alone.records["loss"], rtol=1e-12)


def test_lbfgs_solves_rosenbrock():
    rosenbrock = lambda p: (1 - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2
    run = hf.train({"x": -1.2, "y": 1.0}, rosenbrock, optax.lbfgs(), 45)
    np.testing.assert_allclose([run.model["x"], run.model["y"]], 1, atol=1e-6)


def test_training_can_be_differentiated():
    final = lambda rate: hf.train(START, bowl, optax.sgd(rate), 5).records["loss"][-1]
    wanted = -5 * (CURVATURE**2 * START["w"] ** 2 * (1 - 0.1 * CURVATURE) ** 9).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(final))(0.1), wanted, rtol=1e-12)


@pytest.mark.parametrize("library", ["equinox", "nnx", "linen"])
def test_a_linear_layer_of_each_library_reaches_least_squares(library):
    generator, key = np.random.default_rng(0), jax.random.key(0)
    x, y = generator.normal(size=(30, 3)).astype("f4"), generator.normal(size=30).astype("f4")
    loss, dense = hf.dynamics.squared_error, linen.Dense(1)
    if library == "equinox":
        model = eqx.nn.Sequential(
            [eqx.nn.Linear(3, 1, key=key, dtype="f4"), eqx.nn.Lambda(jnp.array)]
        )
    elif library == "nnx":
        model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    else:
        model = dense.init(key, x)
        loss = lambda p, x, y: hf.dynamics.squared_error(lambda row: dense.apply(p, row), x, y)
    run = hf.train(model, FixedData((x, y), loss), optax.sgd(np.float64(0.3), 0.5), 100)
    least = np.linalg.lstsq(np.c_[x, np.ones(30)], y)[1][0] / 60
    np.testing.assert_allclose(run.records["loss"][-1], least, rtol=1e-5)
    assert type(run.model) is type(model) and run.records["loss"].dtype == np.float32


def test_stages_move_only_their_own_blocks():
    model = {"inner": {"a": 1.0, "b": 2.0}, "outer": 3.0}
    objective = lambda m: m["inner"]["a"] + m["inner"]["b"] + m["outer"]
    first = hf.train(model, objective, optax.sgd(1.0), 2, trainable=["inner"])
    second = hf.train(first.model, objective, optax.sgd(1.0), 1, trainable=lambda p: "b" not in p)
    assert jax.tree.leaves(second.model) == [-2.0, 0.0, 2.0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": -1}, "steps must be at least 0"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"trainable": ["v"]}, "trainable names 'v'"),
        ({"optimizer": optax.sgd}, "must be an Optax transformation"),
        ({"objective": lambda m: m["w"]}, "one scalar"),
        ({"observables": {"loss": bowl}}, "another name"),
        ({"steps": 10**9}, "Raise max_bytes"),
        ({"model": {"w": np.arange(2)}}, "nothing to train"),
    ],
)
def test_bad_input_is_named(change, cause):
    given = {"model": START, "objective": bowl, "optimizer": optax.sgd(0.1), "steps": 1}
    with pytest.raises((TypeError, ValueError), match=cause):
        hf.train(**given | change)


def test_bad_ensembles_are_named():
    with pytest.raises(ValueError, match="leading axis"):
        hf.train_ensemble(random_model(0, 3, (2, 2)), bowl, optax.sgd(0.1), 1)
    models = {"w": np.ones((3, 2))}
    with pytest.raises(ValueError, match="has 2 rows, but there are 3 runs"):
        hf.train_ensemble(models, bowl, optax.sgd, 1, optimizer_args={"learning_rate": [1.0, 2.0]})
    with pytest.raises(ValueError, match="must be finite"):
        hf.train_ensemble(
            models, bowl, optax.sgd, 1, optimizer_args={"learning_rate": [np.nan] * 3}
        )
