"""Running a process: in groups of runs and chunks of steps, with progress, saving and replay."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from ..._core.jaxlib import one_lapack_thread
from ..._core.programs import digest_of_arrays, digest_of_equations, is_being_traced
from ..._core.sharding import device_count, gather
from ..._core.tracing import Program, arrays_of, trace, with_arrays
from ..._core.trees import size_in_bytes
from .footprint import footprint
from .loop import INDEX, Layout, Span, Step, advance, draw_each_run, for_each_run
from .plan import Needs, check_budget, make_plan
from .process import AbstractProcess, Records, Runs, Schedule
from .progress import Identity, SavedProgress, progress_bar

_SAVE_WORK = 1e11  # Between two checkpoints, at the least: about half a minute.
_WRITE_COST = 50  # Of saving one byte, in work. This keeps the writes to a tenth of the time.

# A timing covers several rounds of an optimizer that does costly work every ten steps or so.
_FEWEST_TIMED_STEPS = 50
_TIMINGS = 3


class Job:
    """Traces its runs once. It can then compute them all, or bring one back to any step.

    It is no pytree, so a checkpoint takes it from the running program and stores nothing of it.
    """

    def __init__(self, runs: Runs, schedule: Schedule, mesh: Mesh | None, max_bytes: float) -> None:
        self.process, self._number, self._schedule = runs.process, runs.number, schedule
        cost = runs.process.cost
        if cost is not None:  # Tracing something far too large could take long, or overflow.
            check_budget(cost.held, 8 * schedule.records, runs.number, max_bytes)
        self._draw, self._start = trace(runs.draw, INDEX)
        self._begin, self._state = trace(eqx.Partial(_begin, runs.process), self._start)
        self._step, seen = Step.of(runs.process, self._state)
        self._end, self.ending_shapes = trace(runs.process.end, self._state)

        moving, looking = footprint(self._step.program.code), footprint(self._step.looking)
        state, beginning = size_in_bytes(self._state), footprint(self._begin.code).peak_bytes
        working = max(beginning, state + max(moving.peak_bytes, looking.peak_bytes))
        work = moving.work + looking.work * schedule.records / (schedule.last - schedule.first + 1)
        self._needs = needs = Needs(
            work if cost is None else cost.step,
            working if cost is None else max(working, cost.held),
            seen=size_in_bytes(seen),
            kept=size_in_bytes(self.ending_shapes),
            shared=size_in_bytes(self._step.program.constants),
            convolves=moving.convolves or looking.convolves,
        )
        self._plan = make_plan(needs, runs.number, schedule, self._step.jumps, mesh, max_bytes)

        batch, slots = self._plan.layout[:2]
        chunk = jax.tree.map(lambda x: jax.ShapeDtypeStruct((slots, *x.shape), x.dtype), seen)
        self._measure, self.record_shapes = None, chunk
        working = needs.working + slots * needs.seen
        if runs.measure is not None:
            self._measure, self.record_shapes = trace(runs.measure, chunk, self._start, INDEX)
            working += footprint(self._measure.code).peak_bytes
        records = size_in_bytes(self.record_shapes) / slots * schedule.records
        working = needs.shared + batch * working + 2 * runs.number * needs.kept
        check_budget(working, records, runs.number, max_bytes)

    def __call__(self, label: str | None, problem: PyTree) -> tuple[Records, PyTree]:
        """The records and the endings of all runs, with the runs on axis 0.

        Args:
            label: Names the progress bar. `None` shows none.
            problem: The user's arrays, by which a checkpoint tells if it belongs to this call.
        """
        plan, schedule = self._plan, self._schedule
        if is_being_traced():
            starts, states = self._first_states(0, plan.layout)
            length = schedule.records if self._step.jumps else schedule.last - schedule.first + 1
            marks = jnp.asarray(np.append(schedule.record_steps, schedule.last), jnp.int32)
            span = Span(schedule.first, length, schedule.last, marks)
            states, seen = advance(self._step, states, span, plan.layout)
            return self._joined([[*self._measured(seen, starts, 0), *self._endings(states)]])

        saved, spans = SavedProgress(lambda: self._identity(problem)), list(self._spans(schedule))
        between_saves = max(_SAVE_WORK, _WRITE_COST * self._needs.working * plan.size)
        done, unsaved = len(saved.groups) * len(spans) + saved.position, 0.0
        step = jax.device_put(self._step) if plan.layout.on_host else self._step
        with one_lapack_thread(), progress_bar(label, plan.groups * len(spans), done) as tick:
            while (group := len(saved.groups)) < plan.groups:
                starts, states = self._first_states(group, plan.layout)
                if saved.states is not None:
                    states = [jax.device_put(x, y.sharding) for x, y in zip(saved.states, states)]
                for span, count in spans[saved.position :]:
                    states, seen = advance(step, states, span, plan.layout)
                    if count:
                        found = self._measured(seen, starts, group)
                        saved.pieces.append([_on_host(x)[:, :count] for x in found])
                    jax.block_until_ready(states)
                    saved.position += 1
                    unsaved += int(span.length) * plan.work
                    if unsaved > between_saves:
                        saved.save(states)
                        unsaved = 0.0
                    tick()
                saved.close_group(list(map(_on_host, self._endings(states))))
                if len(saved.groups) == plan.groups:
                    saved.save(None)
        return self._joined(saved.groups)

    def start(self, run: int) -> tuple:
        """What one run drew."""
        group, index = divmod(run, self._plan.size)
        rows = draw_each_run(self._draw, self._indices(group), self._plan.layout)
        return with_arrays(self._start, [row[index] for row in rows])

    def state(self, run: int, step: int) -> PyTree:
        """The state of one run at `step`, from the same programs and so with the same bits."""
        group, index = divmod(run, self._plan.size)
        with one_lapack_thread():
            states = self._first_states(group, self._plan.layout)[1]
            for span, _ in self._spans(dataclasses.replace(self._schedule, last=step)):
                states = advance(self._step, states, span, self._plan.layout)[0]
                jax.block_until_ready(states)
        return with_arrays(self._state, [row[index] for row in states])

    def ending(self, state: PyTree) -> PyTree:
        """What `process.end` keeps of one run's state."""
        return with_arrays(self.ending_shapes, self._end(*arrays_of(state)))

    def step_seconds(self, alone: bool = True) -> float:
        """The time of one step of one run, without compiling or records.

        Unless the run is timed `alone`, it shares the program and the time of its batch.
        """
        layout = self._plan.layout
        if self._step.jumps:
            return np.nan
        if alone and (layout.batch > 1 or (layout.every_step and not layout.on_host)):
            layout = Layout(1, 0, False, layout.on_host, None)
        first, last, step = self._schedule.first, self._schedule.last, jax.device_put(self._step)
        # A twentieth of a chunk is long beside the clock's resolution and the cost of a call.
        count = min(max(_FEWEST_TIMED_STEPS, self._plan.length // 20), max(last - first, 1))

        def seconds(length: int) -> float:
            states = jax.block_until_ready(self._first_states(0, layout)[1])
            span = Span.of(first, length, last, np.full(layout.slots + 1, -1))
            start = time.perf_counter()
            jax.block_until_ready(advance(step, states, span, layout))
            return (time.perf_counter() - start) / length / layout.batch

        with one_lapack_thread():
            seconds(1)  # This compiles. Other work can only slow a timing, so the least is best.
            least = min(seconds(count) for _ in range(_TIMINGS))
        if jax.process_count() > 1:  # If they went on from different timings, they would part.
            return float(multihost_utils.broadcast_one_to_all(least))
        return least

    def _indices(self, group: int, layout: Layout | None = None) -> np.ndarray:
        """The last group is filled up with runs that are dropped again."""
        size = self._plan.size if layout is None else layout.batch * device_count(layout.mesh)
        return np.arange(group * size, (group + 1) * size, dtype=np.int32)

    def _first_states(self, group: int, layout: Layout) -> tuple[list[Array], list[Array]]:
        starts = draw_each_run(self._draw, self._indices(group, layout), layout)
        return starts, for_each_run(self._begin, starts, layout)

    def _measured(self, seen: list[Array], starts: list[Array], group: int) -> list[Array]:
        layout = self._plan.layout
        if self._measure is not None:
            return for_each_run(self._measure, [*seen, *starts, self._indices(group)], layout, True)
        return seen if layout.mesh is None else _gather(seen, layout.mesh)

    def _endings(self, states: list[Array]) -> list[Array]:
        return for_each_run(self._end, states, self._plan.layout, True)

    def _joined(self, groups: list[list]) -> tuple[Records, PyTree]:
        def join(parts: tuple) -> Array:
            xp = np if isinstance(parts[0], np.ndarray) else jnp
            return (xp.concatenate(parts) if len(parts) > 1 else parts[0])[: self._number]

        return with_arrays((self.record_shapes, self.ending_shapes), map(join, zip(*groups)))

    def _spans(self, schedule: Schedule) -> Iterator[tuple[Span, int]]:
        """Each chunk, and its number of records."""
        slots, last, due = self._plan.layout.slots, schedule.last, schedule.record_steps
        # A process that jumps takes one step for each record.
        places = np.arange(len(due) + 1) if self._step.jumps else np.append(due, last + 1)
        marks = np.append(due, np.full(slots + 1, last)).astype(np.int32)
        now, done = 0 if self._step.jumps else schedule.first, 0
        while now < places[-1]:
            stop = min(now + self._plan.length, int(places[min(done + slots, len(due))]))
            count = int(np.searchsorted(places, stop)) - done
            first = due[done] if self._step.jumps else now
            yield Span.of(first, stop - now, last, marks[done : done + slots + 1]), count
            now, done = stop, done + count

    def _identity(self, problem: PyTree) -> Identity:
        layout = self._plan.layout
        counts = np.array([self._schedule.first, self._number, *self._schedule.record_steps])
        split = self._plan.size, self._plan.length, layout.slots, device_count(layout.mesh)
        programs: list[Program] = [self._draw, self._begin, self._step.program, self._end]
        programs += filter(None, [self._measure])
        codes = [*(program.code for program in programs), self._step.looking]
        return Identity(
            digest_of_arrays((problem, counts)),
            str((split, jax.__version__, jax.default_backend())),
            digest_of_arrays(programs) + "".join(digest_of_equations(c.jaxpr).hex() for c in codes),
        )


_gather = jax.jit(gather, static_argnums=1)


def _begin(process: AbstractProcess, start: tuple) -> PyTree:
    def strongly_typed(leaf: Array) -> Array:
        # A weak type would make the second chunk compile again.
        leaf = jnp.asarray(leaf)
        return leaf.astype(leaf.dtype) if getattr(leaf, "weak_type", False) else leaf

    return jax.tree.map(strongly_typed, process.begin(*start))


def _on_host(array: Array) -> Any:
    """NumPy has no type for a random key, so that stays where it is."""
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)
