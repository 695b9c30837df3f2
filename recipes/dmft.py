"""Does mean-field theory predict the three-layer model's training on fresh and on reused data?

One task goes to the closures and to simulation at several dimensions. The study also shows the
two-time kernels, and what the theory gives without its memory term.
"""

import functools
from typing import Literal

import jax
import numpy as np
import optax

import hierflow as hf

CURVES = ("train_loss", "test_loss", "overlap")


class Options(hf.runner.TeacherOptions):
    rule: Literal["muon", "descent"] = "muon"
    """The rule for V, U and A. Vectors take plain steps."""
    power: float = 0.0
    """Muon's power a."""
    learning_rate: float = 0.02
    """The step. Under Muon it is the RMS norm of a row's update."""
    momentum: float = 0.0
    """Heavy-ball momentum on the matrices."""
    ratio: float = 4.0
    """n / d, for the reused set and for each fresh batch."""
    noise: float = 0.0
    """The standard deviation of the label noise."""
    steps: int = 30
    """Training steps."""
    link: str = "saturating"
    """saturating, he2 or module:function. The built-in teacher takes it too."""
    widths: tuple[int, int] = (3, 2)
    """The student's two widths."""
    samples: int = 10_000
    """Sampled paths in each solve of the theory."""
    dimensions: tuple[int, ...] = (100, 400, 1600)
    """Input dimensions for training on reused data. The largest is compared with the theory."""
    fresh_dimension: int = 1600
    """The input dimension for training on fresh batches."""
    seeds: int = 8
    """Solves of each theory, and data sets at each dimension."""

    def __post_init__(self) -> None:
        if len(self.dimensions) < 2 or (np.diff(self.dimensions) <= 0).any():
            raise ValueError("--dimensions must be two or more integers in rising order.")
        if self.ratio <= 0:
            raise ValueError("--ratio must be positive.")


OPTION_RANGES = {"seeds": (2, np.inf), "steps": (1, np.inf)}
QUICK: dict = {"steps": 10, "learning_rate": 0.04, "ratio": 2.0, "samples": 2000}
QUICK |= {"dimensions": (60, 500), "fresh_dimension": 500}


def build(
    options: Options, key: jax.Array, d: int, reuse: bool
) -> tuple[hf.Task, optax.GradientTransformation]:
    """The same start and steps at every dimension `d`."""
    given = options.load_teacher()
    # A start on few coordinates has overlaps of order one, which the limit of large d needs.
    used, links = given.k + 2 * sum(options.widths), hf.runner.load_link(options.link)
    if d < used:
        raise ValueError(f"Every dimension must be at least {used}, but one is {d}.")
    small = hf.ThreeLayer.init(key, used, options.widths, scale=0.3, row_norm=0.7, links=links)
    student = hf.ThreeLayer.from_parts(np.pad(small.W, ((0, 0), (0, d - used))), small.head)
    data = hf.Gaussian(round(options.ratio * d), reuse, noise=options.noise)
    task, rate = hf.Task(student, hf.Teacher(given.target, k=given.k), data), options.learning_rate
    if options.rule == "muon":
        clocks = {"V": d**-0.5, "U": d**-0.5, "A": options.widths[0] ** -0.5}
        step = hf.muon(rate, options.power, clocks=clocks, method="svd")
    else:
        step = optax.sgd(rate)
    if not options.momentum:
        return task, step
    is_matrix = functools.partial(jax.tree.map, lambda leaf: leaf.ndim == 2)
    return task, optax.chain(optax.masked(optax.trace(options.momentum), is_matrix), step)


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.CONJECTURE, hf.Evidence.MEASUREMENT
    (start_key, key), seeds = jax.random.split(study.key), options.seeds
    *_, large = options.dimensions

    def evolve(method: hf.task.AbstractMethod, d: int, reuse: bool = True) -> hf.task.Evolution:
        watch = {"W": lambda model: model.W} if method is simulate and reuse and d == large else {}
        call = functools.partial(hf.evolve, key=key, method=method, mesh=study.mesh)
        return call(*build(options, start_key, d, reuse), options.steps, observables=watch)

    # The closures need no probes, since they are set against simulations here.
    closure, simulate = hf.dmft.Closure(options.samples, seeds, probes=0), hf.Simulate(seeds)
    # With too few samples, their own error would put the memory back.
    enough = max(options.samples, int(4.1 * options.steps * sum(options.widths) * options.ratio))
    forgetful = hf.dmft.Closure(enough, seeds, memory=False, kernels=False, probes=0)
    work: dict[str, tuple] = {
        "reused theory": (closure, large),
        "theory without memory": (forgetful, large),
        "fresh theory": (closure, options.fresh_dimension, False),
        "fresh training": (simulate, options.fresh_dimension, False),
        **{f"d = {d}": (simulate, d) for d in options.dimensions},
    }
    found = study.stages("evolution", lambda case: evolve(*case), work)
    theory, real = found["reused theory"], found[f"d = {large}"]
    theories = {"reused": theory, "fresh": found["fresh theory"]}
    theories["no memory"] = found["theory without memory"]
    runs = {"reused": real, "fresh": found["fresh training"]}
    agreements = {
        case: hf.compare(each, runs.get(case, real), quantities=CURVES)
        for case, each in theories.items()
    }
    misses = [found[f"d = {d}"].runs["overlap"] - theory.overlap.mean for d in options.dimensions]
    gaps = np.sqrt([np.mean(miss**2) for miss in misses])
    slope = float(hf.dynamics.fit_exponent(options.dimensions, gaps))
    verdicts = {case: each.verdict for case, each in agreements.items()}
    study.answer(
        f"Theory against simulation at d = {large}: {verdicts['reused']} on reused data, "
        f"{verdicts['fresh']} on fresh batches, and {verdicts['no memory']} without the memory "
        "term. The closures are conjectures checked numerically, not theorems."
    )
    if theory.status and np.isfinite(slope):
        study.answer(f"A run's gap to theory goes as d^{slope:.2f}; concentration predicts d^-0.5.")

    caption = (
        f"Lines are theory, and points {seeds} runs at d = {large} on reused data and d = "
        f"{options.fresh_dimension} on fresh batches. Both have two standard errors."
    )
    study.figure("curves", hf.plot.curves(theories, runs, quantities=CURVES), caption)
    rows = [{"theory": case, "comparison": each.summary} for case, each in agreements.items()]
    study.table("agreement", rows, "Each theory against its simulation.")
    measured = hf.dmft.Kernels.from_weights(real.runs["W"], theory.kernels.layers)
    figure = hf.plot.kernels(theory, measured, layers=[("V", "V"), ("U", "U"), ("V", "U")])
    caption = "The correlation and the response to a kick, over each block's diagonal."
    study.figure("kernels", figure, caption)
    if np.isfinite(slope):
        caption = "How far a single run on reused data lies from the theory."
        laws = np.array(options.dimensions), {"measured": gaps}, {"measured": -0.5}
        figure = hf.plot.power_laws(*laws, xlabel="dimension $d$", ylabel="RMS gap in the overlaps")
        study.figure("gap", figure, caption, evidence=hf.Evidence.MEASUREMENT)

    study.summary(
        gap_over_allowance={case: max(each.excess.values()) for case, each in agreements.items()},
        verdict=verdicts,
        status={name: each.status.name for name, each in found.items()},
        distance_slope=slope,
    )
    for name, each in found.items():
        stem = name.replace(" = ", "").replace(" ", "_")
        for field in (*CURVES, "gram"):
            study.arrays(**getattr(each, field).columns(f"{stem}_{field}"))
    study.arrays(correlation=theory.kernels.correlation, response=theory.kernels.response)
