"""Ordinary fitting: an optimizer on the gate values, kept inside the box."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..._core.checks import check_count
from ..._core.results import AbstractResult, Evidence, Status
from ..._core.stepping import Slope, Stepper, as_carry, averages, skips_bad_batches
from ..._core.tracing import jit_for_a_loop
from .batches import Batches, as_batch, each_batch, widen
from .controller import Controller
from .identity import fingerprint
from .taps import GatedFunction

Progress = Callable[[int, float], object]
Objective = Callable[[Array], tuple[Array, Array]]
"""Maps gate values to what is minimised, and to the loss that is reported."""


class GateFit(AbstractResult):
    """A fitted controller and its loss curve.

    Attributes:
        controller: The gates, inside their box and tied to the model. After divergence, the last
            ones with a finite loss.
        losses: Entry `t` is the loss after `t` steps, on the batch of the next step; the last entry
            reuses the last batch. NaN after divergence.
        optimizer_state: Pass it back with the controller to continue.
    """

    controller: Controller
    losses: Float[Array, " time"]
    optimizer_state: PyTree = eqx.field(repr=False)
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


class _Averaging(NamedTuple):
    """The state of an optimizer that steps other values than those that it returns."""

    values: Array
    state: PyTree


def fit_gates(
    model: PyTree,
    loss: GatedFunction,
    batches: Batches,
    controller: Controller,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    optimizer_state: PyTree = None,
    progress: Progress | None = None,
) -> GateFit:
    """Minimise the loss in the gate values, clipping to the box after each step.

    A step is one backward pass that computes no weight gradient. It is compiled once for each
    shape of batch.

    Args:
        model: The frozen model.
        loss: `loss(model, batch, tap)`, a scalar.
        batches: One batch for every step, or an iterator that gives a batch a step.
        controller: The gates and their starting values.
        optimizer: Any Optax optimizer. A schedule-free one, or lookahead, is scored and returned
            at its evaluation weights.
        steps: How many steps to take. If the iterator ends sooner, so does the fit, with a warning.
        optimizer_state: The state of an earlier fit, to continue it.
        progress: Called with the count of steps taken and the loss before the latest.
    """
    steps = check_count("steps", steps)
    gates, identity = starting_gates(model, controller)
    stepper, values = Stepper(optimizer), gates.values
    if isinstance(optimizer_state, _Averaging):
        values, state = optimizer_state
    else:
        state = stepper.init(values) if optimizer_state is None else as_carry(optimizer_state)
    descent = Descent(stepper, steps, gates.box)
    good, losses, status = (gates.values, values, state), [], Status.of()

    def objective(step: int, batch: PyTree) -> Objective:
        return eqx.Partial(gated_loss, gates, loss, model, batch)

    for step, taken, is_extra in descent.run(objective, batches, values, state):
        if taken.has_failed:
            status = Status.of("diverged", step=step)
            losses += [np.nan] * (steps + 1 - step)
            break
        good = taken.scored, values, state
        values, state = taken.values, taken.state
        losses.append(float(taken.loss))
        if progress is not None and not is_extra:
            progress(step + 1, losses[-1])
    scored, values, state = good
    return GateFit(
        gates.with_values(scored).for_model(identity),
        jnp.asarray(np.array(losses, taken.loss.dtype)),
        _Averaging(values, state) if averages(state) else state,
        status,
    )


def starting_gates(model: PyTree, controller: Controller) -> tuple[Controller, str]:
    """The gates as a fit carries them, and the fingerprint to tie its result to."""
    identity = fingerprint(model)
    controller.check_model(identity)
    gates = controller.without_identity().clip()
    # Python floats are weakly typed in JAX, so the second step would compile again.
    return gates.with_values(np.asarray(gates.values)), identity


def gated_loss(
    gates: Controller, loss: GatedFunction, model: PyTree, batch: PyTree, values: Array
) -> tuple[Array, Array]:
    """The loss at these gate values, as an `Objective`."""
    value = gates.with_values(values).apply(loss, widen(model), widen(batch))
    return value, value


def steps_and_one_more(batches: Batches, steps: int) -> Iterator[tuple[PyTree, bool]]:
    """A batch for each step, then the last one again, flagged, for the final loss."""
    taken = 0
    for batch in map(as_batch, itertools.islice(each_batch(batches, repeat=True), steps)):
        taken += 1
        yield batch, False
    if not taken:
        raise ValueError("There is no batch; an iterator may be used up.")
    if taken < steps:
        warnings.warn(f"The batches ran out after {taken} of {steps} steps.", stacklevel=3)
    yield batch, True


class GateStep(NamedTuple):
    """The gates that stand for a fit before a step and their loss, then what the step leaves."""

    scored: Array
    loss: Array
    has_failed: Array
    values: Array
    state: PyTree


class Descent(NamedTuple):
    """The loop of every fit on a loss: `steps` of an optimizer, clipped to the box after each."""

    stepper: Stepper
    steps: int
    box: float

    def run(
        self,
        objective: Callable[[int, PyTree], Objective],
        batches: Batches,
        values: Array,
        state: PyTree,
        first: int = 0,
    ) -> Iterator[tuple[int, GateStep, bool]]:
        """Each step from `first` on, and whether it only takes the final loss.

        `objective` is given the step and its batch. A resumed fit passes over the earlier batches.
        """
        numbered, take = enumerate(steps_and_one_more(batches, self.steps)), jit_for_a_loop(_step)
        for step, (batch, is_extra) in itertools.islice(numbered, first, None):
            taken = take(self.stepper, objective(step, batch), values, state, np.asarray(self.box))
            yield step, taken, is_extra
            values, state = taken.values, taken.state


def _step(
    stepper: Stepper, objective: Objective, values: Array, state: PyTree, box: ArrayLike
) -> GateStep:
    bound = jnp.asarray(box, values.dtype)
    scored = jnp.clip(values, -bound, bound)
    with jax.default_matmul_precision("highest"):
        (total, loss), gradient = jax.value_and_grad(objective, has_aux=True)(scored)
        slope = Slope(total, gradient, lambda other: objective(other)[0])
        update, after = stepper.update(slope, values, state)
        following = values + update.astype(values.dtype)
        if averages(state):
            # An average is recovered from the values and the state together, so clipping the values
            # alone would corrupt it. They run free, and only what the model sees is clipped.
            scored = jnp.clip(stepper.evaluation_weights(values, state), -bound, bound)
            loss = objective(scored)[1]
        else:
            following = jnp.clip(following, -bound, bound)
    is_usable = (jnp.isfinite(loss) | skips_bad_batches(state)) & jnp.isfinite(scored).all()
    return GateStep(scored, loss, ~is_usable, following, after)
