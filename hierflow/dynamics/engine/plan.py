"""Splitting runs into groups and steps into chunks, within one memory budget.

A poor estimate here costs time or is refused, and never changes a result beyond rounding. The plan
depends on no clock, so all processes of a cluster, and a resumed call, make the same one.
"""

import math
from typing import NamedTuple

from jax.sharding import Mesh

from ..._core.checks import check_memory
from ..._core.programs import is_being_traced
from ..._core.sharding import device_count, first_device
from .loop import Layout
from .process import Schedule

# Work is counted as in `Footprint`: a CPU core does a few billion a second.
_STEP_OVERHEAD = 5e4  # Of the loop itself, some tens of microseconds.
_CHUNK_WORK = 3e9  # Ctrl-C and the progress bar wait for a chunk, so it lasts about a second.

# Batching runs shares the overhead of each operation, and gives a CPU's second core work. Up to
# eight MLPs of width 128 that saved as much as half of the time. An accelerator needs far more.
_BATCH_WORK = {"cpu": 1.2e7}
_ACCELERATOR_BATCH_WORK = 1e9

# The records of a chunk wait on the device. More slots mean fewer calls, and more memory.
_MOST_SLOTS = 256
_MOST_SLOT_BYTES = 2**25
_HOST_SLOTS = 16  # Records made one by one are stacked by a program that grows with their number.


class Needs(NamedTuple):
    """What one run takes.

    Attributes:
        work: Of one step.
        working: The bytes that it holds while it steps or is observed.
        seen: The bytes of one record as the process gives it.
        kept: The bytes of its ending.
        shared: The bytes that all runs read, such as a data set.
        convolves: Whether the step or a record holds a convolution.
    """

    work: float
    working: float
    seen: float
    kept: float
    shared: float
    convolves: bool


class Plan(NamedTuple):
    """`groups` of `size` runs take turns. Each advances in chunks of at most `length` steps.

    Attributes:
        work: Of one step of a group on one device.
    """

    layout: Layout
    groups: int
    size: int
    length: int
    work: float


def make_plan(
    needs: Needs, runs: int, schedule: Schedule, jumps: bool, mesh: Mesh | None, max_bytes: float
) -> Plan:
    """The plan for the device in use."""
    devices, platform = device_count(mesh), first_device(mesh).platform
    # On a CPU, XLA picks its fast convolution only outside loops and branches: inside, a step is
    # several times slower. Under `vmap` a convolution becomes a grouped one, which is slow too.
    on_host = needs.convolves and platform == "cpu" and not jumps and not is_being_traced()
    for_speed = _BATCH_WORK.get(platform, _ACCELERATOR_BATCH_WORK) / max(needs.work, 1)
    # Half of the budget is left for the records and the endings.
    for_memory = (max_bytes - needs.shared) / (2 * max(needs.working, 1))
    together = 1 if on_host else max(1, int(min(for_speed, for_memory)))
    groups = 1 if is_being_traced() else math.ceil(runs / (devices * together))
    batch = math.ceil(runs / (devices * groups))

    work = batch * needs.work + _STEP_OVERHEAD
    length = max(1, int(_CHUNK_WORK / work))
    apart = schedule.stride if isinstance(schedule.stride, int) and not jumps else 1
    most = min(math.ceil(length / apart), _MOST_SLOT_BYTES // max(needs.seen, 1))
    most = max(1, min(most, _HOST_SLOTS if on_host else _MOST_SLOTS))
    chunks = 1 if is_being_traced() else math.ceil(schedule.records / most)
    slots = math.ceil(schedule.records / chunks)  # Equal chunks leave the fewest slots empty.
    every_step = jumps or schedule.stride == 1
    layout = Layout(batch, slots, every_step, on_host, mesh if devices > 1 else None)
    return Plan(layout, groups, devices * batch, length, work)


def check_budget(working: float, records: float, runs: int, max_bytes: float) -> None:
    """Refuse what cannot fit. `records` are the bytes of all the records of one run."""
    # They exist in pieces and joined, and their means and errors are taken in float64.
    needed = working + (2 * runs + 8) * records
    remedy = "use fewer samples, steps, runs or observables, a larger stride or float32"
    check_memory(needed, max_bytes, remedy)
