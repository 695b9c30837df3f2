"""Training in continuous time on Diffrax, with the times at which events happen."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from .._core.checks import Numbers, as_float, check_choice, check_count, check_positive, is_traced
from .._core.parameters import as_real, from_real, split_parameters, value_and_gradient
from .._core.patterns import Selection
from .._core.results import AbstractResult, Evidence, Status
from .._core.tracing import jit_anew
from .._core.trees import all_finite, blank, select
from ..hermite import PopulationRisk
from .calling import Objective, Observables, check_observables, evaluate, observe
from .crossings import SectorCrossings
from .fields import GradientFlow

Field = Callable[[PyTree, PyTree, Array], PyTree]
Events = Callable[[PyTree], Array]


class Trajectory(AbstractResult):
    """A flow, as far as the solver could follow it.

    Attributes:
        model: The model at `time`.
        time: The time reached, which is the last of `times` unless the status says otherwise.
        times: The times of the records.
        records: "loss" and each observable at `times`. They are NaN beyond `time`.
        crossing_times: For each event, the first time at which it was not positive, or `inf` if
            there was none up to `time`.
        solver_steps: Accepted and rejected steps together.
    """

    model: PyTree
    time: Float[Array, ""]
    times: Float[Array, " records"]
    records: dict[str, PyTree]
    crossing_times: Float[Array, " events"]
    solver_steps: Int[Array, ""]
    status: Status
    evidence: Evidence = eqx.field(static=True, default=Evidence.MEASUREMENT)


def flow(
    model: PyTree,
    objective: Objective,
    times: Numbers,
    *,
    field: Field | None = None,
    observables: Observables | None = None,
    events: Events | Literal["sectors"] | None = "sectors",
    trainable: Selection = None,
    solver: Any = None,
    tolerance: float | None = None,
    step_size: float | None = None,
    max_steps: int = 20_000,
    adjoint: Any = None,
) -> Trajectory:
    """Integrate `d params / dt = field(gradient, params, t)`. It works under `jit` and `vmap`.

    Args:
        model: Any pytree, as for `train`.
        objective: A deterministic map from the model to a scalar.
        times: A duration, which is recorded at 101 even times from zero, or the rising times to
            record, the first of which is the start.
        field: `GradientFlow()` by default, `MuonFlow(power)`, or your own.
        observables: As for `train`, with the keywords `time`, `gradient`, `update` (the velocity)
            and `objective`.
        events: Maps the model to a vector whose entries fall through zero. By default these are
            the `SectorCrossings` of a `PopulationRisk`, and there are none for other objectives.
        trainable: The leaves that move, as for `train`.
        solver: Any Diffrax solver. The default is `Tsit5`, and for a tied model, whose flow can
            be stiff, the implicit `Kvaerno5` at a cost cubic in the number of parameters.
        tolerance: Relative and absolute, per step: 1e-8 in float64 and 1e-5 in float32 by default.
        step_size: A constant step, which a solver without an error estimate needs. Only the last
            step is shortened. A record between two steps comes from a partial step that is then
            dropped, so the records do not change the path.
        max_steps: The flow stops once it has used this many, with the status "out_of_steps".
        adjoint: How derivatives pass through the solver. The default allows reverse mode; pass
            `diffrax.ForwardMode()` for `jax.jvp`.
    """
    import diffrax  # Slow to import, and discrete training never needs it.

    params, rebuild = split_parameters(model, trainable)
    if changed := rebuild.changed_by(lambda model: evaluate(objective, model)[0], params):
        raise ValueError(
            f"The objective changes the model's state {changed[0]}, as BatchNorm and dropout do in "
            "training mode. A flow has no steps to carry it through: use model.eval(), or hf.train."
        )
    dtype = jnp.finfo(jnp.result_type(*jax.tree.leaves(params))).dtype
    if isinstance(events, str):
        check_choice("events", events, ("sectors",))
        events = SectorCrossings(objective) if isinstance(objective, PopulationRisk) else None
    if tolerance is None:
        tolerance = 1e-8 if dtype == jnp.float64 else 1e-5
    check_positive("tolerance", tolerance)
    if solver is None:
        solver = diffrax.Kvaerno5() if getattr(model, "tied", False) else diffrax.Tsit5()
    if step_size is not None:
        check_positive("step_size", step_size)
    elif not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise ValueError(f"{type(solver).__name__} cannot adapt its steps, so pass a step_size.")
    system = rebuild, objective, GradientFlow() if field is None else field, events
    adjoint = diffrax.RecursiveCheckpointAdjoint() if adjoint is None else adjoint
    method = _Method(solver, tolerance, step_size, check_count("max_steps", max_steps), adjoint)
    times = _times(times).astype(dtype)
    params, end, records = _flow(params, system, times, method, check_observables(observables))
    model = rebuild(params)
    return Trajectory(model, end.time, times, records, end.crossings, end.steps, end.status)


class _Method(NamedTuple):
    solver: Any
    tolerance: float
    step_size: float | None
    max_steps: int
    adjoint: Any


class _Progress(NamedTuple):
    """With constant steps, `memory` is the solver's state, and `aligned` says that `time` is the
    last grid point before the next record."""

    time: Array
    point: Array
    memory: PyTree
    aligned: Array
    saved: Array
    path: Array
    crossings: Array
    steps: Array
    status: Status


def _times(times: Numbers) -> Array:
    times = as_float("times", times)
    if times.ndim == 0:
        check_positive("The duration", times)
        return jnp.linspace(0, times, 101)
    rising = is_traced(times) or (np.isfinite(times).all() and (np.diff(times) > 0).all())
    if times.ndim != 1 or len(times) < 2 or not rising:
        raise ValueError("times must be a duration, or at least two finite times that rise.")
    return times


@jit_anew
def _flow(
    params: PyTree, system: tuple, times: Array, method: _Method, observables: Observables
) -> tuple[PyTree, _Progress, dict[str, PyTree]]:
    (rebuild, objective, field, events), (start, unravel) = system, ravel_pytree(as_real(params))

    def params_at(point: Array) -> PyTree:
        return from_real(unravel(point), params)

    def model_at(point: Array) -> PyTree:
        return rebuild(params_at(point))

    def loss(params: PyTree) -> Array:
        return evaluate(objective, rebuild(params))[0]

    def velocity(time: Array, point: Array, _: None) -> Array:
        params = params_at(point)
        gradient = value_and_gradient(loss, params)[1]
        return ravel_pytree(as_real(field(gradient, params, time)))[0]

    def levels(point: Array) -> Array:
        return jnp.ravel(events(model_at(point)) if events else point[:0])

    def record(time: Array, point: Array, reached: Array) -> dict[str, PyTree]:
        params = params_at(point)
        value, gradient = value_and_gradient(loss, params)
        offered = {"time": time, "gradient": gradient, "objective": objective}
        offered["update"] = field(gradient, params, time)
        return blank({"loss": value, **observe(observables, model_at(point), **offered)}, ~reached)

    end = _integrate(velocity, levels, start, times, method)
    reached = jnp.arange(len(times)) < end.saved
    records = jax.lax.map(lambda row: record(*row), (times, end.path, reached))
    return params_at(end.point), end._replace(path=end.path[:0]), records


def _integrate(
    velocity: Callable, levels: Callable, start: Array, times: Array, method: _Method
) -> _Progress:
    """Solve from stop to stop, where a stop is a record's time or an event.

    Diffrax ends a solve at its first event, so each one needs a new solve. Stopping at the records
    too avoids Diffrax's save slots, whose checks are host callbacks. With constant steps, a stop
    between two grid points is a detour: its result is kept, and the solve goes on from the grid.
    """
    import diffrax
    import optimistix

    from .grid import Grid

    term, tolerance = diffrax.ODETerm(velocity), method.tolerance
    grid = None
    if method.step_size is not None:
        accuracy: Any = {"rtol": tolerance, "atol": tolerance, "norm": optimistix.rms_norm}
        grid = Grid(origin=times[0], step=method.step_size, **accuracy)
    bisection: Any = optimistix.Bisection(tolerance, tolerance, flip=True)  # type: ignore[call-arg]
    # An event that holds at the start has no sign change for the solver to find.
    crossings = jnp.where(levels(start) <= 0, times[0], jnp.inf)

    def solve(now: _Progress) -> _Progress:
        goal, last = times[now.saved], now.saved == len(times) - 1
        if grid is None:
            detour, records = jnp.asarray(False), jnp.asarray(True)
        else:
            detour, records = now.aligned & ~last, now.aligned | last
            goal = jnp.where(records, goal, grid.last_until(goal))

        def pending(point: Array) -> Array:
            return jnp.where(jnp.isinf(now.crossings) & ~detour, levels(point), jnp.inf)

        def nearest(t: Array, y: Array, args: None, **_: object) -> Array:
            return jnp.minimum(pending(y).min(), 1)

        solution = diffrax.diffeqsolve(
            term,
            method.solver,
            now.time,
            goal,
            None,
            now.point,
            saveat=diffrax.SaveAt(t1=True, solver_state=grid is not None),
            stepsize_controller=grid or diffrax.PIDController(rtol=tolerance, atol=tolerance),
            event=diffrax.Event(nearest, bisection) if crossings.size else None,
            adjoint=method.adjoint,
            max_steps=method.max_steps,
            throw=False,
            solver_state=now.memory,
        )
        time, point, steps = solution.ts[0], solution.ys[0], now.steps + solution.stats["num_steps"]
        arrived = solution.result == diffrax.RESULTS.successful
        fired = solution.result == diffrax.RESULTS.event_occurred
        finite = all_finite((time, point)) & all_finite(velocity(now.time, now.point, None))
        stays = (detour | fired) & (grid is not None)
        spent = (steps >= method.max_steps) & (time < times[-1]) & ~stays
        status = (
            Status.of("diverged", where=~finite)
            .then(Status.of("out_of_steps", where=spent))
            .then(Status.of("not_converged", where=~arrived & ~fired))
        )
        found = now.crossings
        if crossings.size:
            values = pending(point)
            found = jnp.where(fired & (values <= jnp.maximum(values.min(), 0)), time, found)
        place = {"time": time, "point": point, "memory": solution.solver_state, "steps": steps}
        moved = select(stays, now, now._replace(**place))._replace(
            aligned=arrived & ~records,
            saved=now.saved + (arrived & records),
            path=now.path.at[now.saved].set(point),
            crossings=found,
            status=status,
        )
        return select(finite, moved, now._replace(steps=steps, status=status))

    def advance(now: _Progress, _: None) -> tuple[_Progress, None]:
        return jax.lax.cond(now.status.ok & (now.saved < len(times)), solve, lambda x: x, now), None

    memory, stops = None, len(times) - 1
    if grid is not None:
        memory = method.solver.init(term, times[0], times[0] + grid.step, start, None)
        memory, stops = jax.tree.map(jnp.asarray, memory), 2 * stops
    path, no, zero = jnp.tile(start, (len(times), 1)), jnp.asarray(False), jnp.asarray(0)
    begin = _Progress(times[0], start, memory, no, zero + 1, path, crossings, zero, Status.of())
    return jax.lax.scan(advance, begin, length=stops + crossings.size)[0]
