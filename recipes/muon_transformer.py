"""Does Muon train a small language model faster than AdamW, and at which spectral power?

A byte-level decoder is trained with AdamW, Optax's Muon and hierflow's Muon at several powers. All
run on the same seeds, with the same clipping and schedule, each at its tuned rate.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
BASELINE = "AdamW"
MAX_TEXT_BYTES = 2**28
LIMITS = {"steps": 10**7, "seeds": 1000, "blocks": 128, "width": 2048, "context": 8192}
HEAD_SIZE, WEIGHT_DECAY = 16, 0.01


@dataclasses.dataclass(frozen=True)
class Options:
    text: Path | None = None
    """A text file, read as bytes. By default, the language reference that ships with Python."""
    optimizer: tuple[str, ...] = ()
    """A factory f(learning_rate), as module:function or file.py:function. Repeatable."""
    powers: tuple[float, ...] = (0.0, 1 / 7, 1 / 3)
    """The spectral powers of hierflow's Muon."""
    method: Literal["fast", "accurate", "gram", "refined", "polynomial", "polynomial_bfloat16"] = (
        "accurate"
    )
    """The route of the spectral map. "fast" and "gram" floor the small singular values."""
    learning_rates: tuple[float, ...] = (0.0016, 0.004, 0.01, 0.025, 0.06)
    """The peak rates that every optimizer tries."""
    steps: int = 200
    """Training steps of each run."""
    seeds: int = 4
    """Initialisations and batch orders, shared by all optimizers."""
    batch_size: int = 16
    """Windows of text in a step."""
    context: int = 32
    """Bytes in a window."""
    width: int = 32
    """Channels of the decoder, a multiple of 16."""
    blocks: int = 2
    """Blocks of the decoder."""
    held_out: int = 256
    """Windows in the held-out set, spread over the last tenth of the text."""

    def __post_init__(self) -> None:
        if self.width < 1 or self.width % HEAD_SIZE:
            raise ValueError(f"--width must be a multiple of {HEAD_SIZE}, not {self.width}.")
        for name, limit in LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"--{name} must be at least 1, and must be at most {limit:,}.")


QUICK = {
    "powers": (0.0, 1 / 3),
    "learning_rates": (0.01, 0.03),
    "steps": 60,
    "batch_size": 8,
    "context": 16,
    "width": 16,
    "blocks": 1,
    "held_out": 64,
}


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


def split(text: bytes, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Disjoint windows of `context + 1` bytes: nine tenths to train on, and some of the rest."""
    length = options.context + 1
    count = len(text) // length
    if count < 20:
        raise ValueError(f"--text needs at least {20 * length} bytes, but it has {len(text)}.")
    windows = np.frombuffer(text, np.uint8, count * length).reshape(count, length)
    training, rest = np.split(windows, [count - count // 10])
    seen = text[: training.size]
    spread = np.linspace(0, len(rest) - 1, min(options.held_out, len(rest))).astype(int)
    held_out = [window for window in rest[spread] if window.tobytes() not in seen]
    if not held_out:
        raise ValueError("The last tenth of the text repeats the rest, so nothing is held out.")
    return training.astype(np.int32), np.array(held_out, np.int32)


def next_byte_task(text: bytes, options: Options, key: jax.Array) -> hf.Task:
    training, held_out = split(text, options)
    test, size = (held_out[:, :-1], held_out[:, 1:]), min(options.batch_size, len(training))
    data = hf.Dataset(training[:, :-1], training[:, 1:], test, batch_size=size)
    sizes = 256, options.width, options.blocks, options.width // HEAD_SIZE, options.context
    config = hf.language.DecoderConfig(*sizes, family="llama", hidden_size=2 * options.width)

    def init(key: jax.Array) -> hf.language.Decoder:
        return hf.language.Decoder(config, key=key)

    def loss(logits: jax.Array, next_bytes: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, next_bytes).mean()

    return hf.Task(init(key), data=data, loss=loss, init=init)


def hidden_matrices(model: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: x.ndim == 2 and path[0].name == "blocks", model)


def adamw(rate: jax.Array) -> optax.GradientTransformation:
    return optax.adamw(rate, b2=0.95, weight_decay=WEIGHT_DECAY, mask=hidden_matrices)


# Both Muons scale their steps to an RMS of 0.2, near AdamW's, so one rate also serves the Adam that
# trains their embeddings and vectors. Every optimizer thus has one number to tune.


def optax_muon(rate: jax.Array) -> optax.GradientTransformation:
    def axes(model: Any) -> Any:
        out_in = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
        return jax.tree.map(lambda hidden: out_in if hidden else None, hidden_matrices(model))

    return optax.contrib.muon(
        rate,
        beta=0.95,
        weight_decay=WEIGHT_DECAY,
        adam_b2=0.95,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=axes,
    )


def our_muon(rate: jax.Array, power: np.ndarray, method: Any) -> optax.GradientTransformation:
    return hf.muon(
        rate,
        power,
        momentum=0.95,
        nesterov=True,
        weight_decay=WEIGHT_DECAY,
        vector_optimizer=optax.adam(rate, b2=0.95),
        exclude=["embedding"],
        method=method,
        scaling="adamw",
    )


def contenders(options: Options) -> dict[str, Callable]:
    entries: dict[str, Callable] = {BASELINE: adamw, "Optax Muon": optax_muon}
    for power in options.powers:
        hf.muon(1.0, power, method=options.method)  # Refuses a power that the route cannot take.
        simple = Fraction(power).limit_denominator(12)
        label = simple if abs(simple - power) < 1e-9 else f"{power:g}"
        floored = ", floored" if options.method in ("fast", "gram") else ""
        factory = eqx.Partial(our_muon, power=np.asarray(power), method=options.method)
        entries[f"Muon a={label}{floored}"] = factory
    return entries | hf.runner.load_optimizers(options.optimizer)


def run(options: Options, study: hf.runner.Study) -> None:
    text, source = read_text(options.text)
    task = next_byte_task(text, options, study.key)
    held, warmup = options.steps // 2, max(1, options.steps // 10)
    aids = hf.dynamics.Aids(decay_steps=options.steps - held, hold_steps=held, warmup_steps=warmup)
    optimizers = {name: aids.own(factory) for name, factory in contenders(options).items()}
    tune = hf.task.Tuning(
        options.steps,
        options.learning_rates,
        key=study.key,
        method=hf.Simulate(options.seeds),
        pilot=hf.task.Pilot(hf.Simulate(2)) if len(options.learning_rates) > 2 else None,
        stride=max(1, options.steps // 10),
        mesh=study.mesh,
    )
    sweeps = {
        name: study.stage(f"{name}, tuned", functools.partial(tune, task, optimizers[name]))
        for name in study.progress(list(optimizers), "Tuning and running")
    }

    panel, pairs = hf.dynamics.Panel(sweeps), [(name, BASELINE) for name in list(sweeps)[1:]]
    loss = {name: float(sweep.risk.value) for name, sweep in sweeps.items()}
    study.answer(
        f"After {options.steps} steps the lowest held-out loss is {loss[panel.best]:.3f} nats per "
        f"byte, from {panel.best}. {BASELINE} reaches {loss[BASELINE]:.3f}."
    )
    study.answer(" ".join(panel.contrast(*pair) for pair in pairs))
    study.answer(
        f"Brackets are 95% intervals over {options.seeds} paired seeds, at equal steps. This is "
        "one small model on one text, and may not hold at scale."
    )
    for warning in panel.warnings:
        study.note(warning)
    digest = hashlib.sha256(text).hexdigest()
    study.text(
        f"The text is {source}: {len(text):,} bytes, SHA-256 {digest[:12]}. From its last tenth, "
        f"{len(task.data.held_out.y)} windows that do not occur before are held out. The "
        f"Llama-style decoder has {options.blocks} blocks of width {options.width}, and a step "
        f"sees {task.data.batch_size or task.data.samples} windows of {options.context} bytes. The "
        "rate rises for a tenth of the steps and falls as a cosine over the second half. Gradients "
        "are clipped to unit norm. Both Muons use Nesterov momentum on the hidden matrices and "
        "Adam on the rest."
    )
    hf.runner.report_panel(study, panel, pairs)
    study.summary(text=source, sha256=digest, best=panel.best, loss=loss)
    curves = np.stack([sweep.errors[..., 0] for sweep in sweeps.values()])
    study.arrays(optimizers=list(sweeps), steps=panel.first.record_steps, held_out_loss=curves)
