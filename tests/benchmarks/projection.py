"""The cost of a CG step, and the memory of a matrix-free diagnosis, at D = 200,000 and k = 5,000.

Run from the repository root: python -m tests.benchmarks.projection speed|memory
"""

import resource
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

import hierflow as hf

BLOCKS, WIDTH, HIDDEN, OUTPUTS, EXAMPLES = 5, 64, 1000, 1000, 200
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return jax.device_put((RANDOM.normal(size=shape) / shape[0] ** 0.5).astype(np.float32))


def network(weights, batch, tap):
    x = batch[0]
    for site, (up, down) in enumerate(weights["blocks"]):
        x = x + tap(site, jnp.tanh(x @ up)) @ down
    return x @ weights["head"]


def loss(weights, batch, tap):
    return jnp.mean((network(weights, batch, tap) - batch[1]) ** 2)


def problem():
    blocks = [(normal(WIDTH, HIDDEN), normal(HIDDEN, WIDTH)) for _ in range(BLOCKS)]
    weights = {"blocks": blocks, "head": normal(WIDTH, OUTPUTS)}
    batch = lambda: tuple(normal(EXAMPLES, n) * EXAMPLES**0.5 for n in (WIDTH, OUTPUTS))
    support, calibration = batch(), batch()
    return weights, support, calibration, hf.control.select_gates(weights, loss, support)


def seconds(function, *arguments, repeats):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return np.median(times[1:]), result


def speed():
    weights, _, batch, gates = problem()

    def observable(values, fixed):
        return gates.with_values(values).apply(network, *fixed).ravel()

    @jax.jit
    def bare(values, fixed, direction):
        function = lambda values: observable(values, fixed)
        return jax.vjp(function, values)[1](jax.jvp(function, (values,), (direction,))[1])

    @eqx.filter_jit
    def solve(values, fixed, field, solver):
        operator = lx.JacobianLinearOperator(observable, values, fixed)
        return lx.linear_solve(operator, field, solver, throw=False).stats["num_steps"]

    arguments, field = (gates.values, (weights, batch)), normal(EXAMPLES * OUTPUTS)
    for method in ("primal", "dual"):
        pair, _ = seconds(bare, *arguments, normal(gates.size), repeats=30)
        # A difference of two solves leaves out the probes and the linearisation.
        solvers = [hf.control.CheckedCG(method=method, max_steps=steps) for steps in (5, 65)]
        (short, few), (long, many) = [
            seconds(solve, *arguments, field, solver, repeats=3) for solver in solvers
        ]
        step = (long - short) / int(many - few)
        print(
            f"{method}: {1e3 * step:.1f} ms a step over {many - few} steps, bare JVP plus VJP "
            f"{1e3 * pair:.1f} ms, ratio {step / pair:.2f}"
        )


def memory():
    weights, support, calibration, gates = problem()
    probe, step = hf.control.Probe(calibration, network), hf.control.WeightStep(loss, support)
    result = hf.control.diagnose_step(weights, probe, step, gates)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    solve = result.projection
    print(
        f"D = {result.dimension}, k = {result.gates}: {solve.method}, {solve.steps} steps, "
        f"converged {solve.converged}, residual {result.range_residual:.4f}, {result.verdict}; "
        f"peak resident memory {peak:.2f} GB"
    )


if __name__ == "__main__":
    if sys.argv[1:] not in (["speed"], ["memory"]):
        sys.exit(__doc__)
    {"speed": speed, "memory": memory}[sys.argv[1]]()
