"""`hierflow gates`: controllers for language models, from files of examples."""

import pkgutil
import sys

from ..errors import interruptible

_HELP = ("-h", "--help", "help")
# Each command's class and summary. The classes import JAX, which a list of them can do without.
_COMMANDS = {
    "fit": ("fit:Fit", "Teach a model examples with gates, or lock them to a weight step's field."),
    "eval": ("use:Eval", "Give the loss, accuracy and exact match, with and without a controller."),
    "diagnose": ("diagnose:Diagnose", "Report whether gates can imitate one weight step."),
    "generate": ("use:Generate", "Continue prompts with a controller, a memory of them, or none."),
    "compose": ("files:Compose", "Write a weighted sum of controllers, and what the box clipped."),
    "inspect": ("files:Inspect", "Show what a controller file holds."),
    "export": ("files:Export", "Write a controller in a form that runs without hierflow."),
    "import": ("files:Import", "Turn an ntkmirror file into a controller file."),
    "memory add": ("files:MemoryAdd", "Store a controller, with the examples that it is for."),
    "memory list": ("files:MemoryList", "Show the controllers in a memory."),
    "memory remove": ("files:MemoryRemove", "Delete a controller from a memory."),
}


@interruptible()
def main(arguments: list[str]) -> int:
    """Run the sub-command that `arguments[0]` names."""
    name, *flags = arguments or ["--help"]
    if name == "memory":
        action, *flags = flags or ["--help"]
        name = action if action in _HELP else f"memory {action}"
    if name in _COMMANDS:
        spec, summary = _COMMANDS[name]
        pkgutil.resolve_name(f"{__name__}.{spec}").parse(flags, name, summary).execute()
        return 0
    lines = [f"  {command:<15}{summary}" for command, (_, summary) in _COMMANDS.items()]
    usage = "\n".join(["usage: hierflow gates COMMAND ...", "", "commands:", *lines])
    if name in _HELP:
        print(f"{usage}\n\n`hierflow gates COMMAND --help` lists its options.")
        return 0
    print(f"hierflow gates: unknown command {name!r}.\n\n{usage}", file=sys.stderr)
    return 2
