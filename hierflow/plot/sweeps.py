"""Figures of tuned optimizers: their sector errors, learning times and sensitivity to the rate."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._core.checks import ArrayOrList
from ..dynamics import Interval, Panel, ScalingLaw, Sweep, Transfer, fit_exponent
from .lines import Panels, band, legend, panels, plain_ticks, quartiles, with_legend
from .style import literal, series

_ERROR_RANGE = (3e-2, 40.0)
"""In units of the threshold."""

_WORST_SHOWN = 10.0
"""In units of the worst optimizer's best result."""

_SERIES_SPACING = 0.012
"""As a share of the horizontal axis."""

_LIGHTEST = 0.3
_RING: dict = {"marker": "o", "markersize": 10, "markerfacecolor": "none"}


def sectors(panel: Panel, *, ax: Panels = None) -> Figure:
    """Each error along training at the best rates, as medians and quartiles.

    Hermite sectors are shown in units of their thresholds, and other errors as they are.
    """
    first = panel.first
    relative = first.names is None and bool(panel.orders)
    shown = panel.orders or range(len(first.thresholds))
    figure, axes = panels(ax, len(shown), sharey=relative)
    for axis, r in zip(axes, shown):
        unit = first.thresholds[r] if relative else 1.0
        curves = [quartiles(sweep.errors[..., r] / unit) for sweep in panel.sweeps.values()]
        if relative:
            axis.set(title=first.labels[r], xscale="log", yscale="log", ylim=_ERROR_RANGE)
        else:
            axis.set(ylabel=literal(first.labels[r]), yscale=_scale_for(curves))
        for index, (name, sweep) in enumerate(panel.sweeps.items()):
            band(axis, sweep.record_steps, curves[index], index, name)
        if panel.orders:
            axis.axhline(first.thresholds[r] / unit, color="grey", linewidth=0.8)
        axis.set_xlabel("step")
        plain_ticks(axis)
    if relative:
        axes[0].set_ylabel("sector error / threshold")
    return with_legend(figure, axes, ax)


def crossings(panel: Panel, *, ax: Panels = None) -> Figure:
    """Median learning times with their intervals, over the runs. Unfinished runs are counted."""
    if not panel.orders:
        raise ValueError("Learning times need thresholds. hf.plot.sectors draws the errors.")
    figure, axes = panels(ax, len(panel.orders), sharey=True)
    for axis, r in zip(axes, panel.orders):
        for row, sweep in enumerate(panel.sweeps.values()):
            last, style = sweep.record_steps[-1], series(row)
            times, (median, *ends) = sweep.held_out(sweep.times)[:, r], sweep.time.at(r)
            axis.plot(times, np.full(len(times), row + 0.25), "|", color="grey", markersize=4)
            if np.isfinite(median):
                axis.plot(np.clip(ends, 0, last), [row, row], color=style["color"], linewidth=1.5)
                axis.plot(median, row, color=style["color"], marker=style["marker"], markersize=6)
            if unfinished := sweep.seeds - sweep.learned[r]:
                text = f"{unfinished} of {sweep.seeds} never"
                axis.text(last, row - 0.15, text, ha="right", va="bottom", fontsize=7)
        axis.set(title=literal(panel.first.labels[r]), xlabel="step from which it stays learned")
        axis.set(xlim=(0, 1.02 * last), ylim=(len(panel.sweeps) - 0.4, -0.6))
    axes[0].set_yticks(range(len(panel.sweeps)), map(literal, panel.sweeps))
    return figure


def tuning(panel: Panel, *, ax: Panels = None) -> Figure:
    """The goal against each setting, with the others at their best. Rings mark the choice.

    The lines are on the validation set if the choice was, and of the pilot's runs if there was one.
    """
    searched = {name: sweep.pilot or sweep for name, sweep in panel.sweeps.items()}
    tried = {name: [*map(x.settings_at, range(len(x.rates)))] for name, x in searched.items()}
    every = [setting for settings in tried.values() for setting in settings]
    keys = list(dict.fromkeys(key for setting in every for key in setting))
    varied = [key for key in keys if len({str(each[key]) for each in every if key in each}) > 1]
    keys = varied or keys[:1]
    figure, axes = panels(ax, len(keys), sharey=True)
    goals = [_goal_by_rate(sweep) for sweep in searched.values()]
    for key, axis in zip(keys, axes):
        values = [setting[key] for setting in every if key in setting]
        is_number = all(isinstance(x, int | float) and not isinstance(x, bool) for x in values)
        place = float if is_number else lambda value: literal(str(value))
        axis.set_xscale(_scale_for([np.array(values)]) if is_number else "linear")
        axis.set_yscale(_scale_for(goals))
        for index, (name, sweep) in enumerate(panel.sweeps.items()):
            if key in sweep.settings:
                pairs = [(place(each[key]), goal) for each, goal in zip(tried[name], goals[index])]
                profile = dict(sorted(pairs, reverse=True))  # The least goal of each value stays.
                label = literal(name) + (" (rate per row)" if sweep.per_row else "")
                axis.plot(list(profile), list(profile.values()), label=label, **series(index))
                chosen = place(sweep.settings[key])
                axis.plot([chosen], [profile[chosen]], color=series(index)["color"], **_RING)
        axis.set_xlabel(literal(key.replace("_", " ")))
    _show_the_lowest(axes[0], goals)
    for axis in axes:
        plain_ticks(axis)
    axes[0].set_ylabel(_goal_label(panel.first))
    return with_legend(figure, axes, ax)


def transfer(
    transfers: Transfer | Mapping[str, Transfer], *, size: str = "size", ax: Panels = None
) -> Figure:
    """The goal against the rate. Colour is the optimizer, and a darker shade a larger size.

    Rings mark the best rates, with their intervals. Where they line up, the rate carries.

    Args:
        transfers: From `Tuning.over_sizes`, by name. Each gets a panel.
        size: What the sizes are, such as "width", for the legend.
        ax: One for each panel. On the user's axes, the legend is left to `legend`.
    """
    named = {"": transfers} if isinstance(transfers, Transfer) else transfers
    figure, axes = panels(ax, len(named), sharey=True)
    goals = {name: [*map(_goal_by_rate, each.sweeps)] for name, each in named.items()}
    every_goal = [goal for each in goals.values() for goal in each]
    for index, (axis, (name, each)) in enumerate(zip(axes, named.items())):
        trouble = "" if each.status else f" ({each.status.name})"
        axis.set(title=literal(name) + trouble, xlabel="rate")
        axis.set(xscale="log", yscale=_scale_for(every_goal))
        shades = np.linspace(_LIGHTEST, 1, len(each.sizes))
        for i, (sweep, best) in enumerate(zip(each.sweeps, each.rates)):
            style = {"color": series(index)["color"], "alpha": shades[i]}
            marker, goal = series(i)["marker"], goals[name][i]
            axis.plot(sweep.rates, goal, marker=marker, markersize=3, linewidth=1.2, **style)
            value, *ends = np.clip(best, sweep.rates[0], sweep.rates[-1])
            axis.plot(value, goal.min(), **_RING, **style)
            axis.plot(ends, [goal.min()] * 2, linewidth=0.8, **style)
            label = f"{literal(size)} {each.sizes[i]}"
            axis.plot([], [], color="black", alpha=shades[i], marker=marker, label=label)
    for axis in axes:
        _show_the_lowest(axis, every_goal)
        plain_ticks(axis)
    axes[0].set_ylabel(_goal_label(each.sweeps[0]))
    if ax is None:
        legend(figure)
    return figure


def budgets(laws: Mapping[str, ScalingLaw], *, ax: Panels = None) -> Figure:
    """The tuned risk against the number of steps, and beside it the speed-up over the first law."""
    figure, axes = panels(ax, min(len(laws), 2))
    baseline_name, baseline = next(iter(laws.items()))
    axes[0].set(ylabel=f"median final {literal(baseline.sweeps[0].risk_name)}")
    for axis, of_law in zip(axes, (lambda law: law.risks, lambda law: law.speedup(baseline))):
        axis.set(xscale="log", yscale="log", xlabel="steps")
        for index, (name, law) in enumerate(laws.items()):
            label = name if law.status else f"{name} ({law.status.name.replace('_', ' ')})"
            found = np.transpose(of_law(law))  # An open end is drawn at the value.
            found = np.where(np.isfinite(found) & (found > 0), found, found[0])
            band(axis, law.budgets, found, index, label)
        if axis is not axes[0]:
            # Alone, the baseline's speed-up of 1 would fill the panel with its rounding.
            low, high = axis.get_ylim()
            axis.set_ylim(min(low, 0.8), max(high, 1.25))
            axis.set_ylabel(f"speed-up over {literal(baseline_name)}")
        plain_ticks(axis)
    return with_legend(figure, axes, ax)


def scalings(
    sizes: Float[ArrayOrList, " sizes"],
    values: Mapping[str, Mapping[str, Interval]],
    *,
    xlabel: str = "dimension $d$",
    ylabel: str = "samples",
    ax: Panels = None,
) -> Figure:
    """Values with intervals against a size, on logarithmic axes, with their fitted power laws.

    Args:
        sizes: Such as dimensions.
        values: By panel title, then by series name, one `Interval` with an entry for each size.
        xlabel: With `ylabel`, the names of the axes.
    """
    sizes = np.asarray(sizes, float)
    figure, axes = panels(ax, len(values))
    names = list(dict.fromkeys(name for each in values.values() for name in each))
    for axis, (title, named) in zip(axes, values.items()):
        axis.set(title=literal(title), xscale="log", yscale="log", xlabel=xlabel)
        for name, (value, low, high) in named.items():
            style, known = series(names.index(name)), np.isfinite(value) & (value > 0)
            # Series stand slightly apart, so that their intervals do not hide each other.
            offset = _SERIES_SPACING * (names.index(name) - len(names) / 2)
            x = sizes * (sizes.max() / sizes.min()) ** offset
            axis.plot(x[known], value[known], label=literal(name), **style | {"linestyle": ""})
            ends = np.where(np.isfinite([low, high]), [low, high], value)
            axis.vlines(x[known], *ends[:, known], color=style["color"], linewidth=0.8)
            # A three-pointed mark above a value shows that its interval has no upper end.
            open_above = known & np.isinf(high)
            axis.plot(x[open_above], 1.15 * value[open_above], "2", color=style["color"])
            if known.sum() > 1:
                law = x[known] ** fit_exponent(x[known], value[known])
                law *= np.exp(np.log(value[known] / law).mean())
                axis.plot(x[known], law, **style | {"marker": "", "linewidth": 1})
        axis.set_xticks(sizes, [f"{size:g}" for size in sizes])
        axis.set_xticks([], minor=True)
    axes[0].set_ylabel(ylabel)
    return with_legend(figure, axes, ax)


def deviations(gaps: Mapping[str, float], *, ax: Axes | None = None) -> Figure:
    """Named differences in units of their tolerance. One beyond it is a cross."""
    figure, (axis,) = panels(ax, 1, figsize=(6.4, 0.9 + 0.22 * len(gaps)))
    axis.axvspan(-1, 1, color="grey", alpha=0.15, linewidth=0)
    for row, gap in enumerate(gaps.values()):
        inside = abs(gap) <= 1
        axis.plot(np.clip(gap, -3, 3), row, "o" if inside else "x", color="C0" if inside else "C1")
    axis.set_yticks(range(len(gaps)), map(literal, gaps))
    axis.set(xlabel="difference / tolerance", xlim=(-3.2, 3.2), ylim=(len(gaps) - 0.5, -0.5))
    return figure


def _goal_by_rate(sweep: Sweep) -> Float[np.ndarray, " rates"]:
    if sweep.goal == "risk":
        risks = sweep.risks if sweep.validation_risks is None else sweep.validation_risks
        return np.median(risks, axis=1)
    return np.exp(sweep.scores.mean(1))


def _goal_label(sweep: Sweep) -> str:
    if sweep.goal == "risk":
        name = sweep.risk_name
        if sweep.validation_risks is not None:
            name = "validation loss" if name == "test_loss" else f"{name}, on validation"
        return f"median final {literal(name)}"
    return "learning time, geometric mean"


def _scale_for(values: Sequence[np.ndarray]) -> str:
    return "linear" if any((each <= 0).any() for each in values) else "log"


def _show_the_lowest(axis: Axes, curves: Sequence[np.ndarray]) -> None:
    """A rate that nearly diverges would flatten the differences between the good ones."""
    best = [curve.min() for curve in curves if np.isfinite(curve.min())]
    if best and axis.get_yscale() == "log" and axis.get_ylim()[1] > _WORST_SHOWN * max(best):
        axis.set_ylim(0.8 * min(best), _WORST_SHOWN * max(best))
