"""`hf.hessian_spectrum` on a mixture of three classes, against diagonalisation, in float32.

python -m tests.benchmarks.hessian_classes [linear|two-layer] [equal|unequal]
python -m tests.benchmarks.hessian_classes digits  # Draws docs/images/digits-spectrum.png.

Gaps of eigenvalues are shares of the spectrum's width. A case agrees if both edges and all outliers
are within 5% of the mean of the diagonalised ones.
"""

import itertools
import sys

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf
from tests.spectra import classes

DIMENSION, RATIO, STEPS, SEEDS = 400, 6, 10, 4
LIMIT = hf.Limit(copies=4, solves=2, probes=0)
LAYERS = {"linear": 1, "two-layer": 2}
VARIANCES = {"equal": np.ones(DIMENSION), "unequal": np.linspace(0.2, 1.8, DIMENSION)}


def digits():
    from sklearn.datasets import load_digits

    (x, y), key = load_digits(return_X_y=True), jax.random.key(0)
    data = hf.Dataset((x - x.mean(0)) / x.std(), y)
    task = hf.Task(eqx.nn.Linear(64, 10, key=key), data=data, loss=classes.LOSS)
    real = hf.evolve(task, optax.sgd(0.1), STEPS, key=key, method=hf.Simulate(1))
    limit = hf.Limit(copies=4, solves=1, probes=0)
    twin = hf.evolve(task.twin(pooled=True), optax.sgd(0.1), STEPS, key=key, method=limit)
    predicted = hf.hessian_spectrum(twin)
    outliers, shares = (part.mean[::-1] for part in predicted.on_side("right"))
    measured = hf.hessian_spectrum(real, leading=len(outliers))
    gaps = abs(outliers - measured.leading.mean) / measured.leading.mean[0]
    print(f"{len(outliers)} outliers above {predicted.edges.mean[1]:.3f}, {predicted.status.name}")
    print(f"gaps by rank: median {np.median(gaps):.1%}, largest {gaps.max():.1%} of the width")
    print(f"the largest: {outliers[0]:.3f} against {measured.leading.mean[0]:.3f}")
    print(f"shares along the class means: {shares.min():.2f} to {shares.max():.2f}")
    figure = hf.plot.spectrum(
        {"real digits, measured": measured, "pooled twin, predicted": predicted}
    )
    figure.savefig("docs/images/digits-spectrum.png", dpi=130)


def main(*chosen):
    met = []
    for model, variances in itertools.product(LAYERS, VARIANCES):
        if not set(chosen) <= {model, variances}:
            continue
        task, optimizers = classes.problem(LAYERS[model], DIMENSION, RATIO, VARIANCES[variances])
        for index, (name, optimizer) in enumerate(optimizers.items()):
            limit = hf.evolve(task, optimizer, STEPS, key=jax.random.key(1), method=LIMIT)
            # Before the first step, optimizers are alike, and so are both kinds of samples.
            cases = [(0, "fresh"), (STEPS, "fresh"), (STEPS, "training")][bool(index) :]
            for step, samples in cases:
                spectrum = hf.hessian_spectrum(limit, samples, step)
                found = classes.spectra(task, optimizer, step, SEEDS, samples == "fresh")
                edge, outlier, share = classes.gaps(spectrum, *found)
                met.append(max(edge, outlier) <= 0.05)
                print(
                    f"{model:9} {variances:7} {name if step else 'any':7} {step:2} {samples:8}",
                    f"{spectrum.route:11} edges {edge:.1%}, {len(spectrum.outliers.mean)} outliers",
                    f"within {outlier:.1%}, shares within {share:.2f}, {spectrum.status.name}",
                    "" if met[-1] else "MISSED",
                    flush=True,
                )
    print(f"{sum(met)} of {len(met)} cases agree.")


if __name__ == "__main__":
    digits() if sys.argv[1:] == ["digits"] else main(*sys.argv[1:])
