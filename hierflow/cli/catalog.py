"""`hierflow list` and `hierflow copy`."""

import argparse
import shlex
import shutil
import textwrap
from pathlib import Path

from .._core.files import write_bytes
from ..runner.recipe import Recipe, built_in_recipes


def list_recipes(arguments: list[str]) -> None:
    """Print each recipe's name and summary, without running any of their code."""
    parser = argparse.ArgumentParser("hierflow list", description="Show the built-in recipes.")
    parser.parse_args(arguments)
    recipes = built_in_recipes()
    indent = max(map(len, recipes), default=0) + 2
    width = max(shutil.get_terminal_size((140, 24)).columns, indent + 30)
    for name, recipe in recipes.items():
        line = name.ljust(indent) + recipe.summary
        print(textwrap.fill(line, width, subsequent_indent=" " * indent))


def copy_recipe(arguments: list[str]) -> None:
    """Write a recipe's file where the user can edit it."""
    parser = argparse.ArgumentParser("hierflow copy", description="Copy a recipe, to edit it.")
    parser.add_argument("name", help="a name from `hierflow list`")
    parser.add_argument("to", nargs="?", default=".", help="a .py file or a folder (default: here)")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parsed = parser.parse_args(arguments)
    recipe, target = Recipe.find(parsed.name), Path(parsed.to).expanduser()
    if target.is_dir():
        target /= recipe.path.name
    if target.suffix != ".py":
        raise ValueError(f"{target} must be an existing folder, or a file name that ends in .py.")
    if target.exists() and not parsed.overwrite:
        raise FileExistsError(f"{target} exists. Give another file name, or --overwrite.")
    write_bytes(target, recipe.path.read_bytes())
    print(f"Wrote {target}. Edit it, then run: hierflow run {shlex.quote(str(target))}")
