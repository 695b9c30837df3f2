"""What `StabilityMargin` and `Sharpness` cost, in full-batch training steps, in float32.

python -m tests.benchmarks.stability [OPTIMIZER ...]

The network has two tanh layers of width 64, on all 1,297 training digits. Each observable is timed
warm, at the point that 300 steps reach, against those steps.
"""

import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import hierflow as hf
from hierflow._core.parameters import split_parameters
from hierflow._core.stepping import Slope, Stepper, TrainingPoint

STEPS = 300
OPTIMIZERS = {
    "descent": optax.sgd(0.3),
    "Adam": optax.adam(0.01),
    "Muon": hf.muon(0.002, momentum=0.9),
}


def seconds(function, *arguments):
    """The result, and the least time of three warm calls."""
    result, times = jax.block_until_ready(function(*arguments)), []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return result, min(times)


def compare(name, data):
    model = eqx.nn.MLP(64, 10, 64, 2, activation=jnp.tanh, key=jax.random.key(0))
    (parameters, rebuild), stepper = split_parameters(model), Stepper(OPTIMIZERS[name])

    def loss(parameters, data):
        errors = jax.vmap(rebuild(parameters))(data.x) - jax.nn.one_hot(data.y, 10)
        return jnp.mean(jnp.sum(errors**2, axis=1)) / 2

    @eqx.filter_jit
    def train(parameters, data):
        def step(carry, _):
            update, state = stepper.update(Slope(*jax.value_and_grad(loss)(carry[0], data)), *carry)
            return (optax.apply_updates(carry[0], update), state), None

        return jax.lax.scan(step, (parameters, stepper.init(parameters)), length=STEPS)[0]

    @eqx.filter_jit
    def observe(observable, parameters, state, data):
        point = TrainingPoint(parameters, rebuild, lambda at: loss(at, data), stepper, state)
        return observable(None, point=point)

    end, training = seconds(train, parameters, data)
    for observable in (hf.spectra.StabilityMargin(), hf.spectra.Sharpness()):
        value, cost = seconds(observe, observable, *end, data)
        kind = type(observable).__name__
        print(f"{name}: {kind} {value:.3f} costs {cost / training * STEPS:.0f} steps", flush=True)


if __name__ == "__main__":
    digits = hf.runner.load_data()
    for each in sys.argv[1:] or OPTIMIZERS:
        compare(each, digits)
