"""Carrying an optimizer to a larger model, by matching its steps in function space.

The idea is that of Milsom, Anson and Aitchison (arXiv:2502.17405). The factors are measured and not
taken from a power law, since widths that people can afford are far from the infinite limit.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from .._core.checks import check_count, check_key, check_positive
from .._core.signatures import accepted
from .._core.stepping import Stepper, TrainingPoint
from .._core.trees import flatten_named
from ..dynamics.factories import Factory, at_rate
from ..dynamics.wrappers import relies_on_its_steps
from .evolution import Evolution, evolve
from .methods import Simulate
from .task import Task

_INPUTS, _SEEDS = 128, 4

_TRIAL_RATES = np.geomspace(1e-5, 10, 13)

_SHARES_OF_RATE = (1e-5, 1 / 3, 1 / 3, 1 / 3)
"""One round of matching at each.

The first is so slow that nothing diverges, and gives the factors at the start. Leaves then change
each other's effect as they learn, which the later rounds correct, still clear of instability.
"""


class FunctionStep(eqx.Module):
    """The step in function space, as an observable of `train` and `evolve`.

    For each leaf, it is the root mean square change of the outputs that the leaf's update alone
    causes, to first order. Each leaf costs one Jacobian-vector product.

    Args:
        inputs: Examples along axis 0, such as `task.examples(key, 128).x`.
        by_leaf: Otherwise it is one number, for the whole update.
    """

    inputs: PyTree
    by_leaf: bool = eqx.field(static=True, default=True)

    def __call__(self, model: PyTree, *, point: TrainingPoint, update: PyTree) -> PyTree:
        names, leaves, structure = flatten_named(point.parameters)
        changes = [x.astype(leaf.dtype) for x, leaf in zip(jax.tree.leaves(update), leaves)]

        def size_of(moving: list[int]) -> Array:
            def outputs(*moved: Array) -> PyTree:
                own = dict(enumerate(leaves)) | dict(zip(moving, moved))
                parameters = structure.unflatten(own.values())
                return jax.vmap(lambda x: point.rebuild(parameters)(x))(self.inputs)

            change = jax.jvp(outputs, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
            entries = jnp.concatenate([x.ravel() for x in jax.tree.leaves(change)])
            return jnp.linalg.norm(entries) / entries.size**0.5

        if self.by_leaf:
            return {name: size_of([i]) for i, name in enumerate(names)}
        return size_of(list(range(len(leaves))))


class Matched(eqx.Module):
    """A function from a rate to an optimizer, from `matched`.

    Attributes:
        factory: The original.
        factors: By path, what each leaf's update is multiplied by.
    """

    factory: Factory = eqx.field(repr=False)
    factors: dict[str, Float[np.ndarray, ""]]

    def __call__(self, rate: ArrayLike) -> optax.GradientTransformation:
        original = self.factory(rate)

        def update(gradient: PyTree, state: PyTree, params: PyTree = None, **extras: Any) -> tuple:
            if name := relies_on_its_steps(state):
                raise ValueError(
                    f"The steps of {name} cannot be scaled leaf by leaf. Match the optimizer "
                    "inside it, and wrap the result."
                )
            wanted = accepted(original.update, extras, 3)
            steps, state = original.update(gradient, state, params, **wanted)
            names, leaves, structure = flatten_named(steps)
            scaled = [(self.factors[n] * x).astype(x.dtype) for n, x in zip(names, leaves)]
            return structure.unflatten(scaled), state

        return optax.GradientTransformationExtraArgs(original.init, update)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return "Matched(\n" + "".join(f"  {n}: {x:.3g},\n" for n, x in self.factors.items()) + ")"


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

    Each leaf's update gets one factor, which matches the sum of its `FunctionStep`s over the first
    steps of four runs. A rate that was tuned on `base` then suits `task`. Print the result to see
    the factors.

    Args:
        factory: Any function from a rate to an optimizer.
        base: The task on which the rate is known.
        task: The same with a model of other sizes, whose leaves have the same paths.
        key: Fixes the runs and the inputs on which the outputs are compared.
        rate: A good rate on `base`, near which the match is closest. By default it is the one with
            the least train loss after `steps`.
        steps: The length of the runs.
    """
    check_key(key)
    check_count("steps", steps)
    names, others = (flatten_named(each.parameters)[0] for each in (base, task))
    if unshared := sorted(set(names) ^ set(others)):
        raise ValueError(f"The two models must have the same leaves, but only one has {unshared}.")
    on_base, on_task = _probe(base, steps, key), _probe(task, steps, key)
    result = original = Matched(factory, {name: np.ones(()) for name in names})
    if rate is None:
        losses = [on_base(original, each).train_loss.mean[-1] for each in _TRIAL_RATES]
        rate = _TRIAL_RATES[np.nan_to_num(losses, nan=np.inf).argmin()]
    check_positive("rate", rate)

    wanted = {share: _distances(on_base(original, share * rate)) for share in {*_SHARES_OF_RATE}}
    for share in _SHARES_OF_RATE:
        found = _distances(on_task(result, share * rate))
        ratios = {name: _typical_ratio(wanted[share][name], found[name]) for name in names}
        result = Matched(factory, {n: np.asarray(result.factors[n] * ratios[n]) for n in names})
    return result


def unmatched(factory: Factory, task: Task, rate: float) -> Factory:
    """The factory with factors of one, so that it shares a compiled program with its match."""
    state = eqx.filter_eval_shape(Stepper(factory(rate)).init, task.parameters)
    if relies_on_its_steps(state):
        return factory
    return Matched(factory, {name: np.ones(()) for name in flatten_named(task.parameters)[0]})


def _probe(task: Task, steps: int, key: PRNGKeyArray) -> Callable[[Matched, float], Evolution]:
    """Short runs that record the steps in function space. All calls share one compiled program."""
    input_key, run_key = jax.random.split(key)
    observables = {"step": FunctionStep(task.examples(input_key, _INPUTS).x)}

    def run(factory: Matched, rate: float) -> Evolution:
        optimizer, method = at_rate(factory, rate), Simulate(_SEEDS)
        return evolve(task, optimizer, steps, key=run_key, method=method, observables=observables)

    return run


def _distances(evolution: Evolution) -> dict[str, Float[np.ndarray, " steps"]]:
    """How far each leaf has moved the outputs after each step, along its path.

    Single steps would mislead: a run that is too fast converges, and then takes the smaller ones.
    """
    evolution.status.raise_if_failed("A run to match the steps, for which rate= sets the pace,")
    # The last record is of a step that is not taken.
    return {name: sizes.mean[:-1].cumsum() for name, sizes in evolution.observables["step"].items()}


def _typical_ratio(wanted: np.ndarray, found: np.ndarray) -> float:
    """A leaf behind a readout that starts at zero moves late, and one that never does keeps one."""
    moved = (wanted > 0) & (found > 0)
    return float(np.exp(np.log(wanted[moved] / found[moved]).mean())) if moved.any() else 1.0
