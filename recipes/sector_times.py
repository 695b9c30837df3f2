"""When does each optimizer learn each Hermite sector of a three-layer hierarchy?

SGD, Adam, Muon and your own optimizers train on the same seeds, with the same aids and a tuned
rate. Muon at the spectral power 1 only normalises each matrix, so it separates the effect of
normalising from that of reshaping the spectrum.
"""

import functools
from collections.abc import Callable
from typing import Literal

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
BASELINE, MUON, CONTROL = "SGD", "Muon a=0", "Muon a=1"


class Options(hf.runner.OptimizerOptions):
    dimension: int = 1000
    """The input dimension."""
    data: Literal["fresh", "reused"] = "fresh"
    """A new batch at each step, or one data set for all steps."""
    samples: int | None = None
    """The size of each fresh batch (by default 2,000), or of the data set (160 for each input)."""
    powers: tuple[float, ...] = ()
    """Further spectral powers of Muon, beside 0 and 1."""
    momentum: float = 0.9
    """Of SGD, Adam and Muon. Zero gives the article's bare rule."""
    vector_rate: float = 0.01
    """Every optimizer leaves the biases and readouts to Adam at this rate."""
    coupling: float = 2.0
    """Multiplies A in the teacher, and so strengthens orders 3 and 4."""
    widths: tuple[int, int] = (8, 8)
    """The student's two hidden widths."""
    steps: int = 700
    """The length of every run."""
    seeds: int = 20
    """Paired runs at each of an optimizer's two best rates."""
    pilot_seeds: int = 4
    """Other runs at every rate, which pick those two."""
    rates: tuple[float, ...] = (0.025, 0.04, 0.064)
    """The rates that every optimizer tries. Spaced more widely, they can decide the ranking."""
    extend: int = 4
    """While an optimizer's best rate lies at an end, it tries up to this many more."""


QUICK: dict = {"dimension": 100, "samples": 300, "steps": 400, "seeds": 4, "extend": 1}
QUICK |= {"pilot_seeds": 2, "rates": (0.015, 0.04, 0.1)}


def run(options: Options, study: hf.runner.Study) -> None:
    d, fresh = options.dimension, options.data == "fresh"
    samples = (2000 if fresh else 160 * d) if options.samples is None else options.samples
    teacher = hf.models.hierarchy_teacher(options.coupling)
    init = functools.partial(hf.ThreeLayer.init, dimension=d, widths=options.widths, row_norm=0.3)
    data = hf.Gaussian(samples, reuse=not fresh)
    task = hf.Task(jax.jit(init)(study.key), teacher, data, init=init, random_frame=True)

    vectors = optax.adam(options.vector_rate)
    aids = hf.dynamics.Aids(options.momentum, decay_steps=options.steps, vectors=vectors)
    optimizers: dict[str, Callable] = {BASELINE: aids.sgd, "Adam": aids.adam}
    for power in (0.0, *options.powers, 1.0):
        # As an array the power is traced, so that all powers share one compiled program.
        optimizers[f"Muon a={power:g}"] = eqx.Partial(aids.muon, power=np.asarray(power, float))
    own = hf.runner.load_optimizers(options.optimizer)
    optimizers |= {name: aids.own(factory) for name, factory in own.items()}

    thresholds = hf.dynamics.SectorCrossings(hf.PopulationRisk(teacher)).feature_thresholds
    tune = hf.task.Tuning(
        options.steps,
        options.rates,
        thresholds,
        key=study.key,
        method=hf.Simulate(options.seeds),
        pilot=hf.task.Pilot(hf.Simulate(options.pilot_seeds), keep=2),
        extend=options.extend,
        stride=max(1, options.steps // 200),
        mesh=study.mesh,
    )
    panel = hf.runner.tune_panel(study, tune, task, optimizers)
    batches = f"fresh batches of {samples:,}" if fresh else f"{samples:,} reused samples"
    report(study, panel, f"d = {d:,}, {batches}, momentum {options.momentum:g}")


def report(study: hf.runner.Study, panel: hf.dynamics.Panel, setting: str) -> None:
    further = [name for name in panel.sweeps if name not in (BASELINE, "Adam", MUON, CONTROL)]
    pairs = [(name, BASELINE) for name in (MUON, *further)] + [(MUON, "Adam"), (MUON, CONTROL)]
    study.answer("Does Muon change when sectors are learned?")
    hf.runner.answer_panel(study, panel, pairs, f"This is one teacher, at {setting}.")
    study.text(
        "A sector is learned from the step after which its error stays below a tenth of the "
        "teacher's energy. All optimizers share the clipping, a cosine decay and Adam on the "
        "vectors. Intervals include the choice between each optimizer's two best rates."
    )
    for name in panel.sweeps:
        study.text(panel.describe(name))
    hf.runner.report_panel(study, panel, [*pairs, ("Adam", BASELINE), (CONTROL, BASELINE)])
