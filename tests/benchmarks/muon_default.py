"""`hf.muon`'s exact default beside Optax's Muon: `python -m tests.benchmarks.muon_default`."""

import timeit

import jax
import numpy as np
import optax

import hierflow as hf


def seconds(optimizer, tree):
    update, state = jax.jit(optimizer.update), optimizer.init(tree)
    call = lambda: jax.block_until_ready(update(tree, state, tree))
    return min(timeit.repeat(call, number=1, repeat=15))


if __name__ == "__main__":
    for shape in (256, 1024), (128, 512), (512, 2048), (512, 512):
        tree = {"W": jax.numpy.asarray(np.random.default_rng(0).standard_normal(shape, "f4"))}
        own, theirs = (
            seconds(f, tree) for f in (hf.muon(0.1, momentum=0.95), optax.contrib.muon(0.1))
        )
        print(f"{shape}: {1e3 * own:.1f} ms against {1e3 * theirs:.1f} ms, {own / theirs:.2f}x")
