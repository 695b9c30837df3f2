"""`hessian_spectrum`: the Hessian of any task at any step of training, predicted or measured."""

from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.checks import MAX_BYTES, check_choice, check_count, check_key, check_positive
from .._core.linalg import one_lapack_thread
from .._core.results import Evidence, Status
from ..task import Evolution
from .measured.density import LanczosDensity
from .measured.gaussian_task import measure_run, measured_flanks
from .routes import Determinant, Lanczos, Route
from .samples import Run
from .spectrum import SIDES, Flank, Spectrum, by_rank, of_flanks
from .theory.determinant import Roots
from .theory.one_run import Options, Solve, Spiked
from .theory.single_samples import Spikes, Tail

Which = Literal["training", "fresh"]

_OWN_STREAM = 2**31 - 1
"""Folded into the key, so that fresh samples are not those that the same key drew for training."""


def hessian_spectrum(
    evolution: Evolution,
    samples: Which = "training",
    step: int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    route: Route | None = None,
    clip: float | None = None,
    max_bytes: float = MAX_BYTES,
) -> Spectrum:
    """The spectrum of the mean loss's Hessian in all parameters, the head included.

    From `Limit` it is a prediction for `d -> infinity` at the task's ratio `n/d`, and a conjecture
    checked numerically. From `Simulate` it is a measurement at the task's own size. Every run of
    the evolution is replayed, and their spread gives the errors.

    Args:
        evolution: From `evolve`. One whose runs diverged by `step` is refused.
        samples: The "training" samples, all of them if minibatches were used, or as many "fresh"
            ones. They differ only if the task reuses its data.
        step: By default the last.
        key: For fresh samples and the starting vectors. By default it comes from the evolution's.
        route: `Determinant()` or `Lanczos()`. By default a prediction takes the determinant while
            that is valid and cheap, and a measurement always takes Lanczos.
        clip: The largest absolute eigenvalue left in a sample's block, as in `hessian_blocks`. It
            changes the Hessian and not the training. By default nothing is clipped.
        max_bytes: Refuse a request whose arrays for one run would take more memory.
    """
    options = as_options(evolution, route, clip, max_bytes)
    step = as_step(evolution, step)
    runs = replayed(evolution, samples, step, key)
    measured = evolution.evidence is Evidence.MEASUREMENT
    with one_lapack_thread():
        fields, converged = (_measure if measured else _predict)(runs, options)
    status = status_by(evolution, step).then(Status.of("not_converged", where=not converged))
    evidence = Evidence.MEASUREMENT if measured else Evidence.CONJECTURE
    return Spectrum(**fields, samples=samples, step=step, status=status, evidence=evidence)


def as_options(
    evolution: Evolution, route: Route | None, clip: float | None, max_bytes: float
) -> Options:
    """Check what every call on an evolution's Hessian is given."""
    if not isinstance(evolution, Evolution):
        raise TypeError(f"Pass the result of hf.evolve, not a {type(evolution).__name__}.")
    task = evolution.task
    if task.data.samples is None:
        raise ValueError(
            "The population risk has no samples, so its Hessian has no random bulk. Give "
            "hf.Gaussian a number of samples, or use hf.spectra.hessian on evolution.model()."
        )
    if task.data.variances is not None and not np.any(task.data.variances):
        raise ValueError("Every variance is zero, so the Hessian has no bulk.")
    if not isinstance(route, Determinant | Lanczos | None):
        raise TypeError(f"route must be like hf.spectra.Lanczos(), but it is {route!r}.")
    if clip is not None:
        check_positive("clip", clip)
        clip = float(clip)
    return Options(route, task.data.samples / task.dimension, clip, max_bytes)


def as_step(evolution: Evolution, step: int | None) -> int:
    """A step that exists, and by which no run has diverged."""
    last = evolution.steps
    step = last if step is None else check_count("step", step, 0)
    if step > last:
        raise ValueError(f"The evolution has the steps 0 to {last}, but step {step} was asked for.")
    finite = np.isfinite(evolution.runs["train_loss"])
    failed = ~finite[:, np.searchsorted(evolution.record_steps, step)]
    if step and failed.any():
        raise ValueError(
            f"{failed.sum()} of {len(failed)} runs had diverged by step {step}, so they have no "
            f"Hessian there. All are finite up to step "
            f"{evolution.record_steps[finite.all(0)].max(initial=0)}."
        )
    return step


def replayed(
    evolution: Evolution, samples: Which, step: int, key: PRNGKeyArray | None
) -> Iterator[tuple[Run, PRNGKeyArray]]:
    """Each run in turn, with a key of its own."""
    check_choice("samples", samples, ("training", "fresh"))
    key = evolution.key if key is None else key
    check_key(key)
    key = jax.random.fold_in(key, _OWN_STREAM)
    run = lambda index: Run.of(evolution, index, step, depends_on_samples(evolution, samples, step))
    return ((run(i), jax.random.fold_in(key, i)) for i in range(evolution.method.runs))


def depends_on_samples(evolution: Evolution, samples: Which, step: int) -> bool:
    """Whether the model has seen the Hessian's samples. Until it has, they are fresh ones."""
    return samples == "training" and step > 0 and evolution.task.data.reuse


def status_by(evolution: Evolution, step: int) -> Status:
    """The evolution's own trouble, if it began by `step`."""
    return evolution.status if evolution.status.step <= step else Status.of()


def _measure(runs: Iterator[tuple[Run, PRNGKeyArray]], options: Options) -> tuple[dict, bool]:
    found = [measure_run(run, options, key) for run, key in runs]
    (left, low_converged), (right, high_converged) = (measured_flanks(found, s) for s in (-1, 1))
    nodes, weights = np.stack([(each.real.values, each.real.weights) for each in found], axis=1)
    return of_flanks(left, right) | {
        "spikes": {},
        "clipped_fraction": float(np.mean([each.clipped_fraction for each in found])),
        "route": "lanczos",
        "_bulk": LanczosDensity(jnp.asarray(nodes), jnp.asarray(weights), Status.of()),
    }, low_converged and high_converged


def _predict(runs: Iterator[tuple[Run, PRNGKeyArray]], options: Options) -> tuple[dict, bool]:
    sides: dict[str, list] = {name: [] for name in SIDES}
    laws, fractions, converged = [], [], True
    for index, (run, key) in enumerate(runs):
        solve = Solve(run, options, key)
        if not index:
            endless = dict(zip(SIDES, solve.unbounded_sides()))
        for name, side in SIDES.items():
            sides[name].append(solve.spiked(side) if endless[name] else solve.flank(side))
        laws.append(solve.density_law())
        fractions.append(solve.found.clipped_fraction)
        converged &= solve.converged
    spikes, none = {}, Roots(*np.zeros((2, 0)))
    for name, side in SIDES.items():
        if endless[name]:
            spikes[name] = _spikes(sides[name], side, options.ratio, run.scene.task.dimension)
            sides[name] = [
                Flank(side * np.inf, np.nan, none, np.nan, s.extreme) for s in sides[name]
            ]
    return of_flanks(*sides.values()) | {
        "spikes": spikes,
        "clipped_fraction": float(np.mean(fractions)),
        "route": solve.route,
        "_bulk": laws,
    }, converged


def _spikes(runs: list[Spiked], side: int, ratio: float, dimension: int) -> Spikes:
    """A side with no edge, from all runs."""
    outliers, alignments = by_rank([run.flank for run in runs])
    tail = Tail(*map(np.concatenate, zip(*(run.tail for run in runs))))
    tail = tail._replace(chances=tail.chances / len(runs))
    return Spikes(side, ratio, dimension, outliers, alignments, tail, Status.of())
