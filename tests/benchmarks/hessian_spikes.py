"""The side of a spectrum that has no edge: the spike picture against measurement.

python -m tests.benchmarks.hessian_spikes

One neuron of norm 1 is orthogonal to a teacher with the label `y = z^2`. Each draw is measured by
Lanczos on a lazily revealed matrix, which is exact in law and reaches a large dimension.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf
from hierflow.spectra.measured.first_layer_lanczos import lanczos
from hierflow.spectra.samples import Run

KEY, RATIO, DRAWS, PRODUCTS = jax.random.key(0), 6, 100, 24
TEACHER = hf.Teacher(lambda z: z[0] ** 2, k=1)


def both(loss, dimension):
    """The prediction, and the Ritz pairs of each draw."""
    model = eqx.nn.Linear(dimension, "scalar", use_bias=False, key=KEY)
    model = eqx.tree_at(lambda m: m.weight, model, jnp.eye(1, dimension, 1))
    task = hf.Task(model, TEACHER, hf.Gaussian(RATIO * dimension), loss)
    limit = hf.evolve(task, optax.sgd(0.0), 0, key=KEY, method=hf.Limit(1, 2, probes=0))
    run, keys = Run.of(limit, 0, 0, trained=False), jax.random.split(KEY, (DRAWS, 3))
    draws = []
    for data_key, matrix_key, start_key in keys:
        samples, inputs = run.on_inputs(data_key)
        draws.append(lanczos(samples, inputs.lazy(matrix_key), PRODUCTS, 1, start_key))
    return hf.hessian_spectrum(limit), draws


def law():
    print("The largest eigenvalue for the loss (y - h^2)^2 / (1 + y):")
    for dimension in (100, 1000, 10_000):
        spectrum, draws = both(lambda h, y: (y - h * h) ** 2 / (1 + y), dimension)
        top, shares = [draw.values[-1] for draw in draws], np.array([0.9, 0.5, 0.1])
        chances = spectrum.spikes["right"].chance_beyond(np.quantile(top, 1 - shares))
        print(
            f"  d = {dimension}: mean {spectrum.extremes.mean[1]:.1f} against "
            f"{hf.Estimate.of(top):.1f}; the values that {shares} of the draws pass get the "
            f"chances {chances.round(2)}"
        )


def burial():
    print("Whether a single sample passes the teacher's outlier, for the blocks y:")
    for dimension in (1000, 6000, 20_000):
        spectrum, draws = both(lambda h, y: h * h * y / 2, dimension)
        spikes = spectrum.spikes["right"]
        outlier = np.append(spikes.outliers.mean, np.nan)[0]
        buried = hf.Estimate.of([draw.alignments.argmax() < PRODUCTS - 1 for draw in draws])
        print(
            f"  d = {dimension}: chance {spikes.chance_beyond(outlier):.2f} against {buried:.2f}; "
            f"the outlier at {outlier:.2f} is buried from d = {spikes.burial(outlier):.0f}"
        )


if __name__ == "__main__":
    law()
    burial()
