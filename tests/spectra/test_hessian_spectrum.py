import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import hierflow as hf
from hierflow.spectra.samples import Run
from tests.spectra import dense

KEY, STEPS = jax.random.key(0), 5
TOLERANCE = 0.02  # Of the spectrum's width, beyond the errors.
LIMIT = hf.Limit(copies=6, solves=2, probes=0, test_samples=64)


def trained(name, dimension, ratio, unequal, optimizer):
    task, optimizers = dense.problem(name, dimension, ratio, unequal)
    return hf.evolve(task, optimizers[optimizer], STEPS, key=KEY, method=LIMIT)


def diagonalised(evolution, seeds=8, fresh=False):
    return dense.spectra(evolution.task, evolution.optimizer, [STEPS], seeds, fresh)[:, 0]


def worst_extreme(spectrum, values):
    """The gap beyond the errors, as a share of the spectrum's width."""
    return dense.excess(spectrum.extremes, values[:, [0, -1]]).max() / np.ptp(values.mean(0))


def assert_agrees(spectrum, values, alignments):
    places, width = dense.ranks(spectrum), np.ptp(values.mean(0))
    assert spectrum.status.name in ("ok", "near_edge") and places.size
    assert worst_extreme(spectrum, values) < TOLERANCE
    assert dense.excess(spectrum.outliers, values[:, places]).max() < TOLERANCE * width
    assert dense.excess(spectrum.alignments, alignments[:, places]).max() < 0.05


@pytest.fixture(scope="module")
def committee():
    limit = trained("committee", 250, 5, True, "Adam")
    return limit, hf.hessian_spectrum(limit), diagonalised(limit)


@pytest.fixture(scope="module")
def three_layer():
    limit = trained("three-layer", 120, 8, False, "descent")
    return limit, hf.hessian_spectrum(limit), diagonalised(limit)


@pytest.mark.parametrize("case", ["committee", "three_layer"])
def test_the_prediction_matches_dense_training_and_diagonalisation(case, request):
    _, spectrum, (values, alignments) = request.getfixturevalue(case)
    assert spectrum.route == "determinant" and spectrum.evidence is hf.Evidence.CONJECTURE
    assert_agrees(spectrum, values, alignments)
    x = np.quantile(values, [0.1, 0.3, 0.5, 0.7, 0.9])
    np.testing.assert_allclose(spectrum.distribution(x).mean, [0.1, 0.3, 0.5, 0.7, 0.9], atol=0.02)


def test_fresh_samples_have_another_spectrum(committee):
    limit, _, (training, _) = committee
    fresh = hf.hessian_spectrum(limit, "fresh", route=hf.spectra.Determinant(4096))
    assert_agrees(fresh, *diagonalised(limit, fresh=True))
    assert worst_extreme(fresh, training) > 0.04


def test_dropping_the_history_term_fails_the_comparison(committee, monkeypatch):
    limit, _, (values, _) = committee
    history = Run.history

    def without_slopes(run, key):
        samples, revealed = history(run, key)
        return samples, revealed._replace(left=revealed.left[:0])

    monkeypatch.setattr(Run, "history", without_slopes)
    assert worst_extreme(hf.hessian_spectrum(limit), values) > TOLERANCE


def test_the_determinant_and_lanczos_agree(three_layer):
    limit, determinant, _ = three_layer
    lanczos = hf.hessian_spectrum(limit, route=hf.spectra.Lanczos(48))
    assert lanczos.route == "lanczos" and lanczos.status.name == "near_edge"
    # The routes reveal different parts of the matrix, so a root at an edge may show in one only.
    clear = []
    for spectrum in (lanczos, determinant):
        (left, right), values = spectrum.edges.mean, spectrum.outliers.mean
        kept = (values < left - 0.025) | (values > right + 0.025)
        clear.append([values[kept], spectrum.alignments.mean[kept]])
    np.testing.assert_allclose(clear[0][0], clear[1][0], atol=0.01)
    np.testing.assert_allclose(clear[0][1], clear[1][1], atol=0.05)
    assert determinant.alignments.mean.max() > 0.3


def test_least_squares_has_no_outlier_at_any_step():
    model = eqx.nn.Linear(200, "scalar", use_bias=False, key=KEY)
    teacher = hf.Teacher(lambda z: z[0] + jnp.tanh(z[0]), k=1)
    task = hf.Task(model, teacher, hf.Gaussian(100, noise=0.3))
    limit = hf.evolve(task, optax.adam(0.02), 6, key=KEY, method=LIMIT)
    for step in (0, 3, 6):
        spectrum = hf.hessian_spectrum(limit, step=step)
        assert spectrum.route == "determinant" and not spectrum.outliers.mean.size
        # Marchenko and Pastur's law at ratio 1/2, whose left end is its atom.
        np.testing.assert_allclose(spectrum.edges.mean, [0, (1 + 2**0.5) ** 2], atol=1e-6)
    assert not hf.hessian_spectrum(limit, route=hf.spectra.Lanczos(32)).outliers.mean.size


def test_the_measurement_is_the_spectrum_of_the_autodiff_hessian():
    model = eqx.nn.MLP(5, "scalar", 2, 1, activation=jnp.tanh, key=KEY)
    teacher = hf.Teacher(lambda z: jnp.tanh(z[0] * z[1]), basis=dense.random_rows(0, 2, 5))
    variances = np.linspace(0.5, 2, 5)
    task = hf.Task(model, teacher, hf.Gaussian(40, variances=variances, noise=0.1))
    real = hf.evolve(task, optax.adam(0.05), 4, key=KEY, method=hf.Simulate(1, matrix="dense"))
    spectrum = hf.hessian_spectrum(real, step=3)

    data = real.replay(0, 3)[1].held
    x = np.asarray(data.matrix.entries) * variances**0.5
    y = jax.vmap(teacher)(x) + 0.1 * data.noise[0]
    parameters, rest = eqx.partition(real.model(0, 3), eqx.is_array)
    flat, unravel = ravel_pytree(parameters)
    loss = lambda flat: jnp.mean((jax.vmap(eqx.combine(unravel(flat), rest))(x) - y) ** 2) / 2
    values, vectors = np.linalg.eigh(jax.jit(jax.hessian(loss))(flat))
    alignments = np.sum((np.asarray(teacher.basis) @ vectors[:10].reshape(2, 5, -1)) ** 2, (0, 1))

    assert spectrum.evidence is hf.Evidence.MEASUREMENT and spectrum.outliers.mean.size
    np.testing.assert_allclose(spectrum.extremes.mean, values[[0, -1]], atol=1e-9)
    np.testing.assert_allclose(spectrum.outliers.mean, values[dense.ranks(spectrum)], atol=1e-9)
    np.testing.assert_allclose(spectrum.alignments.mean, alignments[dense.ranks(spectrum)], 1e-6)


def test_the_measurement_on_a_lazy_matrix_matches_dense_runs(committee):
    limit, _, (values, alignments) = committee
    method = hf.Simulate(4, matrix="lazy", test_samples=64)
    real = hf.evolve(limit.task, limit.optimizer, STEPS, key=KEY, method=method)
    assert_agrees(hf.hessian_spectrum(real, route=hf.spectra.Lanczos(40)), values, alignments)
    with pytest.raises(ValueError, match="needs an evolution from hf.Limit"):
        hf.hessian_spectrum(real, route=hf.spectra.Determinant())
    with pytest.raises(ValueError, match="sharp only in the limit"):
        hf.spectra.critical_step(real)


def test_the_margin_is_positive_where_an_aligned_outlier_exists(three_layer):
    limit, last, _ = three_layer
    region = hf.spectra.outlier_region(limit, [8], [0, 1, STEPS])
    left, right = (region.critical_step(side, 8) for side in ("left", "right"))
    assert left.outcome == "detaches" and 0 < left.value.mean < STEPS
    for spectrum in (hf.hessian_spectrum(limit, step=0), last):
        aligned = [spectrum.on_side(side)[1].mean.max(initial=0) for side in ("left", "right")]
        assert (spectrum.margins.mean > 0).tolist() == [each > 0.1 for each in aligned]
    np.testing.assert_allclose([left.margins.mean[-1], right.margins.mean[-1]], last.margins.mean)
    assert hf.spectra.critical_step(limit).value.mean == pytest.approx(left.value.mean, abs=1.5)


def test_refusals(committee):
    limit = committee[0]
    with pytest.raises(ValueError, match="steps 0 to 5, but step 6"):
        hf.hessian_spectrum(limit, step=6)
    with pytest.raises(ValueError, match="samples must be one of"):
        hf.hessian_spectrum(limit, "test")
    with pytest.raises(TypeError, match="result of hf.evolve"):
        hf.hessian_spectrum(limit.task)
    with pytest.raises(TypeError, match="route must be"):
        hf.hessian_spectrum(limit, route="lanczos")
    with pytest.raises(ValueError, match="side must be"):
        hf.spectra.critical_step(limit, side="top")
    with pytest.raises(ValueError, match="lowest, highest"):
        hf.spectra.critical_ratio(limit, (4, 2))


def test_a_long_history_and_a_diverged_run_are_refused():
    model = eqx.nn.Linear(400, "scalar", use_bias=False, key=KEY)
    task = hf.Task(model, hf.Teacher(lambda z: z[0], k=1), hf.Gaussian(800))
    schedule = lambda step: jnp.where(step < 60, 0.1, 1e200)
    method = hf.Limit(copies=3, solves=1, probes=0, test_samples=64)
    limit = hf.evolve(task, optax.sgd(schedule), 64, key=KEY, method=method)
    with pytest.raises(ValueError, match="diverged by step 64.* finite up to step 60"):
        hf.hessian_spectrum(limit)
    with pytest.raises(ValueError, match="over an eighth of the effective dimension"):
        hf.hessian_spectrum(limit, step=60, route=hf.spectra.Determinant())
    with pytest.raises(ValueError, match="training steps or Lanczos steps"):
        hf.hessian_spectrum(limit, step=60, max_bytes=1e6)


def test_only_an_aligned_outlier_close_to_the_bulk_is_flagged(committee, three_layer):
    assert committee[1].status and three_layer[1].status.name == "near_edge"
