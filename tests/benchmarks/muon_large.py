"""Time against error of the polar factor at 768 x 3072: our routes and three peers.

From the repository root: python -m tests.benchmarks.muon_large [--cpu] [--figure PATH]

The matrix is float32, with singular values log-spaced from 1 to 1e-3. Each time is the median of
rounds in which the contenders take turns. Errors are relative, in the Frobenius norm, at unit RMS.
Except in the row "as published", the peers' coefficients are tuned on the true singular values,
which our routes do not know.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf
from hierflow._core.jaxlib import one_lapack_thread
from tests.benchmarks import muon_peers as peers
from tests.optim.helpers import distance, unit_rms, with_values

SHAPE, ROUNDS = (768, 3072), 5
VALUES = np.geomspace(1, 1e-3, SHAPE[0])
TARGETS = (1e-1, 1e-2, 1e-3, 1e-4, 2e-5, 1e-5)
OURS = "hierflow"

# Steps, and the step before which to restart. That restart gave the least error of those tried.
GRAM_SCHEDULES = [(6, ()), (7, ()), (8, (4,))]


def in_float64(function):
    return lambda matrix: function(matrix.astype(jnp.float64)).astype(matrix.dtype)


def contenders():
    """Functions of the matrix, by family and name."""
    schedule = functools.cache(lambda steps: peers.tuned_quintics(steps, VALUES))
    ours = lambda method: functools.partial(hf.spectral_power, power=0.0, method=method)
    theirs = optax.contrib.scale_by_muon()
    found = {("Optax", "5 steps"): lambda matrix: theirs.update(matrix, theirs.init(matrix))[0]}
    for steps in range(6, 9):
        express = functools.partial(peers.polar_express, schedule=schedule(steps))
        found["Polar Express", f"{steps} steps"] = express
    gram = lambda steps, restarts: functools.partial(
        peers.gram_newton_schulz, schedule=schedule(steps), restarts=restarts
    )
    for steps, restarts in GRAM_SCHEDULES:
        name = f"{steps} steps" + ", one restart" * len(restarts)
        found["Gram Newton-Schulz", name] = gram(steps, restarts)
    found["Gram Newton-Schulz", "as published"] = functools.partial(
        peers.gram_newton_schulz, schedule=peers.published_gram_schedule(), restarts=(2,)
    )
    for steps, restarts in [(5, ()), (6, ()), (7, (3,))]:
        name = f"{steps} steps" + ", one restart" * len(restarts) + ", our scaling"
        found["Gram Newton-Schulz", name] = functools.partial(
            peers.gram_newton_schulz,
            schedule=peers.tuned_quintics(steps, VALUES, norm=8),
            restarts=restarts,
            tight=True,
        )
    found["Gram Newton-Schulz", "8 steps, float64"] = in_float64(gram(8, ()))
    for method in ("fast", "refined", "accurate", "polynomial", "polynomial_bfloat16"):
        found[OURS, method] = ours(method)
    found[OURS, "fast, float64"] = in_float64(ours("fast"))
    return found


def measure(clock):
    """The seconds and the error of each contender."""
    matrix = jnp.asarray(with_values(VALUES, SHAPE), jnp.float32)
    polar = unit_rms(with_values(np.ones_like(VALUES), SHAPE))
    programs = {name: jax.jit(function) for name, function in contenders().items()}
    errors = {name: distance(unit_rms(run(matrix)), polar) for name, run in programs.items()}
    seconds = {name: [] for name in programs}
    for _ in range(ROUNDS):
        for name, run in programs.items():
            start = clock()
            run(matrix).block_until_ready()
            seconds[name].append(clock() - start)
    return {name: (np.median(seconds[name]), errors[name]) for name in programs}


def draw(results, unit):
    figure, axis = hf.plot.subplots(figsize=(6, 3.8))
    for index, family in enumerate(dict.fromkeys(family for family, _ in reversed(results))):
        own = {name: point for (each, name), point in results.items() if each == family}
        style = hf.plot.series(index) | {"linestyle": "", "markersize": 6}
        axis.semilogy(*zip(*own.values()), label=family, **style)
        for name, point in own.items():
            if family == OURS or name.endswith(("float64", "published")):
                place = {"xytext": (0, -11), "textcoords": "offset points", "ha": "center"}
                place |= {} if family == OURS else {"xytext": (6, -2), "ha": "left"}
                axis.annotate(name, point, fontsize=7, **place)
    slowest = max(seconds for seconds, _ in results.values())
    axis.set(xlabel=unit, ylabel="error of the polar factor")
    axis.set(xlim=(0, 1.15 * slowest), ylim=(3e-7, 1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, for a busy machine")
    parser.add_argument("--figure", help="where to save the plot of time against error")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    with one_lapack_thread():
        results = measure(time.process_time if options.cpu else time.perf_counter)
    unit = "CPU seconds" if options.cpu else "seconds"
    print(f"| method | {unit} | error |\n| --- | --- | --- |")
    for name, (seconds, error) in results.items():
        print(f"| {', '.join(name)} | {seconds:.3f} | {error:.1e} |")
    print("\n| error at most | our fastest | the peers' fastest | their time over ours |")
    print("| --- | --- | --- | --- |")
    for target in TARGETS:
        within = sorted((point[0], name) for name, point in results.items() if point[1] <= target)
        ours = next(each for each in within if each[1][0] == OURS)
        theirs = next((each for each in within if each[1][0] != OURS), (np.inf, ["none"]))
        print(
            f"| {target:.0e} | {ours[1][1]} | {', '.join(theirs[1])} | {theirs[0] / ours[0]:.1f} |"
        )
    if options.figure:
        draw(results, unit).savefig(options.figure, dpi=110)


if __name__ == "__main__":
    main()
