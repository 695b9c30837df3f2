"""Which optimizers train at the edge of stability, and where does Muon sit?

A tanh network trains on the full batch at a constant rate. The margin is that rate over the one at
which the linearised step goes unstable, so it is 1 at the edge for any optimizer.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
RIVALS = ("descent", "heavy ball", "Nesterov", "Adam", "SOAP")
OTHERS, BARE, WITH_MOMENTUM = "Other optimizers", "Muon without momentum", "Muon with momentum"
AT_EDGE = 0.15  # An optimizer is at the edge if its margin settles this close to 1.
FIRST_MARGIN = 0.65  # Of the descents: below the edge, and near enough for training to reach it.
HEAVY_BALL_SHARE = 0.85  # Of that. Any nearer, its first swing throws some starts off for good.
MUON_RATE, SLOWER = 0.002, 4  # The control runs Muon this many times more slowly.


class Options(hf.runner.DataOptions, hf.runner.OptimizerOptions):
    examples: int = 200
    """The size of the batch, which is all the data that is used."""
    width: int = 32
    """Of both hidden layers."""
    rivals: tuple[str, ...] = RIVALS
    """Any of descent, heavy ball, Nesterov, Adam and SOAP."""
    rate: float = 0.01
    """The learning rate of your own optimizers."""
    powers: tuple[float, ...] = (1.0, 0.5, 0.25, 0.0)
    """Muon's spectral powers. Power 1 only normalises each matrix."""
    momentum: float = 0.9
    """Of heavy ball, Nesterov and Muon. Muon also runs without any."""
    speed: float = 1.0
    """Multiplies every learning rate."""
    steps: int = 900
    """The length of every run. The margin has settled at its median over the second half."""
    records: int = 12
    """How many margins are taken along a run."""
    seeds: int = 3
    """Runs of each optimizer, each from its own start."""

    def __post_init__(self) -> None:
        if min(self.speed, self.rate) <= 0 or self.seeds < 2 or not 3 <= self.records <= self.steps:
            raise ValueError("Give positive rates, two seeds or more, and from 3 to steps records.")
        if not self.powers or not self.rivals or not set(self.rivals) <= set(RIVALS):
            raise ValueError(f"Give a power, and --rivals from {', '.join(RIVALS)}.")


QUICK = {"width": 16, "examples": 100, "powers": (1.0,), "steps": 600, "records": 6, "seeds": 2}
QUICK |= {"rivals": ("descent",)}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    data = hf.runner.load_data(
        options.data, most_examples=options.examples, most_inputs=256, note=study.text
    )
    task = hf.runner.mlp_task(data, options.width, 2, activation=jnp.tanh, loss=squared_error)
    evolve = functools.partial(hf.evolve, task, key=study.key, method=hf.Simulate(options.seeds))
    start = evolve(optax.sgd(0), 0, observables={"sharpness": hf.spectra.Sharpness()})
    sharpness = float(start.runs["sharpness"].max())
    study.text(f"The largest curvature at the start, {sharpness:.3g}, sets the descents' rates.")

    def train(optimizer: optax.GradientTransformation) -> hf.task.Evolution:
        margin, stride = {"margin": hf.spectra.StabilityMargin()}, options.steps // options.records
        return evolve(optimizer, options.steps, observables=margin, stride=stride, mesh=study.mesh)

    groups = optimizers(options, sharpness)
    runs = study.stages("Training", train, groups[OTHERS] | groups[BARE] | groups[WITH_MOMENTUM])
    rows = {name: settled(name, evolution, study) for name, evolution in runs.items()}
    answer(study, options, groups, rows)

    figure, axes = hf.plot.subplots(1, 3, sharey=True)
    steps = next(iter(runs.values())).record_steps
    for axis, (title, group) in zip(axes, groups.items()):
        hf.plot.bands(steps, {name: runs[name].runs["margin"] for name in group}, level=1, ax=axis)
        axis.set(title=title, xscale="linear", xlabel="step", ylabel="stability margin")
        axis.legend(fontsize="small")
        axis.label_outer()
    # Single records lie far outside, and would flatten the rest.
    margins = np.stack([each.runs["margin"] for each in runs.values()])
    low, high = np.percentile([*margins[margins > 0], 1], [1, 99])
    axes[0].set_ylim(min(low, 1) / 2, 2 * max(high, 1))
    study.figure("margins", figure, "Medians and quartiles over seeds. The grey line is the edge.")
    caption = (
        "margin is the mean over seeds of each run's median in the second half of training, and "
        "lowest and highest span the seeds. undefined is the share of those records that are NaN."
    )
    study.table("settled", rows.values(), caption)
    study.arrays(margins=margins)


def squared_error(output: jax.Array, label: jax.Array) -> jax.Array:
    """Under the cross-entropy the curvature would vanish as the data are fitted."""
    return jnp.sum((output - jax.nn.one_hot(label, len(output))) ** 2) / 2


def optimizers(
    options: Options, sharpness: float
) -> dict[str, dict[str, optax.GradientTransformation]]:
    """By group and name. The rates start below the edge, and are large enough to reach it."""
    speed, momentum = options.speed, options.momentum
    # Each momentum has an edge of its own, as a multiple of descent's.
    rate = speed * FIRST_MARGIN * 2 / sharpness
    built_in = {
        "descent": optax.sgd(rate),
        "heavy ball": optax.sgd(HEAVY_BALL_SHARE * rate * (1 + momentum), momentum),
        "Nesterov": optax.sgd(rate * (1 + momentum) / (1 + 2 * momentum), momentum, True),
        "Adam": optax.adam(0.01 * speed),
        "SOAP": hf.optim.soap(0.003 * speed),
    }
    rivals = {name: built_in[name] for name in options.rivals}
    for name, factory in hf.runner.load_optimizers(options.optimizer).items():
        rivals[name] = factory(options.rate * speed)

    def muons(momentum: float, suffix: str) -> dict[str, optax.GradientTransformation]:
        settings = {f"Muon a={power:g}{suffix}": (1, power) for power in options.powers}
        settings[f"Muon a={options.powers[-1]:g}{suffix}, slow"] = SLOWER, options.powers[-1]
        # As arrays, the settings are arguments of one compiled program.
        return {
            name: hf.muon(
                jnp.asarray(MUON_RATE * speed / slower, float),
                jnp.asarray(power, float),
                momentum=jnp.asarray(momentum, float),
            )
            for name, (slower, power) in settings.items()
        }

    return {OTHERS: rivals, BARE: muons(0, ""), WITH_MOMENTUM: muons(momentum, ", momentum")}


def settled(name: str, evolution: hf.task.Evolution, study: hf.runner.Study) -> dict:
    """One row of the table."""
    if not evolution.status:
        study.note(f"{name}: {evolution.status.message}.")
    late = evolution.runs["margin"][:, evolution.record_steps >= evolution.steps / 2]
    medians = np.ma.median(np.ma.masked_invalid(late), axis=1).filled(np.nan)
    row = {"optimizer": name} | hf.Estimate.of(medians).columns("margin")
    row |= {"lowest": medians.min(), "highest": medians.max(), "undefined": np.isnan(late).mean()}
    return row | {"train_loss": evolution.train_loss.mean[-1]}


def answer(study: hf.runner.Study, options: Options, groups: dict, rows: dict[str, dict]) -> None:
    places: dict[str, list[str]] = {}
    for name in groups[OTHERS]:
        margin = rows[name]["margin"]
        if np.isnan(margin):
            places.setdefault("With no margin that is defined", []).append(name)
            continue
        side = "At" if abs(margin - 1) <= AT_EDGE else "Below" if margin < 1 else "Beyond"
        places.setdefault(f"{side} the edge of stability", []).append(f"{name} ({margin:.2f})")
    study.answer(" ".join(f"{place}: {', '.join(names)}." for place, names in places.items()))
    for group in (BARE, WITH_MOMENTUM):
        *margins, slow = (rows[name]["margin"] for name in groups[group])
        by_power = (f"{m:.2f} at power {power:g}" for m, power in zip(margins, options.powers))
        study.answer(
            f"{group} settles at {', '.join(by_power)}. At 1/{SLOWER} of the rate, the last is "
            f"{slow:.2f}."
        )
    study.answer(
        "The margin is that of the linearised step. Muon's step is far from linear over its own "
        "length, so for Muon a margin above 1 does not mean that training diverges."
    )
