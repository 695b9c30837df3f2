"""`evolve` under `jit`, `vmap` and `grad`, and its programs on accelerators."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from tests.task.plain import make_task

KEY = jax.random.key(0)
LINE = eqx.nn.Linear(6, "scalar", use_bias=False, key=KEY)


def final_loss(task, method, factory=optax.adam):
    def of_rate(rate):
        run = hf.evolve(task, factory(rate), 4, key=KEY, method=method, stride=3)
        return run.test_loss.mean[-1]

    return of_rate


@pytest.mark.parametrize(
    "task, method",
    [
        (make_task(8, 20, reuse=False), hf.Simulate(2, matrix="lazy", test_samples=64)),
        (make_task(8, 20), hf.Limit(3, 2, probes=0, matrix="dense", test_samples=64)),
        (hf.Task(LINE, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(None)), hf.Simulate(1)),
    ],
    ids=["lazy fresh", "limit", "population"],
)
def test_the_derivative_in_the_rate_matches_a_finite_difference(task, method):
    both = jax.jit(jax.vmap(jax.value_and_grad(final_loss(task, method))))
    values, slopes = jax.device_get(both(0.05 + 1e-6 * jnp.array([-1, 0, 1])))
    assert slopes[1] == pytest.approx((values[2] - values[0]) / 2e-6, rel=1e-5)


def test_a_traced_curve_is_the_plain_one_and_a_lazy_history_has_no_derivative():
    loss = final_loss(make_task(8, 20), hf.Simulate(2, matrix="lazy", test_samples=64))
    assert float(jax.jit(loss)(0.05)) == pytest.approx(loss(0.05), rel=1e-9)
    with pytest.raises(ValueError, match='matrix="dense"'):
        jax.eval_shape(jax.grad(loss), 0.05)


def test_curvature_on_the_population_holds_outside_the_span_of_the_weights():
    def hessian(model, point):
        return jax.hessian(point.loss)(point.parameters).weight.weight[0, :, 0]

    task = hf.Task(
        LINE, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(None, variances=np.arange(6.0))
    )
    run = hf.evolve(task, optax.sgd(0.1), 0, key=KEY, observables={"hessian": hessian})
    np.testing.assert_allclose(run.runs["hessian"][0, 0], np.diag(np.arange(6.0)), atol=1e-12)


@pytest.mark.parametrize("method", [hf.Simulate(2, matrix="lazy"), hf.Limit(3, 2, probes=0)])
def test_the_methods_lower_for_cuda_and_tpu(method):
    with jax.enable_x64(False):
        loss = jax.jit(final_loss(make_task(8, 20), method, hf.muon))
        exported = jax.export.export(loss, platforms=["cuda", "tpu"])(jnp.float32(0.05))
    assert exported.platforms == ("cuda", "tpu") and "callback" not in exported.mlir_module()


def test_a_limit_with_kinks_has_no_derivative():
    model = eqx.nn.MLP(8, "scalar", 2, 1, key=KEY)
    task = hf.Task(model, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(None))
    with pytest.raises(ValueError, match="has kinks"):
        jax.eval_shape(jax.grad(final_loss(task, hf.Simulate(1))), 0.05)


def test_curvature_and_kernels_see_a_global_that_only_a_custom_derivative_reads():
    @jax.custom_vjp
    def surrogate(x):
        return x

    surrogate.defvjp(lambda x: (x, None), lambda _, slope: (factor * slope,))
    loss = lambda w: jnp.sum(surrogate(w**2)) / 2
    observable = lambda w, x, tap: surrogate(x @ w)
    start, x = jnp.ones(2), jnp.eye(2)
    for factor in (2.0, 3.0):
        np.testing.assert_allclose(hf.spectra.hessian(loss, start).as_matrix(), factor * x)
        kernel = hf.control.ntk(start, x, observable=observable)
        np.testing.assert_allclose(kernel.matrix, factor**2 * x)
        trained = hf.train(start, loss, optax.sgd(0.1), 1).model
        np.testing.assert_allclose(trained, 1 - 0.1 * factor)
