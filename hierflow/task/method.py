"""A method makes a process of a task, for the engine to advance."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import numpy as np
import optax
from jaxtyping import Int, PyTree

from .._core.results import Evidence, Status
from .._core.stepping import Stepper, Traits
from ..dynamics.calling import Observables
from ..dynamics.engine.process import AbstractProcess, Records, Schedule
from .task import Task


class Request(NamedTuple):
    """What a user asked `evolve` for: `task`, `optimizer`, `observables`, `steps` and the rest."""

    task: Task
    optimizer: optax.GradientTransformation
    observables: Observables
    schedule: Schedule
    max_bytes: float

    @property
    def steps(self) -> int:
        """The number of updates."""
        return self.schedule.last

    @property
    def record_steps(self) -> Int[np.ndarray, " records"]:
        """The steps that are recorded."""
        return self.schedule.record_steps

    @property
    def optimizer_traits(self) -> Traits:
        """What the optimizer needs and does."""
        return Stepper(self.optimizer).traits(self.task.parameters)


class FinalState(NamedTuple):
    """What the `end` of a method's process gives: a run where it stopped.

    Attributes:
        status: Any trouble other than divergence, which `evolve` reads from the records.
        extras: What else the method has measured, for its `kernels`.
        fixed: The model's other arrays, if training has changed them.
    """

    parameters: PyTree
    status: Status = Status.of()
    extras: dict[str, PyTree] | None = None
    fixed: PyTree = None


class AbstractMethod(eqx.Module):
    """How a `Task` is evolved. A method of your own needs `runs` and `prepare`.

    Its process begins from `(parameters, instance, key)`, records at least "train_loss", and ends
    in a `FinalState`.
    """

    evidence: ClassVar[Evidence] = Evidence.MEASUREMENT
    is_mean: ClassVar[bool] = False  # Whether it computes the mean over all runs, and samples none.

    @property
    @abc.abstractmethod
    def runs(self) -> int:
        """The number of independent runs."""

    @abc.abstractmethod
    def prepare(self, request: Request) -> AbstractProcess:
        """The process of one run. Refuses by name a request that the method cannot meet."""

    def evidence_on(self, task: Task) -> Evidence:
        """How far its curves can be trusted on this task."""
        return self.evidence

    def records_moments(self, task: Task) -> bool:
        """Whether `overlap` and `gram` are recorded, if the process knows them."""
        return True

    def judge(
        self, request: Request, runs: Records, rerun: Callable[["AbstractMethod"], Records]
    ) -> Status:
        """Whether finite curves can be trusted. `rerun` gives another method's on the same keys."""
        return Status.of()

    def kernels(self, request: Request, extras: dict[str, PyTree] | None) -> PyTree:
        """The two-time kernels from the `FinalState.extras` of all runs, if the method has any."""
        return None
