import equinox as eqx
import jax
import lineax as lx
import numpy as np
import pytest

import hierflow as hf
from tests.spectra.helpers import rotated

SIZE, KEY = 120, jax.random.key(0)
SPECTRA = {
    "clustered": np.linspace(-2, 1, SIZE),
    "repeated": np.r_[3.0, 3.0, 3.0, np.linspace(-1, 2, SIZE - 3)],
    "low rank": np.r_[2.0, -5.0, np.zeros(SIZE - 2)],
    "identity": np.ones(SIZE),
    "zero": np.zeros(SIZE),
    "tiny": 1e-200 * np.linspace(-2, 1, SIZE),
}


FEW_VECTORS = 12 * 8 * SIZE  # Bytes in which no basis fits.


@pytest.mark.parametrize("name", SPECTRA)
def test_eigenpairs_without_room_for_a_basis(name):
    values, size = SPECTRA[name], abs(SPECTRA[name]).max()
    matrix = np.diag(values) if name == "identity" else rotated([values])[0]
    found = hf.spectra.eigenpairs(matrix, 4, tolerance=1e-4, max_bytes=FEW_VECTORS)
    vectors = np.asarray(found.vectors)
    assert found.status
    np.testing.assert_allclose(found.values, np.sort(values)[:-5:-1], atol=1e-6 * size, rtol=0)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(4), atol=1e-9)
    misfit = vectors @ matrix - np.asarray(found.values)[:, None] * vectors
    assert abs(misfit).max() <= 3e-4 * size


def test_found_pairs_do_not_come_back_as_zeros():
    values = np.r_[5.0, 6.0, 7.0, 8.0, np.linspace(9, 10, SIZE - 4)]
    options = {"which": "smallest", "tolerance": 1e-10, "max_bytes": FEW_VECTORS}
    found = hf.spectra.eigenpairs(rotated([values])[0], 4, **options)
    np.testing.assert_allclose(found.values, values[:4])


def test_a_small_negative_eigenvalue_under_large_ones_in_float32():
    values = np.r_[-0.05, np.linspace(0.02, 0.2, 1059), np.geomspace(1, 900, 40)]
    diagonal = lx.DiagonalLinearOperator(values.astype(np.float32))
    found = hf.spectra.eigenpairs(diagonal, which="smallest")
    assert found.status and found.values[0] == pytest.approx(-0.05, abs=1e-3)


@pytest.mark.parametrize("name", SPECTRA)
def test_eigenpairs_of_known_spectra(name):
    values, size = SPECTRA[name], abs(SPECTRA[name]).max()
    matrix = np.diag(values) if name == "identity" else rotated([values])[0]
    found = hf.spectra.eigenpairs(matrix, 4)
    vectors = np.asarray(found.vectors)
    assert found.status
    np.testing.assert_allclose(found.values, np.sort(values)[:-5:-1], atol=1e-10 * size, rtol=0)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(4), atol=1e-12)
    misfit = (vectors @ matrix - np.asarray(found.values)[:, None] * vectors) / (size or 1)
    residuals = np.asarray(found.residual_norms) / (size or 1)
    np.testing.assert_allclose(residuals, np.linalg.norm(misfit, axis=1), atol=1e-13)


@pytest.mark.parametrize(("which", "wanted"), [("smallest", [-3, -1]), ("magnitude", [-3, 2])])
def test_other_ends_of_a_small_operator(which, wanted):
    found = hf.spectra.eigenpairs(rotated([[2, -3, 0.5, -1]])[0], 2, which=which)
    np.testing.assert_allclose(found.values, wanted)


def test_failures_are_reported():
    matrix = rotated([SPECTRA["clustered"]])[0]
    early = hf.spectra.eigenpairs(matrix, 4, max_steps=1)
    assert early.status.name == "out_of_steps" and early.residual_norms.max() > 1e-4
    assert hf.spectra.eigenpairs(np.triu(matrix), 4).status.name == "failed_probe"
    small = {"tolerance": 1e-4, "max_bytes": FEW_VECTORS, "max_steps": 24}
    assert hf.spectra.eigenpairs(matrix, 4, **small).status.name == "out_of_steps"
    assert hf.spectra.eigenpairs(np.triu(matrix), 4, **small).status.name == "failed_probe"
    assert (
        hf.spectra.lanczos_density(np.triu(matrix), key=KEY, steps=20).status.name == "failed_probe"
    )
    with pytest.raises(ValueError, match="max_bytes"):
        hf.spectra.eigenpairs(matrix, 4, max_bytes=1000)
    with pytest.raises(ValueError, match="120 eigenvalues"):
        hf.spectra.eigenpairs(matrix, 121)
    with pytest.raises(ValueError, match="square"):
        hf.spectra.eigenpairs(matrix[1:])


def test_an_equinox_network_in_float32():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 50, 30)).astype(np.float32)
    layer = eqx.filter_eval_shape(eqx.nn.Linear, 30, 1, use_bias=False, key=KEY)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, np.zeros((1, 30), np.float32))
    operator = hf.spectra.gauss_newton(lambda layer, x: layer(x), layer, (x, y[:, 0]))
    found = hf.spectra.eigenpairs(operator)
    assert found.status and found.values.dtype == np.float32
    assert found.vectors.weight.shape == (1, 1, 30)
    assert found.values[0] == pytest.approx(np.linalg.eigvalsh(x.T @ x / 50)[-1], rel=1e-5)


@pytest.mark.parametrize("max_bytes", [1e9, FEW_VECTORS])
@pytest.mark.parametrize("name", ["clustered", "low rank", "identity"])
def test_density_is_a_quadrature_with_honest_errors(name, max_bytes):
    values = SPECTRA[name]
    found = hf.spectra.lanczos_density(rotated([values])[0], key=KEY, steps=20, max_bytes=max_bytes)
    assert found.status and found.nodes.shape == (16, 20) and found.weights.min() >= 0
    np.testing.assert_allclose(np.sum(found.weights, axis=1), 1)
    x = np.array([-1.0, 0.0, 0.9])
    smoothed = np.exp(-((x[:, None] - values) ** 2) / 0.18).mean(1) / (0.3 * (2 * np.pi) ** 0.5)
    for (estimate, error), exact in (
        (found.density(x, width=0.3), smoothed),
        (found.mean(lambda t: t**2), np.mean(values**2)),
    ):
        assert np.all(abs(estimate - exact) <= 4 * error + 1e-9) and np.all(error < 0.1)
    assert found.distribution(0.5).mean == pytest.approx(np.mean(values <= 0.5), abs=0.06)


@pytest.mark.parametrize("max_bytes", [1e9, FEW_VECTORS])
def test_the_error_of_a_share_includes_that_of_the_quadrature(max_bytes):
    # As in a trained network, half of the eigenvalues crowd around zero on both sides.
    tiny = np.geomspace(1e-7, 1e-3, 30)
    values = np.r_[-tiny, tiny, np.geomspace(1e-2, 5, SIZE - 60)]
    found = hf.spectra.lanczos_density(rotated([values])[0], key=KEY, steps=20, max_bytes=max_bytes)
    x = np.r_[-tiny[::5], 1.1 * tiny[::5], 0.1, 1.0, -1.0, 9.0]
    share, error = found.distribution(x)
    gaps = abs(share - np.mean(values[:, None] <= x, axis=0))
    assert gaps.max() > 0.2 and np.all(gaps <= 2.5 * error + 1e-9)
    assert error[-3] < 0.03 and error[-2:].max() < 1e-6  # It stays small where the rule resolves.
