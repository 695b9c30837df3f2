"""What is asked of an evolution's Hessian, checked once, and the two routes to its outliers."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.checks import check_choice, check_count, check_key, check_positive
from .._core.results import Evidence, Status
from ..task import Evolution, Gaussian, Mixture
from .samples import Run

Which = Literal["training", "fresh"]

_OWN_STREAM = 2**31 - 1
"""Folded into the key, so that fresh samples are not those that the same key drew for training."""
MAX_NODES = 2**22


class Determinant(eqx.Module):
    """The bordered determinant: a prediction for fresh samples, or after a short training.

    After `T` steps its matrix has about `3 m^2 T + p` rows, for `p` parameters in the head. Each of
    about ten evaluations costs `18 n m^4 T^2`.

    Args:
        nodes: Quasi-random points that stand for the fresh samples of each run.
    """

    nodes: int = eqx.field(static=True, default=2**15)

    def __check_init__(self) -> None:
        if check_count("nodes", self.nodes, 256) > MAX_NODES:
            raise ValueError(f"nodes can be at most {MAX_NODES}, but it is {self.nodes}.")


class Lanczos(eqx.Module):
    """Lanczos on the run's own data matrix: a prediction after any training, or a measurement.

    Args:
        steps: Products with the Hessian at first. Allow about 60, and two more for each outlier.
            They are doubled until every eigenvalue that is reported has converged.
    """

    steps: int = eqx.field(static=True, default=96)

    def __check_init__(self) -> None:
        check_count("steps", self.steps, 8)


Route = Determinant | Lanczos


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `hessian_spectrum`, but for the step."""

    evolution: Evolution
    samples: Which
    key: PRNGKeyArray | None
    route: Route | None
    clip: float | None
    max_bytes: float
    leading: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.evolution, Evolution):
            raise TypeError(f"Pass the result of hf.evolve, not a {type(self.evolution).__name__}.")
        if not isinstance(self.route, Determinant | Lanczos | None):
            raise TypeError(f"route must be like hf.spectra.Lanczos(), but it is {self.route!r}.")
        check_choice("samples", self.samples, ("training", "fresh"))
        check_count("leading", self.leading)
        if self.key is not None:
            check_key(self.key)
        if self.clip is not None:
            check_positive("clip", self.clip)
        data = self.evolution.task.data
        if data.is_population:
            raise ValueError(
                "The population risk has no samples, so its Hessian has no random bulk. Give "
                "hf.Gaussian a number of samples, or use hf.spectra.hessian on evolution.model()."
            )
        if not self.has_bulk and (self.clip is not None or not self.is_measured):
            raise ValueError(
                "A predicted or clipped spectrum needs hf.Gaussian data, or hf.Limit on a "
                "hf.Mixture, a model that reads them only as W x, and no penalty. For any other "
                "task, evolve with hf.Simulate() and clip nothing."
            )
        if self.has_bulk and isinstance(data, Mixture) and data.covariances.ndim == 3:
            raise ValueError(
                "The classes of this hf.Mixture have covariances of their own, and the prediction "
                "needs one for all. Use task.twin(pooled=True), or measure with hf.Simulate()."
            )

    @property
    def is_measured(self) -> bool:
        return self.evolution.evidence is Evidence.MEASUREMENT

    @property
    def has_bulk(self) -> bool:
        """Whether the Hessian is taken as a block-Wishart matrix plus one of low rank."""
        task, kinds = self.evolution.task, Gaussian if self.is_measured else (Gaussian, Mixture)
        return isinstance(task.data, kinds) and task.data.has_first_layer and task.penalty is None

    @property
    def lanczos_steps(self) -> int:
        """Those of the route, or the default if Lanczos was not asked for by name."""
        return (self.route if isinstance(self.route, Lanczos) else Lanczos()).steps

    def as_step(self, step: int | None) -> int:
        """A step that exists, and by which no run has diverged."""
        last, recorded = self.evolution.steps, self.evolution.record_steps
        step = last if step is None else check_count("step", step, 0)
        if step > last:
            raise ValueError(f"There are the steps 0 to {last}, but step {step} was asked for.")
        finite = np.isfinite(self.evolution.runs["train_loss"])
        failed = ~finite[:, np.searchsorted(recorded, step)]
        if step and failed.any():
            raise ValueError(
                f"{failed.sum()} of {len(failed)} runs had diverged by step {step}, so they have "
                f"no Hessian there. All are finite up to step "
                f"{recorded[finite.all(0)].max(initial=0)}."
            )
        return step

    def is_trained(self, step: int) -> bool:
        """Whether the model has seen the Hessian's samples. Until it has, they are fresh ones."""
        return self.samples == "training" and step > 0 and self.evolution.task.data.reuse

    def keys(self) -> list[PRNGKeyArray]:
        """One for each run."""
        key = jax.random.fold_in(self.evolution.key if self.key is None else self.key, _OWN_STREAM)
        return [jax.random.fold_in(key, run) for run in range(self.evolution.method.runs)]

    def runs(self, step: int) -> Iterator[tuple[Run, PRNGKeyArray]]:
        """One at a time, since each holds all that its training revealed."""
        for index, key in enumerate(self.keys()):
            yield Run.of(self.evolution, index, step, self.is_trained(step)), key

    def status(self, step: int) -> Status:
        """The evolution's own trouble, if it began by `step`."""
        return self.evolution.status if self.evolution.status.step <= step else Status.of()
