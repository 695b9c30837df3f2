"""How many gates, and where, it takes to imitate a weight step."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import equinox as eqx
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..._core.checks import MAX_BYTES, check_choice, check_count, check_memory
from ..._core.random import generator_of
from ..._core.results import AbstractResult, Evidence, Status
from ..gates.batches import each_batch
from ..gates.controller import Controller, gates_of
from ..gates.selection import saliency
from ..gates.taps import SiteName, list_sites, refuse_unreached, site_name
from .field import step_field
from .ladder import observed_space
from .probe import Probe, chart_of, check_kind
from .ridge import NOISE_ROUNDINGS
from .rows import tangent_rows
from .step import WeightStep
from .verdict import Thresholds, is_zero_field, rounding_of

Family = Sequence[SiteName] | Controller
Gate = tuple[SiteName, int]
Curves = dict[str, Float[np.ndarray, " budgets"]]

_LISTED_SITES = 6
# Each fold is scored by a gate step that was fitted on all the others.
_FOLDS = 8


class GateBudget(AbstractResult):
    """The residual of a weight step against the number of gates, for each family of sites.

    Entry `k` of a curve is the share of the field that the family's first `k` gates miss on
    examples that their step was not fitted on, by cross-validation. It has no ridge and no box, so
    it rises again, even above 1, once there are too few examples for that many gates.

    Attributes:
        residuals: The curve of the step's field, by family.
        chance: The curve of a Gaussian field, which no gates predict: it is about 1 or more.
        others: The curves of each further field, and of each of the step's weight blocks.
        ranked: Each family's gates, in the order in which they are added.
        dimension: `D`.
        thresholds: Their epsilon is the default residual to reach.
        fitted: The step's curves when every example is fitted and scored. These are the range
            residuals of a diagnosis without a ridge, and they only fall.
    """

    residuals: Curves
    chance: Curves
    others: dict[str, Curves]
    ranked: dict[str, Controller] = eqx.field(repr=False)
    status: Status
    dimension: int = eqx.field(static=True)
    thresholds: Thresholds = eqx.field(static=True, repr=False)
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)
    fitted: Curves = eqx.field(default=None, repr=False)

    def needed(self, residual: float | None = None) -> dict[str, int | None]:
        """The fewest gates of each family that reach `residual`, or `None` if none do."""
        goal = self._goal(residual)
        reached = {name: np.flatnonzero(curve <= goal) for name, curve in self.residuals.items()}
        return {name: int(counts[0]) if counts.size else None for name, counts in reached.items()}

    def controller(self, family: str, gates: int, *, box: float = 0.05) -> Controller:
        """A family's first `gates` gates at zero, ready to be diagnosed or fitted."""
        check_choice("family", family, self.ranked)
        ranked = self.ranked[family]
        if check_count("gates", gates) > ranked.size:
            raise ValueError(f"gates is {gates}, but {family!r} has a curve up to {ranked.size}.")
        chosen = ranked.sites[:gates], np.asarray(ranked.channels)[:gates]
        values = np.zeros(gates, ranked.values.dtype)
        return Controller(*chosen, values, box=box, widths=ranked.widths)

    def rows(self) -> list[dict[str, str | int | float]]:
        """A table of the curves at each power of two, and at their ends."""
        return [
            {"family": name, "gates": k, "residual": left, "chance": float(self.chance[name][k])}
            for name, curve in self.residuals.items()
            for k, left in enumerate(curve.tolist())
            if k.bit_count() == 1 or k == len(curve) - 1
        ]

    def advice(self, residual: float | None = None) -> str:
        """In words: how many gates, and where, reach `residual`, or how near the best come."""
        goal, needed = self._goal(residual), self.needed(residual)
        enough = {name: count for name, count in needed.items() if count is not None}
        if enough:
            best, *rest = sorted(enough, key=enough.__getitem__)
            text = f"A residual of {goal:g} takes {self._describe(best, enough[best])}."
            if rest:
                text += f" Elsewhere it takes {', '.join(f'{enough[n]:,} on {n!r}' for n in rest)}."
            if missed := [name for name in needed if name not in enough]:
                text += f" It is not reached on {', '.join(map(repr, missed))}."
            return text
        best = min(self.residuals, key=lambda name: self.residuals[name][1:].min())
        count = 1 + int(self.residuals[best][1:].argmin())
        text = (
            f"No family of sites reaches a residual of {goal:g}. The least is "
            f"{self.residuals[best][count]:.2f}, with {self._describe(best, count)}."
        )
        if self.ranked[best].size == _most_gates(self.dimension, self.thresholds):
            text += f" More gates need more than D = {self.dimension:,} observed numbers to fit."
        return text

    def _goal(self, residual: float | None) -> float:
        if residual is not None and not 0 < residual < 1:
            raise ValueError(f"residual must lie between 0 and 1, but it is {residual}.")
        return self.thresholds.epsilon if residual is None else residual

    def _describe(self, family: str, count: int) -> str:
        sites = collections.Counter(self.ranked[family].sites[:count]).most_common()
        listed = [f"{gates:,} at site {site!r}" for site, gates in sites[:_LISTED_SITES]]
        if rest := sites[_LISTED_SITES:]:
            listed.append(f"{sum(gates for _, gates in rest):,} at other sites")
        gates = "1 gate" if count == 1 else f"{count:,} gates"
        return f"{gates} on the sites {family!r} ({', '.join(listed)})"


def gate_budget(
    model: PyTree,
    probe: Probe,
    step: WeightStep,
    families: Mapping[str, Family] | None = None,
    *,
    other_fields: Mapping[str, Array] | None = None,
    thresholds: Thresholds | None = None,
    max_bytes: float = MAX_BYTES,
    key: PRNGKeyArray | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> GateBudget:
    """The residual at every gate budget in every family of sites, all from one tangent at zero.

    A family's gates are added by their saliency on the support, as `select_gates` chooses them, so
    the observed field has no say in the order. The tangent costs one VJP for each observed number,
    whatever the number of gates. With the probe's `chunk_size`, each passes through one chunk only.
    The rest is a Cholesky factorisation for each family and fold, in float64 on the host.

    Up to eight folds split the observable's first axis, which should run over examples. If that
    has one entry, they split the next.

    Args:
        model: The frozen model.
        probe: What is observed. Its metric and its mesh play no part.
        step: The weight step.
        families: Lists of sites by name; by default one family of all the sites. A `Controller`
            stands for its gates in their own order.
        other_fields: Further fields by name, such as `step_field(...).exact` of another optimizer.
        thresholds: Their `weak_ratio` ends the curves, and their epsilon is the default goal.
        max_bytes: The most that the tangent and its factorisations may take.
        key: For the random field; a fixed one by default.
        progress: Called with the count of the tangent's rows so far, and their total.
    """
    thresholds, chart = thresholds or Thresholds(), chart_of(model, probe, None)
    check_kind("thresholds", thresholds, Thresholds)
    check_kind("step", step, WeightStep)
    widths = list_sites(chart.observable, model, chart.batch)
    families = _checked(families, list(widths))
    support = list(each_batch(step.support))

    def fresh_step() -> WeightStep:
        """An iterator of batches serves one call, and the support is needed twice."""
        batches = support[0] if len(support) == 1 else iter(support)
        return dataclasses.replace(step, support=batches, etas=[])

    target = step_field(model, probe, fresh_step())
    target.status.raise_if_failed("The weight step")
    field = np.asarray(getattr(target, step.field))
    size = float(np.linalg.norm(field.astype(float)))
    if is_zero_field(size, rounding_of(target.baseline), step.eta, thresholds):
        raise ValueError("The weight step does not move this observable: there is nothing to fit.")
    dimension, noise = observed_space(target.baseline, target.exact, generator_of(key))
    dimension = probe.dimension or dimension
    if not (most := _most_gates(dimension, thresholds)):
        raise ValueError(f"D = {dimension} is too small to test even one gate; observe more.")
    others = {**target.blocks, **(other_fields or {})}
    named: list = [("the step", field), ("noise", noise.reshape(field.shape)), *others.items()]
    fields = np.stack([_unit(name, each, field.shape) for name, each in named])
    is_moved = np.asarray(fields.any(0))

    ranked = _rank(model, fresh_step(), families, most)
    union = list(dict.fromkeys(gate for gates in ranked.values() for gate in gates))
    rows, largest = int(is_moved.sum()), max(map(len, ranked.values()))
    needed = rows * len(union) * field.itemsize + 8 * largest * (2 * rows + 3 * largest)
    check_memory(needed, max_bytes, "observe less or name fewer families")

    def as_controller(gates: list[Gate]) -> Controller:
        sites, channels = zip(*gates)
        used = {site: widths[site] for site in widths if site in set(sites)}
        return Controller(sites, channels, np.zeros(len(gates), field.dtype), widths=used)

    report = progress or (lambda done, total: None)
    matrix, kept = tangent_rows(model, chart, as_controller(union), is_moved, report)
    if not np.isfinite(matrix).all():
        raise ValueError("The gate tangent is not finite on this batch.")
    columns, folds = {gate: column for column, gate in enumerate(union)}, _folds(kept, field.shape)
    curves, fitted = {}, {}
    for name, gates in ranked.items():
        own = matrix[:, [columns[gate] for gate in gates]]
        (fitted[name], *_), curves[name] = nested_residuals(own, fields[:, kept], folds)
    residuals, chance, *of_others = (dict(zip(curves, each)) for each in zip(*curves.values()))
    return GateBudget(
        residuals=residuals,
        chance=chance,
        others=dict(zip(others, of_others)),
        ranked={name: as_controller(gates) for name, gates in ranked.items()},
        status=Status.of(),
        dimension=dimension,
        thresholds=thresholds,
        fitted=fitted,
    )


def nested_residuals(
    matrix: Float[np.ndarray, "rows columns"],
    fields: Float[np.ndarray, "fields rows"],
    folds: Int[np.ndarray, " rows"],
) -> tuple[Float[np.ndarray, "fields columns+1"], Float[np.ndarray, "fields columns+1"]]:
    """Each field's least-squares residual on the first `k` columns: as fitted, and held out.

    The leading block of a Cholesky factor `L` of `B^T B` is the factor for the leading columns. So
    entry `k` of `L^-1 B^T d` is what column `k` adds to the fit of those before it, and column `k`
    of `B L^-T` is the direction in which it does, on rows that were not fitted too.
    """
    eps, (rows, count) = np.finfo(matrix.dtype).eps, matrix.shape
    unit = matrix.astype(float)
    norms = np.linalg.norm(unit, axis=0)
    # A column that is only rounding error becomes zero.
    unit /= np.where(norms > NOISE_ROUNDINGS * eps * norms.max(), norms, np.inf)
    # Damping at the level of rounding keeps dependent columns from fitting noise.
    damping = max(rows * eps**2, 16 * count * np.finfo(float).eps)
    gram = unit.T @ unit
    gram[np.diag_indices(count)] += damping
    pulls, squares = fields @ unit, (fields**2).sum(1, keepdims=True)
    factor = scipy.linalg.cholesky(gram, lower=True)
    added = scipy.linalg.solve_triangular(factor, pulls.T, lower=True).T
    fitted = np.maximum(squares - np.cumsum(added**2, axis=1), 0)

    missed = np.zeros_like(fitted)
    for fold in np.unique(folds):
        held, wanted = unit[folds == fold], fields[:, folds == fold]
        factor = scipy.linalg.cholesky(gram - held.T @ held, lower=True, overwrite_a=True)
        added = scipy.linalg.solve_triangular(factor, (pulls - wanted @ held).T, lower=True).T
        directions = scipy.linalg.solve_triangular(factor, held.T, lower=True)
        for index, own in enumerate(added):
            predictions = np.cumsum(own[:, None] * directions, axis=0)
            missed[index] += ((wanted[index] - predictions) ** 2).sum(1)
    return np.sqrt(np.hstack([squares, fitted])), np.sqrt(np.hstack([squares, missed]))


def _folds(entries: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The fold of each entry of the flat observable.

    The numbers of one example share a fold. They are so alike, and when centred even determine
    each other, that fitting some of them would flatter the score of the rest.
    """
    along_axes = np.unravel_index(entries, shape)
    examples = next((index for index in along_axes if np.ptp(index)), along_axes[0])
    return np.unique(examples, return_inverse=True)[1] % _FOLDS


def _most_gates(dimension: int, thresholds: Thresholds) -> int:
    return min(int(dimension / thresholds.weak_ratio), dimension - 1)


def _unit(name: str, given: Array | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A field flat and of unit length. A zero field stays zero."""
    field = np.asarray(given, float)
    if field.shape != shape or not np.isfinite(field).all():
        raise ValueError(f"The field {name!r} must be finite and of the probe's shape {shape}.")
    return field.ravel() / (np.linalg.norm(field) or 1)


def _checked(families: Mapping[str, Family] | None, reached: list[SiteName]) -> dict[str, Family]:
    families = {"all sites": reached} if families is None else families
    if not isinstance(families, Mapping) or not families:
        raise TypeError('families must map names to lists of sites, as in {"early": [0, 1]}.')
    checked: dict[str, Family] = {}
    for name, family in families.items():
        if not isinstance(family, Controller):
            family = list(map(site_name, [family] if isinstance(family, int | str) else family))
        if not (sites := family.sites if isinstance(family, Controller) else family):
            raise ValueError(f"The family {name!r} has no site.")
        refuse_unreached(dict.fromkeys(sites), reached)
        checked[name] = family
    return checked


def _rank(
    model: PyTree, step: WeightStep, families: Mapping[str, Family], most: int
) -> dict[str, list[Gate]]:
    """Up to `most` gates of each family, the most salient first."""
    listed = [family for family in families.values() if not isinstance(family, Controller)]
    sites = list({site: None for family in listed for site in family})
    given = model, step.loss, step.support
    scores = saliency(*given, sites=sites, weight=step.weight) if sites else {}

    def ranked(family: Family) -> list[Gate]:
        if isinstance(family, Controller):
            return gates_of(family)[:most]
        own = {site: score for site, score in scores.items() if site in family}
        gates = [(site, channel) for site, score in own.items() for channel in range(len(score))]
        order = np.argsort(-np.concatenate(list(own.values())), kind="stable")
        return [gates[index] for index in order[:most]]

    return {name: ranked(family) for name, family in families.items()}
