"""The reused-batch solver against published values, closed forms and its literal equations."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow._core.gaussian import sobol_normals
from tests.dmft.helpers import (
    CURVES,
    KEY,
    START,
    Closure,
    assert_within_errors,
    committee,
    descent,
    muon_on_rows,
    regression,
)


class TwoRectifiers(eqx.Module):
    W: jax.Array

    def __call__(self, x):
        first, second = jax.nn.relu(self.W @ x)
        return (first - second) / 2**0.5


def test_published_relu_overlaps():
    # Means of 32 runs at d = 5000, after steps 1 to 6, from Dandi, Troiani, Arnaboldi, Pesce,
    # Zdeborova and Krzakala (2024), arXiv:2402.03220.
    published = [
        [[0.0757, -0.0626], [-0.0757, 0.0629]],
        [[0.1238, -0.1018], [-0.1239, 0.1022]],
        [[0.1562, -0.1276], [-0.1564, 0.1280]],
        [[0.1800, -0.1461], [-0.1802, 0.1464]],
        [[0.1989, -0.1604], [-0.1990, 0.1609]],
        [[0.2147, -0.1722], [-0.2146, 0.1729]],
    ]

    teacher = hf.Teacher(lambda z: jnp.tanh(z[0] + z[1] ** 3 - 3 * z[1]), k=2)
    model = TwoRectifiers(jnp.eye(2, 50, 2))
    task = hf.Task(model, teacher, hf.Gaussian(150), first_layer=lambda m: m.W)
    theory = hf.evolve(task, optax.sgd(0.6), 6, key=KEY, method=Closure(30_000, test_samples=16))
    assert theory.status and theory.evidence == hf.Evidence.CONJECTURE
    np.testing.assert_allclose(theory.overlap.mean[1:], published, atol=0.005)
    # E[dg/dh] has a delta function at each kink: E[(f - y) delta(h_i)] / sqrt(2) = -1 / (4 pi).
    hessian = np.array([[1 / 4 - 1 / (4 * np.pi), -1 / 8], [-1 / 8, 1 / 4 - 1 / (4 * np.pi)]])
    np.testing.assert_allclose(theory.kernels.gradient_response[0, 0], hessian, atol=0.02)


def solve_linear(ratio, *numbers):
    """It starts at M = 0.3 and Q = 0.5. Its 63 coordinates outnumber the 50 columns."""
    task = regression(hf.Gaussian(round(50 * ratio), noise=0.4), start=(0.3, 0.41**0.5))
    solves = 32 if ratio == 100 else 8  # There, what is left outside the teacher is small.
    return hf.evolve(task, descent(*numbers), 60, key=KEY, method=Closure(1200, solves))


def marchenko_pastur(ratio):
    """Nodes and weights that are exact for polynomials, from the law's Jacobi matrix."""
    off = np.full(79, ratio**-0.5)
    values, vectors = np.linalg.eigh(
        np.diag([1.0] + [1 + 1 / ratio] * 79) + np.diag(off, 1) + np.diag(off, -1)
    )
    return np.maximum(values, 0), vectors[0] ** 2


# At ratio 16 the 60 steps would inflate 1 / ratio by 80% without the bias correction, and at
# ratio 100 the solver runs out of variance to add after 12 steps.
@pytest.mark.parametrize(
    "setting",
    [(0.5, 0.1, 0.0, 0.0), (16.0, 0.2, 0.0, 0.0), (100.0, 0.2, 0.0, 0.0), (2.0, 0.1, 0.6, 0.2)],
)
def test_linear_regression_follows_marchenko_pastur(setting):
    ratio, rate, momentum, decay = setting
    values, weights = marchenko_pastur(ratio)
    # In each eigendirection w is linear in its start, the teacher and the noise's projection.
    w, velocity, path = np.outer([1, 0, 0], np.ones(80)), 0, []
    for _ in range(61):
        path.append(w)
        gradient = values * (w - [[0], [1], [0]]) - np.outer([0, 0, 1], np.sqrt(values))
        velocity = momentum * velocity + gradient
        w = w - rate * (velocity + decay * w)
    path, sources = np.array(path), np.array([[0.5, 0.3, 0], [0.3, 1, 0], [0, 0, 0.16 / ratio]])
    correlation = np.einsum("tai,ab,sbi,i->ts", path, sources, path, weights)
    overlap = np.einsum("tai,a,i->t", path, sources[1], weights)

    theory = solve_linear(*setting)
    kernels = jax.tree.map(lambda kernel: np.asarray(kernel)[..., 0, 0], theory.kernels)
    assert theory.status
    assert_within_errors(*(part[:, 0, 0] for part in theory.overlap), overlap, 1e-3)
    assert_within_errors(kernels.correlation, kernels.correlation_error, correlation, 1e-3)
    assert_within_errors(
        kernels.response[5:, 5], kernels.response_error[5:, 5], path[:-5, 0] @ weights, 2e-3
    )
    test = (np.diag(correlation) - 2 * overlap + 1 + 0.16) / 2
    assert_within_errors(*theory.test_loss, test, 5e-4)
    outside = (theory.gram.mean - theory.overlap.mean**2)[-1, 0, 0]
    assert outside == pytest.approx(correlation[-1, -1] - overlap[-1] ** 2, rel=0.1)


def test_a_long_muon_run_does_not_depend_on_the_precision():
    """Muon's oscillation puts each gradient in the span of its past, which strains Gram-Schmidt."""

    def solve(dtype):
        task = committee(100, hf.Gaussian(800), dtype=dtype)
        optimizer = muon_on_rows(0.05, 0.0, 100, dtype)
        return hf.evolve(task, optimizer, 60, key=KEY, method=Closure(3000, 2))

    single, double = solve(np.float32), solve(np.float64)
    for name in CURVES:
        assert getattr(single, name).mean.dtype == np.float32
        assert getattr(double, name).mean.dtype == np.float64
    np.testing.assert_allclose(single.gram.mean, double.gram.mean, atol=1e-4)
    np.testing.assert_allclose(single.test_loss.mean, double.test_loss.mean, rtol=2e-3)
    early = np.s_[:5, :5]
    np.testing.assert_allclose(
        single.kernels.response[early], double.kernels.response[early], atol=2e-3
    )


def test_divergence_is_reported_with_its_step():
    theory = solve_linear(2.0, 1e9)
    step = int(theory.status.step)
    assert theory.status.name == "diverged" and 0 < step < 60
    assert np.isfinite(theory.test_loss.mean[:step]).all()
    assert not np.isfinite(theory.test_loss.mean[step:]).any()


def literal_equations(ratio, rate, power, steps, samples=2**15):
    """The closure as it is written, with pathwise responses, for the smooth committee."""
    size = 2 * (steps + 1)
    M0, Q0 = START[:, :2], START @ START.T
    at = lambda t: slice(2 * t, 2 * t + 2)
    # w is stored as coefficients on (w*, w_0, u_0, u_1, ...), whose covariance is `sources`.
    sources = np.zeros((4 + size, 4 + size))
    sources[:4, :4] = np.block([[np.eye(2), M0.T], [M0, Q0]])
    teacher, w = (
        np.eye(2, 4 + size),
        np.eye(size + 2, 4 + size, 2) * (np.arange(size + 2) < 2)[:, None],
    )
    white, g = sobol_normals(2 + size, samples), np.zeros((samples, size))
    # The derivatives of each g in z and in every omega.
    slopes, z = np.zeros((samples, size, 2 + size)), white[:, :2]
    for t in range(steps + 1):
        rows = np.vstack([teacher, w[: 2 * t + 2]])
        omega = white[:, : len(rows)] @ np.linalg.cholesky(rows @ sources @ rows.T)[-2:].T
        memory = w[at(t), 4:] / ratio
        h = omega + g @ memory.T
        unit, aim = np.tanh(h), np.tanh(z * [1, 2])
        miss = (unit @ [1, 0.7] - aim @ [1, 0.5])[:, None]
        first = [1, 0.7] * (1 - unit**2)
        g[:, at(t)] = miss * first
        T = first[:, :, None] * first[:, None] - (2 * miss * unit * first)[:, :, None] * np.eye(2)
        slopes[:, at(t)] = T @ (np.eye(2, 2 + size, 2 + 2 * t) + memory @ slopes)
        slopes[:, at(t), :2] -= first[:, :, None] * (1 - aim**2)[:, None]
        sources[4:, 4:] = g.T @ g / (samples * ratio)
        gamma = slopes[:, at(t)].mean(0) @ np.vstack([teacher, w[:size]])
        gamma += np.eye(2, 4 + size, 4 + 2 * t)
        values, vectors = np.linalg.eigh(gamma @ sources @ gamma.T)
        P = vectors * values ** ((power - 1) / 2) @ vectors.T / np.mean(values**power) ** 0.5
        w[at(t + 1)] = w[at(t)] - rate * P @ gamma
    kernels = {
        "correlation": w[:size] @ sources @ w[:size].T,
        "memory": w[:size, 4:] / ratio,
        "gradient_response": slopes.mean(0)[:, 2:],
        "noise_covariance": sources[4:, 4:],
    }
    return {name: k.reshape(steps + 1, 2, -1, 2).swapaxes(1, 2) for name, k in kernels.items()}


@functools.cache
def solve_committee(power, mesh=None):
    """The solve has 12 coordinates, and Muon's rate depends on the 10 columns."""
    task, optimizer = committee(10, hf.Gaussian(20)), muon_on_rows(0.2, power, 10)
    return hf.evolve(task, optimizer, 4, key=KEY, method=Closure(8191, 8), mesh=mesh)


@pytest.mark.parametrize("power", [0.0, 1 / 3])
def test_kernels_solve_the_literal_equations(power):
    kernels = solve_committee(power).kernels
    for name, expected in literal_equations(2.0, 0.2, power, steps=4).items():
        error = getattr(kernels, f"{name}_error")
        assert_within_errors(
            getattr(kernels, name), error, expected, 0.015 * np.abs(expected).max()
        )


def test_the_figure_of_the_kernels_hides_what_would_precede_its_cause():
    found = solve_committee(0.0).kernels
    assert found.layers == (("W", 2),)
    figure = hf.plot.kernels(found, found, quantities=["correlation", "memory"])
    theory, _, memory = (axis.images[0].get_array() for axis in figure.axes[:3])
    np.testing.assert_allclose(theory, np.trace(found.correlation, 0, 2, 3) / 2)
    assert memory.mask[2, 3] and memory[3, 2] < 0


def test_four_devices_give_the_same_solution():
    one, four = solve_committee(0.0), solve_committee(0.0, hf.device_mesh())
    for left, right in zip(*(jax.tree.leaves((x.runs, x.kernels)) for x in (one, four))):
        np.testing.assert_allclose(left, right, rtol=1e-8, atol=1e-10)


def test_pages_do_not_change_products():
    from hierflow._core.paged_rows import PagedRows

    rng = np.random.default_rng(0)
    blocks, vectors, mix = rng.random((7, 2, 2**18)), rng.random((1, 2**18)), rng.random((1, 14))
    empty = PagedRows.empty(7, 2, 2**18, jnp.float64)
    assert len(empty.pages) == 3

    def advance(paged, block):
        paged = paged.append(block).append(block, where=False)
        return paged, (paged.combine(mix)[:, :3], paged.project(vectors))

    _, (combined, projected) = jax.lax.scan(advance, empty, blocks)
    for count in range(1, 8):
        matrix = (blocks * (np.arange(7) < count)[:, None, None]).reshape(14, -1)
        np.testing.assert_allclose(combined[count - 1], mix @ matrix[:, :3])
        np.testing.assert_allclose(projected[count - 1], vectors @ matrix.T)
