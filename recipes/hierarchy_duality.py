"""Which Hermite sectors of a gradient step, and of a Muon step, can gates imitate during training?

Gates sit on `q` and `s` of the three-layer model. The observable is `sqrt(g!) c_g`, so distance
between observables is distance in L2 of the Gaussian. Five Gauss-Hermite nodes an axis make the
risk, the observable and the activation metric exact.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

COORDINATES, ORDERS = 3, range(5)
COLUMNS = ["loss", "range_residual", "random_field_residual"]
COLUMNS += [f"{kind}_{order}" for kind in ("residual", "field_share") for order in ORDERS]


class Options(hf.runner.Options):
    steps: int = 4000
    """Training steps on the exact risk."""
    checkpoints: int = 10
    """Times at which a step is tested, spaced geometrically."""
    seeds: int = 16
    """Students."""
    first_width: int = 6
    """Units of q."""
    second_width: int = 4
    """Units of s."""
    coupling: float = 2.0
    """Scales the teacher's matrix A."""
    learning_rate: float = 0.01
    """The rate of gradient descent."""
    matrix_rate: float = 0.003
    """Muon's rate on matrices."""
    vector_rate: float = 0.02
    """Muon's rate on vectors."""
    power: float = 0.0
    """Muon's spectral power."""
    eta: float = 0.01
    """The tested step, as a share of the optimizer's own."""
    epsilon: float = 0.1
    """The largest residual that counts as dual."""
    ridge: float = 1e-10
    """The absolute ridge. It is small because a young student's gates are nearly collinear."""


OPTION_RANGES = {"steps": (1, 10**7), "checkpoints": (2, 1000), "seeds": (1, 1000)}
OPTION_RANGES |= {"first_width": (1, 256), "second_width": (1, 256)}
QUICK = {"steps": 400, "checkpoints": 3, "seeds": 3}


def quadrature(teacher: hf.ThreeLayer) -> dict:
    """Nodes, weights, the teacher's values, and the orthonormal polynomials at the nodes."""
    nodes, weights = map(np.asarray, hf.hermite.gauss_hermite(COORDINATES, 5))
    basis = hf.hermite.basis(COORDINATES)
    by_axis = np.polynomial.hermite_e.hermevander(nodes, 4)
    polynomials = by_axis[:, np.arange(COORDINATES), basis.indices].prod(-1) / basis.factorials**0.5
    arrays = {"nodes": nodes, "weights": weights, "polynomials": polynomials}
    batch = {name: jnp.asarray(array, teacher.V.dtype) for name, array in arrays.items()}
    return batch | {"targets": jax.jit(lambda z: jax.vmap(teacher)(z))(batch["nodes"])}


def on_nodes(model: hf.ThreeLayer, batch: dict, tap: Callable) -> jax.Array:
    """The gated outputs. Each node's weight, as its mask, makes the metric a Gaussian mean."""

    def at_node(node: jax.Array, weight: jax.Array) -> jax.Array:
        return model(node, functools.partial(tap, mask=weight))

    return jax.vmap(at_node)(batch["nodes"], batch["weights"])


def risk(model: hf.ThreeLayer, batch: dict, tap: Callable) -> jax.Array:
    return batch["weights"] @ (on_nodes(model, batch, tap) - batch["targets"]) ** 2 / 2


def coefficients(model: hf.ThreeLayer, batch: dict, tap: Callable) -> jax.Array:
    return (batch["weights"] * on_nodes(model, batch, tap)) @ batch["polynomials"]


def run(options: Options, study: hf.runner.Study) -> None:
    study.evidence = hf.Evidence.MEASUREMENT
    thresholds = hf.control.Thresholds(epsilon=options.epsilon)
    teacher = hf.models.hierarchy_teacher(options.coupling)
    batch, widths = quadrature(teacher), (options.first_width, options.second_width)
    draw = jax.jit(jax.vmap(lambda key: hf.ThreeLayer.init(key, COORDINATES, widths)))
    students = draw(jax.random.split(study.key, options.seeds))
    sites = ["q"] * widths[0] + ["s"] * widths[1]
    gates = hf.Controller(sites, [*range(widths[0]), *range(widths[1])])
    probe, orders = hf.control.Probe(batch, coefficients), hf.hermite.basis(COORDINATES).orders
    vectors = optax.sgd(options.vector_rate)
    optimizers = {
        "gradient descent": optax.sgd(options.learning_rate),
        "Muon": hf.muon(options.matrix_rate, options.power, vector_optimizer=vectors),
    }

    def follow(name: str) -> list[dict]:
        """Train with one optimizer, and test its own next step at each checkpoint."""
        runs = hf.train_ensemble(
            students,
            hf.PopulationRisk(teacher),
            optimizers[name],
            steps=options.steps,
            observables={"model": lambda model: model},
            stride=max(1, options.steps // 400),
            mesh=study.mesh,
        )
        records, times = jax.device_get((runs.records, runs.record_steps))
        later = np.geomspace(len(times) - 1, max(1, len(times) // 200), options.checkpoints - 1)
        rows = []
        for seed in np.flatnonzero(np.asarray(runs.status.ok)).tolist():
            for record in np.unique([0, *later.round().astype(int)]):
                model = jax.tree.map(lambda x, at=(seed, record): x[at], records["model"])
                result = hf.control.diagnose_step(
                    jax.device_put(model),
                    probe,
                    hf.control.WeightStep(risk, batch, optimizers[name], eta=options.eta),
                    gates,
                    solver=hf.control.AutoSolver(options.ridge),
                    thresholds=thresholds,
                    key=jax.random.fold_in(study.key, seed),
                )
                labels = {"optimizer": name, "seed": seed, "step": int(times[record])}
                rows.append(labels | result.by_group(orders) | result.summary())
        return rows

    report(options, study, study.stages("Following", follow, list(optimizers)))


def report(options: Options, study: hf.runner.Study, results: dict[str, list[dict]]) -> None:
    tables: dict[str, list[dict]] = {}
    for name, rows in results.items():
        if not rows:
            raise RuntimeError(f"Every run of {name} diverged; lower its rate.")
        if lost := options.seeds - len({row["seed"] for row in rows}):
            study.note(f"{lost} of {options.seeds} runs of {name} diverged and are left out.")
        table = tables[name] = []
        for step in sorted({row["step"] for row in rows}):
            here = [row for row in rows if row["step"] == step]
            medians = hf.control.summarise(here, COLUMNS, quartiles=True)
            table.append({"optimizer": name, "step": step} | medians)
        start, end = table[0], table[-1]
        imitated = [r for r in ORDERS if start[f"residual_{r}"] <= options.epsilon]
        study.answer(
            f"Under {name}, gates miss {start['range_residual']:.2g} of the first step and "
            f"{end['range_residual']:.2g} of step {end['step']}. The orders that they imitate at "
            f"the start: {', '.join(map(str, imitated)) or 'none'}."
        )
    first = next(iter(results.values()))[0]
    study.answer(
        f"Medians over {options.seeds} seeds, for one teacher, with {first['gates']} gates "
        f"on {first['dimension']} coefficients and epsilon = {options.epsilon:g}. A random field "
        f"leaves about {max(0, 1 - first['gates'] / first['dimension']) ** 0.5:.2f}."
    )
    study.text(
        "One solve fits all orders at once. An order's residual is its part of the remainder over "
        "its part of the field, so it exceeds 1 when the gates disturb a small order to serve a "
        "large one. Each optimizer is tested on its own trajectory, so the two differ in state as "
        "well as in step. Muon's step keeps its size near a minimum, so its late field includes "
        "the overshoot. The support and the calibration are both the whole Gaussian population."
    )
    figure = hf.plot.sector_residuals(tables, options.epsilon)
    study.figure("sectors", figure, "Medians and quartiles over seeds.")
    lines = [line for table in tables.values() for line in table]
    hidden = ("_low", "_high", *(f"share_{r}" for r in ORDERS))
    shown = [{key: line[key] for key in line if not key.endswith(hidden)} for line in lines]
    study.table("sectors", shown, "Medians over seeds.")
    study.table("diagnoses", sum(results.values(), []), report=False)
    study.summary(sectors=lines)
