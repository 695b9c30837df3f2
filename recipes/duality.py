"""Can a few bounded gates imitate a weight step? Two worked examples, then a deeper network.

`--problem file.py:function` tests your own model. The function takes a random key and returns a
dict like that of `residual_network` below:

    model, loss    as for `hf.control.WeightStep`
    batches        an iterable of batches, taken in pairs: a support, then a calibration batch
    observable     optional; by default the model's outputs
    hooks          optional; named lists of sites to compare, the main one first
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

INPUTS, WIDTH, CLASSES, BATCH_SIZE = 16, 32, 10, 32
COLUMNS = {"range_residual": "saliency", "random_gate_residual": "random_gates", "gain": "gain"}
COLUMNS |= {"random_field_residual": "random_field", "clipped_residual": "clipped"}


class Options(hf.runner.Options):
    problem: str | None = None
    """Your own problem, as module:function or file.py:function; the top of this file says how."""
    budgets: tuple[int, ...] = (8, 24, 48, 96)
    """Gate counts. One above the number of channels is cut to it."""
    batches: int = 8
    """Pairs of support and calibration batches."""
    draws: int = 4
    """Random choices of gates for each pair."""
    eta: float = 1e-3
    """The size of the weight step."""
    epsilon: float = 0.1
    """The largest residual that counts as dual."""
    ridge: float = 1e-4
    """The absolute ridge."""
    depth: int = 3
    """Blocks of the built-in network."""
    training_steps: int = 300
    """Adam steps that the built-in network takes before it is frozen."""

    def __post_init__(self) -> None:
        if min(self.budgets, default=0) < 1:
            raise ValueError("Give one or more --budgets, each at least 1.")


OPTION_RANGES = {"batches": (1, 1000), "draws": (1, 1000), "depth": (1, 64)}
OPTION_RANGES |= {"training_steps": (0, 10**6)}
QUICK = {"budgets": (8, 32), "batches": 3, "draws": 2, "depth": 1, "training_steps": 30}


def cross_entropy(model: hf.control.Attached, batch: tuple, tap: Callable) -> jax.Array:
    logits = hf.control.outputs(model, batch, tap)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


class Block(eqx.Module):
    branch: eqx.nn.MLP

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        return x + self.branch(x)


def centred_logits(model: hf.control.Attached, batch: tuple, tap: Callable) -> jax.Array:
    logits = hf.control.outputs(model, batch, tap)
    return logits - logits.mean(-1, keepdims=True)


def residual_network(key: jax.Array, depth: int, steps: int) -> dict:
    """A residual classifier trained on one random teacher, with batches from a shifted one."""

    @eqx.filter_jit
    def build(key: jax.Array) -> eqx.nn.Sequential:
        first, last, *keys = jax.random.split(key, depth + 2)
        blocks = [Block(eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jax.nn.gelu, key=key)) for key in keys]
        ends = eqx.nn.Linear(INPUTS, WIDTH, key=first), eqx.nn.Linear(WIDTH, CLASSES, key=last)
        return eqx.nn.Sequential([ends[0], *blocks, ends[1]])  # type: ignore[list-item]

    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    features = random.normal(size=(INPUTS, 16))
    readout, shift = random.normal(size=(2, 16, CLASSES))

    def sample(size: int, readout: np.ndarray) -> tuple:
        x = random.normal(size=(size, INPUTS))
        return jnp.asarray(x), jnp.asarray(np.argmax(np.tanh(x @ features / 2) @ readout, axis=1))

    x, y = sample(1024, readout)

    def risk(network: eqx.nn.Sequential) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(network)(x), y).mean()

    network = hf.train(build(key), risk, optax.adamw(1e-3), steps=steps).model
    paths = [f"layers.{block + 1}" for block in range(depth)]
    hooks = {"block output": paths, "block input": [f"{path}:input" for path in paths]}
    return {
        "model": hf.control.attach(network, np.zeros(INPUTS), sum(hooks.values(), [])),
        "loss": cross_entropy,
        "batches": (sample(BATCH_SIZE, readout + shift) for _ in itertools.count()),
        "observable": centred_logits,
        "hooks": hooks,
    }


def load_problem(options: Options, key: jax.Array) -> dict:
    if options.problem is None:
        return residual_network(key, options.depth, options.training_steps)
    problem = hf.runner.load_object(options.problem)(key)
    required = {"model", "loss", "batches"}
    defaults = {"observable": hf.control.outputs, "hooks": {}}
    if not isinstance(problem, dict) or not required <= set(problem) <= required | set(defaults):
        raise ValueError(
            f"{options.problem} must return a dict of model, loss and batches, and optionally "
            "observable and hooks."
        )
    return defaults | problem


def settings(options: Options, hooks: dict, widths: dict) -> Iterator[tuple[str, str, int]]:
    """Each budget at the main hook, then the other metric and hooks at the middle budget."""

    def cut(hook: str, budget: int) -> int:
        # An unknown site counts in full here, and is refused by name when gates are selected.
        return min(budget, sum(widths.get(site, budget) for site in hooks[hook]))

    main, *others = hooks
    budgets = sorted({cut(main, budget) for budget in options.budgets})
    middle = budgets[(len(budgets) - 1) // 2]
    yield from ((main, "activation", budget) for budget in budgets)
    yield main, "identity", middle
    yield from ((hook, "activation", cut(hook, middle)) for hook in others)


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    thresholds = hf.control.Thresholds(epsilon=options.epsilon)
    problem = load_problem(options, study.key)
    model, loss, stream = problem["model"], problem["loss"], iter(problem["batches"])
    pairs = list(itertools.islice(zip(stream, stream), options.batches))
    if not pairs:
        raise ValueError("The problem must give at least two batches.")
    if len(pairs) < options.batches:
        study.note(f"The problem gave {len(pairs)} pairs of batches, not {options.batches}.")
    widths = hf.control.list_sites(loss, model, pairs[0][0])
    hooks = problem["hooks"] or {"all sites": list(widths)}

    def measure(hook: str, metric: Any, budget: int) -> list[dict]:
        rows = []
        for index, (support, calibration) in enumerate(pairs):
            result = hf.control.diagnose_step(
                model,
                hf.control.Probe(calibration, problem["observable"], metric=metric),
                hf.control.WeightStep(loss, support, eta=options.eta),
                hf.control.select_gates(model, loss, support, gates=budget, sites=hooks[hook]),
                solver=hf.control.AutoSolver(options.ridge),
                thresholds=thresholds,
                random_gates=options.draws,
                key=jax.random.fold_in(study.key, index),
            )
            gain = float(np.mean(result.random_gate_residuals - result.range_residual))
            labels = {"hook": hook, "metric": metric, "batch": index}
            rows.append(labels | result.summary() | {"gain": gain})
        return rows

    every, table = [], []
    for hook, metric, budget in study.progress(list(settings(options, hooks, widths)), "Settings"):
        name = f"{budget} gates at {hook}, {metric} metric"
        every += (rows := study.stage(name, eqx.Partial(measure, hook, metric, budget)))
        labels = {"hook": hook, "metric": metric, "k": budget, "D": rows[0]["dimension"]}
        table.append(labels | hf.control.summarise(rows, COLUMNS))
        if lost := table[-1]["left_out"]:
            study.note(f"With {name}, the means leave out up to {lost} unsolved batches.")

    if options.problem is None:
        examples = study.stage("worked examples", lambda: hf.control.worked_examples(study.seed))
        study.heading("Worked examples")
        caption = "The range residual of each layer's step, where it is known in closed form."
        levels = {"closed form": hf.Evidence.EXACT, "measured": hf.Evidence.MEASUREMENT}
        study.table("worked_examples", examples, caption, evidence=levels)
    report(options, study, table, every)


def report(options: Options, study: hf.runner.Study, table: list, every: list) -> None:
    curve = [r for r in table if r["hook"] == table[0]["hook"] and r["metric"] == "activation"]
    most = curve[-1]
    residual = hf.Estimate(most["saliency"], most["saliency_error"])
    study.answer(
        f"{most['k']} gates ({most['hook']}) miss {residual:.3f} of a gradient step on {most['D']} "
        f"observed numbers, and {most['random_field']:.3f} of a random field. The verdicts at "
        f"epsilon = {options.epsilon:g}: {most['verdicts']}. This is one model at one state; the "
        "error is over pairs of batches."
    )
    study.heading(options.problem or "A residual network")
    study.text(
        "Gates are chosen by saliency on each support batch. A residual of 0 is perfect imitation "
        "and 1 is no better than standing still. The metric can change the range residual only "
        "through the ridge; it picks which update realizes the field."
    )
    labels = {"saliency": "salient gates", "random_gates": "random gates"}
    labels["random_field"] = "salient gates, random field"
    figure = hf.plot.residual_table(curve, labels, options.epsilon)
    study.figure("budget", figure, "Residual against gate budget.")
    caption = "Means over batches. `gain` is the paired difference of random and salient gates."
    study.table("residuals", table, caption)
    study.table("diagnoses", every, report=False)
    study.summary(residuals=table)
