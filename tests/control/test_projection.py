from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import hierflow as hf
from tests.control.helpers import ridge_solve

OPTIMISED = True  # See conftest.py.
REAL = dict(np.load(Path(__file__).parents[1] / "data" / "distilgpt2_tangent.npz"))
ROWS, GATES = 30, 8


SOLVERS = {
    "auto": hf.control.AutoSolver,
    "direct": hf.control.DirectSolver,
    "primal": hf.control.PrimalCG,
    "dual": hf.control.DualCG,
}


def project(matrix, field, metric=None, ridge=1e-4, method="auto", **options):
    limits = {name: options.pop(name) for name in ("ridges", "max_steps") if name in options}
    solver, gates = SOLVERS[method](ridge, **limits), np.zeros(matrix.shape[1], matrix.dtype)
    product = eqx.Partial(jnp.matmul, matrix)
    return hf.control.project(product, gates, field, metric, solver=solver, **options)


def small(matrix, field, metric, ridge, method="direct", box=np.inf):
    """One set of shapes and options, so that each route compiles once for all the tests."""
    options = {"bounds": (-box, box), "ridges": [0.01, 1.0], "other_fields": np.ones((1, ROWS))}
    return project(matrix, field, metric, ridge, method=method, **options)


def draw(seed, rank=GATES):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(ROWS, rank)) @ random.normal(size=(rank, GATES))
    return matrix, random.normal(size=ROWS), random.uniform(0.1, 10, GATES)


@pytest.mark.parametrize("method", ["direct", "primal", "dual"])
def test_every_route_matches_a_dense_solve(method):
    for seed, rank in enumerate([8, 8, 5, 1]):
        matrix, field, metric = draw(seed, rank)
        fit = small(matrix, field, metric, 0.1, method)
        update, residual = ridge_solve(matrix, field, metric, 0.1)
        assert fit.converged and fit.method == method and (fit.steps > 0) == (method != "direct")
        assert_allclose(fit.update, update, atol=1e-8)
        assert_allclose(fit.range_residual, residual, atol=1e-9)
        assert_allclose(fit.remainder, field - matrix @ update, atol=1e-8)
        assert_allclose(fit.distance, ridge_solve(matrix, field, metric, 0)[1], atol=1e-8)
        sweep = [ridge_solve(matrix, field, metric, ridge)[1] for ridge in (0.01, 1)]
        assert_allclose(fit.ridge_residuals, sweep, atol=1e-8)
        other = ridge_solve(matrix, np.ones(ROWS), metric, 0.1)[1]
        assert_allclose(fit.other_residuals, [other], atol=1e-8)
        assert max(fit.adjoint_gap, fit.symmetry_gap) < 1e-12


def test_equation_13_splits_the_residual_into_bias_and_distance():
    matrix, field, metric = draw(0, rank=5)
    left, values, _ = np.linalg.svd(matrix / np.sqrt(metric), full_matrices=False)
    unit = field / np.linalg.norm(field)
    inside = left[:, :5].T @ unit
    fit = small(matrix, field, metric, 3.0)
    assert fit.rank == 5
    assert_allclose(fit.singular_values[:5], values[:5])
    assert_allclose(fit.ridge_bias, np.linalg.norm(3 / (values[:5] ** 2 + 3) * inside))
    assert_allclose(fit.distance, np.linalg.norm(unit - left[:, :5] @ inside))


@pytest.mark.parametrize("method", ["direct", "primal", "dual"])
def test_degenerate_fields_and_gates(method):
    matrix, field, metric = draw(1)
    zero = small(matrix, 0 * field, metric, 1e-4, method)
    assert zero.converged and zero.range_residual == zero.field_norm == 0 and not zero.update.any()
    outside = field - matrix @ np.linalg.lstsq(matrix, field)[0]
    for tangent in (matrix, 0 * matrix):
        fit = small(tangent, outside, metric, 1.0, method)
        assert fit.converged and fit.range_residual == pytest.approx(1)
    metric[2] = 0
    fit, kept = small(matrix, field, metric, 1e-2, method), metric > 0
    assert fit.update[2] == 0 and fit.active == GATES - 1
    assert_allclose(fit.range_residual, ridge_solve(matrix[:, kept], field, metric[kept], 1e-2)[1])
    matrix[0, 0] = np.nan
    assert small(matrix, field, metric, 1e-2, method).status.name == "non_finite"


@pytest.mark.parametrize("method", ["direct", "primal", "dual"])
@pytest.mark.parametrize("inside", [0, 1e-6])
def test_a_field_almost_outside_the_range_is_solved_at_a_small_ridge(method, inside):
    for seed in range(10):
        matrix, field, metric = draw(seed)
        field -= (1 - inside) * matrix @ np.linalg.lstsq(matrix, field)[0]
        fit = small(matrix, field, metric, 1e-4, method)
        assert fit.converged
        assert_allclose(fit.update, ridge_solve(matrix, field, metric, 1e-4)[0], atol=1e-11)


@pytest.mark.parametrize("method", ["direct", "primal"])
def test_the_box_solve_matches_bounded_least_squares(method):
    for seed in range(4):
        matrix, field, metric = draw(seed)
        fit = small(matrix, field, metric, 0.1, method, box=0.03)
        stacked = np.vstack([matrix, np.diag(np.sqrt(0.1 * metric))])
        best = scipy.optimize.lsq_linear(stacked, np.pad(field, (0, GATES)), (-0.03, 0.03), "bvls")
        clipped = np.linalg.norm(field - matrix @ np.clip(fit.update, -0.03, 0.03))
        assert fit.bounded_converged and np.abs(fit.bounded_update).max() <= 0.03
        assert_allclose(fit.bounded_update, best.x, atol=1e-7)
        assert fit.bounded_residual < clipped / np.linalg.norm(field)


def test_the_reference_residual_is_that_of_a_dense_solve():
    residual = ridge_solve(REAL["tangent"], REAL["field"], REAL["metric"], REAL["ridge"])[1]
    assert residual == pytest.approx(REAL["range_residual"], abs=1e-6)


@pytest.mark.parametrize(("method", "x64"), [("auto", False), ("primal", True)])
def test_a_real_tangent_in_float32_at_any_scale(method, x64):
    with jax.enable_x64(x64):
        for scale in np.float32([1e-30, 1e-8, 1, 1e8, 1e30]):
            fit = project(REAL["tangent"], scale * REAL["field"], REAL["metric"], method=method)
            assert fit.converged and fit.update.dtype == np.float32
            assert fit.range_residual == pytest.approx(0.593, abs=1e-3)
        faint = project(REAL["tangent"] / 1000, REAL["field"], REAL["metric"], method=method)
    assert faint.range_residual == pytest.approx(0.973, abs=1e-3)
    assert faint.distance == pytest.approx(0.589, abs=2e-3)


@pytest.mark.parametrize(("method", "x64"), [("auto", False), ("primal", True)])
def test_faint_columns_are_not_mistaken_for_a_range_failure(method, x64):
    """With the identity metric, these float32 columns span five decades more than before."""
    whitened = REAL["tangent"] / np.sqrt(REAL["metric"])
    graded = (whitened * np.geomspace(1e4, 0.1, 128)).astype(np.float32)
    ones = np.ones(128, np.float32)
    with jax.enable_x64(x64):
        fit = project(graded, REAL["field"], ones, method=method)
    exact = ridge_solve(graded, REAL["field"], ones, 1e-4)[1]
    if method == "auto":
        assert fit.converged and fit.range_residual == pytest.approx(exact, abs=1e-3)
        assert fit.distance == pytest.approx(0.589, abs=1e-3)
    else:  # CG runs out of steps at this condition number, and must say so.
        assert not fit.converged and fit.range_residual >= exact


def weak_direction(condition, ridge, top=1e4):
    """A float32 tangent whose one weak direction carries most of what the field could miss."""
    random = np.random.default_rng(0)
    left = np.linalg.qr(random.normal(size=(990, 129)))[0]
    right = np.linalg.qr(random.normal(size=(128, 128)))[0]
    matrix = (left[:, :128] * top * np.r_[np.geomspace(1, 0.1, 127), 1 / condition]) @ right.T
    field = left @ np.r_[np.full(127, 0.087), 0.15, 0.06]
    matrix, field, metric = np.float32(matrix), np.float32(field), np.ones(128, np.float32)
    return (matrix, field, metric, ridge), ridge_solve(matrix, field, metric, ridge)


@pytest.mark.parametrize(("method", "x64"), [("auto", False), ("primal", True)])
@pytest.mark.parametrize("ridge", [1e-4, 1e-8])
def test_float32_gives_the_right_update_and_residual_or_says_that_it_cannot(method, x64, ridge):
    trusted = []
    for condition in (1e2, 3e5, 1e7, 1e9):
        inputs, (update, residual) = weak_direction(condition, ridge)
        with jax.enable_x64(x64):
            fit = project(*inputs, method=method)
        assert fit.least_residual <= residual + 2e-3
        if fit.converged:
            assert np.linalg.norm(fit.update - update) < 0.2 * np.linalg.norm(update)
            assert fit.range_residual == pytest.approx(residual, abs=0.01)
        trusted.append(bool(fit.converged))
    assert trusted[:2] == [True, True] and not (trusted[-1] and ridge < 1e-4)


def test_float32_cg_that_runs_out_of_steps_on_a_spread_spectrum_claims_nothing():
    random = np.random.default_rng(2)
    left, right = (np.linalg.qr(random.normal(size=(n, 40)))[0] for n in (60, 40))
    field, metric = np.float32(random.normal(size=60)), np.ones(40, np.float32)
    trusted = []
    for condition in (1e2, 1e4, 1e5, 1e6):
        matrix = np.float32(left * np.geomspace(1e4, 1e4 / condition, 40) @ right.T)
        fit = project(matrix, field, metric, method="primal")
        update, residual = ridge_solve(matrix, field, metric, 1e-4)
        assert fit.least_residual <= residual + 2e-3
        if fit.converged:
            assert np.linalg.norm(fit.update - update) < 0.2 * np.linalg.norm(update)
        trusted.append(bool(fit.converged))
    assert trusted[0] and not trusted[-1]


class Dense(hf.control.AbstractSolver):
    stretch: float = eqx.field(converter=jnp.asarray, default=1.0)

    def solve(self, tangent, field, ridge):
        matrix = tangent.as_matrix()
        normal = matrix.T @ matrix + ridge * jnp.eye(GATES)
        return self.stretch * jnp.linalg.solve(normal, field @ matrix)


@pytest.mark.parametrize(
    ("solver", "ridge"),
    [
        (lx.CG(1e-12, 1e-12), 1e-4),
        (hf.control.LineaxSolver(0.1, solver=lx.QR()), 0.1),
        (hf.control.CheckedCG(0.1), 0.1),
        (Dense(0.1), 0.1),
    ],
)
def test_a_solver_of_lineax_or_of_the_user_matches_a_dense_solve(solver, ridge):
    matrix, field, metric = draw(0)
    given = eqx.Partial(jnp.matmul, matrix), np.zeros(GATES), field, metric
    fit = hf.control.project(*given, solver=solver)
    assert fit.converged and fit.distance_converged
    assert_allclose(fit.update, ridge_solve(matrix, field, metric, ridge)[0], atol=1e-8)
    if isinstance(solver, Dense):
        for stretch in (1.01, np.nan):
            wrong = hf.control.project(*given, solver=Dense(0.1, stretch))
            assert wrong.status.name == "not_converged"


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_checked_cg_has_the_derivative_of_a_dense_ridge_solve(differentiate):
    matrix, field, _ = draw(0, rank=5)

    def dense(matrix, field, ridge):
        return jnp.linalg.solve(matrix.T @ matrix + ridge * jnp.eye(GATES), field @ matrix)

    def checked(matrix, field, ridge):
        return hf.control.CheckedCG(ridge).linear_solve(lx.MatrixLinearOperator(matrix), field)

    found, expected = (
        jax.jit(differentiate(solve, (0, 1, 2)))(matrix, field, 0.5) for solve in (checked, dense)
    )
    for ours, exact in zip(found, expected):
        assert_allclose(ours, exact, atol=1e-7)


def test_the_derivative_of_a_pseudoinverse_is_not_given_for_a_ridge_solve():
    matrix, field, _ = draw(0)
    solver = hf.control.CheckedCG(0.5)
    solve = lambda matrix: lx.linear_solve(lx.MatrixLinearOperator(matrix), field, solver).value
    with pytest.raises(ValueError, match=r"CheckedCG.ridge..linear_solve"):
        jax.eval_shape(jax.jacrev(solve), matrix)


def test_lineax_itself_differentiates_in_the_vector_and_at_no_ridge_in_the_operator():
    matrix, field, _ = draw(0)
    change, _, _ = draw(1)

    def solve(matrix, field, ridge):
        solver = hf.control.CheckedCG(ridge)
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), field, solver).value

    by_vector = jax.jit(jax.grad(lambda field: solve(matrix, field, 0.5).sum()))(field)
    ridge_map = np.linalg.solve(matrix.T @ matrix + 0.5 * np.eye(GATES), matrix.T)
    assert_allclose(by_vector, ridge_map.sum(0), atol=1e-9)
    slope = jax.jit(jax.jacfwd(lambda t: solve(matrix + t * change, field, 0.0)))(0.0)
    ahead, behind = (np.linalg.lstsq(matrix + t * change, field)[0] for t in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-7)


def test_too_few_dual_steps_return_the_iterate_marked_unconverged():
    fit = project(REAL["tangent"], REAL["field"], REAL["metric"], method="dual", max_steps=16)
    assert fit.steps == 16 and not fit.converged and fit.status.name == "not_converged"
    assert fit.range_residual > 2 and fit.adjoint_gap < 1e-5


def test_a_wide_nonlinear_observable_and_a_changed_closure():
    matrix = np.array([[1.0, 2, 0], [0, 1, 3]])
    observable = lambda gates: matrix @ jnp.exp(gates)
    for _ in range(2):
        fit = hf.control.project(observable, [0.1, 0, -0.2], [1, 2])
        tangent = matrix * np.exp([0.1, 0, -0.2])
        assert_allclose(fit.update, ridge_solve(tangent, np.array([1, 2]), np.ones(3), 1e-4)[0])
        matrix = 2 * matrix


@pytest.mark.parametrize("wrap", [lambda function: function, eqx.Partial])
def test_a_projection_sees_the_present_globals_and_derivative_rules(wrap):
    def doubled(slope):
        function = jax.custom_jvp(lambda gates: 2 * gates)
        function.defjvp(lambda primals, tangents: (2 * primals[0], slope * tangents[0]))
        return function

    def update(observable):
        return hf.control.project(
            observable, [0.0], [1.0], solver=hf.control.DirectSolver(0)
        ).update

    scale = [2.0]
    scaled = wrap(lambda gates: scale[0] * gates)
    for scale[0] in (2.0, 4.0):
        assert_allclose(update(scaled), [1 / scale[0]])
        assert_allclose(update(wrap(doubled(scale[0]))), [1 / scale[0]])


def test_a_large_problem_stays_matrix_free():
    """Each gate drives 40 coordinates, so the answer is a mean. A dense B would take 4 GB."""
    random = np.random.default_rng(0)
    field = random.normal(size=(5000, 40)).astype(np.float32) + 1
    gains = np.geomspace(0.3, 3, 5000, dtype=np.float32)
    observable = eqx.Partial(lambda gains, gates: jnp.repeat(gains * jnp.exp(gates), 40), gains)
    solve = eqx.filter_jit(hf.control.project)
    arguments = (observable, np.zeros(5000, np.float32), field.ravel())
    compiled = solve.lower(*arguments).compile()
    fit = compiled(*arguments)
    expected = np.linalg.norm(field - field.mean(1, keepdims=True)) / np.linalg.norm(field)
    assert fit.method == "primal" and fit.converged
    assert fit.range_residual == pytest.approx(expected, abs=1e-4)
    assert compiled.compiled.memory_analysis().temp_size_in_bytes < 100e6
    with pytest.raises(ValueError, match="direct route needs 16,000,000,000 bytes"):
        hf.control.project(*arguments, solver=hf.control.DirectSolver())


def test_the_lineax_solver_solves_and_reports():
    matrix, field, _ = draw(2)
    solver = hf.control.CheckedCG(0.5)

    @jax.jit
    def solve(matrix, field):
        return lx.linear_solve(lx.MatrixLinearOperator(matrix), field, solver, throw=False)

    # Lineax's own CG gives NaN on a small operator, and stops at once on a small right-hand side.
    for scale in (1.0, 1e-20):
        solution = solve(matrix, scale * field)
        assert solution.result == lx.RESULTS.successful and solution.stats["num_steps"] > 0
        assert_allclose(solution.value / scale, ridge_solve(matrix, field, np.ones(GATES), 0.5)[0])
    routed = small(matrix, scale * field, np.ones(GATES), 0.5, "primal")
    assert solution.stats["num_steps"] == routed.steps
    assert_allclose(solution.value, routed.update, rtol=1e-9)
    assert solve(matrix, np.nan * field).result == lx.RESULTS.nonfinite_input


def test_a_wrong_transpose_fails_the_probes():
    matrix, field, metric = draw(3)
    wrong = matrix + 0.05 * draw(4)[0]
    solver = hf.control.CheckedCG(1e-12)
    good = solver.solve(lambda v: 1e-6 * matrix @ v, lambda y: 1e-6 * y @ matrix, field, metric)
    assert good.converged
    assert_allclose(good.range_residual, ridge_solve(matrix, field, metric, 1.0)[1])
    bad = solver.solve(lambda v: matrix @ v, lambda y: y @ wrong, field, metric)
    assert bad.status.name == "failed_probe" and not bad.converged
    assert min(bad.adjoint_gap, bad.symmetry_gap) > 1e-3


@pytest.mark.parametrize("method", ["direct", "primal", "dual"])
def test_the_projection_lowers_for_accelerators(method):
    def solve(matrix, field):
        fit = project(matrix, field, method=method, bounds=(-0.05, 0.05))
        return fit.update, fit.bounded_residual, fit.converged

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(ROWS, GATES), (ROWS,)]]
    with jax.enable_x64(False):
        exported = jax.export.export(jax.jit(solve), platforms=("cuda", "tpu"))(*shapes)
    assert exported.platforms == ("cuda", "tpu") and "callback" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"field": np.full(ROWS, np.nan)}, "field must be finite"),
        ({"field": np.ones(3)}, "field has 3 entries, but the observable has 30"),
        ({"metric": -np.ones(GATES)}, "metric must be finite and not negative"),
        ({"metric": np.ones(2)}, "metric has 2 entries, but there are 8 gates"),
        ({"ridge": -1.0}, "ridge must be"),
        ({"bounds": (1.0, -1.0)}, "lower <= upper"),
    ],
)
def test_bad_input_is_named(changes, message):
    matrix, field, _ = draw(0)
    with pytest.raises(ValueError, match=message):
        project(matrix, **{"field": field} | changes)
