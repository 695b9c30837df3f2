"""The `hierflow gates` commands that show, combine, convert and store controller files."""

import numpy as np

from ... import control, language
from ...language.network.model import check_controller
from . import options as flags
from .console import Console
from .shared import Outcome, claim_target, computing, given, load, read, table


def run_compose(options: flags.Compose, console: Console) -> Outcome:
    """Add controllers and write the sum."""
    claim_target(options.out, options.overwrite, console)
    parts = [control.Controller.load(path) for path in options.controllers]
    total = control.compose(parts, options.weights or None, box=options.box)
    total.controller.save(options.out)
    wanted, size = total.unclipped, total.controller.size
    gates = zip(wanted.sites, wanted.channels.tolist(), wanted.values.tolist())
    clipped = [
        {"site": site, "channel": channel, "sum": value}
        for (site, channel, value), changed in zip(gates, np.asarray(total.clipped))
        if changed
    ]
    result = {"out": options.out, "gates": size, "box": total.controller.box, "clipped": clipped}
    result |= given(total, ("clipped_fraction", "boundary_fraction", "clipped_norm"))
    text = (
        f"Wrote {options.out} with {size} gates. The box of {total.controller.box:g} clipped "
        f"{len(clipped)} of them, by {total.clipped_norm:.1%} of the sum's norm."
    )
    if largest := sorted(clipped, key=lambda gate: -abs(gate["sum"]))[:5]:
        text += f"\nThe largest before clipping:\n{table(largest)}"
    return result, text


def run_inspect(options: flags.Inspect, console: Console) -> Outcome:
    """Describe a controller."""
    controller = control.Controller.load(options.controller)
    model = None if options.model is None else language.load(options.model)
    result = language.inspect_controller(controller, model, top=options.top)
    identity = controller.identity
    owner = "any model of the right shape" if identity is None else f"the model {identity[:12]}"
    owner += f" ({controller.origin.model})" if controller.origin.model else ""
    owner += {None: "", True: ", fitted on chats", False: ", fitted on plain text"}[result["chat"]]
    head = (
        f"{controller.size} gates for {owner}. The box is {controller.box:g}, with "
        f"{result['on_box']:.0%} of the gates on it, and the norm is {result['norm']:.4g}."
    )
    head += "" if model is None else f" It fits {options.model}."
    tables = [table(result[name]) for name in ("sites", "largest") if result[name]]
    return result, "\n\n".join([head, *tables])


def run_export(options: flags.Export, console: Console) -> Outcome:
    """Write a controller for another library."""
    write, reader = {
        "merged": (language.export_merged, "transformers' AutoModelForCausalLM.from_pretrained"),
        "peft": (language.export_peft, "PEFT's PeftModel.from_pretrained, on the base model"),
        "ntkmirror": (language.export_ntkmirror, "ntkmirror"),
    }[options.format]
    with computing(options):
        model, controller = load(options, options.controller)
        write(model, controller, options.out)
    result = {"out": options.out, "format": options.format, "gates": controller.size}
    chat = " It was fitted on chats, so use the chat template." if controller.origin.chat else ""
    return result, f"Wrote {options.out} with {controller.size} gates. Load it with {reader}.{chat}"


def run_import(options: flags.Import, console: Console) -> Outcome:
    """Read a controller of ntkmirror's."""
    claim_target(options.out, options.overwrite, console)
    controller = language.import_ntkmirror(options.file)
    tie = "It has no fingerprint; --model would tie it to one model."
    if options.model is not None:
        model = language.load(options.model)
        check_controller(model, controller)
        if set(controller.widths.values()) != {model.config.width} or (
            len(controller.widths) != model.config.blocks
        ):
            raise ValueError(f"{options.file} is for a model of another size than {options.model}.")
        controller, tie = controller.for_model(model), f"It is tied to {options.model}."
    controller.save(options.out)
    result = {"out": options.out, "gates": controller.size, "model": controller.origin.model}
    return result, f"Wrote {options.out} with {controller.size} gates. {tie}"


def run_memory_add(options: flags.MemoryAdd, console: Console) -> Outcome:
    """Store a controller."""
    examples = read(options.examples, options)
    with computing(options):
        model, controller = load(options, options.controller)
        entry = language.Memory(options.memory).add(options.name, model, controller, examples)
    text = f"Stored {entry.name!r} in {options.memory}, with {entry.examples} prompts."
    return entry._asdict(), text


def run_memory_list(options: flags.MemoryList, console: Console) -> Outcome:
    """Show what is stored."""
    rows = [entry._asdict() for entry in language.Memory(options.memory).entries()]
    text = table(rows, ("name", "gates", "examples", "threshold")) if rows else "It is empty."
    return {"entries": rows}, text


def run_memory_remove(options: flags.MemoryRemove, console: Console) -> Outcome:
    """Delete a controller."""
    language.Memory(options.memory).remove(options.name)
    return {"removed": options.name}, f"Removed {options.name!r} from {options.memory}."
