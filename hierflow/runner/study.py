"""What a recipe is handed: its key and devices, its checkpoints, and its report."""

import functools
import re
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from .._core import display
from .._core.files import atomic_path, write_bytes
from .._core.results import Estimate, Evidence
from ..dynamics import Interval
from .devices import to_host
from .report import Report
from .store import tables
from .store.checkpoints import Checkpoints
from .store.folder import ARRAYS, CONFIG, MODELS, REPORT, SUMMARY, VERSION, RunFolder
from .store.storage import Packed
from .store.values import plain, to_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Item = TypeVar("Item")
Levels = Evidence | Sequence[Evidence] | Mapping[str, Evidence] | None

_RESERVED = ("format_version", "answer", "notes", "non_finite")


class Study:
    """One run of a recipe, from `hierflow run`, `run_recipe` or `open_study`.

    With several processes, each runs the whole recipe and makes the same calls. Only the first
    writes.

    Attributes:
        key: The root random key, made from the seed.
        seed: The value of `--seed`.
        dtype: float32 or float64. It is also JAX's default float while the study runs.
        mesh: All devices of all processes, for any `mesh=` argument.
        quick: Whether `--quick` was given.
        evidence: Set it to give a level to the later tables and figures that name none.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        config: Mapping[str, Any],
        mesh: Mesh,
        checkpoints: Checkpoints,
    ):
        self.seed: int = config["seed"]
        self.key: PRNGKeyArray = jax.random.key(self.seed)
        self.dtype: np.dtype = np.dtype(config["dtype"])
        self.mesh = mesh
        self.quick: bool = config["quick"]
        self.evidence: Levels = None
        self._folder = folder
        self._report = Report(checkpoints.notes)
        self._checkpoints = checkpoints
        self._summary: dict[str, Any] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._tables: dict[str, Any] = {}
        self._files = {CONFIG, SUMMARY, ARRAYS, REPORT}
        self._start = time.monotonic()

    def stage(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, stored as a checkpoint. A resumed run reads it back instead.

        A resumed run skips `compute`, so it must change nothing outside itself and add only notes
        to the report. It is run again if its code, or a variable that it can reach, has changed.

        Args:
            name: Any text, used once in the study.
            compute: Returns arrays, numbers, strings and modules of those (a model, a result), in
                any nesting of dicts, lists and tuples. It may call `hf.evolve`, which then stores
                its progress as it goes. If it returns an `Evolution`, a resumed run calls it again
                for the task and the optimizer, and every `hf.evolve` in it returns at once.

        Returns:
            The same structure. Arrays outside modules come back as NumPy arrays.
        """
        return self._checkpoints.stage(name, compute)

    def stages(self, label: str, compute: Callable[[Any], Any], cases: Iterable) -> dict:
        """`compute(case)` by case, each as the stage "label, case", under one progress bar.

        If `cases` is a dict, its keys name the cases, and `compute` gets its values.
        """
        given = cases if isinstance(cases, Mapping) else {case: case for case in cases}
        return {
            name: self.stage(f"{label}, {name}", functools.partial(compute, given[name]))
            for name in self.progress(given, label)
        }

    def iterate(
        self, name: str, state: PyTree, advance: Callable[[Any, int], Any], count: int
    ) -> Any:
        """`for index in range(count): state = advance(state, index)`, stored after each round.

        Each round copies the state to the host and writes it, so make a round a compiled chunk
        of seconds to minutes. The state comes back on the default device.

        Args:
            name: Any text, used once in the study.
            state: Any pytree, typed keys and Optax states included. Its shapes and structure may
                change from round to round, so it may start as `None` and become a growing `Run`.
            advance: A deterministic function of the state and the round's index.
            count: The number of rounds.
        """
        return self._checkpoints.iterate(name, state, advance, count)

    def progress(
        self, items: Iterable[Item], label: str, *, total: int | None = None
    ) -> Iterator[Item]:
        """Yield `items` under a progress bar. `total` counts those that have no length."""
        return display.progress(items, label, total=total)

    def answer(self, text: str) -> None:
        """Add a paragraph to the answer, which leads the report and is printed at the end."""
        self._check_outside_stage()
        self._report.answers.append(str(text))

    def note(self, text: str) -> None:
        """Add a warning, which is printed now and shown under the answer."""
        self._checkpoints.note(str(text))

    def heading(self, text: str) -> None:
        """Start a section of the report."""
        self._check_outside_stage()
        self._report.add_text("h2", text)

    def text(self, text: str) -> None:
        """Add a paragraph of plain text to the report."""
        self._check_outside_stage()
        self._report.add_text("p", text)

    def table(
        self,
        name: str,
        rows: Iterable[Mapping[str, Any]],
        caption: str = "",
        *,
        evidence: Levels = None,
        report: bool = True,
    ) -> None:
        """Write `name.csv` with every digit, and show the table with four.

        Args:
            name: The file's stem.
            rows: One dict for each row, from column name to value. A cell may be left out. An
                `Estimate` or an `Interval` fills its `columns`.
            caption: What the table shows.
            evidence: One level, several, or a dict of them by the part that they apply to.
            report: Whether the report shows the table. Turn it off for long per-seed tables.
        """
        listed = tables.as_rows(name, map(_in_columns, rows))
        self._write(name, "csv", tables.to_csv(listed))
        self._tables[name] = {"text_columns": tables.text_columns(listed)}
        if report:
            self._report.add_table(name, listed, caption, evidence or self.evidence)

    def figure(
        self, name: str, figure: "Figure", caption: str = "", *, evidence: Levels = None
    ) -> None:
        """Write `name.png` and `name.pdf`, and show the figure. Arguments are as in `table`."""
        if self._folder is not None:
            from .figures import render  # A study that draws nothing does not import Matplotlib.

            images = render(figure)
            for suffix, content in images.items():
                self._write(name, suffix, content)
            self._report.add_figure(name, images["png"], caption, evidence or self.evidence)

    def summary(self, /, **values: Any) -> None:
        """Add numbers, strings, or lists and dicts of them to `summary.json`."""
        self._check_outside_stage()
        for name, value in values.items():
            if name in _RESERVED:
                raise ValueError(f"summary.json keeps the name {name!r} for itself; pick another.")
            self._summary[name] = plain(value, f"The summary's {name}")

    def arrays(self, /, **arrays: Any) -> None:
        """Add arrays of numbers or strings to `arrays.npz`."""
        self._check_outside_stage()
        for name, value in arrays.items():
            array = np.array(to_host(value))
            if array.dtype.hasobject:
                raise TypeError(f"{name} must be one array, but it is a {type(value).__name__}.")
            # The format has no bfloat16, and float32 holds every such value.
            self._arrays[name] = array.astype(np.float32) if array.dtype.kind == "V" else array

    def save_model(self, name: str, model: PyTree) -> None:
        """Store any pytree by path, for `load_run(out).model(name)`."""
        packed = Packed.of(model)
        if path := self._claim(name, f"{MODELS}/{name}.safetensors"):
            packed.save(path, "model")

    def save_file(self, name: str, write: Callable[[Path], object]) -> None:
        """Add a file in a format of your own. `write(path)` runs on the writing process only."""
        if path := self._claim(name, name):
            with atomic_path(path) as scratch:
                write(scratch)

    def _check_outside_stage(self) -> None:
        if self._checkpoints.running:
            raise RuntimeError(
                f"The stage {self._checkpoints.running[-1]!r} writes to the study, and a resumed "
                "run would lose that. Return the values from the stage, and write them after it."
            )

    def _claim(self, name: str, file: str) -> Path | None:
        self._check_outside_stage()
        if not re.fullmatch(r"\w[\w .,=+()-]{0,120}", name):
            raise ValueError(f"{name!r} cannot name a file. Use letters, digits, '-' and '_'.")
        if file.casefold() in self._files:
            raise ValueError(f"The study already has a file {file}; pick another name.")
        self._files.add(file.casefold())
        return self._folder.claim(file) if self._folder else None

    def _write(self, name: str, suffix: str, content: bytes) -> None:
        if path := self._claim(name, f"{name}.{suffix}"):
            write_bytes(path, content)

    def _finish(self) -> None:
        """Write the remaining files. `summary.json` comes last, since it marks a finished run."""
        if (folder := self._folder) is None:
            return
        # `np.savez` would take an array named `file` or `allow_pickle` for its own argument.
        with atomic_path(folder.claim(ARRAYS)) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, array in self._arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        page = self._report.page(folder.config, time.monotonic() - self._start)
        write_bytes(folder.claim(REPORT), page)
        summary = folder.claim(SUMMARY)
        folder.drop_unwritten()
        folder.config["tables"] = self._tables
        folder.save_config()
        head = {"answer": "\n\n".join(self._report.answers), "notes": self._report.notes}
        write_bytes(summary, to_json({"format_version": VERSION, **head, **self._summary}))


def _in_columns(row: Any) -> Any:
    if not isinstance(row, Mapping):  # `as_rows` refuses it.
        return row
    cells: dict[str, Any] = {}
    for name, cell in row.items():
        cells |= cell.columns(name) if isinstance(cell, Estimate | Interval) else {name: cell}
    return cells
