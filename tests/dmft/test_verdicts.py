"""Saddles: exact quadrature where the loss allows it, and a status where solves part."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.dmft.results import parted
from tests.dmft.helpers import KEY, Closure, committee, regression, three_layer


def he3(u):
    return (u**3 - 3 * u) / 6**0.5


def escape(steps):
    """The risk is `-m^3`."""
    path = [0.01]
    for _ in range(steps):
        path.append(path[-1] + 0.15 * path[-1] ** 2)
    return path


class Unit(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return he3(self.w @ x)


@pytest.mark.parametrize("own_start", [False, True])
def test_evolve_is_exact_at_the_saddle_or_says_that_it_is_not(own_start):
    model = Unit(jnp.zeros(20).at[:2].set(jnp.array([0.01, 1.0])))
    parts = model, hf.Teacher(lambda z: he3(z[0]), k=1), hf.Gaussian(None), lambda f, y: -f * y
    task = hf.Task(*parts, lambda m: m.w, init=(lambda key: model) if own_start else None)
    evolve = functools.partial(hf.evolve, task, optax.sgd(0.05), 600, key=KEY, stride=10)
    samples = 2**11 if own_start else 2**14  # That many do not help needs showing only once.
    assert evolve(method=Closure(samples, test_samples=16)).status.name == "parted"
    if not own_start:
        exact = evolve(method=Closure(None, 1, test_samples=16))
        np.testing.assert_allclose(exact.overlap.mean[:, 0, 0], escape(600)[::10], rtol=1e-9)
        assert exact.status


def parts_at(sizes):
    gram = jnp.asarray(sizes, float)[..., None, None]
    steps = np.flatnonzero(parted(0 * gram, gram))
    return steps[0] if len(steps) else None


def test_solves_have_parted_unless_they_all_diverge_together():
    nan = np.nan
    assert parts_at([[1, 1, 1.01, 1, 1], [1, 1, 1, 1, 1]]) is None
    assert parts_at([[1, 1, 2, 2, 2], [1, 1, 1, 1, 1]]) == 2
    assert parts_at([[1, 1, 9, nan, nan], [1, 1, 1, 1, 1]]) == 2
    assert parts_at([[1, 9, 99, nan, nan], [1, 9, 60, 999, nan]]) is None


def test_the_raw_link_is_flagged_once_a_few_samples_dominate():
    task = three_layer(100, hf.Gaussian(400), hf.models.he2)
    optimizer = hf.muon(0.05, clocks={"V": 0.1, "U": 0.1, "A": 3**-0.5})
    theory = hf.evolve(task, optimizer, 5, key=KEY, method=Closure(kernels=False))
    assert theory.status.name == "unreliable" and theory.status.step > 0


def test_by_default_a_closure_says_when_single_runs_stray_or_the_layer_is_wide():
    # Descent on hardly more samples than weights ends at a loss that differs from run to run.
    task, method = regression(hf.Gaussian(12), d=10), hf.dmft.Closure(2000, 2, kernels=False)
    assert (
        hf.evolve(task, optax.sgd(0.3), 12, key=KEY, method=method).status.name
        == "not_concentrated"
    )
    wide = committee(7, hf.Gaussian(10**4, reuse=False))
    assert (
        hf.evolve(wide, optax.sgd(0.1), 0, key=KEY, method=hf.Limit(2, 1, probes=0)).status.name
        == "too_wide"
    )
