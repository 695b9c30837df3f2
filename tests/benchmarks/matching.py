"""How well `hf.task.matched` holds on other seeds: `python -m tests.benchmarks.matching`.

Each optimizer is matched from width 32 to 512 on the digits. The table gives the change of the
outputs at width 512 over that at width 32, as the least and greatest ratio over steps 1 to 20.
"""

import functools

import equinox as eqx
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import hierflow as hf
from hierflow.dynamics.factories import at_rate

OPTIMIZERS = {
    "SGD": (optax.sgd, (0.03, 0.3)),
    "Adam": (optax.adam, (0.001, 0.01)),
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


def changes(task, factory, rate):
    """The root mean square change of the outputs since the start, and in each single step."""
    optimizer, key = at_rate(factory, rate), jax.random.key(1)
    run = hf.evolve(task, optimizer, 20, key=key, method=hf.Simulate(4), observables={"f": outputs})
    values = run.runs["f"]
    moves = values[:, 1:] - values[:, :1], np.diff(values, axis=1)
    return np.sqrt(np.mean(np.square(moves), axis=(1, 3, 4)))


if __name__ == "__main__":
    base, wide = task_of(32), task_of(512)
    for name, (factory, rates) in OPTIMIZERS.items():
        matched = hf.task.matched(factory, base=base, task=wide, key=jax.random.key(0))
        for rate in rates:
            for kind, own in (("as it is", factory), ("matched", matched)):
                total, single = changes(wide, own, rate) / changes(base, factory, rate)
                print(
                    f"{name} at {rate}, {kind}: since the start {total.min():.2f} to "
                    f"{total.max():.2f}, single steps {single.min():.2f} to {single.max():.2f}",
                    flush=True,
                )
