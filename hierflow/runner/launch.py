"""Opening a study, and running a recipe in one."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._core import display
from .._core.checks import check_count
from .._core.scope import study_scope
from .._core.sharding import device_mesh
from .devices import choose_dtype, computing_on, environment, find_devices, from_writer
from .recipe import Recipe
from .settings import Settings, names_of
from .specs import SOURCES
from .store.checkpoints import Checkpoints
from .store.folder import RunFolder, locked
from .store.inputs import Inputs
from .store.saved import SavedRun, load_run
from .store.values import plain
from .study import Study


@contextlib.contextmanager
def open_study(
    out: str | os.PathLike[str],
    name: str,
    *,
    description: str = "",
    options: Any = None,
    **settings: Any,
) -> Iterator[Study]:
    """A `Study` for a script or a notebook. The report is written when the block ends well.

    Args:
        out: The run folder. It may hold other files, which are left alone.
        name: The report's title.
        description: One line under the title.
        options: A dict or dataclass of settings. They are stored, and resuming with other ones is
            refused.
        **settings: `seed`, `dtype`, `platform`, `devices`, `resume`, `overwrite` and `keep_stages`,
            as the flags of `hierflow run`. The `dtype` is JAX's default float inside the block.
    """
    about = {"name": name, "description": description}
    with _opened(Settings(Path(out), **settings), about, lambda: options or {}) as (study, _):
        yield study


def run_recipe(
    recipe: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
) -> SavedRun:
    """Run a recipe as `hierflow run` does, on the devices that JAX has, and load the result.

    Args:
        recipe: A built-in recipe's name, or the path of a `.py` file.
        out: The run folder. With several processes, every one must be able to read it.
        **options: Fields of the recipe's `Options`, the settings of `open_study`, and `quick=True`
            to start from the recipe's `QUICK` defaults.
    """
    given = {name: options.pop(name) for name in names_of(Settings) if name in options}
    found, settings = Recipe.find(recipe), Settings(Path(out), **given)
    launch(found, lambda: found.options(options, settings.quick), settings)
    return load_run(out, trusted=True)


def launch(
    recipe: Recipe, make_options: Callable[[], Any], settings: Settings, command: str = ""
) -> None:
    """Run `recipe`. Its file is first executed by `make_options`, once the precision is set."""
    about: dict[str, Any] = {"name": recipe.name, "description": recipe.summary, "command": command}

    def load() -> Any:
        recipe.check(options := make_options())
        about["source"] = {"path": str(recipe.path), "digest": SOURCES[str(recipe.path)]}
        return options

    with _opened(settings, about, load, recipe.dtype) as (study, options):
        recipe.run(options, study)


@contextlib.contextmanager
def _opened(
    settings: Settings,
    about: dict[str, Any],
    make_options: Callable[[], Any],
    preferred_dtype: str | None = None,
) -> Iterator[tuple[Study, Any]]:
    """The study and its options. `about` begins its `config.json`."""
    assert settings.out is not None
    path = settings.out.expanduser().absolute()
    if settings.resume and settings.overwrite:
        raise ValueError("Give --resume or --overwrite, not both.")
    if settings.keep_stages and not settings.resume:
        raise ValueError("--keep-stages needs --resume.")
    # In float32 JAX keeps only the low 32 bits of a seed.
    if (seed := check_count("seed", settings.seed, minimum=0)) >= 2**32:
        raise ValueError(f"seed must be below 2^32, but it is {seed}.")
    devices = find_devices(settings.platform, settings.devices)
    dtype = choose_dtype(settings.dtype, preferred_dtype, devices)
    folder: RunFolder | None = None
    with computing_on(devices, dtype), Inputs(path) as inputs, contextlib.ExitStack() as held:
        options = make_options()
        config = {"command": "", "source": None} | about | environment(devices)
        config.update(options=plain(options, "options"), seed=seed, dtype=dtype)
        started = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        config.update(quick=settings.quick, started=started)
        inputs.begin(config["options"])

        def take_folder() -> bool:
            nonlocal folder
            held.enter_context(locked(path))
            folder = RunFolder(path, config, resume=settings.resume, overwrite=settings.overwrite)
            return folder.is_resumed

        is_resumed = from_writer(take_folder)
        if settings.resume and not is_resumed:
            display.say(f"There is no run to resume in {settings.out}; starting one.")
        checkpoints = Checkpoints(folder, inputs, is_resumed, settings.keep_stages)
        study = Study(folder, config, device_mesh(devices), checkpoints)
        if folder and folder.platform_changes:
            study.note(
                f"This run was resumed on other versions or devices ({folder.platform_changes}), "
                "so its numbers may differ from an uninterrupted run's."
            )
        if settings.quick:
            study.note("This --quick run checks the recipe. Its sizes are too small to cite.")
        try:
            with study_scope():
                yield study, options
            from_writer(study._finish)  # Every process returns only once the folder is complete.
        except BaseException as error:
            if folder and folder.checkpoints:
                error.add_note(f"Checkpoints in {settings.out} are safe; continue with --resume.")
            raise
