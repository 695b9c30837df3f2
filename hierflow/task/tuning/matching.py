"""Carrying an optimizer to a larger model, by matching its steps in function space.

The idea is that of Milsom, Anson and Aitchison (arXiv:2502.17405). The factors are measured and not
taken from a power law, since widths that people can afford are far from the infinite limit.

One factor for each leaf matches the two models at their start. They then speed up or slow down
differently as their features move: a narrow ReLU network leaves its first plateau well before a
wide one. No constant factor can follow that, so one more, the pace, changes over the first steps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..._core.checks import check_count, check_key, check_positive
from ..._core.results import listing
from ..._core.stepping import Stepper, TrainingPoint, relies_on_its_steps, update_with
from ..._core.tracing import one_trace
from ..._core.trees import flatten_named
from ...dynamics.comparison.factories import Factory, at_rate
from ..evolution import evolve
from ..observables import FunctionStep, outputs_at
from ..simulate import Simulate
from ..task import Task

_INPUTS, _MOST_OUTPUTS = 128, 2048

_BASE_SEEDS, _TASK_SEEDS = 16, 4
"""The runs of a small model scatter more, and cost less."""

_TRIAL_RATES = np.geomspace(1e-5, 10, 13)

_SHARES_OF_RATE = np.array([1e-5, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])
"""The models are compared at each. At the first they hardly move, so nothing can diverge."""

_PROGRESS = np.append(_SHARES_OF_RATE, 2)
"""Where the pace is set: at the end of the runs at each share, and once more beyond them all."""

_ROUNDS = 2
"""At each share. More would chase the noise of a few seeds."""


class Matched(eqx.Module):
    """A function from a rate to an optimizer, from `matched`.

    Each leaf's update is multiplied by its factor, and by the pace.

    Attributes:
        factory: The original.
        factors: By the path of each leaf.
        progress: Rising values of the sum of the rates of all steps so far.
        paces: The pace at those. It is interpolated between them, and stays at the last.
        first_pace: That of the first step. With no history yet, it can follow another law of the
            size than the later ones, as SOAP's does.
    """

    factory: Factory = eqx.field(repr=False)
    factors: dict[str, Float[np.ndarray, ""]]
    progress: Float[np.ndarray, " points"]
    paces: Float[np.ndarray, " points"]
    first_pace: Float[np.ndarray, ""]

    def __call__(self, rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
        original = self.factory(rate)

        def init(params: PyTree) -> tuple:
            return jnp.zeros((), jnp.int32), jnp.zeros(()), original.init(params)

        def update(gradient: PyTree, state: tuple, params: PyTree = None, **extras: Any) -> tuple:
            count, progress, inner = state
            if name := relies_on_its_steps(inner):
                raise ValueError(
                    f"The steps of {name} cannot be scaled leaf by leaf. Match the optimizer "
                    "inside it, and wrap the result."
                )
            steps, inner = update_with(original, gradient, inner, params, extras)
            pace = jnp.exp(jnp.interp(progress, self.progress, jnp.log(self.paces)))
            pace = jnp.where(count == 0, self.first_pace, pace)
            names, leaves, structure = flatten_named(steps)
            scaled = [(pace * self.factors[n] * x).astype(x.dtype) for n, x in zip(names, leaves)]
            progress += rate(count) if callable(rate) else rate
            return structure.unflatten(scaled), (optax.safe_increment(count), progress, inner)

        return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        lines = [f"{name}: {factor:.3g}" for name, factor in self.factors.items()]
        lines.append(f"pace of the first step: {self.first_pace:.2f}")
        lines.append(f"then: {', '.join(f'{pace:.2f}' for pace in self.paces)}")
        lines.append(f"at a sum of rates of: {', '.join(f'{x:.2g}' for x in self.progress)}")
        return listing(self, lines)


@one_trace()
def matched(
    factory: Factory,
    *,
    base: Task,
    task: Task,
    key: PRNGKeyArray,
    rate: float | None = None,
    steps: int = 20,
) -> Matched:
    """A factory whose steps on `task` change the outputs as much as the original's do on `base`.

    Each leaf's update gets a factor that matches its `FunctionStep` at the start. A pace, common to
    all leaves, then keeps the change of the outputs alike as training begins. A rate that was tuned
    on `base` then tends to suit `task`. Print the result to see the factors and the pace.

    Args:
        factory: Any function from a rate to an optimizer.
        base: The task on which the rate is known.
        task: The same with a model of other sizes, whose leaves have the same paths.
        key: Fixes the runs and the inputs on which the outputs are compared.
        rate: A good rate on `base`. The models are matched at rates up to this. By default it is
            the one with the least train loss after `steps`.
        steps: The length of the runs. After twice that many at `rate`, the pace is constant.
    """
    check_key(key)
    check_count("steps", steps)
    names, others = (flatten_named(each.parameters)[0] for each in (base, task))
    if unshared := sorted(set(names) ^ set(others)):
        raise ValueError(f"The two models must have the same leaves, but only one has {unshared}.")
    on_base = _trial_runs(base, steps, key, _BASE_SEEDS)
    on_task = _trial_runs(task, steps, key, _TASK_SEEDS)
    original = _with_ones(factory, base)
    if rate is None:
        losses = [on_base(original, each).final_loss for each in _TRIAL_RATES]
        rate = _TRIAL_RATES[np.nan_to_num(losses, nan=np.inf).argmin()]
    check_positive("rate", rate)
    slowest, *faster = rate * _SHARES_OF_RATE

    wanted, found = on_base(original, slowest), on_task(original, slowest)
    if not (wanted.is_finite and found.is_finite):
        raise ValueError(f"The runs to match diverge even at the rate {slowest:.2g}.")
    factors = {name: _typical_ratio(wanted.paths[name], found.paths[name]) for name in names}
    result = dataclasses.replace(original, factors=factors, progress=steps * rate * _PROGRESS)
    # Paths are mostly the minibatches' noise, so the leaves together may still drift too little.
    found = on_task(result, slowest)
    common = _typical_ratio(wanted.change, found.change)
    first = common * _typical_ratio(wanted.change[:1], common * found.change[:1])
    result, paces = dataclasses.replace(result, first_pace=np.asarray(first)), common * result.paces

    # Each rate doubles the last, so only the second half of its runs goes further than those did.
    late = slice(steps // 2, None)
    for point, trial_rate in enumerate(faster, start=1):
        wanted = on_base(original, trial_rate)
        for _ in range(_ROUNDS):
            found = on_task(dataclasses.replace(result, paces=paces), trial_rate)
            if wanted.is_finite and found.is_finite:
                ratio = _typical_ratio(wanted.change[late], found.change[late])
                # The outputs lag behind the steps, so the point before takes part of the change.
                paces[point - 1] *= ratio**0.5
                paces[point:] *= ratio
    # A higher pace only makes up for a late start. Kept for good, it would overshoot.
    paces[-1] = min(paces[0], paces[-2])
    return dataclasses.replace(result, paces=paces)


def unmatched(factory: Factory, task: Task, rate: float) -> Factory:
    """The factory with factors of one, so that it shares a compiled program with its match."""
    state = eqx.filter_eval_shape(Stepper(factory(rate)).init, task.parameters)
    return factory if relies_on_its_steps(state) else _with_ones(factory, task)


def _with_ones(factory: Factory, task: Task) -> Matched:
    factors = {name: np.ones(()) for name in flatten_named(task.parameters)[0]}
    return Matched(factory, factors, _PROGRESS, np.ones_like(_PROGRESS), np.ones(()))


class _Movement(NamedTuple):
    """How far the outputs have moved after each step, as a mean over runs.

    Single steps would mislead: a run that is too fast converges, and then takes the smaller ones.

    Attributes:
        paths: By leaf, the sum of its steps in function space.
        change: The root mean square change since the start.
    """

    paths: dict[str, Float[np.ndarray, " steps"]]
    change: Float[np.ndarray, " steps"]
    final_loss: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.change).all() and np.isfinite(self.final_loss))


def _trial_runs(
    task: Task, steps: int, key: PRNGKeyArray, seeds: int
) -> Callable[[Matched, float], _Movement]:
    """Short runs of a factory at a rate. All calls share one compiled program."""
    input_key, run_key = jax.random.split(key)
    inputs = task.examples(input_key, _INPUTS).x
    observed: dict = {"steps": FunctionStep(inputs), "outputs": eqx.Partial(_some_outputs, inputs)}

    def run(factory: Matched, rate: float) -> _Movement:
        optimizer, method = at_rate(factory, rate), Simulate(seeds)
        found = evolve(task, optimizer, steps, key=run_key, method=method, observables=observed)
        # The last record is of a step that is not taken.
        paths = {name: step.mean[:-1].cumsum() for name, step in found.observables["steps"].items()}
        outputs = found.runs["outputs"]
        with np.errstate(all="ignore"):
            change = np.sqrt(np.mean(np.abs(outputs[:, 1:] - outputs[:, :1]) ** 2, axis=(0, 2)))
        return _Movement(paths, change, float(found.train_loss.mean[-1]))

    return run


def _some_outputs(inputs: PyTree, model: PyTree, *, point: TrainingPoint) -> Array:
    """A fixed sample of the outputs. All of a language model's would not fit into the records."""
    outputs = ravel_pytree(outputs_at(point, point.parameters, inputs))[0]
    count = min(len(outputs), _MOST_OUTPUTS)
    return outputs[np.random.default_rng(0).choice(len(outputs), count, replace=False)]


def _typical_ratio(wanted: np.ndarray, found: np.ndarray) -> Float[np.ndarray, ""]:
    """A leaf behind a readout that starts at zero moves late, and one that never does keeps one."""
    moved = (wanted > 0) & (found > 0)
    logs = np.log(wanted[moved] / found[moved])
    return np.asarray(np.exp(logs.mean()) if moved.any() else 1.0, float)
