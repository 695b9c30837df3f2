"""When finite curves still cannot be trusted. Each check gives the first step at which it fails."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._core.checks import numpy_for
from ..._core.results import Status
from ...dynamics.engine.process import Records
from ..method import Request
from ..task import Task
from .batches import FEWEST_EFFECTIVE_SAMPLES

JUDGED = ("test_loss", "train_loss", "overlap", "gram")
"""The quantities whose concentration is judged. A status names the first that fails."""

_PARTED_SHARE = 0.1
"""Solves have parted when their `M` or `Q` spreads by this share of the size of `W` or `Q`."""

_LOSS_SCATTER = 0.2
"""Single runs may stray by this share of a loss's present value: the margin of `compare`."""

_MOST_ROWS = 0.25
"""Of `W`, for each dimension. The limit's bias grows with this ratio, and was 7% at one."""

_OVERLAP_SCATTER = 0.2
"""Their overlap may stray by this share of the largest that the size of `W` allows."""

_GRAM_SCATTER = 2 * _OVERLAP_SCATTER
"""The Gram matrix is quadratic in `W`, and so strays twice as far."""


def first_failure(name: str, failed: ArrayLike, steps: ArrayLike) -> Status:
    """The status `name` at the first of `steps` where `failed` holds, or "ok"."""
    xp = numpy_for(failed)
    failed = xp.asarray(failed)
    return Status.of(name, where=failed.any(), step=xp.asarray(steps)[xp.argmax(failed)])


def dominated(runs: Records, steps: Int[np.ndarray, " time"]) -> Status:
    """Whether a few samples carry the gradient, in the median run."""
    usual = numpy_for(runs).median(runs["effective_samples"], axis=0)
    return first_failure("unreliable", usual < FEWEST_EFFECTIVE_SAMPLES, steps)


def too_wide(task: Task) -> Status:
    """Whether the first layer is too wide for a limit in which `d` grows and the width stays."""
    is_wide = task.data.reader.width > _MOST_ROWS * task.dimension
    return Status.of("too_wide", where=is_wide and not task.data.is_population)


def has_parted(overlap: Float[Array, "solves time m k"], gram: Array) -> Bool[Array, " time"]:
    """At each time, whether solves of one problem are in different states."""
    xp = numpy_for((overlap, gram))
    overlap_spread, gram_spread = (xp.sqrt(x.var(0).sum((-1, -2))) for x in (overlap, gram))
    # The largest size so far, since weights that decay to zero have not parted.
    size = xp.maximum.accumulate(xp.trace(gram.mean(0), axis1=-2, axis2=-1))
    return (overlap_spread > _PARTED_SHARE * xp.sqrt(size)) | (gram_spread > _PARTED_SHARE * size)


def parted(overlap: Array, gram: Array, steps: Int[np.ndarray, " time"]) -> Status:
    """`has_parted` as a status."""
    with np.errstate(all="ignore"):
        return first_failure("parted", has_parted(overlap, gram), steps)


def scattered(request: Request, limit: Records, single: Records) -> Status:
    """Whether single runs stray from the limit. Runs of equal index share their start and frame."""
    names = [name for name in JUDGED if limit.get(name) is not None]
    paired = request.task.draws_its_start
    return scattered_in(names, request.task, limit, single, request.record_steps, paired)


def scattered_in(
    names: Iterable[str],
    task: Task,
    limit: Records,
    single: Records,
    steps: Int[np.ndarray, " time"],
    paired: bool,
) -> Status:
    """The status of the first of these quantities in which single runs stray from the limit."""
    xp, statuses = numpy_for((limit, single)), []
    for name in names:
        theory, real = limit[name], single[name]
        count = min(len(theory), len(real))
        with np.errstate(all="ignore"):
            gaps = theory[:count] - real[:count] if paired else theory.mean(0) - real
            distance = xp.sqrt((gaps**2).mean(0).reshape(len(steps), -1).sum(1))
            near = distance <= _allowed_scatter(name, task, limit)
        # Where the limit itself has diverged, that is the status to report.
        known = xp.isfinite(theory).all(0).reshape(len(steps), -1).all(1)
        statuses.append(first_failure(not_concentrated(name), known & ~near, steps))
    return Status.first(statuses)


def not_concentrated(quantity: str) -> str:
    """The status that names this quantity, or the general one for a user's observable."""
    return f"not_concentrated/{quantity}" if quantity in JUDGED else "not_concentrated"


def _allowed_scatter(name: str, task: Task, limit: Records) -> ArrayLike:
    xp = numpy_for((limit, task))

    def largest(values: Array) -> Array:
        return xp.max(values, where=xp.isfinite(values), initial=-np.inf)

    if name in ("overlap", "gram"):
        size = largest(xp.trace(limit["gram"].mean(0), axis1=-2, axis2=-1))
        if name == "gram":
            return _GRAM_SCATTER * size
        return _OVERLAP_SCATTER * xp.sqrt(_teacher_variance(task) * size)
    mean = limit[name].mean(0)
    value = xp.linalg.norm(mean.reshape(len(mean), -1), axis=1)
    # A record that changes sign has no size of its own where it does. A loss that has fallen to
    # a millionth of its range is mostly rounding.
    least = xp.where((mean < 0).any(), 0.5, 1e-6) * (largest(mean) + largest(-mean))
    return _LOSS_SCATTER * xp.maximum(value, least)


def _teacher_variance(task: Task) -> ArrayLike:
    """The largest variance of a teacher's coordinate, or its typical value in a random frame."""
    variances = task.data.variances
    if variances is None:
        return 1.0
    if task.data.random_frame:
        return variances.mean()
    return (task.teacher.frame(task.dimension) ** 2 @ variances).max()
