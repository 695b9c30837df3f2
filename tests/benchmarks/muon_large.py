"""Time and error of each route at 768 x 3072 in float32, against Optax's Muon.

Run `python tests/benchmarks/muon_large.py`. Singular values are log-spaced from 1 to 1e-3. Each
time is that of one jitted optimizer update with Nesterov momentum, and the median of rounds in
which the contenders take turns. Errors are relative, in the Frobenius norm, at unit RMS.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

ROWS, COLUMNS, ROUNDS = 768, 3072, 5
POWERS = (0.0, 1 / 7, 1 / 3)


def unit_rms(matrix):
    matrix = np.asarray(matrix, float)
    return matrix / np.sqrt(np.mean(matrix**2))


def main():
    generator = np.random.default_rng(0)
    left = np.linalg.qr(generator.normal(size=(ROWS, ROWS)))[0]
    right = np.linalg.qr(generator.normal(size=(COLUMNS, ROWS)))[0].T
    values = np.geomspace(1, 1e-3, ROWS)
    gradient = jnp.asarray(left * values @ right, jnp.float32)

    def error(update, power):
        return np.sqrt(np.mean((unit_rms(update) - unit_rms(left * values**power @ right)) ** 2))

    def updater(optimizer):
        step = jax.jit(lambda gradient, state: optimizer.update(gradient, state))
        state = optimizer.init(gradient)
        return lambda: jax.block_until_ready(step(gradient, state))[0]

    steps = {"optax": updater(optax.contrib.scale_by_muon())}
    errors = {"optax": [error(steps["optax"](), 0.0)]}
    for method in ("fast", "accurate", "polynomial", "polynomial_bfloat16"):
        steps[method] = updater(hf.muon(1.0, 1 / 7, momentum=0.95, nesterov=True, method=method))
        steps[method]()
        errors[method] = [error(hf.spectral_power(gradient, a, method=method), a) for a in POWERS]

    seconds = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)

    print(f"{'route':20} seconds  speed-up  error at a = 0, 1/7, 1/3")
    for name, times in seconds.items():
        ratio = np.median(seconds["optax"]) / np.median(times)
        shown = ", ".join(f"{each:.1e}" for each in errors[name])
        print(f"{name:20} {np.median(times):7.3f}  {ratio:7.2f}x  {shown}")


if __name__ == "__main__":
    main()
