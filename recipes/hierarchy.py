"""Is the hierarchy genuine: do the high Hermite sectors depend on the low ones?

For SGD, Adam and Muon, each tuned, three controls: order 2 removed from the loss, a flat teacher
with the same energies, and a shallow student with as many parameters. Plain gradient flow then
shows why order 2 comes first, in the spectra of the Schur complements.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

ORDERS, HIGH_ORDERS = (2, 3, 4), (3, 4)
PLAIN, DROPPED, FLAT, SHALLOW = "unchanged", "order 2 dropped", "flat teacher", "shallow student"

Controls = dict[tuple[str, str], dict[str, hf.dynamics.Sweep]]
"""By what is counted and by optimizer, then by case."""


class Options(hf.runner.TeacherOptions):
    coupling: float = 2.0
    """Multiplies A in the built-in teacher."""
    width: int = 5
    """The width of both hidden layers."""
    dimension: int = 40
    """The input dimension of the tuned runs. The flows have the teacher's own."""
    duration: float = 200.0
    """The length of the flows."""
    seeds: int = 12
    """Paired runs of each kind."""
    steps: int = 800
    """The length of the tuned runs."""
    batch: int = 160
    """The size of each fresh batch, in the tuned runs that count samples."""
    extend: int = 4
    """While the best rate lies at an end of those tried, up to this many more are tried."""


QUICK = {"dimension": 12, "duration": 40.0, "seeds": 4, "steps": 300, "extend": 1}


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    teacher = options.load_teacher()
    risk = hf.PopulationRisk(teacher)
    if not np.isfinite(hf.dynamics.SectorCrossings(risk).thresholds)[2:].all():
        raise ValueError("This study needs a teacher with energy at each of orders 2, 3 and 4.")
    report_controls(study, options, controls(options, teacher, study))
    paths = study.stage("flows", lambda: flows(options, risk, study.key))
    report_flows(study, paths, np.asarray(risk.teacher_energy))


def controls(options: Options, teacher: hf.Teacher, study: hf.runner.Study) -> Controls:
    """Steps on the exact risk count time, and steps on fresh batches count samples."""
    d, width = options.dimension, options.width
    deep = functools.partial(hf.ThreeLayer.init, dimension=d, widths=(width, width), row_norm=0.3)
    # A shallow unit has d + 4 parameters, so this many match the deep student's count.
    units = round(width * (2 * d + width + 4) / (d + 4))
    shallow = functools.partial(hf.hermite.Shallow.init, dimension=d, width=units)
    table, flat = hf.hermite.table_of(teacher), hf.hermite.flat_teacher(teacher)

    def task(init: Callable, target: Any, samples: int | None, **more: Any) -> hf.Task:
        data, model = hf.Gaussian(samples, reuse=False), jax.jit(init)(study.key)
        return hf.Task(model, target, data, init=init, random_frame=True, **more)

    tasks = {
        ("time", PLAIN): task(deep, table, None, sector_weights=[1, 1, 1, 1, 1]),
        ("time", DROPPED): task(deep, table, None, sector_weights=[1, 1, 0, 1, 1]),
        ("time", FLAT): task(deep, flat, None, sector_weights=[1, 1, 1, 1, 1]),
        ("samples", PLAIN): task(deep, table, options.batch),
        ("samples", FLAT): task(deep, flat, options.batch),
        ("samples", SHALLOW): task(shallow, table, options.batch, first_layer=lambda m: m.W),
    }
    # Rates are tuned for orders 3 and 4 alone, in every case alike.
    levels = hf.dynamics.SectorCrossings(hf.PopulationRisk(table)).thresholds.at[:3].set(-np.inf)
    aids = hf.dynamics.Aids(decay_steps=options.steps, vectors=optax.adam(0.01))
    optimizers = aids.standard({"Muon": 0})
    found: Controls = {}
    for (counting, case), each in study.progress(list(tasks.items()), "Controls"):
        tune = hf.task.Tuning(
            options.steps,
            (0.01, 0.03, 0.09),
            levels,
            key=study.key,
            method=hf.Simulate(options.seeds, test_samples=64),
            errors=hf.hermite.Shallow.sector_errors if case == SHALLOW else "sector_errors",
            extend=options.extend,
            stride=max(1, options.steps // 100),
            mesh=study.mesh,
        )
        sweeps = study.stages(f"{counting}, {case}", functools.partial(tune, each), optimizers)
        for name, sweep in sweeps.items():
            found.setdefault((counting, name), {})[case] = sweep
    return found


def effect(control: hf.dynamics.Sweep, plain: hf.dynamics.Sweep, order: int) -> str:
    """Never learning is the very effect in question, so only the unchanged runs must finish."""
    contrast = control.against(plain)
    if 2 * plain.learned[order] <= plain.seeds or not contrast.status:
        return "no verdict"
    return {-1: "hastened", 0: "unresolved", 1: "delayed"}[contrast.delay.at(order).side()]


def report_controls(study: hf.runner.Study, options: Options, found: Controls) -> None:
    rows: list[dict] = [
        {"counting": counting, "optimizer": name, "case": case, "order": r, "rate": sweep.rate}
        | {"at edge": sweep.at_edge, "learned": sweep.learned[r], "diverged": sweep.diverged.sum()}
        | {"step": sweep.time.at(r), "delay": sweep.against(cases[PLAIN]).delay.at(r)}
        | {"effect": "" if case == PLAIN else effect(sweep, cases[PLAIN], r)}
        for (counting, name), cases in found.items()
        for case, sweep in cases.items()
        for r in HIGH_ORDERS
    ]

    def delayed(counting: str, case: str) -> list[str]:
        wanted = {"counting": counting, "case": case, "effect": "delayed"}
        return list(dict.fromkeys(r["optimizer"] for r in rows if wanted.items() <= r.items()))

    in_time, in_samples = delayed("time", DROPPED), delayed("samples", FLAT)
    study.summary(depend_in_time=in_time, depend_in_samples=in_samples)
    by_time, by_samples = (", ".join(x) or "none of the optimizers" for x in (in_time, in_samples))
    study.answer(
        f"A high sector is shown to depend on the low ones in time for {by_time}, and in samples "
        f"for {by_samples}. The first means a delay when order 2 leaves the loss, and the second a "
        f"delay under a flat teacher, at the 95% level over {options.seeds} paired seeds."
    )
    if undecided := sum(row["effect"] == "no verdict" for row in rows):
        study.answer(f"{undecided} controls get no verdict, as runs diverged or did not learn.")
    if any(row["at edge"] for row in rows):
        study.note("Some best rates lie at the edge of those tried; see controls.csv and --extend.")

    study.heading(f"Tuned optimizers at d = {options.dimension}")
    figure, axes = hf.plot.subplots(2, 3, sharex=True, sharey=True)
    for axis, ((counting, name), cases) in zip(axes.flat, found.items()):
        # Every panel names all four cases, so that each keeps its colour.
        curves = dict.fromkeys((PLAIN, DROPPED, FLAT, SHALLOW))
        curves |= {case: each.errors[..., 4] / each.thresholds[4] for case, each in cases.items()}
        hf.plot.bands(cases[PLAIN].record_steps, curves, ax=axis, level=1)
        axis.set(title=f"{name}, {'exact risk' if counting == 'time' else 'fresh batches'}")
        axis.set(ylim=(0.03, 40), xlabel="step", ylabel="error of order 4 / threshold")
        axis.label_outer()
    hf.plot.legend(figure)
    caption = "Medians and quartiles over paired seeds, each at its own best rate."
    study.figure("controls", figure, caption)
    caption = "Steps from which a sector stays learned. Intervals include the choice of rates."
    study.table("controls", rows, caption)


def flows(options: Options, risk: hf.PopulationRisk, key: jax.Array) -> dict[str, np.ndarray]:
    """Gradient flow from each seed, with its sector errors and its Schur spectra."""
    teacher, widths = risk.teacher, (options.width, options.width)
    times = np.append(0, np.geomspace(options.duration / 1000, options.duration, 60))

    def schur(model: hf.ThreeLayer) -> dict:
        return {f"S{r}": jnp.linalg.eigvalsh(S) for r, S in risk.schur_complements(model).items()}

    def one_seed(key: jax.Array) -> hf.dynamics.Trajectory:
        model = hf.ThreeLayer.init(key, teacher.dimension, widths, row_norm=0.1 * teacher.k**0.5)
        observables = {"errors": risk.sector_errors, "schur": schur}
        return hf.dynamics.flow(model, risk, times, observables=observables)

    paths = jax.lax.map(one_seed, jax.random.split(key, options.seeds))
    curves = paths.records["schur"] | {name: paths.records[name] for name in ("loss", "errors")}
    return curves | {"times": times, "crossings": paths.crossing_times, "ok": paths.status.ok}


def report_flows(study: hf.runner.Study, paths: dict[str, np.ndarray], energy: np.ndarray) -> None:
    two, three, four = paths["crossings"][:, ORDERS].T
    first, ordered = (two < np.minimum(three, four)).sum(), ((two < three) & (three < four)).sum()
    study.summary(order_two_first=first, in_order=ordered)
    study.arrays(**{f"flow_{name}": array for name, array in paths.items()})
    study.answer(
        f"Under gradient flow order 2 is crossed first in {first} of {len(two)} runs, and the full "
        f"order 2, 3, 4 holds in {ordered}."
    )
    if not paths["ok"].all():
        study.note(f"{(~paths['ok']).sum()} flows stopped early; see flow_ok in arrays.npz.")

    study.heading("Along gradient flow")
    figure, axes = hf.plot.subplots(1, 2)
    views = {
        "error / energy": {f"order {r}": paths["errors"][..., r] / energy[r] for r in ORDERS},
        "largest eigenvalue of $S_r$": {f"order {r}": paths[f"S{r}"][..., -1] for r in ORDERS},
    }
    for axis, (label, curves) in zip(axes, views.items()):
        hf.plot.bands(paths["times"], curves, ax=axis)
        axis.set(xlabel="time", ylabel=label, ylim=(1e-5, None))
    hf.plot.legend(figure)
    caption = (
        "Medians and quartiles over seeds. The Schur complement S_r says how freely order r can "
        "move while lower orders stay fixed."
    )
    evidence = {"values at each state": hf.Evidence.EXACT, "paths": hf.Evidence.MEASUREMENT}
    study.figure("flow", figure, caption, evidence=evidence)
