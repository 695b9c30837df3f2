"""Time and peak memory of the exact risk and its gradient as the dimension grows.

python tests/benchmarks/large_dimension.py
"""

import resource
import timeit

import jax
import numpy as np

import hierflow as hf

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    risk = hf.PopulationRisk(hf.Teacher(hf.models.hierarchy_teacher()))
    step, seconds = jax.jit(jax.value_and_grad(risk)), {}
    for dimension in (10_000, 20_000, 40_000, 80_000):
        model = hf.ThreeLayer.init(jax.random.key(0), dimension, (6, 4), row_norm=1.0)
        once = lambda model=model: jax.block_until_ready(step(model))
        seconds[dimension] = min(timeit.repeat(once, number=1, repeat=20))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"d = {dimension:>9,}: {seconds[dimension] * 1e3:7.2f} ms, process peak {peak:.2f} GB"
        )
    slope = np.polyfit(np.log(list(seconds)), np.log(list(seconds.values())), 1)[0]
    print(f"time grows as d^{slope:.2f}")
