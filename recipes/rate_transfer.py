"""Whose learning rate carries to a wider network, and does Muon's lead survive tuning each width?

SGD, Adam, Muon, SOAP and your own optimizers train a ReLU network with two hidden layers on real
images. Each is tuned at every width: as it is, and matched in function space to the narrowest.
"""

import functools
from collections.abc import Callable

import numpy as np
import optax

import hierflow as hf

DTYPE = "float32"
MUON = "Muon"
PLAIN, MATCHED = "as it is", "matched"

# Each keeps its usual scale. Those of Aids.adam and Aids.muon already allow for the width.
RULES: dict[str, Callable] = {
    "SGD": functools.partial(optax.sgd, momentum=0.9),
    "Adam": optax.adam,
    MUON: functools.partial(hf.muon, momentum=0.9),
    "SOAP": functools.partial(hf.optim.soap, momentum=0.9),
}

# The search starts near these rates, and goes on from there in factors of two.
FIRST_RATES, USUAL_FIRST_RATE = {"SGD": 0.4}, 0.02

Transfers = dict[str, dict[str, hf.dynamics.Transfer]]
"""By kind, plain or matched, then by optimizer."""


class Options(hf.runner.DataOptions, hf.runner.OptimizerOptions):
    widths: tuple[int, ...] = (16, 64, 256)
    """Of both hidden layers. Rates are carried from the narrowest."""
    steps: int = 40
    """The length of every run."""
    batch: int = 64
    """The size of each minibatch."""
    seeds: int = 8
    """Paired runs at each rate."""


QUICK = {"widths": (8, 32), "steps": 15, "seeds": 4}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    data = hf.runner.load_data(
        options.data, batch_size=options.batch, most_examples=5000, most_inputs=256, note=study.note
    )
    task_of = functools.cache(lambda width: hf.runner.mlp_task(data, width, depth=2))
    own = hf.runner.load_optimizers(options.optimizer)
    aids = hf.dynamics.Aids(decay_steps=options.steps, vectors=optax.adam(0.01))
    optimizers = {name: aids.own(rule) for name, rule in (RULES | own).items()}

    def tuning(name: str) -> hf.task.Tuning:
        return hf.task.Tuning(
            options.steps,
            FIRST_RATES.get(name, USUAL_FIRST_RATE) * np.array([0.5, 1]),
            key=study.key,
            method=hf.Simulate(options.seeds),
            extend=12,
            stride=options.steps,
            mesh=study.mesh,
        )

    narrowest = task_of(min(options.widths))
    tuning(MUON).check(narrowest, {name: optimizers[name] for name in own})
    found: Transfers = {PLAIN: {}, MATCHED: {}}
    for name, factory in study.progress(list(optimizers.items()), "Tuning at every width"):
        search = functools.partial(tuning(name).over_sizes, task_of, factory, options.widths)
        found[PLAIN][name] = study.stage(name, search)
        try:
            matched = functools.partial(search, match=True)
            found[MATCHED][name] = study.stage(f"{name}, matched", matched)
        except ValueError as error:  # Some optimizers, such as SAM, cannot be matched.
            if name not in own:
                raise
            study.note(f"{name} is not matched: {error}")
    report(study, found)


def report(study: hf.runner.Study, found: Transfers) -> None:
    widths = found[PLAIN][MUON].sizes
    for kind, transfers in found.items():
        parts = [f"{name} {how_it_carries(each)}" for name, each in transfers.items()]
        study.answer(
            f"The best rate of each optimizer, {kind}, from width {widths[0]} to {widths[-1]}: "
            f"{'; '.join(parts)}."
        )

    pairs, leads = [(MUON, name) for name in found[PLAIN] if name != MUON], []
    for i, width in enumerate(widths):
        panel = hf.dynamics.Panel({name: each.sweeps[i] for name, each in found[PLAIN].items()})
        leads += [{"width": width} | row for row in panel.risks(pairs)]
    parts = [f"{name}: {verdicts_by_width(leads, name)}" for _, name in pairs]
    study.answer(f"Tuned at each width, Muon's test loss against that of {'; '.join(parts)}.")
    study.answer(
        f"Brackets are 95% intervals over {panel.first.seeds} paired seeds. These are runs of "
        f"{panel.first.record_steps[-1]} steps on one data set and one split."
    )

    columns = len(found[PLAIN])
    figure, axes = hf.plot.subplots(2, columns, sharey=True, squeeze=False, figsize=(11, 5.4))
    for row, (kind, transfers) in zip(axes, found.items()):
        titled = {f"{name}, {kind}": each for name, each in transfers.items()}
        hf.plot.transfer(titled, size="width", ax=row[: len(titled)])
    hf.plot.legend(figure)
    caption = "Rings mark the best rates, with 95% intervals. Where they line up, the rate carries."
    study.figure("transfer", figure, caption)

    cases = [(kind, *named) for kind, transfers in found.items() for named in transfers.items()]
    rows = [{"optimizer": name, "kind": kind, "exponent": x.exponent} for kind, name, x in cases]
    study.table("exponents", rows, "The best rate's power of the width.")
    rows = [
        {"optimizer": name, "kind": kind, "width": width}
        | {"best rate": rate, "test loss": sweep.risk, "given up": lost}
        for kind, name, each in cases
        for width, rate, sweep, lost in zip(widths, each.rates, each.sweeps, each.given_up)
    ]
    study.table("rates", rows, "The tuned test loss, and what the narrowest one's rate adds to it.")
    study.table("leads", leads, "Median test losses, each optimizer as it is and tuned by width.")


def how_it_carries(transfer: hf.dynamics.Transfer) -> str:
    if not transfer.status:
        return f"gets no verdict ({transfer.status.name})"
    movement = {-1: "falls", 0: "shows no trend", 1: "rises"}[transfer.exponent.side()]
    lost = transfer.given_up[-1]
    cost = f"costs {lost.value:.2g} in test loss" if lost.side() > 0 else "has no clear cost"
    return f"{movement} (power {transfer.exponent:.2f}), and carrying it {cost}"


def verdicts_by_width(leads: list[dict], baseline: str) -> str:
    """Such as "lower at 16, 64 and unresolved at 256"."""
    widths: dict[str, list[str]] = {}
    for row in leads:
        if row["against"] == baseline:
            widths.setdefault(row["verdict"], []).append(str(row["width"]))
    return " and ".join(f"{verdict} at {', '.join(at)}" for verdict, at in widths.items())
