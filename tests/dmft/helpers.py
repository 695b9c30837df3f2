"""The three-layer problem that the tests and benchmarks share, and the agreement criterion."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hierflow as hf

STATE = json.loads((Path(__file__).parents[1] / "data" / "hermite_k3.json").read_text())
CURVES = ("overlap", "train_loss", "test_loss")


class Either(hf.dmft.AbstractRule):
    """Muon or gradient descent by a leaf, so that one compiled program serves both."""

    muon: hf.dmft.Muon
    plain: jax.Array

    def __call__(self, gram, state, step):
        return jnp.where(
            self.plain, jnp.eye(len(gram), dtype=gram.dtype), self.muon(gram, state, step)[0]
        ), None


def models(link=hf.models.saturating, dtype=np.float64):
    """The stored teacher, and half the stored student with rows of norm 0.3 added outside."""
    teacher = {name: np.array(value, dtype) for name, value in STATE["teacher"].items()}
    student = {name: np.array(value, dtype) / 2 for name, value in STATE["student"].items()}
    outside = 0.3 * np.eye(5, dtype=dtype)
    student["V"] = np.hstack([student["V"], outside[:3]])
    student["U"] = np.hstack([student["U"], outside[3:]])
    return hf.ThreeLayer(**student, links=link), hf.ThreeLayer(**teacher, links=link)


def agreement(theory, direct, name, steps, each_entry=False):
    """The worst gap over its allowance, and the worst combined error over the curve's range.

    The allowance is three combined standard errors plus 2% of the range. The range of the overlap
    matrix is that of the entry that moves most, unless `each_entry` asks for every entry's own.
    """
    predicted, measured = (np.asarray(getattr(each, name)) for each in (theory, direct))
    error = np.hypot(*(np.asarray(getattr(each, f"{name}_error")) for each in (theory, direct)))
    span = np.ptp(measured, axis=0)
    span, steps = span if each_entry else span.max(), list(steps)
    allowance = 3 * error + 0.02 * span
    return (np.abs(predicted - measured) / allowance)[steps].max(), (error / span)[steps].max()


def assert_within_errors(value, error, expected, slack, expected_error=0.0):
    """Every entry is within four combined standard errors plus `slack`."""
    excess = np.abs(np.asarray(value) - expected) - 4 * np.hypot(error, expected_error)
    assert np.all(excess <= slack), f"off by {np.max(excess):.3g} beyond four errors"


def either(power):
    """Muon of this power, or gradient descent for `None`."""
    return Either(hf.dmft.Muon(float(power or 0)), jnp.asarray(power is None))


def committee(head, h, z):
    """Two smooth units against two teacher directions: the cheapest loss with some structure."""
    miss = jnp.tanh(h[0]) + 0.7 * jnp.tanh(h[1]) - jnp.tanh(z[0]) - 0.5 * jnp.tanh(2 * z[1])
    return miss**2 / 2


START = {"overlap": [[0.2, -0.1], [0.1, 0.3]], "gram": [[0.8, 0.1], [0.1, 0.6]]}


def linear(head, h, z, noise=0.0):
    """Linear regression, for which every curve and kernel has a closed form."""
    return (h[0] - z[0] - noise) ** 2 / 2
