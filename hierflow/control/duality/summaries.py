"""Statistics over repeated diagnoses."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ..._core.results import Estimate

Rows = Sequence[Mapping[str, object]]


def summarise(
    rows: Rows, columns: Mapping[str, str] | Sequence[str], *, quartiles: bool = False
) -> dict[str, float | str]:
    """One table row from independent diagnoses, each given as its `summary()`.

    Args:
        rows: The diagnoses, with any further columns of your own.
        columns: The columns to summarise, or a new name for each.
        quartiles: Give the median, `name_low` and `name_high`, not the mean and `name_error`.

    Returns:
        Those statistics, the count of each verdict in words, and in `left_out` the most values
        that a column lost to a zero field, or because they were not finite after a failed solve.
    """
    names = columns if isinstance(columns, Mapping) else dict(zip(columns, columns))
    line: dict[str, float | str] = {}
    lost = 0
    for column, name in names.items():
        values = np.array([row[column] for row in rows if row["verdict"] != "zero_field"], float)
        kept = values[np.isfinite(values)]
        lost = max(lost, len(rows) - len(kept))
        if quartiles:
            found = np.quantile(kept if kept.size else [np.nan], [0.5, 0.25, 0.75]).tolist()
            line |= dict(zip([name, f"{name}_low", f"{name}_high"], found))
        else:
            line |= Estimate.of(kept).columns(name)
    verdicts = collections.Counter(row["verdict"] for row in rows).most_common()
    return line | {"verdicts": ", ".join(f"{n} {name}" for name, n in verdicts), "left_out": lost}


def concordance(rows: Rows, first: str, second: str, within: Sequence[str] = ()) -> tuple[int, int]:
    """How many pairs of rows two columns put in the same order, and how many pairs there are.

    Only rows that agree in the columns `within` are paired, and ties are left out. Half of the
    pairs agree by chance. Pairs share rows, so they are not independent trials.
    """
    values = np.array([[row[first], row[second]] for row in rows], float)
    signs = [
        np.sign(values[i] - values[j]).prod()
        for i, j in itertools.combinations(range(len(rows)), 2)
        if all(rows[i][name] == rows[j][name] for name in within)
    ]
    return signs.count(1), signs.count(1) + signs.count(-1)
