"""Is my optimizer better than AdamW, Muon and SOAP?

Each gets the same search for its rate and its weight decay, on a ConvNet with BatchNorm and on a
byte-level decoder. Settings are chosen on validation examples, and results are read on test
examples, at equal steps and at equal seconds.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
BASELINE = "AdamW"
MAX_TEXT_BYTES = 2**28
LIMITS = {"steps": 10**7, "seeds": 1000, "blocks": 128, "width": 2048, "context": 8192}
HEAD_SIZE, HELD_OUT_WINDOWS = 16, 128
MEASURED = hf.Evidence.MEASUREMENT


@dataclasses.dataclass(frozen=True)
class Options:
    optimizer: tuple[str, ...] = ()
    """A factory f(learning_rate), as module:function or file.py:function. Unless it names
    weight_decay it gets decoupled decay, and unless it names steps the common schedule."""
    data: Path | None = None
    """A .npz file with x_train, y_train, x_test and y_test. By default MNIST-1D."""
    text: Path | None = None
    """A text file, read as bytes. By default, the language reference that ships with Python."""
    workloads: tuple[str, ...] = ("convnet", "decoder")
    """One or both of these."""
    powers: tuple[float, ...] = ()
    """Further spectral powers of Muon, beside 0."""
    budgets: tuple[int, ...] = ()
    """Numbers of steps at which to tune again, to see how each lead changes with the budget."""
    learning_rates: tuple[float, ...] = (0.005, 0.01, 0.02)
    """The peak rates with which every search begins."""
    weight_decays: tuple[float, ...] = (0.03, 0.3)
    """Likewise. One value fixes it."""
    steps: int = 200
    """Training steps of each run."""
    seeds: int = 6
    """Paired runs at each optimizer's two best settings."""
    search_seeds: int = 2
    """Other runs at every setting, which pick those two."""
    width: int = 32
    """Channels of both networks, a multiple of 16."""
    blocks: int = 2
    """Blocks of the decoder."""
    context: int = 32
    """Bytes in a window of text."""

    def __post_init__(self) -> None:
        if not self.workloads or set(self.workloads) - set(WORKLOADS):
            raise ValueError(f"--workloads takes {' and '.join(WORKLOADS)}, not {self.workloads}.")
        if self.width < 1 or self.width % HEAD_SIZE:
            raise ValueError(f"--width must be a multiple of {HEAD_SIZE}, not {self.width}.")
        for name, limit in LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"--{name} must be at least 1, and must be at most {limit:,}.")


QUICK: dict = {"workloads": ("decoder",), "steps": 60, "seeds": 4, "search_seeds": 1, "width": 16}
QUICK |= {"blocks": 1, "context": 16, "learning_rates": (0.01, 0.03), "weight_decays": (0.03,)}


class ConvNet(eqx.Module):
    """Three strided convolutions with BatchNorm, on a signal or a square image."""

    convolutions: list[eqx.nn.Conv]
    norms: list[eqx.nn.BatchNorm]
    head: eqx.nn.Linear

    def __init__(self, shape: tuple[int, ...], width: int, classes: int, key: jax.Array) -> None:
        *keys, head_key = jax.random.split(key, 4)
        self.convolutions = [
            eqx.nn.Conv(len(shape), inputs, width, size, 2, size // 2, use_bias=False, key=key)
            for inputs, size, key in zip((1, width, width), (5, 3, 3), keys)
        ]
        self.norms = [eqx.nn.BatchNorm(width, "batch", momentum=0.9, mode="batch") for _ in keys]
        features = width * math.prod(math.ceil(side / 8) for side in shape)
        self.head = eqx.nn.Linear(features, classes, key=head_key)

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        x = x[None]
        for convolution, norm in zip(self.convolutions, self.norms):
            x, state = norm(convolution(x), state)
            x = jax.nn.relu(x)
        return self.head(x.ravel()), state


def convnet_task(options: Options, study: hf.runner.Study) -> tuple[hf.Task, str]:
    data = hf.runner.load_data(
        options.data or "mnist1d", most_examples=10**4, most_inputs=256, note=study.note
    )
    side = math.isqrt(data.x.shape[1])
    shape = (side, side) if side**2 == data.x.shape[1] else data.x.shape[1:]
    (x, y), (x_test, y_test) = data.known
    test = x_test.reshape(-1, *shape), y_test
    data = hf.Dataset(x.reshape(-1, *shape), y, test, batch_size=min(64, len(y)))
    init = functools.partial(
        eqx.nn.make_with_state(ConvNet), shape, options.width, int(y.max()) + 1
    )
    source = Path(options.data).name if options.data else "MNIST-1D (Greydanus and Kobak)"
    text = f"The ConvNet classifies {source}, with inputs of shape {shape} in batches of 64."
    return hf.Task(init(study.key), data=data, loss=cross_entropy, init=init), text


def read_text(path: Path | None) -> tuple[bytes, str]:
    """The text, and what to call it."""
    if path is None:
        from pydoc_data.topics import topics

        # The topics overlap, and a repeated paragraph would leak into the held-out set.
        pieces = (piece for _, topic in sorted(topics.items()) for piece in topic.split("\n\n"))
        paragraphs = dict.fromkeys(piece.strip("\n") for piece in pieces if piece.strip())
        return "\n\n".join(paragraphs).encode(), "Python's language reference (pydoc_data.topics)"
    if Path(path).stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"--text must be at most {MAX_TEXT_BYTES:,} bytes, but {path} is larger.")
    return Path(path).read_bytes(), Path(path).name


def split(text: bytes, context: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Disjoint windows to train on, from eight tenths, and to validate and test, from one each."""
    count = len(text) // (context + 1)
    if count < 20:
        raise ValueError(
            f"--text needs at least {20 * (context + 1)} bytes, but it has {len(text)}."
        )
    windows = np.frombuffer(text, np.uint8, count * (context + 1)).reshape(count, -1)
    training, *tenths = np.split(windows, [count - count // 10 * 2, count - count // 10])
    parts, seen = [training], training.tobytes()
    for tenth in tenths:
        spread = np.linspace(0, len(tenth) - 1, min(HELD_OUT_WINDOWS, len(tenth))).astype(int)
        parts.append(np.array([each for each in tenth[spread] if each.tobytes() not in seen]))
        if not len(parts[-1]):
            raise ValueError("The end of the text repeats the rest, so nothing is held out.")
        seen += tenth.tobytes()
    return [(part[:, :-1].astype(np.int32), part[:, 1:].astype(np.int32)) for part in parts]


def decoder_task(options: Options, study: hf.runner.Study) -> tuple[hf.Task, str]:
    text, source = read_text(options.text)
    (x, y), validation, test = split(text, options.context)
    data = hf.Dataset(x, y, test, validation=validation, batch_size=min(8, len(y)))
    sizes = 256, options.width, options.blocks, options.width // HEAD_SIZE, options.context
    config = hf.language.DecoderConfig(*sizes, family="llama", hidden_size=2 * options.width)

    def init(key: jax.Array) -> hf.language.Decoder:
        return hf.language.Decoder(config, key=key)

    about = f"The decoder predicts the bytes of {source}, {len(text):,} in all, in batches of 8."
    return hf.Task(init(study.key), data=data, loss=cross_entropy, init=init), about


# Each has the matrix that Muon and SOAP leave to Adam, as their authors do.
WORKLOADS = {"convnet": (convnet_task, "*.head"), "decoder": (decoder_task, "embedding")}


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (logits.argmax(-1) == labels).mean()


def muon(rate: jax.Array, power: float, exclude: str) -> optax.GradientTransformation:
    """Its steps have AdamW's size, so that one rate also serves the Adam on the other leaves."""
    rest: dict[str, Any] = {"vector_optimizer": optax.adam(rate, b2=0.95), "exclude": [exclude]}
    return hf.muon(rate, power, momentum=0.95, nesterov=True, scaling="adamw", **rest)


def aided(factory: Callable) -> Callable:
    """With the common clipping and decay, and the common schedule unless it brings its own."""

    def of_settings(learning_rate: jax.Array, weight_decay: jax.Array, steps: int) -> Any:
        if "steps" in inspect.signature(factory).parameters:
            return hf.dynamics.Aids().own(factory)(
                learning_rate, weight_decay=weight_decay, steps=steps
            )
        held, warmup = steps // 2, max(1, steps // 10)
        aids = hf.dynamics.Aids(decay_steps=steps - held, hold_steps=held, warmup_steps=warmup)
        return aids.own(factory)(learning_rate, weight_decay=weight_decay)

    return of_settings


def contenders(options: Options, exclude: str) -> dict[str, Callable]:
    entries: dict[str, Callable] = {BASELINE: lambda rate: optax.adam(rate, b2=0.95)}
    for power in (0.0, *options.powers):
        name = f"Muon a={power:.3g}" if power else "Muon"
        entries[name] = functools.partial(muon, power=power, exclude=exclude)
    entries["SOAP"] = lambda rate: hf.optim.soap(rate, exclude=[exclude])
    entries |= hf.runner.load_optimizers(options.optimizer)
    return {name: aided(factory) for name, factory in entries.items()}


def at_equal_seconds(
    tune: hf.task.Tuning, task: hf.Task, factory: Callable, sweep: hf.dynamics.Sweep, seconds: float
) -> hf.dynamics.Sweep:
    """Runs of their own that last this long, tuned again from the best at equal steps."""
    steps, rate = max(1, round(seconds / sweep.step_seconds)), sweep.settings["learning_rate"]
    settings = {**tune.rates, "learning_rate": [rate, 2 * rate]}  # type: ignore[dict-item]
    return dataclasses.replace(tune, steps=steps, rates=settings, stride=steps)(task, factory)


def run(options: Options, study: hf.runner.Study) -> None:
    tune = hf.task.Tuning(
        options.steps,
        {"learning_rate": options.learning_rates, "weight_decay": options.weight_decays},
        key=study.key,
        method=hf.Simulate(options.seeds),
        pilot=hf.task.Pilot(hf.Simulate(options.search_seeds)),
        report={"accuracy": accuracy},
        stride=max(1, options.steps // 8),
        mesh=study.mesh,
    )
    # A bad file or optimizer is refused before anything is trained.
    tasks = {name: WORKLOADS[name][0](options, study) for name in options.workloads}
    rivals = {name: contenders(options, WORKLOADS[name][1]) for name in tasks}
    for workload, (task, _) in tasks.items():
        tune.check(task, rivals[workload])
    panels = {}
    for workload, (task, about) in tasks.items():
        study.text(about)
        optimizers = rivals[workload]

        def staged(
            label: str, compute: Callable, names: list[str], workload: str = workload
        ) -> dict:
            title = f"{workload}, {label}"
            return {
                n: study.stage(f"{title}, {n}", functools.partial(compute, n))
                for n in study.progress(names, title)
            }

        panels[workload] = compare(tune, task, optimizers, staged)
        if options.budgets:
            laws = staged(
                "budgets",
                functools.partial(law_of, tune, task, optimizers, options.budgets),
                list(optimizers),
            )
            report_laws(study, workload, laws)
    report(study, panels)


def compare(
    tune: hf.task.Tuning, task: hf.Task, optimizers: dict, staged: Callable
) -> dict[str, hf.dynamics.Panel]:
    sweeps = staged("equal steps", lambda name: tune(task, optimizers[name]), list(optimizers))
    seconds = tune.steps * sweeps[BASELINE].step_seconds
    timed = staged(
        "equal seconds",
        lambda name: at_equal_seconds(tune, task, optimizers[name], sweeps[name], seconds),
        list(optimizers)[1:],
    )
    timed = {BASELINE: sweeps[BASELINE], **timed}
    return {"steps": hf.dynamics.Panel(sweeps), "seconds": hf.dynamics.Panel(timed)}


def law_of(
    tune: hf.task.Tuning, task: hf.Task, optimizers: dict, budgets: tuple, name: str
) -> hf.dynamics.ScalingLaw:
    return dataclasses.replace(tune, stride=max(budgets)).over_budgets(
        task, optimizers[name], budgets
    )


def report(study: hf.runner.Study, panels: dict[str, dict[str, hf.dynamics.Panel]]) -> None:
    verdicts: dict[str, dict[str, str]] = {}
    for workload, clock in ((w, clock) for w in panels for clock in panels[w]):
        panel, title = panels[workload][clock], f"{workload}, equal {clock}"
        names = list(panel.sweeps)
        # Everything is set against the baseline, and a user's optimizer against all the others.
        known = names[: names.index("SOAP") + 1]
        pairs = [(name, BASELINE) for name in known[1:]]
        pairs += [(name, other) for name in names[len(known) :] for other in known]
        rows, found = panel.risks(pairs), []
        for name, sweep in panel.sweeps.items():
            found.append(f"{name} {sweep.risk:.3f} and {sweep.reported['accuracy']:.1%}")
        study.answer(f"The {title}. Test loss and accuracy: {'; '.join(found)}.")
        study.answer(" ".join(panel.contrast(*pair) for pair in pairs))
        for (name, other), row in zip(pairs, rows):
            verdicts.setdefault(f"{name} against {other} at equal {clock}", {})[workload] = str(
                row["verdict"]
            )
        for warning in panel.warnings:
            study.note(f"{title}: {warning}")
        study.table(
            f"{workload}-{clock}", panel.table(), caption=f"The {title}.", evidence=MEASURED
        )
        study.table(f"{workload}-{clock}-ratios", rows, report=False)
        study.summary(**{f"latex_{workload}_{clock}": panel.latex()})
    differing = [
        f"{pair} ({', '.join(f'{name}: {verdict}' for name, verdict in found.items())})"
        for pair, found in verdicts.items()
        if len(set(found.values())) > 1
    ]
    if len(panels) > 1:
        study.answer(f"The workloads disagree on {'; '.join(differing) or 'nothing'}.")
    study.answer(
        f"Brackets are 95% intervals over {panel.first.seeds} paired seeds. These are small models "
        "and short runs, and the seconds are this machine's. No interval covers their noise."
    )
    study.text(
        "Gradients are clipped to unit norm. The rate rises for a tenth of the steps, and falls as "
        f"a cosine over the second half, unless a factory names steps. At equal seconds, each run "
        f"lasts as long as {BASELINE}'s."
    )
    study.summary(verdicts=verdicts)
    figure, axes = hf.plot.subplots(1, len(panels), squeeze=False)
    for axis, (workload, each) in zip(axes[0], panels.items()):
        hf.plot.sectors(each["steps"], ax=axis)
        axis.set(title=workload, ylabel="test loss")
        caption = f"The {workload}'s sensitivity to each setting. Rings mark the choice."
        study.figure(
            f"{workload}-settings",
            hf.plot.tuning(each["steps"]),
            caption=caption,
            evidence=MEASURED,
        )
    study.figure(
        "curves", figure, caption="Medians and quartiles at the best settings.", evidence=MEASURED
    )


def report_laws(
    study: hf.runner.Study, workload: str, laws: dict[str, hf.dynamics.ScalingLaw]
) -> None:
    baseline, rows = laws[BASELINE], []
    for name, law in laws.items():
        for budget, risk, speedup in zip(law.budgets, law.risks, law.speedup(baseline)):
            rows.append(
                {"optimizer": name, "steps": budget}
                | risk.columns("test_loss")
                | speedup.columns("speedup")
            )
        trend, status = law.trend(baseline), law.status.then(baseline.status)
        verdict = {1: "grows", -1: "shrinks", 0: "does not clearly change"}[trend.side()]
        verdict += f" with the budget: a slope of {trend:.2f}"
        if not status or np.isnan(trend.value):
            verdict = f"has no known trend ({'too few budgets overlap' if status else status.name})"
        if name != BASELINE:
            study.answer(f"On the {workload}, the speed-up of {name} over {BASELINE} {verdict}.")
    caption = (
        f"The {workload}, tuned at each budget. A speed-up is unknown beyond {BASELINE}'s risks."
    )
    study.table(f"{workload}-budgets", rows, caption=caption, evidence=MEASURED)
    study.figure(f"{workload}-speedups", hf.plot.budgets(laws), caption=caption, evidence=MEASURED)
