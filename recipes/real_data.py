"""When does each optimizer begin to use more of real images than their means and covariances?

A network trains on three data sets: a Gaussian mixture with the class means and one pooled
covariance, one with each class's own covariance, and the real data. All three are scored on
held-out real data. Where two curves part, the optimizer has begun to use the next kind of
structure (after Refinetti, Ingrosso and Goldt, arXiv 2211.11567). A fourth run, with the
network's features frozen, shows when it begins to learn any.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
BASELINE, SCORE = "SGD", "loss on held-out real data"
POOLED, TWIN, REAL = "pooled twin", "class twin", "real data"
BEYOND = "more than covariances"
LAZY, FEATURES = "frozen features", "learned features"
RUNGS = {"class covariances": (POOLED, TWIN), BEYOND: (TWIN, REAL), FEATURES: (LAZY, REAL)}
BOTH = (hf.Evidence.CONJECTURE, hf.Evidence.MEASUREMENT)
SHARES = {"tuned": 1, "half": 0.5}  # Of the tuned rate.

Partings = dict[tuple[str, str], hf.dynamics.Parting]  # By setting and rung.


class Options(hf.runner.DataOptions, hf.runner.OptimizerOptions):
    width: int = 64
    """Of the hidden ReLU layer."""
    steps: int = 200
    """The length of every run."""
    batch_size: int = 128
    """Examples in a step."""
    seeds: int = 12
    """Paired runs. The rates are tuned on as many others."""
    rates: tuple[float, ...] = (0.02, 0.04, 0.08, 0.16)
    """The rates that every optimizer tries. It goes on while its best lies at an end."""
    margin: float = 0.1
    """Two curves have parted once their gap stays above this share of the lower."""
    examples: int = 5000
    """A larger training or test set is cut to this size."""
    inputs: int = 256
    """Larger images are averaged down to this many pixels."""
    narrow_steps: int = 40
    """Of the narrow network that is compared with theory."""


QUICK = {"width": 32, "steps": 100, "seeds": 4, "rates": (0.04, 0.12), "narrow_steps": 10}


def gaussian_stand_in(real: hf.Task, key: jax.Array) -> hf.Task:
    """A data set of the same sizes that has nothing beyond its means and covariances."""
    twin, (train_key, test_key) = real.twin(), jax.random.split(key)
    test = twin.examples(test_key, len(real.data.held_out.y))
    training = twin.examples(train_key, real.data.samples)
    return real.with_data(hf.Dataset(*training, test, batch_size=real.data.batch_size))


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    limits = {"most_examples": options.examples, "most_inputs": options.inputs}
    data = hf.runner.load_data(
        options.data, batch_size=options.batch_size, note=study.note, **limits
    )
    tune_key, run_key, null_key = jax.random.split(study.key, 3)
    real = hf.runner.mlp_task(data, options.width, depth=1)
    twins = {POOLED: real.twin(pooled=True), TWIN: real.twin()}
    null, lazy = gaussian_stand_in(real, null_key), real.linearised()
    null_twins = {TWIN: null.twin()}

    aids = hf.dynamics.Aids(decay_steps=options.steps, vectors=optax.adam(0.003))
    own = hf.runner.load_optimizers(options.optimizer)
    optimizers = aids.standard({"Muon": 0.0}) | {name: aids.own(f) for name, f in own.items()}
    # A twin's own test loss is not used, so it gets few samples.
    method, stride = hf.Simulate(options.seeds, test_samples=8), max(1, options.steps // 100)
    tune = hf.task.Tuning(
        options.steps, options.rates, key=tune_key, method=method, stride=stride, mesh=study.mesh
    )
    tune.check(real, optimizers)
    again = dataclasses.replace(tune, key=run_key)

    def climb(task: hf.Task, twins: dict, factory: Callable, rate: np.ndarray) -> dict:
        """Each run's loss on the held-out examples of `task`, after training on each data set."""
        scored = {SCORE: hf.task.TestLoss(task)}
        curves = {
            name: again.evolve(twin, factory, rate, observables=scored).runs[SCORE]
            for name, twin in twins.items()
        }
        evolution = again.evolve(task, factory, rate)
        return curves | {REAL: evolution.runs["test_loss"], "steps": evolution.record_steps}

    def measure(factory: Callable) -> dict:
        # The lazy twin has a rate of its own, since a shared one would flatter the real network.
        sweep, lazy_sweep = tune(real, factory), tune(lazy, factory)
        found: dict = {"sweep": sweep, "lazy sweep": lazy_sweep}
        for setting, share in SHARES.items():
            frozen = again.evolve(lazy, factory, share * lazy_sweep.rate).runs["test_loss"]
            found[setting] = climb(real, twins, factory, share * sweep.rate) | {LAZY: frozen}
        return found | {"null": climb(null, null_twins, factory, sweep.rate)}

    found = study.stages("With its twins", measure, optimizers)
    partings = {name: partings_of(each, options.margin) for name, each in found.items()}
    answer(options, study, partings)
    report(study, found, partings)
    draw_theory(options, study, data)


def partings_of(found: dict, margin: float) -> Partings:
    def parting(curves: dict, upper: str, lower: str) -> hf.dynamics.Parting:
        return hf.dynamics.Parting.of(curves[upper], curves[lower], curves["steps"], margin)

    cases = [*itertools.product(SHARES, RUNGS), ("null", BEYOND)]
    return {(setting, rung): parting(found[setting], *RUNGS[rung]) for setting, rung in cases}


def when(partings: Partings, rung: str, steps: int) -> str:
    """When one optimizer begins to use one kind of structure."""
    each = partings["tuned", rung]
    if not each.status:
        return "diverged"
    if not np.isfinite(each.step.high):
        return f"not clearly within {steps} steps"
    # A twin is fitted to finitely many examples, and so in the end falls behind Gaussian data too.
    if rung == BEYOND and each.against(partings["null", rung]) < 1:
        return "not clearly sooner than on data that are Gaussian"
    return f"from step {each.step:.0f}, at a loss of {each.loss:.2f}"


def answer(options: Options, study: hf.runner.Study, found: dict[str, Partings]) -> None:
    sides, clear = {}, []
    for rung in RUNGS:
        parts = [f"{name} {when(each, rung, options.steps)}" for name, each in found.items()]
        study.answer(f"Using {rung}: {'; '.join(parts)}.")
        for name in list(found)[1:]:
            # A higher or lower loss counts only if it holds at the tuned rates and at half of them.
            tuned, half = (found[name][s, rung].against(found[BASELINE][s, rung]) for s in SHARES)
            sides[f"{name}, {rung}"] = side = tuned if tuned == half else 0
            if side:
                clear.append(f"{name} uses {rung} from a {'higher' if side > 0 else 'lower'} loss")
    gains = {name: each["tuned", FEATURES].gap for name, each in found.items()}
    ends = "; ".join(f"{name} {gain:+.3f}" for name, gain in gains.items())
    study.answer(f"The loss that each saves by the end, against its own tuned lazy twin: {ends}.")
    study.answer(
        f"Against {BASELINE}, both at the tuned rates and at half of them: "
        f"{'; '.join(clear) or 'no difference is resolved on the clock of the loss'}."
    )
    study.answer(
        f"Brackets are 95% intervals over {options.seeds} seeds, for one split of one data set. "
        f"Curves have parted once they stay {options.margin:.0%} apart."
    )
    study.summary(optimizers=list(found), against_baseline=sides, gain_over_lazy=gains)


def report(study: hf.runner.Study, found: dict[str, dict], partings: dict[str, Partings]) -> None:
    steps, rows, losses = found[BASELINE]["tuned"]["steps"], [], []
    figure, axes = hf.plot.subplots(1, len(found), sharey=True)
    for axis, (name, own) in zip(axes, found.items()):
        ladder = {data: own["tuned"][data] for data in (POOLED, TWIN, REAL, LAZY)}
        losses.append(list(ladder.values()))
        hf.plot.bands(steps, ladder, ax=axis)
        axis.set(title=hf.plot.literal(name), xlabel="step")
        for (setting, rung), each in partings[name].items():
            row = {"optimizer": name, "setting": setting, "structure": rung, "step": each.step}
            rows.append(row | {"loss": each.loss, "gap": each.gap, "status": each.status.name})
            if setting == "tuned":
                axis.plot(each.step.value, each.loss.value, "ko", fillstyle="none", markersize=9)
    axes[0].set_ylabel(SCORE)
    hf.plot.legend(figure)
    caption = "Medians and quartiles by training data. At a ring, one curve leaves another."
    study.figure("ladder", figure, caption)
    caption = (
        "Where curves part, and their last gap. Each optimizer has one rate for all data sets, "
        'tuned on the real one. "half" halves it, and "null" replaces the real data by a sample of '
        f"their twin. With {LAZY}, the rate is tuned apart."
    )
    study.table("partings", rows, caption)
    sweeps = {name: each["sweep"] for name, each in found.items()}
    sweeps |= {f"{name}, lazy": each["lazy sweep"] for name, each in found.items()}
    panel = hf.dynamics.Panel(sweeps)
    study.table("tuning", panel.tuning(), "On other seeds.")
    for warning in panel.warnings:
        study.note(warning)
    study.arrays(steps=steps, losses=np.array(losses))


def draw_theory(options: Options, study: hf.runner.Study, data: hf.Dataset) -> None:
    """The mean-field limit of a narrow network's twin, over runs on the twin and on real data."""
    real = hf.runner.mlp_task(hf.Dataset(data.x, data.y, data.held_out), 8, depth=1)
    twin, seeds = real.twin(), hf.Simulate(options.seeds)
    evolve = functools.partial(
        hf.evolve,
        optimizer=optax.adam(0.02),
        steps=options.narrow_steps,
        key=study.key,
        observables={SCORE: hf.task.TestLoss(real)},
        mesh=study.mesh,
    )
    limit = study.stage("limit", lambda: evolve(twin, method=hf.Limit(8, options.seeds, probes=0)))
    runs = study.stages("narrow", functools.partial(evolve, method=seeds), {TWIN: twin, REAL: real})
    agreement = hf.compare(limit, runs[TWIN])
    figure = hf.plot.curves({TWIN: limit}, runs, quantities=["train_loss", SCORE])
    caption = f"Eight hidden units under full-batch Adam. Limit against twin: {agreement.summary}"
    study.figure("theory", figure, caption, evidence=BOTH)
    study.summary(limit_against_twin=agreement.verdict)
