"""Running the chunks of an evolution: in groups of runs, with progress, checkpoints and replay."""

import functools
import math
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from .._core.checks import check_memory
from .._core.jaxlib import one_lapack_thread
from .._core.programs import digest_of_arrays, digest_of_program, is_being_traced
from .._core.sharding import device_count
from .._core.trees import size_in_bytes
from ..dynamics.engine.progress import Identity, SavedProgress, progress_bar
from . import chunks
from .chunks import Layout, RunKeys, Span
from .gaussian.measure import Extra, Measure
from .method import AbstractMethod, FinalState, Records, Request

# In the units of `Cost.step`, of which a CPU core does a few billion a second.
_STEP_OVERHEAD = 5e4
_CHUNK_WORK = 3e9  # Ctrl-C and progress wait for at most one chunk.
_SAVE_WORK = 1e11  # Between two checkpoints, at the least.
_WRITE_COST = 200  # Of saving one number. This keeps the writes to a tenth of the time.
_BATCH_WORK = {"cpu": 3e5}  # Smaller steps are vectorised over runs.
_ACCELERATOR_BATCH_WORK = 1e9
_MOST_SLOTS = 256
_MOST_SNAPSHOT_NUMBERS = 2**22  # In the slots of one run.
_LEAST_RECORD_BYTES = 16
_ROUNDINGS_IN_CLOSED_FORM = 300  # Below this, its error can exceed that of points.


class Job:
    """An evolution's recipe: it can compute all runs, or bring one of them back to any step.

    It is no pytree, so a checkpoint takes it from the running program and stores nothing of it.
    """

    def __init__(
        self,
        request: Request,
        method: AbstractMethod,
        key: PRNGKeyArray,
        mesh: Mesh | None,
        extra: Extra = None,
    ) -> None:
        self.request, self.method, self.key, self.mesh = request, method, key, mesh
        self.process, self._cost = method.prepare(request)
        self._check_size(self._cost.held * request.task.dtype.itemsize, _LEAST_RECORD_BYTES)
        self._plan(device_count(mesh))
        self._measure = None
        if self.process.reports_moments:
            self._measure = Measure.of(request, method, extra)
        self._program, shapes = self._trace()
        self._structure = jax.tree.structure(shapes[1:])
        snapshots, records, ending = (size_in_bytes(part) / self._size for part in shapes)
        working = self._cost.held * request.task.dtype.itemsize + snapshots + records
        self._check_size(
            self._layout.batch * working + 2 * method.runs * ending, records / self._layout.slots
        )

    def _plan(self, devices: int) -> None:
        """Split the runs into groups that share a program, and the steps into chunks."""
        request, runs, work = self.request, self.method.runs, self._cost.step
        held = self._cost.held * request.task.dtype.itemsize
        most_work = _BATCH_WORK.get(jax.default_backend(), _ACCELERATOR_BATCH_WORK)
        room = max(1, int(min(most_work / work, request.max_bytes / (2 * held))))
        self._groups = 1 if is_being_traced() else math.ceil(runs / (devices * room))
        batch = math.ceil(runs / (devices * self._groups))
        self._size, self._work = devices * batch, batch * work + _STEP_OVERHEAD
        self._length = max(1, int(_CHUNK_WORK / self._work))
        most = min(_MOST_SLOTS, math.ceil(self._length / request.stride))
        if self.process.reports_moments:
            task = request.task
            head = jax.eval_shape(task.reader.split, task.parameters)[1]
            numbers = task.reader.width**2 + size_in_bytes(head) // task.dtype.itemsize
            most = max(1, min(most, _MOST_SNAPSHOT_NUMBERS // numbers))
        if is_being_traced():
            most = request.records
        slots = math.ceil(request.records / math.ceil(request.records / most))
        self._layout = Layout(batch, slots, request.stride == 1, self.mesh if devices > 1 else None)

    def __call__(self, progress: bool = True) -> tuple[Records, FinalState]:
        """The records and the endings of all runs: on the host, unless the call is traced."""
        if is_being_traced():
            steps = self.request.steps
            results = self._one_chunk(Span(0, steps + 1, steps, self.request.stride))[1:]
            return jax.tree.map(lambda leaf: leaf[: self.method.runs], results)
        saved, spans = SavedProgress(self._identity), list(self._spans(self.request.steps))
        total, unsaved = self._groups * len(spans), 0.0
        between_saves = max(_SAVE_WORK, _WRITE_COST * self._cost.held * self._size)
        label = type(self.method).__name__ if progress else None
        done = len(saved.groups) * len(spans) + saved.position
        with one_lapack_thread(), progress_bar(label, total, done) as tick:
            while len(saved.groups) < self._groups:
                keys, instances, states = self._begin(len(saved.groups), saved.states)
                for first, stop, count in spans[saved.position :]:
                    states, snapshots = self._advance(states, first, stop, self.request.steps)
                    if count:
                        found = chunks.record(
                            self._measure, snapshots, instances, keys.test, self._layout
                        )
                        saved.pieces.append([x[:, :count] for x in _host_leaves(found)])
                    jax.block_until_ready(snapshots)
                    saved.position += 1
                    unsaved += (stop - first) * self._work
                    if unsaved > between_saves:
                        saved.save(states)
                        unsaved = 0.0
                    tick()
                ending = chunks.end(self.process, states, self._layout)
                saved.close_group(_host_leaves(ending))
                if len(saved.groups) == self._groups:
                    saved.save(None)
        leaves = [np.concatenate(parts)[: self.method.runs] for parts in zip(*saved.groups)]
        return jax.tree.unflatten(self._structure, leaves)

    def state(self, run: int, step: int) -> PyTree:
        """The state of one run at `step`, from the same programs and so with the same bits."""
        group, index = divmod(run, self._size)
        with one_lapack_thread():
            states = self._begin(group, None)[2]
            for first, stop, _ in self._spans(step):
                states = jax.block_until_ready(self._advance(states, first, stop, step)[0])
        return jax.tree.map(lambda leaf: leaf[index], states)

    def instance(self, run: int) -> PyTree:
        """What one run drew at its start."""
        group, index = divmod(run, self._size)
        return jax.tree.map(lambda leaf: leaf[index], self._draw(self._keys(group))[1])

    @functools.cached_property
    def with_all_sectors(self) -> Records:
        """The records again, with the sector errors that need quadrature."""
        return Job(self.request, self.method, self.key, self.mesh, "sectors")()[0]

    def mend_small_losses(self, runs: Records) -> Records:
        """The records, with sampled losses wherever a closed form is lost in float32's rounding.

        The closed form is a difference of norms, so its error is rounding times the teacher's
        energy. Points take the difference first. Runs rarely get that far, and are then repeated.
        """
        task = self.request.task
        if not task.has_exact_risk or task.dtype != jnp.float32 or is_being_traced():
            return runs
        if self._measure is None or self._measure.risk is None:
            return runs
        energy = float(self._measure.risk.teacher_energy.sum())
        is_lost = runs["test_loss"] < _ROUNDINGS_IN_CLOSED_FORM * jnp.finfo(task.dtype).eps * energy
        if not is_lost.any():
            return runs
        request = self.request._replace(observables={})
        sampled = Job(request, self.method, self.key, self.mesh, "sampled loss")()[0]["test_loss"]
        is_on_risk = task.data.samples is None and task.sector_weights is None
        names = ["test_loss", "train_loss"] if is_on_risk else ["test_loss"]
        return runs | {name: np.where(is_lost, sampled, runs[name]) for name in names}

    def _keys(self, group: int) -> RunKeys:
        """The last group is filled up with runs that are dropped again."""
        runs = np.arange(group * self._size, (group + 1) * self._size, dtype=np.int32)
        return chunks.keys_of(self.key, runs)

    def _draw(self, keys: RunKeys) -> tuple[PyTree, PyTree]:
        task = self.request.task if self._measure is None else self._measure.task
        return chunks.draw(task, keys.start, self._layout)

    def _begin(self, group: int, stored: list | None) -> tuple[RunKeys, PyTree, PyTree]:
        keys = self._keys(group)
        drawn = self._draw(keys)
        states = chunks.begin(self.process, drawn, keys.data, self._layout)
        if stored is not None:
            leaves, structure = jax.tree.flatten(states)
            placed = map(jax.device_put, stored, [leaf.sharding for leaf in leaves])
            states = jax.tree.unflatten(structure, placed)
        return keys, drawn[1], states

    def _advance(self, states: PyTree, first: int, stop: int, last: int) -> tuple[PyTree, PyTree]:
        span = Span._make(np.asarray(x, np.int32) for x in (first, stop, last, self.request.stride))
        return chunks.advance((self.process, span, self._layout), states)

    def _spans(self, last: int) -> Iterator[tuple[int, int, int]]:
        """The first step of each chunk, the step after its end, and its number of records."""
        due = self.request._replace(steps=last).record_steps
        first = done = 0
        while first <= last:
            full = (
                due[done + self._layout.slots] if done + self._layout.slots < len(due) else last + 1
            )
            stop = min(first + self._length, int(full))
            count = int(np.searchsorted(due, stop)) - done
            yield first, stop, count
            first, done = stop, done + count

    def _one_chunk(self, span: Span) -> tuple[PyTree, Records, FinalState]:
        """The snapshots, records and endings of the first group of runs after one chunk."""
        keys, instances, states = self._begin(0, None)
        states, snapshots = chunks.advance((self.process, span, self._layout), states)
        found = chunks.record(self._measure, snapshots, instances, keys.test, self._layout)
        return snapshots, found, chunks.end(self.process, states, self._layout)

    def _trace(self) -> tuple[ClosedJaxpr, PyTree]:
        """The program of a chunk and the shapes of its results. The real calls reuse the trace."""
        span = Span._make(np.zeros((), np.int32) for _ in Span._fields)
        return jax.make_jaxpr(lambda: self._one_chunk(span), return_shape=True)()

    def _identity(self) -> Identity:
        request, layout = self.request, self._layout
        counts = np.array([request.steps, request.stride, self.method.runs])
        arrays = eqx.filter((request.task, request.optimizer, self.key, counts), eqx.is_array)
        split = self._size, self._length, layout.slots, device_count(layout.mesh)
        versions = jax.__version__, jax.default_backend()
        return Identity(
            digest_of_arrays(arrays), str((split, versions)), digest_of_program(self._program)
        )

    def _check_size(self, working: float, record_bytes: float) -> None:
        """`working` is what the device holds, and `record_bytes` one record of one run."""
        request = self.request
        if request.steps >= jnp.iinfo(jnp.int32).max:
            raise ValueError(f"steps must be below 2^31, but it is {request.steps:,}.")
        # The records exist in pieces and joined, and their means and errors are taken in float64.
        copies = 2 * self.method.runs + 8
        if self.process.reports_moments:
            axes = request.task.reader.width + request.task.k
            working += 8 * self.method.test_samples * axes * request.task.dtype.itemsize
        check_memory(
            working + copies * request.records * record_bytes,
            request.max_bytes,
            "use fewer samples, steps or runs, a larger stride or float32",
        )


def _host_leaves(tree: PyTree) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
