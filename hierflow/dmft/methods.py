"""`Closure` and `ClosureFlow`: the closures as methods for `evolve`."""

import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .._core.checks import check_count, check_memory, check_positive
from .._core.gaussian import sobol_grid
from .._core.results import Evidence, Status
from .._core.signatures import required
from .._core.trees import flatten_named
from ..task import verdicts
from ..task.methods import Simulate
from ..task.observables import of_model
from ..task.population import Nodes, loss_degree
from ..task.process import AbstractMethod, AbstractProcess, Cost, Records, Request
from ..task.routes import sample_footprint
from ..task.task import Task
from .closure import Setting
from .flow import FlowClosure
from .fresh import DEFAULT_POINTS, FreshClosure, exact_nodes
from .kick import Kick
from .probe import probe
from .results import Kernels, kernels_of, parted
from .reused import DEFAULT_PATHS, Plan, ReusedClosure
from .stepper import Stepper, no_closure

_LEDGER_PASSES = 6
"""Over the paths' history in a step: twelve, of ledgers that are half full on average."""

_BYTES_PER_POINT = 24
"""For each axis, while Sobol points are made on the host."""

_EVALUATIONS_PER_RECORD = 20
"""Of the flow's field: about three steps of the solver."""

_UNBATCHED_WORK = 3e5
"""The flow claims this much for a step, so that a CPU takes its solves one at a time. In a batch
they would all pay for the solver's steps of the hardest, and for a record at every step."""


class _AbstractClosureMethod(AbstractMethod):
    """What both methods refuse, and how they judge their solves."""

    samples: int | None
    solves: int
    probes: int
    test_samples: int
    _scramble: int = eqx.field(repr=False)
    _kick: Kick | None = eqx.field(repr=False)
    evidence: ClassVar[Evidence] = Evidence.CONJECTURE

    def __check_init__(self) -> None:
        if self.samples is not None:
            check_count("samples", self.samples)
        for name, least in (("solves", 1), ("probes", 0), ("test_samples", 1)):
            check_count(name, getattr(self, name), least)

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
        if self.probes and verdicts.diverged(runs, steps):
            single = rerun(Simulate(self.probes, test_samples=self.test_samples))
            found.append(verdicts.scattered(request, runs, single))
        return min(found, key=lambda status: math.inf if status else int(status.step))

    def _parted(
        self, task: Task, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> np.ndarray:
        """Solves with their own starts differ anyway, so each is repeated on other points."""
        if task.init is None and not task.random_frame:
            return np.asarray(parted(runs["overlap"], runs["gram"]))
        again = rerun(eqx.tree_at(lambda method: method._scramble, self, 1))
        pairs = (np.stack([runs[name], again[name]], axis=1) for name in ("overlap", "gram"))
        return np.any(jax.vmap(parted)(*pairs), axis=0)

    def _exact_nodes(self, task: Task) -> Nodes | None:
        if self.samples is not None or task.data.reuse:
            return None
        return exact_nodes(loss_degree(task), _axes(task))

    def _setting(self, request: Request) -> tuple[Setting, bool]:
        """The task at large `d`, and whether its optimizer is stateless."""
        task, data = request.task, request.task.data
        _check_task(request)
        variance = 1.0 if data.variances is None else float(np.max(data.variances))
        scale, head = jnp.asarray(variance**0.5, task.dtype), task.reader.split(task.parameters)[1]
        stepper = Stepper.of(request.optimizer, task.reader, head, scale, task.dimension)
        if task.dimension <= (rows := task.k + stepper.height + task.reader.width):
            raise ValueError(
                f"The closures are limits of large d, and need it above {rows}, the rows of the "
                f"teacher, W, its gradient and its optimizer. It is {task.dimension}; use "
                "hf.Simulate."
            )
        commutes, stateless = probe(stepper, head, request.steps)
        if not commutes:
            raise no_closure("took other steps when the input was rotated, as Adam and Lion do")
        ratio = jnp.asarray((data.samples or math.inf) / task.dimension, task.dtype)
        share = data.batch_size and data.samples and data.batch_size / data.samples
        fraction = jnp.asarray(share, task.dtype) if share else None
        nodes = self._exact_nodes(task) or Nodes(
            sobol_grid(_axes(task), self._points(request), self._scramble), None
        )
        setting = Setting(task, stepper, nodes, ratio, fraction, request.observables, self._kick)
        return setting, stateless

    def _points(self, request: Request) -> int:
        """The number of Sobol points. Too many are refused before they are made."""
        task = request.task
        count = self.samples or (DEFAULT_PATHS if task.data.reuse else DEFAULT_POINTS)
        check_memory(_BYTES_PER_POINT * _axes(task) * count, request.max_bytes, "use fewer samples")
        return check_count("samples", count, 2 * _axes(task))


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
        probes: int = 0,
        test_samples: int = 2**13,
    ) -> None:
        self.samples, self.solves, self.probes = samples, solves, probes
        self.two_time, self.memory = bool(kernels), bool(memory)
        self.test_samples, self._scramble, self._kick = test_samples, 0, None

    def prepare(self, request: Request) -> tuple[AbstractProcess, Cost]:
        setting, m = self._setting(request)[0], request.task.reader.width
        cost, (axes, samples) = _cost(request.task, setting), setting.nodes.grid.shape
        if not request.task.data.reuse:
            return FreshClosure(setting), cost
        ratio = (request.task.data.samples or math.inf) / request.task.dimension
        plan = Plan.of(request.steps, samples, (m, axes), ratio, self.memory)
        plan = plan.with_kernels(m, self.solves) if self.two_time else plan
        history = m * (plan.blocks * samples + plan.steps * plan.shaken)
        step = cost.step + _LEDGER_PASSES * max(1, m / 8) * history
        return ReusedClosure(setting, plan), Cost(step, cost.held + plan.numbers(m, self.solves))

    def kicked(self, kick: Kick) -> "Closure":
        """The same method with `kick` added to one update, and without kernels."""
        return eqx.tree_at(
            lambda method: (method._kick, method.two_time),
            self,
            (kick, False),
            is_leaf=lambda node: node is None,
        )

    def kernels(self, request: Request, extras: dict[str, PyTree]) -> Kernels | None:
        reader = request.task.reader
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
    keep no other state: a momentum has no single small-step limit.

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

    def prepare(self, request: Request) -> tuple[AbstractProcess, Cost]:
        task = request.task
        if task.data.reuse:
            raise ValueError(
                "ClosureFlow needs fresh batches, hf.Gaussian(samples, reuse=False), or the "
                "population risk. For reused data use hf.dmft.Closure."
            )
        setting, stateless = self._setting(request)
        if not stateless:
            raise ValueError(
                "This optimizer remembers past steps, as a momentum or Adam on the vectors does, "
                "and so has no single small-step limit. Use hf.dmft.Closure."
            )
        # The optimizer's gradient is the white one times the scale.
        smoothing = self.smoothing / setting.stepper.scale
        tolerance, stride = jnp.asarray(self.tolerance, task.dtype), jnp.int32(request.stride)
        cost = _cost(task, setting)
        step = cost.step * _EVALUATIONS_PER_RECORD / request.stride
        process = FlowClosure(setting, tolerance, smoothing, stride, self.max_steps)
        return process, Cost(max(step, _UNBATCHED_WORK), cost.held)


def _axes(task: Task) -> int:
    return task.k + task.reader.width + task.noisy


def _cost(task: Task, setting: Setting) -> Cost:
    """The passes of the head over the points, and those of the optimizer over its rows."""
    rows = setting.stepper.height + task.reader.width
    numbers = 3 * sample_footprint(task) * setting.nodes.grid.shape[1] + 16 * rows * task.dimension
    return Cost(numbers, numbers)


def _check_task(request: Request) -> None:
    task, variances = request.task, request.task.data.variances
    if variances is not None and not 0 < np.min(variances) == np.max(variances):
        raise ValueError(
            "The closures need inputs of one positive variance, since no other law is the same "
            "in every direction. Use hf.Limit."
        )
    if task.sector_weights is not None:
        raise ValueError("sector_weights are no loss of one sample. Use hf.Simulate.")
    if request.optimizer_traits.needs_loss:
        raise ValueError(
            "This optimizer evaluates the loss at parameters of its own, as a line search does, "
            "which neither a closure nor hf.Limit can serve. Use hf.Simulate."
        )
    for name, function in of_model(request.observables).items():
        if wanted := sorted({"gradient", "update"} & set(required(function)[1:])):
            raise ValueError(
                f"The observable {name!r} takes {wanted[0]}, but a closure has no columns to show. "
                "Use hf.Limit."
            )
