"""The curves of evolutions: theory as lines, and simulation as points."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._core.results import Estimate
from ..task import Evolution
from .lines import band, legend, panels
from .style import literal, series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Evolutions = Evolution | Mapping[str, Evolution] | None

_MOST_MARKS = 26
_LOG_RANGE = 30
"""A positive quantity gets a logarithmic axis if its largest value is this many times its least."""

_LABELS = {
    "train_loss": "training loss",
    "test_loss": "test loss",
    "overlap": "size of the overlap $\\|M\\|_F$",
    "gram": "size of the Gram matrix $\\|Q\\|_F$",
}


def curves(
    theory: Evolutions = None,
    simulation: Evolutions = None,
    *,
    quantities: str | Sequence[str] = "test_loss",
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Means against the step, with two standard errors. Equal names share a style.

    A curve whose status is bad has a cross where the trouble begins, and says so in the legend.

    Args:
        theory: An evolution, or several by name, drawn as lines in bands.
        simulation: Likewise, drawn as points with error bars.
        quantities: Names in `runs`, one for each panel. An array is drawn by the norm of each run.
        ax: As many axes as quantities. By default the figure is new.
    """
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    lines, points = _named("theory", theory), _named("simulation", simulation)
    names = list(lines | points)
    if not names:
        raise ValueError("Give theory=, simulation= or both.")
    figure, axes = panels(ax, len(quantities))

    def label(name: str, kind: str, evolution: Evolution) -> str:
        text = f"{name}, {kind}" if name and lines and points else name or kind
        return text if evolution.status else f"{text} ({_trouble(evolution)})"

    for axis, quantity in zip(axes, quantities):
        means = []
        for name, each in lines.items():
            mean, error = _scalar(each, quantity)
            spread = mean, mean - 2 * error, mean + 2 * error
            index = names.index(name)
            band(axis, each.record_steps, spread, index, label(name, "theory", each), marker="")
            _mark_trouble(axis, each, mean, index)
            means.append(mean)
        for name, each in points.items():
            mean, error = _scalar(each, quantity)
            shown = np.append(np.arange(0, len(mean) - 1, math.ceil(len(mean) / _MOST_MARKS)), -1)
            style = series(names.index(name)) | {"linestyle": "", "markerfacecolor": "white"}
            axis.errorbar(
                *(each.record_steps[shown], mean[shown], 2 * error[shown]),
                **style | {"elinewidth": 0.8, "label": literal(label(name, "simulation", each))},
            )
            _mark_trouble(axis, each, mean, names.index(name))
            means.append(mean)
        values = np.concatenate(means)
        low, high = np.nanmin(values, initial=np.inf), np.nanmax(values, initial=0)
        axis.set(xlabel="step", ylabel=_LABELS.get(quantity, literal(quantity)))
        axis.set_yscale("log" if 0 < _LOG_RANGE * low < high else "linear")
        axis.xaxis.get_major_locator().set_params(integer=True)
    legend(figure, axes, own=ax is None)
    return figure


def _trouble(evolution: Evolution) -> str:
    step = int(evolution.status.step)
    return evolution.status.name.replace("_", " ") + (f" from step {step}" if step >= 0 else "")


def _mark_trouble(axis: "Axes", evolution: Evolution, mean: np.ndarray, index: int) -> None:
    """A cross where a bad status begins, or at the last finite point before it."""
    if not evolution.status:
        steps = evolution.record_steps
        before = np.flatnonzero(np.isfinite(mean) & (steps <= max(int(evolution.status.step), 0)))
        style = {"color": series(index)["color"], "markersize": 11, "markeredgecolor": "black"}
        axis.plot(steps[before[-1:]], mean[before[-1:]], "X", zorder=5, **style)


def _named(kind: str, given: Evolutions) -> dict[str, Evolution]:
    named = {} if given is None else dict(given) if isinstance(given, Mapping) else {"": given}
    if not all(isinstance(each, Evolution) for each in named.values()):
        raise TypeError(f"{kind} must be a result of hf.evolve, or a dict of them by name.")
    return named


def _scalar(evolution: Evolution, quantity: str) -> Estimate:
    arrays = {name: x for name, x in evolution.runs.items() if isinstance(x, np.ndarray)}
    if quantity not in arrays:
        raise ValueError(f"The evolution has the arrays {sorted(arrays)}, but not {quantity!r}.")
    runs = arrays[quantity]
    with np.errstate(all="ignore"):
        flat = runs.reshape(*runs.shape[:2], -1)
        return Estimate.of(runs if runs.ndim == 2 else np.linalg.norm(flat, axis=-1))
