"""Whether two evolutions of one task agree: a test of equivalence beside a test of difference."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import special

from .._core.checks import check_positive
from .._core.results import AbstractResult, Estimate, Evidence, Status
from ..dynamics.engine.process import Records
from .evolution import Evolution
from .gaussian import verdicts

_FALSE_DISAGREE = 0.005
"""The nominal chance of "disagree" for two evolutions of one law, over all entries together."""

_FALSE_AGREE = 0.005
"""The nominal chance that one entry passes although it is off by the margin.

Both chances are half of the 1% that is promised, which leaves room for skewed runs.
"""

_ROUNDINGS = 1000
_DEFAULT = ("train_loss", "test_loss", "overlap", "gram")


class Agreement(AbstractResult):
    """The result of `compare`. It is true if the verdict is "agree".

    Attributes:
        verdict: "agree", "disagree", or "inconclusive" if a status or large errors leave it open.
        summary: The verdict and its reason, in a sentence.
        record_steps: The steps that both evolutions recorded.
        gaps: By quantity, the theory minus the simulation, with its standard error.
        excess: By quantity, the largest gap over what errors and tolerance allow. Above one, the
            two disagree.
        status: The first trouble of either evolution that bears on these quantities.
        bounds: By quantity, the largest relative gap that is not ruled out, or `inf`.
    """

    verdict: str = eqx.field(static=True)
    summary: str = eqx.field(static=True)
    record_steps: Int[np.ndarray, " time"] = eqx.field(repr=False)
    gaps: dict[str, Estimate] = eqx.field(repr=False)
    excess: dict[str, float]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    bounds: dict[str, float] | None = None

    def __bool__(self) -> bool:
        return self.verdict == "agree"


def compare(
    theory: Evolution,
    simulation: Evolution,
    *,
    margin: float = 0.2,
    tolerance: float = 0.02,
    quantities: Sequence[str] | None = None,
) -> Agreement:
    """Whether the means of two evolutions are shown to be close, shown to differ, or neither.

    The two "disagree" if some entry at some step differs by more than `tolerance` beyond its
    error. Otherwise they "agree" if every gap beyond `margin` is ruled out. Either verdict is wrong
    in at most one call of a hundred. Runs that share a drawn start or frame are compared in pairs.

    Gaps are relative to the simulation: to its value at each step for a loss, a sector error or any
    single number, and to its largest entry over the run for another array, such as `overlap`.

    Args:
        theory: Usually from `Limit` or a closure.
        simulation: Usually from `Simulate`, of the same task and optimizer.
        margin: The largest relative gap that counts as agreement.
        tolerance: Room for the bias of a finite dimension. Use zero for two simulations.
        quantities: Names of arrays in the `runs` of both. By default those of `train_loss`,
            `test_loss`, `overlap` and `gram` that both have.
    """
    for name, each in (("theory", theory), ("simulation", simulation)):
        if not isinstance(each, Evolution):
            raise TypeError(f"{name} must come from hf.evolve, but it is a {type(each).__name__}.")
    check_positive("margin", margin)
    check_positive("tolerance", tolerance, allow_zero=True)
    steps, first, second = _common_records(theory, simulation)
    names, paired = _names(quantities, first, second), _share_their_starts(theory, simulation)
    status = Status.of()
    for evolution, own, other in ((theory, first, second), (simulation, second, first)):
        trouble = evolution.status
        if _blames_another_quantity(trouble, names):
            # A status names only the first quantity at fault, so these are judged anew.
            trouble = verdicts.scattered_in(names, evolution.task, own, other, steps, paired)
        status = status.then(trouble)
    curves = {name: Pair(first[name], second[name], paired) for name in names}
    return judge(curves, steps, status, margin=margin, tolerance=tolerance)


class Pair(NamedTuple):
    """One quantity's runs in both evolutions. If `paired`, runs of equal index start alike."""

    theory: Float[np.ndarray, "runs time *shape"]
    simulation: Float[np.ndarray, "others time *shape"]
    paired: bool


def judge(
    curves: dict[str, Pair],
    steps: Int[np.ndarray, " time"],
    status: Status,
    *,
    margin: float,
    tolerance: float,
) -> Agreement:
    """`compare`, on the curves themselves."""
    entries = sum(pair.theory[0].size for pair in curves.values())
    with np.errstate(all="ignore"):
        tests = {name: _Test.of(name, pair) for name, pair in curves.items()}
        gaps = {name: test.gap for name, test in tests.items()}
        excesses = {name: test.excess(tolerance, entries) for name, test in tests.items()}
        bounds = {name: test.bound() for name, test in tests.items()}
    excess = {name: float(by_step.max()) for name, by_step in excesses.items()}
    furthest, vaguest = max(excess, key=excess.__getitem__), max(bounds, key=bounds.__getitem__)

    if excess[furthest] > 1:
        verdict = "disagree"
        room = f"errors plus {_percent(tolerance)}" if tolerance else "errors"
        summary = (
            f"The two disagree: the gap in {furthest} at step {steps[excesses[furthest].argmax()]} "
            f"is {excess[furthest]:.3g} times what {room} allow."
        )
        if np.isfinite(bounds[vaguest]):
            summary += f" Gaps beyond {_percent(bounds[vaguest])} are ruled out."
    elif not status:
        verdict = "inconclusive"
        summary = "The comparison is inconclusive: one of the evolutions cannot be trusted."
    elif bounds[vaguest] > margin:
        verdict = "inconclusive"
        size = _percent(bounds[vaguest]) if np.isfinite(bounds[vaguest]) else "any size"
        summary = (
            f"The comparison is inconclusive: a gap of {size} in {vaguest} is not ruled out, and "
            f"the margin is {_percent(margin)}. Use more runs of both."
        )
    else:
        verdict = "agree"
        summary = (
            f"The two agree in {', '.join(curves)} up to step {steps[-1]}. The largest gap that is "
            f"not ruled out is {_percent(bounds[vaguest])}, in {vaguest}; the margin is "
            f"{_percent(margin)}."
        )
    if not status:
        summary += f" The status is {status.message}."
    return Agreement(verdict, summary, steps, gaps, excess, status, bounds=bounds)


class _Test(NamedTuple):
    """Student's tests on every entry of one quantity.

    Attributes:
        freedom: The degrees of freedom of the gap's error.
        value: The simulation's mean.
        size: What a gap is relative to.
        rounding: The gap that rounding alone can cause.
    """

    gap: Estimate
    freedom: np.ndarray | int
    value: np.ndarray
    size: np.ndarray
    rounding: np.ndarray

    @classmethod
    def of(cls, name: str, pair: Pair) -> "_Test":
        gap, freedom = (_paired_gap if pair.paired else _independent_gap)(*pair[:2])
        value = np.mean(pair.simulation, axis=0, dtype=float)
        peak = np.abs(value).max(where=np.isfinite(value), initial=0)
        # Small entries of a matrix pass through zero, so the largest sets the scale for all.
        is_matrix = value[0].size > 1 and name != "sector_errors"
        size = np.full_like(value, peak) if is_matrix else np.abs(value)
        # A loss is about the square of a residual, whose rounding is relative to its largest value.
        precision = max(np.finfo(runs.dtype).eps for runs in pair[:2])
        rounding = precision * (peak + _ROUNDINGS * np.sqrt(peak * size))
        return cls(gap, freedom, value, size, rounding)

    def excess(self, tolerance: float, entries: int) -> Float[np.ndarray, " time"]:
        """The largest gap over its allowance. Bonferroni's rule covers all entries together."""
        chance = special.stdtrit(self.freedom, 1 - _FALSE_DISAGREE / entries / 2) * self.gap.error
        allowed = chance + tolerance * self.size + self.rounding
        return np.nan_to_num(np.abs(self.gap.mean) / allowed).reshape(len(self.size), -1).max(1)

    def bound(self) -> float:
        """The largest relative gap that two one-sided tests leave open (Schuirmann, 1987).

        Every entry must pass, so one that is off is enough to fail, and many need no correction.
        """
        reach = special.stdtrit(self.freedom, 1 - _FALSE_AGREE) * self.gap.error
        outward = np.where(self.value < 0, -self.gap.mean, self.gap.mean)
        # A simulation that is too large by chance both hides a gap away from zero and inflates the
        # size. So such a gap is divided by the least plausible size (Fieller, 1954).
        least_size = (self.size - reach * np.abs(self.value) / self.size).clip(0)
        gaps = np.stack([reach + outward, reach - outward]) - self.rounding
        shares = np.where(gaps <= 0, 0, gaps / np.stack([least_size, self.size]))
        return float(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).max())


def _independent_gap(first: np.ndarray, second: np.ndarray) -> tuple[Estimate, np.ndarray]:
    """With Welch's (1947) degrees of freedom."""
    one, other = Estimate.of(first), Estimate.of(second)
    error = np.hypot(one.error, other.error)
    shares = [(each.error / error) ** 2 for each in (one, other)]
    freedom = 1 / (shares[0] ** 2 / (len(first) - 1) + shares[1] ** 2 / (len(second) - 1))
    return Estimate(one.mean - other.mean, error), np.nan_to_num(freedom, nan=1)


def _paired_gap(first: np.ndarray, second: np.ndarray) -> tuple[Estimate, int]:
    count = min(len(first), len(second))
    return Estimate.of(first[:count].astype(float) - second[:count]), count - 1


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _common_records(
    theory: Evolution, simulation: Evolution
) -> tuple[Int[np.ndarray, " time"], Records, Records]:
    """The steps that both recorded, and the arrays that both have, at those steps."""
    steps, ours, theirs = np.intersect1d(
        theory.record_steps, simulation.record_steps, return_indices=True
    )
    if steps[-1] == 0 < min(theory.steps, simulation.steps):
        raise ValueError("The two share no recorded step after the start. Give both one stride.")
    shared = [
        name
        for name, record in theory.runs.items()
        if eqx.is_array(record) and eqx.is_array(simulation.runs.get(name))
    ]
    first = {name: np.asarray(theory.runs[name])[:, ours] for name in shared}
    return steps, first, {name: np.asarray(simulation.runs[name])[:, theirs] for name in shared}


def _names(quantities: Sequence[str] | None, first: Records, second: Records) -> list[str]:
    if quantities is None:
        quantities = [name for name in _DEFAULT if name in first]
    names = [quantities] if isinstance(quantities, str) else list(quantities)
    if not names:
        raise ValueError("quantities must name at least one record, such as 'test_loss'.")
    for name in names:
        if name not in first:
            raise ValueError(f"Both have the arrays {sorted(first)}, but not {name!r}.")
        if first[name].shape[2:] != second[name].shape[2:]:
            raise ValueError(
                f"These are evolutions of different tasks: {name} has the shapes "
                f"{first[name].shape[2:]} and {second[name].shape[2:]}."
            )
    return names


def _share_their_starts(first: Evolution, second: Evolution) -> bool:
    # An exact mean is over all starts, and pairs with none.
    drawn = all(x.task.draws_its_start and not x.method.is_mean for x in (first, second))
    return drawn and np.array_equal(jax.random.key_data(first.key), jax.random.key_data(second.key))


def _blames_another_quantity(status: Status, names: list[str]) -> bool:
    """Whether the trouble is only that a quantity which is not compared does not concentrate."""
    others = [name for name in verdicts.JUDGED if name not in names]
    return any(status.code == Status.of(verdicts.not_concentrated(name)).code for name in others)
