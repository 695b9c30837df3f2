"""When finite curves still cannot be trusted. Each check gives the first step at which it fails."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._core.results import Status
from .batches import FEWEST_EFFECTIVE_SAMPLES
from .process import Records, Request

_PARTED_SHARE = 0.1
"""Solves have parted when their `M` or `Q` spreads by this share of the size of `W` or `Q`."""

_LOSS_SCATTER = 0.1
"""Single runs may stray by this share of the test loss's range, plus this share of its value."""

_OVERLAP_SCATTER = 0.2
"""And their overlap by this share of the largest that the size of `W` allows."""


def first_failure(name: str, failed: ArrayLike, steps: ArrayLike) -> Status:
    """The status `name` at the first of `steps` where `failed` holds, or "ok"."""
    failed = jnp.asarray(failed)
    return Status.of(name, where=failed.any(), step=jnp.asarray(steps)[jnp.argmax(failed)])


def diverged(runs: Records, steps: Int[np.ndarray, " time"]) -> Status:
    """Whether any run has a loss that is not finite."""
    finite = np.isfinite(runs["train_loss"]) & np.isfinite(runs["test_loss"])
    return first_failure("diverged", ~finite.all(0), steps)


def dominated(runs: Records, steps: Int[np.ndarray, " time"]) -> Status:
    """Whether a few samples carry the gradient, in the median run."""
    few = jnp.median(runs["effective_samples"], axis=0) < FEWEST_EFFECTIVE_SAMPLES
    return first_failure("unreliable", few, steps)


def has_parted(overlap: Float[Array, "solves time m k"], gram: Array) -> Array:
    """At each time, whether solves of one problem are in different states."""
    spread = lambda values: jnp.sqrt(jnp.var(values, axis=0).sum((-1, -2)))
    # The largest size so far, since weights that decay to zero have not parted.
    size = jnp.maximum.accumulate(jnp.trace(gram.mean(0), axis1=-2, axis2=-1))
    return (spread(overlap) > _PARTED_SHARE * jnp.sqrt(size)) | (
        spread(gram) > _PARTED_SHARE * size
    )


def parted(overlap: np.ndarray, gram: np.ndarray, steps: Int[np.ndarray, " time"]) -> Status:
    """`has_parted` as a status."""
    return first_failure("parted", has_parted(jnp.asarray(overlap), jnp.asarray(gram)), steps)


def scattered(request: Request, limit: Records, single: Records) -> Status:
    """Whether single runs stray from the limit. Runs of equal index share their start and frame."""
    task = request.task
    paired = task.init is not None or task.random_frame
    count = min(len(limit["test_loss"]), len(single["test_loss"]))

    def stray(name: str) -> np.ndarray:
        theory, real = (np.asarray(runs[name], float) for runs in (limit, single))
        gaps = theory[:count] - real[:count] if paired else theory.mean(0) - real
        return np.sqrt(np.mean(gaps.reshape(*gaps.shape[:2], -1) ** 2, axis=0).sum(-1))

    loss = np.asarray(limit["test_loss"], float).mean(0)
    finite = np.isfinite(loss)
    if not finite.any():
        return Status.of()
    with np.errstate(all="ignore"):
        near = stray("test_loss") <= _LOSS_SCATTER * (np.ptp(loss[finite]) + np.abs(loss))
        if "gram" in limit:
            size = np.trace(np.asarray(limit["gram"], float).mean(0), axis1=-2, axis2=-1)
            variance = 1.0 if task.data.variances is None else _teacher_variance(request)
            near &= stray("overlap") <= _OVERLAP_SCATTER * np.sqrt(variance * size[finite].max())
    return first_failure("not_concentrated", finite & ~near, request.record_steps)


def _teacher_variance(request: Request) -> float:
    """The largest variance of a teacher's coordinate, or its typical value in a random frame."""
    task = request.task
    variances = np.asarray(task.data.variances, float)
    if task.random_frame:
        return float(variances.mean())
    return float((np.asarray(task.teacher.frame(task.dimension)) ** 2 @ variances).max())
