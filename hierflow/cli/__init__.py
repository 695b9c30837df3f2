"""The `hierflow` command. Each sub-command imports what it needs only when it is chosen."""

import pkgutil
import sys
from collections.abc import Sequence

from .. import __version__
from .errors import guarded

__all__ = ["main"]

_USAGE = """\
usage: hierflow COMMAND ...

Study how networks learn features.

commands:
  list                 show the built-in recipes
  run NAME|FILE.py     run a recipe and write its report (run NAME --help lists its options)
  copy NAME [FILE.py]  write a recipe's file here, to edit
  gates ...            fit, evaluate and export gate controllers for language models

options:
  --traceback          on an error, show the traceback (or set HIERFLOW_TRACEBACK=1)
  --version            show the version
  -h, --help           show this help

Start with: hierflow run sector-times"""

_COMMANDS = {
    "list": "catalog:list_recipes",
    "copy": "catalog:copy_recipe",
    "run": "run:main",
    "gates": "gates:main",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 0, 1 for a failure, 2 for bad usage."""
    given = list(sys.argv[1:] if argv is None else argv)
    arguments = [argument for argument in given if argument != "--traceback"]
    return guarded(lambda: _dispatch(arguments), show_traceback=arguments != given)


def _dispatch(arguments: list[str]) -> int | None:
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "help", "--version"):
        print(f"hierflow {__version__}" if command == "--version" else _USAGE)
        return 0
    if command not in _COMMANDS:
        print(f"hierflow: unknown command {command!r}.\n\n{_USAGE}", file=sys.stderr)
        return 2
    return pkgutil.resolve_name(f"{__name__}.{_COMMANDS[command]}")(rest)
