"""From a run's snapshots to its records: what the model does on new inputs."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._core.gaussian import shifted_normals, sobol_grid
from ..._core.linalg import dot, inner
from ..._core.matrices import symmetric_factor
from ..._core.trees import blank
from ...hermite import PopulationRisk
from ...models import ThreeLayer
from ..method import AbstractMethod, Records, Request, Snapshot
from ..observables import SampleMean, means_over
from ..task import Instance, Task, to_teacher
from .batches import Batch
from .population import has_heavy_tails, sample_tails
from .sectors import risk_of, sector_risk

NAMES = ("train_loss", "test_loss", "overlap", "gram", "sector_errors", "effective_samples")

Extra = Literal["sectors", "sampled loss"] | None
"""The sector errors that need quadrature, or a test loss from points in place of a closed form."""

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
    means: dict[str, SampleMean]
    risk: PopulationRisk | None
    grid: np.ndarray | None
    moments: bool = eqx.field(static=True)
    heavy_tails: bool = eqx.field(static=True)

    @classmethod
    def of(cls, request: Request, method: AbstractMethod, extra: Extra = None) -> "Measure":
        """The usual records, and any costly `extra`."""
        task, means = request.task.unsampled, means_over(request.observables, "test")
        three_layer = type(task.parameters) is ThreeLayer
        cheap = three_layer and task.parameters.is_quartic and task.k <= _MOST_TEACHER_AXES
        wanted = task.has_exact_risk or cheap or (three_layer and extra == "sectors")
        risk, moments = sector_risk(task) if wanted else None, method.records_moments(task)
        if extra == "sampled loss":
            risk = None
        elif task.has_exact_risk and not means:
            return cls(task, means, risk, None, moments, False)
        grid = sobol_grid(task.k + task.reader.width + task.noisy, method.test_samples)
        return cls(task, means, risk, grid, moments, has_heavy_tails(task))

    def __call__(self, snapshots: Snapshot, instance: Instance, key: PRNGKeyArray) -> Records:
        """What one run's snapshots say about new inputs. Both have a leading time axis."""
        task = self.task
        risk = None if self.risk is None else risk_of(self.risk, task, instance)
        points = None if self.grid is None else shifted_normals(self.grid, key, 1, task.dtype)[0]

        def at_one_time(now: tuple[Array, Array, PyTree]) -> Records:
            overlap, rest, head = now
            # LAPACK must not see the NaN of a run that has diverged.
            lost = ~(jnp.isfinite(overlap).all() & jnp.isfinite(rest).all())
            rows = jnp.hstack([overlap, symmetric_factor(jnp.where(lost, 0, rest))])
            found = {} if points is None else self._sampled(instance, rows, head, points)
            if risk is not None:
                found["sector_errors"] = risk.sector_errors(task.build(instance.fixed, rows, head))
            if risk is not None and task.has_exact_risk:
                floor = risk.floor.astype(task.dtype) + task.data.noise**2 / 2
                found["test_loss"] = found["sector_errors"].sum() + floor
            if self.moments:
                found |= {"overlap": inner(overlap, instance.root), "gram": inner(rows, rows)}
            return blank(found, lost)

        return jax.lax.map(at_one_time, (snapshots.overlap, snapshots.rest, snapshots.head))

    def _sampled(self, instance: Instance, rows: Array, head: PyTree, points: Array) -> Records:
        task, span, weights = self.task, rows.shape[1], None
        if self.heavy_tails:
            points, weights = sample_tails(instance, rows, points)
        z = to_teacher(instance, points[: task.k])
        batch = Batch(dot(rows, points[:span]), z, points[span:])
        means = self.means | {"test_loss": SampleMean(task.score)}
        return {name: f(task, instance.fixed, head, batch, weights) for name, f in means.items()}
