"""How many samples does one unit need to leave the saddle, against the dimension?

The teacher is a single index with information exponent 1, 2 or 3. Ben Arous, Gheissari and
Jagannath (2021) give d, d log d and d^2 samples for online SGD on the sphere. Every rate is tuned
anew at each dimension, so no law is put in by hand.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

# Each law, and its form for a climb from an overlap of 1 / sqrt(d) to 1/2.
LAWS = {
    1: ("d", lambda d: d * (1 / 2 - d**-0.5)),
    2: ("d log d", lambda d: d * np.log(d**0.5 / 2)),
    3: ("d^2", lambda d: d**1.5 * (d**0.5 - 2)),
}
BASELINE = "SGD"
RECORDS = 200


class Options(hf.runner.Options):
    dimensions: tuple[int, ...] = (32, 64, 128, 256)
    """The input dimensions."""
    exponents: tuple[int, ...] = (1, 2, 3)
    """The teachers' information exponents."""
    batch_share: float = 1 / 16
    """A batch has this many samples for each input, and at least one. Zero gives single samples."""
    seeds: int = 16
    """Runs at each rate."""
    max_steps: int = 40_000
    """Runs get longer until nine in ten escape, or until they would pass this."""

    def __post_init__(self) -> None:
        if len(set(self.dimensions)) < 2 or min(self.dimensions) < 8:
            raise ValueError("--dimensions needs two or more different values, each at least 8.")
        if not self.exponents or not set(self.exponents) <= set(LAWS):
            raise ValueError(f"--exponents takes values from {list(LAWS)}.")


QUICK = {"dimensions": (16, 64), "exponents": (2,), "seeds": 8}


class Link(eqx.Module):
    """`He_k(a z) exp((1 - a^2) z^2 / 2)` of unit variance: bounded, with information exponent k."""

    coefficients: jax.Array

    @classmethod
    def of(cls, exponent: int) -> "Link":
        hermite = np.polynomial.hermite_e.herme2poly(np.eye(exponent + 1)[-1])
        raw = cls(jnp.asarray(np.pad(hermite, (0, 3 - exponent))[::-1]))
        points, weights = hf.hermite.gauss_hermite(1, 64)
        variance = weights @ np.asarray(raw(jnp.asarray(points.T))) ** 2
        return cls(raw.coefficients / np.sqrt(variance))

    def __call__(self, z: jax.Array) -> jax.Array:
        return jnp.polyval(self.coefficients, 1.2**0.5 * z[0]) * jnp.exp(-0.1 * z[0] ** 2)


class Unit(eqx.Module):
    w: jax.Array
    link: Link

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.link(self.w @ x)


def on_sphere(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Step along the tangent part of the gradient, then return to unit norm."""

    def tangent(gradient: jax.Array, w: jax.Array) -> jax.Array:
        return gradient - jnp.vdot(gradient, w) * w

    def back_to_sphere(step: jax.Array, w: jax.Array) -> jax.Array:
        return (w + step) / jnp.linalg.norm(w + step) - w

    on_leaves = optax.stateless_with_tree_map
    return optax.chain(on_leaves(tangent), inner, on_leaves(back_to_sphere))


def twice(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Two steps on each batch."""

    def update(gradient: Unit, state: tuple, params: Unit, *, value_fn: Callable) -> tuple:
        first, state = inner.update(gradient, state, params)
        moved = optax.apply_updates(params, first)
        second, state = inner.update(jax.grad(value_fn)(moved), state, moved)
        return jax.tree.map(jnp.add, first, second), state

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


# None has momentum. On one row, Muon of any power normalises the gradient.
OPTIMIZERS = {
    BASELINE: lambda rate: on_sphere(optax.sgd(rate)),
    "SGD, each batch twice": lambda rate: twice(on_sphere(optax.sgd(rate))),
    "Adam": lambda rate: on_sphere(hf.dynamics.Aids(0.0, clip=None).adam(rate)),
    "Muon": lambda rate: on_sphere(hf.muon(rate, scaling="orthogonal")),
}


def miss(model: Unit, teacher: hf.Teacher) -> jax.Array:
    return 1 - jnp.abs(teacher.coordinates(model.w)[0])


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    dimensions = sorted(set(options.dimensions))
    batches = [max(1, round(options.batch_share * d)) for d in dimensions]
    sweeps: dict[tuple[int, str], list[hf.dynamics.Sweep]] = {}
    cases = [(k, name) for k in options.exponents for name in OPTIMIZERS]
    for k, name in study.progress(cases, "Tuning and running"):
        found = sweeps[k, name] = []
        for d, batch in zip(dimensions, batches):
            work = functools.partial(escape, options, study, build(k, d, batch), name, found[-1:])
            found.append(study.stage(f"{name}, exponent {k}, d = {d}", work))
    report(study, dimensions, batches, sweeps)


@functools.cache
def build(exponent: int, d: int, batch: int) -> hf.Task:
    """The start has overlap 1 / sqrt(d), and both it and the teacher are spread over all axes."""
    frame, link = np.linalg.qr(np.random.default_rng(d).normal(size=(d, 2)))[0].T, Link.of(exponent)
    model = Unit(jnp.asarray(np.sqrt([[1 / d, 1 - 1 / d]]) @ frame), link)
    teacher, data = hf.Teacher(link, basis=frame[:1]), hf.Gaussian(batch, reuse=False)
    return hf.Task(model, teacher, data, first_layer=lambda m: m.w, trainable="w")


def escape(
    options: Options, study: hf.runner.Study, task: hf.Task, name: str, smaller: list
) -> hf.dynamics.Sweep:
    """Tune, starting from the rate and the length that suited the dimension before."""
    rate, expected = (smaller[0].rate, 2 * smaller[0].time.value[0]) if smaller else (0.03, 1)
    stride = np.ceil(min(5 * expected, options.max_steps) / RECORDS)
    while True:
        tune = hf.task.Tuning(
            RECORDS * int(stride),
            rate * np.array([0.5, 1, 2]),
            thresholds=[0.5],
            key=study.key,
            method=hf.Simulate(options.seeds, test_samples=2),
            errors=miss,
            extend=3,
            stride=int(stride),
            mesh=study.mesh,
        )
        sweep = tune(task, OPTIMIZERS[name])
        if sweep.learned[0] >= 0.9 * sweep.seeds or 3 * tune.steps > options.max_steps:
            return sweep
        rate, stride = sweep.rate if sweep.learned[0] else rate, 3 * stride


def report(study: hf.runner.Study, dimensions: list[int], batches: list[int], sweeps: dict) -> None:
    seeds = next(iter(sweeps.values()))[0].seeds
    interval = functools.partial(hf.dynamics.Interval.of, seeds=seeds)
    samples = {
        case: np.hstack([each.medians(each.times) for each in found]) * batches
        for case, found in sweeps.items()
    }
    slopes = {case: hf.dynamics.fit_exponent(dimensions, n.T) for case, n in samples.items()}
    panels: dict[str, dict] = {}
    rows, comparisons = [], {-1: "flatter than", 0: "consistent with", 1: "steeper than"}
    for (k, name), draws in samples.items():
        panels.setdefault(f"information exponent {k}", {})[name] = interval(draws)
        slope, (law, growth) = interval(slopes[k, name]), LAWS[k]
        change = interval(slopes[k, name] - slopes[k, BASELINE])
        with np.errstate(invalid="ignore"):
            ratio = interval(draws[:, -1] / samples[k, BASELINE][:, -1])
        rows.append({"exponent": k, "optimizer": name, "slope": slope, "over SGD": ratio})
        if not np.isfinite(slope.value):
            study.answer(f"Exponent {k}: at some d, most runs of {name} never left the saddle.")
        elif name == BASELINE:
            known = hf.dynamics.fit_exponent(dimensions, growth(np.array(dimensions)))
            verdict = comparisons[slope.side(known)]
            verdict = verdict if np.isfinite(slope).all() else "too uncertain to test"
            study.answer(
                f"Exponent {k}: the samples of online SGD grow as d to the {slope:.2f}, {verdict} "
                f"the law {law}, whose slope over these dimensions is {known:.2f}."
            )
        elif change.side():
            study.answer(f"{name}: d to the {slope:.2f}, {comparisons[change.side()]} SGD.")
    study.answer(f"These are medians of {seeds} runs, with 95% intervals, for a single unit.")

    caption = "Median samples to a lasting overlap of 1/2. Intervals include the choice of rates."
    study.figure("escape", hf.plot.scalings(dimensions, panels), caption)
    caption = f"Fitted powers of d, and the samples over those of SGD at d = {dimensions[-1]}."
    study.table("slopes", rows, caption)
    runs = [
        {"exponent": k, "optimizer": name, "d": d, "rate": sweep.rate, "at edge": sweep.at_edge}
        | {"seed": seed, "samples": n}
        for (k, name), found in sweeps.items()
        for d, batch, sweep in zip(dimensions, batches, found)
        for seed, n in enumerate(batch * sweep.times[sweep.best, :, 0])
    ]
    study.table("runs", runs, report=False)
    if any(run["at edge"] for run in runs):
        study.note("Some best rates lie at the edge of those tried; see runs.csv.")
