"""Classifiers on a mixture, trained and diagonalised with nothing of hf.task or hf.spectra."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax.flatten_util import ravel_pytree

import hierflow as hf
from tests.spectra.dense import random_rows

CLASSES, LOSS = 3, optax.softmax_cross_entropy_with_integer_labels


class Classifier(eqx.Module):
    """A linear softmax, or with a readout a network of two layers."""

    W: jax.Array
    head: dict

    def logits(self, h, head):
        h = h + head["bias"]
        return head["readout"] @ jnp.tanh(h) if "readout" in head else h

    def __call__(self, x):
        return self.logits(self.W @ x, self.head)


def problem(layers, dimension, ratio, covariance):
    """The task and two optimizers. The start overlaps with the means, so that runs concentrate."""
    rows, random = random_rows(0, 2 * CLASSES, dimension), np.random.default_rng(1)
    width = CLASSES if layers == 1 else 2
    head = {"bias": jnp.zeros(width)}
    if layers == 2:
        head["readout"] = jnp.asarray(random.normal(size=(CLASSES, width)), float)
    model = Classifier(jnp.asarray(0.5 * rows[-width:] + 0.1 * rows[:width], float), head)
    means = np.array([[2.0], [1.6], [1.2]]) * rows[:CLASSES]
    data = hf.Mixture(means, covariance, round(ratio * dimension), weights=[0.3, 0.3, 0.4])
    optimizers = {"descent": optax.sgd(0.5), "Adam": optax.adam(0.15 * dimension**-0.5)}
    return hf.Task(model, data=data, loss=LOSS), optimizers


def draw(data, seed):
    random, covariance = np.random.default_rng(seed), np.asarray(data.covariances, float)
    values, axes = np.linalg.eigh(np.diag(covariance) if covariance.ndim == 1 else covariance)
    shares = np.asarray(data.weights, float)
    y = random.choice(CLASSES, data.samples, p=shares / shares.sum())
    noise = random.normal(size=(data.samples, len(values))) * np.maximum(values, 0) ** 0.5 @ axes.T
    return jnp.asarray(np.asarray(data.means)[y] + noise, float), jnp.asarray(y)


@eqx.filter_jit
def _step(optimizer, model, state, x, y):
    gradient = jax.grad(lambda model: LOSS(jax.vmap(model)(x), y).mean())(model)
    update, state = optimizer.update(gradient, state, model)
    return optax.apply_updates(model, update), state


@jax.jit
def _hessian(model, x, y):
    (head, unravel), width = ravel_pytree(model.head), len(model.W)
    loss = lambda both, y: LOSS(model.logits(both[:width], unravel(both[width:])), y)
    each = jax.vmap(lambda h, y: jax.hessian(loss)(jnp.append(h, head), y))(x @ model.W.T, y)
    main = jnp.block([[x.T * each[:, a, b] @ x for b in range(width)] for a in range(width)])
    cross = jnp.hstack([each[:, width:, a].T @ x for a in range(width)])
    return jnp.block([[main, cross.T], [cross, each[:, width:, width:].sum(0)]]) / len(x)


def spectra(task, optimizer, steps, seeds, fresh=False):
    """Eigenvalues and their shares along the class means, each of shape `(seeds, parameters)`."""
    found, means = [], scipy.linalg.orth(np.asarray(task.data.means).T).T
    for seed in range(seeds):
        model, data = task.model, draw(task.data, seed)
        state = optimizer.init(model)
        for _ in range(steps):
            model, state = _step(optimizer, model, state, *data)
        data = draw(task.data, seeds + seed) if fresh else data
        values, vectors = scipy.linalg.eigh(_hessian(model, *data), driver="evd")
        along = means @ vectors[: model.W.size].reshape(*model.W.shape, -1)
        found.append([values, np.sum(along**2, axis=(0, 1))])
    return np.transpose(found, (1, 0, 2))


def gaps(spectrum, values, shares):
    """The worst gap of an edge and of an outlier, as shares of the width, and of an alignment.

    Outliers beyond an edge are matched by rank, and one in a gap with the nearest eigenvalue. Each
    edge is matched with the next eigenvalue, so an outlier that was missed shows there.
    """
    values, shares, (left, right) = values.mean(0), shares.mean(0), spectrum.edges.mean
    x, width = spectrum.outliers.mean, np.ptp(values)
    ranks, nearest = np.arange(len(x)), abs(values - x[:, None]).argmin(1)
    places = np.where(x < left, ranks, np.where(x > right, ranks - len(x), nearest))
    edges = values[[np.sum(x < left), -1 - np.sum(x > right)]]
    return (
        abs(edges - [left, right]).max() / width,
        abs(values[places] - x).max(initial=0) / width,
        abs(shares[places] - spectrum.alignments.mean)[x > right].max(initial=0),
    )
