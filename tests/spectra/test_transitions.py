"""One neuron that starts orthogonal to a teacher whose label is `y = z^2`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq, minimize_scalar

import hierflow as hf
from hierflow._core.gaussian import gauss_hermite

KEY = jax.random.key(0)
TEACHER = hf.Teacher(lambda z: z[0] ** 2, k=1)


class PhaseRetrieval(eqx.Module):
    a: jax.Array

    def __call__(self, h, y):
        return (y - h * h) ** 2 / (self.a + y)


def weighted_square(h, y):
    return h * h * y / 2


def evolved(loss, dimension=2, ratio=4, copies=2500):
    model = eqx.nn.Linear(dimension, "scalar", use_bias=False, key=KEY)
    model = eqx.tree_at(lambda m: m.weight, model, jnp.eye(1, dimension, 1))
    task = hf.Task(model, TEACHER, hf.Gaussian(round(ratio * dimension)), loss)
    method = hf.Limit(copies, solves=2, probes=0, test_samples=64)
    return hf.evolve(task, optax.sgd(0.0), 0, key=KEY, method=method)


def test_the_threshold_of_phase_retrieval():
    # Recomputed by quadrature for the setting of Bonnaire, Biroli and Cammarota (arXiv 2403.02418).
    # The recipe `published` has two more offsets, and a threshold on the right.
    found = hf.spectra.critical_ratio(evolved(PhaseRetrieval(jnp.asarray(0.1))), (1, 4))
    assert found.status and found.outcome == "detaches"
    assert found.value.mean == pytest.approx(2.167, rel=0.02)
    assert found.value.error < 0.02 * 2.167


def test_a_search_that_brackets_nothing_says_so():
    start = evolved(PhaseRetrieval(jnp.asarray(0.1)))
    below, above = (hf.spectra.critical_ratio(start, ends) for ends in ((1, 2), (3, 4)))
    assert (below.outcome, above.outcome) == ("never", "already")
    assert np.isnan([below.value.mean, above.value.mean]).all()
    with pytest.raises(ValueError, match="unbounded on the right"):
        hf.spectra.critical_ratio(start, side="right")


def test_a_root_within_the_fluctuation_of_the_edge_is_no_outlier():
    loss = PhaseRetrieval(jnp.asarray(1.0))
    small, large = (hf.hessian_spectrum(evolved(loss, copies=copies)) for copies in (20, 2500))
    (gap,) = large.edges.mean[0] - large.outliers.mean
    assert large.fluctuation[0] < gap < small.fluctuation[0]
    assert small.margins.mean[0] > 0 and not small.outliers.mean.size


def test_unbounded_blocks_keep_their_bounded_side():
    spectrum = hf.hessian_spectrum(evolved(PhaseRetrieval(jnp.asarray(1.0))))
    assert spectrum.edges.mean[1] == np.inf and list(spectrum.spikes) == ["right"]
    # The same equations at ratio 4 for scalar blocks, by Gauss-Hermite quadrature.
    (h, z), weights = (points := gauss_hermite(2, 120))[0].T, points[1]
    blocks = (12 * h**2 - 4 * z**2) / (1 + z**2)
    mean = lambda s, factor=1: weights @ (factor * blocks / (1 + s * blocks))
    place = lambda s: mean(s) - 1 / (4 * s)
    edge = minimize_scalar(lambda s: -place(s), bounds=(0.01, 0.249))
    outlier = place(brentq(lambda s: mean(s, z**2) - place(s), 0.01, edge.x))
    assert spectrum.edges.mean[0] == pytest.approx(-edge.fun, abs=0.003)
    assert spectrum.outliers.mean == pytest.approx([outlier], abs=0.003)


@pytest.mark.parametrize("route", [hf.spectra.Determinant(), hf.spectra.Lanczos(24)])
def test_single_samples_set_the_end_that_has_no_edge(route):
    d = n = 200
    spectrum = hf.hessian_spectrum(evolved(weighted_square, d, 1, 20), route=route)
    x = np.random.default_rng(0).normal(size=(150, d, n))
    top, spikes = np.linalg.eigvalsh(x * x[:, :1] ** 2 @ x.mT)[:, -1] / n, spectrum.spikes["right"]
    assert not spikes.outliers.mean.size
    assert spectrum.extremes.mean[1] == pytest.approx(top.mean(), rel=0.05)
    chances = spikes.chance_beyond(np.quantile(top, [0.5, 0.9]))
    np.testing.assert_allclose(chances, [0.5, 0.1], atol=0.12)
    assert spikes.chance_beyond(18.0, spikes.burial(18.0)) == pytest.approx(0.5)
