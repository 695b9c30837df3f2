"""The reused-data closure against simulation and against `Limit`: for three optimizers.

Run from the repository root: python -m tests.benchmarks.dmft_agreement [RATIO ...]

Each entry is the largest gap of `hf.compare`, as a share of its errors plus 2%. Above one, the two
disagree. The closure without its memory term is the control, which must disagree.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf
from tests.dmft.helpers import STATE

DIMENSION, STEPS, PATHS, RUNS = 2000, 30, 10_000, 8


def task(ratio):
    """The hierarchy teacher, and a student that starts at 0.4 of it plus a generic perturbation."""
    teacher = hf.models.hierarchy_teacher(links=hf.models.saturating)
    start = {
        name: 0.4 * np.asarray(getattr(teacher, name)) + 0.15 * np.array(value)
        for name, value in STATE["student"].items()
    }
    outside = 0.3 * np.eye(5, DIMENSION - 3)
    start |= {"V": np.hstack([start["V"], outside[:3]]), "U": np.hstack([start["U"], outside[3:]])}
    student = hf.ThreeLayer(**start, links=hf.models.saturating)
    return hf.Task(student, teacher, hf.Gaussian(ratio * DIMENSION))


def muon(power):
    """Rows take steps of length 0.015. As an array, the power does not compile again."""
    clocks = {"V": DIMENSION**-0.5, "U": DIMENSION**-0.5, "A": 3**-0.5}
    return hf.muon(0.015, jnp.float32(power), clocks=clocks, method="svd")


def main(ratios):
    optimizers = {"SGD": optax.sgd(0.3), "Muon, a = 0": muon(0), "Muon, a = 1/3": muon(1 / 3)}
    print("| n / d | optimizer | train loss left | simulation | `Limit` | without memory |")
    print("| --- " * 6 + "|")
    passed = True
    for ratio in ratios:
        for name, optimizer in optimizers.items():
            evolve = functools.partial(
                hf.evolve, task(ratio), optimizer, STEPS, key=jax.random.key(ratio), progress=False
            )
            theory = evolve(method=hf.dmft.Closure(PATHS, RUNS, kernels=False))
            forgetful = evolve(method=hf.dmft.Closure(PATHS, 4, kernels=False, memory=False))
            real, limit = evolve(method=hf.Simulate(RUNS)), evolve(method=hf.Limit(2, 6, probes=0))
            found = [
                hf.compare(*pair) for pair in [(theory, real), (theory, limit), (forgetful, real)]
            ]
            passed &= [each.verdict for each in found] == ["agree", "agree", "disagree"]
            left = real.train_loss.mean[-1] / real.train_loss.mean[0]
            cells = " | ".join(f"{max(each.excess.values()):.2f}" for each in found)
            print(f"| {ratio} | {name} | {left:.2f} | {cells} |", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(not main(list(map(int, sys.argv[1:])) or (2,)))
