"""The speed, accuracy and memory of hf.spectra.

python tests/benchmarks/spectra.py speed [NODES]   # the prediction against one dense Hessian
python tests/benchmarks/spectra.py reference       # 65,536 nodes against the stored values
python tests/benchmarks/spectra.py memory          # ten eigenpairs of a million parameters
"""

import json
import resource
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

import hierflow as hf
from hierflow.spectra.theory.one_state import gaussian_nodes

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "block_wishart_k3.json").read_text())
RATIO, DIMENSION = EXPECTED["ratio"], 1000


def blocks_at(z, weights=None):
    state = json.loads((DATA / "hermite_k3.json").read_text())
    student, teacher = (hf.ThreeLayer(**state[name]) for name in ("student", "teacher"))
    view, h = hf.models.loss_view(student, teacher), z @ np.asarray(student.W).T
    found = hf.spectra.hessian_blocks(
        view.loss, view.head, h, z, clip=EXPECTED["clip"], weights=weights
    )
    return np.asarray(found.blocks)


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def compare(**found):
    for name, values in found.items():
        gap = abs(np.asarray(values) / EXPECTED[name] - 1).max()
        print(f"  {name}: within {gap:.2%} of the reference")
        assert gap < 0.01


def dense_spectrum():
    """The cheapest dense route: 15 products, not 25, and no eigenvectors."""
    x = np.random.default_rng(0).normal(size=(round(RATIO * DIMENSION), DIMENSION))
    blocks, matrix = blocks_at(x[:, :3]), np.zeros((5, DIMENSION, 5, DIMENSION))

    def build_and_diagonalise():
        for a, b in zip(*np.tril_indices(5)):
            matrix[a, :, b] = (x.T * blocks[:, a, b]) @ x / len(x)
        return np.linalg.eigvalsh(matrix.reshape(5 * DIMENSION, -1))

    return timed(build_and_diagonalise)


def speed(nodes="8192"):
    z, weights = gaussian_nodes(3, int(nodes))
    blocks = blocks_at(z, weights)

    def theory():
        bulk = hf.BlockWishart(blocks, RATIO, weights)
        edges, x = bulk.edges(), np.linspace(*np.asarray(bulk.edges()), 200)
        return edges, bulk.outliers(z).locations, x, bulk.thinned(1024).density(x)

    cold = timed(theory)[1]
    (edges, locations, x, density), warm = min(
        (timed(theory) for _ in range(3)), key=lambda r: r[1]
    )
    print(f"{nodes} nodes: {warm:.2f} s, and {cold:.2f} s with compilation", flush=True)
    compare(edges=edges, locations=locations)
    values, dense = dense_spectrum()
    print(
        f"dense: {dense:.2f} s; ratio {warm / dense:.3f}, and {cold / dense:.3f} with compilation"
    )
    density = np.asarray(density)
    integral = np.append(0, np.cumsum((density[1:] + density[:-1]) / 2 * np.diff(x)))
    gap = abs(integral - np.searchsorted(values, x) / len(values)).max()
    print(f"  the density's integral is within {gap:.4f} of the dense distribution function")


def reference():
    z, weights = gaussian_nodes(3, 65536)
    bulk = hf.BlockWishart(blocks_at(z, weights), RATIO, weights)
    found = bulk.outliers(z)
    compare(edges=bulk.edges(), locations=found.locations, overlaps=found.overlaps)


def memory():
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.nn.MLP(784, 10, 680, 2, activation=jax.nn.tanh, key=keys[0])
    data = jax.random.normal(keys[1], (64, 784)), jax.random.randint(keys[2], (64,), 0, 10)
    loss = lambda model, example: -jax.nn.log_softmax(model(example[0]))[example[1]]
    operator = hf.spectra.hessian(loss, model, data, chunk_size=32)
    found, seconds = timed(lambda: hf.spectra.eigenpairs(operator, 10))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes.
    print(f"{operator.in_size():,} parameters: {found.steps} products in {seconds:.0f} s")
    print(found.status)
    print(f"peak memory {peak:.2f} GB\nvalues {found.values}\nresiduals {found.residual_norms}")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or ["speed"]
    jax.config.update("jax_enable_x64", name != "memory")
    {"speed": speed, "reference": reference, "memory": memory}[name](*arguments)
