"""`Simulate` and `Limit`: training at the task's own size, and in its mean-field limit."""

import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx

from .._core.checks import check_choice, check_count
from .._core.results import Evidence, Status
from .._core.stepping import Stepper
from ..dynamics.calling import asked_for
from .gaussian import routes, verdicts
from .gaussian.mixture import Mixture
from .gaussian.routes import Matrix, Route
from .method import AbstractMethod, Cost, Records, Request
from .observables import of_model
from .task import Task
from .training import SAMPLE_KEYWORDS, Training

_LIMIT_COLUMNS, _LIMIT_SAMPLES = 10_000, 20_000
"""By default, the copies together have this many columns and samples."""
_MIXTURE_SHARE = 0.1
"""A mixture gets this share of those, since every class pays for all columns."""
_FEWEST_COPIES, _MOST_COLUMNS = 4, 2**18


class Simulate(AbstractMethod):
    """Training itself, for any task.

    Args:
        seeds: Independent runs, each with its own start, samples, minibatches and optimizer noise,
            as far as the task and the optimizer draw any.
        matrix: For Gaussian data that the model reads as `W x`. "lazy" draws the data matrix only
            along the directions that training visits, which is exact in law, at `(n + d) m^2 T^2`
            for `T` steps on reused data and `(n + d) m^2` for a fresh batch. "dense" draws all
            `n d` entries. "auto" takes the cheaper, and "dense" if the optimizer or an observable
            evaluates the loss itself.
        test_samples: New inputs for each run's test loss, unless that has a closed form or the
            data bring their own.
        points: Quasi-random points for the population risk, unless that has an exact rule.
        moments: Whether to record `overlap` and `gram` on `Gaussian` data. By default they are
            recorded for a first layer of at most 32 rows.
    """

    seeds: int = eqx.field(static=True, default=8)
    matrix: Matrix = eqx.field(static=True, default="auto", kw_only=True)
    test_samples: int = eqx.field(static=True, default=2**12, kw_only=True)
    points: int = eqx.field(static=True, default=2**14, kw_only=True)
    moments: bool | None = eqx.field(static=True, default=None, kw_only=True)
    evidence: ClassVar[Evidence] = Evidence.MEASUREMENT

    def __check_init__(self) -> None:
        for name in ("seeds", "test_samples", "points"):
            check_count(name, getattr(self, name))
        check_choice("matrix", self.matrix, ("auto", "lazy", "dense"))

    @property
    def runs(self) -> int:
        return self.seeds

    def records_moments(self, task: Task) -> bool:
        return _records_moments(self.moments, task)

    def prepare(self, request: Request) -> tuple[Training, Cost]:
        task, matrix = request.task, self.matrix
        if task.data.samples is None:
            return _on_population(request, self.points)
        if matrix == "lazy":
            task.require_first_layer('matrix="lazy"')
        if user := _needs_samples(request):
            if matrix == "lazy":
                raise ValueError(f'{user}, which a lazy matrix cannot serve. Use matrix="auto".')
            matrix = "dense"
        options = routes.simulation_routes(request, self.test_samples, self.records_moments(task))
        return _training(request, routes.cheapest(request, options, matrix), 1)

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        return _quadrature_status(request, runs)


class Limit(AbstractMethod):
    """The mean-field limit of the task, for any optimizer, by training many copies side by side.

    It takes `Gaussian` and `Mixture` data, and a model that reads them only as `W x`.

    The copies share their samples and their head. The joint law of a column's start, teacher entry
    and variance is kept, and each copy's optimizer sees the user's shapes. This samples both
    effective processes of dynamical mean-field theory. A rule that couples columns, such as Muon,
    keeps a bias of order `1/d`.

    The status is "unreliable" where fewer than 20 samples carry the gradient, and
    "not_concentrated" where single runs at the task's `d` stray from the limit.

    Args:
        copies: By default enough for 10,000 columns and 20,000 samples, or a tenth of that on a
            mixture, and at least four.
        solves: Independent solves. Their spread gives the errors.
        probes: Single runs against which concentration is judged. Zero skips that check.
        matrix: As in `Simulate`, like `test_samples` and `moments`.
        points: As in `Simulate`. The population risk is its own limit, and needs no copies.
    """

    copies: int | None = eqx.field(static=True, default=None)
    solves: int = eqx.field(static=True, default=4)
    probes: int = eqx.field(static=True, default=4, kw_only=True)
    matrix: Matrix = eqx.field(static=True, default="auto", kw_only=True)
    test_samples: int = eqx.field(static=True, default=2**13, kw_only=True)
    points: int = eqx.field(static=True, default=2**14, kw_only=True)
    moments: bool | None = eqx.field(static=True, default=None, kw_only=True)
    evidence: ClassVar[Evidence] = Evidence.CONJECTURE

    def __check_init__(self) -> None:
        for name in ("solves", "test_samples", "points"):
            check_count(name, getattr(self, name))
        check_count("probes", self.probes, 0)
        check_choice("matrix", self.matrix, ("auto", "lazy", "dense"))
        if self.copies is not None:
            check_count("copies", self.copies)

    @property
    def runs(self) -> int:
        return self.solves

    def records_moments(self, task: Task) -> bool:
        return _records_moments(self.moments, task)

    def prepare(self, request: Request) -> tuple[Training, Cost]:
        task = request.task
        task.require_first_layer("hf.Limit")
        if task.data.samples is None:
            return _on_population(request, self.points)
        if user := _needs_samples(request):
            raise ValueError(f"{user}, and one copy has no loss of its own. Use hf.Simulate.")
        copies = self.copies or _default_copies(task)
        while True:
            options = routes.first_layer_routes(request, copies, self.test_samples)
            route = routes.cheapest(request, options, self.matrix)
            if self.copies or copies == _FEWEST_COPIES or routes.fits(request, route.cost):
                return _training(request, route, copies)
            copies = max(copies // 2, _FEWEST_COPIES)

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        if request.task.data.samples is None:
            return _quadrature_status(request, runs)
        status = verdicts.dominated(runs, request.record_steps)
        if not self.probes:
            return status
        single = rerun(Simulate(self.probes, test_samples=self.test_samples, moments=self.moments))
        return status.then(verdicts.scattered(request, runs, single))


def _records_moments(wanted: bool | None, task: Task) -> bool:
    if wanted is None:
        is_narrow = task.has_first_layer and task.reader.width <= routes.NARROW
        return is_narrow and task.teacher is not None
    if wanted and task.teacher is None:
        raise ValueError("overlap and gram are moments on hf.Gaussian data, with a teacher.")
    if wanted:
        task.require_first_layer("moments=True")
    return wanted


def _needs_samples(request: Request) -> str | None:
    """Who asks for the loss at other parameters than the run's, if anyone does."""
    if request.optimizer_traits.needs_loss:
        return "This optimizer evaluates the loss at parameters of its own, as a line search does"
    for name, keyword in asked_for(of_model(request.observables), *SAMPLE_KEYWORDS).items():
        return f"The observable {name!r} takes {keyword}, and so needs the training samples"
    return None


def _default_copies(task: Task) -> int:
    wanted = max(_LIMIT_COLUMNS / task.dimension, _LIMIT_SAMPLES / task.data.samples)
    if isinstance(task.data, Mixture):
        wanted *= _MIXTURE_SHARE
    return max(math.ceil(min(wanted, _MOST_COLUMNS / task.dimension)), _FEWEST_COPIES)


def _on_population(request: Request, points: int) -> tuple[Training, Cost]:
    request.task.require_first_layer("The population risk, hf.Gaussian(None),")
    return _training(request, routes.population_route(request, points), 1)


def _training(request: Request, route: Route, copies: int) -> tuple[Training, Cost]:
    Stepper(request.optimizer).check_reseeding(request.task.parameters)
    process = Training(request.task, request.optimizer, route.source, request.observables, copies)
    return process, route.cost


def _quadrature_status(request: Request, runs: Records) -> Status:
    """Population runs that draw nothing differ only by quadrature error, which must stay small."""
    task = request.task
    if task.data.samples is not None or "gram" not in runs:
        return Status.of()
    if task.init is not None or task.random_frame or request.optimizer_traits.is_noisy:
        return Status.of()
    return verdicts.parted(runs["overlap"], runs["gram"], request.record_steps)
