"""Opening a study, and running a recipe in one."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.typing import DTypeLike

from .._core import display
from .._core.checks import check_count
from .._core.scope import study_scope
from .._core.sharding import device_mesh
from .devices import choose_dtype, computing_on, environment, find_devices, from_writer
from .recipe import Recipe, check_finite_options
from .specs import SOURCES
from .store.checkpoints import Resume
from .store.folder import CHECKPOINTS, RunFolder, locked
from .store.inputs import Inputs
from .store.saved import SavedRun, load_run
from .store.values import plain
from .study import Study


@dataclasses.dataclass(frozen=True)
class Target:
    """A run folder, and what becomes of a run that is already there. See `open_study`."""

    out: str | os.PathLike[str]
    resume: bool
    overwrite: bool
    keep_stages: bool

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise ValueError("Give --resume or --overwrite, not both.")
        if self.keep_stages and not self.resume:
            raise ValueError("--keep-stages needs --resume.")


@contextlib.contextmanager
def open_study(
    out: str | os.PathLike[str],
    name: str,
    *,
    description: str = "",
    options: Any = None,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    platform: str | None = None,
    devices: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    keep_stages: bool = False,
) -> Iterator[Study]:
    """A `Study` for a script or a notebook. The report is written when the block ends well.

    Args:
        out: The run folder. It may hold other files, which are left alone.
        name: The report's title.
        description: One line under the title.
        options: A dict or dataclass of the settings that the results depend on. They are stored,
            and resuming with other ones is refused.
        seed: Makes `Study.key`.
        dtype: `"float32"` or `"float64"`, JAX's default float inside the block. The default is
            float64, except on a TPU.
        platform: `"cpu"`, `"gpu"` or `"tpu"`. A missing one is an error.
        devices: How many of each process's devices to use; by default all.
        resume: Continue the run in `out` from its checkpoints, or start one if there is none.
        overwrite: Replace the run in `out`, once the new one has something to store.
        keep_stages: With `resume`, read finished stages back even if the script, a local module or
            a data file was edited since. Otherwise that is refused.
    """
    found = find_devices(platform, devices)
    dtype = choose_dtype(dtype, None, found)
    config = _config(name, description, options or {}, seed, dtype, found)
    target = Target(out, resume, overwrite, keep_stages)
    with (
        computing_on(found, dtype),
        Inputs(out).watching() as inputs,
        _opened(target, config, found, inputs) as study,
    ):
        yield study


def run_recipe(
    recipe: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quick: bool = False,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    platform: str | None = None,
    devices: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    keep_stages: bool = False,
    **options: Any,
) -> SavedRun:
    """Run a recipe as `hierflow run` does, on the devices that JAX has, and load the result.

    `out`, `seed`, `dtype`, `platform`, `devices`, `resume`, `overwrite` and `keep_stages` are as
    in `open_study`. With several processes, every one must be able to read `out`.

    Args:
        recipe: A built-in recipe's name, or the path of a `.py` file.
        quick: Start from the recipe's `QUICK` defaults.
        **options: Fields of the recipe's `Options`.
    """
    found = Recipe.find(recipe)
    launch(
        found,
        lambda: found.options(options, quick),
        Target(out, resume, overwrite, keep_stages),
        quick=quick,
        seed=seed,
        dtype=dtype,
        platform=platform,
        devices=devices,
    )
    return load_run(out, trusted=True)


def launch(
    recipe: Recipe,
    make_options: Callable[[], Any],
    target: Target,
    *,
    quick: bool,
    seed: int,
    dtype: DTypeLike | None,
    platform: str | None,
    devices: int | None,
    command: str = "",
) -> None:
    """Run `recipe`. Its file is first executed by `make_options`, once the precision is set."""
    found = find_devices(platform, devices)
    dtype = choose_dtype(dtype, recipe.dtype, found)
    with computing_on(found, dtype), Inputs(target.out).watching() as inputs:
        options, run = make_options(), recipe.run
        check_finite_options(options)
        config = _config(recipe.name, recipe.summary, options, seed, dtype, found)
        source = {"path": str(recipe.path), "digest": SOURCES[str(recipe.path)]}
        config.update(quick=quick, command=command, source=source)
        with _opened(target, config, found, inputs) as study:
            run(options, study)


def _config(
    name: str, description: str, options: Any, seed: int, dtype: str, devices: list[Any]
) -> dict[str, Any]:
    # In float32 JAX keeps only the low 32 bits of a seed.
    if (seed := check_count("seed", seed, minimum=0)) >= 2**32:
        raise ValueError(f"seed must be below 2^32, but it is {seed}.")
    return {
        "name": name,
        "description": description,
        "options": plain(options, "options"),
        "seed": seed,
        "dtype": dtype,
        "quick": False,
        "command": "",
        "source": None,
        "started": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
        **environment(devices),
    }


@contextlib.contextmanager
def _opened(
    target: Target, config: dict[str, Any], devices: list[Any], inputs: Inputs
) -> Iterator[Study]:
    out, resume = target.out, target.resume
    inputs.add_options(config["options"])
    inputs.digests()  # The modules as they were imported, before anything can edit them.
    path = Path(out).expanduser().absolute()
    folder: RunFolder | None = None
    with contextlib.ExitStack() as stack:

        def take_folder() -> bytes:
            nonlocal folder
            stack.enter_context(locked(path))
            folder = RunFolder(path, config, resume=resume, overwrite=target.overwrite)
            return b"resumed" if folder.is_resumed else b""

        resumed = bool(from_writer(take_folder))
        if resume and not resumed:
            display.say(f"There is no run to resume in {out}; starting one.")
        study = Study(
            folder, config, device_mesh(devices), Resume(resumed, target.keep_stages), inputs
        )
        for note in folder.notes if folder else ():
            study.note(note)
        if config["quick"]:
            study.note(
                "This is a --quick run. Its sizes check the recipe, and are too small to cite."
            )
        try:
            with study_scope():
                yield study
            if jax.process_count() == 1:
                study._finish()
            else:  # The others wait, so that they return only once the folder is complete.
                from_writer(lambda: study._finish() or b"")  # type: ignore[func-returns-value]
        except BaseException as error:
            files = folder.config["files"] if folder else ()
            if any(name.startswith(f"{CHECKPOINTS}/") for name in files):
                error.add_note(f"The checkpoints in {out} are safe; continue with --resume.")
            raise
