"""What every study can be told, on the command line or in Python. It imports nothing heavy."""

import dataclasses
from pathlib import Path
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Settings:
    """Options of every recipe."""

    out: Path | None = None
    """The run folder; by default runs/NAME, or runs/NAME-quick."""
    quick: bool = False
    """Use small sizes, to check that the recipe works."""
    seed: int = 0
    """The seed of all randomness."""
    resume: bool = False
    """Continue the run in the folder from its checkpoints."""
    keep_stages: bool = False
    """With --resume: keep finished stages although the recipe or its files were edited."""
    overwrite: bool = False
    """Replace the run in the folder. Other files there are kept."""
    dtype: Literal["float32", "float64"] | None = None
    """The precision; by default float64, unless the recipe or a TPU prefers float32."""
    platform: Literal["cpu", "gpu", "tpu"] | None = None
    """The hardware; by default the best that JAX finds. A missing one is an error."""
    devices: int | None = None
    """Devices for each process; by default all. On a CPU, each core is a device."""


@dataclasses.dataclass(frozen=True)
class Flags(Settings):
    """Options of every recipe."""  # The command line has these too, since it owns its process.

    distributed: bool = False
    """Join the other processes of a Slurm, Open MPI or Cloud TPU job."""
    coordinator: str | None = None
    """Without a scheduler: the address of process 0, as HOST:PORT."""
    processes: int | None = None
    """Without a scheduler: the number of processes."""
    process_id: int | None = None
    """Without a scheduler: this process's number, from 0."""
    local_devices: tuple[int, ...] | None = None
    """With several processes: the GPUs of this host that this process takes, such as 0 1."""
    no_cache: bool = False
    """Do not keep compiled programs in the user's cache folder."""


def names_of(options: type) -> list[str]:
    """The fields of a dataclass."""
    return [field.name for field in dataclasses.fields(options)]
