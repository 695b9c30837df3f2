"""`Simulate` on a wide network and on a data set, beside a plain jitted `scan`, in float32.

Run `python -m tests.benchmarks.task_any_model`. Both programs are warm, take the same steps, and
evaluate the same number of test examples equally often. Their calls alternate.
"""

import logging
import resource
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

KEY, ADAM, STEPS, STRIDE, BATCH = jax.random.key(0), optax.adam(1e-3), 1000, 20, 128
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def plain(model, loss, draw, data, test):
    parameters, rest = eqx.partition(model, eqx.is_array)

    def mean_loss(parameters, x, y):
        return jax.vmap(loss)(jax.vmap(eqx.combine(parameters, rest))(x), y).mean()

    @jax.jit
    def train(parameters, data, test):
        def step(carry, key):
            value, gradient = jax.value_and_grad(mean_loss)(carry[0], *draw(key, data))
            update, state = ADAM.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], update), state), value

        def stretch(carry, keys):
            carry, values = jax.lax.scan(step, carry, keys)
            return carry, (values[0], mean_loss(carry[0], *test))

        keys = jax.random.split(KEY, (STEPS // STRIDE, STRIDE))
        return jax.lax.scan(stretch, (parameters, ADAM.init(parameters)), keys)[1][1]

    return lambda: train(parameters, data, test)


def wide():
    model, teacher = eqx.nn.MLP(64, "scalar", 512, 1, jnp.tanh, key=KEY), lambda z: jnp.tanh(z[0])

    def draw(key, _, count=BATCH):
        x = jax.random.normal(key, (count, 64))
        return x, jax.vmap(teacher)(x)

    task = hf.Task(model, hf.Teacher(teacher, k=1), hf.Gaussian(BATCH, reuse=False))
    return task, plain(model, task.loss, draw, None, draw(KEY, None, 4096))


def on_data(examples, inputs, width):
    """The baseline draws with replacement, which is the cheapest way."""
    rng = np.random.default_rng(0)
    x, y = (
        rng.standard_normal((examples + 500, inputs), "f4"),
        rng.integers(10, size=examples + 500),
    )
    data = hf.Dataset(x[500:], y[500:], (x[:500], y[:500]), batch_size=BATCH)

    def draw(key, arrays):
        rows = jax.random.randint(key, (BATCH,), 0, examples)
        return arrays[0][rows], arrays[1][rows]

    model = eqx.nn.MLP(inputs, 10, width, 2, key=KEY)
    task = hf.Task(model, data=data, loss=cross_entropy)
    return task, plain(model, cross_entropy, draw, (data.x, data.y), data.held_out)


def ratio(name, task, baseline):
    def ours():
        return hf.evolve(task, ADAM, STEPS, key=KEY, method=hf.Simulate(1), stride=STRIDE).runs

    times = []
    for call in [ours, baseline] * 5:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    own, theirs = min(times[2::2]), min(times[3::2])
    print(f"{name}: {own:.3f} s against {theirs:.3f} s, {own / theirs:.2f}x", flush=True)


def sweep(task):
    """The compilations of a sweep's loop, and the memory that the sweep adds."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log = logging.getLogger("jax")
    log.handlers, log.propagate = [handler], False
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with jax.log_compiles():
        hf.task.Tuning(20, [1e-4, 1e-3, 1e-2], key=KEY, stride=10)(task, optax.adam)
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    count = sum(message.startswith("Compiling jit(_loop)") for message in messages)
    size = task.data.x.nbytes / 2**20
    print(f"3 rates, 8 seeds, {size:.0f} MiB of data: {count} loop compiled, peak +{added:.0f} MiB")


if __name__ == "__main__":
    print(jax.devices()[0].device_kind)
    ratio("Width 512 on Gaussian data", *wide())
    ratio("MLP 64-128-128-10 on 1,300 examples", *on_data(1300, 64, 128))
    large = on_data(60_000, 784, 256)
    ratio("MLP 784-256-256-10 on 60,000 examples", *large)
    sweep(large[0])
