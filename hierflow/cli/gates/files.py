"""The `hierflow gates` commands that show, combine, convert and store controller files."""

import itertools
from pathlib import Path
from typing import Literal

import tyro

from ... import control, language
from ...language.network.model import check_controller
from .console import Console, rows_of, table
from .options import Command, File, Outcome, Reader, Weights, Writer

_FORMATS = {
    "merged": (language.export_merged, "transformers' AutoModelForCausalLM.from_pretrained"),
    "peft": (language.export_peft, "PEFT's PeftModel.from_pretrained, on the base model"),
    "ntkmirror": (language.export_ntkmirror, "ntkmirror"),
}


class Compose(Writer):
    controllers: tyro.conf.Positional[tuple[Path, ...]]
    """Controller files for one model."""
    weights: tuple[float, ...] = ()
    """One weight for each; by default ones."""
    box: float | None = None
    """The bound of the result; by default the smallest of theirs."""

    def run(self, console: Console) -> Outcome:
        self.claim_out(console)
        parts = [control.Controller.load(path) for path in self.controllers]
        total = control.compose(parts, self.weights or None, box=self.box)
        total.controller.save(self.out)
        wanted, size = total.unclipped, total.controller.size
        gates = rows_of(site=wanted.sites, channel=wanted.channels, sum=wanted.values)
        clipped = list(itertools.compress(gates, total.clipped.tolist()))
        result = {"out": self.out, "gates": size, "box": total.controller.box, "clipped": clipped}
        shares = ("clipped_fraction", "boundary_fraction", "clipped_norm")
        result |= {name: getattr(total, name) for name in shares}
        text = (
            f"Wrote {self.out} with {size} gates. The box of {total.controller.box:g} clipped "
            f"{len(clipped)} of them, by {total.clipped_norm:.1%} of the sum's norm."
        )
        if largest := sorted(clipped, key=lambda gate: -abs(gate["sum"]))[:5]:
            text += f"\nThe largest before clipping:\n{table(largest)}"
        return result, text


class Inspect(Command):
    controller: tyro.conf.Positional[Path]
    """A controller file."""
    model: str | None = None
    """Also check that the controller fits this model."""
    top: int = 10
    """How many of the largest gates to list."""

    def run(self, console: Console) -> Outcome:
        controller = control.Controller.load(self.controller)
        model = None if self.model is None else language.load(self.model)
        result = language.inspect_controller(controller, model, top=self.top)
        identity = controller.identity
        owner = "any model of the right shape" if identity is None else f"the model {identity[:12]}"
        owner += f" ({controller.origin.model})" if controller.origin.model else ""
        if result["chat"] is not None:
            owner += ", fitted on chats" if result["chat"] else ", fitted on plain text"
        head = (
            f"{controller.size} gates for {owner}. The box is {controller.box:g}, with "
            f"{result['on_box']:.0%} of the gates on it, and the norm is {result['norm']:.4g}."
        )
        head += "" if model is None else f" It fits {self.model}."
        tables = [table(result[name]) for name in ("sites", "largest") if result[name]]
        return result, "\n\n".join([head, *tables])


class Export(Weights):
    controller: tyro.conf.Positional[Path]
    """A controller file."""
    format: Literal["merged", "peft", "ntkmirror"]
    """A whole model or an (IA)^3 adapter, for gates on linear layers; or ntkmirror's file."""
    out: Path
    """The folder to write, or for ntkmirror the file. It must not exist."""

    def run(self, console: Console) -> Outcome:
        write, reader = _FORMATS[self.format]
        model, controller = self.load(self.controller)
        write(model, controller, self.out)
        result = {"out": self.out, "format": self.format, "gates": controller.size}
        text = f"Wrote {self.out} with {controller.size} gates. Load it with {reader}."
        if controller.origin.chat:
            text += " It was fitted on chats, so use the chat template."
        return result, text


class Import(Writer):
    file: tyro.conf.Positional[Path]
    """The .pt file."""
    model: str | None = None
    """Tie the controller to this model, so that any other refuses it."""

    def run(self, console: Console) -> Outcome:
        self.claim_out(console)
        controller = language.import_ntkmirror(self.file)
        tie = "It has no fingerprint; --model would tie it to one model."
        if self.model is not None:
            model = language.load(self.model)
            check_controller(model, controller)
            if list(controller.widths.values()) != [model.config.width] * model.config.blocks:
                raise ValueError(f"{self.file} is for a model of another size than {self.model}.")
            controller, tie = controller.for_model(model), f"It is tied to {self.model}."
        controller.save(self.out)
        result = {"out": self.out, "gates": controller.size, "model": controller.origin.model}
        return result, f"Wrote {self.out} with {controller.size} gates. {tie}"


class MemoryList(Command):
    memory: Path
    """The memory's folder."""

    def run(self, console: Console) -> Outcome:
        rows = [entry._asdict() for entry in language.Memory(self.memory).entries()]
        text = table(rows, ("name", "gates", "examples", "threshold")) if rows else "It is empty."
        return {"entries": rows}, text


class MemoryAdd(Reader):
    name: tyro.conf.Positional[str]
    """A new name for it."""
    memory: Path
    """The memory's folder, which is made if need be."""
    controller: File
    """A controller file."""
    examples: File
    """The examples that it was fitted on, or `sample` for the built-in set."""

    def run(self, console: Console) -> Outcome:
        examples = self.read(self.examples)
        model, controller = self.load(self.controller)
        entry = language.Memory(self.memory).add(self.name, model, controller, examples)
        text = f"Stored {entry.name!r} in {self.memory}, with {entry.examples} prompts."
        return entry._asdict(), text


class MemoryRemove(MemoryList):
    name: tyro.conf.Positional[str]
    """Its name."""

    def run(self, console: Console) -> Outcome:
        language.Memory(self.memory).remove(self.name)
        return {"removed": self.name}, f"Removed {self.name!r} from {self.memory}."
