"""The two-layer MLP of the worked example, as a gated function and again in NumPy."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special

import hierflow as hf

INPUTS, HIDDEN, CLASSES = 4, 6, 16


def logits(params, batch, tap):
    hidden = jax.nn.relu(tap("x", batch[0]) @ params["W1"].T)
    return tap("h", hidden) @ params["W2"].T


def loss(params, batch, tap):
    return optax.softmax_cross_entropy_with_integer_labels(
        logits(params, batch, tap), batch[1]
    ).mean()


def problem(seed=0, examples=1):
    """Weights, a support batch and a calibration batch. Only the last hidden unit is silent."""
    random = np.random.default_rng(seed)
    first = random.uniform(0.1, 0.6, (HIDDEN, INPUTS))
    first[-1] *= -1
    params = {"W1": first, "W2": random.normal(size=(CLASSES, HIDDEN)) / 2}
    batch = lambda: (
        random.uniform(0.2, 1, (examples, INPUTS)),
        random.integers(CLASSES, size=examples),
    )
    return jax.tree.map(jnp.asarray, params), batch(), batch()


def hidden_gates(values=0.0):
    return hf.Controller(["h"] * HIDDEN, range(HIDDEN), np.zeros(HIDDEN) + values)


def by_hand(params, support, calibration, gates):
    """The tangent (M2), both layers' velocities (M5) and (M6), and the update (M8) per unit eta."""
    first, second, scale = np.asarray(params["W1"]), np.asarray(params["W2"]), np.exp(gates)
    (x_s,), (x_c,) = support[0], calibration[0]
    h_s, h_c = np.maximum(first @ x_s, 0), np.maximum(first @ x_c, 0)
    error = scipy.special.softmax(second @ (scale * h_s)) - np.eye(CLASSES)[support[1][0]]
    both = (h_s > 0) & (h_c > 0)
    return {
        "tangent": second * scale * h_c,
        "energy": (scale * h_c) ** 2,
        "error": error,
        "W2": -np.sum(scale**2 * h_s * h_c) * error,
        "W1": -(x_s @ x_c) * second @ (scale**2 * both * (second.T @ error)),
        "update": -(x_s @ x_c) * scale * both * (second.T @ error) / np.where(h_c > 0, h_c, 1),
    }


def ridge_solve(tangent, field, metric, ridge):
    """The update and its residual, from a dense least-squares solve in float64."""
    stacked = np.vstack([tangent, np.diag(np.sqrt(ridge * np.asarray(metric, float)))])
    update = np.linalg.lstsq(stacked, np.pad(np.asarray(field, float), (0, len(metric))))[0]
    return update, np.linalg.norm(field - tangent @ update) / np.linalg.norm(field)


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever a program is lowered."""
    events = []

    def listener(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
