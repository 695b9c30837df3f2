"""The flow against one run of training on fresh batches, warm, in float32.

From the repository root: python -m tests.benchmarks.dmft_speed
"""

import functools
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


def flow(d=4000, steps=5000):
    task = three_layer(d, hf.Gaussian(d // 2, reuse=False), dtype=np.float32)
    evolve = functools.partial(
        hf.evolve, task, muon(1e-4, d), steps, key=KEY, stride=1000, progress=False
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
    flow()
