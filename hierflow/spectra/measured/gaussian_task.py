"""The spectrum of a simulated run on Gaussian data: Lanczos on its Hessian, beside a control.

The control has the same blocks on independent inputs, with no head and no isolated variance. So it
has the same bulk, with the same fluctuations and the same eigenvalues from single large blocks, but
no outlier.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._core.results import Status
from ..history import History
from ..request import Request
from ..samples import Run
from ..spectrum import SIDES, RunSpectrum, SpectrumEnd, over_runs
from .density import LanczosDensity, filled
from .first_layer_lanczos import LanczosSearch, Ritz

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


def measure_runs(request: Request, step: int) -> dict[str, Any]:
    """The fields of a `Spectrum`. The runs' means decide how many outliers all have on a side."""
    runs = [_measure(run, request, key) for run, key in request.runs(step)]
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

    def spectrum(run: MeasuredRun) -> RunSpectrum:
        ritz, ends = run.real, (end(run.real, -1), end(run.real, 1))
        leading = np.where(ritz.converged, ritz.values, np.nan)[ritz.outermost(1, request.leading)]
        in_gaps = ritz.at(run.in_gaps)
        return RunSpectrum(*ends, leading, in_gaps, run.clipped_fraction, run.converged)

    # Each run's Ritz values are one quadrature rule of the density.
    steps = max(len(ritz.values) for ritz in reals)
    nodes, weights = map(jnp.array, zip(*(filled(r.values, r.weights, steps) for r in reals)))
    fields = {
        "spikes": {},
        "route": "lanczos",
        "_bulk": LanczosDensity(nodes, weights, Status.of()),
    }
    return over_runs([spectrum(run) for run in runs]) | fields


def _measure(run: Run, request: Request, key: PRNGKeyArray) -> MeasuredRun:
    """Two runs of Lanczos at the task's own size, refined until all that is reported converges."""
    data_key, start_key, control_key = jax.random.split(key, 3)
    samples, inputs = run.on_inputs(data_key)
    fraction = 0.0
    if request.clip is not None:
        clipped = samples.without_signal().blocks(request.clip)
        samples, fraction = samples._replace(shrink=clipped.shrink), clipped.clipped_fraction
    plain, unseen = samples.without_signal(), History.fresh(run.weights[:0], run.count, control_key)
    real = LanczosSearch(run, samples, inputs, request, start_key)
    control = LanczosSearch(run, plain, unseen, request, control_key)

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
        leading = ritz.outermost(1, request.leading)
        if real.find_copies(np.concatenate([*outliers, leading])):
            continue
        has_leading = samples.size > _SMALL or ritz.converged[leading].all()
        if (converged and has_leading) or not real.refine():
            return MeasuredRun(ritz, control.ritz, in_gaps, fraction, bool(converged))
        control.refine()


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
