"""Frozen features against direct solutions and closed forms."""

import jax
import numpy as np
import pytest

import hierflow as hf
from tests.dmft.helpers import assert_within_errors

OPTIMISED = True  # See conftest.py.
SPECTRUM = np.arange(1.0, 1001) ** -1.5
TASK = {"samples": 100, "learning_rate": 0.5, "steps": 400, "noise": 0.3, "modes": [0, 9, 99]}


def test_theory_matches_direct_solutions():
    rng, rows, steps = np.random.default_rng(0), [], np.array([10, 100, 400])
    for _ in range(300):
        x = rng.standard_normal((100, 1000)) * SPECTRUM**0.5
        values, vectors = np.linalg.eigh(x @ x.T / 100)
        labels = vectors.T @ (x.sum(1) + 0.3 * rng.standard_normal(100))
        left = (1 - 0.5 * values) ** steps[:, None]
        miss = 1 - ((1 - left) * labels / values) @ vectors.T @ x / 100
        losses = np.mean((left * labels) ** 2, 1) / 2, (0.09 + miss**2 @ SPECTRUM) / 2
        rows.append(np.column_stack([*losses, miss[:, [0, 9, 99]], miss[:, [0, 9, 99]] ** 2]))
    mean, error = np.mean(rows, 0), np.std(rows, 0) / 300**0.5

    theory = hf.dmft.frozen_features(hf.dmft.Spectrum.power_law(1000, 1.5), **TASK)
    np.testing.assert_allclose(theory.train_loss[steps], mean[:, 0], rtol=0.04)
    np.testing.assert_allclose(theory.test_loss[steps], mean[:, 1], rtol=0.04)
    assert_within_errors(theory.mode_mean[steps], error[:, 2:5], mean[:, 2:5], 1e-3)
    assert_within_errors(theory.mode_square[steps], error[:, 5:], mean[:, 5:], 1e-3)

    direct = hf.dmft.simulate_frozen(SPECTRUM, key=jax.random.key(0), seeds=16, **TASK)
    assert_within_errors(
        direct.test_loss[steps], direct.test_loss_error[steps], mean[:, 1], 0, error[:, 1]
    )


def test_unlimited_data_decouple_the_modes():
    theory = hf.dmft.frozen_features(SPECTRUM, **TASK | {"samples": 10**15})
    left = (1 - 0.5 * SPECTRUM) ** np.arange(401)[:, None]
    np.testing.assert_allclose(theory.test_loss, (0.09 + left**2 @ SPECTRUM) / 2, rtol=1e-10)
    np.testing.assert_allclose(theory.response, np.eye(401)[0], atol=1e-12)


def test_grouped_modes_stand_for_the_whole_spectrum():
    grouped = hf.dmft.Spectrum.power_law(1000, 1.5, resolution=0.02)
    spare = 1000 - len(grouped.variances)
    assert spare > 700
    # Modes of zero variance change nothing, and save a compilation.
    padded = hf.dmft.Spectrum(
        np.pad(grouped.variances, (0, spare)), counts=np.pad(grouped.counts, (0, spare), "edge")
    )
    few, every = (hf.dmft.frozen_features(each, **TASK) for each in (padded, SPECTRUM))
    np.testing.assert_allclose(few.test_loss, every.test_loss, rtol=1e-4)


def test_too_large_a_step_is_reported():
    theory = hf.dmft.frozen_features(SPECTRUM, **TASK | {"learning_rate": 2.2})
    step = int(theory.status.step)
    assert theory.status.name == "diverged"
    assert np.isfinite(theory.test_loss[:step]).all() and np.isnan(theory.test_loss[step:]).all()


@pytest.mark.parametrize("rate", [5.0, 100.0, 1e200])
def test_steps_before_a_divergence_keep_their_values(rate):
    theory = hf.dmft.frozen_features(SPECTRUM, **TASK | {"learning_rate": rate})
    assert theory.status.name == "diverged" and theory.status.step == 1
    np.testing.assert_allclose(theory.mode_square[0], 1)
    for curve in (theory.train_loss, theory.test_loss):
        np.testing.assert_allclose(curve[0], (0.09 + SPECTRUM.sum()) / 2)


@pytest.mark.parametrize(
    ("spectrum", "change", "message"),
    [
        ([1.0, -1.0], {}, "variances must be finite and not negative"),
        ([], {}, "one or more modes"),
        ([1.0, 0.5], {}, "only 2 entries"),
        (SPECTRUM, {"steps": 10**6}, "GiB of memory"),
    ],
)
def test_bad_input_is_refused(spectrum, change, message):
    with pytest.raises(ValueError, match=message):
        hf.dmft.frozen_features(spectrum, **TASK | change)
