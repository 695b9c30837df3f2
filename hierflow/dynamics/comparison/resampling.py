"""Intervals by resampling seeds.

Every array of *draws* has the data themselves at index 0 of its first axis, and bootstrap resamples
after it. Equal numbers of seeds get the same resamples, so arithmetic on draws keeps runs paired.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from ..._core.checks import ArrayOrList

_RESAMPLES = 4000
FEWEST_SEEDS = 4
"""With fewer, the resamples are too few to give a 95% interval."""


class Interval(NamedTuple):
    """A value and its 95% interval. Index it by `at`.

    `f"{interval:.0f}"` gives `35 [20, 61]`. `f"{interval}"` takes as many digits as tell the three
    numbers apart.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, draws: Float[ArrayOrList, " draws *shape"], seeds: int) -> "Interval":
        """Hesterberg's expanded percentile interval (2015), which allows for few seeds.

        A resample that is NaN counts as lying beyond both ends. Under four seeds the ends are
        infinite.
        """
        draws = np.asarray(draws, float)
        value, rest = draws[0], draws[1:]
        if seeds < FEWEST_SEEDS:
            return cls(value, *(np.full_like(value, end)[()] for end in (-np.inf, np.inf)))
        # Resamples of few seeds spread too little, so the tails are those of Student's interval.
        tail = special.ndtr(special.stdtrit(seeds - 1, 0.025) * np.sqrt(seeds / (seeds - 1)))
        low = np.quantile(np.where(np.isnan(rest), -np.inf, rest), tail, 0, method="lower")
        high = np.quantile(np.where(np.isnan(rest), np.inf, rest), 1 - tail, 0, method="higher")
        return cls(value, low, high)

    def at(self, index: int | np.integer | tuple[int, ...]) -> "Interval":
        """One entry."""
        return Interval(*(part[index] for part in self))

    def side(self, level: float | np.ndarray = 0.0) -> int:
        """1 if the whole interval lies above `level`, -1 if below, and otherwise 0."""
        return int(self.low > level) - int(self.high < level)

    def columns(self, name: str) -> dict[str, np.ndarray]:
        """`name`, `name_low` and `name_high`, for a table's row."""
        return dict(zip((name, f"{name}_low", f"{name}_high"), self))

    def __format__(self, spec: str) -> str:
        if np.ndim(self.value):
            return ", ".join(format(self.at(i), spec) for i in range(len(self.value)))
        spec = spec or telling_format(self)
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def independent_runs(values: Float[ArrayOrList, " seeds *shape"]) -> int:
    """The number of seeds, or one if all gave the same values, so that no spread was measured."""
    values = np.asarray(values)
    return 1 if np.allclose(values, values[0], rtol=1e-7, atol=0) else len(values)


def mean_draws(values: Float[ArrayOrList, "seeds time"]) -> Float[np.ndarray, "draws time"]:
    """Draws of the mean over seeds. As weighted sums, they need no copies of the curves."""
    seeds = np.shape(values)[0]
    shares = np.stack([np.bincount(drawn, minlength=seeds) for drawn in picks(seeds)]) / seeds
    return shares @ np.asarray(values, float)


def telling_format(numbers: ArrayOrList) -> str:
    """The format with the fewest digits, from three to eight, that keeps unequal numbers apart."""
    distinct = np.unique(numbers)
    for digits in range(3, 8):
        if len({f"{number:.{digits}g}" for number in distinct}) == len(distinct):
            return f".{digits}g"
    return ".8g"


def picks(seeds: int, stream: int = 0) -> Int[np.ndarray, "draws seeds"]:
    """The seeds of each draw. Different streams resample independently."""
    drawn = np.random.default_rng(stream).integers(seeds, size=(_RESAMPLES, seeds))
    return np.vstack([np.arange(seeds), drawn])


def resample(
    values: Float[ArrayOrList, " seeds *shape"],
) -> Float[np.ndarray, "draws seeds *shape"]:
    """Draws of one value for each seed. Reduce over axis 1, and pass that to `Interval.of`."""
    values = np.asarray(values, float)
    return values[picks(len(values))]


def fit_exponent(
    sizes: Float[ArrayOrList, " sizes"], values: Float[ArrayOrList, " sizes *shape"]
) -> Float[np.ndarray, "*shape"]:
    """The least-squares `p` of `values = c sizes^p`, or NaN where a value is zero or infinite.

    With draws on the second axis of `values`, the result is draws too.
    """
    sizes, values = np.asarray(sizes, float), np.asarray(values, float)
    if sizes.shape != values.shape[:1] or len(set(sizes)) < 2 or sizes.min() <= 0:
        raise ValueError(
            "A fit needs two or more distinct positive sizes and one entry of values for each, but "
            f"sizes is {sizes} and values has shape {values.shape}."
        )
    centred = np.log(sizes) - np.log(sizes).mean()
    with np.errstate(all="ignore"):
        logs = np.log(values)
        slopes = np.tensordot(centred, logs, 1) / (centred @ centred)
    return np.where(np.isfinite(logs).all(0), slopes, np.nan)
