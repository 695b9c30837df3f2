"""Speed and memory on distilgpt2, against plain PyTorch on the same cores.

    python -m tests.benchmarks.language diagnosis|pair|fit TORCH_PYTHON
    python -m tests.benchmarks.language generation|recall|memory

TORCH_PYTHON is the interpreter of an environment with torch and transformers. The two sides take
turns, so that a drift in the machine's speed falls on both, and each checks the other's numbers.
Times are taken after a first call that compiles.
"""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import hierflow as hf
from hierflow.language.text.batches import _fill
from hierflow.language.text.encoding import Encoded, encode
from hierflow.language.text.examples import as_examples
from tests.benchmarks.language_tasks import TASKS, UNRELATED_PROMPTS, draw

MODEL = "distilbert/distilgpt2"
EXAMPLES = hf.language.sample_examples()
CALIBRATION = EXAMPLES[:4]


def baseline(python, **workload):
    """A function that runs one named task in PyTorch, and gives its seconds and its check."""
    command = [python, Path(__file__).with_name("language_baseline.py")]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    workload.update(model=MODEL, threads=len(os.sched_getaffinity(0)))
    print(json.dumps(workload), file=worker.stdin, flush=True)

    def run(task):
        print(task, file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    return run


def as_lists(examples):
    return [[ids.tolist(), flags.astype(int).tolist()] for ids, flags in examples]


def timed(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def medians(rounds):
    return [statistics.median(column) for column in zip(*rounds)]


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"


def tangent_baseline(model, python, gates):
    calibration = as_lists(encode(model.tokenizer, e, chat=False)[0] for e in CALIBRATION)
    places = list(zip(gates.sites, gates.channels.tolist()))
    return baseline(python, top_k=32, gates=places, calibration=calibration)


def diagnose(model):
    """From text to the verdict: saliency, the field with its sweep, the solve and the ladder."""
    sets = hf.language.Support(EXAMPLES[4:8]), hf.language.Calibration(CALIBRATION, size=4)
    return hf.language.diagnose_step(model, *sets, controls=hf.language.Controls(0, 0, None))


def diagnosis(model, python):
    report = diagnose(model)
    result, torch = report.diagnosis, tangent_baseline(model, python, report.controller)
    assert result.projection.converged
    print(f"D = {result.dimension}, k = {result.gates}, residual {result.range_residual:.3f}")
    before, whole = torch("two iterations")[0], timed(diagnose, model)[0]
    iteration = min(before, torch("two iterations")[0]) / 2
    print(f"Diagnosis: {whole:.1f} s, or {whole / iteration:.1f} iterations of {iteration:.2f} s")


def pair(model, python):
    observable, chosen = hf.language.LogitObservable(), np.arange(128) * 36
    gates = hf.Controller(chosen // 768, chosen % 768)
    batch = observable.prepare(model, hf.language.pack(model, CALIBRATION)[0])
    torch = tangent_baseline(model, python, gates)

    @jax.jit
    def pairs(model, batch, gates, count):
        """`count` products with `B^T B` on one linearisation, as in a CG solve."""
        observe = lambda values: observable(model, batch, gates.with_values(values))
        forward = jax.linearize(observe, gates.values)[1]
        transpose = jax.linear_transpose(forward, gates.values)

        def product(_, vector):
            return transpose(forward(vector / jax.numpy.linalg.norm(vector)))[0]

        return jax.numpy.linalg.norm(jax.lax.fori_loop(0, count, product, 1 + gates.values))

    ours = lambda count: timed(pairs, model, batch, gates, count)
    np.testing.assert_allclose(ours(1)[1] * 128**0.5, torch("pair")[1], rtol=1e-3)
    own, plain, kept = medians(
        ((ours(6)[0] - ours(1)[0]) / 5, torch("pair")[0], torch("pair, kept graph")[0])
        for _ in range(4)
    )
    print(f"Product pair: {own:.3f} s against {plain:.3f} s, {plain / own:.1f}x")
    print(f"  against {kept:.3f} s with the VJP's graph kept, {kept / own:.1f}x")


def fit(model, python):
    random, fits = np.random.default_rng(0), {}
    for count in (16, 32):
        flags = np.arange(33) > 32 - count
        sequences = [Encoded(random.integers(0, 50_000, 33), flags) for _ in range(8)]
        fits[f"8 x 32 tokens, {count} supervised in each"] = sequences
    torch = baseline(python, fits={name: as_lists(rows) for name, rows in fits.items()})
    gates = hf.Controller(np.repeat(range(6), 768), np.tile(range(768), 6))
    for name, sequences in fits.items():
        rounds, start = [], time.perf_counter()

        def between_steps(step, loss, name=name, rounds=rounds):
            nonlocal start
            ours, (theirs, their_loss) = time.perf_counter() - start, torch(name)
            np.testing.assert_allclose(loss, their_loss, rtol=1e-3)
            rounds.append((ours, theirs))
            start = time.perf_counter()

        arguments = (hf.language.completion_loss, _fill([sequences]), gates, optax.adam(5e-3))
        hf.control.fit_gates(model, *arguments, steps=21, progress=between_steps)
        ours, theirs = medians(rounds[1:])
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.2f}x")


def generation(model):
    prompts = [example.prompt for example in EXAMPLES[:16]]
    # Without end tokens, every prompt gets the same number of steps.
    model = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, stop_ids=()))
    gates = hf.Controller(np.repeat(range(6), 768), np.tile(range(768), 6), np.full(4608, 0.01))
    decodings = [hf.language.Decoding(max_tokens=24, batch_size=size) for size in (1, 16)]
    run = lambda own, count=16: timed(
        hf.language.generate_batch, model, prompts[:count], gates, own
    )
    run(decodings[0], 1), run(decodings[1])
    rounds = [[run(decoding) for decoding in decodings] for _ in range(2)]
    assert rounds[0][0][1] == rounds[0][1][1]
    alone, together = medians([seconds for seconds, _ in turn] for turn in rounds)
    print(f"16 prompts, 24 tokens each: {together:.2f} s at once against {alone:.2f} s in turn")
    print(f"  {alone / together:.1f}x")


def recall(model):
    """How often a memory of three controllers picks the right one, or rightly none."""
    sets = {task: draw(task, 1, (32, 40)) for task in TASKS}
    sets["harbour"] = hf.language.split_examples(EXAMPLES, 16, key=jax.random.key(1))
    with tempfile.TemporaryDirectory() as folder:
        stored = hf.language.Memory(folder)
        for name, (known, _) in sets.items():  # The choice does not depend on the gates.
            stored.add(name, model, hf.Controller([0], [0]), known)
        asked = {name: [e.prompt for e in as_examples(new)] for name, (_, new) in sets.items()}
        for name, prompts in {**asked, None: UNRELATED_PROMPTS}.items():
            right = sum(match.name == name for match in stored.match(model, prompts))
            print(f"{name or 'unrelated'}: {right} of {len(prompts)} right")


def memory(model):
    for copies in (3, 3, 15):  # The first round also compiles.
        examples, packing = EXAMPLES[:4] * copies, hf.language.Packing(56)
        gates, training = hf.language.Gates("residual", 8), hf.language.Training(1)
        fit = hf.language.fit_controller(model, examples, gates, training, packing=packing)
        hf.language.evaluate(model, examples, batch_tokens=56)
        support = hf.language.Support(examples, size=None, etas=[])
        seen, controls = hf.language.Calibration(EXAMPLES[4:5]), hf.language.Controls(0, 0, None)
        hf.language.diagnose_step(
            model, support, seen, fit.controller, controls=controls, packing=packing
        )
        print(f"After fit, eval and diagnose on {len(examples)} examples: {peak()}")


if __name__ == "__main__":
    part = {f.__name__: f for f in (diagnosis, pair, fit, generation, recall, memory)}[sys.argv[1]]
    part(hf.language.load(MODEL), *sys.argv[2:])
    print(f"Peak resident memory: {peak()}")
