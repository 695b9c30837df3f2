"""Shared variables, complex weights, any optimizer, and input that must be refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.control import Probe, WeightStep
from hierflow.control.gates.selection import gate_gradient

X = np.array([[1.0, 2], [0, 1], [-1, 1]])
WEIGHTS = {"W": jnp.array([[0.3, -0.2], [0.1, 0.4]]), "b": jnp.ones(2)}


def network(model, x, tap):
    return tap("h", jnp.tanh(x @ model["W"].T + model["b"]))


def loss(model, x, tap):
    return ((network(model, x, tap) - 0.3) ** 2).mean()


def test_the_kernel_and_the_field_of_an_nnx_model_respect_its_ties_and_statistics():
    from tests.dynamics.test_kinds_of_model import TABLE, TOKENS, Tied  # It skips without NNX.

    observable = lambda model, tokens, tap: model(tokens)
    logits = lambda table: (jnp.tanh(table) @ table.T - 0.5).ravel()
    jacobian = np.reshape(jax.jit(jax.jacobian(logits))(TABLE), (16, 8))
    kernel = hf.control.ntk(Tied(), TOKENS, observable=observable).matrix
    np.testing.assert_allclose(kernel, jacobian @ jacobian.T, atol=1e-12)
    half_square = lambda *given: (observable(*given) ** 2).sum() / 2
    field = hf.control.step_field(
        Tied(), Probe(TOKENS, observable), WeightStep(half_square, TOKENS)
    )
    np.testing.assert_allclose(field.exact.ravel(), -1e-5 * kernel @ logits(TABLE), atol=1e-15)
    assert field.parameters == ("embed.embedding",) and field.gap < 1e-3


def test_a_complex_weight_counts_as_two_real_ones():
    model = {"z": jnp.array([1 + 1j, 2j])}
    output = lambda m, x, tap: tap("h", (x + 1j * x[:, ::-1]) * m["z"]).sum(1).real
    np.testing.assert_allclose(hf.control.ntk(model, X, observable=output).matrix, 2 * X @ X.T)
    total = lambda *given: output(*given).sum()
    gates = hf.control.select_gates(model, total, X)
    found = hf.control.diagnose_step(model, Probe(X, output), WeightStep(total, X), gates)
    np.testing.assert_allclose(found.target.exact, -2e-5 * (X @ X.T).sum(1))
    np.testing.assert_allclose(found.metric, (X**2).sum(1).mean() * np.array([2, 4]))
    assert hf.control.fingerprint(model) != hf.control.fingerprint({"z": model["z"].conj()})


def test_an_optimizer_that_needs_the_loss_takes_the_step_that_it_takes_in_train():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=True)
    plain = lambda site, hidden: hidden
    stepped = hf.train(WEIGHTS, lambda m: loss(m, X, plain), sam, 1).model
    field = hf.control.step_field(WEIGHTS, Probe(X, network), WeightStep(loss, X, sam, eta=1))
    np.testing.assert_allclose(field.baseline + field.measured, network(stepped, X, plain))
    gates = hf.control.select_gates(WEIGHTS, loss, X, box=1.0)
    fit = hf.control.fit_gates(WEIGHTS, loss, X, gates, sam, steps=2)
    run = hf.train(jnp.zeros(2), lambda s: loss(WEIGHTS, X, lambda _, h: h * jnp.exp(s)), sam, 2)
    np.testing.assert_allclose(fit.controller.values, run.model)


def test_gate_gradients_ask_for_full_precision():
    gates = hf.control.select_gates(WEIGHTS, loss, X)
    text = jax.jit(lambda m: gate_gradient(gates, loss, m, X)).lower(WEIGHTS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_submodule_called_value_is_a_site_of_its_own():
    attention = hf.language.toy_model(jax.random.key(0)).decoder
    sites = hf.control.list_submodules(attention, np.arange(4))
    assert sites["blocks.0.attention"].calls == sites["blocks.0.attention.value"].calls == 1


def test_a_mistyped_site_and_an_empty_batch_are_refused():
    net = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    model = hf.control.attach(net, X[0], ["layers.1:input"])
    with pytest.raises(ValueError, match="never reaches site 'layer.0'"):
        model(X[0], hf.Controller(["layers.1:input", "layer.0"], [0, 0]))
    gates = hf.Controller(["h"], [0])
    for call in (
        lambda: hf.control.select_gates(WEIGHTS, loss, X[:0], gates=1),
        lambda: hf.control.saliency(WEIGHTS, loss, iter([X, X[:0]])),
        lambda: hf.control.ntk(WEIGHTS, X[:0], observable=network),
        lambda: hf.control.fit_gates(WEIGHTS, loss, iter([X[:0]]), gates, optax.sgd(1), steps=1),
    ):
        with pytest.raises(ValueError, match="The batch is empty"):
            call()


def test_a_custom_vjp_gives_the_numbers_of_the_plain_function():
    custom = jax.custom_vjp(lambda h: jnp.tanh(h))
    custom.defvjp(lambda h: (jnp.tanh(h), h), lambda h, slope: (slope / jnp.cosh(h) ** 2,))
    weights, gates = {"w": jnp.array([[1.0, -0.5], [0.3, 0.8]])}, hf.Controller(["h"], [1], [0.03])

    def numbers(activation):
        def observable(weights, x, tap):
            return activation(tap("h", x @ weights["w"]))

        step = WeightStep(lambda *given: observable(*given).sum(), X, etas=[])
        found = hf.control.diagnose_step(weights, Probe(X, observable), step, gates)
        kernel = hf.control.ntk(weights, X, observable=observable).matrix
        ray = hf.control.secant(weights, observable, X, gates)
        return found.target.exact, found.range_residual, kernel, ray.errors

    for ours, plain in zip(numbers(custom), numbers(jnp.tanh)):
        np.testing.assert_allclose(ours, plain, rtol=1e-8)


def test_a_batch_is_converted_and_checked_like_any_data():
    clean = hf.control.saliency(WEIGHTS, loss, X)["h"]
    np.testing.assert_array_equal(hf.control.saliency(WEIGHTS, loss, X.astype(">f8"))["h"], clean)
    with pytest.raises(ValueError, match="has masked entries"):
        hf.control.saliency(WEIGHTS, loss, np.ma.masked_less(X, 0))
