"""The closures under `jit`, `vmap` and `grad`, and their lowering for accelerators."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dmft import ClosureFlow
from tests.dmft.helpers import KEY, Closure, committee, regression

SIZES = {"samples": 256, "solves": 2, "test_samples": 64}


@pytest.mark.parametrize("reuse", [True, False])
def test_the_gradient_of_the_final_test_loss_in_the_rate_matches_a_difference(reuse):
    task, method = committee(16, hf.Gaussian(32, reuse)), Closure(**SIZES, kernels=False)

    @jax.jit
    @jax.value_and_grad
    def final_loss(rate):
        optimizer = hf.muon(rate / 4, 1 / 3, momentum=0.5, method="svd")
        return hf.evolve(task, optimizer, 4, key=KEY, method=method).test_loss.mean[-1]

    secant = (final_loss(0.1 + 1e-5)[0] - final_loss(0.1 - 1e-5)[0]) / 2e-5
    assert abs(secant) > 0.05
    np.testing.assert_allclose(final_loss(0.1)[1], secant, rtol=1e-5)


def test_the_gradient_through_the_flow_is_that_of_its_closed_form():
    task = regression(hf.Gaussian(25, reuse=False))
    method = ClosureFlow(solves=1, tolerance=1e-7, max_steps=16, test_samples=16)

    def final_loss(rate):
        run = hf.evolve(task, optax.sgd(rate), 4, key=KEY, method=method, stride=4)
        return run.train_loss.mean[-1]

    # The loss is 0.325 exp((-2 eta + 2 eta^2) t).
    expected = 0.325 * np.exp(-0.72) * 4 * (-2 + 0.4)
    np.testing.assert_allclose(jax.jit(jax.grad(final_loss))(0.1), expected, rtol=1e-5)


def test_a_traced_optimizer_that_does_not_close_gives_nan_and_a_status():
    task = regression(hf.Gaussian(25, reuse=False))

    def solve(bound):
        optimizer = optax.chain(optax.clip(bound), optax.sgd(0.1))
        run = hf.evolve(task, optimizer, 2, key=KEY, method=Closure(solves=1, test_samples=16))
        return run.train_loss.mean[-1], run.status

    losses, statuses = jax.vmap(solve)(jnp.array([jnp.inf, 0.1]))
    assert statuses.name.tolist() == ["ok", "no_closure"] and np.isnan(losses[1])
    np.testing.assert_allclose(losses[0], 0.65 / 2 * 0.83**2)


def test_every_solver_lowers_for_accelerators_in_float32():
    with jax.enable_x64(False):
        reused, fresh = (regression(hf.Gaussian(100, reuse, noise=0.1)) for reuse in (True, False))

        def everything(key, rate):
            def solve(task, method):
                return hf.evolve(task, hf.muon(rate), 2, key=key, method=method)

            return (
                solve(reused, Closure(**SIZES)).kernels.response,
                solve(fresh, Closure(**SIZES)).gram.mean,
                solve(fresh, ClosureFlow(**SIZES, max_steps=8)).gram.mean,
                hf.dmft.frozen_features([1, 0.5], samples=4, learning_rate=rate, steps=2).test_loss,
            )

        export = jax.export.export(jax.jit(everything), platforms=("cuda", "tpu"))
        exported = export(KEY, jnp.float32(0.1))
    assert {aval.dtype for aval in exported.out_avals} == {np.dtype("float32")}
    assert "callback" not in exported.mlir_module()
