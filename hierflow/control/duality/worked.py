"""Two networks whose range residuals are known in closed form."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from ..gates.controller import Controller
from ..gates.taps import GatedFunction, Tap
from .diagnosis import diagnose_step
from .probe import Probe
from .solvers import AutoSolver
from .step import WeightStep

_HIDDEN, _CLASSES, _LABEL = 4, 12, 1


def worked_examples(seed: int = 0) -> list[dict[str, str | float]]:
    """The measured range residual beside its closed form, for three steps. It checks the test.

    In a linear map of two channels, one of them silent, the residual is `1 / sqrt(2)`. In a
    two-layer ReLU network, gates on the hidden layer absorb a step of the first layer exactly. Of
    a step of the second they miss the part of the error outside the active units' output weights.
    """
    weights = {"W": np.array([[1.0, 1.0], [0.0, 1.0]])}
    found = _residuals(_linear, weights, np.array([[1.0, 1.0], [1.0, 0.0]]), ["x"] * 2)
    random = np.random.default_rng(seed)
    inputs, second = random.uniform(0.2, 1, (2, _HIDDEN)), random.normal(size=(_CLASSES, _HIDDEN))
    first = random.uniform(0.1, 0.5, (_HIDDEN, _HIDDEN))
    first[-1] *= -1  # The inputs are positive, so the last unit is silent.
    found |= _residuals(_two_layers, {"W1": first, "W2": second}, inputs, ["h"] * _HIDDEN)
    scores, active = np.exp(second @ np.maximum(first @ inputs[0], 0)), second[:, :-1]
    error = scores / scores.sum() - np.eye(_CLASSES)[_LABEL]
    outside = error - active @ np.linalg.lstsq(active, error)[0]
    cases = {
        "W": ("linear miniature, one silent channel", 0.5**0.5),
        "W1": ("MLP, the layer before the gates", 0.0),
        "W2": ("MLP, the layer after the gates", np.linalg.norm(outside) / np.linalg.norm(error)),
    }
    return [
        {"step": label, "closed form": float(exact), "measured": found[name]}
        for name, (label, exact) in cases.items()
    ]


def _linear(weights: PyTree, x: Array, tap: Tap) -> Array:
    return weights["W"] @ tap("x", x)


def _two_layers(weights: PyTree, x: Array, tap: Tap) -> Array:
    return weights["W2"] @ tap("h", jax.nn.relu(weights["W1"] @ x))


def _loss(network: GatedFunction, weights: PyTree, x: Array, tap: Tap) -> Array:
    logits = network(weights, x, tap)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(_LABEL))


def _residuals(
    network: GatedFunction, weights: PyTree, inputs: np.ndarray, sites: list[str]
) -> dict[str, float]:
    """The residual of each layer's step, learned on the first input and seen on the second."""
    result = diagnose_step(
        jax.tree.map(jnp.asarray, weights),
        Probe(inputs[1], network),
        WeightStep(eqx.Partial(_loss, network), inputs[0], blocks="layers"),
        Controller(sites, range(len(sites))),
        solver=AutoSolver(1e-10),
    )
    return {name: float(value) for name, value in result.block_residuals.items()}
