"""The runs of one optimizer at the settings that a search asks for."""

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core.checks import ArrayOrList
from ..._core.results import Status
from ...dynamics import Sweep
from ...dynamics.comparison.sweeps import Goal
from ...dynamics.engine.job import Job
from ..evolution import Evolution
from .errors import Curves, Errors, read_curves


class Trial(NamedTuple):
    """What is kept of the runs at one setting.

    Attributes:
        setting: A rate, a row or a dict.
        choosing: The same errors as `curves`, on the validation set if there is one.
    """

    setting: Any
    curves: Curves
    choosing: Curves
    reported: dict[str, np.ndarray]
    record_steps: np.ndarray
    trouble: Status
    job: Job


@dataclasses.dataclass
class Trials:
    """Runs each setting once, by `evolve_at`, and makes sweeps of them."""

    evolve_at: Callable[[Any], Evolution]
    errors: Errors
    report: tuple[str, ...]
    thresholds: ArrayOrList | None
    goal: Goal
    done: list[Trial] = dataclasses.field(default_factory=list)

    def at(self, setting: Any) -> Trial:
        """The runs at one setting."""
        for trial in self.done:
            if trial.setting == setting:
                return trial
        evolution, timed = self.evolve_at(setting), self.thresholds is not None
        curves, choosing = (read_curves(self.errors, evolution, timed, x) for x in (False, True))
        last = jax.tree.map(lambda x: x[:, -1], {key: evolution.runs[key] for key in self.report})
        # A sweep counts divergence run by run.
        trouble = Status.of() if evolution.status.name == "diverged" else evolution.status
        steps, job = evolution.record_steps, evolution._call.job
        self.done.append(Trial(setting, curves, choosing, last, steps, trouble, job))
        return self.done[-1]

    def sweep(self, settings: list) -> Sweep:
        """The runs at these settings, side by side."""
        found, are_named = [self.at(each) for each in settings], isinstance(settings[0], Mapping)

        def sweep_of(curves: list[Curves]) -> Sweep:
            return Sweep.of(
                [_numbers(each) for each in settings] if are_named else settings,
                [each.errors for each in curves],
                self.thresholds,
                found[0].record_steps,
                risks=[each.risks for each in curves],
                goal=self.goal,
                names=curves[0].names,
            )

        sweep, choosing = sweep_of([x.curves for x in found]), sweep_of([x.choosing for x in found])
        is_validated = not np.array_equal(choosing.errors, sweep.errors, equal_nan=True)
        return dataclasses.replace(
            sweep,
            scores=choosing.scores,
            errors=np.asarray(found[choosing.best].curves.errors, float),
            validation_risks=choosing.risks if is_validated else None,
            statuses=tuple(each.trouble for each in found),
            named=tuple(settings) if are_named else (),
            reports=jax.tree.map(lambda *x: np.stack(x), *(each.reported for each in found)),
        )


def _numbers(setting: Mapping[str, Any]) -> list[float]:
    return [float(value) if isinstance(value, Real) else np.nan for value in setting.values()]
