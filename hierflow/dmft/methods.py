"""`Closure` and `ClosureFlow`: the closures as methods for `evolve`."""

import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from .._core.checks import check_count, check_memory, check_positive, is_traced
from .._core.gaussian import sobol_grid
from .._core.programs import is_being_traced
from .._core.results import Evidence, Status, earliest
from .._core.signatures import required
from .._core.trees import flatten_named, replaced
from ..dynamics.engine.process import AbstractProcess, Cost, Records
from ..task import Gaussian
from ..task.gaussian import verdicts
from ..task.gaussian.batches import unsampled
from ..task.gaussian.kinks import has_kinks
from ..task.gaussian.population import Nodes, has_heavy_tails, loss_degree
from ..task.gaussian.routes import sample_footprint
from ..task.method import AbstractMethod, Request
from ..task.observables import of_model
from ..task.simulate import Simulate
from ..task.task import Task
from .closure import LimitProblem
from .flow import FlowClosure
from .fresh import DEFAULT_POINTS, FreshClosure, exact_nodes
from .kick import Kick
from .probe import Schedule, commutes, has_flow
from .results import Kernels, kernels_of, parted
from .reused import DEFAULT_PATHS, Plan, ReusedClosure
from .stepper import CoordinateStepper, no_closure

_HISTORY_PASSES = 6
"""A step reads the paths' history twelve times, and that is half full on average."""

_BYTES_PER_POINT = 24
"""For each axis, while Sobol points are made on the host."""

_EVALUATIONS_PER_RECORD = 20
"""Of the flow's field: about three steps of the solver."""

_MOST_PROBE_WORK = 3e10
"""Of one simulated run: about ten seconds on a CPU core."""

_UNBATCHED_WORK = 3e5
"""The flow claims this much for a step, so that a CPU takes its solves one at a time. In a batch
they would all pay for the solver's steps of the hardest, and for a record at every step."""


class _AbstractClosureMethod(AbstractMethod):
    """What both methods refuse, and how they judge their solves."""

    samples: int | None
    solves: int
    probes: int | None
    test_samples: int
    _scramble: int = eqx.field(repr=False)
    _kick: Kick | None = eqx.field(repr=False)
    evidence: ClassVar[Evidence] = Evidence.CONJECTURE

    def __check_init__(self) -> None:
        if self.samples is not None:
            check_count("samples", self.samples)
        for name in ("solves", "test_samples"):
            check_count(name, getattr(self, name))
        check_count("probes", self.probes or 0, 0)

    @property  # type: ignore[misc]
    def runs(self) -> int:  # type: ignore[override]
        return self.solves

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        task, steps, found = request.task, request.record_steps, [Status.of()]
        if self._exact_nodes(task) is None:
            apart = verdicts.first_failure("parted", self._parted(task, runs, rerun), steps)
            found += [verdicts.dominated(runs, steps), apart]
        if probes := _affordable_probes(request) if self.probes is None else self.probes:
            single = rerun(Simulate(probes, test_samples=self.test_samples, moments=True))
            found.append(verdicts.scattered(request, runs, single))
        return verdicts.too_wide(task).then(earliest(*found))

    def _parted(
        self, task: Task, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Array:
        """Solves with their own starts differ anyway, so each is repeated on other points."""
        if not task.draws_its_start:
            return parted(runs["overlap"], runs["gram"])
        again = rerun(replaced(self, _scramble=1))
        pairs = (jnp.stack([runs[name], again[name]], axis=1) for name in ("overlap", "gram"))
        return jnp.any(jax.vmap(parted)(*pairs), axis=0)

    def _exact_nodes(self, task: Task) -> Nodes | None:
        if self.samples is not None or task.data.reuse:
            return None
        return exact_nodes(loss_degree(task), sum(task.data.axes))

    def _problem(self, request: Request, *, may_skip_steps: bool = False) -> LimitProblem:
        """The task at large `d`. Refuses one that does not close."""
        _check_request(request)
        task, data = request.task, request.task.data
        variances = jnp.ones(1) if data.variances is None else data.variances
        scale = jnp.sqrt(variances.max()).astype(task.dtype)
        closes = _require(
            (variances.min() > 0) & (variances.min() == variances.max()),
            ValueError(
                "The closures need inputs of one positive variance, since no other law is the "
                "same in every direction. Use hf.Limit."
            ),
        )
        head = data.reader.split(task.parameters)[1]
        stepper = CoordinateStepper.of(request.optimizer, data.reader, head, scale, task.dimension)
        if task.dimension <= (rows := data.k + stepper.height + data.reader.width):
            raise ValueError(
                f"The closures are limits of large d, and need it above {rows}, the rows of the "
                f"teacher, W, its gradient and its optimizer. It is {task.dimension}; use "
                "hf.Simulate."
            )
        nodes = self._exact_nodes(task) or self._sobol_nodes(request)
        schedule = Schedule.of(request.steps, may_skip_steps and stepper.layout.only_counts)
        closes &= _require(
            commutes(stepper, head, schedule),
            no_closure("took other steps when the input was rotated, as Adam and Lion do"),
        )
        share = data.batch_size / data.samples if data.batch_size and data.samples else None
        return LimitProblem(
            task,
            stepper,
            nodes,
            ratio=jnp.asarray(_ratio(task), task.dtype),
            fraction=None if share is None else jnp.asarray(share, task.dtype),
            observables=request.observables,
            kick=self._kick,
            averages=request.optimizer_traits.averages,
            closes=closes,
        )

    def _sobol_nodes(self, request: Request) -> Nodes:
        """Too many are refused before they are made."""
        data, axes = request.task.data, sum(request.task.data.axes)
        count = self.samples or (DEFAULT_PATHS if data.reuse else DEFAULT_POINTS)
        check_memory(_BYTES_PER_POINT * axes * count, request.max_bytes, "use fewer samples")
        check_count("samples", count, 2 * axes)
        return Nodes(sobol_grid(axes, count, self._scramble), None)


class Closure(_AbstractClosureMethod):
    """The mean-field limit from its closed equations, for optimizers that commute with rotations.

    That means SGD and Muon, with any momentum, weight decay, schedule or clipping by a norm, and
    any optimizer on the other parameters. A numerical probe refuses the rest, such as Adam on `W`;
    so are unequal variances. `hf.Limit` takes those.

    Only `n / d` matters, so the cost hardly grows with `d`. On fresh batches, a step is one pass
    over the points. On reused data, a solve takes time of order `samples * (m * steps)^2` and holds
    `2 * samples * m * steps` numbers. The equations follow from a cavity argument and are checked
    numerically; for Muon they are not a theorem.

    The status is "unreliable" where fewer than 20 points carry the gradient, and "parted" where the
    dynamics have amplified the error of the averages. If runs draw their own start or frame, that
    check repeats every solve on other points.

    Args:
        samples: Quasi-random points in each solve; by default 20,000 on reused data and 2^14 on
            fresh batches. There, a polynomial loss gets an exact grid if it has at most 2^18 nodes.
        solves: Independent solves. Their spread gives the errors.
        kernels: Whether to compute `Evolution.kernels` on reused data, for every pair of steps.
        memory: `False` drops the memory term. That theory is wrong; it shows what the term does.
        probes: Single runs at the task's `d` against which concentration is judged, as in `Limit`.
            By default there are four, unless they would take minutes or the call is traced.
        test_samples: As in `Simulate`.
    """

    two_time: bool
    memory: bool

    def __init__(
        self,
        samples: int | None = None,
        solves: int = 4,
        *,
        kernels: bool = True,
        memory: bool = True,
        probes: int | None = None,
        test_samples: int = 2**13,
    ) -> None:
        self.samples, self.solves, self.probes = samples, solves, probes
        self.two_time, self.memory = bool(kernels), bool(memory)
        self.test_samples, self._scramble, self._kick = test_samples, 0, None

    def prepare(self, request: Request) -> AbstractProcess:
        problem, task = self._problem(request), request.task
        cost, (axes, samples), m = _cost(problem), problem.nodes.grid.shape, task.data.reader.width
        if not task.data.reuse:
            return FreshClosure(problem, _needs_tails(problem), estimate=cost)
        plan = Plan.of(request.steps, samples, (m, axes), _ratio(task), self.memory)
        plan = plan.with_kernels(m, self.solves) if self.two_time else plan
        history = m * (plan.blocks * samples + plan.steps * plan.shaken)
        step = cost.step + _HISTORY_PASSES * max(1, m / 8) * history
        cost = Cost(step, cost.held + plan.numbers(m, self.solves))
        kinked = self.two_time and has_kinks(unsampled(task))
        return ReusedClosure(problem, plan, kinked, estimate=cost)

    def kicked(self, kick: Kick) -> "Closure":
        """The same method with `kick` added to one update, and without kernels."""
        return replaced(self, _kick=kick, two_time=False, probes=0)

    def kernels(self, request: Request, extras: dict[str, PyTree] | None) -> Kernels | None:
        reader = request.task.data.reader
        names = flatten_named(request.task.parameters, lambda node: node is None)[0]
        blocks = zip(reader.places, reader.shapes)
        layers = tuple((names[place], math.prod(shape)) for place, shape in blocks)
        return kernels_of(layers, extras) if extras else None


class ClosureFlow(_AbstractClosureMethod):
    """`Closure` on fresh batches in the limit of small steps, integrated by Diffrax.

    With the update `-eta P G`, and `t` counted in steps,

        dM/dt = -eta P G_M
        dQ/dt = -eta (P G_Q + G_Q^T P^T) + (eta^2 / ratio) P E[g g^T] P^T

    This differs from `Closure` at order `eta`. The solver restarts at every record, so with a large
    `stride` its cost does not grow as `eta` shrinks. The optimizer may follow a schedule, but must
    keep no other state: a momentum has no single small-step limit. The status is "unresolved" once
    the loss is below a tenth of `tolerance`, or 100 roundings, times its earlier size.

    Args:
        samples: As in `Closure`, like `solves`, `probes` and `test_samples`.
        tolerance: The solver's relative tolerance; the absolute one is a hundredth of it. Neither
            is part of the standard errors.
        max_steps: The most steps that the solver may take, beyond one for each record. After them
            the status is "out_of_steps" and the curves are NaN.
        smoothing: The optimizer sees `G G^T + smoothing^2 I` for each block of `W`. This makes
            Muon's field continuous where a singular value of the gradient crosses zero.
    """

    tolerance: float
    max_steps: int
    smoothing: float

    def __init__(
        self,
        samples: int | None = None,
        solves: int = 4,
        *,
        tolerance: float = 1e-4,
        max_steps: int = 4096,
        smoothing: float = 0.0,
        probes: int = 0,
        test_samples: int = 2**13,
    ) -> None:
        check_positive("tolerance", tolerance)
        check_positive("smoothing", smoothing, allow_zero=True)
        self.samples, self.solves, self.probes = samples, solves, probes
        self.tolerance, self.smoothing = float(tolerance), float(smoothing)
        self.max_steps = check_count("max_steps", max_steps)
        self.test_samples, self._scramble, self._kick = test_samples, 0, None

    def prepare(self, request: Request) -> AbstractProcess:
        task = request.task
        if isinstance(task.data, Gaussian) and task.data.reuse:
            raise ValueError(
                "ClosureFlow needs fresh batches, hf.Gaussian(samples, reuse=False), or the "
                "population risk. For reused data use hf.dmft.Closure."
            )
        problem = self._problem(request, may_skip_steps=True)
        stepper, head = problem.stepper, task.data.reader.split(task.parameters)[1]
        schedule = Schedule.of(request.steps, stepper.layout.only_counts)
        forgets, varies_slowly = has_flow(stepper, head, schedule)
        no_limit = "and so has no single small-step limit. Use hf.dmft.Closure."
        remembers = "remembers past steps, as a momentum or Adam on the vectors does"
        jumps = "changes its update abruptly from step to step"
        closes = problem.closes & _require(
            forgets & (not problem.averages), ValueError(f"This optimizer {remembers}, {no_limit}")
        )
        closes &= _require(varies_slowly, ValueError(f"This optimizer {jumps}, {no_limit}"))
        cost = _cost(problem)
        return FlowClosure(
            problem._replace(closes=closes),
            _needs_tails(problem),
            tolerance=jnp.asarray(self.tolerance, task.dtype),
            # The optimizer's gradient is the white one times the scale.
            smoothing=self.smoothing / stepper.scale,
            max_steps=self.max_steps,
            traced=is_being_traced(),
            estimate=cost._replace(step=max(cost.step * _EVALUATIONS_PER_RECORD, _UNBATCHED_WORK)),
        )

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        # The flow integrates `Q` itself, so its error and its rounding enter the loss in full.
        resolution = max(self.tolerance / 10, 100 * float(jnp.finfo(request.task.dtype).eps))
        loss = jnp.mean(runs["train_loss"], axis=0)
        lost = ~jnp.any(loss < 0) & (loss < resolution * jax.lax.cummax(loss))
        unresolved = verdicts.first_failure("unresolved", lost, request.record_steps)
        return earliest(super().judge(request, runs, rerun), unresolved)


def _require(condition: Bool[Array, ""], refusal: ValueError) -> Bool[Array, ""]:
    """Raise unless `condition` holds. Under `jit` or `vmap` it is only known later, as a status."""
    if not is_traced(condition) and not condition:
        raise refusal
    return condition


def _affordable_probes(request: Request) -> int:
    """Simulation is slow only at a large `d`, where single runs are closest to the limit."""
    if is_being_traced() or request.task.data.is_population:
        return 0
    cost = Simulate(moments=True).prepare(request._replace(observables={})).cost
    assert cost is not None
    is_cheap = cost.step * request.steps < _MOST_PROBE_WORK and 4 * cost.held < request.max_bytes
    return 4 if is_cheap else 0


def _ratio(task: Task) -> float:
    return (task.data.samples or math.inf) / task.dimension


def _needs_tails(problem: LimitProblem) -> bool:
    return not problem.nodes.exact and has_heavy_tails(unsampled(problem.task))


def _cost(problem: LimitProblem) -> Cost:
    """The passes of the head over the points, and those of the optimizer over its rows."""
    task, rows = problem.task, problem.stepper.height + problem.task.data.reader.width
    numbers = 3 * sample_footprint(task) * problem.nodes.grid.shape[1] + 16 * rows * task.dimension
    return Cost(numbers, numbers)


def _check_request(request: Request) -> None:
    task = request.task
    if not isinstance(task.data, Gaussian):
        raise ValueError(
            f"The closures need hf.Gaussian data, but this task has a {type(task.data).__name__}. "
            "hf.Limit takes a hf.Mixture too, and hf.Simulate any data."
        )
    task.data.require_first_layer("A closure")
    if task.penalty is not None:
        raise ValueError("A closure cannot take a penalty. Use hf.Simulate, or weight decay.")
    if task.data.sector_weights is not None:
        raise ValueError("sector_weights are no loss of one sample. Use hf.Simulate.")
    if request.optimizer_traits.needs_loss:
        raise ValueError(
            "This optimizer evaluates the loss at parameters of its own, as a line search does, "
            "which neither a closure nor hf.Limit can serve. Use hf.Simulate."
        )
    for name, function in of_model(request.observables).items():
        if wanted := sorted(set(required(function)[1:]) - {"step", "key", "teacher"}):
            raise ValueError(
                f"The observable {name!r} takes {wanted[0]}, but a closure has no columns or "
                "samples to show. Use hf.Limit or hf.Simulate."
            )
