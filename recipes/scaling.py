"""Is a spectral estimator's learning curve the sum of its features' sharp thresholds?

The label is y = sum_i lambda_i ((a_i.F)^2 - 1) / sqrt(2), where F holds the D Hermite features of
one degree, the a_i are orthonormal and lambda_i falls as i^-gamma. The spectral estimator takes
the leading eigenvectors of mean(y (F F^T - I)) over n = r D samples. The model follows
Wortsman-Zurich, Tabanelli, Dandi, Krzakala and Loureiro (arXiv:2605.14567).
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import hierflow as hf

MAX_ENTRIES = MAX_SAMPLES = 2**28
MAX_SEEDS = 1000
LARGE_RATIO = 128
TOLERANCE = 0.25

dot = functools.partial(jnp.matmul, precision="highest")


class Options(hf.runner.Options):
    exponents: tuple[float, ...] = (0.75, 1.0, 1.5)
    """The exponents gamma of the feature strengths, each above 1/2."""
    features: int = 64
    """The number of planted directions."""
    dimension: int = 256
    """The input dimension d."""
    degree: Literal[1, 2] = 1
    """The degree of F: D = d at 1, and D = d (d + 1) / 2 at 2."""
    ratios: tuple[int, ...] = (2, 4, 8, 16, 32, 64, 128, 256, 512)
    """The sample ratios r = n / D. Each sample extends the one before."""
    fit_ratio: int = 32
    """The size over D of the second sample, which fits the weights, and of the held-out one."""
    seeds: int = 4
    """Independent draws of the directions and the samples."""

    def __post_init__(self) -> None:
        if min(self.exponents, default=0) <= 0.5:
            raise ValueError("--exponents must be above 1/2, or the strengths have no limit.")
        if len(self.ratios) < 2 or any(a >= b for a, b in zip((0, *self.ratios), self.ratios)):
            raise ValueError("--ratios must be two or more positive integers in rising order.")
        if self.dimension < 1 or not 1 <= self.features <= self.size:
            raise ValueError(f"--features must be from 1 to D = {self.size}; see --dimension.")
        if not 2 <= self.seeds <= MAX_SEEDS or self.fit_ratio < 2:
            raise ValueError(f"--seeds must be from 2 to {MAX_SEEDS}, and --fit-ratio at least 2.")
        if max(*self.ratios, self.fit_ratio) * self.size > MAX_SAMPLES:
            raise ValueError(
                f"A sample must have at most {MAX_SAMPLES:,} points, so at D = {self.size:,} "
                f"--ratios and --fit-ratio must be at most {MAX_SAMPLES // self.size:,}."
            )
        if len(self.exponents) * len(self.ratios) * self.size**2 > MAX_ENTRIES:
            raise ValueError(
                f"exponents x ratios x D^2 must be at most {MAX_ENTRIES:,}, but D is {self.size}."
            )

    @property
    def size(self) -> int:
        return self.dimension if self.degree == 1 else self.dimension * (self.dimension + 1) // 2


QUICK = {"features": 32, "dimension": 96, "ratios": (4, 16, 64, 128, 256), "seeds": 2}


def strengths(options: Options) -> np.ndarray:
    """lambda, of shape (exponents, features), with unit norm and alternating signs."""
    index = np.arange(1.0, options.features + 1)
    raw = (-1) ** (index + 1) * index ** -np.array(options.exponents)[:, None]
    return raw / np.linalg.norm(raw, axis=1, keepdims=True)


def theory(options: Options, ratios: np.ndarray) -> dict[str, np.ndarray]:
    """The sum of lambda_i^2 (1 - c_i^2) over squared overlaps c_i, and that sum as an integral.

    The integral runs over all i, and holds while the count of recovered features,
    (2 lambda_1^2 r)^(1 / (2 gamma)), is far from both 1 and `features`. The refined
    sum keeps the label's correlation with feature i, E[y^2 (a_i.F)^2] = 1 + 4 lambda_i^2, as the
    noise on that feature's eigenvector. This adds about 4 / r, whatever D is.
    """
    energy, power = strengths(options)[:, None] ** 2, 2 * np.array(options.exponents)[:, None]
    overlap = np.maximum(0, 1 - 1 / (2 * energy * ratios[:, None]))
    recovered = (2 * energy[..., 0] * ratios) ** (1 / power)
    constant = energy[..., 0] * (2 - 1 / (power + 1) + 1 / (power - 1))
    refined = np.maximum(0, 1 - (1 + 4 * energy) / (2 * energy * ratios[:, None]))
    return {
        "finite sum": (energy * (1 - overlap**2)).sum(-1),
        "refined sum": (energy * (1 - refined**2)).sum(-1),
        "power law": constant * recovered ** (1 - power),
    }


def draw(options: Options, key: jax.Array) -> jax.Array:
    """One block of D samples of F."""
    x = jax.random.normal(key, (options.size, options.dimension))
    if options.degree == 1:
        return x
    first, second = np.triu_indices(options.dimension, 1)
    return jnp.concatenate([square(x), x[:, first] * x[:, second]], axis=1)


def square(z: jax.Array) -> jax.Array:
    return (z * z - 1) / 2**0.5


def first_moment(F: jax.Array, y: jax.Array, _: None) -> jax.Array:
    """sum y (F F^T - I), for each exponent."""
    return dot(y[:, None] * F.T, F) - y.sum(1)[:, None, None] * jnp.eye(F.shape[1])


def regression_moment(F: jax.Array, y: jax.Array, vectors: jax.Array) -> jax.Array:
    """The Gram matrix of the estimated features and the label, for each exponent and ratio."""
    estimated = square(dot(vectors, F.T))
    labels = jnp.broadcast_to(y[:, None, None], (*vectors.shape[:2], 1, len(F)))
    columns = jnp.concatenate([estimated, labels], axis=2)
    return dot(columns, columns.mT)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def sum_blocks(moment: Callable[..., jax.Array], options: Options, mesh: Mesh, *inputs: Any) -> Any:
    """Sum over the blocks `start..stop`. Devices take them in turn; a key belongs to a block."""

    def share(key: Any, start: Any, stop: Any, directions: Any, vectors: Any) -> jax.Array:
        def term(block: Any) -> jax.Array:
            F = draw(options, jax.random.fold_in(key, block))
            y = dot(jnp.asarray(strengths(options)), square(dot(directions, F.T)))
            return moment(F, y, vectors)

        # The bounds are traced, so every span of blocks shares one compiled program.
        first = start + jax.lax.axis_index(mesh.axis_names)
        _, total = jax.lax.while_loop(
            lambda carry: carry[0] < stop,
            lambda carry: (carry[0] + mesh.size, carry[1] + term(carry[0])),
            (first, jnp.zeros_like(jax.eval_shape(term, first))),
        )
        return jax.lax.psum(total, mesh.axis_names)

    whole = PartitionSpec()
    shared = jax.shard_map(share, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return shared(*inputs)


def estimate(options: Options, key: jax.Array, mesh: Mesh) -> dict[str, np.ndarray]:
    """One seed's errors and squared overlaps, by exponent and ratio."""
    teacher_key, first_key, second_key = jax.random.split(key, 3)
    gaussian = np.asarray(jax.random.normal(teacher_key, (options.size, options.features)))
    directions = np.linalg.qr(gaussian)[0].T

    def total(moment: Any, key: jax.Array, start: int, stop: int, vectors: Any = None) -> Any:
        inputs = key, start, stop, directions, vectors
        return np.asarray(sum_blocks(moment, options, mesh, *inputs), np.float64)

    spans = zip((0, *options.ratios), options.ratios)
    sums = np.stack([total(first_moment, first_key, *span) for span in spans], axis=1).cumsum(1)
    values, vectors = np.linalg.eigh(sums)
    leading = np.argsort(-np.abs(values))[..., None, : options.features]
    vectors = np.take_along_axis(vectors, leading, axis=-1).mT

    # The first sample is correlated with its own eigenvectors, and would give a false slope of -1.
    blocks, cast = options.fit_ratio, vectors.astype(directions.dtype)
    fit, test = (total(regression_moment, second_key, s, s + blocks, cast) for s in (0, blocks))
    weights = np.linalg.solve(fit[..., :-1, :-1], fit[..., :-1, -1:])[..., 0]
    residual = np.concatenate([weights, -np.ones_like(weights[..., :1])], axis=-1)
    held_out = np.einsum("...i,...ij,...j", residual, test, residual) / (blocks * options.size)

    # For Gaussian F, a predictor's error is the squared Frobenius distance of the quadratic forms.
    overlaps = (vectors @ directions.T) ** 2
    shared = np.einsum("erj,erji,ei->er", weights, overlaps, strengths(options))
    error = 1 - 2 * shared + (weights**2).sum(-1) if options.degree == 1 else held_out

    # Features of similar strength share eigenvectors, so the overlap is with all the outliers.
    edge = 2 * options.size * np.sqrt(options.ratios)[:, None, None]
    outlier = np.abs(np.take_along_axis(values[..., None], leading.mT, axis=-2)) > edge
    return {"error": error, "held_out": held_out, "overlap": (overlaps * outlier).sum(-2)}


def run(options: Options, study: hf.runner.Study) -> None:
    def one(seed: int) -> dict[str, np.ndarray]:
        return estimate(options, jax.random.fold_in(study.key, seed), study.mesh)

    study.evidence = {"measured": hf.Evidence.MEASUREMENT, "predicted": hf.Evidence.CONJECTURE}
    seeds = list(study.stages("Seeds", one, range(options.seeds)).values())
    found = {name: np.stack([seed[name] for seed in seeds]) for name in seeds[0]}
    study.arrays(**found, ratios=options.ratios, strengths=strengths(options))
    if options.degree > 1:
        study.note("The predictions assume a Gaussian F, which degree 2 nears only at large d.")
    report(options, study, found["error"])
    plot(options, study, found)


def report(options: Options, study: hf.runner.Study, errors: np.ndarray) -> None:
    ratios, measured = np.array(options.ratios), hf.Estimate.of(errors)
    predicted = theory(options, ratios)
    large = ratios >= min(LARGE_RATIO, ratios[-2])
    sentences, holds = [], {}
    for name, curves in predicted.items():
        gaps = np.abs(measured.mean / curves - 1)[:, large].max(1)
        holds[name] = [gamma for gamma, gap in zip(options.exponents, gaps) if gap <= TOLERANCE]
        parts = [
            f"{'holds' if gamma in holds[name] else 'fails'} at γ = {gamma:g} ({gap:.0%})"
            for gamma, gap in zip(options.exponents, gaps)
        ]
        sentences.append(f"The {name} {', '.join(parts)}.")
    study.answer(" ".join(sentences))
    study.answer(
        f"Brackets give the largest gap of the measured error, over {options.seeds} seeds at D = "
        f"{options.size}. A prediction holds within {TOLERANCE:.0%}, and only r ≥ "
        f"{ratios[large][0]} is judged: the table has the smaller ratios."
    )
    study.summary(holds=holds)
    rows = [
        {"exponent": gamma, "r": ratio}
        | {"measured": measured.mean[e, i], "standard error": measured.error[e, i]}
        | {name: curves[e, i] for name, curves in predicted.items()}
        for e, gamma in enumerate(options.exponents)
        for i, ratio in enumerate(options.ratios)
    ]
    study.table("errors", rows, "The mean squared error at each ratio.")


def plot(options: Options, study: hf.runner.Study, found: dict) -> None:
    ratios = np.array(options.ratios)
    fine = np.geomspace(ratios[0], ratios[-1], 200)
    curves, energy = theory(options, fine), strengths(options) ** 2
    figure, (errors, overlaps) = hf.plot.subplots(1, 2)
    for e, gamma in enumerate(options.exponents):
        colour, marker = f"C{e}", hf.plot.series(e)["marker"]
        measured = hf.Estimate.of(found["error"][:, e])
        errors.errorbar(ratios, *measured, color=colour, fmt=marker, label=f"γ = {gamma:g}")
        for curve, dashes in zip(curves.values(), ("-", "--", ":")):
            errors.plot(fine, curve[e], dashes, color=colour, linewidth=1)
        signal, seen = energy[e] * ratios[:, None], found["overlap"][:, e].mean(0)
        overlaps.plot(signal.ravel(), seen.ravel(), marker, color=colour, alpha=0.5, markersize=2)
    signal = np.geomspace(1e-2, 1e2, 200)
    overlaps.plot(signal, np.maximum(0, 1 - 0.5 / signal), "k", linewidth=1)
    errors.set(xscale="log", yscale="log", xlabel="r = n / D", ylabel="mean squared error")
    overlaps.set(xscale="log", xlim=(1e-2, 1e2), xlabel="λ² r", ylabel="squared overlap")
    hf.plot.legend(figure)
    caption = (
        "Left: the error, the finite sum (solid), the refined sum (dashed) and the power law "
        "(dotted). Right: every feature's squared overlap with the eigenvectors beyond the noise "
        "edge at every r, and the predicted curve. Points are means over seeds."
    )
    study.figure("scaling", figure, caption)
