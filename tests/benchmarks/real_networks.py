"""`evolve` on real networks, beside a jitted step in a Python loop, in float32.

Run `python -m tests.benchmarks.real_networks warm|first|torch`, under `taskset -c 0` for one core.
Both sides take the same number of Adam steps on batches of one data set, and their calls alternate.
"""

import subprocess
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

ADAM, BATCH, SIZE = optax.adam(1e-3), 64, 2048
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def convnet(key):
    keys, pool, relu = jax.random.split(key, 3), eqx.nn.MaxPool2d(2, 2), eqx.nn.Lambda(jax.nn.relu)
    layers = [eqx.nn.Conv2d(1, 16, 3, padding=1, key=keys[0]), relu, pool]
    layers += [eqx.nn.Conv2d(16, 32, 3, padding=1, key=keys[1]), relu, pool]
    return eqx.nn.Sequential(
        [*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(1568, 10, key=keys[2])]
    )


class Transformer(eqx.Module):
    blocks: list

    def __init__(self, key):
        self.blocks = [
            (eqx.nn.MultiheadAttention(4, 64, key=one), eqx.nn.MLP(64, 64, 256, 1, key=other))
            for one, other in jax.random.split(key, (2, 2))
        ]

    def __call__(self, x):
        for attention, mlp in self.blocks:
            x += attention(*[jax.nn.standardize(x)] * 3)
            x += jax.vmap(mlp)(jax.nn.standardize(x))
        return x.mean(0)[:10]


class Recurrent(eqx.Module):
    cell: eqx.nn.GRUCell

    def __init__(self, key):
        self.cell = eqx.nn.GRUCell(28, 64, key=key)

    def __call__(self, x):
        return jax.lax.scan(lambda h, row: (self.cell(row, h), None), jnp.zeros(64), x)[0][:10]


# The model, the shape of an input, the steps and the runs.
CASES = {
    "ConvNet": (convnet, (1, 28, 28), 100, 1),
    "Transformer": (Transformer, (32, 64), 100, 1),
    "GRU": (Recurrent, (28, 28), 300, 1),
    "MLP": (lambda key: eqx.nn.MLP(64, 10, 32, 1, key=key), (64,), 200, 8),
}


def arrays(shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal((SIZE, *shape), "f4"), rng.integers(10, size=SIZE, dtype="i4")


def ours(draw, shape, steps, runs):
    key, data = jax.random.key(0), hf.Dataset(*arrays(shape), batch_size=BATCH)
    task = hf.Task(draw(key), data=data, loss=cross_entropy, init=draw)
    return lambda: hf.evolve(task, ADAM, steps, key=key, method=hf.Simulate(runs)).train_loss.mean


def plain(draw, shape, steps, runs):
    (x, y), rng = arrays(shape), np.random.default_rng(0)
    rest = eqx.filter(draw(jax.random.key(0)), eqx.is_array, inverse=True)

    @jax.jit
    def step(parameters, state, x, y):
        loss = lambda p: cross_entropy(jax.vmap(eqx.combine(p, rest))(x), y).mean()
        value, gradient = jax.value_and_grad(loss)(parameters)
        update, state = ADAM.update(gradient, state)
        return optax.apply_updates(parameters, update), state, value

    def train():
        losses = []
        for run in range(runs):
            parameters = eqx.filter(draw(jax.random.key(run)), eqx.is_array)
            state = ADAM.init(parameters)
            for rows in rng.integers(SIZE, size=(steps, BATCH)):
                parameters, state, loss = step(parameters, state, x[rows], y[rows])
                losses.append(loss)
        return losses

    return train


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def report(name, own, theirs):
    print(f"{name}: {own:.3f} s against {theirs:.3f} s, {own / theirs:.2f}x", flush=True)


def warm(*names):
    for name in names or CASES:
        calls = ours(*CASES[name]), plain(*CASES[name])
        times = [[seconds(call) for call in calls] for _ in range(4)]
        report(name, *np.min(times[1:], axis=0))


def first():
    """From the arrays to the curves, in a new process. Imports are not timed."""
    command = [sys.executable, "-m", "tests.benchmarks.real_networks", "once"]
    times = [
        [float(subprocess.check_output([*command, side])) for side in ("ours", "plain")]
        for _ in range(3)
    ]
    report("The MLP's first call", *np.min(times, axis=0))


def once(side):
    _ = hf.evolve, jax.devices()
    print(seconds(lambda: globals()[side](*CASES["MLP"])()))


def torch():
    import torch
    from torch import nn

    (x, y), steps = map(torch.tensor, arrays((1, 28, 28))), CASES["ConvNet"][2]
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1568, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def train():
        for rows in torch.randint(SIZE, (steps, BATCH)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows].long()).backward()
            optimizer.step()

    calls = ours(*CASES["ConvNet"]), train
    report("ConvNet and PyTorch", *np.min([[seconds(c) for c in calls] for _ in range(3)], axis=0))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
