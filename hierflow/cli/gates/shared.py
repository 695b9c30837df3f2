"""What the `hierflow gates` commands share: from flags to inputs, and from rows to a table."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ... import control, language, runner
from ...language.gating.locks import claimed
from ...runner.devices import computing_on, find_devices
from . import options as flags
from .console import Console

# A command's result, and the same as text.
Outcome = tuple[dict[str, Any], str]

_SOLVERS = {
    "auto": control.AutoSolver,
    "direct": control.DirectSolver,
    "primal": control.PrimalCG,
    "dual": control.DualCG,
}


def precision(options: flags.Weights) -> str:
    """The type that is computed in."""
    return "float64" if options.dtype == "float64" else "float32"


@contextlib.contextmanager
def computing(options: flags.Weights) -> Iterator[None]:
    """The chosen hardware and precision, for a block."""
    with computing_on(find_devices(options.platform, None), precision(options)):
        yield


def key_of(seed: int) -> PRNGKeyArray:
    """The key of `--seed`."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2^32 - 1, but it is {seed}.")
    return jax.random.key(seed)


def read(path: Path, options: flags.Model | flags.MemoryAdd) -> list[language.Example]:
    """The examples that a flag names."""
    name, *task = str(path).split(":", 1)
    if name == "sample" and not path.is_file():
        return language.sample_examples(*task)
    return language.read_examples(path, encoding=options.encoding)


def load(options: flags.Weights, path: Path | None) -> tuple[language.LanguageModel, Any]:
    """The model, and any controller. The small file comes first, so that it can fail first."""
    controller = control.Controller.load(path) if path else None
    return language.load(
        options.model, **given(options, ("revision", "dtype", "ignore"))
    ), controller


def with_gates(
    options: flags.Experiment,
) -> tuple[language.LanguageModel, language.Gates | control.Controller]:
    """The model, and the controller to start from or the way to choose one."""
    model, start = load(options, options.controller)
    choice = given(options, ("gates", "sites", "select", "box"))
    if start is None:
        return model, language.Gates(count=choice.pop("gates", None), **choice)
    if choice:
        raise ValueError(f"Give --controller or --{min(choice)}, not both: it fixes the gates.")
    return model, start


def claim_target(path: Path, overwrite: bool, console: Console) -> None:
    """Keep other commands from writing `path`, and fail before the work, not after it."""
    if path.is_dir():
        raise IsADirectoryError(f"--out must name a file, but {path} is a folder.")
    console.held.enter_context(claimed(path))
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Give another --out, or --overwrite.")


def given(options: object, names: Sequence[str]) -> dict[str, Any]:
    """The flags that have a value. The others keep the library's defaults."""
    values = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    return {name: v for name, v in values.items() if not isinstance(v, tuple) or v}


def packing_flags(options: flags.Examples) -> dict[str, Any]:
    """The fields of a `Packing` that the flags set."""
    if options.end_token and options.no_end_token:
        raise ValueError("Give --end-token or --no-end-token, not both.")
    values = given(options, ("batch_tokens", "max_length", "chat"))
    if options.end_token or options.no_end_token:
        values["end_token"] = options.end_token
    return values


def duality_arguments(
    options: flags.Experiment,
    examples: list[language.Example],
    *,
    size: int | None,
    mesh: Mesh | None = None,
    **defaults: float,
) -> dict[str, Any]:
    """The support, calibration, packing and solver that the flags describe."""
    values: dict[str, Any] = defaults | given(options, list(vars(options)))
    if ":" in values.get("optimizer", ""):
        values["optimizer"] = runner.load_optimizer(values["optimizer"])[1](1.0)
    kind = values.get("observable", "top-k").replace("-", "_")
    values["observable"] = language.LogitObservable(kind, **given(options, ("top_k",)))
    observed = read(options.calibration, options) if options.calibration else None
    support = values | {"examples": examples, "size": size}
    calibration = values | {"examples": observed, "size": options.calibration_size, "mesh": mesh}
    solver = _SOLVERS[values.get("method", "auto")]
    return {
        "support": language.Support(**_fields_of(language.Support, support)),
        "calibration": language.Calibration(**_fields_of(language.Calibration, calibration)),
        "packing": language.Packing(**packing_flags(options)),
        "solver": solver(**_fields_of(solver, values)),
    }


def _fields_of(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are fields of an option object's class."""
    return {f.name: values[f.name] for f in dataclasses.fields(cls) if f.name in values}


def table(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """The rows as aligned text."""
    names = list(columns or rows[0])
    cells = [names, *([_cell(row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
