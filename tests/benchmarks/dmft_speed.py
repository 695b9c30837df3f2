"""Time the reused-batch solver and the fresh-batch flow, and check each against training.

From the repository root:

python -m tests.benchmarks.dmft_speed reused  # a long solve, and its Q against direct training
python -m tests.benchmarks.dmft_speed flow    # the flow against training on drawn batches
"""

import functools
import sys
import time

import numpy as np

import hierflow as hf
from tests.dmft.helpers import KEY, three_layer


def muon(rate, d):
    """Rows take steps of length `rate`."""
    return hf.muon(rate, clocks={"V": d**-0.5, "U": d**-0.5, "A": 3**-0.5})


def timed(compute):
    start = time.perf_counter()
    return compute(), time.perf_counter() - start


def reused(d=1500, steps=200):
    task = three_layer(d, hf.Gaussian(16 * d), dtype=np.float32)
    evolve = functools.partial(hf.evolve, task, muon(0.05, d), steps, key=KEY, progress=False)
    theory, seconds = timed(lambda: evolve(method=hf.dmft.Closure(kernels=False)))
    print(f"{steps} steps, 4 solves of 20,000 paths: {seconds:.0f} s, {theory.status}", flush=True)
    direct = evolve(method=hf.Simulate(16))
    size = np.linalg.norm(direct.gram.mean, axis=(1, 2))
    gap = np.linalg.norm(theory.gram.mean - direct.gram.mean, axis=(1, 2)) / size
    error = np.linalg.norm(np.hypot(theory.gram.error, direct.gram.error), axis=(1, 2)) / size
    print(f"Worst gap in Q: {gap.max():.1%} at step {gap.argmax()} ({error[gap.argmax()]:.1%})")


def flow(d=4000, steps=250):
    task = three_layer(d, hf.Gaussian(d // 2, reuse=False), dtype=np.float32)
    evolve = functools.partial(
        hf.evolve, task, muon(0.002, d), steps, key=KEY, stride=50, progress=False
    )
    methods = {
        "flow": hf.dmft.ClosureFlow(1024, 1, smoothing=0.02, test_samples=1024),
        "lazy training": hf.Simulate(1, matrix="lazy", test_samples=1024),
    }
    for name, method in methods.items():
        evolve(method=method)
        run, seconds = timed(functools.partial(evolve, method=method))
        print(f"{name}: {seconds:.3f} s, {run.status}, test loss {run.test_loss.mean}")


if __name__ == "__main__":
    {"reused": reused, "flow": flow}[sys.argv[1]]()
