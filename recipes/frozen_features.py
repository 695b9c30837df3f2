"""How does each mode of a frozen feature map learn, and what changes once the features move?

The task is linear regression with feature variances i^-(1 + alpha), after Kramp, Lindner and
Helias (arXiv:2602.23039). Beside it stands a model with weights u_i v_i, started at u = 1 and
v = 0: it begins with the same features, and then rescales each of them as it learns.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

BOTH = (hf.Evidence.CONJECTURE, hf.Evidence.MEASUREMENT)
UNLIMITED = 10**15


@dataclasses.dataclass(frozen=True)
class Options:
    alpha: float = 0.5
    """The variances fall as i^-(1 + alpha)."""
    modes: int = 1000
    """The number of features in the comparison with direct training."""
    samples: int = 100
    """The size of the training set."""
    noise: float = 0.3
    """The standard deviation of the label noise."""
    learning_rate: float = 0.5
    """The step of gradient descent."""
    steps: int = 400
    """Training steps."""
    seeds: int = 300
    """Data sets for direct training."""
    scaling_modes: int = 1_000_000
    """The number of features for the scaling law, which needs many."""

    def __post_init__(self) -> None:
        if self.alpha <= 0 or self.steps < 8 or self.seeds < 2:
            raise ValueError("--alpha must be positive, --steps at least 8 and --seeds at least 2.")


QUICK = {"modes": 200, "steps": 100, "seeds": 48}


@eqx.filter_jit
def train_moving(options: Options, variances: jax.Array, keys: jax.Array) -> jax.Array:
    """The test loss of the model `u * v` on each data set."""

    def one(key: jax.Array) -> jax.Array:
        normals = jax.random.normal(key, (options.samples, options.modes + 1))
        x, noise = normals[:, 1:] * jnp.sqrt(variances), options.noise * normals[:, 0]
        miss = lambda model: 1 - model["u"] * model["v"]
        residual = lambda model: jnp.dot(x, miss(model), precision="highest") + noise
        test = lambda model: (options.noise**2 + jnp.sum(variances * miss(model) ** 2)) / 2
        return hf.train(
            {"u": jnp.ones_like(variances), "v": jnp.zeros_like(variances)},
            lambda model: jnp.mean(residual(model) ** 2) / 2,
            optax.sgd(options.learning_rate),
            options.steps,
            observables={"test": test},
        ).records["test"]

    return jax.lax.map(one, keys)


def plot_curves(study: hf.runner.Study, theory: Any, direct: Any, moving: np.ndarray) -> None:
    figure, axes = hf.runner.subplots(1, 3)
    steps = np.arange(1, len(theory.test_loss))
    marks = np.unique(np.geomspace(1, steps[-1], 16).round().astype(int))
    at = lambda name: (np.asarray(getattr(direct, name + end))[marks] for end in ("", "_error"))
    for colour, name in (("C0", "test_loss"), ("C1", "train_loss")):
        axes[0].loglog(steps, getattr(theory, name)[1:], color=colour, label=name.replace("_", " "))
        axes[0].errorbar(marks, *at(name), fmt="o", color=colour, markersize=2.5)
    axes[0].loglog(steps, moving[1:], "--", color="C2", label="test loss, moving features")
    value, error = at("mode_square")
    for index, mode in enumerate(np.asarray(theory.modes)):
        style = {"color": f"C{index}", "markersize": 2.5}
        axes[1].loglog(steps, np.asarray(theory.mode_square)[1:, index], label=mode + 1, **style)
        axes[1].errorbar(marks, value[:, index], error[:, index], fmt="o", **style)
    axes[2].semilogx(steps, np.cumsum(theory.response)[1:])
    for axis, label in zip(axes, ("loss", "squared error of a mode", "sum of R up to this lag")):
        axis.set(xlabel="step", ylabel=label)
    axes[0].legend()
    axes[1].legend(title="mode", loc="center left", bbox_to_anchor=(1, 0.5))
    caption = (
        "Solid lines are the frozen-feature theory and points the direct solution. The summed "
        "response is 1 with unlimited data; its fall is how finite data slow every mode."
    )
    study.figure("curves", figure, caption=caption, evidence=BOTH)


def plot_scaling(study: hf.runner.Study, losses: dict[str, np.ndarray], law: float) -> None:
    figure, axis = hf.runner.subplots()
    last = losses["unlimited"]
    steps = np.arange(1, len(last))
    for label, loss in losses.items():
        axis.loglog(steps, loss[1:], label=f"n = {label}")
    axis.loglog(steps, last[-1] * (steps / steps[-1]) ** law, "k:", label=f"t^{law:.3f}")
    axis.set(xlabel="step", ylabel="test loss, without label noise")
    axis.legend()
    caption = "The theory with many modes. Finite data leave the power law, the sooner the fewer."
    study.figure("scaling", figure, caption=caption, evidence=hf.Evidence.CONJECTURE)


def run(options: Options, study: hf.runner.Study) -> None:
    spectrum = hf.dmft.Spectrum.power_law(options.modes, 1 + options.alpha)
    many = hf.dmft.Spectrum.power_law(options.scaling_modes, 1 + options.alpha, resolution=0.01)
    descent: Any = {"learning_rate": options.learning_rate, "steps": options.steps}
    task: Any = {"samples": options.samples, "noise": options.noise, **descent}
    theory = study.stage("theory", lambda: hf.dmft.frozen_features(spectrum, **task))
    theory.status.raise_if_failed("The frozen-feature theory")
    direct = study.stage(
        "direct",
        lambda: hf.dmft.simulate_frozen(spectrum, key=study.key, seeds=options.seeds, **task),
    )
    direct.status.raise_if_failed("The direct solution")
    # The same keys give the moving model the same data sets.
    keys = jax.random.split(study.key, options.seeds)
    moving = study.stage("moving", lambda: train_moving(options, spectrum.variances, keys))
    sizes = {str(n): n for n in (options.samples, 10 * options.samples)} | {"unlimited": UNLIMITED}
    predict = lambda n: hf.dmft.frozen_features(many, samples=n, **descent).test_loss
    losses = study.stage("scaling", lambda: {label: predict(n) for label, n in sizes.items()})

    rows: list[dict[str, Any]] = []
    for name in ("test_loss", "train_loss"):
        predicted, measured = np.asarray(getattr(theory, name)), np.asarray(getattr(direct, name))
        error = np.asarray(getattr(direct, f"{name}_error"))
        for step in (options.steps // 8, options.steps // 2, options.steps):
            row = {"curve": name, "step": step, "theory": predicted[step], "direct": measured[step]}
            rows.append(row | {"error": error[step], "gap": predicted[step] / measured[step] - 1})
    gap = max(abs(row["gap"]) for row in rows)
    uncertainty = max(row["error"] / row["direct"] for row in rows)
    law, half = -options.alpha / (1 + options.alpha), options.steps // 2
    ends = losses["unlimited"][[half, -1]]
    slope = float(np.log(ends[1] / ends[0]) / np.log(options.steps / half))
    moved, moved_error = moving.mean(0), moving.std(0, ddof=1) / options.seeds**0.5

    study.answer(
        f"The mode-wise theory is within {gap:.1%} of the direct solution's train and test loss at "
        f"three steps; the direct solution's own standard error is up to {uncertainty:.1%}. With "
        f"{options.scaling_modes:,} modes and unlimited data, the loss falls as t^{slope:.3f} over "
        f"the second half of the run, against the asymptotic t^{law:.3f}."
    )
    if np.isfinite(moved).all():
        excess = moved / np.asarray(theory.test_loss) - 1
        step = int(np.abs(excess).argmax())
        study.answer(
            f"Once the features move, the test loss departs from that theory by up to "
            f"{excess[step]:+.0%} (at step {step}, standard error "
            f"{moved_error[step] / moved[step]:.1%}), and ends at {moved[-1]:.4f} +- "
            f"{moved_error[-1]:.4f} against {float(theory.test_loss[-1]):.4f}."
        )
    else:
        study.note("The model with moving features diverged; lower --learning-rate to compare it.")
    plot_curves(study, theory, direct, moved)
    study.table("agreement", rows, caption="The gap is relative to direct.", evidence=BOTH)
    plot_scaling(study, losses, law)
    study.summary(largest_gap=gap, uncertainty=uncertainty, slope=slope, asymptotic_slope=law)
    study.arrays(moving_test_loss=moved, moving_test_loss_error=moved_error)
    study.arrays(modes=theory.modes, response=theory.response)
    for name in ("train_loss", "test_loss", "mode_square"):
        study.arrays(**{f"theory_{name}": getattr(theory, name)})
        study.arrays(
            **{f"direct_{each}": getattr(direct, each) for each in (name, f"{name}_error")}
        )
