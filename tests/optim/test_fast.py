"""The approximate routes follow their documented maps, and every route lowers for accelerators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from hierflow.optim.polynomial import polynomial_power
from tests.optim.helpers import distance, normal, reference, unit_rms, with_values

POWERS = (0.0, 1 / 7, 1 / 3)
FULL_SIZE = (768, 3072)
FLOOR = np.sqrt(8 * np.finfo(np.float32).eps)


@pytest.fixture(scope="module")
def large():
    """Builds matrices of full size with the same singular vectors."""
    left, right = (np.linalg.qr(normal(side, 768).astype(np.float32))[0] for side in FULL_SIZE)
    return lambda values: left * values.astype(np.float32) @ right.T


def test_fast_is_within_two_percent_at_condition_number_1000(large):
    values = np.geomspace(1, 1e-3, 768)
    for power in POWERS:
        found = hf.spectral_power(large(values), power, method="fast")
        assert distance(found, unit_rms(large(values**power))) < 2e-2


@pytest.mark.parametrize("decay", [1, 2])
def test_fast_follows_its_floored_map_on_power_laws(large, decay):
    values = np.arange(1.0, 769) ** -decay
    for power in (0.0, 1 / 3):
        wanted = unit_rms(large(values * np.maximum(values, FLOOR) ** (power - 1)))
        assert distance(hf.spectral_power(large(values), power, method="fast"), wanted) < 1e-2


def test_refined_is_as_accurate_as_an_svd_down_to_the_floor_and_follows_the_floor_below():
    shape, refined = (300, 500), functools.partial(hf.spectral_power, method="refined")
    for seed, values in enumerate([np.geomspace(1, 1e-3, 300), 1 / np.arange(1.0, 301)]):
        matrix = with_values(values, shape, seed).astype(np.float32)
        for power in (*POWERS, -0.3, 1.0):
            assert distance(refined(matrix, power), reference(matrix, power)) < 5e-5
        # The control. Its own size is rounding, which differs between releases of JAX.
        plain, polar = hf.spectral_power(matrix, 0.0, method="gram"), reference(matrix, 0.0)
        assert distance(plain, polar) > 5 * distance(refined(matrix, 0.0), polar)
    for values in (np.arange(1.0, 301) ** -2, np.geomspace(1, 1e-6, 300), [1, 1, 0.1]):
        wanted = unit_rms(with_values(values / np.maximum(values, FLOOR), shape))
        assert distance(refined(with_values(values, shape).astype(np.float32), 0.0), wanted) < 1e-3
    assert not np.any(refined(np.zeros(shape, np.float32), 0.0))


def test_refined_takes_one_row_and_cuts_at_a_tolerance():
    refined = functools.partial(hf.spectral_power, method="refined")
    assert distance(refined(normal(1, 5), 0.0), unit_rms(normal(1, 5))) < 1e-14
    cut = refined(with_values([1, 0.5, 0.01, 0.001], (4, 9)), 0.0, tolerance=0.1)
    assert distance(cut, unit_rms(with_values([1, 1, 0, 0], (4, 9)))) < 1e-12


def test_fast_keeps_low_rank_input_low_rank(large):
    kept = np.arange(768) < 8
    found = hf.spectral_power(large(kept / np.arange(1.0, 769)), 0.0, method="fast")
    assert distance(found, unit_rms(large(kept))) < 2e-3


@pytest.mark.parametrize("method", ["fast", "refined", "polynomial"])
def test_an_orthogonal_step_has_unit_length_on_low_rank_and_graded_gradients(method):
    optimizer = hf.muon(1.0, scaling="orthogonal", method=method)
    step = jax.jit(lambda gradient: optimizer.update(gradient, optimizer.init(gradient))[0])
    noise = np.linspace(0.3, 1, 127)
    for rest in ([], [1, 1], [2e-4], 1e-5 * noise, 3e-3 * noise, np.arange(2.0, 129) ** -2):
        gradient = with_values([1, *rest], (128, 256)).astype(np.float32)
        assert np.linalg.norm(np.asarray(step(gradient), float), 2) == pytest.approx(1, abs=0.03)


def test_other_powers_get_the_norm_of_the_polar_factor_at_low_rank():
    optimizer = hf.muon(1.0, 0.5, scaling="orthogonal", method="fast")
    gradient = with_values([1, 0.3, 0.1], (128, 256)).astype(np.float32)
    step = optimizer.update(gradient, optimizer.init(gradient))[0]
    assert np.linalg.norm(step) == pytest.approx(3**0.5, rel=1e-3)


def test_fast_is_accurate_on_small_matrices_and_in_float64():
    small = with_values([1, 1e-2, 1e-4], (3, 30)).astype(np.float32)
    assert distance(hf.spectral_power(small, 0.0, method="fast"), reference(small, 0.0)) < 1e-3
    double = with_values(np.geomspace(1, 1e-4, 20), (20, 40))
    assert distance(hf.spectral_power(double, 0.0, method="fast"), reference(double, 0.0)) < 1e-7


@pytest.mark.parametrize(
    "dtype, smallest", [(jnp.float32, 4e-4), (jnp.bfloat16, 7.8e-3), (jnp.float16, 2e-3)]
)
def test_the_polynomials_stated_error_over_its_stated_range(dtype, smallest):
    """Each 2 x 2 matrix has 8-norm 1. Float64 arithmetic shows the error before rounding."""
    eps = float(jnp.finfo(dtype).eps)
    inside, below = np.geomspace(smallest, 0.999, 300), np.linspace(0, eps / 8, 20)
    values, powers = np.append(inside, below), np.linspace(0, 1, 22)
    stack = np.stack([np.diag([value, (1 - value**8) ** (1 / 8)]) for value in values])
    one = lambda matrix, power: polynomial_power(matrix, power, eps, np.float64)[0][0, 0]
    found = np.asarray(jax.jit(jax.vmap(jax.vmap(one, (0, None)), (None, 0)))(stack, powers))
    assert np.abs(found[:, :300] / inside ** powers[:, None] - 1).max() < 6e-3
    assert np.abs(found[:, 300:]).max() < 1e-2


def test_the_polynomial_with_bfloat16_products():
    shape, values = (96, 256), np.geomspace(1, 1e-3, 96)
    function = functools.partial(hf.spectral_power, method="polynomial_bfloat16")
    for power in POWERS:
        found = function(with_values(values, shape).astype(np.float32), power)
        assert found.dtype == np.float32
        assert distance(found, unit_rms(with_values(values**power, shape))) < 1e-2
    low = with_values([1, 0.3], shape)
    assert distance(function(low.astype(np.float32), 0.0), reference(low, 0.0)) < 1e-2


def test_a_traced_power_outside_the_polynomials_range_gives_nan():
    function = jax.jit(functools.partial(hf.spectral_power, method="polynomial"))
    assert np.isnan(function(np.eye(2), 1.5)).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("method", ["accurate", "fast", "refined"])
def test_muon_and_its_gradient_lower_for_accelerators(method, platform):
    params = {"large": jnp.ones((2, 40, 50), jnp.float32)}
    if method != "fast":
        params["tiny"] = jnp.ones((2, 3, 2), jnp.float32)

    def step(params, power):
        optimizer = hf.muon(0.1, power, momentum=0.9, method=method)
        updates, state = optimizer.update(params, optimizer.init(params))
        return sum(update[0, 0] for update in updates.values()), state

    with jax.enable_x64(False):
        program = jax.jit(jax.vmap(jax.grad(step, (0, 1), has_aux=True)))
        text = jax.export.export(program, platforms=[platform])(params, jnp.zeros(2)).mlir_module()
    assert "lapack" not in text and "callback" not in text
    if method == "fast":
        assert "bf16" in text and "custom_call" not in text
