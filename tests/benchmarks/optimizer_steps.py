"""The cost of a training step on one 512 x 512 layer with a batch of 512, by optimizer.

From the repository root: python -m tests.benchmarks.optimizer_steps

Each time is the best of three rounds of 20 steps in float32, gradient included. The second table
sets Muon's default route against the bare SVD that it cannot do without.
"""

import functools
import time

import jax
import jax.numpy as jnp
import optax

import hierflow as hf
from hierflow._core.jaxlib import one_lapack_thread

SIDE, STEPS = 512, 20
OPTIMIZERS = {
    "AdamW": optax.adamw,
    "Muon": hf.muon,
    "Shampoo": hf.optim.shampoo,
    "SOAP": hf.optim.soap,
    "SOAP, refreshed at every step": functools.partial(hf.optim.soap, refresh_every=1),
}


def best_seconds(program, *arguments, rounds=3):
    program = jax.jit(program).lower(*arguments).compile()
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def train(optimizer, weights, state, x, y):
    def advance(carry, _):
        gradient = jax.grad(lambda W: jnp.mean((jnp.tanh(x @ W.T) - y) ** 2))(carry[0])
        update, state = optimizer.update(gradient, carry[1], carry[0])
        return (carry[0] + update, state), None

    return jax.lax.scan(advance, (weights, state), length=STEPS)[0][0]


def main():
    weights, x, y = jax.random.normal(jax.random.key(0), (3, SIDE, SIDE))
    weights /= SIDE**0.5
    pair = jnp.stack([weights, weights.T])
    print(
        "| optimizer | ms a step | ms a step and run, two runs under `vmap` |\n| --- | --- | --- |"
    )
    for name, factory in OPTIMIZERS.items():
        optimizer = factory(1e-3)
        run = functools.partial(train, optimizer)
        alone = best_seconds(run, weights, optimizer.init(weights), x, y)
        # The whole state is batched, its count included, as in `hf.evolve`.
        states = jax.vmap(optimizer.init)(pair)
        batched = best_seconds(jax.vmap(run, (0, 0, None, None)), pair, states, x, y, rounds=2)
        print(f"| {name} | {1e3 * alone / STEPS:.1f} | {1e3 * batched / STEPS / 2:.1f} |")

    print("\n| matrix | Muon's map, ms | `jnp.linalg.svd` alone, ms |\n| --- | --- | --- |")
    for shape in [(32, 64), (128, 512), (512, 512), (512, 2048)]:
        matrix = jax.random.normal(jax.random.key(1), shape)
        ours = best_seconds(lambda G: hf.spectral_power(G, 0.0), matrix, rounds=7)
        bare = best_seconds(lambda G: jnp.linalg.svd(G, full_matrices=False), matrix, rounds=7)
        print(f"| {shape[0]} x {shape[1]} | {1e3 * ours:.2f} | {1e3 * bare:.2f} |")


if __name__ == "__main__":
    with one_lapack_thread():
        main()
