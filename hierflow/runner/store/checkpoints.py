"""Stages and loops that survive an interruption.

A study always goes on from the stored form of a result, whether it was just computed or read
back. Both routes then see the same types, layouts and device placement, and so the same bits.
"""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from ..._core import display, journal
from ..._core.checks import check_count
from ..._core.files import load_metadata
from ..devices import bytes_from_writer, from_writer
from ..specs import digest
from .folder import CHECKPOINTS, RunFolder
from .inputs import Inputs
from .storage import Outdated, Packed, TemplateNeeded
from .variables import Variables

_KIND = "checkpoint"
_SLOT_NAME = "{} (unfinished evolution {})"
_SLOTS = "slots"
"""Marks a file that holds only the numbers of evolutions, which check their own problem's digest.

An unfinished stage has such files. So has one that returns callables, and is therefore run again.
"""


class Checkpoints:
    """The checkpoints of one study. `folder` is `None` on every process but the writing one.

    Attributes:
        notes: The warnings that have been shown, each once.
        running: The names of the stages that are being computed, the innermost last.
    """

    def __init__(
        self, folder: RunFolder | None, inputs: Inputs, is_resumed: bool, keep_stages: bool
    ) -> None:
        self._folder, self._inputs = folder, inputs
        self._is_resumed, self._keep_stages = is_resumed, keep_stages
        self._noted: list[str] = []  # With repeats, so that each stage can store its own.
        self._names: set[str] = set()
        self.notes: list[str] = []
        self.running: list[str] = []
        if is_resumed and not keep_stages:
            # Before the recipe writes anything, so that a refusal leaves the run as it was.
            files = {name: folder.path / name for name in folder.checkpoints} if folder else {}
            self._refuse_edits({name: load_metadata(file) or {} for name, file in files.items()})

    def note(self, text: str) -> None:
        """Show a warning. One that is raised within a stage is stored with it."""
        self._noted.append(text)
        self._show(text)

    def stage(self, name: str, compute: Callable[[], Any]) -> Any:
        """See `Study.stage`."""
        if not callable(compute):
            raise TypeError(f"The stage {name!r} needs a function, such as lambda: {{...}}.")
        first_note, stored = len(self._noted), self._restore(name)
        if stored is not None and stored.extra.get(_SLOTS):
            self._adopt(stored, f"{name}: restored")
            # The evolutions read their numbers back, and take their callables from the recipe.
            slots = (journal.Slot(each, lambda _: None) for each in stored.unpack(as_numpy=True))
            with self._running(name), journal.keeping(lambda: next(slots, None)):
                value = compute()
            return Packed.of(value).unpack(value, as_numpy=True, trusted=True)
        before = Variables(compute)
        if stored is not None and self._is_current(name, stored, before):
            with _unless_unusable(name):
                result = stored.unpack(as_numpy=True, whole=True)
                self._adopt(stored, f"{name}: restored")
                return result
        contents: list[Any] = []
        with self._running(name), display.task(name):
            with journal.keeping(lambda: self._slot(name, contents, first_note)):
                value = compute()
            packed = self._pack(value, first_note, variables=before.kept_in(Variables(compute)))
        try:
            result = packed.unpack(as_numpy=True, trusted=True)
        except TemplateNeeded as error:
            if not contents:
                raise TypeError(f"The stage {name!r} must return plain data. {error}") from None
            result = packed.unpack(value, as_numpy=True, trusted=True)
            packed = self._pack(contents, first_note, **{_SLOTS: True})
        self._save(name, packed)
        if self._folder is not None:
            names = (_SLOT_NAME.format(name, index) for index in range(len(contents)))
            self._folder.release(list(map(_file_name, names)))
        return result

    def iterate(
        self, name: str, state: PyTree, advance: Callable[[Any, int], Any], count: int
    ) -> Any:
        """See `Study.iterate`."""
        count, done, first_note = check_count("count", count, minimum=0), 0, len(self._noted)
        start, stored = state, self._restore(name)
        before = Variables(advance, state=start)
        if stored is not None and self._is_current(name, stored, before):
            if not 0 < stored.extra.get("done", 0) <= count:
                raise ValueError(
                    f"The checkpoint {name!r} does not come from a loop of {count} rounds. Delete "
                    f"{_file_name(name)} in the run folder to compute it again."
                )
            with _unless_unusable(name):
                try:
                    state = stored.unpack(start, whole=True)
                except TemplateNeeded:  # The first state may be a placeholder, such as None.
                    state = stored.unpack(advance(start, 0), whole=True)
                done = stored.extra["done"]
                self._adopt(stored, f"{name}: restored at {done}/{count}")
        if done == count:
            return state
        with self._running(name), display.task(name, count, done) as tick:
            for index in range(done, count):
                state = advance(state, index)
                if index == done:  # One round shows what the loop itself changes.
                    variables = before.kept_in(Variables(advance, state=start))
                packed = self._pack(state, first_note, done=index + 1, variables=variables)
                self._save(name, packed)
                state = packed.unpack(state, trusted=True)
                tick()
        return state

    def _slot(self, stage: str, contents: list[Any], first_note: int) -> journal.Slot:
        """A file for the progress of the stage's next evolution, kept until the stage is stored."""
        index, name = len(contents), _SLOT_NAME.format(stage, len(contents))
        stored = self._restore(name)
        if stored is not None:
            self._adopt(stored)
        contents.append(None if stored is None else stored.unpack(as_numpy=True))

        def save(progress: PyTree) -> None:
            contents[index] = progress
            self._save(name, self._pack(progress, first_note, **{_SLOTS: True}))

        return journal.Slot(contents[index], save)

    @contextlib.contextmanager
    def _running(self, name: str) -> Iterator[None]:
        self.running.append(name)
        try:
            yield
        finally:
            self.running.pop()

    def _show(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            display.say(f"Note: {text}")

    def _pack(self, tree: PyTree, first_note: int, **extra: Any) -> Packed:
        notes = list(dict.fromkeys(self._noted[first_note:]))
        return Packed.of(tree, notes=notes, **self._inputs.record(), **extra)

    def _save(self, name: str, packed: Packed) -> None:
        if self._folder is not None:
            packed.save(self._folder.claim(_file_name(name)), _KIND)

    def _restore(self, name: str) -> Packed | None:
        if name in self._names:
            raise ValueError(f"Two stages are named {name!r}; a resumed run would confuse them.")
        self._names.add(name)
        stored = self._read(_file_name(name)) if self._is_resumed else None
        if stored is not None and not self._keep_stages:
            self._refuse_edits({_file_name(name): stored.extra})
        return stored

    def _is_current(self, name: str, stored: Packed, now: Variables) -> bool:
        """Whether the variables of a stage are as they were, or the user keeps it all the same."""

        def changes() -> str:
            assert self._folder is not None
            # A loop may be resumed for more rounds. Another machine has other paths and counts.
            is_lenient = "done" in stored.extra or bool(self._folder.platform_changes)
            return ", ".join(now.changed_since(stored.extra.get("variables", {}), is_lenient))

        if (changed := from_writer(changes)) and not self._keep_stages:
            display.say(f"{name}: {changed} changed; computing it again")
        elif changed and not from_writer(lambda: self._edited(stored.extra)):
            # An edited file gets a note of its own.
            self._show(f"The stage {name} is kept by --keep-stages, although {changed} changed.")
        return self._keep_stages or not changed

    def _adopt(self, stored: Packed, announcement: str = "") -> None:
        """Take over the notes of a restored result, and the files that it was computed from."""
        if announcement:
            display.say(announcement)
        for text in stored.extra.get("notes", ()):
            self.note(text)
        for file in from_writer(lambda: self._edited(stored.extra)):
            self._inputs.inherit(file, stored.extra)
            self._show(
                f"{file} was edited before this run was resumed with --keep-stages, so the "
                "restored stages come from its earlier content."
            )

    def _edited(self, record: dict[str, Any]) -> list[str]:
        """The inputs of a checkpoint that have been edited since."""
        is_whole = "sources" in record and not record.get(_SLOTS)
        return self._inputs.edited_since(record) if is_whole else []

    def _refuse_edits(self, records: dict[str, dict[str, Any]]) -> None:
        """Refuse these checkpoints if the writing process finds one of their inputs edited."""
        edited = from_writer(lambda: {name: self._edited(own) for name, own in records.items()})
        if stale := [name for name in edited if edited[name]]:
            files = ", ".join(dict.fromkeys(file for own in edited.values() for file in own))
            listed = ", ".join(stale[:5]) + (f" and {len(stale) - 5} more" if stale[5:] else "")
            raise ValueError(
                f"Cannot resume: {files} was edited after {listed} had been computed. If the edit "
                "changes no stored result, as when you redraw a figure, add --keep-stages "
                "(keep_stages=True in Python). Otherwise delete those checkpoints, or start again "
                "with --overwrite."
            )

    def _read(self, file: str) -> Packed | None:
        folder = self._folder
        path = folder.path / file if folder and file in folder.checkpoints else None
        if jax.process_count() == 1:
            return _load(path) if path else None
        # The hosts need not share a disk.
        if not (content := bytes_from_writer(lambda: path.read_bytes() if path else b"")):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, Path(file).name)
            copy.write_bytes(content)
            return _load(path or copy)


@contextlib.contextmanager
def _unless_unusable(name: str) -> Iterator[None]:
    try:
        yield
    except Outdated:
        display.say(f"{name}: stored in a form that hierflow no longer has; computing it again")
    except TemplateNeeded:
        display.say(f"{name}: stored with code that this run has not imported; computing it again")


def _load(path: Path) -> Packed:
    try:
        return Packed.load(path, _KIND)
    except ValueError as error:
        raise ValueError(f"{error} Delete it to compute that stage again.") from None


def _file_name(name: str) -> str:
    """A name that is distinct on any file system, also one that ignores case."""
    stem = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:80]
    suffix = "" if stem == name != "" else f".{digest(ascii(name).encode())[:8]}"
    return f"{CHECKPOINTS}/{stem}{suffix}.safetensors"
