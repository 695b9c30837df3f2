"""The curves of evolutions and of training runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._core.checks import check_choice
from .._core.results import Estimate, Status, earliest
from .._core.trees import flatten_named
from ..dynamics import Run
from ..task import Evolution
from .lines import Panels, band, panels, plain_ticks, points, with_legend
from .style import literal, series

Evolutions = Evolution | Run | Mapping[str, Evolution | Run] | None

_MOST_MARKS = 26
_LOG_RANGE = 30
"""A positive quantity gets a logarithmic axis if its largest value is this many times its least."""

_LABELS = {
    "train_loss": "training loss",
    "validation_loss": "validation loss",
    "test_loss": "test loss",
    "overlap": "size of the overlap $\\|M\\|_F$",
    "gram": "size of the Gram matrix $\\|Q\\|_F$",
}


def curves(
    theory: Evolutions = None,
    simulation: Evolutions = None,
    *,
    quantities: str | Sequence[str] | None = None,
    x: Literal["steps", "seconds"] = "steps",
    ax: Panels = None,
) -> Figure:
    """Means over runs, with two standard errors. Equal names share a style.

    A curve whose status is bad has a cross where the trouble begins, and says so in the legend.

    Args:
        theory: An evolution, or several by name, drawn as lines in bands.
        simulation: Likewise, or results of `train`. Beside a theory they are points with bars.
        quantities: Names of records, one for each panel; by default the test loss, or else the
            training loss. An array is drawn by its norm, and a dict as a line for each entry.
        x: "seconds" are the steps times `step_seconds`.
    """
    check_choice("x", x, ("steps", "seconds"))
    kinds = {"theory": _named("theory", theory), "simulation": _named("simulation", simulation)}
    results = [(kind, name, each) for kind, named in kinds.items() for name, each in named.items()]
    if not results:
        raise ValueError("Give theory=, simulation= or both.")
    if quantities is None:
        recorded = _records(results[0][2])
        quantities = next(name for name in ("test_loss", "train_loss", "loss") if name in recorded)
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    figure, axes = panels(ax, len(quantities))
    has_both, styles = all(kinds.values()), {}  # type: ignore[var-annotated]

    for axis, quantity in zip(axes, quantities):
        means = []
        axis.set_xscale("log" if all(_is_logarithmic(each) for *_, each in results) else "linear")
        for kind, name, each in results:
            status = earliest(each.status)
            for entry, (steps, (mean, error)) in _scalars(each, quantity).items():
                index = styles.setdefault((name, entry), len(styles))
                label = ", ".join(filter(None, [name, entry, kind if has_both else ""])) or kind
                along = steps * _seconds(each) if x == "seconds" else steps
                label += "" if status else f" ({_trouble(status)})"
                if has_both and kind == "simulation":
                    at = [*range(0, len(mean) - 1, math.ceil(len(mean) / _MOST_MARKS)), -1]
                    points(axis, along[at], mean[at], error[at], index, label=literal(label))
                else:
                    style = {"marker": ""} if kind == "theory" else {}
                    spread = mean, mean - 2 * error, mean + 2 * error
                    band(axis, along, spread, index, label, **style)
                if not status:
                    _cross(axis, along, mean, steps <= max(int(status.step), 0), index)
                means.append(mean)
        values = np.concatenate(means)
        low, high = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=0)
        axis.set_xlabel("step" if x == "steps" else x)
        axis.set_ylabel(_LABELS.get(quantity, literal(quantity)))
        axis.set_yscale("log" if 0 < _LOG_RANGE * low < high else "linear")
        if x == "steps" and axis.get_xscale() == "linear":
            axis.xaxis.get_major_locator().set_params(integer=True)
        plain_ticks(axis)
    return with_legend(figure, axes, ax)


def _cross(axis: Axes, x: np.ndarray, mean: np.ndarray, is_early: np.ndarray, index: int) -> None:
    """Where the trouble begins, or at the last finite point if that comes first."""
    at = np.flatnonzero(np.isfinite(mean) & is_early)[-1:]
    axis.plot(x[at], mean[at], "X", color=series(index)["color"], mec="black", ms=11, zorder=5)


def _trouble(status: Status) -> str:
    return status.name.replace("_", " ") + (f" from step {status.step}" if status.step >= 0 else "")


def _named(kind: str, given: Evolutions) -> dict[str, Evolution | Run]:
    named = {} if given is None else dict(given) if isinstance(given, Mapping) else {"": given}
    if not all(isinstance(each, Evolution | Run) for each in named.values()):
        raise TypeError(f"{kind} must be a result of hf.evolve or hf.train, or a dict of them.")
    return named


def _seconds(result: Evolution | Run) -> float:
    if not np.isfinite(seconds := getattr(result, "step_seconds", np.nan)):
        raise ValueError('x="seconds" needs runs of hf.evolve with hf.Simulate, which are timed.')
    return seconds


def _is_logarithmic(result: Evolution | Run) -> bool:
    return len(np.unique(np.diff(result.record_steps))) > 3


def _records(result: Evolution | Run) -> dict:
    """Each run's records, with the runs on axis 0."""
    if isinstance(result, Evolution):
        return result.runs
    records = jax.tree.map(np.asarray, result.records)
    return jax.tree.map(lambda x: x[None], records) if records["loss"].ndim == 1 else records


def _scalars(result: Evolution | Run, quantity: str) -> dict[str, tuple[np.ndarray, Estimate]]:
    """For each entry of a record, its steps and its mean over runs."""
    records = _records(result)
    records = dict(zip(*flatten_named(records)[:2])) | records
    if quantity not in records:
        raise ValueError(f"The result has the records {sorted(records)}, but not {quantity!r}.")
    found = {}
    for entry, runs in zip(*flatten_named(records[quantity])[:2]):
        # `train` records its loss at every step, whatever the stride.
        is_strided = runs.shape[1] == len(result.record_steps)
        steps = np.asarray(result.record_steps) if is_strided else np.arange(runs.shape[1])
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(runs.reshape(*runs.shape[:2], -1), axis=-1)
            found[entry] = steps, Estimate.of(runs if runs.ndim == 2 else norms)
    return found
