"""The real-data recipe, its statistic, and its reader of data sets."""

import numpy as np
import pytest

import hierflow as hf


def test_the_curves_part_in_the_order_of_the_ladder(tmp_path):
    found = hf.runner.run_recipe("real-data", tmp_path / "run", quick=True)
    pooled, twin, real, lazy = found.arrays["losses"].mean(2).swapaxes(0, 1)
    np.testing.assert_allclose([pooled[:, 0], twin[:, 0], lazy[:, 0]], [real[:, 0]] * 3, rtol=1e-5)
    assert (pooled[:, -1] > 1.1 * twin[:, -1]).all() and (twin[:, -1] > 1.1 * real[:, -1]).all()
    beyond = [row for row in found.tables["partings"] if row["structure"].startswith("more")]
    tuned, null = ([row for row in beyond if row["setting"] == name] for name in ("tuned", "null"))
    assert len(null) == 3 and all(a["gap_low"] > b["gap_high"] for a, b in zip(tuned, null))
    assert "Muon from step" in found.answer
    assert found.summary["limit_against_twin"] == "agree"


def test_curves_part_at_their_last_crossing_of_the_margin():
    lower, shares = np.tile([4.0, 3, 2, 2], (5, 1)), np.array([0, 0.2, 0.05, 0.15])
    lower[:, 0] += np.arange(5) / 100  # Seeds that are all one run would have no interval.
    early, found, never = (
        hf.dynamics.Parting.of(lower * (1 + shares), lower, [0, 10, 20, 30], margin)
        for margin in (0.01, 0.1, 0.3)
    )
    np.testing.assert_allclose([found.step, found.loss], [[25] * 3, [2] * 3])
    assert never.step.value == np.inf and never.status
    assert [early.against(found), never.against(early), found.against(never)] == [1, -1, 0]
    assert not hf.dynamics.Parting.of(lower * np.nan, lower, range(4), margin=0.1).status


IMAGES = np.random.default_rng(0).integers(256, size=(30, 6, 6), dtype=np.uint8)
LABELS = np.arange(30) % 3
CLEAN = {
    "x_train": IMAGES[:21],
    "y_train": LABELS[:21],
    "x_test": IMAGES[21:],
    "y_test": LABELS[21:],
}


def load(tmp_path, arrays, **options):
    np.savez(tmp_path / "data.npz", **arrays)
    return hf.runner.load_data(tmp_path / "data.npz", **options)


@pytest.mark.parametrize(
    "respell",
    [
        lambda name, x: (name.replace("x_", "X_"), x),
        lambda name, x: (name, x[:, None] + 1.0 if name[0] == "y" else x[..., None] / 255),
        lambda name, x: (name, np.eye(3)[x] if name[0] == "y" else x),
        lambda name, x: (name, np.array(["ant", "bee", "cat"])[x] if name[0] == "y" else x),
    ],
    ids=["capitals", "columns from one", "one-hot", "names"],
)
def test_a_file_in_another_usual_form_gives_the_same_data(tmp_path, respell):
    data = load(tmp_path, dict(respell(*item) for item in CLEAN.items()))
    centred = (IMAGES - IMAGES[:21].mean(0)).reshape(30, -1)
    np.testing.assert_allclose(data.held_out.x, centred[21:] / centred[:21].std(), atol=1e-12)
    assert data.y.tolist() + data.held_out.y.tolist() == LABELS.tolist()


def test_what_is_left_out_or_reduced_is_said(tmp_path):
    notes, leaking = [], CLEAN | {"x_test": IMAGES[18:27]}
    data = load(tmp_path, leaking, most_examples=12, most_inputs=9, note=notes.append)
    assert (data.x.shape, data.held_out.x.shape) == ((12, 9), (6, 9))
    assert [note[:15] for note in notes] == [
        "3 test examples",
        "Of the 21 train",
        "The images are ",
    ]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"y_test": None}, "but: it holds x_train, y_train, x_test"),
        ({"y_train": LABELS[:20]}, "21 examples"),
        ({"y_test": LABELS[21:] + 1}, "the class 3"),
        ({"y_train": np.arange(21.0)}, "two or more examples"),
        ({"x_test": IMAGES[21:] * np.nan}, "x_test must be finite"),
        ({"x_test": IMAGES[21:] / 255}, "scaled differently"),
        ({"x_test": np.array([object()] * 9)}, "Object arrays cannot be loaded"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, {name: x for name, x in (CLEAN | change).items() if x is not None})
