"""The two interfaces that `evolve` drives: a method, and the process that it makes of a task."""

import abc
from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._core.results import Evidence, Status
from .._core.stepping import Stepper, Traits
from .task import Instance, Task

Observables = Mapping[str, Callable[..., PyTree]]
Records = dict[str, PyTree]


class Request(NamedTuple):
    """What a user asked `evolve` for."""

    task: Task
    optimizer: optax.GradientTransformation
    observables: Observables
    steps: int
    stride: int
    max_bytes: float

    @property
    def record_steps(self) -> Int[np.ndarray, " records"]:
        """The multiples of the stride, and the last step."""
        return np.append(np.arange(0, self.steps, self.stride), self.steps)

    @property
    def records(self) -> int:
        """The length of `record_steps`."""
        return -(-self.steps // self.stride) + 1

    @property
    def optimizer_traits(self) -> Traits:
        """What the optimizer needs and does."""
        return Stepper(self.optimizer).traits(self.task.parameters)


class Snapshot(NamedTuple):
    """One run at a recorded step.

    The first three fix the law of the model's output on a new Gaussian input. They are `None` where
    the process tests the model itself, and puts `test_loss` into `observed`.

    Attributes:
        overlap: Of `W` with `Instance.basis`, in white coordinates.
        rest: Any factor `F` such that `F F^T` is the Gram matrix of the rest of `W`.
        effective_samples: How many samples carry the average that the result rests on.
        observed: The records that need the model or the training samples.
    """

    overlap: Float[Array, "m k"] | None
    rest: Float[Array, "m r"] | None
    head: PyTree
    train_loss: Float[Array, ""]
    effective_samples: Float[Array, ""]
    observed: dict[str, PyTree]


class FinalState(NamedTuple):
    """A run where it stopped: its parameters, and whatever else its method measures then."""

    parameters: PyTree
    status: Status
    extras: dict[str, PyTree]


class Cost(NamedTuple):
    """Estimates for one run, in numbers: those that a step touches, and those held in memory."""

    step: float
    held: float

    def plus(self, other: "Cost") -> "Cost":
        """Both together."""
        return Cost(self.step + other.step, self.held + other.held)


class AbstractProcess(eqx.Module):
    """One run, as pure functions of a state that holds arrays only."""

    @property
    def reports_moments(self) -> bool:
        """Whether its snapshots hold the first layer's moments, and not the test loss."""
        return True

    @abc.abstractmethod
    def begin(self, parameters: PyTree, instance: Instance, key: PRNGKeyArray) -> PyTree:
        """The state before the first step."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, step: Array, last: Array
    ) -> tuple[PyTree, Callable[[], Snapshot]]:
        """The next state, and a function that describes this one. At `last` the model stays."""

    @abc.abstractmethod
    def end(self, state: PyTree) -> FinalState:
        """What is kept of the last state."""


class AbstractMethod(eqx.Module):
    """How a `Task` is evolved: `Simulate`, `Limit`, `dmft.Closure` or `dmft.ClosureFlow`."""

    test_samples: eqx.AbstractVar[int]
    evidence: eqx.AbstractClassVar[Evidence]

    @property
    @abc.abstractmethod
    def runs(self) -> int:
        """The number of independent runs."""

    @abc.abstractmethod
    def prepare(self, request: Request) -> tuple[AbstractProcess, Cost]:
        """The process of one run and its cost. Refuses a request that the method cannot meet."""

    def records_moments(self, task: Task) -> bool:
        """Whether `overlap` and `gram` are recorded."""
        return True

    def judge(
        self, request: Request, runs: Records, rerun: Callable[["AbstractMethod"], Records]
    ) -> Status:
        """Whether finite curves can be trusted. `rerun` gives another method's on the same keys."""
        return Status.of()

    def kernels(self, request: Request, extras: dict[str, PyTree]) -> PyTree:
        """The two-time kernels from the `FinalState.extras` of all runs, if the method has any."""
        return None
