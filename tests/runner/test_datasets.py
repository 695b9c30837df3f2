"""A data file in any usual form gives the data of its clean form."""

import numpy as np
import pytest

from hierflow.runner import load_data

RANDOM = np.random.default_rng(0)
# Smooth in both directions, as photographs are, and whole numbers that float16 holds exactly.
IMAGES = RANDOM.integers(-4, 5, (60, 12, 12, 3)).cumsum(1).cumsum(2) + 1000
LABELS = np.arange(60) % 3


def load(tmp_path, x, y=LABELS, **options):
    cut, notes = 2 * len(x) // 3, []
    np.savez(tmp_path / "d.npz", x_train=x[:cut], y_train=y[:cut], x_test=x[cut:], y_test=y[cut:])
    return load_data(tmp_path / "d.npz", note=notes.append, **options), notes


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "respell",
    [
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: np.moveaxis(x, -1, 1),
        lambda x: x.reshape(60, -1),
        lambda x: np.moveaxis(x, -1, 1).reshape(60, -1),
    ],
    ids=["float16", "big-endian", "channels first", "flat", "flat with channels first"],
)
def test_images_are_averaged_over_blocks_in_any_form(tmp_path, respell, channels):
    images = IMAGES[..., :channels]
    blocks = images.reshape(60, 6, 2, 6, 2, channels).mean((2, 4)).reshape(60, -1)
    blocks -= blocks[:40].mean(0)
    data = load(tmp_path, respell(images), most_inputs=36 * channels)[0]
    np.testing.assert_allclose(data.held_out.x, blocks[40:] / blocks[:40].std(), atol=1e-9)


def test_a_long_row_that_is_no_image_is_refused(tmp_path):
    with pytest.raises(ValueError, match="50 numbers, above the limit of 9"):
        load(tmp_path, IMAGES.reshape(60, -1)[:, :50], most_inputs=9)


def test_a_cut_keeps_every_class(tmp_path):
    y = np.zeros(600, int)
    y[:8] = y[400:408] = [1, 1, 2, 2, 3, 3, 4, 4]
    data = load(tmp_path, np.c_[y, RANDOM.normal(size=600)], y, most_examples=8)[0]
    assert len(data.y) == 8 and set(data.y.tolist()) == set(data.held_out.y.tolist()) == {*range(5)}
    assert np.corrcoef(data.x[:, 0], data.y)[0, 1] == pytest.approx(1)
    with pytest.raises(ValueError, match="to keep every class, must be at least 5"):
        load(tmp_path, RANDOM.normal(size=(600, 2)), y, most_examples=4)


@pytest.mark.parametrize("kind", ["U", "S"])
def test_spaces_around_a_name_are_dropped_and_case_is_pointed_out(tmp_path, kind):
    names = np.array(["finch", "heron", "robin", " finch", "heron ", "robin\r"] * 10, kind)
    data, notes = load(tmp_path, IMAGES, names)
    assert data.y.tolist() == LABELS[:40].tolist() and not notes
    data, (note,) = load(tmp_path, IMAGES, np.array(["Heron", "finch", "heron"] * 20, kind))
    assert data.y.tolist() == LABELS[:40].tolist() and "['Heron', 'heron'] differ only" in note
