import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hierflow as hf
from tests.hermite.helpers import assert_trees_close, grid_risk, random_model, reference

TIGHT = {"rtol": 0, "atol": 1e-10}


@pytest.mark.parametrize(("k", "method"), [(2, "auto"), (3, "auto"), (3, "closed_form")])
def test_risk_gradient_and_curvature_match_rational_algebra(k, method):
    data, student, teacher = reference(k)
    risk = hf.PopulationRisk(teacher, method=method)
    value, gradient = jax.jit(jax.value_and_grad(risk))(student)
    np.testing.assert_allclose(value, data["risk"], **TIGHT)
    np.testing.assert_allclose(risk.sector_errors(student), data["sector_errors"], **TIGHT)
    assert_trees_close(gradient, hf.ThreeLayer(**data["gradient"]), **TIGHT)
    curvature = risk.curvature(student)
    np.testing.assert_allclose(curvature.gauss_newton, data["gauss_newton"], **TIGHT)
    np.testing.assert_allclose(curvature.residual, data["residual_curvature"], **TIGHT)
    assert curvature.evidence is hf.Evidence.EXACT


@pytest.mark.parametrize("k", [2, 3])
def test_coefficients_and_schur_spectra_match_rational_algebra(k):
    data, student, teacher = reference(k)
    assert hf.hermite.basis(k).indices.tolist() == data["multi_indices"]
    expand = jax.jit(hf.hermite.coefficients)
    np.testing.assert_allclose(expand(student), data["coefficients"], **TIGHT)
    np.testing.assert_allclose(expand(teacher), data["teacher_coefficients"], **TIGHT)
    complements = hf.PopulationRisk(teacher).schur_complements(student)
    assert sorted(complements) == [2, 3, 4]
    for order, matrix in complements.items():
        wanted = data["schur"][str(order)]["eigenvalues"]
        np.testing.assert_allclose(np.linalg.eigvalsh(matrix)[::-1], wanted, **TIGHT)


def test_schur_complements_come_from_gram_blocks_also_at_deficient_rank():
    student = random_model(0, 3, (1, 2))
    student = eqx.tree_at(lambda m: (m.U, m.b), student, (0 * student.U, 0 * student.b))
    risk = hf.PopulationRisk(hf.models.hierarchy_teacher())
    blocks, complements = risk.gram_blocks(student), risk.schur_complements(student)
    for r in (2, 3, 4):
        lower = np.block([[np.asarray(blocks[i, j]) for j in range(r)] for i in range(r)])
        side = np.hstack([blocks[r, j] for j in range(r)])
        wanted = blocks[r, r] - side @ np.linalg.pinv(lower, rcond=1e-11) @ side.T
        np.testing.assert_allclose(complements[r], wanted, atol=1e-8)
    assert np.linalg.matrix_rank(lower) < len(lower)


@pytest.mark.parametrize(
    ("d", "widths", "tied"), [(1, (1, 1), False), (3, (2, 2), True), (5, (9, 2), False)]
)
def test_every_route_gives_the_definition(d, widths, tied):
    student, teacher = random_model(1, d, widths, tied=tied), random_model(2, d, (2, 1))
    wanted = jax.jit(jax.value_and_grad(grid_risk))(student, teacher)
    for method in ("coefficients", "closed_form"):
        risk = hf.PopulationRisk(teacher, method=method)
        assert_trees_close(jax.jit(jax.value_and_grad(risk))(student), wanted, rtol=1e-10)


def test_ten_thousand_dimensions_equal_a_rotated_small_problem():
    data, student, teacher = reference(3)
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(10_000, 3)))[0].T
    big = [hf.ThreeLayer.from_parts(model.W @ frame, model.head) for model in (student, teacher)]
    risk = hf.PopulationRisk(big[1])
    value, gradient = jax.jit(jax.value_and_grad(risk))(big[0])
    assert risk.teacher.k == 3
    np.testing.assert_allclose(value, data["risk"], **TIGHT)
    np.testing.assert_allclose(gradient.V, data["gradient"]["V"] @ frame, **TIGHT)
    with pytest.raises(ValueError, match="limited to 2,048 parameters"):
        risk.curvature(big[0])
    with pytest.raises(ValueError, match="at most 20 coordinates"):
        risk.schur_complements(big[0])


def test_nested_vmap_and_every_second_derivative_agree_with_single_models():
    data, student, teacher = reference(2)
    flat, unravel = ravel_pytree(student)
    risk = hf.PopulationRisk(teacher)
    of_flat = lambda theta: risk(unravel(theta))
    stack = np.asarray(flat) + np.arange(6).reshape(2, 3, 1) / 10
    batched = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(of_flat))))(stack)
    plain = jax.value_and_grad(lambda theta: grid_risk(unravel(theta), teacher))
    assert_trees_close(batched, jax.jit(jax.vmap(jax.vmap(plain)))(stack), rtol=1e-11)

    hessian = np.add(data["gauss_newton"], data["residual_curvature"])
    np.testing.assert_allclose(jax.jit(jax.hessian(of_flat))(flat), hessian, **TIGHT)
    first_row = jax.grad(lambda thetas: jax.vmap(jax.grad(of_flat))(thetas)[0, 0])
    np.testing.assert_allclose(jax.jit(first_row)(stack[0])[0], hessian[0], **TIGHT)


def test_sector_weights_scale_the_risk_and_are_leaves():
    data, student, teacher = reference(2)
    weights = np.array([1, 2, 0, 0.5, 3])
    risk = hf.PopulationRisk(teacher, weights=weights)
    np.testing.assert_allclose(jax.jit(risk)(student), weights @ data["sector_errors"], **TIGHT)
    by_weight = jax.jit(jax.grad(lambda risk: risk(student)))(risk).weights
    np.testing.assert_allclose(by_weight, data["sector_errors"], **TIGHT)
    jacobian, terms = jax.jit(hf.hermite.coefficient_jacobian)(student), hf.hermite.basis(2)
    wanted = jacobian.T @ np.diag(terms.factorials * weights[terms.orders]) @ jacobian
    np.testing.assert_allclose(risk.curvature(student).gauss_newton, wanted, **TIGHT)


def test_small_errors_keep_their_relative_accuracy():
    _, _, teacher = reference(2)
    student = eqx.tree_at(lambda m: m.a0, teacher, teacher.a0 + 2.0**-30)
    np.testing.assert_allclose(hf.PopulationRisk(teacher)(student), 2.0**-61, rtol=1e-5)


@pytest.mark.parametrize("method", ["coefficients", "closed_form", "quadrature"])
def test_a_float32_student_stays_float32(method):
    data, student, teacher = reference(2)
    student = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), student)
    risk = hf.PopulationRisk(teacher, weights=np.ones(5), method=method)
    with jax.numpy_dtype_promotion("strict"):
        value = risk(student)
    assert value.dtype == jnp.float32
    np.testing.assert_allclose(value, data["risk"], rtol=1e-5)


def test_overlaps_of_known_rows():
    V = [[3, 0, 4, 0], [6, 0, 8, 0]]
    student = hf.ThreeLayer(V, [0, 0], [[0, 0, 0, 0]], [[1, 1]], [0], 0, [1, 1], [1])
    overlaps = hf.PopulationRisk({(1, 1): 1.0}).overlaps(student)
    np.testing.assert_allclose(overlaps.overlap, [[3, 0], [6, 0], [0, 0]])
    np.testing.assert_allclose(overlaps.cosines, [0.6, 0], atol=1e-14)
    np.testing.assert_allclose([overlaps.alignment["V"], overlaps.alignment["U"]], [0.36, 0])


def test_bad_input_is_named():
    _, student, teacher = reference(3)
    with pytest.raises(ValueError, match="input dimension is 2 but the teacher's is 3"):
        hf.PopulationRisk(teacher)(reference(2)[1])
    with pytest.raises(ValueError, match="one entry per order"):
        hf.PopulationRisk(teacher, weights=[1, 1])
    with pytest.raises(ValueError, match="weights must be finite"):
        hf.PopulationRisk(teacher, weights=[1, 1, np.nan, 1, 1])
    with pytest.raises(ValueError, match="stack of models"):
        hf.PopulationRisk(teacher)(jax.tree.map(lambda leaf: leaf[None], student))
    with pytest.raises(ValueError, match="need he2 links"):
        hf.hermite.coefficients(random_model(0, 3, (2, 2), links=jnp.tanh))
