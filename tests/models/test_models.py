import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hierflow as hf
from tests.hermite.helpers import random_model, reference


def test_the_output_follows_the_formula_with_a_link_per_layer():
    m = random_model(0, 4, (3, 2), links=(jnp.tanh, hf.models.saturating))
    x = np.array([0.3, -1.0, 2.0, 0.5])
    q = np.tanh(m.V @ x + m.b)
    s = (2 * np.tanh((m.U @ x + m.A @ q + m.c) / 2)) ** 2 - 1
    np.testing.assert_allclose(m(x.tolist()), m.a0 + m.alpha @ q + m.beta @ s, rtol=1e-13)
    gated = m(x, tap=lambda site, h: 2 * h if site == "s" else h)
    np.testing.assert_allclose(gated - m(x), m.beta @ s, rtol=1e-12)


def test_tying_adds_the_gradients_of_both_uses():
    tied, x = random_model(0, 3, (2, 2), tied=True), np.array([0.3, -1.0, 2.0])
    free = hf.ThreeLayer(tied.V, tied.b, tied.V, tied.A, tied.c, tied.a0, tied.alpha, tied.beta)
    one, two = (jax.jit(jax.grad(lambda m: m(x)))(model) for model in (tied, free))
    assert one.U is None
    np.testing.assert_allclose(one.V, two.V + two.U, rtol=1e-13)


def test_leaves_become_arrays_of_one_float_type():
    model = hf.ThreeLayer([[1]], [0], [[1]], [[1]], [0], 0, [1], np.ones(1, np.float32))
    leaves = jax.tree.leaves(model)
    assert len(leaves) == 8
    assert all(isinstance(x, jax.Array) and x.dtype == jnp.float32 for x in leaves)
    assert not any(x.weak_type for x in leaves)


def test_initialisers_are_seeded_and_scaled():
    init = jax.jit(lambda key: hf.ThreeLayer.init(key, 2000, (20, 30), scale=0.2, row_norm=1.5))
    model, again, other = (init(jax.random.key(seed)) for seed in (0, 0, 1))
    assert np.array_equal(model.V, again.V) and not np.array_equal(model.V, other.V)
    np.testing.assert_allclose(np.linalg.norm(model.W, axis=1), 1.5, rtol=0.07)
    np.testing.assert_allclose(np.std(model.A), 0.2, rtol=0.1)


def test_the_loss_view_reproduces_the_sample_loss_of_an_embedded_teacher():
    student, big = random_model(0, 9, (3, 2)), random_model(1, 9, (2, 1))
    teacher, view = hf.Teacher(big), hf.models.loss_view(student, big)
    x = np.random.default_rng(0).normal(size=9)
    assert teacher.k == 3
    loss = view.loss(view.head, student.W @ x, teacher.coordinates(x))
    np.testing.assert_allclose(loss, (student(x) - big(x)) ** 2 / 2, rtol=1e-12)
    np.testing.assert_allclose(view.overlap, student.W @ teacher.frame(9).T, atol=1e-14)


def test_a_table_evaluates_hermite_polynomials():
    table = hf.models.HermiteTable({(5, 0, 0): 2.0, (1, 2, 1): -1.0})
    wanted = 2 * np.polynomial.hermite_e.hermeval(0.7, [0] * 5 + [1]) - 0.7 * 3 * 0.5
    np.testing.assert_allclose(table([0.7, 2.0, 0.5]), wanted)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"b": [0, 0]}, r"b has shape \(2,\) but must have shape \(3,\)"),
        ({"a0": [0.0]}, "a0 has shape"),
        ({"V": [1, 2, 3]}, "V must be a non-empty matrix"),
        ({"U": None}, "tied=True"),
        ({"tied": True}, "equal widths"),
        ({"links": "tanh"}, "links must be an elementwise function"),
        ({"alpha": [1j, 0, 0]}, "alpha must be real"),
    ],
)
def test_a_wrong_field_is_named(change, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hf.ThreeLayer(**reference(3)[0]["student"] | change)


def test_wrong_inputs_and_teachers_are_named():
    with pytest.raises(ValueError, match="jax.vmap"):
        random_model(0, 3, (2, 2))(np.zeros((3, 3)))
    with pytest.raises(ValueError, match="elementwise"):
        random_model(0, 3, (2, 2), links=jnp.sum)(np.zeros(3))
    with pytest.raises(ValueError, match="how many coordinates"):
        hf.Teacher(jnp.sum)
    with pytest.raises(ValueError, match="to a scalar"):
        hf.PopulationRisk(hf.Teacher(jnp.sin, k=2))
    with pytest.raises(ValueError, match="orthonormal"):
        hf.Teacher(jnp.sum, basis=[[1, 1]])
    with pytest.raises(ValueError, match="reads 3 input coordinates"):
        hf.Teacher(jnp.sum, k=3)(np.zeros(2))


def test_importing_creates_no_array_and_changes_no_setting():
    program = (
        "import jax; before = dict(jax.config.values); import hierflow as hf;"
        "[getattr(hf, name) for name in hf.__all__];"
        "assert not jax.live_arrays();"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
