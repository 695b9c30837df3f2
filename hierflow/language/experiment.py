"""What fitting and diagnosis share: disjoint splits, the choice of gates, and progress."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from .. import control, optim
from .._core.checks import check_choice, check_count
from .._core.random import generator_of
from .batches import Batch, Usage, pack
from .examples import Example, Examples, as_examples
from .model import LanguageModel, check_controller
from .observables import LogitObservable, completion_loss

Progress = Callable[[str, int, int], None]
"""Called as `progress(label, done, total)`, first with `done = 0`."""

_SALIENCY_ROWS = 32
_CALIBRATION_EXAMPLES = 32
_DIMENSIONS_PER_GATE = 8
_TANGENT_TOKENS = 4096


def silent(label: str, done: int, total: int) -> None:
    """The progress function that shows nothing."""


def shuffled(examples: Examples, key: PRNGKeyArray) -> list[Example]:
    """The examples in a random order, since files are often sorted by topic or label."""
    given = as_examples(examples)
    return [given[index] for index in generator_of(key).permutation(len(given))]


def split_examples(
    examples: Examples, held_out: int, *, key: PRNGKeyArray
) -> tuple[list[Example], list[Example]]:
    """A random split into the rest and `held_out` distinct examples, both shuffled.

    Further copies of a held-out example are left out of both, so that the two are disjoint.
    """
    given = shuffled(examples, key)
    distinct = list(dict.fromkeys(given))
    if check_count("held_out", held_out) >= len(distinct):
        raise ValueError(
            f"Holding out {held_out} of {len(distinct)} distinct example(s) leaves none. Add "
            "examples, or hold out fewer."
        )
    aside = dict.fromkeys(distinct[:held_out])
    return [example for example in given if example not in aside], list(aside)


@functools.cache  # One object for each name, so that its compiled update is used again.
def weight_optimizer(name: str) -> optax.GradientTransformation | None:
    """The weight step that `"sgd"`, `"adam"` or `"muon"` names, at a rate of one.

    `"sgd"` gives `None`, which is plain descent to `hf.control`. `"muon"` takes the unit-RMS polar
    factor in each block's matrices, and Adam's step in the embeddings, the head and the vectors.
    """
    check_choice("optimizer", name, ("sgd", "adam", "muon"))
    if name != "muon":
        return None if name == "sgd" else optax.adam(1.0)

    def labels(model: Any) -> Any:
        def label(path: Any, leaf: Any) -> str:
            return "blocks" if jax.tree_util.GetAttrKey("blocks") in path else "tables"

        return jax.tree.map_with_path(label, model)

    return optim.muon(1.0, labels=labels, exclude=["tables"], vector_optimizer=optax.adam(1.0))


def counted(rows: Iterator[Batch], total: int, label: str, progress: Progress) -> Iterator[Batch]:
    """The first `total` rows, reported as they are used."""
    progress(label, 0, total)
    for done, row in enumerate(itertools.islice(rows, total), 1):
        yield row
        progress(label, done, total)


def epochs(batch: Batch, key: PRNGKeyArray) -> Iterator[Batch]:
    """Rows without end, in a new order on each pass."""
    random = generator_of(key)
    while True:
        yield from (batch[row] for row in random.permutation(len(batch)))


@dataclasses.dataclass(frozen=True)
class GateChoice:
    """The user's controller, or how to select a new one."""

    controller: control.Controller | None
    gates: int | None
    hook: str | None
    select: str | None
    box: float | None

    def size(self, model: LanguageModel, default: int) -> int:
        """The number of gates, once the options are known to fit the model and each other."""
        check_controller(model, self.controller)
        if self.controller is not None:
            for name in ("gates", "hook", "select", "box"):
                if getattr(self, name) is not None:
                    raise ValueError(f"Give a controller or {name}, not both: it fixes its {name}.")
            return self.controller.size
        if self.gates is None:
            return min(default, model.config.blocks * model.config.width)
        return check_count("gates", self.gates)

    def make(
        self, model: LanguageModel, size: int, batch: Batch, key: PRNGKeyArray, progress: Progress
    ) -> control.Controller:
        """The controller. Saliency is that of the first rows, which are a random sample."""
        if self.controller is not None:
            return self.controller
        scored = self.select != "random" and size < model.config.blocks * model.config.width
        rows = min(len(batch), _SALIENCY_ROWS)
        controller = control.select_gates(
            model,
            completion_loss,
            counted(iter(batch), rows, "Selecting gates", progress if scored else silent),
            gates=size,
            by=self.select or "saliency",
            sites=model.decoder.sites(self.hook or "output"),
            key=key,
            box=0.05 if self.box is None else self.box,
            weight=Batch.count,
        )
        return controller.with_values(np.zeros(size, model.decoder.embedding.dtype))


def support_and_calibration(
    model: LanguageModel,
    support: Examples,
    calibration: Examples | None,
    sizes: tuple[int | None, int | None],
    observable: LogitObservable,
    gates: int,
    key: PRNGKeyArray,
    **packing: Any,
) -> list[tuple[Batch, Usage]]:
    """Both packed sets. Without a calibration set, one is split off the support."""
    support_size, calibration_size = sizes
    support = as_examples(support)
    pool = list(dict.fromkeys(shuffled(support if calibration is None else calibration, key)))
    if calibration is None and len(pool) < 2:
        raise ValueError("One example cannot be split into support and calibration; add another.")
    if calibration_size is None:
        most = min(len(pool) // (2 if calibration is None else 1), _CALIBRATION_EXAMPLES)
        calibration_size = _enough(model, pool[:most], observable, gates, packing)
    check_count("calibration_size", calibration_size)
    if calibration is None:
        available = len(support)
        support, observed = split_examples(support, calibration_size, key=key)
        totals = (available, available)
    else:
        support, observed = shuffled(support, key), pool[:calibration_size]
        totals = (len(support), len(pool))
    if support_size is not None:
        support = support[: check_count("support_size", support_size)]
    if shared := len(set(support) & set(observed)):
        warnings.warn(f"{shared} calibration example(s) are also in the support.", stacklevel=3)
    packed = [pack(model, examples, **packing) for examples in (support, observed)]
    return [
        (batch, dataclasses.replace(usage, available=total))
        for (batch, usage), total in zip(packed, totals)
    ]


def memory_options(calibration: Batch, mesh: Mesh | None) -> dict[str, Any]:
    """Options of `hf.control` that bound the activations held, however many rows are observed."""
    tangents = int(np.clip(_TANGENT_TOKENS // np.shape(calibration.tokens)[1], 1, 16))
    if len(calibration) == 1:
        return {"tangents": tangents, "chunk_size": None, "mesh": None}
    return {"tangents": tangents, "chunk_size": 1, "mesh": mesh}


def _enough(
    model: LanguageModel,
    pool: list[Example],
    observable: LogitObservable,
    gates: int,
    packing: dict[str, Any],
) -> int:
    """The fewest examples that put `D` well above `k`; the tangent's cost grows with them."""
    with warnings.catch_warnings(action="ignore"):  # Packing the chosen examples warns again.
        batch, usage = pack(model, pool, **{**packing, "batch_tokens": 1})
    ends = np.cumsum(np.concatenate([per_example(row, row.supervised) for row in batch]))
    per_token = observable.dimension(model, batch) // usage.tokens
    needed = 1 + int(np.searchsorted(ends * per_token, _DIMENSIONS_PER_GATE * gates))
    return min(needed + usage.available - usage.examples, len(pool))


def per_example(row: Batch, values: Any) -> np.ndarray:
    """Sums over each example of one row, for values given at its supervised places."""
    starts = (np.asarray(row.positions)[0] == 0) & np.asarray(row.real)[0]
    owners = (np.cumsum(starts) - 1)[np.asarray(row.places)[0]]
    return np.bincount(owners, np.asarray(values, float)[0], starts.sum())
