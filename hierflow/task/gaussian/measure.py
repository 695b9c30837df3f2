"""From the moments of a run's first layer to its records: what the model does on new inputs."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.gaussian import shifted_normals, sobol_grid
from ..._core.linalg import inner
from ..._core.matrices import symmetric_factor
from ..._core.programs import is_being_traced
from ..._core.trees import blank
from ...dynamics.engine.process import Records
from ...hermite import PopulationRisk
from ...models import ThreeLayer
from ..method import Request
from ..observables import means_over
from ..task import Task
from .batches import Readout, batch_at, in_tails, unsampled
from .population import has_heavy_tails
from .sectors import risk_of, sector_risk

Extra = Literal["sectors", "sampled loss"] | None
"""The sector errors that need quadrature, or a test loss from points in place of a closed form."""

_ROUNDINGS_IN_CLOSED_FORM = 300
"""Below this many, its error can exceed that of points."""

_MOST_TEACHER_AXES = 20
"""A teacher's Hermite expansion is available up to this many coordinates."""


class Measure(eqx.Module):
    """Averages over new Gaussian inputs, for which `(h, z)` has the snapshot's moments.

    The test loss is exact where the task has an exact risk. Otherwise each run shifts one set of
    Sobol points, so that the quadrature error is part of the spread over runs.

    Attributes:
        moments: Whether `overlap` and `gram` are recorded.
        heavy_tails: Whether the points must be stretched into the tails.
    """

    task: Task
    key: PRNGKeyArray
    means: dict[str, Callable]
    risk: PopulationRisk | None
    grid: np.ndarray | None
    moments: bool = eqx.field(static=True)
    heavy_tails: bool = eqx.field(static=True)

    @classmethod
    def of(cls, request: Request, method: Any, key: PRNGKeyArray, extra: Extra = None) -> "Measure":
        """The usual records, and any costly `extra`."""
        task, means = unsampled(request.task), means_over(request.observables, "test")
        three_layer = type(task.parameters) is ThreeLayer
        cheap = three_layer and task.parameters.is_quartic and task.data.k <= _MOST_TEACHER_AXES
        wanted = task.data.has_exact_risk or cheap or (three_layer and extra == "sectors")
        risk, moments = sector_risk(task) if wanted else None, method.records_moments(task)
        if extra == "sampled loss":
            risk = None
        elif task.data.has_exact_risk and not means:
            return cls(task, key, means, risk, None, moments, False)
        grid = sobol_grid(sum(task.data.axes), method.test_samples)
        return cls(task, key, means, risk, grid, moments, has_heavy_tails(task))

    def __call__(self, records: Records, start: tuple, run: Array) -> Records:
        """One run's records, with what their moments say about new inputs. Time is axis 0."""
        task, instance, frame, records = self.task, start[1], start[1].frame, dict(records)
        key = jax.random.fold_in(jax.random.fold_in(self.key, run), 2)
        risk = None if self.risk is None else risk_of(self.risk, task, instance)
        points = None if self.grid is None else shifted_normals(self.grid, key, 1, task.dtype)[0]

        def at_one_time(now: tuple[Array, Array, PyTree]) -> Records:
            overlap, rest, head = now
            # LAPACK must not see the NaN of a run that has diverged.
            lost = ~(jnp.isfinite(overlap).all() & jnp.isfinite(rest).all())
            rows = jnp.hstack([overlap, symmetric_factor(jnp.where(lost, 0, rest))])
            readout, found = Readout(task, instance.fixed, head), {}
            if points is not None:
                own, shares = in_tails(frame, rows, points) if self.heavy_tails else (points, None)
                means = self.means | {"test_loss": task.score}
                found = readout.means(means, batch_at(frame, rows, own), shares)
            if risk is not None:
                found["sector_errors"] = risk.sector_errors(readout.model(rows))
            if risk is not None and task.data.has_exact_risk:
                floor = risk.floor.astype(task.dtype) + task.data.noise**2 / 2
                found["test_loss"] = found["sector_errors"].sum() + floor
            if self.moments:
                found |= {"overlap": inner(overlap, frame.root), "gram": inner(rows, rows)}
            return blank(found, lost)

        measured = jax.lax.map(at_one_time, records.pop("moments"))
        return measured | records

    def mend_small_losses(
        self, runs: Records, task: Task, sampled: Callable[[], Records]
    ) -> Records:
        """The records, with sampled losses wherever a closed form is lost in float32's rounding.

        The closed form is a difference of norms, so its error is rounding times the teacher's
        energy. Points take the difference first. Runs rarely get that far, and are then repeated.
        """
        is_closed = task.data.has_exact_risk and task.dtype == jnp.float32
        if not is_closed or self.risk is None or is_being_traced():
            return runs
        energy = float(self.risk.teacher_energy.sum())
        is_lost = runs["test_loss"] < _ROUNDINGS_IN_CLOSED_FORM * jnp.finfo(task.dtype).eps * energy
        if not is_lost.any():
            return runs
        loss = sampled()["test_loss"]
        is_on_risk = task.data.is_population and task.data.sector_weights is None
        names = ["test_loss", "train_loss"] if is_on_risk else ["test_loss"]
        return runs | {name: np.where(is_lost, loss, runs[name]) for name in names}
