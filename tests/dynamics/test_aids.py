import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dynamics import Aids

STEPS = 12
START = {"W": jnp.array([[1.0, -1.0], [0.5, 2.0]]), "b": jnp.array([1.0, -2.0])}
DECAY = optax.cosine_decay_schedule(1, STEPS)


def loss(p):
    """The matrix and the vector do not interact, so each can be checked alone."""
    return sum(jnp.sum(jnp.array([1.0, 3.0]) * leaf**2) for leaf in jax.tree.leaves(p)) / 2


def trained(optimizer, start=START):
    return hf.train(start, loss, optimizer, STEPS).model


def sam(rate, **options):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return optax.contrib.sam(optax.sgd(rate), ascent, **options)


def searching(rate):
    return optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(5))


def test_aids_give_all_optimizers_one_clipping_decay_and_rule_for_vectors():
    aids = Aids(0.0, clip=1.0, decay_steps=2, vectors=optax.sgd(0.5))
    gradient = {"W": jnp.array([[3.0, 0, 0, 0], [0, 4, 0, 0]]), "b": jnp.array([12.0])}
    diagonals = [[3 / 13, 4 / 13], [0.5, 0.5], [1, 1]]
    cases = [*zip((aids.sgd, aids.adam, aids.muon), diagonals), (aids.own(optax.sign_sgd), [1, 1])]
    for factory, diagonal in [*cases, *zip(aids.standard({"Muon": 0}).values(), diagonals)]:
        optimizer = factory(0.1)
        state = optimizer.init(gradient)
        for share in (1, 0.5):
            step, state = optimizer.update(gradient, state, gradient)
            np.testing.assert_allclose(np.diag(step["W"]), -0.1 * share * np.array(diagonal), 1e-6)
            np.testing.assert_allclose(step["b"], -0.5 * share * 12 / 13)


@pytest.mark.parametrize("shape", [(96, 6), (6, 96), (8, 8)])
def test_the_rate_is_the_length_of_a_rows_step_for_any_shape(shape):
    aids, gradient = Aids(clip=None), {"W": jax.random.normal(jax.random.key(0), shape)}
    for factory in (aids.adam, aids.muon, aids.shampoo):
        optimizer = factory(0.1)
        step = jax.jit(optimizer.update)(gradient, optimizer.init(gradient), gradient)[0]["W"]
        np.testing.assert_allclose(np.sqrt((step**2).sum(1).mean()), 0.1, 1e-4)


def test_a_convolution_is_a_matrix_and_its_bias_a_vector():
    aids, layer = (
        Aids(clip=None, vectors=optax.sgd(1.0)),
        eqx.nn.Conv2d(2, 4, 3, key=jax.random.key(0)),
    )
    for factory in (aids.adam, aids.muon):
        optimizer = factory(0.1)
        step = jax.jit(optimizer.update)(layer, optimizer.init(layer), layer)[0]
        np.testing.assert_allclose(np.linalg.norm(step.weight.reshape(4, -1), axis=1), 0.1, 1e-4)
        np.testing.assert_allclose(step.bias, -layer.bias)
    stack = {"W": jnp.ones((2, 3, 4))}
    np.testing.assert_allclose(
        aids.adam(1.0).update(stack, aids.adam(1.0).init(stack))[0]["W"], -0.5, 1e-6
    )


# Each is paired with the schedule that counts as its own inner optimizer does.
SCHEDULED = {
    "SAM": (sam, lambda count: DECAY(2 * count + 1)),
    "lookahead": (lambda rate: optax.lookahead(optax.sgd(rate), 3, 0.5), DECAY),
    "schedule-free": (lambda rate: optax.contrib.schedule_free(optax.sgd(rate), 0.2), DECAY),
    "line search": (searching, DECAY),
    "rate in the state": (optax.inject_hyperparams(optax.adam), DECAY),
    "noisy": (lambda rate: optax.noisy_sgd(rate, key=0), DECAY),
}


@pytest.mark.parametrize("name", SCHEDULED)
def test_the_decay_is_a_schedule_on_the_rate_and_the_vectors_keep_their_own_rule(name):
    factory, share = SCHEDULED[name]
    aids = Aids(clip=None, decay_steps=STEPS, vectors=optax.sgd(0.1))
    found = trained(aids.own(factory)(0.2))
    # Noise is drawn for every leaf, and the other optimizers would couple the two.
    start = START if name == "noisy" else {"W": START["W"]}
    alone = trained(factory(lambda count: 0.2 * share(count)), start)
    np.testing.assert_allclose(found["W"], alone["W"], 1e-6)
    shrinking = np.prod(1 - 0.1 * np.outer(DECAY(np.arange(STEPS)), [1, 3]), axis=0)
    np.testing.assert_allclose(found["b"], shrinking * START["b"], 1e-6)


def test_a_factory_that_branches_on_its_rate_decays_too():
    found = trained(
        Aids(clip=None, decay_steps=STEPS).own(lambda rate: optax.sgd(float(rate)))(0.2)
    )
    np.testing.assert_allclose(found["W"], trained(optax.sgd(lambda t: 0.2 * DECAY(t)))["W"], 1e-6)


@pytest.mark.parametrize("decay_steps", [None, STEPS])
def test_the_warmup_multiplies_the_decay(decay_steps):
    aids = Aids(0.0, clip=None, decay_steps=decay_steps, warmup_steps=4)
    count = np.arange(STEPS)
    shares = np.minimum(1, (count + 1) / 4) * (DECAY(count) if decay_steps else 1)
    wanted = np.prod(1 - 0.1 * np.outer(shares, [1, 3]), axis=0) * START["b"]
    for factory in (aids.sgd, aids.own(optax.sgd)):
        np.testing.assert_allclose(trained(factory(0.1))["b"], wanted, 1e-6)


def test_steps_that_cannot_be_scaled_are_refused_by_name():
    aids = Aids(decay_steps=STEPS)
    with pytest.raises(ValueError, match="steps of SAM cannot be scaled"):
        trained(aids.around(sam(0.1)))
    with pytest.raises(ValueError, match="line search cannot be scaled"):
        trained(aids.own(lambda rate: searching(float(rate)))(0.1))


def test_gradients_that_the_optimizer_takes_itself_are_clipped_too():
    optimizer = Aids(clip=0.01).own(lambda rate: sam(rate, opaque_mode=True))(1.0)
    moved = optax.tree.sub(hf.train(START, loss, optimizer, 1).model, START)
    np.testing.assert_allclose(optax.tree.norm(moved), 0.01)


def test_the_rule_for_vectors_is_given_the_loss():
    found = trained(Aids(0.0, clip=None, vectors=searching(0.9)).sgd(0.1))
    np.testing.assert_allclose(found["b"], trained(searching(0.9), {"b": START["b"]})["b"], 1e-6)


def test_a_skipped_batch_leaves_the_vectors_alone():
    careful = Aids(vectors=optax.adam(0.1)).around(optax.apply_if_finite(optax.sgd(0.1), 3))
    step, state = careful.update(optax.tree.scale(np.nan, START), careful.init(START), START)
    assert optax.tree.norm(step) == 0
    assert np.isfinite(optax.tree.norm(careful.update(START, state, START)[0]))


def test_soap_gets_the_momentum_and_the_scale_of_the_others():
    bare = hf.optim.soap(0.1 / 2**0.5, momentum=0.5)
    found = trained(Aids(0.5, clip=None).soap(0.1))
    np.testing.assert_allclose(found["W"], trained(bare)["W"], 1e-6)
    with pytest.raises(ValueError, match="needs nesterov=False"):
        Aids(nesterov=True).soap(0.1)
