"""`Limit`: training in the mean-field limit of a task."""

import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx

from ..._core.checks import check_choice, check_count
from ..._core.results import Evidence, Status
from ...dynamics.engine.process import Records
from .. import simulate
from ..method import AbstractMethod, Request
from ..simulate import Simulate
from ..task import Task
from ..training import Training
from . import routes, verdicts
from .mixture import Mixture
from .routes import Matrix

_LIMIT_COLUMNS, _LIMIT_SAMPLES = 10_000, 20_000
"""By default, the copies together have this many columns and samples."""
_MIXTURE_SHARE = 0.1
"""A mixture gets this share of those, since every class pays for all columns."""
_FEWEST_COPIES, _MOST_COLUMNS = 4, 2**18


class Limit(AbstractMethod):
    """The mean-field limit of the task, for any optimizer, by training many copies side by side.

    It takes `Gaussian` and `Mixture` data, and a model that reads them only as `W x`.

    The copies share their samples and their head. The joint law of a column's start, teacher entry
    and variance is kept, and each copy's optimizer sees the user's shapes. This samples both
    effective processes of dynamical mean-field theory. A rule that couples columns, such as Muon,
    keeps a bias of order `1/d`.

    The status is "unreliable" where fewer than 20 samples carry the gradient, "too_wide" if `W` has
    more than `d / 4` rows, and "not_concentrated" where single runs at the task's `d` stray from
    the limit by a fifth of a record's own size.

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
        return simulate.wants_moments(self.moments, task)

    def prepare(self, request: Request) -> Training:
        task = request.task
        task.data.require_first_layer("hf.Limit")
        if task.data.samples is None:
            return simulate.on_population(request, self.points)
        if task.penalty is not None:
            raise ValueError(
                "hf.Limit cannot take a penalty, since no one model stands for its copies. Use "
                "hf.Simulate, or weight decay."
            )
        if user := simulate.needs_samples(request):
            raise ValueError(f"{user}, and one copy has no loss of its own. Use hf.Simulate.")
        copies = self.copies or _default_copies(task)
        while True:
            options = routes.first_layer_routes(request, copies, self.test_samples)
            route = routes.cheapest(request, options, self.matrix)
            if self.copies or copies == _FEWEST_COPIES or routes.fits(request, route.cost):
                return simulate.training(request, route.source(), route.cost, copies)
            copies = max(copies // 2, _FEWEST_COPIES)

    def judge(
        self, request: Request, runs: Records, rerun: Callable[[AbstractMethod], Records]
    ) -> Status:
        if request.task.data.samples is None:
            return simulate.quadrature_status(request, runs)
        status = verdicts.dominated(runs, request.record_steps)
        status = status.then(verdicts.too_wide(request.task))
        if not self.probes:
            return status
        single = rerun(Simulate(self.probes, test_samples=self.test_samples, moments=self.moments))
        return status.then(verdicts.scattered(request, runs, single))


def _default_copies(task: Task) -> int:
    wanted = max(_LIMIT_COLUMNS / task.dimension, _LIMIT_SAMPLES / task.data.samples)
    if isinstance(task.data, Mixture):
        wanted *= _MIXTURE_SHARE
    return max(math.ceil(min(wanted, _MOST_COLUMNS / task.dimension)), _FEWEST_COPIES)
