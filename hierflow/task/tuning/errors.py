"""The errors by which a tuning judges its runs: how users name them, and how they are read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from ..._core.signatures import required
from ..._core.trees import flatten_named, replaced
from ...dynamics.calling import KEYWORDS, Observables, check_observables
from ..evolution import Evolution
from ..observables import SampleMean, TestLoss
from ..task import Task

Errors = str | Sequence[str] | Callable[..., PyTree] | Mapping[str, Callable[..., PyTree]] | None

_FUNCTION_RECORD = "errors"
"""The record of a function that is given alone. Its own name may be that of a built-in record."""

_ON_VALIDATION = "on validation: "


class Curves(NamedTuple):
    """The errors of one evolution. `names` is `None` for the sectors of a Hermite expansion."""

    errors: Float[np.ndarray, "seeds time errors"]
    names: tuple[str, ...] | None
    risks: Float[np.ndarray, " seeds"]


def check_errors(errors: Errors) -> None:
    """Refuse anything but the forms that `Tuning` documents."""
    if errors is None or isinstance(errors, str) or callable(errors):
        return
    if isinstance(errors, Mapping) and errors and all(map(callable, errors.values())):
        return
    if isinstance(errors, Sequence) and errors and all(isinstance(x, str) for x in errors):
        return
    raise TypeError(
        'errors must be the name of a record such as "test_loss", a list of names, an observable, '
        f"or a dict of observables by name, but it is {errors!r}."
    )


def observables_for(errors: Errors) -> Observables:
    """What `evolve` must record beyond its own records."""
    if isinstance(errors, Mapping):
        return errors
    return {_FUNCTION_RECORD: errors} if callable(errors) else {}


def reported(report: Observables | None) -> Observables:
    """The observables of `report=`, where a function of an output and a label is a mean."""

    def is_of_samples(function: Callable) -> bool:
        return not isinstance(function, SampleMean) and bool(set(required(function)[1:]) - KEYWORDS)

    functions = check_observables(report, ())
    return {name: SampleMean(f) if is_of_samples(f) else f for name, f in functions.items()}


def on_validation(errors: Errors, task: Task, key: PRNGKeyArray) -> tuple[Task, Observables]:
    """The task to search on, and for each error that reads its test set the same on validation."""
    test = getattr(task.data, "held_out", None)
    twins: dict[str, Callable] = {}
    for name, function in observables_for(errors).items():
        if isinstance(function, SampleMean) and function.samples == "test":
            twins[_ON_VALIDATION + name] = SampleMean(function.function, "validation")
        elif isinstance(function, TestLoss) and function.task.data.held_out is test:
            twins[_ON_VALIDATION + name] = SampleMean(function.task.score, "validation")
    names = [errors] if isinstance(errors, str) else errors if isinstance(errors, Sequence) else []
    if not (twins or errors is None or "test_loss" in names):
        return task, {}
    data = task.data.for_tuning(key)
    has_validation = getattr(data, "validation", None) is not None
    return replaced(task, data=data), twins if has_validation else {}


def read_curves(errors: Errors, evolution: Evolution, timed: bool, choosing: bool) -> Curves:
    """The named errors side by side. `timed` says whether there are thresholds."""
    runs = evolution.runs
    if choosing and "validation_loss" in runs:
        twins = {_ON_VALIDATION + name: name for name in runs} | {"validation_loss": "test_loss"}
        runs = runs | {own: runs[twin] for twin, own in twins.items() if {twin, own} <= set(runs)}
    if errors is None:
        by_sector = timed and "sector_errors" in runs
        loss = next(name for name in ("test_loss", "validation_loss", "train_loss") if name in runs)
        curves = read_curves("sector_errors" if by_sector else loss, evolution, timed, choosing)
        return curves._replace(risks=_unless_diverged(runs[loss][:, -1], evolution))

    records = _records(errors, runs)
    columns, names = [], []
    for title, record in records.items():
        for path, leaf in zip(*flatten_named(record)[:2]):
            name = ".".join(filter(None, (title, path))) or "error"
            column = leaf.reshape(*leaf.shape[:2], -1)
            count = column.shape[-1]
            names += [name] if count == 1 else [f"{name}[{i}]" for i in range(count)]
            columns.append(column)
    stacked = np.concatenate(columns, axis=-1)
    risks = _unless_diverged(stacked[:, -1].sum(-1), evolution)
    return Curves(stacked, None if list(records) == ["sector_errors"] else tuple(names), risks)


def _records(errors: Errors, runs: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The records that `errors` refers to, by the name under which they are reported."""
    if callable(errors):
        record, name = runs[_FUNCTION_RECORD], getattr(errors, "__name__", "")
        # The keys of a dict name its entries, and a lambda has no name.
        return {name if name.isidentifier() and not isinstance(record, Mapping) else "": record}
    names = [errors] if isinstance(errors, str) else list(errors or ())
    if missing := [name for name in names if runs.get(name) is None]:
        recorded = sorted(name for name, record in runs.items() if record is not None)
        raise ValueError(
            f"This task records {recorded}, but not {missing[0]!r}. Give one of those as errors=, "
            "or an observable."
        )
    return {name: runs[name] for name in names}


def _unless_diverged(risks: np.ndarray, evolution: Evolution) -> np.ndarray:
    """An error such as the share of wrong labels can stay finite in a run that has diverged."""
    return np.where(evolution.diverged, np.inf, risks)
