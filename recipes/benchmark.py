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
HEAD_SIZE, HELD_OUT_WINDOWS = 16, 128


class Options(hf.runner.Options):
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
        if self.width % HEAD_SIZE:
            raise ValueError(f"--width must be a multiple of {HEAD_SIZE}, not {self.width}.")


OPTION_RANGES = {"steps": (1, 10**7), "seeds": (1, 1000), "blocks": (1, 128), "width": (1, 2048)}
OPTION_RANGES |= {"context": (1, 8192)}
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


def convnet_task(options: Options, study: hf.runner.Study) -> hf.Task:
    data = hf.runner.load_data(
        options.data or "mnist1d", most_examples=10**4, most_inputs=256, note=study.note
    )
    side = math.isqrt(data.x.shape[1])
    shape = (side, side) if side**2 == data.x.shape[1] else data.x.shape[1:]
    (x, y), (x_test, y_test) = data.known
    test = x_test.reshape(-1, *shape), y_test
    data = hf.Dataset(x.reshape(-1, *shape), y, test, batch_size=min(64, len(y)))
    classes = int(y.max()) + 1
    init = functools.partial(eqx.nn.make_with_state(ConvNet), shape, options.width, classes)
    source = Path(options.data).name if options.data else "MNIST-1D (Greydanus and Kobak)"
    study.text(f"The ConvNet classifies {source}, with inputs of shape {shape} in batches of 64.")
    return hf.Task(init(study.key), data=data, loss=cross_entropy, init=init)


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
        raise ValueError(f"--text needs at least {20 * (context + 1)} bytes, but has {len(text)}.")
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


def decoder_task(options: Options, study: hf.runner.Study) -> hf.Task:
    text, source = read_text(options.text)
    (x, y), validation, test = split(text, options.context)
    data = hf.Dataset(x, y, test, validation=validation, batch_size=min(8, len(y)))
    sizes = 256, options.width, options.blocks, options.width // HEAD_SIZE, options.context
    config = hf.language.DecoderConfig(*sizes, family="llama", hidden_size=2 * options.width)

    def init(key: jax.Array) -> hf.language.Decoder:
        return hf.language.Decoder(config, key=key)

    study.text(f"The decoder predicts the {len(text):,} bytes of {source}, in batches of 8.")
    return hf.Task(init(study.key), data=data, loss=cross_entropy, init=init)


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
            own = hf.dynamics.Aids().own(factory)
            return own(learning_rate, weight_decay=weight_decay, steps=steps)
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


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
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
    for workload, task in tasks.items():
        tune.check(task, rivals[workload])
    panels = {name: compare(study, tune, name, tasks[name], rivals[name]) for name in tasks}
    report(study, panels)
    for workload, task in tasks.items() if options.budgets else ():
        ends_only = dataclasses.replace(tune, stride=max(options.budgets))
        search = functools.partial(ends_only.over_budgets, task, budgets=options.budgets)
        laws = study.stages(f"{workload}, budgets", search, rivals[workload])
        hf.runner.report_laws(study, laws, f"{workload}-budgets", f"On the {workload}")


def compare(
    study: hf.runner.Study, tune: hf.task.Tuning, workload: str, task: hf.Task, rivals: dict
) -> dict[str, hf.dynamics.Panel]:
    sweeps = study.stages(f"{workload}, equal steps", functools.partial(tune, task), rivals)
    sweeps = study.stage(f"{workload}, timing", functools.partial(tune.timed, task, rivals, sweeps))
    seconds = tune.steps * sweeps[BASELINE].step_seconds

    def at_equal_seconds(name: str) -> hf.dynamics.Sweep:
        """Runs of their own that last this long, tuned again from the best at equal steps."""
        steps = max(1, round(seconds / sweeps[name].step_seconds))
        rate = sweeps[name].settings["learning_rate"]
        rates = {**tune.rates, "learning_rate": [rate, 2 * rate]}  # type: ignore[dict-item]
        again = dataclasses.replace(tune, steps=steps, rates=rates, stride=steps)
        sweep = again(task, rivals[name])
        return dataclasses.replace(sweep, step_seconds=sweeps[name].step_seconds)

    timed = study.stages(f"{workload}, equal seconds", at_equal_seconds, list(rivals)[1:])
    return {"steps": hf.dynamics.Panel(sweeps), "seconds": hf.dynamics.Panel(sweeps | timed)}


def report(study: hf.runner.Study, panels: dict[str, dict[str, hf.dynamics.Panel]]) -> None:
    verdicts: dict[str, dict] = {}
    for workload, clock in ((w, clock) for w in panels for clock in panels[w]):
        panel, title = panels[workload][clock], f"{workload}, equal {clock}"
        names = list(panel.sweeps)
        # Everything is set against the baseline, and a user's optimizer against all the others.
        known = names[: names.index("SOAP") + 1]
        pairs = [(name, BASELINE) for name in known[1:]]
        pairs += [(name, other) for name in names[len(known) :] for other in known]
        sweeps = panel.sweeps.items()
        ends = (f"{name} {x.risk:.3f} and {x.reported['accuracy']:.1%}" for name, x in sweeps)
        study.answer(f"The {title}. Test loss and accuracy: {'; '.join(ends)}.")
        study.answer(" ".join(panel.contrast(*pair) for pair in pairs))
        for row in (rows := panel.risks(pairs)):
            pair = f"{row['optimizer']} against {row['against']} at equal {clock}"
            verdicts.setdefault(pair, {})[workload] = row["verdict"]
        for warning in panel.warnings:
            study.note(f"{title}: {warning}")
        study.table(f"{workload}-{clock}", panel.table(), f"The {title}.")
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
        study.figure(f"{workload}-settings", hf.plot.tuning(each["steps"]), caption)
    study.figure("curves", figure, "Medians and quartiles at the best settings.")
