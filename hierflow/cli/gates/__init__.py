"""`hierflow gates`: controllers for language models, from files of examples."""

import contextlib
import sys

import tyro

from ..._core import display
from ...runner.store.values import plain, to_json
from ..cache import keeping_compiled_programs
from ..errors import interruptible
from . import diagnose, files, fit, use
from .console import Console
from .options import Command, Weights

_HELP = ("-h", "--help", "help")
COMMANDS: dict[str, type[Command]] = {
    "fit": fit.Fit,
    "eval": use.Eval,
    "diagnose": diagnose.Diagnose,
    "generate": use.Generate,
    "compose": files.Compose,
    "inspect": files.Inspect,
    "export": files.Export,
    "import": files.Import,
    "memory add": files.MemoryAdd,
    "memory list": files.MemoryList,
    "memory remove": files.MemoryRemove,
}


@interruptible()
def main(arguments: list[str]) -> int:
    """Run the sub-command that `arguments[0]` names, and print its result as text or JSON."""
    name, *flags = arguments or ["--help"]
    if name == "memory":
        action, *flags = flags or ["--help"]
        name = action if action in _HELP else f"memory {action}"
    if name not in COMMANDS:
        lines = [f"  {command:<15}{own.__doc__}" for command, own in COMMANDS.items()]
        usage = "\n".join(["usage: hierflow gates COMMAND ...", "", "commands:", *lines])
        if name in _HELP:
            print(f"{usage}\n\n`hierflow gates COMMAND --help` lists its options.")
            return 0
        print(f"hierflow gates: unknown command {name!r}.\n\n{usage}", file=sys.stderr)
        return 2
    options = tyro.cli(
        COMMANDS[name],
        args=flags,
        prog=f"hierflow gates {name}",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    console = Console()
    if isinstance(options, Weights):
        console.held.enter_context(keeping_compiled_programs(not options.no_cache))
    with console.held:
        with contextlib.closing(console), console.keeping_warnings():
            result, text = options.run(console)
        if options.json:
            whole = plain({**result, "notes": console.notes}, "The result")
            text = to_json(whole).decode().rstrip()
        else:
            encoding = sys.stdout.encoding or "utf-8"
            text = display.printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(text, flush=True)
        for file in console.obsolete:
            file.unlink(missing_ok=True)
    return 0
