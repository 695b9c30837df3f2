"""The response to a kick to all weights, and a user's own optimizer in a closure."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dmft import ClosureFlow, Kick, macroscopic_response
from tests.dmft.helpers import (
    CURVES,
    KEY,
    Closure,
    assert_within_errors,
    committee,
    misfit,
    muon_on_rows,
    regression,
)

KICK = Kick(1, mixing=[[0.5, -0.3], [0.2, 0.4]], teacher=[[1.0, 0.0], [0.5, -1.0]])


def stiff_muon(gradient, params):
    """The same steps, but with no derivative of the preconditioner."""
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(gradient.W @ gradient.W.T))
    polar = vectors * values**-0.5 @ vectors.T @ gradient.W
    return type(gradient)(-0.1 * polar, 0 * gradient.readout)


def test_macroscopic_response_matches_direct_training_and_needs_the_frechet_derivative():
    task = committee(400, hf.Gaussian(1600, variances=np.full(400, 1.3)))
    respond = functools.partial(macroscopic_response, task, kick=KICK, steps=5, key=KEY)
    muon = muon_on_rows(0.1, 0.0, 400)
    theory = respond(muon, method=Closure(8192))
    direct = respond(muon, method=hf.Simulate(test_samples=2048), size=1e-4)
    assert theory.status and theory.evidence == hf.Evidence.CONJECTURE
    stiff = respond(optax.stateless(stiff_muon), method=Closure(8192))
    for name in CURVES:
        measured = getattr(direct, name).mean
        scale = np.abs(measured).max()
        assert np.abs(getattr(theory, name).mean - measured).max() < 0.04 * scale
        assert np.abs(getattr(stiff, name).mean - measured).max() > 0.06 * scale


def test_macroscopic_response_of_a_kinked_loss_needs_a_size():
    task = regression(hf.Gaussian(None), start=(0.0, 1.0), loss=lambda f, y: jnp.abs(f - y))
    respond = functools.partial(
        macroscopic_response, task, optax.sgd(0.5), Kick(0, teacher=[[1.0]]), 2, key=KEY
    )
    with pytest.raises(ValueError, match="jumps"):
        respond()
    # W - W* keeps its direction, at 45 degrees, and shrinks by eta sqrt(2 / pi) in a step.
    pull = 0.5 * (2 / np.pi) ** 0.5
    expected = 1 - 0.5 * pull / (2**0.5 - pull)
    np.testing.assert_allclose(
        respond(size=0.05).overlap.mean[:, 0, 0], [0, 1, expected], atol=0.01
    )


@pytest.mark.parametrize(
    ("kick", "method", "message"),
    [
        (Kick(0, mixing=[[1.0]]), None, "must have shape"),
        (Kick(3, mixing=np.eye(2)), None, "after the last"),
        (KICK, ClosureFlow(), "flow has none"),
        (KICK, hf.Simulate(), "random_frame"),
    ],
)
def test_a_kick_that_does_not_fit_is_refused(kick, method, message):
    task = committee(20, hf.Gaussian(40), random_frame=True)
    with pytest.raises(ValueError, match=message):
        macroscopic_response(task, optax.sgd(0.1), kick, 3, key=KEY, method=method)


def left_shampoo(damping):
    """`G <- (damping + sum of past G G^T)^(-1/2) G`, as a user would write it."""

    def init(params):
        return damping * jnp.eye(len(params.W))

    def update(gradient, total, params=None):
        total += gradient.W @ gradient.W.T
        values, vectors = jnp.linalg.eigh(total)
        whitened = vectors * values**-0.5 @ vectors.T @ gradient.W
        return type(gradient)(whitened, gradient.readout), total

    return optax.GradientTransformation(init, update)


@pytest.mark.parametrize("reuse", [True, False])
def test_an_outside_optimizer_closes_with_every_option_on(reuse):
    optimizer = optax.chain(
        optax.trace(0.5, nesterov=True),
        left_shampoo(1e-3),
        optax.add_decayed_weights(0.3),
        optax.scale_by_learning_rate(optax.linear_schedule(0.2, 0.1, 8)),
    )
    batch = {"batch_size": 400} if reuse else {}
    task = committee(400, hf.Gaussian(800, reuse, noise=0.3, **batch))
    watched = {"readout": lambda model: model.readout}
    evolve = functools.partial(hf.evolve, task, optimizer, 8, key=KEY, observables=watched)
    theory, direct = evolve(method=Closure(4096, 8, kernels=False)), evolve(method=hf.Simulate(10))
    assert misfit(theory, direct) < 1
    measured = direct.observables["readout"]
    assert_within_errors(*theory.observables["readout"], measured.mean, 2e-3, measured.error)
    assert direct.gram.error.max() < 0.1 * np.ptp(direct.gram.mean, axis=0).max()
