"""`hf.task.matched` on other seeds: `python -m tests.benchmarks.matching [NAME ...]`.

Each optimizer is matched from width 32 to 512 on the digits. The table gives the change of the
outputs at width 512 over that at width 32, as the least and greatest ratio over steps 1 to 20.
"""

import functools
import sys

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import hierflow as hf
from hierflow.dynamics.comparison.factories import at_rate
from hierflow.task.tuning.matching import unmatched

# The last rate of each is about the best at width 32, where single runs are already erratic.
OPTIMIZERS = {
    "SGD": (optax.sgd, (0.01, 0.03, 0.1, 0.3)),
    "Adam": (optax.adam, (0.001, 0.003, 0.01, 0.03)),
    "Muon": (hf.muon, (0.001, 0.003, 0.01, 0.03)),
    "SOAP": (hf.optim.soap, (0.001, 0.003, 0.01, 0.03)),
}
X, Y = load_digits(return_X_y=True)
X = (X - X.mean()) / X.std()


def task_of(width):
    draw = functools.partial(eqx.nn.MLP, 64, 10, width, 2)
    return hf.Task(
        draw(key=jax.random.key(0)),
        data=hf.Dataset(X, Y, batch_size=128),
        loss=optax.softmax_cross_entropy_with_integer_labels,
        init=lambda key: draw(key=key),
    )


def outputs(model):
    return jax.vmap(model)(X[:128])


def changes(task, factory, rate, seeds):
    """The root mean square change of the outputs since the start, after each step."""
    optimizer, key, method = at_rate(factory, rate), jax.random.key(1), hf.Simulate(seeds)
    run = hf.evolve(task, optimizer, 20, key=key, method=method, observables={"f": outputs})
    return np.sqrt(np.mean((run.runs["f"][:, 1:] - run.runs["f"][:, :1]) ** 2, axis=(0, 2, 3)))


if __name__ == "__main__":
    base, wide = task_of(32), task_of(512)
    for name in sys.argv[1:] or OPTIMIZERS:
        factory, rates = OPTIMIZERS[name]
        matched = hf.task.matched(factory, base=base, task=wide, key=jax.random.key(0))
        print(name, matched)
        for rate in rates:
            wanted, cells = changes(base, factory, rate, 32), []
            for own in (unmatched(factory, wide, rate), matched):
                ratios = changes(wide, own, rate, 4) / wanted
                cells.append(f"{ratios.min():.2f} to {ratios.max():.2f}")
            print(f"{name} at {rate}: as it is {cells[0]}, matched {cells[1]}", flush=True)
