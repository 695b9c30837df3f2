"""Does hierflow give the numbers that the field already knows?

Each check recomputes a result of other people through the public calls. The reference is either a
number that the authors gave, or their formula as we evaluated it. A row that fails stays in the
table.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

AUTHORS, FORMULA = "the authors' number", "their formula, evaluated by us"
MNIST_1D = {"linear": 0.32, "MLP": 0.68, "ConvNet": 0.94}


class Check(NamedTuple):
    name: str
    source: str
    published: float
    computed: float | np.ndarray
    tolerance: float
    reference: str = FORMULA
    method: str = "Simulate"

    @property
    def label(self) -> str:
        return f"{self.name} ({self.method})"


class Committee(eqx.Module):
    """`f(x) = readout . link(W x)`, with a fixed readout."""

    W: jax.Array
    link: Callable = jax.nn.identity
    readout: tuple[float, ...] = (1.0,)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.asarray(self.readout) @ self.link(self.W @ x)


Task = functools.partial(hf.Task, first_layer=lambda model: model.W)


def run(options: object, study: hf.runner.Study) -> None:
    known = [committee, reused_data, mixture, least_squares, power_law, real_phase_retrieval]
    parts: dict[str, Callable] = {x.__name__: x for x in (*known, random_features, sign_and_polar)}
    if importlib.util.find_spec("mnist1d"):
        for name in ["linear"] if study.quick else MNIST_1D:
            parts[name] = functools.partial(on_mnist1d, name)
    else:
        study.note("The checks on MNIST-1D are skipped. They need pip install 'hierflow[data]'.")
    # A checkpoint holds plain tuples, so that it opens without this file.
    found = study.stages("Recomputing", lambda part: list(map(tuple, part(study.key))), parts)
    report(study, [Check(*row) for rows in found.values() for row in rows])


def report(study: hf.runner.Study, checks: list[Check]) -> None:
    failed = [c for c in checks if not abs(c.computed - c.published) <= c.tolerance]
    references = list({check.name: check.reference for check in checks}.values())
    study.answer(
        f"{len(checks) - len(failed)} of {len(checks)} checks come out within their tolerance. "
        f"They test {len(references)} results: {references.count(AUTHORS)} are the authors' own "
        f"numbers, and {references.count(FORMULA)} are their formulas as we evaluated them."
    )
    for check in failed:
        study.answer(
            f"Not reproduced: {check.label}, after {check.source}, is {check.computed:.4g}, "
            f"against {check.published:.4g} ± {check.tolerance:.2g}."
        )
    caption = "Each difference from the published value, in units of its tolerance."
    gaps = {check.label: (check.computed - check.published) / check.tolerance for check in checks}
    study.figure("checks", hf.plot.deviations(gaps), caption)
    study.table("checks", [check._asdict() for check in checks], "Tolerances are absolute.")
    study.summary(failed=[check.label for check in failed])


def committee(key: jax.Array) -> list[Check]:
    """Two erf units first share the teacher's two directions, and then take one each."""

    def link(h: jax.Array) -> jax.Array:
        return jax.scipy.special.erf(h / 2**0.5)

    source = "Saad and Solla (1995)"
    model = Committee(jnp.array([[0.101, 0.1], [0.1, 0.101]]), link, (1.0, 1.0))
    task = Task(model, hf.Teacher(lambda z: link(z).sum(), k=2), hf.Gaussian(None))
    method = hf.Simulate(1, points=2**12, test_samples=2**16)
    real = hf.evolve(task, optax.sgd(1.0), 1500, key=key, method=method, stride=30)
    risk, overlap = real.test_loss.mean, real.overlap.mean
    plateau = 2 / np.pi * (np.pi / 6 - 2 * np.arcsin(1 / 4))
    return [
        Check("committee: risk on the plateau", source, plateau, risk[1], 3e-4),
        Check("committee: overlap on the plateau", source, 6**-0.5, overlap[1].mean(), 0.005),
        Check("committee: specialised overlap", source, 1.0, overlap[-1].max(1).mean(), 0.01),
    ]


def reused_data(key: jax.Array) -> list[Check]:
    """Six steps on one batch at d = 5,000, against the means of the authors' 32 simulations."""
    source = "Dandi, Troiani, Arnaboldi, Pesce, Zdeborova and Krzakala (2024)"
    model = Committee(jnp.eye(2, 5000, 2), jax.nn.relu, (0.5**0.5, -(0.5**0.5)))
    teacher = hf.Teacher(lambda z: jnp.tanh(z[0] + z[1] ** 3 - 3 * z[1]), k=2)
    task = Task(model, teacher, hf.Gaussian(15_000))
    closure, checks = hf.dmft.Closure(solves=8, kernels=False), []
    for method in (hf.Simulate(32), hf.Limit(solves=8, probes=0), closure):
        evolution = hf.evolve(task, optax.sgd(0.6), 6, key=key, method=method)
        first, second = evolution.overlap.mean[-1, 0]
        how = AUTHORS, type(method).__name__
        checks.append(Check("reused batch: overlap with z1", source, 0.2147, first, 0.005, *how))
        checks.append(Check("reused batch: overlap with z2", source, -0.1722, second, 0.007, *how))
    return checks


def mixture(key: jax.Array) -> list[Check]:
    """Ridge regression on two classes x = y mu + noise, whose variances are 0.1 and 0.5."""
    source, d = "Loureiro, Sicuro, Gerbelot, Pacco, Krzakala and Zdeborova (2021)", 600
    labels = np.array([1.0, -1.0])
    means, variances = np.outer(labels, np.ones(d)) / d**0.5, np.repeat([0.1, 0.5], d // 2)
    wrong = {"wrong": hf.task.SampleMean(lambda output, y: output * y < 0)}
    checks = []
    for ratio, error, loss in ((0.498163, 0.105415, 0.001104), (1.962653, 0.041819, 0.035327)):
        data = hf.Mixture(means, variances, samples=round(ratio * d), labels=labels)
        task = Task(Committee(jnp.zeros((1, d))), data=data)
        descent = optax.chain(optax.add_decayed_weights(0.01 / ratio), optax.sgd(0.6, 0.8))
        seeds = round(32 / ratio)  # Runs on fewer samples scatter more.
        for method in (hf.Simulate(seeds), hf.Limit(probes=0)):
            end = hf.evolve(task, descent, 90, key=key, method=method, observables=wrong, stride=90)
            found = {
                "misclassified": (error, end.observables["wrong"].mean[-1]),
                "train loss": (loss, end.train_loss.mean[-1]),
            }
            for name, (value, computed) in found.items():
                row = f"mixture: {name} at ratio {ratio:.2f}", source, value, computed, value / 20
                checks.append(Check(*row, AUTHORS, type(method).__name__))
    return checks


def least_squares(key: jax.Array) -> list[Check]:
    """Linear regression to convergence, with d = 2n, a teacher of norm 1 and noise 0.5."""
    gamma, noise = 2.0, 0.5
    teacher, data = hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(200, noise=noise)
    task = Task(Committee(jnp.zeros((1, 400))), teacher, data)

    def risk(ridge: float) -> float:
        descent = optax.chain(optax.add_decayed_weights(ridge), optax.sgd(0.2, momentum=0.6))
        real = hf.evolve(task, descent, 120, key=key, method=hf.Simulate(64), stride=120)
        return 2 * real.test_loss.mean[-1] - noise**2

    # At the best ridge, the risk is that ridge times the Marchenko-Pastur transform at -ridge.
    best = gamma * noise**2
    shift = 1 - gamma + best
    with_ridge = (np.sqrt(shift**2 + 4 * gamma * best) - shift) / (2 * gamma)
    without = 1 - 1 / gamma + noise**2 / (gamma - 1)
    hastie = "Hastie, Montanari, Rosset and Tibshirani (2022)"
    dobriban = "Dobriban and Wager (2018)"
    return [
        Check("regression: risk of the least norm", hastie, without, risk(0.0), 0.025),
        Check("regression: risk at the best ridge", dobriban, with_ridge, risk(best), 0.02),
    ]


def power_law(key: jax.Array) -> list[Check]:
    """With variances i^-b and a target of power i^-a in mode i, the loss falls as t^-((a-1)/b)."""
    a, b, modes = 2.0, 1.5, np.arange(1.0, 20_001)
    target = modes ** ((b - a) / 2)
    size = float(np.linalg.norm(target))
    teacher = hf.Teacher(lambda z: size * z[0], basis=target[None] / size)
    task = Task(Committee(jnp.zeros((1, len(modes)))), teacher, hf.Gaussian(None, False, modes**-b))
    real = hf.evolve(task, optax.sgd(0.5), 400, key=key, method=hf.Simulate(1), stride=100)
    exponent = -hf.dynamics.fit_exponent(real.record_steps[1:], real.train_loss.mean[1:])
    source = "Bordelon, Atanasov and Pehlevan (2024)"
    return [Check("power law: exponent of the loss in time", source, (a - 1) / b, exponent, 0.02)]


def real_phase_retrieval(key: jax.Array) -> list[Check]:
    """The Hessian of one untrained unit that is orthogonal to a real signal, with y = z^2."""

    def normalised(a: jax.Array, h: jax.Array, y: jax.Array) -> jax.Array:
        return (y - h * h) ** 2 / (a + y)

    def spectral(c: jax.Array, h: jax.Array, y: jax.Array) -> jax.Array:
        # Its Hessian is the matrix of a spectral method with Mondelli and Montanari's preprocessing
        # (y - 1) / (y + c). For real signals they take c = sqrt(2 ratio) - 1.
        return h * h / 2 * (y - 1) / (y + c)

    def untrained(loss: Callable, offset: float) -> hf.task.Evolution:
        teacher, model = hf.Teacher(lambda z: z[0] ** 2, k=1), Committee(jnp.eye(1, 2, 1))
        task = Task(model, teacher, hf.Gaussian(4), eqx.Partial(loss, jnp.asarray(offset)))
        return hf.evolve(task, still, 0, key=key, method=hf.Limit(probes=0))

    still, checks = optax.set_to_zero(), []
    check = functools.partial(Check, method="Hessian theory")
    source = "Bonnaire, Biroli and Cammarota (2024)"
    for a, ratio in ((0.01, 2.851), (0.1, 2.167), (1.0, 1.135)):
        found = hf.spectra.critical_ratio(untrained(normalised, a), key=key).value.mean
        checks.append(check(f"critical ratio at a = {a:g}", source, ratio, found, ratio / 50))
    found = hf.spectra.critical_ratio(untrained(spectral, 1e-3), key=key, side="right").value.mean
    source = "Mondelli and Montanari (2019)"
    checks.append(check("spectral method: threshold for real signals", source, 0.5, found, 0.01))
    found = hf.hessian_spectrum(untrained(spectral, 1.0), key=key).alignments.mean[-1]
    source = "Lu and Li (2020), with the preprocessing of Mondelli and Montanari"
    return [*checks, check("spectral method: overlap at ratio 2", source, 0.4858, found, 0.02)]


def random_features(key: jax.Array) -> list[Check]:
    """Descent until only the floor is left, and its compute-optimal exponent."""

    def descent(size: int, *settings: Any) -> hf.task.Evolution:
        task = Task(Committee(jnp.zeros((1, size))), data=hf.task.RandomFeatures(size, *settings))
        return hf.evolve(task, optax.sgd(0.1), 10**9, key=key, method=theory, stride="log")

    source, theory = "Paquette, Paquette, Xiao and Pennington (2024)", hf.dmft.Moments()
    floor = 2 * descent(500, 1.0, 0.4, 10**6, 2500).test_loss.mean[-1]
    found = hf.task.Frontier.of({2**power: descent(2**power, 0.7, 0.7) for power in range(16, 20)})
    rows = ("floor", 9.774e-5, floor, 1e-6), ("exponent", 0.643, found.loss_exponent.value, 0.015)
    return [
        Check(f"random features: {name}", source, value, float(own), slack, AUTHORS, "Moments")
        for name, value, own, slack in rows
    ]


def sign_and_polar(key: jax.Array) -> list[Check]:
    """Steps from the risk 1 to 0.04 on matrix least squares, at rates with the floor 0.01."""
    source, n, method, times = "Paquette and co-authors (2026)", 128, hf.Simulate(1), []
    model = eqx.Partial(lambda W, x: x[0] @ W @ x[1], jax.random.orthogonal(key, n) / 8)  # Risk 1.
    task = hf.Task(model, data=hf.task.Sampler(lambda key: (jax.random.normal(key, (2, n)), 0), n))
    risk = {"risk": lambda model: jnp.sum(model.args[0] ** 2) / 2}
    for optimizer in optax.sign_sgd(0.4 / (np.pi * n**3) ** 0.5), hf.muon(0.4 * 0.458 / n**1.5):
        real = hf.evolve(task, optimizer, 1800, key=key, method=method, observables=risk, stride=10)
        times.append(real.record_steps[np.argmax(real.observables["risk"].mean < 0.04)])
    return [Check("sign over polar steps", source, 0.6587, times[0] / times[1], 0.04, AUTHORS)]


def on_mnist1d(name: str, key: jax.Array) -> list[Check]:
    """The best test accuracy in 6,000 steps of Adam, as the authors report it."""

    def draw(key: jax.Array) -> Callable:
        keys = jax.random.split(key, 4)
        layers: list
        if name == "ConvNet":
            sizes = (1, 25, 5), (25, 25, 3), (25, 25, 3)
            layers = [eqx.nn.Conv1d(*x, stride=2, padding=1, key=k) for x, k in zip(sizes, keys)]
        else:
            layers = [eqx.nn.Linear(d, 100, key=k) for d, k in zip((40, 100), keys)]
        last = eqx.nn.Linear({"linear": 40, "MLP": 100, "ConvNet": 125}[name], 10, key=keys[3])
        return last if name == "linear" else eqx.Partial(network, layers, last)

    def network(layers: list, last: Callable, x: jax.Array) -> jax.Array:
        hidden = jax.nn.relu(layers[0](x if name == "MLP" else x[None]))
        for layer in layers[1:]:
            hidden = jax.nn.relu(layer(hidden)) + (hidden if name == "MLP" else 0)
        return last(hidden.ravel())

    made = importlib.import_module("mnist1d.data").make_dataset()
    data = hf.Dataset(made["x"], made["y"], test=(made["x_test"], made["y_test"]), batch_size=100)
    loss, adam = optax.softmax_cross_entropy_with_integer_labels, optax.adam(0.01)
    seeds = hf.Simulate(1 if name == "ConvNet" else 3)  # One of those takes most of a minute.
    task = hf.Task(draw(key), data=data, loss=loss, init=draw)
    right = {"right": hf.task.SampleMean(lambda output, y: output.argmax() == y)}
    real = hf.evolve(task, adam, 6000, key=key, method=seeds, observables=right, stride=250)
    best, source = real.runs["right"].max(1).mean(), "Greydanus and Kobak"
    return [Check(f"MNIST-1D: {name}", source, MNIST_1D[name], best, 0.02, AUTHORS)]
