"""Reused-batch theory against direct training of the three-layer model."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.dmft.helpers import CURVES, agreement, assert_within_errors, either, models

STEPS, RATES = 12, {None: 0.3, 0.0: 0.03}


def describe(power):
    pair = models(dtype=np.float32)
    return hf.dmft.Problem.from_models(
        *pair, rule=either(power), ratio=2.0, learning_rate=RATES[power]
    )


@functools.cache
def solve(power):
    problem, key = describe(power), jax.random.key(1)
    theory = hf.dmft.reused_batch(problem, steps=STEPS, samples=2048, solves=8, key=key)
    return theory, hf.dmft.simulate(problem, dimension=700, steps=STEPS, key=key, test_samples=2048)


@pytest.mark.parametrize("power", RATES)
def test_curves_agree_with_direct_training(power):
    theory, direct = solve(power)
    assert theory.status and direct.status
    assert direct.train_loss[-1] < direct.train_loss[0] / 2
    for name in CURVES:
        assert agreement(theory, direct, name, (3, 6, 12))[0] < 1
    assert_within_errors(
        theory.head.A, theory.head_error.A, direct.head.A, 3e-3, direct.head_error.A
    )


@pytest.mark.parametrize("power", RATES)
@pytest.mark.parametrize("layers", [("V",), ("U",), ("V", "U")])
def test_correlations_agree_with_direct_training(power, layers):
    ours, theirs = (each.kernels.between(*layers) for each in solve(power))
    span = np.ptp(theirs.correlation, axis=(0, 1)).max()
    assert ours.correlation.shape[2:] == {"V": (3, 3), "U": (2, 2), "VU": (3, 2)}["".join(layers)]
    assert np.max(theirs.correlation_error) < 0.15 * span
    assert_within_errors(
        ours.correlation,
        ours.correlation_error,
        theirs.correlation,
        0.02 * span,
        theirs.correlation_error,
    )


@eqx.filter_jit
def kicked_training(problem, student, teacher, x, kick):
    """The whole student's weights, when `kick` is added to them after three steps."""
    y = jax.vmap(teacher)(x[:, :3])

    def advance(model, step):
        model = hf.ThreeLayer.from_parts(model.W + kick * (step == 3), model.head)
        gradient = jax.grad(lambda model: jnp.mean((jax.vmap(model)(x) - y) ** 2) / 2)(model)
        rule = lambda G: problem.rules[0](G @ G.T, None, step)[0] @ G if G.ndim == 2 else G
        rate = problem.learning_rate
        return jax.tree.map(lambda leaf, G: leaf - rate * rule(G), model, gradient), model.W

    return jax.lax.scan(advance, student, jnp.arange(STEPS + 1))[1]


@pytest.mark.parametrize("power", RATES)
def test_response_matches_a_small_kick_to_the_weights(power):
    (student, teacher), rng, dimension = models(), np.random.default_rng(0), 600
    student = hf.ThreeLayer.from_parts(
        np.pad(student.W, ((0, 0), (0, dimension - 8))), student.head
    )
    problem, measured = describe(power), []
    for _ in range(6):
        x, kick = (
            rng.standard_normal((2 * dimension, dimension)),
            rng.standard_normal((5, dimension)),
        )
        plus, minus = (
            kicked_training(problem, student, teacher, x, s * kick) for s in (1e-7, -1e-7)
        )
        measured.append(np.asarray(plus - minus) / 2e-7 @ np.linalg.pinv(kick))
    kernels, error = solve(power)[0].kernels, np.std(measured, axis=0, ddof=1) / 6**0.5
    response = np.asarray(kernels.response[:, 3])
    assert_within_errors(response, kernels.response_error[:, 3], np.mean(measured, 0), 0.01, error)
    # The check has teeth: a kick that simply stayed in place would fail it.
    assert np.abs(response[-1] - np.eye(5)).max() > 4 * error.max() + 0.01


def test_the_raw_link_is_flagged_from_the_step_at_which_a_few_samples_dominate():
    pair, rule = models(hf.models.he2), hf.dmft.Muon()
    problem = hf.dmft.Problem.from_models(*pair, rule=rule, ratio=4.0, learning_rate=0.05)
    theory = hf.dmft.reused_batch(problem, steps=3, key=jax.random.key(0), kernels=False)
    step, effective = int(theory.status.step), np.asarray(theory.effective_samples)
    assert theory.status.name == "unreliable" and step > 0
    assert effective[step] < 20 <= effective[:step].min()
