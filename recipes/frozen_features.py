"""How does each mode of a frozen feature map learn, and what changes once the features move?

The task is linear regression with feature variances i^-(1 + alpha), after Kramp, Lindner and
Helias (arXiv:2602.23039). Beside it stand two models that begin with the same features and then
move them. One has weights u_i v_i, and rescales each feature alone. The other is a two-layer linear
network, which mixes them, and changes the scaling law as Bordelon, Atanasov and Pehlevan predict
(arXiv:2409.17858).
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

BOTH = (hf.Evidence.CONJECTURE, hf.Evidence.MEASUREMENT)
UNLIMITED = 10**15
FROZEN, MOVING = "unlimited data", "unlimited data, two layers"


class Options(hf.runner.Options):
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
def train_rescaling(options: Options, variances: jax.Array, keys: jax.Array) -> jax.Array:
    """The test loss of the model `u * v` on each data set."""

    def one(key: jax.Array) -> jax.Array:
        normals = jax.random.normal(key, (options.samples, options.modes + 1))
        x, noise = normals[:, 1:] * jnp.sqrt(variances), options.noise * normals[:, 0]

        def train(model: dict) -> jax.Array:
            residual = jnp.dot(x, 1 - model["u"] * model["v"], precision="highest") + noise
            return jnp.mean(residual**2) / 2

        def test(model: dict) -> jax.Array:
            return (options.noise**2 + jnp.sum(variances * (1 - model["u"] * model["v"]) ** 2)) / 2

        start = {"u": jnp.ones_like(variances), "v": jnp.zeros_like(variances)}
        descent = optax.sgd(options.learning_rate)
        run = hf.train(start, train, descent, options.steps, observables={"test": test})
        return run.records["test"]

    return jax.lax.map(one, keys)


def two_layer_flow(spectrum: hf.dmft.Spectrum, times: np.ndarray) -> jax.Array:
    """The population loss of `w . (A x)` under gradient flow from `A = I` and `w = 0`.

    The flow conserves `A A^T - w w^T`, so the function moves as that of `a * (v . x)` does from
    `a = 1` and `v = 0`. Modes of equal variance act as one.
    """
    teacher = spectrum.teacher * jnp.sqrt(spectrum.counts)

    def loss(model: dict) -> jax.Array:
        return jnp.sum(spectrum.variances * (teacher - model["a"] * model["v"]) ** 2) / 2

    path = hf.dynamics.flow({"a": 1.0, "v": jnp.zeros_like(teacher)}, loss, times)
    path.status.raise_if_failed("The two-layer network's flow")
    return path.records["loss"]


def report_scaling(options: Options, study: hf.runner.Study) -> None:
    many = hf.dmft.Spectrum.power_law(options.scaling_modes, 1 + options.alpha, resolution=0.01)
    rate, last, half = options.learning_rate, options.steps, options.steps // 2
    steps = np.unique([0, half, *np.geomspace(1, last, 30).round().astype(int)])
    sizes = {f"n = {n}": n for n in (options.samples, 10 * options.samples)} | {FROZEN: UNLIMITED}

    def predict(samples: int) -> jax.Array:
        curves = hf.dmft.frozen_features(many, samples=samples, learning_rate=rate, steps=last)
        return curves.test_loss[steps]

    losses = study.stage("many modes", lambda: {label: predict(n) for label, n in sizes.items()})
    losses[MOVING] = study.stage("two layers", lambda: two_layer_flow(many, rate * steps))
    frozen_law = -options.alpha / (1 + options.alpha)
    laws = {FROZEN: frozen_law, MOVING: 2 * frozen_law / (1 - frozen_law)}
    falls = {label: losses[label][-1] / losses[label][steps == half].item() for label in laws}
    slopes = {label: float(np.log(fall) / np.log(last / half)) for label, fall in falls.items()}
    study.answer(
        f"With {options.scaling_modes:,} modes and unlimited data, the loss on frozen features "
        f"falls as t^{slopes[FROZEN]:.3f} over the second half of the run, against the asymptotic "
        f"t^{laws[FROZEN]:.3f}. A two-layer linear network, which mixes the features, gives "
        f"t^{slopes[MOVING]:.3f}, against the asymptotic t^{laws[MOVING]:.3f}."
    )
    study.summary(slope=slopes[FROZEN], asymptotic_slope=laws[FROZEN])
    study.summary(two_layer_slope=slopes[MOVING], two_layer_asymptotic_slope=laws[MOVING])
    study.arrays(scaling_steps=steps, scaling_loss=np.stack(list(losses.values())))

    figure = hf.plot.power_laws(steps, losses, laws, ylabel="test loss, without label noise")
    caption = (
        "Many modes. On frozen features, finite data leave the power law, the sooner the fewer. "
        "The two-layer network follows gradient flow for the time of these steps."
    )
    levels = {"frozen": hf.Evidence.CONJECTURE, "two layers": hf.Evidence.MEASUREMENT}
    study.figure("scaling", figure, caption, evidence=levels)


def run(options: Options, study: hf.runner.Study) -> None:
    spectrum = hf.dmft.Spectrum.power_law(options.modes, 1 + options.alpha)
    task: Any = {"samples": options.samples, "noise": options.noise, "steps": options.steps}
    task["learning_rate"] = options.learning_rate
    theory = study.stage("theory", lambda: hf.dmft.frozen_features(spectrum, **task))
    theory.status.raise_if_failed("The frozen-feature theory")
    sampled = task | {"key": study.key, "seeds": options.seeds}
    direct = study.stage("direct", lambda: hf.dmft.simulate_frozen(spectrum, **sampled))
    direct.status.raise_if_failed("The direct solution")
    # The same keys give the moving model the same data sets.
    keys = jax.random.split(study.key, options.seeds)
    moving = study.stage("moving", lambda: train_rescaling(options, spectrum.variances, keys))

    rows: list[dict[str, Any]] = []
    for name in ("test_loss", "train_loss"):
        predicted, measured = np.asarray(getattr(theory, name)), np.asarray(getattr(direct, name))
        error = np.asarray(getattr(direct, f"{name}_error"))
        for step in (options.steps // 8, options.steps // 2, options.steps):
            row = {"curve": name, "step": step, "theory": predicted[step], "direct": measured[step]}
            rows.append(row | {"error": error[step], "gap": predicted[step] / measured[step] - 1})
    gap = max(abs(row["gap"]) for row in rows)
    uncertainty = max(row["error"] / row["direct"] for row in rows)
    moved, moved_error = hf.Estimate.of(moving)

    report_scaling(options, study)
    study.answer(
        f"The mode-wise theory is within {gap:.1%} of the direct solution's train and test loss at "
        f"three steps; the direct solution's own standard error is up to {uncertainty:.1%}."
    )
    if np.isfinite(moved).all():
        excess = moved / np.asarray(theory.test_loss) - 1
        step = int(np.abs(excess).argmax())
        study.text(
            f"If each feature is only rescaled, the test loss departs from that theory by up to "
            f"{excess[step]:+.0%} (at step {step}, standard error "
            f"{moved_error[step] / moved[step]:.1%}), and ends at {moved[-1]:.4f} ± "
            f"{moved_error[-1]:.4f} against {float(theory.test_loss[-1]):.4f}."
        )
    else:
        study.note("The model with rescaled features diverged; lower --learning-rate.")
    caption = (
        "Lines are the frozen-feature theory, and points the direct solution with two standard "
        "errors. The summed response is 1 with unlimited data; its fall is how finite data slow "
        "every mode."
    )
    study.figure("curves", hf.plot.frozen_curves(theory, direct), caption, evidence=BOTH)
    both = {"frozen features": direct.test_loss, "each feature rescaled": moved}
    figure = hf.plot.power_laws(np.arange(options.steps + 1), both, ylabel="test loss")
    study.figure("rescaling", figure, "Means on equal data sets.", evidence=hf.Evidence.MEASUREMENT)
    study.table("agreement", rows, "The gap is relative to direct.", evidence=BOTH)
    study.summary(largest_gap=gap, uncertainty=uncertainty)
    study.arrays(moving_test_loss=moved, moving_test_loss_error=moved_error)
    study.arrays(modes=theory.modes, response=theory.response)
    for name in ("train_loss", "test_loss", "mode_square"):
        study.arrays(**{f"theory_{name}": getattr(theory, name)})
        study.arrays(**{f"direct_{x}": getattr(direct, x) for x in (name, f"{name}_error")})
