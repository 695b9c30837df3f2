import jax
import numpy as np
import pytest
from scipy.integrate import quad

import hierflow as hf
from tests.spectra.helpers import kronecker_sum, lower, marchenko_pastur, rotated

RATIOS = [0.01, 0.3, 0.999, 1.0, 2.0, 20.0, 1e4]


def closed_form(ratio):
    left, right = (1 - ratio**-0.5) ** 2, (1 + ratio**-0.5) ** 2
    return left, right, lambda x: ratio * np.sqrt((right - x) * (x - left)) / (2 * np.pi * x)


@pytest.mark.parametrize("ratio", RATIOS)
def test_marchenko_pastur(ratio):
    bulk, (left, right, density) = marchenko_pastur(ratio), closed_form(ratio)
    np.testing.assert_allclose(bulk.edges(), (left, right), rtol=0, atol=1e-8)
    np.testing.assert_allclose(bulk.bands(), [[left, right]], rtol=0, atol=1e-8)
    x = np.linspace(left, right, 7)[1:-1]
    np.testing.assert_allclose(bulk.density(x), density(x), rtol=1e-8)
    assert bulk.atom() == pytest.approx(max(0, 1 - ratio), abs=1e-8)
    assert not np.any(bulk.density([-1.0, right + 1e-6, 1e6]))


@pytest.mark.parametrize("ratio", [0.3, 2.0])
def test_distribution_and_log_potential_are_integrals_of_the_density(ratio):
    bulk, (left, right, density) = marchenko_pastur(ratio), closed_form(ratio)
    atom, x = max(0, 1 - ratio), 1.7
    potential = quad(lambda t: density(t) * np.log(abs(t - x)), left, right, points=[x])[0]
    found = bulk.solve(x)
    assert found.status and found.density.shape == ()
    assert found.distribution == pytest.approx(atom + quad(density, left, x)[0], abs=1e-7)
    assert found.log_potential == pytest.approx(potential + atom * np.log(x), abs=1e-7)
    np.testing.assert_allclose(bulk.distribution([-1e-3, 0, 99]), [0, atom, 1], atol=1e-7)


def test_an_atom_is_a_pole():
    bulk = marchenko_pastur(0.5)
    assert bulk.log_potential(0) == -np.inf and bulk.density(0) == 0
    with pytest.raises(ValueError, match="pole"):
        bulk.stieltjes(0.0)


LAWS = {
    "indefinite": (rotated([[2, -1, 0.5], [1, 1, -3], [-0.5, 0.2, 1]]), 4.0, 1),
    "ratio below one": (rotated([[2, 1, 0.5], [1, 1, 3]]), 0.5, 1),
    "rank one": (rotated([[1, 0, 0], [2, 0, 0], [1.5, 0, 0], [1, 0, 0]]), 2.0, 1),
    "three bands": (rotated([[1, 6, -4]]), 20.0, 3),
    "atom inside a band": (rotated([[0, 1, 2], [0, -1, -1]], shared=True), 5.0, 1),
    "atom in a gap": (rotated([[0, 1, -2]]), 5.0, 2),
    "multiples of the identity": (np.eye(3) * np.array([1.0, 30.0])[:, None, None], 0.2, 2),
}


@pytest.mark.parametrize("name", LAWS)
def test_matches_direct_diagonalisation(name):
    blocks, ratio, band_count = LAWS[name]
    bulk, dimension = hf.BlockWishart(blocks, ratio), 120
    inputs = np.random.default_rng(0).normal(size=(round(ratio * dimension), dimension))
    matrix = kronecker_sum(blocks[np.arange(len(inputs)) % len(blocks)], inputs)
    values = np.linalg.eigvalsh(matrix)
    is_zero = abs(values) < 1e-10
    values[is_zero] = 0

    bands, size = np.asarray(bulk.bands()), abs(values).max()
    assert len(bands) == band_count
    np.testing.assert_allclose(bulk.edges(), values[~is_zero][[0, -1]], atol=0.1 * size)
    assert bulk.atom() == pytest.approx(is_zero.mean(), abs=1e-6)
    x = np.append(np.linspace(values[0], values[-1], 15), 0)
    shares = np.searchsorted(values, x, "right") / len(values)
    np.testing.assert_allclose(bulk.distribution(x), shares, atol=0.02)

    # Density plus atom integrates to one. The cosine takes out the square roots at the edges.
    angles, half = (np.arange(96) + 0.5) * np.pi / 96, np.diff(bands) / 2
    density = np.asarray(bulk.density(bands[:, :1] + half * (1 - np.cos(angles))))
    mass = (density * half * np.sin(angles)).sum() * np.pi / 96
    assert mass + bulk.atom() == pytest.approx(1, abs=1e-3)

    z = 0.3 * size * (1 + 1j)
    resolvent = np.linalg.inv(matrix - z * np.eye(len(matrix))).reshape(3, dimension, 3, dimension)
    stieltjes, sampled = bulk.stieltjes(z), np.einsum("aibi->ab", resolvent) / len(inputs)
    np.testing.assert_allclose(stieltjes, sampled, atol=0.03 * abs(sampled).max())
    np.testing.assert_allclose(bulk.transform(stieltjes), z * np.eye(3), atol=1e-9 * size)
    np.testing.assert_allclose(bulk.stieltjes(z.conjugate()), np.conj(stieltjes))


def test_an_atom_inside_a_band_leaves_the_density_smooth():
    bulk = hf.BlockWishart(*LAWS["atom inside a band"][:2])
    density = np.asarray(bulk.density([-1e-4, -1e-9, 0.0, 1e-15, 1e-7, 1e-4]))
    np.testing.assert_allclose(density, density[0], rtol=1e-3)


def test_a_band_of_tiny_weight_and_its_gap_are_found():
    bulk = hf.BlockWishart([[[1.0]], [[400.0]]], 10.0, [1, 1e-6])
    (_, right), (start, end) = np.asarray(bulk.bands())
    # A rare large block t makes a narrow band at t/ratio + 1/(1 - ratio/t), of known mass.
    assert right < 2 and start < 41.03 < end < start + 1
    assert 1 - bulk.distribution(20.0) == pytest.approx(10 * 1e-6, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_scale_sign_weights_and_repeats(seed):
    random = np.random.default_rng(seed)
    blocks, counts = rotated(random.normal(size=(3, 3)), seed), np.array([1, 2, 0])
    ratio, scale = random.uniform(0.3, 5), 10.0 ** random.integers(-30, 30)
    left, right = hf.BlockWishart(blocks, ratio, 7 * counts).edges()
    flipped = hf.BlockWishart(-scale * np.repeat(blocks, counts, axis=0), ratio)
    np.testing.assert_allclose(flipped.edges(), (-scale * right, -scale * left), rtol=1e-8)


def test_zero_blocks_are_all_atom():
    bulk = hf.BlockWishart([[[0.0]]], 2.0)
    assert bulk.edges() == (0, 0) and bulk.atom() == pytest.approx(1) and bulk.density(0.5) == 0
    assert bulk.bands().shape == (0, 2) and bulk.outliers([[1.0]]).locations.shape == (0,)


def test_points_of_any_shape_and_order():
    bulk, x = marchenko_pastur(2.0), np.array([[2.0, 0.5, 9.0], [1.0, 0.5, -1.0]])
    np.testing.assert_allclose(bulk.density(x), np.vectorize(bulk.density)(x), atol=1e-12)
    assert bulk.density([]).shape == (0,) and bulk.density(1).shape == ()


def test_thinning_keeps_the_law():
    blocks = np.random.default_rng(0).chisquare(3, size=(200, 1, 1))
    bulk, x = hf.BlockWishart(blocks, 3.0), np.linspace(0.2, 12, 8)
    thinned = bulk.thinned(50)
    assert len(thinned.blocks) == 50
    np.testing.assert_allclose(thinned.distribution(x), bulk.distribution(x), atol=0.005)


def test_jit_vmap_and_grad():
    def outputs(ratio):
        bulk = marchenko_pastur(ratio)
        return jax.numpy.stack([bulk.solve_edges().right, bulk.density(1.0)])

    ratios = np.array([0.5, 4.0])
    slopes = jax.jit(jax.vmap(jax.jacrev(outputs)))(ratios)
    exact = lambda r: np.stack([closed_form(r)[1], closed_form(r)[2](1.0)], axis=1)
    np.testing.assert_allclose(slopes, (exact(ratios + 1e-6) - exact(ratios - 1e-6)) / 2e-6, 1e-4)


def test_failure_under_jit_is_a_status():
    found = jax.jit(lambda t: hf.BlockWishart(t, 2.0).solve_edges())(np.full((1, 1, 1), np.nan))
    assert not found.status and np.isnan(found.left)


@pytest.mark.parametrize("x64", [False, True])
def test_float32(x64):
    with jax.enable_x64(x64):
        bulk = hf.BlockWishart(np.ones((1, 1, 1), np.float32), 0.5)
        (left, right, density), edges = closed_form(0.5), bulk.edges()
        np.testing.assert_allclose(edges, (left, right), atol=2e-5)
        assert edges[0].dtype == np.float32
        if not x64:
            assert bulk.density(1.0) == pytest.approx(density(1.0), rel=1e-5)
            # Half of this law lies too near zero for float32 to tell it from the atom.
            with pytest.raises(RuntimeError, match="float64"):
                hf.BlockWishart([[[1.0]], [[2e-4]]], 0.5).atom()


def test_lowers_for_accelerators():
    def everything(blocks, x):
        bulk = hf.BlockWishart(blocks, 2.0)
        return bulk.solve_edges().left, bulk.solve(x).distribution

    with jax.enable_x64(False):
        lower(everything, rotated([[1, 2]]).astype(np.float32), np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[[1.0, 2.0], [0.0, 1.0]]], 2.0), "symmetric"),
        (([[[1e-20, 2e-20], [0.0, 1e-20]]], 2.0), "symmetric"),
        (([[[np.nan]]], 2.0), "finite"),
        (([[[np.inf]]], 2.0), "finite"),
        (([1.0, 2.0], 2.0), r"shape \(N, m, m\)"),
        ((np.zeros((0, 2, 2)), 2.0), r"shape \(N, m, m\)"),
        ((np.zeros((1, 33, 33)), 2.0), "at most 32"),
        (([[[1.0]]], 0), "ratio must be finite and positive"),
        (([[[1.0]]], -1.0), "ratio must be finite and positive"),
        (([[[1.0]]], np.inf), "ratio must be finite and positive"),
        (([[[1.0]], [[2.0]]], 2.0, [1.0, -0.1]), "weights must be finite and not negative"),
        (([[[1.0]]], 2.0, [0.0]), "all be zero"),
        (([[[1.0]]], 2.0, [1.0, 1.0]), "one entry for each"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        hf.BlockWishart(*arguments)
