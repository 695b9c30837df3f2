"""What `--data` names: labelled examples in an archive or a package. And a network for them."""

import functools
import importlib
import math
import random
import unicodedata
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

from .._core.checks import MAX_BYTES, check_count
from ..task import Dataset, Task

Note = Callable[[str], None]

_NAMES = ("x_train", "y_train", "x_test", "y_test")
_TEST_DIGITS = 500
_SAMPLED_IMAGES = 100
_MOST_SCALE_RATIO = 10  # Beyond it, one set was probably divided by 255 and the other not.


def load_data(
    path: str | Path | None = None,
    *,
    batch_size: int | None = None,
    most_examples: int | None = None,
    most_inputs: int | None = None,
    note: Note = warnings.warn,
) -> Dataset:
    """A classification data set, ready for a network that takes vectors.

    Inputs are flattened, centred, and divided by one number so that their mean square is one, all
    from the training examples alone. Labels become the classes `0, 1, ...`. A test example that
    also occurs in training is left out.

    Args:
        path: A `.npz` file of at most 4 GiB with `x_train`, `y_train`, `x_test` and `y_test`, as
            Keras saves MNIST. Labels may be numbers, one-hot rows, or names, which are read without
            the spaces around them. By default these are the 1,797 digits of 8 x 8 pixels in
            scikit-learn (Alpaydin and Kaynak, UCI), of which the same 500 are always held out.
            "mnist1d" gives the 4,000 and 1,000 signals of MNIST-1D (Greydanus and Kobak).
        batch_size: As in `Dataset`, or all examples if there are fewer.
        most_examples: A larger training or test set is cut to a fixed random choice of this many,
            which keeps every class.
        most_inputs: Larger images are averaged over square blocks of pixels, down to this many.
            Their channels may come first or last, and square ones may be flat.
        note: Is told about anything that was left out or reduced, such as `study.note`.
    """
    x, y, x_test, y_test = _packaged(path) if path in (None, "mnist1d") else _read(Path(path or ""))
    y, y_test = _classes(y, y_test, note)
    seen = {row.tobytes() for row in x}
    is_new = np.array([row.tobytes() not in seen for row in x_test])
    if not is_new.any():
        raise ValueError("Every example of x_test also occurs in x_train, so none is held out.")
    if not is_new.all():
        note(f"{(~is_new).sum():,} test examples also occur in training, and are left out.")
        x_test, y_test = x_test[is_new], y_test[is_new]
    if most_examples is not None:
        check_count("most_examples, to keep every class,", most_examples, y.max() + 1)
        x, y = _choose(x, y, most_examples, "training", note)
        x_test, y_test = _choose(x_test, y_test, most_examples, "test", note)
    if most_inputs is not None and x[0].size > check_count("most_inputs", most_inputs):
        as_images = _image_layout(x, most_inputs, note)
        x, x_test = (_pooled(as_images(each), most_inputs) for each in (x, x_test))
        note(f"The images are averaged down to {' x '.join(map(str, x.shape[1:]))} pixels.")
    x, x_test = (np.reshape(each, (len(each), -1)).astype(float) for each in (x, x_test))
    mean = x.mean(0)
    scale = np.sqrt(np.mean((x - mean) ** 2)) or 1.0
    test = (x_test - mean) / scale, y_test
    return Dataset((x - mean) / scale, y, test, batch_size=batch_size and min(batch_size, len(x)))


def mlp_task(
    data: Dataset,
    width: int,
    depth: int,
    *,
    activation: Callable = jax.nn.relu,
    loss: Callable = optax.softmax_cross_entropy_with_integer_labels,
) -> Task:
    """Classifying what `load_data` gives with an `eqx.nn.MLP`, which each run draws anew."""
    inputs, classes = data.x.shape[1], int(data.y.max()) + 1

    def init(key: jax.Array) -> eqx.nn.MLP:
        return eqx.nn.MLP(inputs, classes, width, depth, activation, key=key)

    return Task(init(jax.random.key(0)), data=data, loss=loss, init=init)


def _packaged(name: object) -> tuple[np.ndarray, ...]:
    try:
        source = importlib.import_module("mnist1d.data" if name else "sklearn.datasets")
    except ImportError as error:
        raise ValueError(
            f'The default data come with the package {error.name}. Run pip install ".[data]" in '
            "the clone, or give --data FILE.npz."
        ) from None
    if name:
        # It seeds the global generators, which belong to the user.
        states = np.random.get_state(), random.getstate()
        signals = source.make_dataset()
        np.random.set_state(states[0])
        random.setstate(states[1])
        return tuple(signals[key] for key in ("x", "y", "x_test", "y_test"))
    digits = source.load_digits()
    test, train = np.split(np.random.default_rng(0).permutation(len(digits.target)), [_TEST_DIGITS])
    return digits.images[train], digits.target[train], digits.images[test], digits.target[test]


def _read(path: Path) -> tuple[np.ndarray, ...]:
    wanted = f"{path} must be a .npz file with the arrays {', '.join(_NAMES)}"
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise ValueError(f"it holds {size / 2**30:,.1f} GiB, above the limit of 4")
        with np.load(path) as archive:
            stored = {name.lower(): name for name in archive.files}
            if not set(_NAMES) <= set(stored) or len(stored) < len(archive.files):
                raise ValueError(f"it holds {', '.join(archive.files) or 'none'}")
            x, y, x_test, y_test = (archive[stored[name]] for name in _NAMES)
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{wanted}, but: {error}.") from None
    for name, inputs, labels in (("train", x, y), ("test", x_test, y_test)):
        if inputs.dtype.kind not in "biuf" or inputs.ndim < 2 or not inputs.size:
            raise ValueError(f"x_{name} must be numbers, one row or image for each example.")
        if labels.shape[:1] != inputs.shape[:1]:
            raise ValueError(
                f"x_{name} has {len(inputs)} examples, but y_{name} is {labels.shape}."
            )
        for letter, array in (("x", inputs), ("y", labels)):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(f"{letter}_{name} must be finite, but it holds NaN or infinity.")
    if x.shape[1:] != x_test.shape[1:]:
        raise ValueError(f"Inputs are {x.shape[1:]} in x_train, but {x_test.shape[1:]} in x_test.")
    spread, test_spread = x.std(dtype=float), x_test.std(dtype=float)  # Sums overflow in float16.
    if not 1 / _MOST_SCALE_RATIO <= (test_spread or 1) / (spread or 1) <= _MOST_SCALE_RATIO:
        raise ValueError(
            f"x_train and x_test are scaled differently: their deviations are {spread:.3g} and "
            f"{test_spread:.3g}."
        )
    common = np.result_type(x, x_test)
    return x.astype(common, copy=False), y, x_test.astype(common, copy=False), y_test


def _classes(y: np.ndarray, y_test: np.ndarray, note: Note) -> tuple[np.ndarray, np.ndarray]:
    """Each label's place among the sorted labels of the training set."""
    y, y_test = _one_label_each(y, "y_train"), _one_label_each(y_test, "y_test")
    if y.dtype.kind == y_test.dtype.kind == "U":
        names = np.union1d(y, y_test)
        folded = np.strings.lower(names)
        if alike := names[(folded[:, None] == folded).sum(1) > 1].tolist():
            note(f"The labels {alike} differ only in case, and count as different classes.")
    known, classes, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(known) < 2 or counts.min() < 2:
        raise ValueError(
            f"y_train must hold two or more classes of two or more examples, but it has "
            f"{len(known):,}, and {counts.min()} of the class {known[counts.argmin()].item()!r}."
        )
    if unknown := set(y_test.tolist()) - set(known.tolist()):
        raise ValueError(f"y_test has the class {min(unknown)!r}, which y_train lacks.")
    return classes, np.searchsorted(known, y_test)


def _one_label_each(labels: np.ndarray, name: str) -> np.ndarray:
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] == 1 and rows.dtype.kind in "SU":
        names = np.strings.decode(rows[:, 0]) if rows.dtype.kind == "S" else rows[:, 0]
        return np.array([unicodedata.normalize("NFC", name).strip() for name in names])
    if rows.shape[1] == 1:
        return rows[:, 0]
    if not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
        raise ValueError(f"{name} must hold one class, or one one-hot row, for each example.")
    return rows.argmax(1)


def _choose(
    x: np.ndarray, y: np.ndarray, most: int, name: str, note: Note
) -> tuple[np.ndarray, np.ndarray]:
    """At random, since files are often sorted by label."""
    if len(x) <= most:
        return x, y
    note(f"Of the {len(x):,} {name} examples, {most:,} are used.")
    shuffled = np.random.default_rng(0).permutation(len(x))
    # The first example of each class takes the place of the last ones, if it comes too late.
    is_other = np.ones(len(x), bool)
    is_other[np.unique(y[shuffled], return_index=True)[1]] = False
    rows = shuffled[np.sort(np.argsort(is_other, kind="stable")[:most])]
    return x[rows], y[rows]


def _image_layout(x: np.ndarray, most: int, note: Note) -> Callable[[np.ndarray], np.ndarray]:
    """The function that makes such inputs `(examples, height, width, channels)`."""
    shape = tuple(length for length in x.shape[1:] if length > 1)
    if len(shape) == 1:
        grey, colour = math.isqrt(shape[0]), math.isqrt(shape[0] // 3)
        shapes = [(grey, grey), (colour, colour, 3), (3, colour, colour)]
    else:
        shapes = [shape] * (len(shape) == 2 or len(shape) == 3 and min(shape[::2]) <= 4)
    shapes = [each for each in shapes if math.prod(each) == x[0].size]
    if not shapes:
        raise ValueError(
            f"An input has {x[0].size:,} numbers, above the limit of {most:,}. Raise the "
            "limit, or save images as (examples, height, width), which are averaged down."
        )

    def read(shape: tuple[int, ...], inputs: np.ndarray) -> np.ndarray:
        images = inputs.reshape(-1, *shape)
        return np.moveaxis(images, 1, -1) if len(shape) == 3 and shape[2] > 4 else images

    def roughness(shape: tuple[int, ...]) -> float:
        images = read(shape, x[:_SAMPLED_IMAGES]).astype(float)
        return sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (1, 2))

    # Flat colour images come in both orders. The wrong one makes neighbours of unrelated pixels.
    found = min(shapes, key=roughness)
    if len(shape) == 1:
        note(f"Each row of {shape[0]:,} numbers is read as an image of shape {found}.")
    return functools.partial(read, found)


def _pooled(images: np.ndarray, most: int) -> np.ndarray:
    """Means over the smallest square blocks that leave at most `most` numbers."""
    pooled, side = images, 1
    while pooled[0].size > most and max(pooled.shape[1:3]) > 1:
        side, pooled = side + 1, images.astype(np.float32)
        for axis in (1, 2):
            starts = np.arange(0, images.shape[axis], side)
            sizes = np.diff(starts, append=images.shape[axis])
            sums = np.add.reduceat(pooled, starts, axis)
            pooled = sums / sizes.reshape(-1, *[1] * (images.ndim - axis - 1))
    return pooled
