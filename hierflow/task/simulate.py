"""`Simulate`: training itself, at the task's own size."""

from collections.abc import Callable

import equinox as eqx

from .._core.checks import check_choice, check_count
from .._core.results import Status
from .._core.stepping import Stepper
from ..dynamics.calling import asked_for
from ..dynamics.engine.process import Cost, Records
from .gaussian import routes, verdicts
from .gaussian.routes import Matrix
from .method import AbstractMethod, Request
from .observables import of_model
from .sources import AbstractSource
from .task import Task
from .training import SAMPLE_KEYWORDS, Training
from .whole_model import WholeModel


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

    def __check_init__(self) -> None:
        for name in ("seeds", "test_samples", "points"):
            check_count(name, getattr(self, name))
        check_choice("matrix", self.matrix, ("auto", "lazy", "dense"))

    @property
    def runs(self) -> int:
        return self.seeds

    def records_moments(self, task: Task) -> bool:
        return wants_moments(self.moments, task)

    def prepare(self, request: Request) -> Training:
        task, matrix = request.task, self.matrix
        if task.data.is_population:
            return on_population(request, self.points)
        if matrix == "lazy":
            task.data.require_first_layer('matrix="lazy"')
        if user := needs_samples(request):
            if matrix == "lazy":
                raise ValueError(f'{user}, which a lazy matrix cannot serve. Use matrix="auto".')
            matrix = "dense"
        moments = self.records_moments(task)
        if not task.data.has_first_layer:
            return training(request, WholeModel.of(task, self.test_samples))
        options = routes.simulation_routes(request, self.test_samples, moments)
        route = routes.cheapest(request, options, matrix)
        return training(request, route.source(), route.cost)

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        return quadrature_status(request, runs)


def wants_moments(wanted: bool | None, task: Task) -> bool:
    """Whether `overlap` and `gram` are recorded, given a method's `moments`."""
    if wanted is None:
        is_narrow = task.data.has_first_layer and task.data.reader.width <= routes.NARROW
        return is_narrow and task.teacher is not None
    if wanted and task.teacher is None:
        raise ValueError("overlap and gram are moments on hf.Gaussian data, with a teacher.")
    if wanted:
        task.data.require_first_layer("moments=True")
    return wanted


def needs_samples(request: Request) -> str | None:
    """Who asks for the loss at other parameters than the run's, if anyone does."""
    if request.optimizer_traits.needs_loss:
        return "This optimizer evaluates the loss at parameters of its own, as a line search does"
    for name, keyword in asked_for(of_model(request.observables), *SAMPLE_KEYWORDS).items():
        return f"The observable {name!r} takes {keyword}, and so needs the training samples"
    return None


def on_population(request: Request, points: int) -> Training:
    """Training on the population risk."""
    request.task.data.require_first_layer("The population risk, hf.Gaussian(None),")
    route = routes.population_route(request, points)
    return training(request, route.source(), route.cost)


def training(
    request: Request, source: AbstractSource, cost: Cost | None = None, copies: int = 1
) -> Training:
    """The process of a request on a source. `cost` counts numbers, as routes do."""
    task = request.task
    Stepper(request.optimizer).check_reseeding(task.parameters)
    cost = cost and cost._replace(held=cost.held * task.dtype.itemsize)
    return Training(task, request.optimizer, source, request.observables, copies, cost)


def quadrature_status(request: Request, runs: Records) -> Status:
    """Population runs that draw nothing differ only by quadrature error, which must stay small."""
    task = request.task
    if not task.data.is_population or "gram" not in runs:
        return Status.of()
    if task.draws_its_start or request.optimizer_traits.is_noisy:
        return Status.of()
    return verdicts.parted(runs["overlap"], runs["gram"], request.record_steps)
