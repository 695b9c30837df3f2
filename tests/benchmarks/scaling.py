"""The speed of `Moments`: `python tests/benchmarks/scaling.py`, on a quiet machine.

The targets are a billion steps at a size of a million in under three seconds, and at a size of
1,000 and a million steps at least 300 times the speed of eight plain runs. Those are timed on
`--steps` steps and scaled up, since each costs the same. All times are warm, and include tracing.
"""

import argparse
import itertools
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import hierflow as hf

KEY, ALPHA, BETA, RATE = jax.random.key(0), 0.7, 0.7, 0.1


def seconds(call):
    """The least of three timings, after a first call that compiles; and the result."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times[1:]), result


def predicted(size, steps, alpha=ALPHA, beta=BETA):
    model = jax.tree.map(jnp.zeros_like, eqx.nn.Linear(size, "scalar", use_bias=False, key=KEY))
    task = hf.Task(model, data=hf.task.RandomFeatures(size, alpha, beta))
    method = hf.dmft.Moments()
    return hf.evolve(task, optax.sgd(RATE), steps, key=KEY, method=method, stride="log")


def plain_runs(size, steps):
    """The last loss of eight runs in plain JAX, each with features of its own."""
    index = jnp.arange(1.0, 4 * size + 1)
    scales, label = index**-ALPHA, index**-BETA

    def run(key):
        features = jax.random.normal(key, (4 * size, size)) / size**0.5

        def step(t, weights):
            latent = scales * jax.random.normal(jax.random.fold_in(key, t), (4 * size,))
            x = latent @ features
            return weights - RATE * (x @ weights - latent @ label) * x

        weights = jax.lax.fori_loop(0, steps, step, jnp.zeros(size))
        return jnp.sum((scales * (features @ weights - label)) ** 2) / 2

    return jax.jit(lambda: jax.lax.map(run, jax.random.split(KEY, 8)))


def exponents():
    """Descent's frontiers beside its laws, from five doubling sizes."""
    laws = {(0.75, 0.25): (0.4, 0.4), (1.25, 0.75): (0.75, 0.375), (1.0, 2.0): (0.75, 0.5)}
    for (phase, (loss, size)), first in itertools.product(laws.items(), (100, 10_000)):
        sizes = [first * 2**doubling for doubling in range(5)]
        found = hf.task.Frontier.of({d: predicted(d, 2 * 10**9, *phase) for d in sizes})
        print(f"{phase} from {first:,}, against {loss} and {size}: {found.summary}", flush=True)
        assert found.loss_exponent.side(loss) == found.size_exponent.side(size) == 0
        assert first == 100 or abs(found.loss_exponent.value - loss) < 0.015


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--exponents", action="store_true", help=exponents.__doc__)
    arguments = parser.parse_args()
    if arguments.exponents:
        sys.exit(exponents())
    steps = arguments.steps
    print(f"Size 1,000,000 and 1e9 steps: {seconds(lambda: predicted(10**6, 10**9))[0]:.2f} s")
    theory = seconds(lambda: predicted(1000, 10**6))[0]
    plain, losses = seconds(plain_runs(1000, steps))
    plain *= 10**6 / steps
    print(f"Size 1,000 and 1e6 steps: {theory:.2f} s; eight plain runs, scaled up: {plain:,.0f} s")
    print(f"Ratio: {plain / theory:,.0f}")
    computed = predicted(1000, steps).test_loss.mean[-1]
    print(f"At step {steps:,}: {computed:.3g} computed, {hf.Estimate.of(losses):.3g} simulated")
