from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hierflow as hf
from hierflow.runner.store.storage import Packed
from tests.spectra.helpers import TEACHER_ROWS, scalar_outlier, small_model, three_states

TEACHER, STUDENTS = three_states()
PARTS = ("teacher_overlaps", "other_overlaps", "head_overlaps")
CLIP, DIMENSION = 2.0, 100


def predict(student, teacher=TEACHER, ratio=10.0, clip=CLIP, samples=256, **options):
    options = {"errors": False} | options
    return hf.spectra.predict(student, teacher, ratio, clip=clip, samples=samples, **options)


def measure(student, ratio, seed):
    inputs = np.random.default_rng(seed).normal(size=(round(ratio * DIMENSION), DIMENSION))
    return hf.spectra.measure(student, TEACHER, inputs, clip=CLIP)


@pytest.mark.parametrize("ratio", [0.5, 6.0, 30.0])
@pytest.mark.parametrize("state", STUDENTS)
def test_outliers_and_each_overlap_match_direct_diagonalisation(state, ratio):
    theory = predict(STUDENTS[state], ratio=ratio, samples=1024)
    draws = jax.tree.map(
        lambda *x: np.stack(x), *(measure(STUDENTS[state], ratio, s) for s in range(6))
    )
    (left, right), x = np.asarray(theory.edges), np.asarray(theory.locations)
    assert theory.status and draws.status

    def agree(sampled, predicted, bias):
        error = sampled.std(0, ddof=1) / len(sampled) ** 0.5
        assert (abs(sampled.mean(0) - predicted) < 4 * error + bias).all(), (
            sampled.mean(0),
            predicted,
        )

    # At this dimension an edge is a few per cent of the bulk from its limit.
    width, places = right - left, np.where(x < left, np.arange(len(x)), np.arange(-len(x), 0))
    clear = (x < left - 0.05 * width) | (x > right + 0.05 * width)
    assert clear.any() == (ratio > 1)  # Below the transition, the last checks are the test.
    agree(draws.eigenvalues[:, places[clear]], x[clear], 0.02 * abs(x[clear]) + 0.01 * width)
    for part in PARTS:
        agree(
            getattr(draws, part)[:, places[clear]], np.asarray(getattr(theory, part))[clear], 0.04
        )
    signal = sum(getattr(draws, part) for part in PARTS)
    agree(signal[:, places[clear]], np.asarray(theory.overlaps)[clear], 0.04)
    assert (np.asarray(theory.other_overlaps) > 0).tolist() == [state == "outside"] * len(x)

    # No outlier is missed: all other eigenvalues are in the bulk, or in an atom at zero.
    rest = draws.eigenvalues.mean(0)[(x < left).sum() : -(x > right).sum() or None]
    rest = rest[abs(rest) > 1e-9]
    assert left - 0.03 * width < rest[0] and rest[-1] < right + 0.03 * width
    if ratio < 1:
        # Below the transition no eigenvector is aligned with the teacher.
        extremes = abs(draws.eigenvalues.mean(0)) > 0.05 * width
        assert np.max(np.asarray(theory.teacher_overlaps), initial=0) < 0.1
        assert draws.teacher_overlaps.mean(0)[extremes].max() < 0.1
    if ratio == 30:
        assert theory.teacher_overlaps.max() > 0.3


@pytest.mark.parametrize("clip", [0.1, 3.0, 100.0])
def test_no_negative_outlier_when_the_student_is_the_teacher(clip):
    model = small_model(0, TEACHER_ROWS, hf.models.he2)
    theory = predict(model, model, clip=clip)
    assert theory.status and theory.clipped_fraction > 0
    assert theory.edges[0] >= 0 and theory.locations.min() >= 0


def test_raw_and_clipped_never_share_a_label():
    model = small_model(0, TEACHER_ROWS, hf.models.he2)
    raw, clipped = predict(model, model, clip=None), predict(model, model, clip=3)
    assert (raw.label, clipped.label) == ("raw", "clipped at 3")
    assert raw.status.name == "unreliable" and np.isnan(raw.edges).all() and not raw.locations.size
    assert raw.evidence["edges"] is hf.Evidence.CONJECTURE
    assert clipped.evidence["edges"] is hf.Evidence.THEOREM
    bounded = predict(STUDENTS["inside"], clip=None)
    assert bounded.status and bounded.label == "raw"


def test_errors_cover_the_gap_to_a_finer_rule():
    rough = predict(
        STUDENTS["inside"], ratio=30.0, samples=1024, errors=True, key=jax.random.key(1)
    )
    fine = predict(STUDENTS["inside"], ratio=30.0, samples=4096)
    edges, locations = rough.estimate("edges"), rough.estimate("locations")
    assert (abs(edges.mean - fine.edges) < 4 * edges.error).all()
    assert abs(locations.mean[-1] - fine.locations[-1]) < 4 * locations.error[-1] < 0.5
    assert np.isnan(fine.estimate("locations").error).all()


def test_agreement_tells_the_right_ratio_from_a_wrong_one():
    student = STUDENTS["inside"]
    draws = [measure(student, 30.0, seed) for seed in range(4)]
    right, wrong = (
        hf.spectra.agreement(predict(student, ratio=ratio, samples=1024), draws)
        for ratio in (30.0, 3.0)
    )
    assert right.agrees.all() and right.distance.mean < 0.02
    assert not wrong.agrees.all() and wrong.distance.mean > 0.1
    with pytest.raises(ValueError, match="at least two"):
        hf.spectra.agreement(predict(student), draws[:1])


def test_any_loss_with_no_finite_parameters():
    loss = lambda _, h, z: (h @ h) * (z[0] ** 2 - 1) / (z[0] ** 2 + 1) / 2
    state = {"overlap": [[0.0]], "gram": [[0.0]], "ratio": 2, "clip": None}
    theory = hf.spectra.predict_from_loss(loss, None, **state, samples=256, errors=False)
    np.testing.assert_allclose([*theory.locations, *theory.overlaps], scalar_outlier(2), 0.01)
    with pytest.raises(ValueError, match="No weights have"):
        hf.spectra.predict_from_loss(loss, None, **state | {"overlap": [[1.0]]})
    with pytest.raises(ValueError, match="z 1, reads past the end"):
        hf.spectra.predict_from_loss(lambda _, h, z: h[0] * z[1], None, **state)


def test_measure_is_the_spectrum_of_the_autodiff_hessian():
    student, random = STUDENTS["outside"], np.random.default_rng(0)
    inputs = random.normal(size=(40, DIMENSION))
    W = np.pad(student.W, ((0, 0), (0, DIMENSION - 3)))
    flat, unravel = ravel_pytree((W, student.head))

    @eqx.filter_jit
    def exact(flat):
        model = lambda flat: hf.ThreeLayer.from_parts(*unravel(flat))
        labels = jax.vmap(TEACHER)(inputs)
        return jax.hessian(lambda flat: ((jax.vmap(model(flat))(inputs) - labels) ** 2).mean() / 2)(
            flat
        )

    values, vectors = np.linalg.eigh(exact(flat))
    found = hf.spectra.measure(student, TEACHER, inputs, clip=None)
    np.testing.assert_allclose(found.eigenvalues, values, atol=1e-10)
    columns = (vectors[: W.size, -1].reshape(W.shape) ** 2).sum(0)
    parts = [getattr(found, part)[-1] for part in PARTS]
    np.testing.assert_allclose(parts, [columns[:2].sum(), columns[2], 1 - columns.sum()], atol=1e-9)
    assert found.label == "raw" and found.clip_effect == 0
    clipped = hf.spectra.measure(student, TEACHER, inputs, clip=CLIP)
    assert 0 < abs(clipped.eigenvalues - values).max() <= clipped.clip_effect
    with pytest.raises(ValueError, match="max_bytes"):
        hf.spectra.measure(student, TEACHER, inputs, clip=None, max_bytes=1000)


def test_clipping_is_a_congruence():
    matrix = np.array([[5.0, 1.0, 2.0], [1.0, -0.5, 0.3], [2.0, 0.3, 4.0]])

    def loss(head, h, z):
        both = jax.numpy.append(h, head)
        return z[0] * both @ matrix @ both / 2

    z = [[1.0], [0.1], [0.1], [0.1], [0.1]]
    found = hf.spectra.hessian_blocks(loss, 0.0, np.ones((5, 2)), z, clip=2, mesh=hf.device_mesh())
    values, axes = np.linalg.eigh(matrix[:2, :2])
    shrink = axes * np.minimum(1, 2 / abs(values)) ** 0.5 @ axes.T
    np.testing.assert_allclose(found.blocks[0], shrink @ matrix[:2, :2] @ shrink)
    np.testing.assert_allclose(found.mixed[0], matrix[2:, :2] @ shrink)
    np.testing.assert_allclose(found.blocks[4], 0.1 * matrix[:2, :2])
    np.testing.assert_allclose(found.head_hessian, [[4 * 0.28]])
    assert found.clipped_fraction == pytest.approx(0.2) and found.label == "clipped at 2"
    assert found.clip_effect == pytest.approx((values[-1] - 2) / 5)


def test_blocks_that_jump_open_a_gap():
    # Two sizes of block make two bands.
    loss = lambda _, h, z: h[0] ** 2 / 2 * jnp.where(abs(z[0]) > 0.3, 1.0, 40.0)
    moments = {"overlap": np.zeros((1, 1)), "gram": np.zeros((1, 1))}
    options = {"ratio": 0.3, "clip": None, "samples": 1024, "errors": False}
    found = hf.spectra.predict_from_loss(loss, None, **moments, **options)
    assert len(found.bulk.bands(connected=True)) == len(found.bulk.bands()) == 2


def test_results_stored_by_version_0_1_open_whole():
    path = Path(__file__).parents[1] / "data/spectra_v1.safetensors"
    stored = Packed.load(path, "results").unpack()
    spectrum, prediction = stored["spectrum"], stored["prediction"]
    np.testing.assert_allclose(prediction.estimate("locations"), [[0.604712], [1.0977e-4]], 1e-4)
    assert spectrum.outliers.mean == pytest.approx([-1.71244], rel=1e-5)
    assert 0 < spectrum.spikes["right"].chance_beyond(7.0) < 1
