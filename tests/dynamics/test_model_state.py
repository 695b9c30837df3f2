"""State such as batch statistics passes from step to step, or the driver refuses the model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from tests.frameworks import nnx

X = np.random.default_rng(0).normal(2.0, 3.0, (16, 3))
SGD, KEY = optax.sgd(0.1), jax.random.key(0)


def normalising():
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Linear(3, 1, rngs=rngs))


def energy(model):
    return (model(X.astype("f4")) ** 2).mean()


def test_flax_statistics_and_dropout_advance_as_in_a_flax_loop_also_when_resumed():
    half = hf.train(normalising(), energy, SGD, 2)
    run = hf.train(normalising(), energy, SGD, 2, resume=half)
    model = normalising()
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    for loss in run.records["loss"][:4]:
        wanted, gradient = nnx.value_and_grad(energy)(model)
        optimizer.update(model, gradient)
        np.testing.assert_allclose(loss, wanted, rtol=1e-5)
    np.testing.assert_allclose(run.model.layers[0].mean[...], X.mean(0) * (1 - 0.5**4), rtol=1e-5)


def test_an_equinox_state_is_kept_if_it_is_returned_and_refused_if_it_is_dropped():
    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", momentum=0.5, mode="ema")

    def returning(pair):
        outputs, state = jax.vmap(pair[0], (0, None), (0, None), "rows")(X, pair[1])
        return (outputs**2).mean(), (pair[0], state)

    layer, state = hf.train(pair, returning, SGD, 3).model
    np.testing.assert_allclose(state.get(layer.ema_state_index)[0], X.mean(0))
    with pytest.raises(ValueError, match="new state would be lost"):
        hf.train(pair, lambda pair: returning(pair)[0], SGD, 3)


def test_a_flow_refuses_a_model_whose_state_changes():
    with pytest.raises(ValueError, match="changes the model's state layers.0.mean"):
        hf.dynamics.flow(normalising(), energy, 1.0)


def test_a_skipped_batch_has_no_loss_and_a_run_that_only_skips_has_diverged():
    def spoiling(share):
        def loss(w, key):
            return jnp.where(jax.random.uniform(key) < share, jnp.nan, 1.0) * (w - 2) ** 2 / 2

        return loss

    optimizer = optax.apply_if_finite(SGD, 100)
    run = hf.train(jnp.zeros(()), spoiling(0.2), optimizer, 30, key=KEY)
    skipped = np.isnan(run.records["loss"][:-1]).sum()
    assert run.status and skipped > 2
    np.testing.assert_allclose(run.model, 2 - 2 * 0.9 ** (30 - skipped))
    assert hf.train(jnp.zeros(()), spoiling(1.0), optimizer, 30, key=KEY).status.name == "diverged"
    assert hf.train(jnp.zeros(()), spoiling(0.2), SGD, 30, key=KEY).status.name == "diverged"
