"""Shampoo and SOAP against their papers' algorithms in plain NumPy."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hierflow as hf
from hierflow.optim import kronecker, shampoo, soap

both = pytest.mark.parametrize("make", [shampoo, soap])
GRADIENTS = np.random.default_rng(0).standard_normal((8, 4, 5))


@eqx.filter_jit
def updates(optimizer, gradients):
    weights = jax.tree.map(lambda leaf: jnp.ones_like(leaf[0]), gradients)

    def advance(state, gradient):
        update, state = optimizer.update(gradient, state, weights)
        return state, update

    return jax.lax.scan(advance, optimizer.init(weights), gradients)[1]


def plain(name, gradients, b1, b2, every, right_side=True, graft=True):
    """The directions, without rate or sign."""

    def root(factor):
        values, vectors = np.linalg.eigh(factor)
        power = -1 / 4 if right_side else -1 / 2
        return vectors * np.maximum(values, 1e-6 * values[-1]) ** power @ vectors.T

    M = V = L = R = 0
    for t, G in enumerate(gradients, 1):
        M = b1 * M + (1 - b1) * G
        L, R = b2 * L + (1 - b2) * G @ G.T, b2 * R + (1 - b2) * G.T @ G
        mean, weight = M / (1 - b1**t), 1 - b2**t
        if (t - 1) % every == 0:
            function = root if name == "shampoo" else lambda factor: np.linalg.eigh(factor)[1]
            left = function(L / weight)
            right = function(R / weight) if right_side else np.eye(G.shape[1])
        if name == "soap":
            V = b2 * V + (1 - b2) * (left.T @ G @ right) ** 2
            yield left @ (left.T @ mean @ right / (np.sqrt(V / weight) + 1e-8)) @ right.T
        else:
            V, step = b2 * V + (1 - b2) * G**2, left @ mean @ right
            adam = mean / (np.sqrt(V / weight) + 1e-8)
            yield step * np.linalg.norm(adam) / np.linalg.norm(step) if graft else step


@both
@pytest.mark.parametrize("max_side", [5, 4])
def test_steps_are_those_of_the_papers(make, max_side):
    schedule = optax.linear_schedule(0.5, 0.25, 8)
    options = {"momentum": 0.8, "b2": 0.9, "refresh_every": 3, "max_side": max_side}
    tree = {"wide": GRADIENTS, "tall": GRADIENTS.mT, "bias": GRADIENTS[:, 0]}
    found = updates(make(schedule, weight_decay=0.1, **options), tree)
    rates = np.linspace(0.5, 0.25, 9)[:-1, None, None]
    directions = np.array(list(plain(make.__name__, GRADIENTS, 0.8, 0.9, 3, max_side == 5)))
    np.testing.assert_allclose(found["wide"], -rates * (directions + 0.1), atol=1e-6)
    np.testing.assert_allclose(found["tall"], found["wide"].mT, atol=1e-6)
    muon = updates(hf.muon(schedule, momentum=0.8), {"bias": GRADIENTS[:, 0]})
    np.testing.assert_allclose(found["bias"], muon["bias"], atol=1e-12)


def test_without_averages_or_grafting_shampoo_gives_the_polar_factor():
    found = updates(shampoo(1.0, momentum=0.0, b2=0.0, graft=False, refresh_every=1), GRADIENTS)
    left, _, right = np.linalg.svd(GRADIENTS, full_matrices=False)
    np.testing.assert_allclose(found, -left @ right, atol=1e-9)


@both
@pytest.mark.parametrize(("dtype", "leak"), [(jnp.float32, 1e-3), (jnp.bfloat16, 0.3)])
def test_zero_gradients_rest_and_low_rank_ones_stay_low_rank(make, dtype, leak):
    rng = np.random.default_rng(1)
    left, right = rng.standard_normal((12, 2)), rng.standard_normal((2, 20))
    low = left @ rng.standard_normal((6, 2, 2)) @ right
    optimizer = make(0.1, refresh_every=2)
    found = updates(optimizer, jnp.asarray(np.concatenate([0 * low[:2], low]), dtype))
    assert found.dtype == dtype and not np.any(found[:2])
    found = np.asarray(found[2:], float)
    inside = left @ np.linalg.pinv(left) @ found @ np.linalg.pinv(right) @ right
    size = np.linalg.norm(found, axis=(1, 2))
    assert np.all(size > 0.02) and np.linalg.norm(found - inside) < leak * np.linalg.norm(found)
    # A gradient that first appears between two refreshes is followed at once.
    late = updates(optimizer, jnp.asarray(np.concatenate([0 * low[:1], low, low[:1]]), dtype))
    assert np.sum(np.asarray(late[1], float) * low[0]) < -1


@both
def test_layouts_exclusions_and_the_vector_optimizer_are_muons(make, capsys):
    stack = np.stack([GRADIENTS, 3 * GRADIENTS[::-1]], axis=1)
    tree = {"stack": stack, "head": GRADIENTS}
    options = {"exclude": ["head"], "vector_optimizer": optax.adam(0.3)}
    optimizer = make(0.1, layout={"stack": hf.optim.Axes(-1, -2)}, **options)
    found = updates(optimizer, tree)
    for index in range(2):
        alone = updates(make(0.1), stack[:, index])
        np.testing.assert_allclose(found["stack"][:, index], alone, atol=1e-7)
    np.testing.assert_allclose(found["head"], updates(optax.adam(0.3), GRADIENTS))
    hf.optim.describe(optimizer, jax.tree.map(lambda leaf: leaf[0], tree))
    assert "4 x 4, 5 x 5" in capsys.readouterr().out
    with pytest.raises(ValueError, match="does not guess"):
        make(0.1).init(stack[0])
    with pytest.raises(ValueError, match="b2 must be"):
        make(0.1, b2=1.0)


def test_under_vmap_factors_are_decomposed_only_when_some_run_is_due(monkeypatch):
    calls, eigenbasis = [], kronecker._eigenbasis

    def counted(factor):
        jax.debug.callback(lambda: calls.append(None))
        return eigenbasis(factor)

    monkeypatch.setattr(kronecker, "_eigenbasis", counted)
    optimizer = soap(0.1, refresh_every=4, max_side=4)
    states = jax.vmap(optimizer.init)(GRADIENTS[:2])
    step = jax.jit(jax.vmap(optimizer.update))
    for counts, refreshed in ([1, 2], [False, False]), ([1, 4], [False, True]):
        after = step(GRADIENTS[:2], states._replace(count=jnp.array(counts, "int32")))[1]
        assert np.any(after.matrices[""].held[0], axis=(1, 2, 3)).tolist() == refreshed
        jax.effects_barrier()
        assert len(calls) == any(refreshed)


@both
def test_the_derivative_in_the_rate_passes_through_the_refreshes_and_lowers(make):
    x, y = GRADIENTS[:2].reshape(8, 5), GRADIENTS[2:4].reshape(10, 4)[:8]

    def final_loss(rate):
        def loss(W):
            return jnp.mean((jnp.tanh(x @ W.T) - y) ** 2)

        def advance(carry, _):
            update, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
            return (carry[0] + update, state), None

        optimizer, W = make(rate, refresh_every=2), jnp.asarray(GRADIENTS[5] / 3)
        return loss(jax.lax.scan(advance, (W, optimizer.init(W)), length=6)[0][0])

    slope = jax.jit(jax.value_and_grad(final_loss))
    secant = (slope(0.05 + 1e-4)[0] - slope(0.05 - 1e-4)[0]) / 2e-4
    assert float(slope(0.05)[1]) == pytest.approx(float(secant), rel=1e-3)
    export = functools.partial(jax.export.export, platforms=("cuda", "tpu"))
    assert "callback" not in export(jax.jit(jax.vmap(final_loss)))(jnp.ones(2)).mlir_module()
