"""Figures of the duality test."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..control import Diagnosis, GateBudget, Secant
from .lines import Panels, panels, with_legend
from .style import literal, series

Rows = Sequence[Mapping[str, float | str]]
_MARKERS_ON_A_CURVE = 8
_LADDER = ("range", "realized", "clipped")


def diagnosis(result: Diagnosis, secant: Secant | None = None, *, ax: Panels = None) -> Figure:
    """The residuals beside their controls, the `eta` sweep, and any secant, a panel each."""
    figure, axes = panels(ax, 2 if secant is None else 3)
    ladder = {kind: getattr(result, f"{kind}_residual") for kind in _LADDER}
    controls = {f"random gates {i}": r for i, r in enumerate(result.random_gate_residuals, 1)}
    controls["random field"] = result.random_field_residual
    axes[0].barh(list(ladder), np.array(list(ladder.values())), color="C0")
    axes[0].barh(list(controls), np.array(list(controls.values())), color="0.85", hatch="//")
    axes[0].axvline(result.thresholds.epsilon, color="black", linestyle=":")
    axes[0].invert_yaxis()
    axes[0].set(xlabel="residual (dotted: epsilon)", title="Ladder and controls")
    target = result.target
    # A gap of exactly zero has no place on a log axis.
    axes[1].loglog(target.etas, np.maximum(target.gaps, np.finfo(float).eps), **series(0))
    axes[1].axhline(target.plateau_tolerance, color="black", linestyle=":")
    axes[1].axvline(result.eta, color="0.5", linestyle="--")
    axes[1].set(xlabel="eta (dashed: the one used)", ylabel="gap (dotted: the plateau)")
    axes[1].set(title="Measured against exact field")
    if secant is not None:
        axes[2].plot(secant.fractions, secant.errors, label="secant error", **series(0))
        axes[2].plot(secant.fractions, 1 - secant.cosines, label="1 - cosine", **series(1))
        axes[2].set(xlabel="fraction of the trained gates", title="Curvature along the ray")
        _legend(axes[2])
    return figure


def gate_budget(
    *budgets: GateBudget,
    family: str | None = None,
    fields: Mapping[str, str | None] | None = None,
    title: str = "",
    ax: Axes | None = None,
) -> Figure:
    """The held-out residual against the number of gates, for each family of sites.

    Args:
        *budgets: One budget, or several repeats, whose mean and range are shown.
        family: Show this family alone, with a curve for each of the `fields`.
        fields: Labels for names in the budget's `others`, and for `None`, its own step.
        title: The panel's title.
    """
    (figure, [axis]), first = panels(ax, 1), budgets[0]
    kind = "sites" if family is None else "field"
    if family is None:
        curves = {name: [own.residuals[name] for own in budgets] for name in first.residuals}
        family = max(first.ranked, key=lambda name: first.ranked[name].size)
    else:
        fields = fields or {"the step": None, **{name: name for name in first.others}}
        curves = {
            label: [(own.others[name] if name else own.residuals)[family] for own in budgets]
            for label, name in fields.items()
        }
    styles = [*map(series, range(len(curves))), {"color": "0.55", "linewidth": 1}]
    curves["a random field"] = [own.chance[family] for own in budgets]
    for (label, repeats), style in zip(curves.items(), styles):
        end = min(map(len, repeats))
        values, gates = np.array([curve[1:end] for curve in repeats]), np.arange(1, end)
        marked = np.unique(np.geomspace(1, end - 1, _MARKERS_ON_A_CURVE).round().astype(int)) - 1
        axis.plot(gates, values.mean(0), label=literal(label), markevery=list(marked), **style)
        low, high = values.min(0), values.max(0)
        axis.fill_between(gates, low, high, color=style["color"], alpha=0.15, linewidth=0)
    axis.axhline(first.thresholds.epsilon, color="black", linestyle=":", label="epsilon")
    axis.set(xscale="log", xlabel="gates", ylabel="held-out residual", ylim=(0, 1.3))
    axis.set(title=literal(title))
    _legend(axis, kind)
    return figure


def residual_table(
    rows: Rows, labels: Mapping[str, str], epsilon: float, *, ax: Axes | None = None
) -> Figure:
    """The means and errors of `hf.control.summarise` against each row's gate count `k`.

    `labels` names the columns to draw.
    """
    figure, [axis] = panels(ax, 1)
    gates = _column(rows, "k")
    for index, (name, label) in enumerate(labels.items()):
        means, errors = _column(rows, name), _column(rows, f"{name}_error")
        axis.errorbar(gates, means, errors, label=literal(label), **series(index))
    axis.axhline(epsilon, color="black", linestyle=":", label="epsilon")
    axis.set(xlabel="gates", ylabel="range residual", ylim=(0, 1.05), xticks=gates)
    _legend(axis)
    return figure


def sector_residuals(tables: Mapping[str, Rows], epsilon: float, *, ax: Panels = None) -> Figure:
    """Each order's residual, above its share of the field, against the training step.

    Each table makes a column of two panels. Its rows have a `step`, and the quartiles from
    `hf.control.summarise` of `range_residual`, `residual_0`, ... and `field_share_0`, ...
    """
    figure, axes = panels(ax, 2 * len(tables), 2, sharex=True, sharey="row")
    tops, bottoms = axes[: len(tables)], axes[len(tables) :]
    for (title, rows), top, bottom in zip(tables.items(), tops, bottoms):
        steps = _column(rows, "step")
        orders = [order for order in range(len(rows[0])) if f"residual_{order}" in rows[0]]
        curves = {f"residual_{order}": series(order) for order in orders}
        curves["range_residual"] = {"color": "black", "linewidth": 2.2}
        for (name, style), label in zip(curves.items(), [*map("order {}".format, orders), "all"]):
            top.plot(steps, _column(rows, name), label=label, **style)
            band = _column(rows, f"{name}_low"), _column(rows, f"{name}_high")
            top.fill_between(steps, *band, color=style["color"], alpha=0.1, linewidth=0)
        for order in orders:
            bottom.plot(steps, _column(rows, f"field_share_{order}"), **series(order))
        top.axhline(epsilon, color="0.4", linestyle=":", linewidth=1, label="epsilon")
        top.set(title=literal(title), yscale="log")
        bottom.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(steps[1])), linscale=0.5)
        bottom.set(xlabel="training step", xlim=(0, 1.2 * steps[-1]))
    tops[0].set(ylabel="residual of the order")
    bottoms[0].set(ylabel="share of the squared field")
    return with_legend(figure, tops[:1], ax)


def residual_and_loss(rows: Rows, *, ax: Axes | None = None) -> Figure:
    """The `loss` of each fit against its `residual`, joined along the budgets of one `family`."""
    figure, [axis] = panels(ax, 1)
    for index, family in enumerate(dict.fromkeys(row["family"] for row in rows)):
        own = [row for row in rows if row["family"] == family]
        for order, batch in enumerate(dict.fromkeys(row.get("batch") for row in own)):
            line = [row for row in own if row.get("batch") == batch]
            points, label = (_column(line, "residual"), _column(line, "loss")), literal(family)
            axis.plot(*points, label=None if order else label, linewidth=0.8, **series(index))
    axis.set(xlabel="residual of the weight step", ylabel="held-out loss of the fit")
    _legend(axis, "sites")
    return figure


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)


def _legend(ax: Axes, title: str | None = None) -> None:
    """Below the panel, where it covers no data."""
    ax.legend(title=title, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
