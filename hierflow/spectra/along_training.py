"""`hessian_spectrum`: the Hessian of any task at any step of training, predicted or measured."""

from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core.checks import MAX_BYTES, check_choice, check_count, check_key, check_positive
from .._core.jaxlib import one_lapack_thread
from .._core.results import Evidence, Status
from ..task import Evolution, Gaussian, Task
from .measured.any_task import measure_any_task
from .measured.gaussian_task import density_of, measure_run, run_spectra
from .routes import Determinant, Lanczos, Options, Route
from .samples import Run
from .spectrum import SIDES, Eigenvalues, RunSpectrum, Spectrum, SpectrumEnd, by_rank, over_runs
from .theory.one_run import EndWithSpikes, RunPrediction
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
    leading: int = 5,
    max_bytes: float = MAX_BYTES,
) -> Spectrum:
    """The spectrum of the mean loss's Hessian in all parameters, the head included.

    From `Simulate` it is a measurement, for any task. From `Limit` on `Gaussian` data it is a
    prediction for `d -> infinity` at the task's ratio `n/d`, and a conjecture checked numerically.
    Every run of the evolution is replayed, and their spread gives the errors.

    Args:
        evolution: From `evolve`. One whose runs diverged by `step` is refused.
        samples: The "training" samples, all of them if minibatches were used, or as many "fresh"
            ones. They differ only if the task reuses its data. A `Dataset`'s are its test set.
        step: By default the last.
        key: For fresh samples and the starting vectors. By default it comes from the evolution's.
        route: `Determinant()` or `Lanczos()`. By default a prediction takes the determinant while
            that is valid and cheap, and a measurement always takes Lanczos.
        clip: The largest absolute eigenvalue left in a sample's block, as in `hessian_blocks`. It
            changes the Hessian and not the training. By default nothing is clipped.
        leading: How many of the largest eigenvalues to report.
        max_bytes: Refuse a request whose arrays for one run would take more memory.
    """
    options = as_options(evolution, route, clip, max_bytes, leading)
    step = as_step(evolution, step)
    measured = evolution.evidence is Evidence.MEASUREMENT
    if measured and isinstance(route, Determinant):
        raise ValueError(
            "The determinant is a prediction, and needs an evolution from hf.Limit(). One from "
            "hf.Simulate is measured by Lanczos."
        )
    with one_lapack_thread():
        if not has_bulk(evolution.task):
            check_choice("samples", samples, ("training", "fresh"))
            own_key = _own_key(evolution, key)
            fields = measure_any_task(evolution, samples == "fresh", step, own_key, options)
        elif measured:
            fields = _measure(replayed(evolution, samples, step, key), options)
        else:
            fields = _predict(replayed(evolution, samples, step, key), options)
    fields["status"] = status_by(evolution, step).then(fields["status"])
    evidence = Evidence.MEASUREMENT if measured else Evidence.CONJECTURE
    return Spectrum(**fields, samples=samples, step=step, evidence=evidence)


def has_bulk(task: Task) -> bool:
    """Whether the Hessian is a block-Wishart matrix plus one of low rank."""
    return isinstance(task.data, Gaussian) and task.data.has_first_layer


def as_options(
    evolution: Evolution,
    route: Route | None,
    clip: float | None,
    max_bytes: float,
    leading: int = 1,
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
    if has_bulk(task):
        if task.data.variances is not None and not np.any(task.data.variances):
            raise ValueError("Every variance is zero, so the Hessian has no bulk.")
    elif evolution.evidence is not Evidence.MEASUREMENT or clip is not None:
        raise ValueError(
            "A predicted or clipped spectrum needs hf.Gaussian data that the model reads only as "
            "W x. For any other task, evolve with hf.Simulate() and clip nothing."
        )
    if not isinstance(route, Determinant | Lanczos | None):
        raise TypeError(f"route must be like hf.spectra.Lanczos(), but it is {route!r}.")
    if clip is not None:
        check_positive("clip", clip)
        clip = float(clip)
    return Options(route, clip, max_bytes, check_count("leading", leading))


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
    key = _own_key(evolution, key)
    trained = depends_on_samples(evolution, samples, step)
    return (
        (Run.of(evolution, index, step, trained), jax.random.fold_in(key, index))
        for index in range(evolution.method.runs)
    )


def _own_key(evolution: Evolution, key: PRNGKeyArray | None) -> PRNGKeyArray:
    key = evolution.key if key is None else key
    check_key(key)
    return jax.random.fold_in(key, _OWN_STREAM)


def depends_on_samples(evolution: Evolution, samples: Which, step: int) -> bool:
    """Whether the model has seen the Hessian's samples. Until it has, they are fresh ones."""
    return samples == "training" and step > 0 and evolution.task.data.reuse


def status_by(evolution: Evolution, step: int) -> Status:
    """The evolution's own trouble, if it began by `step`."""
    return evolution.status if evolution.status.step <= step else Status.of()


def _measure(runs: Iterator[tuple[Run, PRNGKeyArray]], options: Options) -> dict[str, Any]:
    found = [measure_run(run, options, key) for run, key in runs]
    fields = over_runs(run_spectra(found, options.leading))
    return fields | {"spikes": {}, "route": "lanczos", "_bulk": density_of(found)}


def _predict(runs: Iterator[tuple[Run, PRNGKeyArray]], options: Options) -> dict[str, Any]:
    spectra: list[RunSpectrum] = []
    laws, near_edge = [], []
    without_edge: dict[str, list[EndWithSpikes]] = {}
    for run, key in runs:
        prediction = RunPrediction(run, options, key)
        if not spectra:
            without_edge = {name: [] for name in prediction.sides_without_edge()}
        ends = []
        near_edge.append(False)
        for name, side in SIDES.items():
            if name in without_edge:
                without_edge[name].append(spiked := prediction.with_spikes(side))
                ends.append(SpectrumEnd(side * np.inf, np.nan, Eigenvalues(), spiked.extreme))
            else:
                ends.append(prediction.end(side))
                near_edge[-1] |= prediction.is_near_edge(side, ends[-1])
        left, right = ends
        in_gaps, leading = prediction.in_gaps(), _leading(right, options.leading)
        fraction = prediction.found.clipped_fraction
        spectra.append(RunSpectrum(left, right, in_gaps, leading, fraction, prediction.converged))
        laws.append(prediction.density_law)
    spikes = {name: _spikes(ends, SIDES[name], run) for name, ends in without_edge.items()}
    fields: dict[str, Any] = over_runs(spectra)
    fields |= {"spikes": spikes, "route": prediction.route, "_bulk": laws}
    fields["status"] = fields["status"].then(
        Status.of("near_edge", where=np.mean(near_edge) >= 0.5)
    )
    return fields


def _leading(right: SpectrumEnd, count: int) -> np.ndarray:
    """The outliers, and then the edge. Where single samples set the end, only one is known."""
    known = np.append(right.outliers.values, np.full(count, right.edge))[:count]
    return known if known[0] == right.extreme else np.append(right.extreme, known[1:] * np.nan)


def _spikes(ends: list[EndWithSpikes], side: int, run: Run) -> Spikes:
    """A side with no edge, from all runs."""
    outliers, alignments = by_rank([end.usual for end in ends])
    tail = Tail(*map(np.concatenate, zip(*(end.tail for end in ends))))
    tail = tail._replace(chances=tail.chances / len(ends))
    dimension = run.weights.shape[1] // run.problem.copies
    return Spikes(side, run.ratio, dimension, outliers, alignments, tail, Status.of())
