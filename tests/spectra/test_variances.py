"""Least squares, whose Hessian is the sample covariance of the inputs at every step."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import hierflow as hf

KEY, D, N = jax.random.key(0), 64, 1024
LIMIT = hf.Limit(8, solves=2, probes=0, test_samples=64, matrix="lazy")
SIMULATE = hf.Simulate(4, test_samples=64, matrix="dense")
TWO_BANDS = np.r_[5.0, np.ones(32), np.full(31, 20.0)]


def evolved(variances, method, outputs="scalar"):
    """One step, with the teacher on the first coordinate."""
    model = eqx.nn.Linear(D, outputs, use_bias=False, key=KEY)
    teacher = hf.Teacher(lambda z: z[0] if outputs == "scalar" else z.repeat(outputs), k=1)
    task = hf.Task(model, teacher, hf.Gaussian(N, variances=variances))
    return hf.evolve(task, optax.sgd(0.01), 1, key=KEY, method=method)


def diagonalised(variances):
    x = np.random.default_rng(0).normal(size=(40, N, D)) * np.sqrt(variances)
    values, vectors = np.linalg.eigh(x.mT @ x / N)
    return values.mean(0), np.mean(vectors[:, 0] ** 2, axis=0)


@pytest.mark.parametrize("route", [None, hf.spectra.Lanczos()])
def test_isolated_variances_make_the_outliers_of_the_spiked_model(route):
    spikes, gamma = np.array([0.3, 3.0]), D / N
    spectrum = hf.hessian_spectrum(evolved(np.r_[3.0, 0.3, np.ones(D - 2)], LIMIT), route=route)
    # Baik and Silverstein (2006) for the eigenvalues, and Paul (2007) for the overlap.
    overlap = (1 - gamma / 4) / (1 + gamma / 2)
    assert spectrum.status
    np.testing.assert_allclose(spectrum.outliers.mean, spikes * (1 + gamma / (spikes - 1)), 0.03)
    np.testing.assert_allclose(spectrum.alignments.mean, [0, overlap], atol=0.01)
    np.testing.assert_allclose(spectrum.edges.mean, (1 + np.array([-1, 1]) * gamma**0.5) ** 2, 1e-4)
    np.testing.assert_allclose(spectrum.leading.mean[1:], spectrum.edges.mean[1])


def test_the_textbook_transition():
    limit = evolved(np.r_[2.0, np.ones(D - 1)], LIMIT)
    found = hf.spectra.critical_ratio(limit, (0.5, 2), side="right", step=0)
    assert found.status and found.value.mean == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (LIMIT, {"route": hf.spectra.Determinant()}),
        (LIMIT, {"samples": "fresh"}),
        (LIMIT, {"route": hf.spectra.Lanczos()}),
        (SIMULATE, {}),
    ],
)
def test_an_outlier_between_two_bands(method, options):
    values, alignments = diagonalised(TWO_BANDS)
    spectrum = hf.hessian_spectrum(evolved(TWO_BANDS, method), **options)
    assert spectrum.status
    assert spectrum.outliers.mean == pytest.approx([values[32]], rel=0.05)
    assert spectrum.alignments.mean == pytest.approx([alignments[32]], abs=0.02)


def test_the_lowest_eigenvalue_converges_to_its_own_size():
    run = evolved(np.logspace(0, -7, D), SIMULATE)
    spectrum = hf.hessian_spectrum(run, route=hf.spectra.Lanczos(12))
    x = np.stack([run.training_samples(index).x for index in range(4)])
    values = np.linalg.eigvalsh(x.mT @ x / N).mean(0)
    assert spectrum.status
    np.testing.assert_allclose(spectrum.extremes.mean, values[[0, -1]], rtol=0.01)
    np.testing.assert_allclose(spectrum.leading.mean, values[:-6:-1], rtol=0.01)


def test_every_copy_of_a_repeated_outlier_is_found():
    run = evolved(
        np.r_[1.7, np.ones(D - 1)], hf.Simulate(1, test_samples=64, matrix="dense"), outputs=3
    )
    spectrum = hf.hessian_spectrum(run, route=hf.spectra.Lanczos(40), leading=1)
    x = np.asarray(run.training_samples().x)
    top = np.linalg.eigvalsh(x.T @ x / N)[-1]
    np.testing.assert_allclose(spectrum.on_side("right")[0].mean, [top] * 3, rtol=0.01)
