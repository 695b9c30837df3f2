"""The tasks that the tests and benchmarks share, and the criteria of agreement."""

import functools
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import hierflow as hf

STATE = json.loads((Path(__file__).parents[1] / "data" / "hermite_k3.json").read_text())
KEY = jax.random.key(0)
CURVES = ("train_loss", "test_loss", "overlap", "gram")
START = np.array([[0.2, -0.1, 0.6, 0.1], [0.1, 0.3, -0.2, 0.5]])
# Most tests bring a simulation of their own, and need no probes.
Closure = functools.partial(hf.dmft.Closure, probes=0)


class Committee(eqx.Module):
    """Two smooth units against two teacher directions: the cheapest loss with some structure."""

    W: jax.Array
    readout: jax.Array

    def __call__(self, x):
        return self.readout @ jnp.tanh(self.W @ x)


def label(z):
    return jnp.tanh(z[0]) + 0.5 * jnp.tanh(2 * z[1])


def first(z):
    return z[0]


def committee(d, data, start=START, teacher=None, dtype=float, **options):
    W = jnp.asarray(np.pad(start, ((0, 0), (0, d - start.shape[1]))), dtype)
    model = Committee(W, jnp.array([1.0, 0.7], dtype))
    teacher = teacher or hf.Teacher(label, k=2)
    return hf.Task(model, teacher, data, first_layer=lambda m: m.W, **options)


def regression(data, d=50, start=(0.3, 0.4), **options):
    """Linear regression, for which every curve and kernel has a closed form."""
    model = eqx.nn.Linear(d, "scalar", use_bias=False, key=KEY)
    weight = jnp.pad(jnp.array([start]), ((0, 0), (0, d - 2)))
    model = eqx.tree_at(lambda m: m.weight, model, weight)
    return hf.Task(model, hf.Teacher(first, k=1), data, **options)


def muon_on_rows(rate, power, d, dtype=float, **options):
    """Rows of `W` take steps of length `rate`, and the readout rests. Arrays share one program."""
    rate, power = jnp.asarray(rate / d**0.5, dtype), jnp.asarray(power, dtype)
    return hf.muon(rate, power, clocks={"readout": 0.0}, **options)


class _Descent(eqx.Module):
    rate: jax.Array
    momentum: jax.Array
    decay: jax.Array

    def optimizer(self):
        decay = optax.add_decayed_weights(self.decay)
        return optax.chain(optax.trace(self.momentum), decay, optax.scale(-self.rate))

    def init(self, params):
        return self.optimizer().init(params)

    def update(self, gradient, state, params):
        return self.optimizer().update(gradient, state, params)


def descent(rate, momentum=0.0, decay=0.0):
    """Heavy-ball descent whose numbers are leaves, so that all settings share one program."""
    rule = _Descent(*(jnp.asarray(float(number)) for number in (rate, momentum, decay)))
    return optax.GradientTransformation(rule.init, rule.update)


def models(link=hf.models.saturating, dtype=np.float64):
    """The stored teacher, and half the stored student with rows of norm 0.3 added outside."""
    teacher = {name: np.array(value, dtype) for name, value in STATE["teacher"].items()}
    student = {name: np.array(value, dtype) / 2 for name, value in STATE["student"].items()}
    outside = 0.3 * np.eye(5, dtype=dtype)
    student["V"] = np.hstack([student["V"], outside[:3]])
    student["U"] = np.hstack([student["U"], outside[3:]])
    return hf.ThreeLayer(**student, links=link), hf.ThreeLayer(**teacher, links=link)


def three_layer(d, data, link=hf.models.saturating, dtype=np.float64):
    student, teacher = models(link, dtype)
    student = hf.ThreeLayer.from_parts(np.pad(student.W, ((0, 0), (0, d - 8))), student.head)
    return hf.Task(student, teacher, data)


def misfit(first, second, errors=4, share=0.01):
    """The worst gap of any curve, over some combined errors plus a share of the curve's range."""
    worst = 0.0
    for name in CURVES:
        a, b = getattr(first, name), getattr(second, name)
        allowed = errors * np.hypot(a.error, b.error) + share * np.ptp(b.mean, axis=0).max()
        worst = max(worst, np.max(np.abs(a.mean - b.mean) / allowed))
    return worst


def assert_within_errors(value, error, expected, slack, expected_error=0.0):
    """Every entry is within four combined standard errors plus `slack`."""
    excess = np.abs(np.asarray(value) - expected) - 4 * np.hypot(error, expected_error)
    assert np.all(excess <= slack), f"off by {np.max(excess):.3g} beyond four errors"
