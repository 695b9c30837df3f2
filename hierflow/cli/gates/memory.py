"""`hierflow gates memory`: a folder of named controllers."""

from ... import language
from . import options as flags
from .console import Console
from .shared import Outcome, computing, load, read, table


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
