"""Does Muon change when each Hermite sector is learned, in the article's own small panel?

The bare rules at d = 3: gradient descent, Adam, Muon at four spectral powers and your own
optimizers, each with a tuned rate for matrices and one for vectors. `sector-times` asks the same
question at high dimension.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf

BASELINE, MUON, CONTROL = "gradient descent", "Muon a=0", "Muon a=1"
AIDED = "Muon a=0 with Adam's aids"
POWERS = {MUON: 0.0, "Muon a=1/7": 1 / 7, "Muon a=1/3": 1 / 3, CONTROL: 1.0}
FINALISTS = 3
"""So many pairs of rates go on from the tuning seeds to the paired seeds."""


class Options(hf.runner.TeacherOptions, hf.runner.OptimizerOptions):
    coupling: float = 2.0
    """Multiplies A in the built-in teacher, and so strengthens orders 3 and 4."""
    link: str = "he2"
    """he2, saturating or your own, for the student and the built-in teacher. Only he2 is fast."""
    dimension: int | None = None
    """The input dimension. By default that of the teacher."""
    widths: tuple[int, int] = (6, 4)
    """The student's two hidden widths."""
    data: Literal["exact", "fresh", "reused"] = "exact"
    """Train on the population risk, on a fresh batch at each step, or on one reused data set."""
    samples: int = 256
    """The size of each fresh batch, or of the reused data set."""
    noise: float = 0.0
    """The standard deviation of the label noise on fresh or reused data."""
    steps: int = 1000
    """The length of every run."""
    seeds: int = 48
    """Paired runs of each optimizer."""
    tuning_seeds: int = 4
    """Runs at each pair of rates."""
    rate_range: tuple[float, float] = (0.001, 0.3)
    """The least and the greatest learning rate tried."""
    rates: int = 6
    """How many rates are tried, for matrices and for vectors."""
    points: int = 1000
    """Quadrature points, for links other than he2."""

    def __post_init__(self) -> None:
        if self.noise and self.data == "exact":
            raise ValueError("Label noise needs samples: add --data fresh or --data reused.")
        if not 0 < self.rate_range[0] < self.rate_range[1] or self.rates < 2:
            raise ValueError("--rate-range must be positive and rise, and --rates be at least 2.")


QUICK = {"steps": 300, "seeds": 8, "rate_range": (0.003, 0.05), "rates": 3}


def run(options: Options, study: hf.runner.Study) -> None:
    rules: dict[str, Callable] = {BASELINE: optax.sgd, "Adam": optax.adam}
    # As an array the power is traced, so that the four share one compiled program.
    rules |= {name: eqx.Partial(hf.muon, power=np.asarray(a)) for name, a in POWERS.items()}
    rules |= hf.runner.load_optimizers(options.optimizer) | {AIDED: aided_muon}
    optimizers = {name: eqx.Partial(at_two_rates, rule) for name, rule in rules.items()}

    task, is_exact = build_task(options, study.key), options.link == "he2"
    risk = hf.PopulationRisk(task.teacher, points=None if is_exact else options.points)
    grid = np.geomspace(*options.rate_range, options.rates)
    simulate = functools.partial(hf.Simulate, points=options.points, test_samples=options.points)
    tune = hf.task.Tuning(
        options.steps,
        np.array(list(itertools.product(grid, grid))),
        hf.dynamics.SectorCrossings(risk).feature_thresholds,
        key=study.key,
        method=simulate(options.seeds),
        errors="sector_errors" if is_exact else risk.sector_errors,
        pilot=hf.task.Pilot(simulate(options.tuning_seeds), keep=FINALISTS),
        stride=1 if is_exact else 5,
        mesh=study.mesh,
    )
    panel = hf.runner.tune_panel(study, tune, task, optimizers)
    for name, sweep in panel.sweeps.items():  # To a search, rows are candidates and no grid.
        if np.isin(sweep.rate, grid[[0, -1]]).any():
            study.note(f"The best rates of {name} lie at the edge of the grid.")
    report(study, panel)

    best = tune.evolve(task, optimizers[panel.best], panel.sweeps[panel.best].rate)
    if not best.diverged.all():
        student = best.model(run=int(best.diverged.argmin()))
        study.save_model("student", student)
        report_teacher(study, risk, student)
    study.save_model("teacher", task.teacher)


def at_two_rates(rule: Callable, rates: jax.Array) -> optax.GradientTransformation:
    """One instance of the rule steps the matrices, and another the vectors."""
    matrix_rate, vector_rate = rates
    return hf.dynamics.Aids(clip=None, vectors=rule(vector_rate)).around(rule(matrix_rate))


def aided_muon(rate: float) -> optax.GradientTransformation:
    """Adam brings momentum and a rule for vectors, so a comparison with it must give Muon both."""
    return hf.muon(rate, momentum=0.9, nesterov=True, vector_optimizer=optax.adam(rate))


def build_task(options: Options, key: jax.Array) -> hf.Task:
    teacher = options.load_teacher()
    init = functools.partial(
        hf.ThreeLayer.init,
        dimension=teacher.dimension if options.dimension is None else options.dimension,
        widths=options.widths,
        row_norm=0.1 * teacher.k**0.5,
        links=hf.runner.load_link(options.link),
    )
    samples = None if options.data == "exact" else options.samples
    data = hf.Gaussian(samples, reuse=options.data == "reused", noise=options.noise)
    return hf.Task(init(key), teacher, data, init=init)


def report(study: hf.runner.Study, panel: hf.dynamics.Panel) -> None:
    pairs = [(name, BASELINE) for name in panel.sweeps if name not in (BASELINE, "Adam", AIDED)]
    told = [(MUON, BASELINE), *(pair for pair in pairs if pair[0] not in POWERS)]
    setting = "This is one teacher, with constant rates and no clipping."
    hf.runner.answer_panel(study, panel, told, setting)
    pairs += [(MUON, CONTROL), (AIDED, "Adam")]
    hf.runner.report_panel(study, panel, pairs, times="medians")


def report_teacher(study: hf.runner.Study, risk: hf.PopulationRisk, student: hf.ThreeLayer) -> None:
    exactness = jax.device_get(risk.report(student))
    rows = [
        {"order": r, "teacher's energy": e, "quadrature error": exactness.sector_errors_error[r]}
        for r, e in enumerate(np.asarray(risk.teacher_energy))
    ]
    rows.append({"order": "above 4 (the floor)", "teacher's energy": risk.floor})
    caption = "The teacher, and the error of each sector's quadrature at one trained student."
    study.table("teacher", rows, caption, evidence=exactness.evidence)
