"""Shared variables, batch statistics and complex leaves, in every driver and instrument."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow._core.jaxlib import factorising_in_turn
from tests.frameworks import nnx

TOKENS = np.array([0, 1, 2, 3])


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(4, 2, rngs=nnx.Rngs(0), param_dtype=float)
        self.head = nnx.Embed(4, 2, rngs=nnx.Rngs(1), param_dtype=float)
        self.embed.embedding[...] = TABLE
        self.head.embedding = self.embed.embedding
        self.level = nnx.BatchStat(jnp.asarray(0.5))

    def __call__(self, tokens):
        return self.head.attend(jnp.tanh(self.embed(tokens))) - self.level[...]


def tied_loss(model):
    return (model(TOKENS) ** 2).mean()


def table_loss(table):
    return ((jnp.tanh(table) @ table.T - 0.5) ** 2).mean()


TABLE = jnp.asarray(np.random.default_rng(0).normal(size=(4, 2)))


def test_shared_variables_stay_shared_in_training_also_when_resumed_from_a_copy():
    half = hf.train(Tied(), tied_loss, optax.sgd(0.5), 2)
    run = hf.train(Tied(), tied_loss, optax.sgd(0.5), 2, resume=jax.tree.map(jnp.copy, half))
    table = hf.train(TABLE, table_loss, optax.sgd(0.5), 4).model
    assert run.model.head.embedding is run.model.embed.embedding and run.model.level[...] == 0.5
    np.testing.assert_allclose(run.model.head.embedding[...], table, rtol=1e-12)


def test_shared_variables_stay_shared_in_a_flow():
    model = hf.dynamics.flow(Tied(), tied_loss, [0.0, 1.0]).model
    table = hf.dynamics.flow(TABLE, table_loss, [0.0, 1.0]).model
    assert model.head.embedding is model.embed.embedding
    np.testing.assert_allclose(model.head.embedding[...], table, rtol=1e-7)


def test_the_hessian_counts_a_shared_variable_once_and_statistics_never():
    wanted = jax.jit(jax.hessian(table_loss))(TABLE).reshape(8, 8)
    np.testing.assert_allclose(hf.spectra.hessian(tied_loss, Tied()).as_matrix(), wanted, 1e-10)


def test_a_filtered_hessian_and_its_two_terms_are_blocks_of_the_whole():
    model, x, y = {"a": jnp.array([0.3, -0.2]), "b": jnp.array([0.7])}, np.eye(2), np.ones(2)
    function = lambda m, x: m["b"][0] * jnp.tanh(m["a"] @ x)
    loss = lambda m, row: (function(m, row[0]) - row[1]) ** 2 / 2
    whole = jax.hessian(lambda m: jax.vmap(loss, (None, 0))(m, (x, y)).mean())(model)["a"]["a"]
    block = hf.spectra.hessian(loss, model, (x, y), parameters="a").as_matrix()
    terms = (hf.spectra.gauss_newton, hf.spectra.residual_curvature)
    parts = [term(function, model, (x, y), parameters="a").as_matrix() for term in terms]
    np.testing.assert_allclose([block, sum(parts)], [whole, whole], atol=1e-12)
    with pytest.raises(ValueError, match="parameters names 'c'"):
        hf.spectra.hessian(loss, model, (x, y), parameters="c")


def test_complex_leaves_descend_and_have_a_real_hessian():
    target, start = np.array([1 + 2j, -1j]), {"z": jnp.zeros(2, complex), "r": 1.0}
    loss = lambda m: ((m["z"] - target).real ** 2 + 3 * (m["z"] - target).imag ** 2).sum() / 2
    approach = lambda real, imag: target.real * (1 - real) + 1j * target.imag * (1 - imag)
    run = hf.train(start, loss, optax.sgd(0.1), 5)
    np.testing.assert_allclose(run.model["z"], approach(0.9**5, 0.7**5), rtol=1e-12)
    path = hf.dynamics.flow(start, loss, [0.0, 1.0])
    np.testing.assert_allclose(path.model["z"], approach(np.exp(-1), np.exp(-3)), rtol=1e-6)
    matrix = hf.spectra.hessian(loss, start, parameters="z").as_matrix()
    np.testing.assert_allclose(matrix, np.diag([1, 1, 3, 3]))


def test_a_users_factorisation_is_never_batched_on_a_cpu():
    """Concurrent batched LAPACK calls deadlock, but not always, so this reads the program."""
    spectrum = lambda w: jnp.linalg.eigvalsh(w @ w.T)
    loss = lambda w: jnp.linalg.slogdet(w @ w.T)[1]
    run = lambda w: hf.train_ensemble(w, loss, optax.sgd(0.1), 1, observables={"s": spectrum})
    weights = np.random.default_rng(0).normal(size=(7, 5, 5))
    lowered = jax.jit(lambda w: run(w).records).lower(weights)
    calls = [line for line in lowered.as_text().splitlines() if "@lapack" in line]
    assert len(calls) >= 2 and not any("tensor<7x5x5" in call for call in calls)
    stepped = weights - 0.2 * np.linalg.inv(weights).mT
    wanted = np.linalg.eigvalsh(stepped @ stepped.mT)
    np.testing.assert_allclose(lowered.compile()(weights)["s"][:, 1], wanted, rtol=1e-6)


def test_muon_keeps_its_vectorised_route_inside_the_guard():
    step = lambda matrix: hf.spectral_power(matrix, 0.0)
    texts = [str(jax.make_jaxpr(f)(np.eye(3))) for f in (step, factorising_in_turn(step))]
    assert texts[0].count("custom_vmap_call") == texts[1].count("custom_vmap_call") > 0


def test_swept_values_are_checked_like_single_ones():
    models, sweep = jnp.ones((3, 2, 2)), {"learning_rate": [0.1, -0.1, 0.2]}
    with pytest.raises(ValueError, match="run 1 of optimizer_args: learning_rate must be"):
        hf.train_ensemble(models, jnp.sum, hf.muon, 1, optimizer_args=sweep)


def test_a_fraction_in_percent_and_a_teacher_that_counts_from_one_are_refused():
    with pytest.raises(ValueError, match="Write 10% as 0.1"):
        hf.dynamics.SectorCrossings(hf.PopulationRisk({(2,): 1.0}), fraction=10)
    with pytest.raises(ValueError, match="whose z has 2 entries, reads past the end"):
        hf.Teacher(lambda z: z[1] * z[2], k=2)


@pytest.mark.parametrize(
    "vectors",
    [optax.lbfgs(), optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)],
    ids=["lbfgs", "sam"],
)
def test_muons_vector_optimizer_gets_the_extra_arguments_with_the_matrices_held(vectors):
    model = {"W": jnp.eye(2), "b": jnp.array([1.0, -2.0])}
    loss = lambda m: jnp.cosh(m["W"] @ m["b"] - 0.5).sum()
    both = hf.train(model, loss, hf.muon(0.01, vector_optimizer=vectors), 1).model
    alone = hf.train(model, loss, vectors, 1, trainable="b").model
    np.testing.assert_allclose(both["b"], alone["b"], rtol=1e-12)
    assert not np.allclose(both["b"], model["b"])
