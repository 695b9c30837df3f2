"""Does Muon change how much data is needed, or only the clock?

For each Hermite sector, find the number of samples from which a tuned optimizer learns it by the
end of a long run, and fit that number against the dimension.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
BASELINE, MUON = "SGD", "Muon a=0"


class Options(hf.runner.Options):
    dimensions: tuple[int, ...] = (16, 32, 64)
    """The input dimensions."""
    ratios: tuple[float, ...] = (2.5, 5, 10, 20, 40, 80, 160)
    """The numbers of samples for each input among which the search moves."""
    data: Literal["reused", "fresh"] = "reused"
    """One data set for all steps, or as many samples in all, split into fresh batches."""
    normalised: bool = False
    """Add the control a=1, which normalises each matrix but keeps its spectrum."""
    without_order_two: bool = False
    """Take the teacher's part of order 2 out of the labels."""
    steps: int = 400
    """The length of every run."""
    seeds: int = 12
    """Paired runs at each rate."""
    rates: tuple[float, ...] = (0.05, 0.15)
    """The rates that every optimizer tries at every number of samples."""
    extend: int = 1
    """While the best rate lies at an end, up to this many more are tried."""
    widths: tuple[int, int] = (8, 8)
    """The student's two hidden widths."""

    def __post_init__(self) -> None:
        if len(set(self.dimensions)) < 2:
            raise ValueError("--dimensions needs two or more different values, to fit a power.")


QUICK = {"dimensions": (6, 12), "ratios": (4, 100), "steps": 300, "seeds": 4, "extend": 0}
QUICK |= {"widths": (5, 5)}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    teacher: Callable = hf.models.hierarchy_teacher(2.0)
    if options.without_order_two:
        teacher = hf.hermite.table_of(teacher, [1, 1, 0, 1, 1])
    aids = hf.dynamics.Aids(decay_steps=options.steps, vectors=optax.adam(0.01))
    optimizers = aids.standard({MUON: 0} | ({"Muon a=1": 1} if options.normalised else {}))
    thresholds = hf.dynamics.SectorCrossings(hf.PopulationRisk(teacher)).feature_thresholds
    tune = hf.task.Tuning(
        options.steps,
        options.rates,
        thresholds,
        key=study.key,
        method=hf.Simulate(options.seeds),
        goal="risk",
        extend=options.extend,
        stride=options.steps,
        mesh=study.mesh,
    )
    # With fresh batches, a number of samples is a whole number of batches.
    unit = options.steps if options.data == "fresh" else 1

    def search(task: hf.Task, factory: Callable) -> hf.dynamics.SampleThreshold:
        def task_of(samples: int) -> hf.Task:
            return task.with_data(hf.Gaussian(samples // unit, reuse=options.data == "reused"))

        sizes = [unit * max(1, round(ratio * task.dimension / unit)) for ratio in options.ratios]
        return tune.over_samples(task_of, factory, sizes)

    draw = functools.partial(hf.ThreeLayer.init, widths=options.widths, row_norm=0.3)
    dimensions, by_size = sorted(set(options.dimensions)), []
    for d in study.progress(dimensions, "Searching"):
        init = functools.partial(draw, dimension=d)
        model = jax.jit(init)(study.key)
        task = hf.Task(model, teacher, hf.Gaussian(1), init=init, random_frame=True)
        by_size.append(study.stages(f"d = {d}", functools.partial(search, task), optimizers))
    report(study, dimensions, {name: [each[name] for each in by_size] for name in optimizers})


def report(study: hf.runner.Study, dimensions: list[int], found: dict[str, list]) -> None:
    sweep = found[MUON][0].sweeps[0]
    orders = np.flatnonzero(np.isfinite(sweep.thresholds))
    interval = functools.partial(hf.dynamics.Interval.of, seeds=sweep.seeds)
    draws = {name: np.stack([each.draws for each in series]) for name, series in found.items()}
    slopes = {name: interval(hf.dynamics.fit_exponent(dimensions, n)) for name, n in draws.items()}
    # Zero and inf stand for thresholds outside the search, which give no ratio.
    logs = {name: np.log(np.where((n > 0) & (n < np.inf), n, np.nan)) for name, n in draws.items()}
    ratios = {
        name: interval(np.exp((logs[MUON] - logs[name]).mean(0))) for name in found if name != MUON
    }
    words = {1: "more", -1: "fewer"}
    sides = {r: ratios[BASELINE].at(r).side(1) for r in orders}
    moved = [f"{words[side]} samples for order {r}" for r, side in sides.items() if side]
    if moved:
        study.answer(f"It changes the data: {MUON} needs {' and '.join(moved)} than tuned SGD.")
    elif np.isinf(ratios[BASELINE].high[orders]).all():
        study.answer("No verdict: the thresholds lie outside --ratios, or the runs are too short.")
    else:
        study.answer(f"These runs do not show that {MUON} needs another amount of data than SGD.")
    factors = ", ".join(f"order {r} {ratios[BASELINE].at(r):.2f}" for r in orders)
    powers = ", ".join(f"order {r} {slopes[MUON].at(r):.2f}" for r in orders)
    study.answer(
        f"Its samples over SGD's: {factors}. They grow as these powers of d: {powers}. Brackets "
        f"are 95% intervals over {sweep.seeds} paired seeds, on one teacher."
    )
    study.text(
        "A sector is learned when its median error ends below a tenth of the teacher's energy. A "
        "value is nan, and an end infinite, where a threshold left the range searched."
    )

    rows = [{"against": n, "order": r, "ratio": ratios[n].at(r)} for n in ratios for r in orders]
    caption = f"The samples of {MUON} over those of the others, as a geometric mean over d."
    study.table("ratios", rows, caption)
    by_order = {f"order {r}": {n: interval(draws[n][..., r].T) for n in draws} for r in orders}
    caption = "The samples from which each sector is learned, with 95% intervals and power laws."
    study.figure("thresholds", hf.plot.scalings(dimensions, by_order), caption)
    rows = [
        {"optimizer": name, "order": r, "d": d, "samples": each.samples.at(r)}
        for name, series in found.items()
        for r in orders
        for d, each in zip(dimensions, series)
    ]
    study.table("thresholds", rows, "Zero and inf lie outside the search.")
    rows = [
        {"optimizer": n, "order": r, "exponent": slopes[n].at(r)} for n in found for r in orders
    ]
    study.table("exponents", rows, "Fitted powers of d.")
    rows = [
        {"optimizer": name, "d": d, "samples": n, "rate": tuned.rate, "at edge": tuned.at_edge}
        | {"risk": tuned.risk}
        for name, series in found.items()
        for d, each in zip(dimensions, series)
        for n, tuned in zip(each.sizes, each.sweeps)
    ]
    if edges := sum(bool(row["at edge"]) for row in rows):
        study.note(f"{edges} of {len(rows)} best rates lie at an edge; see search.csv.")
    study.table("search", rows, report=False)
