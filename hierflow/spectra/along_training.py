"""`hessian_spectrum`: the Hessian of any task at any step of training, predicted or measured."""

from jaxtyping import PRNGKeyArray

from .._core.jaxlib import one_lapack_thread
from .._core.results import Evidence
from .._core.sharding import memory_budget
from .._core.tracing import one_trace
from ..task import Evolution, Mixture
from .measured.any_task import measure_any_task
from .measured.gaussian_task import measure_runs
from .request import Determinant, Request, Route, Which
from .spectrum import Spectrum
from .theory.one_run import predict_runs


@one_trace()
def hessian_spectrum(
    evolution: Evolution,
    samples: Which = "training",
    step: int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    route: Route | None = None,
    clip: float | None = None,
    leading: int = 5,
    max_bytes: float | None = None,
) -> Spectrum:
    """The spectrum of the mean loss's Hessian in all parameters, the head included.

    From `Simulate` it is a measurement, for any task. From `Limit` it is a prediction for
    `d -> infinity` at the task's ratio `n/d`, and a conjecture checked numerically. That takes
    `Gaussian` data, or a `Mixture` whose classes share one covariance.
    Every run of the evolution is replayed, and their spread gives the errors.

    The loss includes the task's penalty. On training samples a model with BatchNorm or dropout is
    in training mode, with that step's masks, and on fresh ones in inference mode.

    Args:
        evolution: From `evolve`. One whose runs diverged by `step` is refused.
        samples: The "training" samples, all of them if minibatches were used, or as many "fresh"
            ones. They differ only if the task reuses its data. A `Dataset`'s are its test set.
        step: By default the last.
        key: For fresh samples and the starting vectors. By default it comes from the evolution's.
        route: `Determinant()` or `Lanczos()`. By default a prediction takes the determinant while
            that is valid and cheap, and a measurement always takes Lanczos.
        clip: The largest absolute eigenvalue left in a sample's block, as in `hessian_blocks`. It
            changes the Hessian and not the training. By default nothing is clipped.
        leading: How many of the largest eigenvalues to report.
        max_bytes: Refuse a request whose arrays for one run would take more memory.
    """
    request = Request(evolution, samples, key, route, clip, memory_budget(max_bytes), leading)
    step = request.as_step(step)
    if not request.is_measured:
        solve, evidence = predict_runs, Evidence.CONJECTURE
    elif isinstance(route, Determinant):
        raise ValueError(
            "The determinant is a prediction, and needs an evolution from hf.Limit(). One from "
            "hf.Simulate is measured by Lanczos."
        )
    else:
        solve = measure_runs if request.has_bulk else measure_any_task
        evidence = Evidence.MEASUREMENT
    with one_lapack_thread():
        fields = solve(request, step)
    fields["status"] = request.status(step).then(fields["status"])
    along = "the class means" if isinstance(evolution.task.data, Mixture) else "the teacher"
    return Spectrum(**fields, along=along, samples=samples, step=step, evidence=evidence)
