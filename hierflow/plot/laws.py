"""Curves on logarithmic axes: power laws, and learning on frozen features."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..dmft import FrozenCurves
from ..task import Frontier
from .lines import Panels, band, panels, points, with_legend
from .style import series, styled

_MARKS = 14


def power_laws(
    x: Float[ArrayLike, " points"],
    values: Mapping[str, ArrayLike],
    exponents: Mapping[str, float] | None = None,
    *,
    xlabel: str = "step",
    ylabel: str = "",
    ax: Axes | None = None,
) -> Figure:
    """Named curves against `x`. One with an exponent gets that law, through its last point."""
    figure, (axis,) = panels(ax, 1)
    x = np.asarray(x, float)
    axis.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    for index, (name, y) in enumerate(values.items()):
        band(axis, x, [y, y, y], index, name)
    for index, (name, exponent) in enumerate((exponents or {}).items()):
        law = np.asarray(values[name])[-1] * (x[x > 0] / x[-1]) ** exponent
        style = {"color": "black", "linewidth": 0.8, "linestyle": series(index + 3)["linestyle"]}
        axis.plot(x[x > 0], law, label=f"exponent {exponent:.3g}", **style)
    return with_legend(figure, [axis], ax)


def frontier(found: Frontier, *, ax: Axes | None = None) -> Figure:
    """Each size's test loss against compute, with the takeovers and the law that they follow."""
    figure, (axis,) = panels(ax, 1)
    axis.set(xscale="log", yscale="log", xlabel="compute", ylabel="test loss")
    for index, (size, losses) in enumerate(found.curves.items()):
        axis.plot(found.compute, losses, label=f"size {size:,}", **series(index) | {"marker": ""})
    (compute, loss, _), power = found.takeovers, found.loss_exponent.value
    axis.plot(compute, loss, "ko", label="takeovers" if found.status else found.status.name)
    if np.isfinite(power):
        ends = np.log(compute[[0, -1]] * [0.01, 100])
        law = np.exp(np.log(loss * compute**power).mean() - power * ends)
        axis.plot(np.exp(ends), law, "k", linewidth=0.8, label=f"exponent {power:.3f}")
    return with_legend(figure, [axis], ax)


def frozen_curves(
    theory: FrozenCurves, simulation: FrozenCurves | None = None, *, ax: Panels = None
) -> Figure:
    """Three panels: the losses, the squared error of each followed mode, and the summed response.

    Lines are `dmft.frozen_features`, and points `dmft.simulate_frozen` with two standard errors.
    """
    if not isinstance(theory, FrozenCurves) or theory.response is None:
        raise TypeError("theory must be a result of hf.dmft.frozen_features.")
    figure, (losses, modes, response) = panels(ax, 3)
    steps = np.arange(1, len(theory.test_loss))
    marks = np.unique(np.geomspace(1, max(len(steps), 1), _MARKS).round().astype(int))

    def draw(axis: Axes, name: str, pick: tuple, index: int, label: str) -> None:
        line = np.asarray(getattr(theory, name))[pick]
        axis.loglog(steps, line[1:], label=label, **series(index) | {"marker": ""})
        if simulation is not None:
            mean, error = (np.asarray(getattr(simulation, name + end)) for end in ("", "_error"))
            points(axis, marks, mean[pick][marks], error[pick][marks], index)

    for index, name in enumerate(("test_loss", "train_loss")):
        draw(losses, name, (...,), index, name.replace("_", " "))
    for index, mode in enumerate(np.asarray(theory.modes)):
        draw(modes, "mode_square", (..., index), index, str(mode + 1))
    response.semilogx(steps, np.cumsum(theory.response)[1:], color=series(0)["color"])
    losses.set(xlabel="step", ylabel="loss")
    modes.set(xlabel="step", ylabel="squared error of a mode")
    response.set(xlabel="lag", ylabel="sum of the response up to this lag")
    with styled():
        # Losses only fall, which leaves the lower left corner empty.
        losses.legend(loc="lower left")
        modes.legend(title="mode", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=3.2)
    return figure
