"""`hierflow run`: the runner's flags, a recipe's typed options, and the answer at the end."""

import dataclasses
import gc
import shlex
import shutil
import sys
import textwrap
import typing
from pathlib import Path
from typing import Annotated, Any

import tyro

from .._core.display import printable
from ..runner.recipe import Recipe
from ..runner.settings import Flags
from .cache import keeping_compiled_programs
from .errors import interruptible

_Flags: Any = Annotated[Flags, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone]


@interruptible()
def main(arguments: list[str]) -> None:
    """Run the recipe that `arguments[0]` names."""
    if not arguments or arguments[0].startswith("-"):
        description = (
            "Run a recipe. `hierflow list` names them; `run NAME --help` adds its options."
        )
        if {"-h", "--help"} & set(arguments):
            tyro.cli(
                _Flags, args=["--help"], prog="hierflow run NAME|FILE.py", description=description
            )
        raise ValueError("Name a recipe first: hierflow run NAME|FILE.py. See `hierflow list`.")
    name, *flags = arguments
    recipe = Recipe.find(name)
    program = f"hierflow run {shlex.quote(name)}"
    if {"-h", "--help"} & set(flags):
        _parse_options(recipe, program, ["--help"], quick="--quick" in flags)
    # A recipe's file may create arrays, so JAX is set up before the recipe's own flags are read.
    runner, _ = tyro.cli(_Flags, args=flags, prog=program, return_unknown_args=True)
    _set_up_jax(runner)

    from ..runner.devices import is_writer
    from ..runner.launch import launch

    out = runner.out or Path("runs", recipe.name + ("-quick" if runner.quick else ""))
    with keeping_compiled_programs(not runner.no_cache):
        launch(
            recipe,
            lambda: _parse_options(recipe, program, flags, quick=runner.quick),
            dataclasses.replace(runner, out=out),
            command=shlex.join(["hierflow", "run", *arguments]),
        )
    if is_writer():
        _print_answer(out.expanduser())


def _set_up_jax(runner: Flags) -> None:
    # Importing JAX and tracing make millions of objects, which the default would scan many times.
    gc.set_threshold(200_000, 20, 50)
    import jax

    from ..runner.devices import join_cluster, split_cpu

    if runner.platform == "cpu":
        jax.config.update("jax_platforms", "cpu")  # Leaves a shared GPU's memory alone.
    split_cpu(runner.devices)
    cluster = (runner.coordinator, runner.processes, runner.process_id)
    if runner.distributed or any(value is not None for value in cluster):
        join_cluster(*cluster, local_devices=runner.local_devices, devices=runner.devices)
    elif runner.local_devices is not None:
        raise ValueError("--local-devices needs --distributed or --coordinator.")


def _parse_options(recipe: Recipe, program: str, flags: list[str], *, quick: bool) -> Any:
    cls = recipe.options_class
    defaults = recipe.quick_defaults() if quick else {}
    for field in dataclasses.fields(cls):
        if field.default is field.default_factory is dataclasses.MISSING:
            defaults.setdefault(field.name, tyro.MISSING)
    # The recipe's own checks run once, on the final values, and fail as any other error does.
    inherited = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    unchecked = type(cls.__name__, (cls,), inherited | {"__post_init__": lambda self: None})
    fields: list[Any] = [
        ("recipe", unchecked, dataclasses.field(default_factory=lambda: unchecked(**defaults))),
        ("runner", _Flags, Flags()),
    ]
    parsed: Any = tyro.cli(
        dataclasses.make_dataclass("Command", fields),
        args=_gather_repeats(flags, cls),
        prog=program,
        description=recipe.description,
        config=(tyro.conf.OmitArgPrefixes,),
    )
    return cls(
        **{f.name: getattr(parsed.recipe, f.name) for f in dataclasses.fields(cls) if f.init}
    )


def _gather_repeats(flags: list[str], cls: type) -> list[str]:
    """Rewrite `--x a --x b` as `--x a b` for every option that takes any number of values."""
    repeatable = {
        "--" + name.replace("_", "-")
        for name, hint in typing.get_type_hints(cls).items()
        for choice in (hint, *typing.get_args(hint))
        if typing.get_origin(choice) is list or Ellipsis in typing.get_args(choice)
    }
    others: list[str] = []
    gathered: dict[str, list[str]] = {}
    target = others
    for word in flags:
        flag, equals, value = word.partition("=")
        if (flag := flag.replace("_", "-")) in repeatable:
            target = gathered.setdefault(flag, [flag])
            target += [value] if equals else []
            continue
        if word.startswith("--"):
            target = others
        target.append(word)
    return others + [word for words in gathered.values() for word in words]


def _print_answer(out: Path) -> None:
    from ..runner.store.folder import REPORT, SUMMARY
    from ..runner.store.values import from_json

    answer = printable(from_json((out / SUMMARY).read_bytes())["answer"])
    if sys.stdout.isatty():
        width = min(shutil.get_terminal_size().columns, 100)
        answer = "\n".join(textwrap.fill(line, width) for line in answer.splitlines())
    text = (f"\n{answer}\n\n" if answer else "") + f"Report: {out / REPORT}"
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
