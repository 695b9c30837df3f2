"""Random orders and disjoint splits of examples, and passes over their rows."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._core.checks import check_count
from ..._core.random import generator_of
from .batches import Batch
from .examples import Example, Examples, as_examples

Progress = Callable[[str, int, int], None]
"""Called as `progress(label, done, total)`, first with `done = 0`."""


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
    unique = distinct(given)
    if check_count("held_out", held_out) >= len(unique):
        raise ValueError(
            f"Holding out {held_out} of {len(unique)} distinct example(s) leaves none. Add "
            "examples, or hold out fewer."
        )
    aside = set(map(_wording, unique[:held_out]))
    rest = [example for example in given if _wording(example) not in aside]
    if copies := len(given) - held_out - len(rest):
        warnings.warn(f"{copies} copies of examples that are set aside are left out.", stacklevel=2)
    return rest, unique[:held_out]


def distinct(examples: Iterable[Example]) -> list[Example]:
    """One example of each wording, in the order of their first appearance."""
    return list({_wording(example): example for example in examples}.values())


def unseen(examples: list[Example], seen: Iterable[Example], kind: str, role: str) -> list[Example]:
    """The examples that are not among those `seen`, with a count of the others as a warning."""
    known = set(map(_wording, seen))
    kept = [example for example in examples if _wording(example) not in known]
    if not kept:
        raise ValueError(f"Every {kind} example is also {role}. Give other ones.")
    if shared := len(examples) - len(kept):
        warnings.warn(
            f"{shared} {kind} example(s) are also {role}, and are left out.", stacklevel=3
        )
    return kept


def _wording(example: Example) -> tuple[str, str]:
    """What makes two examples the same one, whatever their spacing and their file's format."""
    return " ".join(example.prompt.split()), " ".join(example.completion.split())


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


def per_example(row: Batch, values: ArrayLike) -> np.ndarray:
    """Sums over each example of one row, for values given at its supervised places."""
    starts = (np.asarray(row.positions)[0] == 0) & np.asarray(row.real)[0]
    owners = (np.cumsum(starts) - 1)[np.asarray(row.places)[0]]
    return np.bincount(owners, np.asarray(values, float)[0], starts.sum())
