"""Should Muon's power and clock in each block depend on the state?

A rule on each gradient's effective rank meets the best constant and the best schedule, after
searches of equal cost. Each search's finalists are judged on seeds that it did not use.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

BLOCKS = ("V", "U", "A")
CONSTANT, SCHEDULE, RULE = "constant", "schedule", "rule on the rank"

# A setting has the shape (power or log10 rate, block, term), and each of its values is a sum of
# three terms: a level, a slope in time and a slope in the rank. A family frees some of the terms.
FAMILIES = {CONSTANT: (1, 0, 0), SCHEDULE: (1, 1, 0), RULE: (1, 0, 1)}
SETTING_SHAPE = (2, len(BLOCKS), 3)
FIRST_GUESS, FIRST_SPREAD = np.array([[[0.3, 0, 0]], [[-2, 0, 0]]]), 0.4


class Options(hf.runner.TeacherOptions):
    coupling: float = 2.0
    """Multiplies A in the built-in teacher."""
    widths: tuple[int, int] = (6, 4)
    """The student's two hidden widths."""
    dimension: int = 200
    """The input dimension, and half the size of each fresh batch."""
    steps: int = 400
    """The length of every run."""
    candidates: int = 12
    """Settings in each round of a search."""
    generations: int = 4
    """Rounds of each search."""
    tuning_seeds: int = 4
    """Runs of each candidate."""
    seeds: int = 24
    """Unseen seeds on which the finalists are judged."""


QUICK = {"dimension": 30, "steps": 100, "candidates": 8, "generations": 2, "tuning_seeds": 2}
QUICK |= {"seeds": 8}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    teacher = options.load_teacher()
    d, factory = options.dimension, functools.partial(varying_muon, options.steps)
    init = functools.partial(hf.ThreeLayer.init, dimension=d, widths=options.widths, row_norm=0.3)
    data = hf.Gaussian(2 * d, reuse=False)
    task = hf.Task(jax.jit(init)(study.key), teacher, data, init=init, random_frame=True)
    search_key, test_key = jax.random.split(study.key)
    noise = np.random.default_rng(study.seed).normal(size=(options.candidates, *SETTING_SHAPE))

    def tuning(rows: np.ndarray, key: jax.Array, seeds: int) -> hf.task.Tuning:
        method, stride = hf.Simulate(seeds), max(1, options.steps // 20)
        return hf.task.Tuning(
            options.steps, rows, key=key, method=method, stride=stride, mesh=study.mesh
        )

    def search(family: str) -> hf.dynamics.Sweep:
        rows = (FIRST_GUESS + FIRST_SPREAD * noise * FAMILIES[family]).reshape(len(noise), -1)
        searching = tuning(rows, search_key, options.tuning_seeds)
        finalists = searching.refine(task, factory, options.generations)
        return tuning(finalists, test_key, options.seeds)(task, factory)

    report(study, hf.dynamics.Panel(study.stages("Finalists", search, list(FAMILIES))))


def varying_muon(steps: int, setting: jax.Array) -> optax.GradientTransformation:
    """Muon whose power and log10 rate in each block are linear in the time and in the rank."""

    def linear(weights: jax.Array, step: jax.Array, leaf: jax.Array) -> jax.Array:
        # The participation ratio of the Gram matrix's eigenvalues needs no factorisation.
        gram = leaf @ leaf.T
        share_of_full_rank = jnp.trace(gram) ** 2 / (jnp.sum(gram**2) * len(gram) + 1e-30)
        return weights @ jnp.stack([1.0, 2 * step / steps - 1, 4 * share_of_full_rank - 2])

    def power(weights: jax.Array, gradient: Any, params: Any, step: Any, leaf: Any) -> jax.Array:
        return jnp.clip(linear(weights, step, leaf), 0, 1)

    def clock(weights: jax.Array, gradient: Any, params: Any, step: Any, leaf: Any) -> jax.Array:
        return 10 ** linear(weights, step, leaf)

    powers, clocks = setting.reshape(SETTING_SHAPE)
    muon = hf.muon(
        1.0,
        powers={block: functools.partial(power, row) for block, row in zip(BLOCKS, powers)},
        clocks={block: functools.partial(clock, row) for block, row in zip(BLOCKS, clocks)},
        momentum=0.9,
        scaling="orthogonal",
    )
    vectors = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    return hf.dynamics.Aids(vectors=vectors).around(muon)


def report(study: hf.runner.Study, panel: hf.dynamics.Panel) -> None:
    words = {
        "lower": "beats",
        "higher": "loses to",
        "unresolved": "is not clearly apart from",
        "no verdict": "gets no verdict against",
    }
    sweeps = panel.sweeps
    found = {name: sweeps[RULE].against(sweeps[name]) for name in (CONSTANT, SCHEDULE)}
    parts = (
        f"{words[each.risk_verdict]} the best {name} ({each.risk_ratio} times its final test loss)"
        for name, each in found.items()
    )
    study.answer(
        f"The {RULE} {' and '.join(parts)}. Intervals are 95% over {panel.first.seeds} paired "
        "seeds. They leave out the luck of the searches, so try another --seed."
    )
    study.summary(rule_against={name: each.risk_verdict for name, each in found.items()})

    caption = "The best setting of each family, on seeds that its search did not use."
    study.figure("rules", hf.plot.sectors(panel), caption)
    pairs = [(RULE, CONSTANT), (RULE, SCHEDULE), (SCHEDULE, CONSTANT)]
    study.table("risks", panel.risks(pairs), "Median final test losses.")
    rows = [
        {"family": family, "of": quantity, "block": block}
        | dict(zip(("level", "by time", "by rank"), terms))
        for family, sweep in sweeps.items()
        for quantity, blocks in zip(("power", "log10 rate"), sweep.rate.reshape(SETTING_SHAPE))
        for block, terms in zip(BLOCKS, blocks)
    ]
    study.table("rules", rows, "Time runs from -1 to 1, and the share of full rank from -2 to 2.")
