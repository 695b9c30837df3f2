import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf
from hierflow.control.duality.step import take
from hierflow.control.gates.weights import Weights


def test_an_optimizer_reads_the_present_value_of_a_variable():
    scale, model = [1.0], {"w": jnp.array([1.0, 2.0])}
    optimizer = optax.stateless(lambda gradient, _: {"w": -scale[0] * gradient["w"]})
    step = hf.control.WeightStep(lambda m, x, tap: jnp.sum(x @ m["w"]), jnp.eye(2), optimizer)
    for scale[0] in (1.0, 3.0):
        update = take(step, Weights(model), hf.control.Controller([], []))
        np.testing.assert_allclose(update.direction["w"], [-scale[0]] * 2)
