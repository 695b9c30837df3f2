import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.optimize import brentq

import hierflow as hf
from hierflow.spectra.theory.one_state import gaussian_nodes
from tests.hermite.helpers import reference
from tests.spectra.helpers import marchenko_pastur, phase_retrieval, rotated, scalar_outlier


def spike(strength, ratio):
    """Baik, Ben Arous and Peche's location and overlap for a population variance `strength`."""
    excess = strength - 1
    overlap = (1 - 1 / (ratio * excess**2)) / (1 + 1 / (ratio * excess))
    return strength * (1 + 1 / (ratio * excess)), overlap


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_phase_retrieval(ratio):
    location, overlap = scalar_outlier(ratio)
    bulk, z = phase_retrieval(ratio)
    found = bulk.outliers(z)
    assert found.status and bulk.edges()[1] == pytest.approx(1 / ratio, abs=1e-7)
    np.testing.assert_allclose(
        [found.locations, found.overlaps], [[location], [overlap]], atol=1e-5
    )


def test_phase_retrieval_in_float32():
    with jax.enable_x64(False):
        bulk, z = phase_retrieval(4)
        found = bulk.outliers(z)
    assert found.locations.dtype == np.float32
    np.testing.assert_allclose([*found.locations, *found.overlaps], scalar_outlier(4), atol=1e-4)


def test_phase_retrieval_has_an_outlier_just_above_one_half():
    bulk, z = phase_retrieval(0.55)
    found = bulk.outliers(z)
    assert found.locations[-1] > bulk.edges()[1] and 0 < found.overlaps[-1] < 0.03


def test_critical_ratio_of_a_truncated_square():
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    t, weights = np.minimum(z**2, 3), weights / weights.sum()
    outliers = lambda ratio, **more: hf.BlockWishart(t[:, None, None], ratio, weights).outliers(
        z, **more
    )
    # With u = s t / (1 + s t), the edge has 1/ratio = E[u^2], and the root is on it if
    # 1/ratio = E[u (1 - z^2)] too.
    u = lambda s: s * t / (1 + s * t)
    s = brentq(lambda s: weights @ (u(s) * (1 - z**2) - u(s) ** 2), -0.33, -0.01)
    critical = 1 / (weights @ u(s) ** 2)
    assert outliers(8, critical_ratios=True).critical_ratios[-1] == pytest.approx(critical, 1e-3)
    assert [outliers(f * critical).locations.size for f in (0.98, 1.02)] == [0, 1]


@pytest.mark.parametrize("ratio", [0.5, 9.0])
def test_spikes_on_both_sides_with_multiplicity(ratio):
    strengths = np.array([0.5, 1.1, 4.0, 4.0])
    z = np.diag(np.sqrt(4 * strengths))
    found = hf.BlockWishart(np.ones((4, 1, 1)), ratio).outliers(z, critical_ratios=True)
    critical = 1 / (strengths - 1) ** 2
    locations, overlaps = spike(strengths[critical < ratio], ratio)
    np.testing.assert_allclose(found.locations, locations, rtol=1e-9)
    np.testing.assert_allclose(found.overlaps, overlaps, rtol=1e-5)
    np.testing.assert_allclose(found.critical_ratios, critical[critical < ratio], rtol=1e-3)


def test_outliers_in_gaps_and_beside_an_atom():
    # One constant block gives a scaled copy of the spiked spectrum for each of its eigenvalues.
    bulk = hf.BlockWishart(rotated([[0, 1, 6]]), 20.0)
    found = bulk.outliers([[2.0**0.5]], critical_ratios=True)
    location, overlap = spike(2.0, 20.0)
    np.testing.assert_allclose(found.locations, [location, 6 * location], rtol=1e-9)
    np.testing.assert_allclose(found.overlaps, overlap, rtol=1e-5)
    # The inner one is swallowed by the upper band before it falls back into its own.
    swallowed = brentq(lambda r: spike(2.0, r)[0] - 6 * (1 - r**-0.5) ** 2, 2, 20)
    np.testing.assert_allclose(found.critical_ratios, [swallowed, 1.0], rtol=1e-3)


def test_a_root_at_zero_is_an_outlier_only_without_an_atom():
    assert marchenko_pastur(4.0).outliers([[0.0]]).locations.tolist() == [0.0]
    assert not marchenko_pastur(0.5).outliers([[0.0]]).locations.size


def test_gaps_are_found_from_a_thinned_law():
    random = np.random.default_rng(0)
    blocks = np.where(np.arange(250) < 10, 40, 1) * random.uniform(0.9, 1.1, 250)
    bulk = hf.BlockWishart(blocks[:, None, None], 2.0)
    assert len(bulk.bands()) == 2
    np.testing.assert_allclose(bulk.bands(search_nodes=40), bulk.bands(), rtol=1e-8)
    assert len(bulk.bands(connected=True)) == 1


def test_three_layer_reference():
    expected = json.loads((Path(__file__).parents[1] / "data/block_wishart_k3.json").read_text())
    _, student, teacher = reference(3)
    view, (z, weights) = hf.models.loss_view(student, teacher), gaussian_nodes(3, 8192)
    loss = lambda _, h, z: view.loss(view.head, h, z)
    h = z @ np.asarray(student.W).T
    blocks = hf.spectra.hessian_blocks(loss, None, h, z, clip=expected["clip"], weights=weights)
    bulk = hf.BlockWishart(blocks.blocks, expected["ratio"], weights)
    found = bulk.outliers(z, search_nodes=256)
    assert blocks.clipped_fraction == pytest.approx(expected["clipped_fraction"], rel=0.01)
    np.testing.assert_allclose(bulk.edges(), expected["edges"], rtol=0.01)
    np.testing.assert_allclose(found.locations, expected["locations"], rtol=0.01)
    # The fourth outlier is 0.06 from the edge, so its overlap needs 65,536 nodes to reach 1%, as
    # tests/benchmarks/spectra.py checks. With an eighth of them, the error is a few times that.
    gaps = abs(np.asarray(found.overlaps) / expected["overlaps"] - 1)
    np.testing.assert_array_less(gaps, [0.01, 0.01, 0.01, 0.1, 0.01, 0.01])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"z": np.ones((2, 1))}, r"z must have shape \(1, k\)"),
        ({"z": [[np.nan]]}, "finite"),
        ({"z": np.ones((1, 1001))}, "1 to 1000"),
        ({"z": [[1.0]], "mixed": np.ones((1, 2, 1))}, "both"),
        ({"z": [[1.0]], "mixed": np.ones((1, 2, 1)), "head_hessian": np.tri(2)}, "symmetric"),
    ],
)
def test_bad_signal(arguments, message):
    with pytest.raises(ValueError, match=message):
        marchenko_pastur(2.0).outliers(**arguments)
