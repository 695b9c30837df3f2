import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from flax import linen
from jax.flatten_util import ravel_pytree

import hierflow as hf
from tests.frameworks import nnx
from tests.spectra.helpers import kronecker_sum, lower, rotated

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(11, 3)), RANDOM.integers(2, size=11)
MODEL = {"first": RANDOM.normal(size=(4, 3)), "last": RANDOM.normal(size=(2, 4)), "link": jnp.tanh}


def logits(model, x):
    return model["last"] @ model["link"](model["first"] @ x)


def cross_entropy(output, label):
    return -jax.nn.log_softmax(output)[label]


def example_loss(model, example):
    return cross_entropy(logits(model, example[0]), example[1])


@pytest.fixture(scope="module")
def dense():
    arrays, rest = eqx.partition(MODEL, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(arrays)
    outputs = lambda flat: jax.vmap(lambda x: logits(eqx.combine(unravel(flat), rest), x))(X)
    mean = lambda flat: jax.vmap(cross_entropy)(outputs(flat), LABELS).mean()
    parts = lambda x: (jax.hessian(mean)(x), jax.jacfwd(outputs)(x), jax.nn.softmax(outputs(x)))
    hessian, jacobian, p = map(np.asarray, jax.jit(parts)(flat))
    middle = p[:, None] * np.eye(2) - p[:, None] * p[:, :, None]
    return hessian, np.einsum("nai,nab,nbj->ij", jacobian, middle, jacobian) / len(X)


def matrix(operator):
    return eqx.filter_jit(lambda operator: operator.as_matrix())(operator)


@pytest.mark.parametrize("devices", [1, 4])
def test_hessian_in_uneven_chunks_on_one_device_and_four(dense, devices):
    mesh = hf.device_mesh() if devices > 1 else None
    operator = hf.spectra.hessian(example_loss, MODEL, (X, LABELS), chunk_size=4, mesh=mesh)
    np.testing.assert_allclose(matrix(operator), dense[0], atol=1e-13)


def test_gauss_newton_and_residual_curvature(dense):
    for build, exact in (
        (hf.spectra.gauss_newton, dense[1]),
        (hf.spectra.residual_curvature, dense[0] - dense[1]),
    ):
        operator = build(logits, MODEL, (X, LABELS.tolist()), loss=cross_entropy)
        np.testing.assert_allclose(matrix(operator), exact, atol=1e-13)


def test_an_objective_without_data_works_in_a_lineax_solve():
    operator = hf.spectra.hessian(lambda w: (w**4).sum() / 12, np.array([1.0, 2.0, 3.0]))
    assert lx.is_symmetric(operator)
    solution = lx.linear_solve(operator, jnp.ones(3), throw=False).value
    np.testing.assert_allclose(solution, [1, 1 / 4, 1 / 9])


def test_weight_hessian_and_its_orthogonal_part():
    blocks, inputs = rotated(RANDOM.normal(size=(9, 2))), RANDOM.normal(size=(9, 5))
    operator = hf.spectra.weight_hessian(blocks, inputs, chunk_size=4)
    np.testing.assert_allclose(matrix(operator), kronecker_sum(blocks, inputs), atol=1e-13)
    signal = RANDOM.normal(size=(3, 2)) @ RANDOM.normal(size=(2, 5))
    exact = kronecker_sum(blocks, inputs @ np.linalg.svd(signal)[2][2:].T)
    found = matrix(hf.spectra.orthogonal_hessian(blocks, inputs, signal))
    np.testing.assert_allclose(np.linalg.eigvalsh(found), np.linalg.eigvalsh(exact), atol=1e-13)


def test_measurement_lowers_for_accelerators():
    def everything(weights, x):
        loss = lambda weights, x: jnp.tanh(weights @ x).sum()
        operator = hf.spectra.hessian(loss, weights, x, chunk_size=4)
        density = hf.spectra.lanczos_density(operator, key=jax.random.key(0), steps=4)
        blocks = hf.spectra.hessian_blocks(lambda _, h, z: (h @ z) ** 4, None, x, x, clip=1.0)
        return hf.spectra.eigenpairs(operator).values, density.nodes, blocks.blocks

    with jax.enable_x64(False):
        lower(everything, np.ones((20, 3), np.float32), X.astype(np.float32))


def test_every_curvature_takes_a_custom_vjp(dense):
    @jax.custom_vjp
    def link(h):
        return jnp.tanh(h)

    link.defvjp(lambda h: (link(h), h), lambda h, slope: (slope / jnp.cosh(h) ** 2,))
    model, data = MODEL | {"link": link}, (X, LABELS)
    np.testing.assert_allclose(
        matrix(hf.spectra.hessian(example_loss, model, data)), dense[0], 1e-9
    )
    terms = hf.spectra.gauss_newton, hf.spectra.residual_curvature
    parts = [matrix(term(logits, model, data, loss=cross_entropy)) for term in terms]
    np.testing.assert_allclose(parts, [dense[1], dense[0] - dense[1]], atol=1e-13)
    found = hf.spectra.hessian_blocks(lambda a, h, z: a * link(h[0]), 2.0, X[:, :1], X)
    np.testing.assert_allclose(found.mixed.ravel(), np.cosh(X[:, 0]) ** -2)


def test_no_example_is_normalised_by_itself():
    loss = lambda model, x: jnp.sum(model(x[None]) ** 2) / 2
    layer = nnx.BatchNorm(3, use_bias=False, epsilon=0.0, rngs=nnx.Rngs(0))
    layer = jax.tree.map(lambda leaf: leaf.astype(float), layer)
    with pytest.raises(ValueError, match="training mode.*model.eval"):
        hf.spectra.hessian(loss, layer, X)
    whole_batch = hf.spectra.hessian(lambda model: jnp.sum(model(X) ** 2) / 22, layer)
    np.testing.assert_allclose(matrix(whole_batch), np.eye(3), atol=1e-6)
    layer.eval()
    stored = matrix(hf.spectra.hessian(loss, layer, X))
    np.testing.assert_allclose(stored, np.diag(np.mean(X**2, axis=0)), atol=1e-6)

    def linen_loss(variables, x):
        layer = linen.BatchNorm(use_running_average=False)
        return layer.apply(variables, x[None], mutable="batch_stats")[0].sum()

    with pytest.raises(ValueError, match="use_running_average=True"):
        hf.spectra.hessian(linen_loss, {"params": {"scale": np.ones(3), "bias": np.ones(3)}}, X)
    with pytest.raises(ValueError, match="inference_mode"):
        hf.spectra.hessian(loss, eqx.nn.BatchNorm(3, "batch", mode="batch"), X)


def test_bad_input():
    with pytest.raises(ValueError, match="leading axis"):
        hf.spectra.hessian(example_loss, MODEL, (X, LABELS[:3]))
    with pytest.raises(ValueError, match="no floating array"):
        hf.spectra.hessian(example_loss, {"count": 3})
    with pytest.raises(TypeError, match="pair"):
        hf.spectra.gauss_newton(logits, MODEL, X)
    with pytest.raises(ValueError, match="labels"):
        hf.spectra.gauss_newton(logits, MODEL, (X, LABELS)).as_matrix()
    with pytest.raises(ValueError, match="nothing is orthogonal"):
        hf.spectra.orthogonal_hessian(np.ones((11, 1, 1)), X, np.eye(3))


def test_each_call_sees_the_present_value_of_a_closure():
    def loss(w):
        return scale * w @ w / 2

    def sample_loss(_, h, z):
        return loss(h)

    for scale in (1.0, 3.0, np.array(4.0), np.array(5.0)):
        assert hf.spectra.hessian(loss, np.ones(2)).mv(jnp.ones(2))[0] == scale
        assert hf.spectra.hessian_blocks(sample_loss, None, X, X).blocks[0, 0, 0] == scale


def test_an_operator_keeps_the_values_that_it_was_built_with():
    def loss(w):
        return scale * jnp.sum(w**2) / 2

    scale = 6.0
    first = hf.spectra.hessian(loss, np.ones(2))
    scale = 7.0
    assert first.mv(jnp.ones(2))[0] == 6
    scale = 6.0
    assert hf.spectra.hessian(loss, np.ones(2)).mv(jnp.ones(2))[0] == 6
    with pytest.raises(ValueError, match="got the shapes"):
        first.mv(jnp.ones(3))


def test_lanczos_sees_the_present_value_of_what_a_users_operator_reads():
    class Scaled(lx.DiagonalLinearOperator):
        def mv(self, vector):
            return scale * self.diagonal * vector

    operator = Scaled(jnp.array([1.0, 2.0]))
    for scale in (1.0, 3.0):
        assert hf.spectra.eigenpairs(operator).values == pytest.approx(2 * scale)
        nodes = hf.spectra.lanczos_density(operator, key=jax.random.key(0)).nodes
        assert nodes.max() == pytest.approx(2 * scale)
