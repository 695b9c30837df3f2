"""The accurate spectral map: values, rank, scale, dtypes and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.optim.helpers import distance, normal, reference, unit_rms, with_values

POWERS = np.array([-2.0, -0.5, 0.0, 1 / 7, 1 / 3, 1.0, 2.5])
HALF = (jnp.float16, jnp.bfloat16)
mapped = jax.jit(jax.vmap(hf.spectral_power))


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (12, 70), (1, 4)])
def test_singular_values_are_raised_to_the_power(shape):
    values = np.geomspace(3, 0.01, min(shape))
    for power in POWERS:
        found = hf.spectral_power(with_values(values, shape), power)
        assert distance(found, unit_rms(with_values(values**power, shape))) < 1e-12


def test_lists_and_integers_are_accepted():
    np.testing.assert_allclose(hf.spectral_power([[3, 0], [0, -1]], 0), np.diag([1, -1]) * 2**0.5)


def test_each_matrix_of_a_stack_is_alone_and_may_have_its_own_power():
    stack = normal(2, 7, 12, 10) * np.geomspace(1e-8, 1e8, 7)[:, None, None]
    assert distance(hf.spectral_power(stack, POWERS), reference(stack, POWERS)) < 1e-12


def test_the_map_commutes_with_rotations_and_composes():
    for seed in range(5):
        matrix, (a, b) = normal(5, 3, seed=seed), np.abs(normal(2, seed=seed))
        left, right = (np.linalg.qr(normal(n, n, seed=seed))[0] for n in (5, 3))
        once = np.asarray(hf.spectral_power(matrix, a))
        assert distance(hf.spectral_power(left @ matrix @ right, a), left @ once @ right) < 1e-13
        assert distance(hf.spectral_power(once, b), hf.spectral_power(matrix, a * b)) < 1e-12


def test_power_one_only_normalises_even_below_the_rank_tolerance():
    matrix = jnp.asarray(np.diag([1, 2.0**-9]), jnp.bfloat16)
    result = np.asarray(hf.spectral_power(matrix, 1.0), float)
    assert result[1, 1] == result[0, 0] * 2.0**-9 > 0


@pytest.mark.parametrize("dtype", [jnp.float32, *HALF])
@pytest.mark.parametrize("method", ["accurate", "gram", "polynomial"])
def test_zero_low_rank_and_full_rank_input_in_each_dtype(method, dtype):
    shape, values = (40, 70), np.array([1, 0.5, 0.2])
    low, full = with_values(values, shape), normal(*shape)
    stack = jnp.asarray(np.stack([0 * low, 100 * low, np.ones(shape), full]), dtype)
    found = hf.spectral_power(stack, 0.0, method=method)
    assert found.dtype == dtype
    assert not np.asarray(found[0], float).any()
    bound = 1e-5 if (method, dtype) == ("accurate", jnp.float32) else 1e-2
    assert distance(found[1:], reference(np.stack([low, np.ones(shape), full]), 0.0)) < bound


@pytest.mark.parametrize("method", ["accurate", "gram", "polynomial"])
def test_scale_changes_nothing_in_float32(method):
    matrix = np.clip(normal(40, 70), -3, 3)
    stack = (matrix * np.array([1e-12, 1e20, 1e-30, 1e38])[:, None, None]).astype(np.float32)
    found = np.asarray(hf.spectral_power(stack, 1 / 3, method=method))
    assert distance(found, found[0]) < 1e-5
    assert distance(found, reference(matrix, 1 / 3)) < 6e-3


def test_a_long_constant_matrix_keeps_rank_one_in_float32():
    ones = np.ones((4, 10_000), np.float32)
    assert distance(hf.spectral_power(0.3 * ones, 0.0), ones) < 1e-4


def test_the_default_resolves_an_inverse_square_spectrum_in_float32():
    shape, values = (200, 300), np.arange(1.0, 201) ** -2
    with jax.enable_x64(False):
        found = hf.spectral_power(with_values(values, shape), 0.0)
    assert found.dtype == np.float32
    assert distance(found, unit_rms(with_values(values**0, shape))) < 3e-3


@pytest.mark.parametrize(
    "dtype, tolerance",
    [(jnp.float64, 5.7e-14), (jnp.float32, 9.5e-7), (jnp.float16, 9.8e-4), (jnp.bfloat16, 7.8e-3)],
)
def test_the_documented_rank_tolerance(dtype, tolerance):
    second = lambda value: hf.spectral_power(jnp.asarray(np.diag([1, value]), dtype), 0.0)[1, 1]
    assert float(second(0.95 * tolerance)) == 0
    assert float(second(1.05 * tolerance)) > 1.4


def test_the_tolerance_can_be_set():
    assert hf.spectral_power(np.diag([1, 0.05]), 0.0, tolerance=0.1)[1, 1] == 0


def test_extreme_powers_do_not_overflow():
    matrix = np.diag([1, 1e-10])
    np.testing.assert_allclose(hf.spectral_power(matrix, -100.0), np.diag([0, 2]))
    np.testing.assert_allclose(hf.spectral_power(matrix, 100.0), np.diag([2, 0]))


def hard_cases(shape):
    """Random matrices, and ones with repeated, clustered, graded and missing singular values."""
    rank = min(shape)
    spectra = [np.ones(rank), 1 + 1e-9 * np.arange(rank), np.geomspace(1, 1e-4, rank)]
    spectra += [np.ones(1), np.linspace(1, 2, max(rank - 1, 1))]
    special = [with_values(values, shape, seed) for values in spectra for seed in range(8)]
    one_column = normal(*shape) * (np.arange(shape[1]) == 0)
    return np.stack([*special, np.ones(shape), np.eye(*shape), one_column, *normal(21, *shape)])


@pytest.mark.parametrize("shape", [(1, 3), (2, 3), (3, 3), (6, 4), (5, 20), (8, 8)])
def test_jacobi_under_vmap_matches_the_svd(shape):
    stack, powers = hard_cases(shape), np.resize(POWERS[2:], 64)
    assert distance(mapped(stack, powers), reference(stack, powers)) < 5e-12


def test_jacobi_in_float32():
    stack, powers = hard_cases((6, 4)), np.zeros(64)
    found = mapped(stack.astype(np.float32), powers)
    assert found.dtype == np.float32
    assert distance(found, reference(stack, powers)) < 1e-3
    assert distance(found[24:], reference(stack[24:], 0.0)) < 3e-6


def test_tiny_batches_call_no_lapack_on_a_cpu():
    assert "lapack" not in mapped.lower(hard_cases((3, 3)), np.zeros(64)).as_text()


def test_a_matrix_does_not_feel_its_batch_even_if_others_are_nan():
    stack, powers = hard_cases((6, 4)), np.full(64, 1 / 3)
    together = np.asarray(mapped(stack, powers))
    for index in (0, 20, 63):
        others = np.full_like(stack, np.nan)
        others[1], others[5] = np.inf, stack[index]
        alone = np.asarray(mapped(others, powers))
        np.testing.assert_array_equal(alone[5], together[index])
        assert np.isnan(np.delete(alone, 5, axis=0)).all()


def test_nested_vmaps_and_the_named_routes_agree():
    stack = normal(4, 2, 3)
    by_power = jax.vmap(jax.vmap(hf.spectral_power, (0, None)), (None, 0))(stack, POWERS)
    assert distance(by_power, np.stack([reference(stack, power) for power in POWERS])) < 1e-13
    for method in ("svd", "jacobi"):
        assert distance(hf.spectral_power(stack, 0.2, method=method), reference(stack, 0.2)) < 1e-14


@pytest.mark.parametrize(
    "matrix, power, options, message",
    [
        (np.ones(3), 0, {}, r"at least 2 axes.*\(3,\)"),
        (np.full((2, 2), np.nan), 0, {}, "matrix must be finite"),
        (np.eye(2), np.inf, {}, "power must be finite"),
        (np.eye(2), [0, 1], {}, "one value for each matrix"),
        (np.eye(2) * 1j, 0, {}, "must be real"),
        (np.eye(2), 0, {"method": "newton"}, "method must be one of 'accurate'"),
        (np.eye(9), 0, {"method": "jacobi"}, "sides of at most 8 and 64"),
        (np.eye(2), 1.5, {"method": "polynomial"}, r"power in \[0, 1\]"),
        (np.eye(2), 0, {"method": "polynomial", "tolerance": 0.1}, "fixed rank tolerance"),
        (np.eye(2), 0, {"tolerance": 1.0}, "below 1"),
        (np.eye(2), 0, {"tolerance": np.nan}, "tolerance must be finite"),
    ],
)
def test_bad_input_is_named(matrix, power, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hf.spectral_power(matrix, power, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [32, 260])  # The larger Gram matrix is formed in strips.
def test_the_default_route_in_float32_beats_the_svd_also_in_a_batch_of_runs(rows):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, rows)))[0] for n in (rows, 3 * rows))
    matrix = (left * np.geomspace(1, 1e-4, rows) @ right.T).astype("f4")
    left, _, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
    polar = (3 * rows) ** 0.5 * left @ right
    with jax.enable_x64(False):
        default, svd = (hf.spectral_power(matrix, 0.0, method=name) for name in ("accurate", "svd"))
        models = {"W": np.zeros((2, *matrix.shape), "f4")}
        loss = lambda model: (model["W"] * matrix).sum()
        stepped = hf.train_ensemble(models, loss, hf.muon(1.0), 1).model["W"][1]
        stacked = jax.vmap(lambda stack: hf.spectral_power(stack, 0.0))(
            np.tile(matrix, (2, 2, 1, 1))
        )[1, 1]
    *errors, of_svd = (
        np.linalg.norm(np.asarray(x) - polar) for x in (default, -stepped, stacked, svd)
    )
    assert max(errors) < of_svd / 2
