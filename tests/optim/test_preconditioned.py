"""Shampoo and SOAP against their papers' algorithms in plain NumPy."""

import functools
from pathlib import Path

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


def plain_shampoo(gradients, b1, b2, every, right_side):
    """Gupta et al.'s step with Shi et al.'s averages and grafting, without rate or sign."""

    def root(factor):
        values, vectors = np.linalg.eigh(factor)
        power = -1 / 4 if right_side else -1 / 2
        return vectors * np.maximum(values, 1e-6 * values[-1]) ** power @ vectors.T

    M = V = L = R = 0
    for t, G in enumerate(gradients, 1):
        M, V = b1 * M + (1 - b1) * G, b2 * V + (1 - b2) * G**2
        L, R = b2 * L + (1 - b2) * G @ G.T, b2 * R + (1 - b2) * G.T @ G
        mean, weight = M / (1 - b1**t), 1 - b2**t
        if (t - 1) % every == 0:
            left = root(L / weight)
            right = root(R / weight) if right_side else np.eye(G.shape[1])
        step, adam = left @ mean @ right, mean / (np.sqrt(V / weight) + 1e-8)
        yield step * np.linalg.norm(adam) / np.linalg.norm(step)


def plain_soap(gradients, b1, b2, every, right_side):
    """Algorithms 3 and 4 of Vyas et al. Their code adds the sorting, by estimated eigenvalue."""

    def power_step(factor, Q):
        order = np.argsort(-np.diag(Q.T @ factor @ Q))
        return np.linalg.qr(factor @ Q[:, order])[0], order

    M = V = L = R = 0
    G = gradients[0]
    QL = np.linalg.eigh(G @ G.T)[1]
    QR = np.linalg.eigh(G.T @ G)[1] if right_side else np.eye(G.shape[1])
    for t, G in enumerate(gradients, 1):
        M, V = b1 * M + (1 - b1) * G, b2 * V + (1 - b2) * (QL.T @ G @ QR) ** 2
        N = QL.T @ M @ QR / (1 - b1**t) / (np.sqrt(V / (1 - b2**t)) + 1e-8)
        yield QL @ N @ QR.T
        L, R = b2 * L + (1 - b2) * G @ G.T, b2 * R + (1 - b2) * G.T @ G
        if t % every == 0:
            QL, order = power_step(L, QL)
            V = V[order]
        if t % every == 0 and right_side:
            QR, order = power_step(R, QR)
            V = V[:, order]


PLAIN = {shampoo: plain_shampoo, soap: plain_soap}


@both
@pytest.mark.parametrize("max_side", [5, 4])
def test_steps_are_those_of_the_papers(make, max_side):
    schedule = optax.linear_schedule(0.5, 0.25, 8)
    options = {"momentum": 0.8, "b2": 0.9, "refresh_every": 3, "max_side": max_side}
    vectors = {"bias": GRADIENTS[:, 0], "complex": GRADIENTS[:, 0] + 1j * GRADIENTS[:, 1]}
    tree = {"wide": GRADIENTS, "tall": GRADIENTS.mT} | vectors
    found = updates(make(schedule, weight_decay=0.1, **options), tree)
    rates = np.linspace(0.5, 0.25, 9)[:-1, None, None]
    directions = np.array(list(PLAIN[make](GRADIENTS, 0.8, 0.9, 3, max_side == 5)))
    np.testing.assert_allclose(found["wide"], -rates * (directions + 0.1), atol=1e-6)
    np.testing.assert_allclose(found["tall"], found["wide"].mT, atol=1e-6)
    for name, steps in updates(optax.adam(schedule, 0.8, 0.9), vectors).items():
        np.testing.assert_allclose(found[name], steps, atol=1e-12)


def test_soap_in_float32_is_the_paper_from_its_first_step():
    gradients = np.random.default_rng(2).standard_normal((5, 24, 24))
    found = updates(soap(1.0, refresh_every=2), jnp.asarray(gradients, jnp.float32))
    np.testing.assert_allclose(-found, list(plain_soap(gradients, 0.95, 0.95, 2, True)), atol=5e-3)


def test_soaps_second_moments_follow_eigenvectors_that_change_their_order():
    left, _, right = np.linalg.svd(GRADIENTS[0, :3], full_matrices=False)
    values = np.array([[1.0, 0.1, 0.5]] * 12 + [[0.05, 2.0, 0.5]] * 28)
    found = updates(soap(1.0), left * values[:, None] @ right)
    adam = updates(optax.adam(1.0, 0.95, 0.95), values)
    np.testing.assert_allclose(found, left * adam[:, None] @ right, atol=1e-5)


def test_without_averages_or_grafting_shampoo_gives_the_polar_factor():
    found = updates(shampoo(1.0, momentum=0.0, b2=0.0, graft=False, refresh_every=1), GRADIENTS)
    left, _, right = np.linalg.svd(GRADIENTS, full_matrices=False)
    np.testing.assert_allclose(found, -left @ right, atol=1e-9)


@both
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_zero_gradients_rest_and_the_first_other_one_is_followed_at_once(make, dtype):
    rng = np.random.default_rng(1)
    low = rng.standard_normal((12, 2)) @ rng.standard_normal((6, 2, 2)) @ rng.normal(size=(2, 20))
    for zeros in (2, 1):  # On a refresh, and between two.
        gradients = jnp.asarray(np.concatenate([0 * low[:zeros], low, low])[:8], dtype)
        found = updates(make(0.1, refresh_every=2), gradients)
        assert found.dtype == dtype and not np.any(found[:zeros])
        found = np.asarray(found[zeros:], float)
        assert np.all(np.linalg.norm(found, axis=(1, 2)) > 0.02) and np.sum(found[0] * low[0]) < -1


def test_after_a_zero_first_gradient_shampoo_ignores_the_scale_of_the_loss():
    # Only one matrix of the stack starts late.
    gradients = np.stack([GRADIENTS, GRADIENTS * (np.arange(8) > 0)[:, None, None]], axis=1)
    optimizer = shampoo(1.0, graft=False, layout=hf.optim.Axes(-1, -2))
    found = updates(optimizer, gradients)
    np.testing.assert_allclose(updates(optimizer, 512 * gradients), found, atol=1e-8)
    left, _, right = np.linalg.svd(GRADIENTS[1], full_matrices=False)
    np.testing.assert_allclose(found[1, 1], -left @ right * 1.99**0.5 / 1.9, atol=1e-8)
    np.testing.assert_allclose(found[:, 0], updates(shampoo(1.0, graft=False), GRADIENTS))


@pytest.mark.parametrize("make", [shampoo, soap, functools.partial(hf.muon, clocks={"b": 2.0})])
def test_tree_map_params_finds_the_moments_and_they_can_be_cast(make):
    params = {"W": jnp.ones((4, 3)), "head": jnp.ones((2, 4)), "b": jnp.ones(3)}
    optimizer, paired = make(0.1, momentum=0.9, exclude=["head"]), set()

    def narrow(moment, parameter):
        paired.add((moment.shape, parameter.shape))
        return moment.astype(jnp.float32)

    state = optax.tree_map_params(optimizer, narrow, optimizer.init(params), params)
    assert paired == {(x.shape, x.shape) for x in params.values()}
    after = jax.eval_shape(optimizer.update, params, state)[1]
    assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, state)


@both
def test_a_released_run_opens_whole_and_says_why_it_cannot_go_on(make):
    folder = Path(__file__).parents[1] / "data" / "preconditioned_0_2"
    run, G = hf.runner.load_run(folder).model(make.__name__), np.arange(6.0).reshape(2, 3)
    state, decay = run.optimizer_state, make(0.1).rule.matrix_rule
    assert state.count == 3 and run.records["loss"].shape == (4,)
    np.testing.assert_allclose(state.matrices["W"].momentum[0], (1 - decay.momentum**3) * G, 1e-5)
    np.testing.assert_allclose(state.matrices["W"].factors[0][0], (1 - decay.b2**3) * G @ G.T, 1e-5)
    with pytest.raises(ValueError, match="from hierflow 0.2.*anew from the stored weights"):
        make(0.1).update(run.model, state)
    with pytest.raises(ValueError, match="from hierflow 0.2"):
        hf.train(run.model, lambda model: model["W"].sum(), make(0.1), 1, resume=run)


def test_shampoos_derivative_follows_the_damping_and_the_largest_eigenvalue():
    def step(t, gradients):
        optimizer = shampoo(1.0, damping=0.2 + t, graft=False, refresh_every=1)
        return updates(optimizer, gradients[:2] + t * gradients[2:4])[1]

    along = jax.jit(lambda t, gradients: jax.jvp(lambda t: step(t, gradients), (t,), (1.0,)))
    secant = (along(1e-6, GRADIENTS)[0] - along(-1e-6, GRADIENTS)[0]) / 2e-6
    np.testing.assert_allclose(along(0.0, GRADIENTS)[1], secant, atol=1e-6)
    for scale in (1e-100, 1e100):  # The step ignores the scale, whose fourth power would overflow.
        np.testing.assert_allclose(along(0.0, scale * GRADIENTS)[1], secant, atol=1e-6)


def test_describe_lists_only_what_is_trained(capsys):
    def network():
        linear = eqx.nn.Linear(3, 4, key=jax.random.key(0))
        return [linear, eqx.nn.BatchNorm(4, "batch", mode="batch"), eqx.nn.Dropout(0.1)]

    pair = eqx.nn.make_with_state(lambda: eqx.nn.Sequential(network()))()
    hf.optim.describe(soap(0.01), pair)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0][9:] for row in rows] == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert ["Adam" in row for row in rows] == [False, True, True, True]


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


def test_under_vmap_bases_are_refreshed_only_when_some_run_is_due(monkeypatch):
    calls = []

    def counted(function):
        return lambda x: jax.debug.callback(lambda: calls.append(None)) or function(x)

    optimizer = soap(0.1, refresh_every=4, max_side=4)
    states = jax.vmap(optimizer.init)(GRADIENTS[:2])
    for gradients in GRADIENTS[:2], GRADIENTS[2:4]:
        states = jax.jit(jax.vmap(optimizer.update))(gradients, states)[1]
    for name in ("_eigenbasis", "turning_row_basis"):
        monkeypatch.setattr(kronecker, name, counted(getattr(kronecker, name)))
    step = jax.jit(jax.vmap(optimizer.update))
    for counts, refreshed in ([1, 2], [False, False]), ([1, 4], [False, True]):
        after = step(GRADIENTS[:2], states._replace(count=jnp.array(counts, "int32")))[1]
        moved = after.matrices.held[""][0] != states.matrices.held[""][0]
        assert np.any(moved, axis=(1, 2, 3)).tolist() == refreshed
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
