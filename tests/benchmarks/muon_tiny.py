"""Time of one Muon step for 256 vmapped runs with tiny float64 matrices, by Jacobi and by LAPACK.

Run `taskset -c 0 python tests/benchmarks/muon_tiny.py`. Each time is the best of three scans.
"""

import time

import jax
import numpy as np
import optax

import hierflow as hf

RUNS, STEPS = 256, 100
CASES = ([(3, 3), (2, 3), (2, 3)], [(6, 3), (4, 3), (4, 6)])


def program(method, traced_power):
    def run(weights, power):
        optimizer = hf.muon(1e-3, power if traced_power else 0.0, method=method)

        def step(carry, _):
            update, state = optimizer.update(*carry)
            return (optax.apply_updates(carry[0], update), state), None

        return jax.lax.scan(step, (weights, optimizer.init(weights)), length=STEPS)[0]

    return jax.jit(jax.vmap(run))


def main():
    jax.config.update("jax_enable_x64", True)
    generator, powers = np.random.default_rng(0), np.full(RUNS, 1 / 3)
    for traced_power, shapes in enumerate(CASES):
        weights = [generator.normal(size=(RUNS, *shape)) for shape in shapes]
        best = {}
        for method in ("svd", "accurate"):
            start = time.perf_counter()
            compiled = program(method, traced_power).lower(weights, powers).compile()
            compiling, times = time.perf_counter() - start, []
            for _ in range(3):
                start = time.perf_counter()
                jax.block_until_ready(compiled(weights, powers))
                times.append(1e6 * (time.perf_counter() - start) / STEPS)
            best[method] = min(times)
            print(f"{shapes} {method:8} {min(times):7.0f} us a step, built in {compiling:.1f} s")
        print(f"speed-up {best['svd'] / best['accurate']:.1f}x")


if __name__ == "__main__":
    main()
