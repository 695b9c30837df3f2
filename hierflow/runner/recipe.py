"""Finding a recipe's file, and reading its summary and options."""

import ast
import dataclasses
import difflib
import functools
import importlib
import math
import os
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from .settings import Flags, names_of
from .specs import SOURCES, digest, load_file


@dataclasses.dataclass(frozen=True)
class _NoOptions:
    """This recipe has no options of its own."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe's file. Its code runs only once its options or its `run` are asked for."""

    name: str
    path: Path
    built_in: bool

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "Recipe":
        """The built-in recipe of that name, or the one in a `.py` file."""
        text, known = os.fspath(name), built_in_recipes()
        if text.endswith(".py"):
            path = Path(text).expanduser().resolve()
            if not path.is_file():
                raise FileNotFoundError(f"There is no recipe file at {text}.")
            return cls(path.stem.replace("_", "-"), path, built_in=False)
        if text.replace("_", "-") in known:
            return known[text.replace("_", "-")]
        close = difflib.get_close_matches(text, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The recipes are {', '.join(known)}."
        raise ValueError(f"There is no recipe {text!r}. {hint} A file of your own must end in .py.")

    @property
    def description(self) -> str:
        """The module's docstring."""
        return ast.get_docstring(self._syntax) or ""

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, on one line."""
        return " ".join(self.description.partition("\n\n")[0].split())

    @property
    def dtype(self) -> str | None:
        """`DTYPE`, read from the text because it must hold while the file's own code runs."""
        for node in self._syntax.body:
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id="DTYPE")], value=value)
                    | ast.AnnAssign(target=ast.Name(id="DTYPE"), value=value)
                ):
                    if isinstance(value, ast.Constant) and value.value in ("float32", "float64"):
                        return str(value.value)
                    raise ValueError(f'DTYPE in {self.path} must be "float32" or "float64".')
        return None

    @property
    def run(self) -> Callable[[Any, Any], None]:
        """The function `run(options, study)`."""
        if not callable(getattr(self._module, "run", None)):
            raise ValueError(f"{self.path} is no recipe: it has no function run(options, study).")
        return self._module.run

    @property
    def options_class(self) -> Any:
        """The dataclass `Options`."""
        cls = getattr(self._module, "Options", _NoOptions)
        if not dataclasses.is_dataclass(cls):
            raise TypeError(f"Options in {self.path} must be a dataclass.")
        if taken := sorted({*names_of(Flags), "traceback", "help"}.intersection(names_of(cls))):
            raise ValueError(f"Options in {self.path} must leave {taken} to the runner.")
        return cls

    def quick_defaults(self) -> dict[str, Any]:
        """`QUICK`: the defaults that change under `--quick`."""
        defaults = dict(getattr(self._module, "QUICK", {}))
        self._check_names(defaults, f"QUICK in {self.path}")
        return defaults

    def options(self, values: Mapping[str, Any], quick: bool) -> Any:
        """An `Options` from keyword values. Lists become tuples, as on the command line."""
        self._check_names(values, "The call")
        chosen = {**(self.quick_defaults() if quick else {}), **values}
        for field in dataclasses.fields(self.options_class):
            value = chosen.get(field.name)
            if isinstance(field.default, tuple) and isinstance(value, list | str):
                chosen[field.name] = (value,) if isinstance(value, str) else tuple(value)
        return self.options_class(**chosen)

    def check(self, options: Any) -> None:
        """Refuse numbers outside `OPTION_RANGES`, NaN, and infinity unless the default has one."""
        ranges = getattr(self._module, "OPTION_RANGES", {})
        self._check_names(ranges, f"OPTION_RANGES in {self.path}")
        for field in dataclasses.fields(options):
            flag = "--" + field.name.replace("_", "-")
            least, most = ranges.get(field.name, (-math.inf, math.inf))
            for number in _numbers(getattr(options, field.name)):
                may_be_infinite = math.inf in map(abs, _numbers(field.default))
                if number != number or (abs(number) == math.inf and not may_be_infinite):
                    raise ValueError(f"{flag} must be finite, but it is {number}.")
                if not least <= number <= most:
                    bound = f"at least {least:,}" if number < least else f"at most {most:,}"
                    raise ValueError(f"{flag} must be {bound}, but it is {number}.")

    def _check_names(self, values: Mapping[str, Any], where: str) -> None:
        known = names_of(self.options_class)
        if unknown := [name for name in values if name not in known]:
            raise TypeError(f"{where} sets {unknown}, but the options of {self.name} are {known}.")

    @functools.cached_property
    def _syntax(self) -> ast.Module:
        return ast.parse(self.path.read_bytes(), str(self.path))

    @functools.cached_property
    def _module(self) -> ModuleType:
        if not self.built_in:
            return load_file(self.path)
        SOURCES.setdefault(str(self.path), digest(self.path.read_bytes()))
        return importlib.import_module(f"hierflow.recipes.{self.path.stem}")


def built_in_recipes() -> dict[str, Recipe]:
    """The recipes that come with hierflow, by name."""
    folders = importlib.import_module("hierflow.recipes").__path__
    files = sorted(file for folder in folders for file in Path(folder).glob("[!_.]*.py"))
    recipes = [Recipe(file.stem.replace("_", "-"), file.resolve(), True) for file in files]
    return {recipe.name: recipe for recipe in recipes}


def _numbers(value: Any) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Real)]  # type: ignore[misc]
