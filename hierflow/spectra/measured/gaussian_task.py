"""The spectrum of a simulated run on Gaussian data: Lanczos on its Hessian, beside a control.

The control has the same blocks on independent inputs, with no head and no isolated variance. So it
has the same bulk, with the same fluctuations and the same eigenvalues from single large blocks, but
no outlier.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.checks import check_memory
from ..._core.results import Status
from ..blocks import sampled_blocks
from ..routes import Options
from ..samples import Run
from ..spectrum import SIDES, RunSpectrum, SpectrumEnd
from .density import LanczosDensity
from .first_layer_lanczos import LanczosSearch, Ritz, lanczos_bytes

_SPACINGS = 3
"""An edge fluctuates by the span of the control's outermost spacings. Three of them are about
five Tracy-Widom units, or four standard deviations."""
_ATOM = 1e-4
"""A value of the control within this share of its width from zero is an atom, with no spacing."""
_GAP = 3
"""A spacing of the control is a gap if it is this many times the fluctuations of its two ends.
Among independent points, one spacing in four thousand is that long."""
_SPURIOUS = 1e-3
"""A Ritz value with less than this share of an eigenvalue's weight is passing through a gap."""
_SMALL = 4096
"""Up to this many parameters, more steps are spent on leading eigenvalues inside the bulk."""


class MeasuredRun(NamedTuple):
    """One run's Ritz pairs and those of its control, with the positions of outliers in gaps."""

    real: Ritz
    control: Ritz
    in_gaps: np.ndarray
    clipped_fraction: float
    converged: bool


def measure_run(run: Run, options: Options, key: PRNGKeyArray) -> MeasuredRun:
    """Two runs of Lanczos at the task's own size, refined until all that is reported converges."""
    steps = options.lanczos_steps
    remedy = "use fewer samples, training steps or Lanczos steps"
    check_memory(lanczos_bytes(run, steps), options.max_bytes, remedy)
    data_key, start_key, control_key = jax.random.split(key, 3)
    samples, matrix = run.on_matrix(data_key, steps)
    plain, shrink, fraction = samples.without_signal(), None, 0.0
    if options.clip is not None:
        clipped = sampled_blocks(plain.loss, None, plain.h, plain.labels, options.clip)
        shrink, fraction = clipped.shrink, clipped.clipped_fraction
    others = run.fresh_data(control_key, steps).matrix
    real = LanczosSearch(run, samples, matrix, shrink, steps, start_key, options.max_bytes)
    control = LanczosSearch(run, plain, others, shrink, steps, start_key, options.max_bytes)

    while True:
        ritz = real.ritz
        in_gaps, clearances = _in_gaps(ritz, control.ritz, plain.size)
        outliers, converged = [in_gaps], ritz.resolves(in_gaps, clearances)
        for side in SIDES.values():
            count = _outlier_count([ritz], [control.ritz], side)[0]
            *beyond, edge = ritz.outermost(side, count + 1)
            outliers.append(np.array(beyond, int))
            clearances = np.abs(ritz.values[outliers[-1]] - ritz.values[edge])
            converged &= ritz.resolves(outliers[-1], clearances) and ritz.converged[edge]
        leading = ritz.outermost(1, options.leading)
        if real.find_copies(np.concatenate([*outliers, leading])):
            continue
        has_leading = samples.size > _SMALL or ritz.converged[leading].all()
        if (converged and has_leading) or not real.refine():
            return MeasuredRun(ritz, control.ritz, in_gaps, fraction, bool(converged))
        control.refine()


def run_spectra(runs: list[MeasuredRun], leading: int) -> list[RunSpectrum]:
    """Each run's spectrum. All have as many outliers on a side, decided from their means."""
    reals, controls = [run.real for run in runs], [run.control for run in runs]
    counts = {side: _outlier_count(reals, controls, side) for side in SIDES.values()}

    def end(ritz: Ritz, side: int) -> SpectrumEnd:
        count, fluctuation = counts[side]
        positions = ritz.outermost(side, count + 1)
        edge_error, extreme_error = np.maximum(ritz.errors[positions[[-1, 0]]], ritz.rounding)
        return SpectrumEnd(
            edge=ritz.values[positions[-1]],
            fluctuation=fluctuation,
            outliers=ritz.at(positions[:-1]),
            extreme=ritz.values[positions[0]],
            edge_error=edge_error,
            extreme_error=extreme_error,
        )

    def top(ritz: Ritz) -> np.ndarray:
        return np.where(ritz.converged, ritz.values, np.nan)[ritz.outermost(1, leading)]

    return [
        RunSpectrum(
            end(run.real, -1),
            end(run.real, 1),
            run.real.at(run.in_gaps),
            top(run.real),
            run.clipped_fraction,
            run.converged,
        )
        for run in runs
    ]


def density_of(runs: list[MeasuredRun]) -> LanczosDensity:
    """Each run's Ritz values as one quadrature rule. Shorter rules get nodes of weight zero."""
    steps = max(len(run.real.values) for run in runs)
    rules = [(run.real, (0, steps - len(run.real.values))) for run in runs]
    nodes = [np.pad(ritz.values, spare, "edge") for ritz, spare in rules]
    weights = [np.pad(ritz.weights, spare) for ritz, spare in rules]
    return LanczosDensity(jnp.asarray(np.stack(nodes)), jnp.asarray(np.stack(weights)), Status.of())


def _outlier_count(reals: list[Ritz], controls: list[Ritz], side: int) -> tuple[int, float]:
    """The ranks whose mean lies beyond the control's edge and its fluctuation, and the latter."""

    def outward(runs: list[Ritz]) -> np.ndarray:
        count = min(len(ritz.values) for ritz in runs)
        return side * np.mean([ritz.values[ritz.outermost(side, count)] for ritz in runs], axis=0)

    real, control = outward(reals), outward(controls)
    fluctuation = _fluctuation(control, np.abs(control).max())
    return min(int(np.sum(real > control[0] + fluctuation)), len(real) - 1), fluctuation


def _fluctuation(inward: np.ndarray, width: float) -> float:
    """Of the end of a band, from the control's values in the order of their distance from it."""
    if abs(inward[0]) <= _ATOM * width:
        return _ATOM * width
    return abs(inward[0] - inward[min(_SPACINGS, len(inward) - 1)])


def _in_gaps(real: Ritz, control: Ritz, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The Ritz values that prove an eigenvalue in a gap of the control, and their clearances."""
    bulk = control.values[control.weights * size > _SPURIOUS]
    width, clearances = np.abs(bulk).max(), np.zeros(len(real.values))
    for split in range(1, len(bulk)):
        sides = bulk[:split][::-1], bulk[split:]
        # A few values beyond a long spacing are single large blocks, and no band.
        if not all(len(side) > _SPACINGS or abs(side[0]) <= _ATOM * width for side in sides):
            continue
        low, high = bulk[split - 1], bulk[split]
        below, above = (_fluctuation(side, width) for side in sides)
        if high - low > _GAP * (below + above):
            inside = (low + below < real.values) & (real.values < high - above)
            clearances[inside] = np.minimum(real.values - low, high - real.values)[inside]
    positions = np.flatnonzero((real.residuals < clearances) & (real.weights * size > _SPURIOUS**2))
    return positions, clearances[positions]
