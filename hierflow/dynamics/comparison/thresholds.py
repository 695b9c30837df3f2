"""How many samples a tuned optimizer needs to learn each sector."""

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from ..._core.results import AbstractResult, Evidence, Status
from ..crossings import learning_times
from .resampling import Interval
from .sweeps import Sweep

_WORST_ERROR = 1e3
"""In units of the threshold. Runs that diverge count as this, so that a line can be drawn."""


class SampleThreshold(AbstractResult):
    """Sweeps on the same seeds at rising numbers of samples, from `Tuning.over_samples`.

    A sector's threshold is the number from which its median final error stays at or below the
    sweeps' threshold, interpolated between two neighbours on logarithmic axes. It is `inf` if the
    most samples are too few, and zero if the fewest are enough.
    """

    sizes: Int[np.ndarray, " sizes"]
    sweeps: tuple[Sweep, ...] = eqx.field(repr=False)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)

    @property
    def draws(self) -> Float[np.ndarray, "draws sectors"]:
        """The thresholds on the data and on resamples, for `Interval.of` and `fit_exponent`."""
        levels = self.sweeps[0].thresholds
        medians = [each.medians(each.final_errors) for each in self.sweeps]
        relative = np.where(np.isfinite(levels), np.stack(medians, axis=1) / levels, np.inf)
        logs = np.log(relative.clip(1 / _WORST_ERROR, _WORST_ERROR))
        # With sizes in the role of steps, this is the first size from which the error stays low.
        first = learning_times(logs, 0.0)
        upper = first.clip(0, len(self.sizes) - 1).astype(int)
        lower = np.maximum(upper - 1, 0)
        before, after = (np.take_along_axis(logs, i[:, None], 1)[:, 0] for i in (lower, upper))
        with np.errstate(all="ignore"):
            share = before / (before - after)
            between = self.sizes[lower] * (self.sizes[upper] / self.sizes[lower]) ** share
        return np.select([np.isinf(first), first == 0], [np.inf, 0.0], between)

    @property
    def samples(self) -> Interval:
        """The threshold of each sector. Its interval includes the choice of rates."""
        return Interval.of(self.draws, max(sweep.independent for sweep in self.sweeps))

    @property
    def status(self) -> Status:
        """The first `Sweep.trouble` at any size. Runs that diverge only count as not learning."""
        one_run = Status.of("one_run", where=all(x.independent < x.seeds for x in self.sweeps))
        return Status.first(sweep.trouble for sweep in self.sweeps).then(one_run)
