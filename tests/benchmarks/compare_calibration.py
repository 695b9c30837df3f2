"""How often `hf.compare` errs at its defaults: `python -m tests.benchmarks.compare_calibration`.

A pool of real runs stands for a law. Each trial draws 4 runs for the theory and 8 for the
simulation, as `Limit()` and `Simulate()` give. Both then have one mean, so "disagree" is false. For
a false "agree", the theory is moved by the margin, in one entry or in a whole curve.
"""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf
from hierflow.task.agreement import Pair, judge

POOL, TRIALS, STEPS, MARGIN = 400, 1000, 20, 0.2
NAMES = ("train_loss", "test_loss", "overlap", "gram")
KEY = jax.random.key(0)


def pools():
    def draw(key):
        return eqx.nn.MLP(100, "scalar", 3, 1, jnp.tanh, key=key)

    teacher = hf.Teacher(lambda z: jnp.tanh(z[0] + z[1]), k=2)
    cases = {
        "Adam, 3,000 samples": (hf.Gaussian(3000), optax.adam(0.01)),
        "Adam, 300 samples": (hf.Gaussian(300), optax.adam(0.01)),
        "SGD, fresh batches of 30": (hf.Gaussian(30, reuse=False), optax.sgd(0.1)),
    }
    for name, (data, optimizer) in cases.items():
        task = hf.Task(draw(KEY), teacher, data)
        method = hf.Simulate(POOL, test_samples=1024)
        runs = hf.evolve(task, optimizer, STEPS, key=KEY, method=method, stride=2).runs
        yield name, {quantity: np.asarray(runs[quantity]) for quantity in NAMES}


def verdict(theory, real, paired, tolerance=0.02):
    curves = {name: Pair(theory[name], real[name], paired) for name in theory}
    steps = np.arange(real["test_loss"].shape[1])
    return judge(curves, steps, hf.Status.of(), margin=MARGIN, tolerance=tolerance).verdict


def trial(pool, rng, shrink, paired):
    """Which of the four verdicts are false, and whether equal laws agree."""
    means = {name: runs.mean(0) for name, runs in pool.items()}
    first, second = rng.integers(POOL, size=4), rng.integers(POOL, size=8)
    theory = {n: means[n] + shrink * (runs[first] - means[n]) for n, runs in pool.items()}
    real = {name: runs[second] for name, runs in pool.items()}
    same = verdict(theory, real, paired)
    # The hardest case: the last test loss alone is compared, and no "disagree" comes first.
    last = {"test_loss": real["test_loss"][:, -1:]}
    low, high = ({"test_loss": theory["test_loss"][:, -1:] * (1 + s * MARGIN)} for s in (-1, 1))
    moved = theory | {"test_loss": theory["test_loss"] * (1 + MARGIN * rng.choice([-1, 1]))}
    return {
        "true agree": same == "agree",
        "false disagree": same == "disagree",
        "false agree, a curve": verdict(moved, real, paired) == "agree",
        "one entry low": verdict(low, last, paired, tolerance=1) == "agree",
        "one entry high": verdict(high, last, paired, tolerance=1) == "agree",
    }


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    # A limit scatters far less than single runs do. Paired runs leave four differences.
    kinds = {"two simulations": (1, False), "limit": (0.15, False), "limit, paired": (0.15, True)}
    for name, pool in pools():
        for kind, (shrink, paired) in kinds.items():
            counts = collections.Counter()
            for _ in range(TRIALS):
                counts.update({key: int(x) for key, x in trial(pool, rng, shrink, paired).items()})
            cells = ", ".join(f"{key} {count / TRIALS:.1%}" for key, count in counts.items())
            print(f"{name}; {kind}: {cells}", flush=True)
