import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal

import hierflow as hf
from hierflow import control
from hierflow.control import Site
from tests.control import networks
from tests.control.helpers import ridge_solve

SUPPORT, CALIBRATION = np.random.default_rng(1).normal(size=(2, 6, 3, 3, networks.WIDTH))
LABELS = np.arange(6) % networks.CLASSES
SITES = ["block:input", "block", "layer[0]", "layer[1]"]
GATES = hf.Controller(SITES, [2, 0, 1, 2], [0.04, -0.03, 0.02, 0.01])
FRAMEWORKS = {
    "equinox": (networks.equinox_model, "stack", 0),
    "nnx": (networks.nnx_model, "stack", -1),
    "linen": (networks.linen_model, "stack.dense", -1),
}


@functools.cache
def build(framework):
    make, stack, axis = FRAMEWORKS[framework]
    model, options = make()
    sites = [Site("block", where="input", axis=axis), Site("block", axis=axis)]
    sites.append(Site(stack, stacked=networks.DEPTH, name="layer"))
    return model, SUPPORT[0] if framework == "equinox" else SUPPORT, sites, options


def loss(model, batch, tap):
    logits = control.outputs(model, batch, tap)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def in_numpy(values):
    first, block, *layers = np.exp(np.eye(3)[np.asarray(GATES.channels)] * values[:, None])
    return networks.reference(CALIBRATION, block, layers, first)


@functools.cache
def ladder(framework):
    model, example, sites, options = build(framework)
    snapshot = lambda: (
        [repr(model)]
        + [
            np.asarray(leaf).tobytes()
            for leaf in jax.tree.leaves((model, options.get("state")))
            if eqx.is_inexact_array(leaf)
        ]
    )
    before = snapshot()
    attached = control.attach(model, example, sites, **options)
    step = control.WeightStep(loss, (SUPPORT, LABELS), eta=1e-3)
    result = control.diagnose_step(attached, control.Probe(CALIBRATION), step, GATES)
    assert snapshot() == before
    return result


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_same_weights_give_the_same_ladder(framework):
    result, values = ladder(framework), np.asarray(GATES.values)
    logits, sites = in_numpy(values)
    energies = [np.mean(site[..., c] ** 2) for site, c in zip(sites, GATES.channels.tolist())]
    columns = [in_numpy(values + 1e-20j * unit)[0].imag.ravel() * 1e20 for unit in np.eye(4)]
    field = np.ravel(result.target.exact)
    assert_allclose(result.target.baseline, logits)
    assert_allclose(result.metric, energies)
    assert_allclose(
        result.range_residual, ridge_solve(np.array(columns).T, field, energies, 1e-4)[1]
    )
    assert len(result.parameters) == 5  # The batch statistics are not weights.
    other = ladder("equinox")
    assert_allclose(result.target.measured, other.target.measured, atol=1e-13)
    for name in ("range_residual", "realized_residual", "clipped_residual", "clipped_fraction"):
        assert_allclose(getattr(result, name), getattr(other, name))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_sites_are_listed_and_what_cannot_be_gated_is_refused(framework):
    model, example, _, options = build(framework)
    stack = FRAMEWORKS[framework][1]
    found = control.list_submodules(model, example, **options)
    assert found["block.conv"].calls == 1 and found[stack].calls == networks.DEPTH
    assert found["block"].output[-3:] == (3, 3, 3) and "head" not in found
    for site, message in [
        ("head", "'head' is unknown or never reached"),
        (stack, f"'{stack}' is called 2 times"),
        (Site("block", axis=0, element=7), "'block' cannot be gated: its output has no element 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            control.attach(model, example, [site], **options)


def test_the_channel_axis_of_an_equinox_convolution_is_never_guessed():
    model, example, _, options = build("equinox")
    with pytest.raises(ValueError, match="Name its channel axis"):
        control.attach(model, example, ["block.conv"], **options)


def test_a_mask_and_a_shared_site_in_a_sequential_model():
    class Twice(eqx.Module):
        layer: eqx.nn.Sequential

        def __call__(self, x):
            return self.layer(self.layer(x["values"]))

    model = Twice(eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin)]))
    x = {"values": np.ones((2, 2)), "kept": np.array([True, False])}
    site = Site("layer.layers.0", mask=lambda x: x["kept"], shared=True, name=0)
    scales = np.array([[1, 2], [1, 1]])
    gated = control.attach(model, x, [site])(x, hf.Controller([0], [1], [np.log(2)]))
    assert_allclose(gated, scales * np.sin(scales * np.sin(1)))


def test_gates_do_not_leak_through_the_cache_of_linen_jit():
    class Inner(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2, name="dense", use_bias=False)(x)

    class Outer(linen.Module):
        inner: linen.Module

        def __call__(self, x):
            return self.inner(x)

    model, x = Outer(linen.jit(Inner)()), jnp.ones((1, 2))
    variables = {"params": {"inner": {"dense": {"kernel": jnp.eye(2)}}}}
    assert_array_equal(model.apply(variables, x), x)
    attached = control.attach(model, x, ["inner", "inner.dense"], state=variables)
    for value in (1.0, 2.0):
        gates = hf.Controller(["inner", "inner.dense"], [0, 1], [value, -value])
        assert_allclose(attached(x, gates), np.exp([[value, -value]]))
    assert_array_equal(model.apply(variables, x), x)
