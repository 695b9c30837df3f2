"""The spectrum of a simulated run: Lanczos on its Hessian, beside a control with no signal.

The control has the same blocks on independent inputs, and no head. So it has the same bulk, with
the same fluctuations and the same eigenvalues from single large blocks, but no outlier.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..blocks import sampled_blocks
from ..routes import Lanczos
from ..samples import Run
from ..spectrum import Flank
from ..theory.one_run import Options
from .first_layer_lanczos import Ritz, check_lanczos_memory, lanczos

_SPACINGS = 3
"""An edge fluctuates by the span of the control's outermost spacings. Three of them are about
five Tracy-Widom units, or four standard deviations."""
_ROUNDING = 1e-4
"""An end of the control within this share of its width from zero is an atom, and has no spacing."""


class Measured(NamedTuple):
    """One run's Ritz values, and those of its control."""

    real: Ritz
    control: Ritz
    clipped_fraction: float


def measure_run(run: Run, options: Options, key: PRNGKeyArray) -> Measured:
    """Two runs of Lanczos, at the task's own size."""
    route = options.route or Lanczos()
    if not isinstance(route, Lanczos):
        raise ValueError(
            "The determinant is a prediction, and needs an evolution from hf.Limit(). One from "
            "hf.Simulate is measured by Lanczos."
        )
    check_lanczos_memory(run, route.steps, options.max_bytes)
    data_key, start_key, control_key = jax.random.split(key, 3)
    samples, matrix = run.on_matrix(data_key, route.steps)
    fixed, shrink, fraction = samples.without_head(), None, 0.0
    if options.clip is not None:
        shrink, fraction = sampled_blocks(fixed.loss, None, fixed.h, fixed.labels, options.clip)[3:]
    real = lanczos(samples, matrix, shrink, route.steps, start_key)
    matrix = run.fresh_data(control_key, route.steps).matrix
    return Measured(real, lanczos(fixed, matrix, shrink, route.steps, start_key), fraction)


def measured_flanks(runs: list[Measured], side: int) -> tuple[list[Flank], bool]:
    """One side of each run, and whether its outliers converged.

    An outlier is a rank whose mean is more than the fluctuation beyond the control's mean edge.
    """
    outward = lambda values: side * np.mean(values, axis=0)[::-side]
    real = outward([run.real.values for run in runs])
    control = outward([run.control.values for run in runs])
    rounding = _ROUNDING * np.abs(control).max()
    spacings = control[0] - control[min(_SPACINGS, len(control) - 1)]
    fluctuation = rounding if abs(control[0]) <= rounding else spacings
    count = min(int(np.sum(real > control[0] + fluctuation)), len(real) - 1)
    found = [run.real.outermost(side, count) for run in runs]
    edges = [run.real.values[::-side][count] for run in runs]
    flanks = [Flank.of(edge, fluctuation, roots) for edge, (roots, _) in zip(edges, found)]
    return flanks, all(converged for _, converged in found)
