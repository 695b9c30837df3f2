"""Does an optimizer change the exponent of a scaling law, or only its constant?

Linear optimizers are computed on random features, and all are simulated on matrix least squares.
"""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import hierflow as hf

DTYPE = "float32"
RATE = 0.14  # Of the theory. Descent is stable at this rate in every phase.
LAWS = {(0.75, 0.25): 0.4, (1.25, 0.75): 0.75, (1.0, 2.0): 0.75}  # Its exponent by alpha and beta.


class Options(hf.runner.OptimizerOptions):
    features: tuple[int, ...] = (4000, 8000, 16_000, 32_000)
    """The sizes of each frontier."""
    sizes: tuple[int, ...] = (32, 64)
    """The sides of the simulated matrix."""
    budgets: tuple[int, ...] = (64, 128, 256)
    """Numbers of steps. SGD, the baseline, gets shorter and longer runs too."""


QUICK = {"features": (200, 400, 800, 1600), "sizes": (16,), "budgets": (32, 64)}


def run(options: Options, study: hf.runner.Study) -> None:
    own, rows = hf.runner.load_optimizers(options.optimizer), []
    for size in options.sizes:
        simulate(size, options.budgets, own, study)
    phases, steps = (1, 10**6) if study.quick else (len(LAWS), 2 * 10**9)
    figure, axes = hf.plot.subplots(1, phases, squeeze=False)
    for ((alpha, beta), law), axis in zip(LAWS.items(), axes[0]):
        rules = {"descent": optax.sgd(RATE), "heavy ball": optax.sgd(RATE / 10, 0.9)}
        rules |= {"DANA": dana(alpha, beta)} | {name: f(RATE) for name, f in own.items()}
        for name, rule in study.progress(list(rules.items()), f"Computing at {alpha=}"):
            try:
                runs = {d: predict(d, alpha, beta, rule, steps) for d in options.features}
            except ValueError as refusal:
                study.note(f"{name} has no frontier at {alpha=}: {refusal}")
                continue
            found = hf.task.Frontier.of(runs)
            study.answer(f"{name} at {alpha=}, {beta=} (descent's law is {law}): {found.summary}")
            exponents = {"loss": found.loss_exponent, "size": found.size_exponent}
            rows.append({"optimizer": name, "alpha": alpha, "beta": beta, "law": law} | exponents)
            if name == "descent":
                hf.plot.frontier(found, ax=axis)
                axis.set_title(f"descent, {alpha=}, {beta=}")
    study.figure("frontiers", figure, evidence=hf.Evidence.THEOREM)
    study.table("exponents", rows, evidence=hf.Evidence.THEOREM)


def predict(size: int, alpha: float, beta: float, rule: Any, steps: int) -> hf.task.Evolution:
    data, key = hf.task.RandomFeatures(size, alpha, beta), jax.random.key(0)
    task = hf.Task(eqx.Partial(jnp.dot, jnp.zeros(size)), data=data)
    return hf.evolve(task, rule, steps, key=key, method=hf.dmft.Moments(), stride="log")


def dana(alpha: float, beta: float) -> optax.GradientTransformation:
    """A momentum whose memory grows with the time (Ferbach and co-authors)."""
    delta = 1 + max(2 + (2 * beta - 1) / alpha, 2 - 1 / alpha)

    def update(gradient: optax.Updates, state: tuple, parameters: object = None) -> tuple:
        t, y = state[0], optax.tree.add_scale(gradient, state[0] / (delta + state[0]), state[1])
        return optax.tree.add_scale(gradient, (1 + t) ** (-0.5 / alpha) / 4, y), (t + 1, y)

    memory = optax.GradientTransformation(lambda w: (0, optax.tree.zeros_like(w)), update)
    return optax.chain(memory, optax.scale(-RATE))


def simulate(n: int, budgets: tuple[int, ...], own: dict, study: hf.runner.Study) -> None:
    """Fits `p^T W q`, where `p` has the variances `i^-2` and `W*` the energies `i^-0.5`."""
    index, (left, right) = jnp.arange(1, n + 1), jax.random.orthogonal(study.key, n, (2,))
    root, target = left / index, left * index**-0.25 @ right
    model = eqx.Partial(lambda W, x: x[0] @ W @ x[1], 0 * target)
    rules = hf.dynamics.Aids().standard({"Muon": 0.0}) | own

    def draw(key: jax.Array) -> tuple:
        white, q = jax.random.normal(key, (2, n))
        return (root @ white, q), root @ white @ target @ q

    def decaying(name: str, rate: float, steps: int) -> optax.GradientTransformation:
        if name in own:
            return hf.dynamics.Aids(decay_steps=steps).own(own[name])(rate)
        length = jnp.array([steps])  # As an array, it lets all budgets share one compiled program.
        cosine = optax.scale_by_schedule(lambda t: jnp.cos(jnp.pi / 2 * t / length[0]) ** 2)
        return optax.chain(rules[name](rate), cosine)

    task, method = hf.Task(model, data=hf.task.Sampler(draw, n)), hf.Simulate(test_samples=1)
    risk = {"risk": lambda model: jnp.sum((root.T @ (model.args[0] - target)) ** 2) / 2}
    tune = hf.task.Tuning(1, [0.04, 0.06], key=study.key, method=method, errors=risk, stride=2**30)
    further = min(budgets) // 2, 2 * max(budgets), 5 * max(budgets)

    def search(name: str) -> hf.dynamics.ScalingLaw:
        steps = [*budgets, *further] if name == "SGD" else budgets
        return tune.over_budgets(task, functools.partial(decaying, name), steps)

    laws = study.stages(f"At size {n}", search, list(rules))
    hf.runner.report_laws(study, laws, f"budgets-{n}", f"At size {n}")
