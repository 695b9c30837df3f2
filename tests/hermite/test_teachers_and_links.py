import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

import hierflow as hf
from tests.hermite.helpers import assert_trees_close, grid_risk, random_model, reference

TABLE = {(2, 0): 0.7, (1, 2): -0.3, (0, 4): 0.05, (3, 2): 0.02, (0, 0): 0.4}


@pytest.mark.parametrize(("method", "rotated"), [("auto", False), ("closed_form", True)])
def test_a_table_is_exact_and_its_high_orders_are_a_floor(method, rotated):
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 2)))[0].T
    teacher = hf.Teacher(TABLE, basis=frame if rotated else None)
    student, risk = random_model(0, 3, (3, 2)), hf.PopulationRisk(teacher, method=method)
    wanted = jax.jit(jax.value_and_grad(lambda m: grid_risk(m, teacher, 6)))(student)
    assert_trees_close(jax.jit(jax.value_and_grad(risk))(student), wanted, rtol=1e-10)
    np.testing.assert_allclose(risk.floor, 12 * 0.02**2 / 2)
    np.testing.assert_allclose(risk.teacher_energy, [0.08, 0, 0.49, 0.09, 0.03], atol=1e-15)
    report = risk.report(student)
    assert report.evidence is hf.Evidence.EXACT and report.risk_error == 0
    np.testing.assert_allclose(report.sector_errors.sum() + risk.floor, wanted[0])


def test_a_function_with_a_kink_has_its_known_spectrum_within_the_error_estimate():
    risk = hf.PopulationRisk(hf.Teacher(lambda z: jnp.abs(z[0]), k=1))
    report = risk.report(random_model(0, 2, (1, 1), scale=0.0))
    energy = np.array([1, 0, 1 / 2, 0, 1 / 24]) / np.pi
    assert report.evidence is hf.Evidence.MEASUREMENT
    assert np.all(abs(report.sector_errors - energy) <= report.sector_errors_error + 1e-14)
    assert abs(risk.floor - (0.5 - energy.sum())) <= report.remainder_error < 0.01
    np.testing.assert_allclose(report.risk, 0.5)


def test_a_saturating_link_matches_adaptive_integration():
    student = random_model(3, 1, (2, 2), links=hf.models.saturating)
    teacher = random_model(4, 1, (2, 1), links=hf.models.saturating)
    gap = jax.jit(lambda z: student(z[None]) - teacher(z[None]))
    mean = lambda f: integrate.quad(lambda z: f(z) * stats.norm.pdf(z), -10, 10)[0]
    report = hf.PopulationRisk(teacher).report(student)
    assert report.evidence is hf.Evidence.MEASUREMENT and report.risk_error < 1e-5
    assert abs(report.risk - mean(lambda z: gap(z) ** 2) / 2) < report.risk_error
    third = mean(lambda z: gap(z) * (z**3 - 3 * z)) ** 2 / 12
    assert abs(report.sector_errors[3] - third) < report.sector_errors_error[3] < 1e-5
    assert report.remainder > 0


def test_quadrature_on_a_users_square_link_gives_the_exact_curvature():
    data, _, teacher = reference(2)
    student = hf.ThreeLayer(**data["student"], links=lambda h: h**2 - 1)
    risk = hf.PopulationRisk(teacher, points=25)
    np.testing.assert_allclose(risk.sector_errors(student), data["sector_errors"], rtol=1e-11)
    curvature = risk.curvature(student)
    np.testing.assert_allclose(curvature.gauss_newton, data["gauss_newton"], atol=1e-10)
    np.testing.assert_allclose(curvature.residual, data["residual_curvature"], atol=1e-10)
    assert curvature.evidence is hf.Evidence.MEASUREMENT


def test_quadrature_in_many_dimensions_covers_the_closed_form():
    student, teacher = random_model(5, 40, (2, 1)), hf.Teacher(random_model(6, 2, (2, 1)))
    exact, rough = hf.PopulationRisk(teacher), hf.PopulationRisk(teacher, method="quadrature")
    report = rough.report(student)
    assert np.all(
        abs(report.sector_errors - exact.sector_errors(student)) < report.sector_errors_error
    )
    assert abs(report.risk - exact(student)) < report.risk_error < 0.15 * report.risk
    wanted, found = (jax.jit(jax.grad(risk))(student).W for risk in (exact, rough))
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        rough.curvature(student)


def test_a_teacher_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="teacher's output must be finite"):
        hf.PopulationRisk(hf.Teacher(lambda z: jnp.log(z[0]), k=1))


def test_each_call_sees_the_present_value_of_what_a_link_reads():
    def link(h):
        return scale * (h * h - 1)

    data, _, teacher = reference(2)
    student, risk = (
        hf.ThreeLayer(**data["student"], links=link),
        hf.PopulationRisk(teacher, points=25),
    )
    for scale in (1.0, 2.0, np.array([3.0])):  # noqa: B007
        wanted = jax.jit(jax.value_and_grad(lambda model: grid_risk(model, teacher)))(student)
        assert_trees_close(jax.value_and_grad(risk)(student), wanted, rtol=1e-10)
        np.testing.assert_allclose([risk(student), risk.sector_errors(student).sum()], wanted[0])


@pytest.mark.parametrize("method", ["auto", "quadrature"])
def test_each_call_sees_the_present_value_of_what_a_teacher_reads(method):
    scale = 1.0
    teacher, zero = hf.Teacher(lambda z: scale * z[0], k=1), random_model(0, 1, (1, 1), scale=0.0)
    first = hf.PopulationRisk(teacher, method=method)
    for scale in (1.0, 3.0):
        for risk in (first, hf.PopulationRisk(teacher, method=method)):
            found = risk(zero), risk.report(zero).risk, risk.teacher_energy[1]
            np.testing.assert_allclose(found, scale**2 / 2)


def test_a_custom_derivative_and_a_traced_closure_of_a_link_are_seen():
    link = jax.custom_jvp(lambda h: scale * h)
    link.defjvps(lambda change, _, h: slope * change)
    student = hf.ThreeLayer([[1]], [0], [[0]], [[0]], [0], 0, [1], [0], links=link)
    risk, scale = hf.PopulationRisk({(1,): 0.0}, points=5), 1.0
    for slope in (1.0, 2.0):
        np.testing.assert_allclose(jax.grad(risk)(student).V, slope)

    def at_scale(value):
        nonlocal scale
        scale = value
        return risk(student)

    for value in (2.0, 3.0):
        np.testing.assert_allclose(jax.jit(lambda x: at_scale(x))(value), value**2 / 2)


def test_an_unchanged_teacher_is_not_expanded_again(monkeypatch):
    risk = hf.PopulationRisk(hf.Teacher(lambda z: jnp.tanh(z[0] * z[1]), k=2), points=25)
    monkeypatch.delattr(hf.hermite.targets, "expansion_of")
    students = jax.tree.map(lambda x: np.stack([x] * 4), random_model(0, 2, (1, 1)))
    assert hf.train_ensemble(students, risk, optax.sgd(0.01), 1, mesh=hf.device_mesh()).status
