"""The outliers that the classes of a mixture make, against dense training and diagonalisation."""

import jax
import numpy as np
import optax
import pytest
from scipy.optimize import minimize_scalar

import hierflow as hf
from hierflow.spectra.theory.gaps import checked, outer_stop
from hierflow.spectra.theory.sampled_bulk import sampled_law
from tests.spectra import classes
from tests.spectra.dense import random_rows

KEY, D, STEPS = jax.random.key(0), 160, 3


def limit(task, optimizer, steps=STEPS, **options):
    method = hf.Limit(6, solves=2, probes=0, test_samples=64, **options)
    return hf.evolve(task, optimizer, steps, key=KEY, method=method)


@pytest.fixture(scope="module")
def two_layers():
    """The covariance is not diagonal, and the means have a part along which no class varies."""
    axes, variances = random_rows(1, D, D), np.r_[np.zeros(4), np.linspace(0.2, 1.8, D - 4)]
    task, optimizers = classes.problem(2, D, 6, axes.T * variances @ axes)
    return limit(task, optimizers["Adam"], matrix="lazy")


@pytest.mark.parametrize(
    ("samples", "route"),
    [
        ("fresh", hf.spectra.Determinant(4096)),
        ("training", hf.spectra.Determinant()),
        ("training", hf.spectra.Lanczos(48)),
    ],
)
def test_two_layers_on_a_singular_covariance(two_layers, samples, route):
    spectrum = hf.hessian_spectrum(two_layers, samples, route=route)
    found = classes.spectra(two_layers.task, two_layers.optimizer, STEPS, 8, samples == "fresh")
    edge, outlier, share = classes.gaps(spectrum, *found)
    assert spectrum.on_side("right")[1].mean.max() > 0.3
    assert edge < 0.05 and outlier < 0.03 and share < 0.1


def test_a_linear_softmax_has_outliers_above_the_bulk_and_beside_its_atom():
    task, optimizers = classes.problem(1, D, 12, np.ones(D))
    run = limit(task, optimizers["descent"], matrix="dense")
    spectrum = hf.hessian_spectrum(run)
    edge, outlier, share = classes.gaps(
        spectrum, *classes.spectra(task, optimizers["descent"], STEPS, 8)
    )
    assert len(spectrum.on_side("right")[0].mean) == 3 and len(spectrum.outliers.mean) == 5
    assert edge < 0.05 and outlier < 0.03 and share < 0.1
    # The loss is convex, so nothing detaches below the atom.
    fresh = hf.hessian_spectrum(run, "fresh", route=hf.spectra.Determinant(1024))
    assert fresh.margins.mean[0] < 0 < fresh.margins.mean[1]
    assert "class means" in hf.plot.spectrum(fresh).axes[0].lines[-1].get_label()


def test_the_atom_of_a_softmax_with_unequal_variances_in_float32():
    variances, shares = np.linspace(0.2, 1.8, 300), np.full(3, 1 / 3)
    blocks = (np.diag(shares) - np.outer(shares, shares))[None].astype(np.float32)
    with jax.enable_x64(False):
        law = sampled_law(blocks, np.array([[0, 1 / 3]]), 6.0, variances, nodes=1)
        left = float(checked(outer_stop(law, -1)).edge * law.scale)
    # The block has the eigenvalue 1/3 twice. For scalar blocks the edge is an extremum in `s`.
    place = lambda s: -1 / s + np.mean(variances / (1 + s * variances)) / 6
    wanted = -minimize_scalar(lambda s: -place(s), bounds=(-100, -1 / 0.2 - 1e-6)).fun / 3
    assert left == pytest.approx(wanted, abs=1e-4)  # What float32 resolves of an edge.


def test_covariances_of_their_own_are_refused():
    task = classes.problem(1, 6, 4, np.arange(1, 4)[:, None, None] * np.eye(6))[0]
    with pytest.raises(ValueError, match=r"covariances of their own.*twin\(pooled=True\)"):
        hf.hessian_spectrum(limit(task, optax.sgd(0.1), 0))
