"""Gates against LoRA on distilgpt2, and the choice of the foldable sites.

    python -m tests.benchmarks.language_comparison sites|table RESULTS.jsonl

Each method runs in a process of its own, which gives its peak memory. All see the same rows in the
same order, under Adam. A rate is tuned on the validation examples of seed 0, by moving along a
ladder until both neighbours are worse. Results are appended, and finished ones are not run again.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import hierflow as hf
from hierflow.language.gating.losses import token_scores
from hierflow.language.text.samples import other_text
from hierflow.language.text.splits import epochs, per_example, shuffled
from tests.benchmarks.language_tasks import TASKS, draw

STEPS = {"routing": 48, "extraction": 32}
BOX, SIZES, SEEDS = 2.0, (48, 16, 40), (0, 1, 2)
PACKING = hf.language.Packing(batch_tokens=96, end_token=True)
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
PENALISED, UNRELATED = other_text()[:44], other_text()[44:]
PENALTY = "foldable gates with the penalty"
QKV = ("attention.query", "attention.key", "attention.value")

# Sets that a PEFT adapter can hold too, with one vector on each module.
SITES = {
    "outputs of attention and feed-forward": ("attention.output", "feed_forward.down"),
    "inputs of their output layers": ("attention.output.input", "feed_forward.down.input"),
    "inputs of attention's output layer and of feed-forward": (
        "attention.output.input",
        "feed_forward.up.input",
    ),
    "keys and values": ("attention.key", "attention.value"),
}
GATES = {"residual gates": "residual", "foldable gates": "foldable", PENALTY: "foldable", **SITES}
# The rank, and the layers that share one input. Rank 4 is PEFT's default place in GPT-2.
LORAS = {"LoRA of equal size": (1, ("attention.output",)), "LoRA of rank 4": (4, QKV)}
TABLE = ("residual gates", "foldable gates", *LORAS, PENALTY)


class Lora(eqx.Module):
    """Adds `x A^T B^T` to the layers of each block. `A` starts as in PEFT, and `B` at zero."""

    down: jax.Array
    up: jax.Array
    layers: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, config, rank, layers, key):
        bound, self.layers = config.width**-0.5, layers
        shape = (config.blocks, rank, config.width)
        self.down = jax.random.uniform(key, shape, minval=-bound, maxval=bound)
        self.up = jax.numpy.zeros((config.blocks, len(layers), config.width, rank))

    def tap(self):
        inputs = {}

        def tap(site, h, mask):
            block, _, layer = str(site).partition(".")
            if layer == f"{self.layers[0]}.input":
                inputs[block] = h @ self.down[int(block)].T
            if layer in self.layers:
                return h + inputs[block] @ self.up[int(block), self.layers.index(layer)].T
            return h

        return tap


@eqx.filter_jit
def lora_step(model, lora, state, row, rate):
    gradient = jax.grad(lambda own: hf.language.completion_loss(model, row, own.tap()))(lora)
    update, state = optax.adam(rate).update(gradient, state)
    return eqx.apply_updates(lora, update), state


def fit(model, method, train, steps, rate, seed):
    """The fitted adapter, and the CPU seconds of its steps without compilation."""
    key, times = jax.random.key(seed), []
    if method in LORAS:
        keys = jax.random.split(key, 3)
        rows = epochs(PACKING.pack(model, shuffled(train, keys[0]))[0], keys[2])
        adapter = Lora(model.config, *LORAS[method], keys[1])
        state = optax.adam(rate).init(adapter)
        for _ in range(steps):
            step = lora_step(model, adapter, state, next(rows), np.asarray(rate, np.float32))
            adapter, state = jax.block_until_ready(step)
            times.append(time.process_time())
    else:
        adapter = hf.language.fit_controller(
            model,
            train,
            hf.language.Gates(GATES[method], box=BOX),
            hf.language.Training(steps, rate),
            packing=PACKING,
            retention=hf.language.Retention(PENALISED) if method == PENALTY else None,
            key=key,
            progress=lambda *_: times.append(time.process_time()),
        ).controller
    return adapter, steps * float(np.median(np.diff(times)))


@eqx.filter_jit
def scores(model, row, adapter):
    return token_scores(model, row, adapter.tap() if isinstance(adapter, Lora) else adapter)


def score(model, adapter, batch):
    """The mean loss, and the share of examples that are wholly right."""
    sums = [
        [per_example(row, values) for values in (row.supervised, *scores(model, row, adapter))]
        for row in batch
    ]
    tokens, losses, right = np.concatenate(sums, axis=1)
    return float(losses.sum() / tokens.sum()), float(np.mean(right == tokens))


def run(task, method, results, seeds):
    model = hf.language.load("distilbert/distilgpt2")
    if method in LORAS:
        model = model.with_sites([f"{layer}*" for layer in LORAS[method][1]])
    tried = {}

    def validate(index):
        if index not in tried:
            train, validation, _ = draw(task, 0, SIZES)
            adapter, seconds = fit(model, method, train, STEPS[task], RATES[index], 0)
            loss = score(model, adapter, PACKING.pack(model, validation)[0])[0]
            tried[index] = (np.nan_to_num(loss, nan=np.inf), adapter, seconds)
            print(task, method, RATES[index], loss, file=sys.stderr, flush=True)
        return tried[index][0]

    if method == PENALTY:  # It keeps the rate of the same gates without the penalty.
        validate(best := RATES.index(read(results)[task, "foldable gates"]["rate"]))
    else:
        best, last = RATES.index(0.01 if method in LORAS else 0.1), None
        while best != last:
            last, best = best, min(range(len(RATES))[max(best - 1, 0) : best + 2], key=validate)
    unrelated = hf.language.pack(model, UNRELATED, batch_tokens=96)[0]
    base, runs = score(model, None, unrelated)[0], []
    for seed in SEEDS[: int(seeds)]:
        train, _, test = draw(task, seed, SIZES)
        adapter, seconds = tried[best][1:]
        if seed:
            adapter, seconds = fit(model, method, train, STEPS[task], RATES[best], seed)
        loss, exact = score(model, adapter, PACKING.pack(model, test)[0])
        runs.append([loss, exact, score(model, adapter, unrelated)[0] - base, seconds])
    size = adapter.down.size + adapter.up.size if method in LORAS else adapter.size
    record = dict(task=task, method=method, size=size, rate=RATES[best], runs=runs)
    record["validation"] = {RATES[index]: float(tried[index][0]) for index in sorted(tried)}
    record["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    record["process_seconds"] = time.process_time()
    with open(results, "a") as file:
        print(json.dumps(record), file=file)


def read(results):
    lines = Path(results).read_text().splitlines() if Path(results).exists() else []
    return {(record["task"], record["method"]): record for record in map(json.loads, lines)}


def main(part, results):
    is_table = part == "table"
    for task in TASKS if is_table else ["routing"]:
        for method in TABLE if is_table else SITES:
            if (task, method) not in read(results):
                arguments = [task, method, results, str(len(SEEDS) if is_table else 1)]
                subprocess.run([sys.executable, "-m", __spec__.name, *arguments], check=True)
            record = read(results)[task, method]
            runs = np.array(record["runs"])
            errors = runs.std(0, ddof=1) / len(runs) ** 0.5 if is_table else np.nan * runs[0]
            cells = [f"{mean:.3f} ± {error:.3f}" for mean, error in zip(runs.mean(0)[:3], errors)]
            cells = [task, method, record["size"], record["rate"], *cells]
            cells += [f"{runs[:, 3].mean():.0f}", f"{record['gigabytes']:.2f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    (main if len(sys.argv) == 3 else run)(*sys.argv[1:])
