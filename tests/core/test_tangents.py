"""Forward derivatives through custom VJPs, against plain JAX on the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hierflow._core.tangents import jvp, linearise

custom_tanh = jax.custom_vjp(lambda h: jnp.tanh(h))
custom_tanh.defvjp(lambda h: (jnp.tanh(h), h), lambda h, slope: (slope / jnp.cosh(h) ** 2,))


def network(activation):
    @jax.jit
    def outputs(weights, x):
        layer = jax.checkpoint(lambda h, w: (activation(w @ h), None))
        hidden = jax.lax.scan(layer, x, weights["w"])[0]
        return {"hidden": hidden, "label": hidden.argmax()}

    return outputs


@pytest.mark.parametrize("activation", [jnp.tanh, custom_tanh])
def test_products_are_those_of_forward_mode(activation):
    random = np.random.default_rng(0)
    point, change = (({"w": random.normal(size=(2, 3, 3))}, random.normal(size=3)) for _ in "ab")
    expected = jax.jvp(network(jnp.tanh), point, change)
    found = jvp(network(activation), point, change)
    np.testing.assert_allclose(found[0]["hidden"], expected[0]["hidden"], rtol=1e-5)
    np.testing.assert_allclose(found[1]["hidden"], expected[1]["hidden"], rtol=1e-5)

    _, push, pull = linearise(lambda x: network(activation)(point[0], x)["hidden"], point[1])
    jacobian = jax.jacfwd(lambda x: network(jnp.tanh)(point[0], x)["hidden"])(point[1])
    units = jnp.eye(3)
    np.testing.assert_allclose(jax.jit(jax.vmap(push))(units).T, jacobian, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.vmap(pull))(units), jacobian, rtol=1e-5)


def test_a_while_loop_keeps_forward_mode():
    def doubled_past_ten(x):
        return jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x)

    assert jvp(doubled_past_ten, (3.0,), (1.0,)) == (12, 4)
