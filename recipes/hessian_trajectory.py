"""When does training detach an outlier that is aligned with the teacher?

Descent, Adam and Muon train on one reused data set. The Hessian of those samples, and that of fresh
ones, is predicted and measured along the way, and its outliers are mapped over step and ratio.
"""

import functools
import math
from typing import Literal

import equinox as eqx
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
LEVELS = {"prediction": hf.Evidence.CONJECTURE, "points": hf.Evidence.MEASUREMENT}
OPTIMIZERS = ("descent", "Adam", "Muon")
SIDES = {"left": "below the bulk", "right": "above the bulk"}
HISTORY = 1800  # The determinant's rows, 3 m^2 for each step, up to which the region is mapped.


class Options(hf.runner.TeacherOptions):
    link: str = "saturating"
    """saturating, he2 or your own, for the student and the built-in teacher."""
    widths: tuple[int, int] = (2, 1)
    """The student's two hidden widths."""
    overlap: float = 0.15
    """The norm of each row's start along the teacher. The rest of it has norm 0.5."""
    optimizers: tuple[str, ...] = OPTIMIZERS
    """Any of descent, Adam and Muon."""
    ratio: float = 16.0
    """n/d, for the training set and for each fresh sample."""
    ratios: tuple[float, ...] = (4.0, 8.0)
    """Further ratios at which the region with an aligned outlier is mapped."""
    clip: float | None = None
    """The largest absolute eigenvalue left in a sample's block. Training is not changed."""
    learning_rate: float = 0.6
    """Descent's step. Adam takes a quarter and Muon a fifth, over sqrt(d) on V and U. All clip
    their gradient at norm 1."""
    steps: int = 20
    """The length of every run."""
    checkpoints: int = 5
    """How many Hessians follow the one at step 0. They must divide the steps."""
    dimensions: tuple[int, ...] = (256,)
    """Dimensions at which the last Hessians are measured. The path is shown for the largest."""
    seeds: int = 8
    """Simulated runs at each dimension, each with its own data."""
    samples: int = 8192
    """Quadrature nodes of each prediction for fresh samples."""

    def __post_init__(self) -> None:
        levels = self.ratio, *self.ratios, self.learning_rate, 1 if self.clip is None else self.clip
        if min(levels) <= 0 or self.seeds < 2 or not self.dimensions:
            raise ValueError("Give positive ratios, clip and rate, a dimension and two seeds.")
        if min(self.steps, self.checkpoints) < 1 or self.steps % self.checkpoints:
            raise ValueError("--steps must be a positive multiple of --checkpoints.")
        if not self.optimizers or not set(self.optimizers) <= set(OPTIMIZERS):
            raise ValueError(f"--optimizers takes {', '.join(OPTIMIZERS)}, not {self.optimizers}.")


QUICK: dict = {"optimizers": ("Muon",), "ratios": (4.0,), "steps": 8, "checkpoints": 1}
QUICK |= {"seeds": 2, "samples": 1024}


def run(options: Options, study: hf.runner.Study) -> None:
    d, clip = max(options.dimensions), options.clip
    steps = range(0, options.steps + 1, options.steps // options.checkpoints)
    width = sum(options.widths)
    early = [t for t in steps if 3 * width**2 * t <= HISTORY]
    early = early if len(early) > 1 else [0, max(1, HISTORY // (3 * width**2))]
    problem = functools.cache(functools.partial(build, options, study))
    # The determinant needs eight coordinates for each direction that training reveals.
    copies = math.ceil(8 * (3 * width * (early[-1] + 1) + problem(d)[0].teacher.k) / d)
    limit, simulate = hf.Limit(max(copies, 2), solves=2, probes=0), hf.Simulate(options.seeds)
    solve = functools.partial(hf.hessian_spectrum, clip=clip, leading=1)

    def evolve(name: str, d: int, method: hf.task.AbstractMethod) -> hf.task.Evolution:
        task, optimizers = problem(d)
        train = functools.partial(hf.evolve, task, optimizers[name], steps[-1], key=study.key)
        return study.stage(f"{name}, {type(method).__name__}, d {d}", lambda: train(method=method))

    def spectra(label: str, evolution: hf.task.Evolution, steps: range) -> dict:
        """By the kind of samples, and then by step."""

        def one(kind: Literal["training", "fresh"], t: int) -> hf.spectra.Spectrum:
            by_nodes = hf.spectra.Determinant(options.samples) if kind == "fresh" else None
            route = by_nodes if evolution.method is limit else None
            stage = f"{label}, {kind} spectrum at step {t}"
            return study.stage(stage, lambda: solve(evolution, kind, t, route=route))

        found = {kind: {t: one(kind, t) for t in steps} for kind in ("training", "fresh")}
        note_troubles(study, label, found)
        return found

    # Two solves say little about their own error, but the runs' scatter gives it too.
    runs_per_copy = options.seeds / (limit.solves * max(copies, 2))
    paths, regions, sectors, gaps = {}, {}, {}, []
    for name in study.progress(dict.fromkeys(options.optimizers), "Optimizers"):
        theory, ratios = evolve(name, d, limit), [options.ratio, *options.ratios]
        predicted = spectra(f"{name}, predicted", theory, steps)
        for size in sorted(set(options.dimensions)):
            real, at = evolve(name, size, simulate), steps if size == d else steps[-1:]
            measured = spectra(f"{name}, measured at d {size}", real, at)
            gaps += gap_rows(name, size, predicted, measured, runs_per_copy * size / d)
        paths[name] = predicted, measured
        region = functools.partial(hf.spectra.outlier_region, theory, ratios, early, clip=clip)
        regions[name] = study.stage(f"{name}, region", region)
        sectors[name] = study.stage(f"{name}, sectors", functools.partial(sector_errors, theory))

    energy = np.asarray(hf.PopulationRisk(problem(d)[0].teacher).teacher_energy)
    answer_timing(study, options.ratio, regions, sectors, energy)
    answer_agreement(study, [row for row in gaps if row["dimension"] == d], paths)
    study.answer(
        f"Blocks are {'raw' if clip is None else f'clipped at {clip:g}'}. The rates are "
        "not tuned, so the steps rank no optimizer."
    )
    caption = (
        f"At ratio {options.ratio:g}. Points are means over {options.seeds} runs. Those inside the "
        "shading are outliers in a gap between two bands."
    )
    study.figure("trajectory", hf.plot.trajectories(paths), caption, evidence=LEVELS)
    if len(set(ratios)) > 1:
        caption = "The Hessian of the training samples. Dots mark the points that were solved."
        figure = hf.plot.outlier_region(regions)
        study.figure("region", figure, caption, evidence=hf.Evidence.CONJECTURE)
    study.table("gaps", gaps, report=False)
    study.arrays(steps=steps, sector_errors=list(sectors.values()))


def build(options: Options, study: hf.runner.Study, d: int) -> tuple[hf.Task, dict]:
    """The task and the optimizers. The start's overlaps and head are the same at every `d`."""
    teacher = options.load_teacher()
    k, width, random = teacher.k, sum(options.widths), np.random.default_rng(study.seed)
    if d <= k + width:
        raise ValueError(f"Each dimension must be over {k + width}, to leave room for a bulk.")
    along = random.normal(size=(width, k))
    along *= options.overlap / np.linalg.norm(along, axis=1, keepdims=True)
    rows = np.linalg.qr(random.normal(size=(d, k + width)))[0].T.astype(study.dtype)
    head = hf.ThreeLayer.init(study.key, 1, options.widths, links=hf.runner.load_link(options.link))
    W = (along @ rows[:k] + 0.5 * rows[k:]).astype(study.dtype)
    teacher = hf.Teacher(teacher.target, basis=rows[:k])
    data = hf.Gaussian(round(options.ratio * d))
    rate, small = options.learning_rate, d**-0.5

    def shrink(step: hf.ThreeLayer, _: object) -> hf.ThreeLayer:
        return eqx.tree_at(lambda m: (m.V, m.U), step, replace_fn=lambda x: small * x)

    rules = {
        "descent": optax.sgd(rate),
        "Adam": optax.chain(optax.adam(rate / 4), optax.stateless(shrink)),
        "Muon": hf.muon(rate / 5, clocks={"V": small, "U": small}),
    }
    clip = optax.clip_by_global_norm(1)
    clipped = {name: optax.chain(clip, rule) for name, rule in rules.items()}
    return hf.Task(hf.ThreeLayer.from_parts(W, head.head), teacher, data), clipped


def sector_errors(evolution: hf.task.Evolution) -> np.ndarray:
    """Their means. Reading them repeats the runs, which is worth a stage."""
    return np.asarray(evolution.sector_errors)[0]


def note_troubles(study: hf.runner.Study, label: str, paths: dict) -> None:
    """One note for each bad status, with the steps at which either kind of samples has it."""
    steps: dict[str, set[int]] = {}
    for path in paths.values():
        for t, found in path.items():
            if not found.status:
                steps.setdefault(found.status.message, set()).add(t)
    for message, at in steps.items():
        study.note(f"{label}, at the steps {', '.join(map(str, sorted(at)))}: {message}.")


def gap_rows(name: str, d: int, predicted: dict, measured: dict, runs_per_copy: float) -> list:
    """The gaps of the extreme eigenvalues, as shares of the spectrum's width."""
    rows = []
    for kind, path in measured.items():
        for t, found in path.items():
            mean, error = predicted[kind][t].extremes
            error = np.maximum(error, found.extremes.error * runs_per_copy**0.5)
            gaps = abs(mean - found.extremes.mean) / np.ptp(mean)
            errors = np.hypot(error, found.extremes.error) / np.ptp(mean)
            worst = np.argmax(gaps - 2 * errors)
            row = {"optimizer": name, "dimension": d, "samples": kind, "step": t}
            rows.append(row | {"gap": gaps[worst], "gap_error": errors[worst]})
    return rows


def when(found: hf.spectra.Detachment) -> str:
    if found.outcome == "detaches":
        return f"from {found.varied} {found.value:.1f}"
    if found.outcome == "already":
        return f"already at {found.varied} {found.points[0]:g}"
    return f"at no {found.varied} up to {found.points[-1]:g}"


def answer_timing(
    study: hf.runner.Study, ratio: float, regions: dict, sectors: dict, energy: np.ndarray
) -> None:
    rows = []
    orders = [r for r in (2, 3, 4) if energy[r] > 1e-3 * energy[1:].sum()]
    for (name, region), errors in zip(regions.items(), sectors.values()):
        times = hf.dynamics.learning_times(errors, energy / 2)
        risk = errors[:, 1:].sum(1) / energy[1:].sum()
        places = []
        for side in region.margins:
            step = region.critical_step(side, ratio)
            least = region.critical_ratio(side, region.steps[-1])
            first, error = (0, 0) if step.outcome == "already" else step.value
            around = np.interp([first - error, first, first + error], np.arange(len(risk)), risk)
            places.append(f"{SIDES[side]} {when(step)}")
            row: dict = {"optimizer": name, "side": side, "outcome": step.outcome}
            row |= {"risk": hf.Estimate(around[1], np.ptp(around) / 2)}
            row |= {"step": step.value, "last_ratio": least.value}
            rows.append(row | {f"order_{r}": times[r] for r in orders})
        if places:
            study.answer(f"Under {name}, an aligned outlier lies {', and '.join(places)}.")
        if len(region.margins) < 2:
            study.note(f"Under {name} the blocks are unbounded on a side, which has no transition.")
        if not region.status:
            study.note(f"The region of {name}: {region.status.message}.")
    caption = (
        "step is where the outlier appears, and risk the share of the teacher's variance left "
        "then. last_ratio is the critical ratio at the last step, and order_r a learning time."
    )
    if rows:
        study.table("timing", rows, caption, evidence=hf.Evidence.CONJECTURE)


def answer_agreement(study: hf.runner.Study, gaps: list[dict], paths: dict) -> None:
    agree = sum(row["gap"] <= 2 * row["gap_error"] + 0.02 for row in gaps)
    pairs = [(x["training"][t], x["fresh"][t]) for x, _ in paths.values() for t in x["fresh"]]
    study.answer(
        f"At d = {gaps[0]['dimension']}, {agree} of {len(gaps)} measured Hessians have both "
        "extremes within two errors plus 2% of the spectrum's width of the prediction; the worst "
        f"gap is {max(row['gap'] for row in gaps):.1%}. The predictions for training and for fresh "
        f"samples differ by up to {max(one.gap(other).mean for one, other in pairs):.1%}."
    )
