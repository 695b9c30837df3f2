"""`hierflow gates`: controllers for language models, from files of examples."""

import contextlib
import importlib
import sys

import tyro

from ..._core import display
from ...runner.store.values import plain, to_json
from ..cache import keeping_compiled_programs
from ..errors import interruptible
from .console import Console
from .options import COMMANDS, Output, Weights

_HELP = ("-h", "--help", "help")


@interruptible()
def main(arguments: list[str]) -> int:
    """Run the sub-command that `arguments[0]` names, and print its result as text or JSON."""
    name, *flags = arguments or ["--help"]
    if name == "memory":
        action, *flags = flags or ["--help"]
        name = action if action in _HELP else f"memory {action}"
    if name not in COMMANDS:
        lines = [f"  {command:<15}{_summary(own)}" for command, (own, _) in COMMANDS.items()]
        usage = "\n".join(["usage: hierflow gates COMMAND ...", "", "commands:", *lines])
        if name in _HELP:
            print(f"{usage}\n\n`hierflow gates COMMAND --help` lists its options.")
            return 0
        print(f"hierflow gates: unknown command {name!r}.\n\n{usage}", file=sys.stderr)
        return 2
    kind, module = COMMANDS[name]
    options: Output = tyro.cli(
        kind,
        args=flags,
        prog=f"hierflow gates {name}",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    console = Console()
    if isinstance(options, Weights):
        console.held.enter_context(keeping_compiled_programs(not options.no_cache))
    # Imported late, so that help and mistyped flags do not wait for JAX.
    function = f"run_{name.replace(' ', '_')}"
    command = getattr(importlib.import_module(f".{module}", __package__), function)
    with console.held:
        with contextlib.closing(console), console.keeping_warnings():
            result, text = command(options, console)
        if options.json:
            text = (
                to_json(plain({**result, "notes": console.notes}, "The result")).decode().rstrip()
            )
        else:
            encoding = sys.stdout.encoding or "utf-8"
            text = display.printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(text, flush=True)
        for file in console.obsolete:
            file.unlink(missing_ok=True)
    return 0


def _summary(options: type) -> str:
    return (options.__doc__ or "").splitlines()[0]
