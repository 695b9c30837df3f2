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
from pathlib import Path

import equinox as eqx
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
MEASURED = hf.Evidence.MEASUREMENT


@dataclasses.dataclass(frozen=True)
class Options:
    data: Path | None = None
    """A .npz file with x_train, y_train, x_test and y_test. By default scikit-learn's digits."""
    optimizer: tuple[str, ...] = ()
    """A factory f(learning_rate) of your own, as module:function or file.py:function."""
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


def task_on(data: hf.Dataset, width: int, key: jax.Array) -> hf.Task:
    inputs, classes = data.x.shape[1], int(data.y.max()) + 1

    def init(key: jax.Array) -> eqx.nn.MLP:
        return eqx.nn.MLP(inputs, classes, width, 1, key=key)

    loss = optax.softmax_cross_entropy_with_integer_labels
    return hf.Task(init(key), data=data, loss=loss, init=init)


def gaussian_stand_in(real: hf.Task, key: jax.Array) -> hf.Task:
    """A data set of the same sizes that has nothing beyond its means and covariances."""
    twin, (train_key, test_key) = real.twin(), jax.random.split(key)
    test = twin.examples(test_key, len(real.data.held_out.y))
    training = twin.examples(train_key, real.data.samples)
    return real.with_data(hf.Dataset(*training, test, batch_size=real.data.batch_size))


def climb(
    tune: hf.task.Tuning,
    real: hf.Task,
    twins: dict[str, hf.Task],
    factory: Callable,
    rate: np.ndarray,
) -> dict[str, np.ndarray]:
    """Each run's loss on the held-out examples of `real`, after training on each data set."""
    scored = {SCORE: hf.task.TestLoss(real)}
    curves = {
        name: tune.evolve(twin, factory, rate, observables=scored).runs[SCORE]
        for name, twin in twins.items()
    }
    evolution = tune.evolve(real, factory, rate)
    return curves | {REAL: evolution.runs["test_loss"], "steps": evolution.record_steps}


def run(options: Options, study: hf.runner.Study) -> None:
    limits = {"most_examples": options.examples, "most_inputs": options.inputs}
    data = hf.runner.load_data(
        options.data, batch_size=options.batch_size, note=study.note, **limits
    )
    tune_key, run_key, null_key = jax.random.split(study.key, 3)
    real = task_on(data, options.width, run_key)
    twins = {POOLED: real.twin(pooled=True), TWIN: real.twin()}
    null, lazy = gaussian_stand_in(real, null_key), real.linearised()
    null_twins = {TWIN: null.twin()}

    aids = hf.dynamics.Aids(decay_steps=options.steps, vectors=optax.adam(0.003))
    own = hf.runner.load_optimizers(options.optimizer)
    optimizers = aids.standard({"Muon": 0.0}) | {name: aids.own(f) for name, f in own.items()}
    # A twin's own test loss is not used, so it gets few samples.
    method, stride = hf.Simulate(options.seeds, test_samples=8), max(1, options.steps // 100)
    tune = hf.task.Tuning(
        options.steps,
        options.rates,
        key=tune_key,
        method=method,
        stride=stride,
        mesh=study.mesh,
    )
    tune.check(real, optimizers)
    again = dataclasses.replace(tune, key=run_key)

    def measure(factory: Callable) -> dict:
        # The lazy twin has a rate of its own, since a shared one would flatter the real network.
        sweep, lazy_sweep = tune(real, factory), tune(lazy, factory)
        found: dict = {"sweep": sweep, "lazy sweep": lazy_sweep}
        for setting, share in {"tuned": 1, "half": 0.5}.items():
            frozen = again.evolve(lazy, factory, share * lazy_sweep.rate).runs["test_loss"]
            found[setting] = climb(again, real, twins, factory, share * sweep.rate) | {LAZY: frozen}
        return found | {"null": climb(again, null, null_twins, factory, sweep.rate)}

    found = {
        name: study.stage(f"{name}, with its twins", functools.partial(measure, optimizers[name]))
        for name in study.progress(list(optimizers), "Tuning and running")
    }
    answer(options, study, found)
    report(options, study, found)
    draw_theory(options, study, data)


def parting(curves: dict, rung: str, margin: float) -> hf.dynamics.Parting:
    upper, lower = RUNGS[rung]
    return hf.dynamics.Parting.of(curves[upper], curves[lower], curves["steps"], margin)


def when(found: dict, rung: str, options: Options) -> str:
    """When one optimizer begins to use one kind of structure."""
    each = parting(found["tuned"], rung, options.margin)
    if not each.status:
        return "diverged"
    if not np.isfinite(each.step.high):
        return f"not clearly within {options.steps} steps"
    # A twin is fitted to finitely many examples, and so in the end falls behind Gaussian data too.
    if rung == BEYOND and each.against(parting(found["null"], rung, options.margin)) < 1:
        return "not clearly sooner than on data that are Gaussian"
    return f"from step {each.step:.0f}, at a loss of {each.loss:.2f}"


def against_baseline(found: dict, baseline: dict, rung: str, options: Options) -> int:
    """1 or -1 if it parts at a higher or lower loss, at the tuned rates and at half of them."""
    sides = set()
    for setting in ("tuned", "half"):
        ours, theirs = (parting(each[setting], rung, options.margin) for each in (found, baseline))
        sides.add(ours.against(theirs))
    return sides.pop() if len(sides) == 1 else 0


def answer(options: Options, study: hf.runner.Study, found: dict[str, dict]) -> None:
    sides, clear = {}, []
    for rung in RUNGS:
        parts = [f"{name} {when(each, rung, options)}" for name, each in found.items()]
        study.answer(f"Using {rung}: {'; '.join(parts)}.")
        for name in list(found)[1:]:
            side = sides[f"{name}, {rung}"] = against_baseline(
                found[name], found[BASELINE], rung, options
            )
            if side:
                clear.append(f"{name} uses {rung} from a {'higher' if side > 0 else 'lower'} loss")
    gains = {
        name: parting(each["tuned"], FEATURES, options.margin).gap for name, each in found.items()
    }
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
    study.summary(optimizers=list(found), against_baseline=sides)
    study.summary(gain_over_lazy={name: list(gain) for name, gain in gains.items()})


def report(options: Options, study: hf.runner.Study, found: dict[str, dict]) -> None:
    steps, rows, losses = found[BASELINE]["tuned"]["steps"], [], []
    figure, axes = hf.plot.subplots(1, len(found), sharey=True)
    for axis, (name, own) in zip(axes, found.items()):
        ladder = {data: own["tuned"][data] for data in (POOLED, TWIN, REAL, LAZY)}
        losses.append(list(ladder.values()))
        hf.plot.bands(steps, ladder, ax=axis)
        axis.set(title=hf.plot.literal(name), xlabel="step")
        for setting, rung in [*itertools.product(("tuned", "half"), RUNGS), ("null", BEYOND)]:
            each = parting(own[setting], rung, options.margin)
            row: dict = {"optimizer": name, "setting": setting, "structure": rung}
            row |= each.step.columns("step") | each.loss.columns("loss") | each.gap.columns("gap")
            rows.append(row | {"status": each.status.name})
            if setting == "tuned":
                axis.plot(each.step.value, each.loss.value, "ko", fillstyle="none", markersize=9)
    axes[0].set_ylabel(SCORE)
    hf.plot.legend(figure)
    caption = "Medians and quartiles by training data. At a ring, one curve leaves another."
    study.figure("ladder", figure, caption=caption, evidence=MEASURED)
    caption = (
        "Where curves part, and their last gap. Each optimizer has one rate for all data sets, "
        'tuned on the real one. "half" halves it, and "null" replaces the real data by a sample of '
        f"their twin. With {LAZY}, the rate is tuned apart."
    )
    study.table("partings", rows, caption=caption, evidence=MEASURED)
    sweeps = {name: each["sweep"] for name, each in found.items()}
    panel = hf.dynamics.Panel(
        sweeps | {f"{name}, lazy": each["lazy sweep"] for name, each in found.items()}
    )
    study.table("tuning", panel.tuning(), caption="On other seeds.", evidence=MEASURED)
    for warning in panel.warnings:
        study.note(warning)
    study.arrays(steps=steps, losses=np.array(losses))


def draw_theory(options: Options, study: hf.runner.Study, data: hf.Dataset) -> None:
    """The mean-field limit of a narrow network's twin, over runs on the twin and on real data."""
    real = task_on(hf.Dataset(data.x, data.y, data.held_out), 8, study.key)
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
    runs = {
        name: study.stage(f"narrow, {name}", functools.partial(evolve, task, method=seeds))
        for name, task in ((TWIN, twin), (REAL, real))
    }
    agreement = hf.compare(limit, runs[TWIN])
    figure = hf.plot.curves({TWIN: limit}, runs, quantities=["train_loss", SCORE])
    caption = f"Eight hidden units under full-batch Adam. Limit against twin: {agreement.summary}"
    study.figure("theory", figure, caption=caption, evidence=[hf.Evidence.CONJECTURE, MEASURED])
    study.summary(limit_against_twin=agreement.verdict)
