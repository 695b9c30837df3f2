"""How the learning curves respond to a kick to all weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from .._core.checks import check_positive
from .._core.results import AbstractResult, Estimate, Evidence, Status
from .._core.stepping import Stepper
from ..task import Gaussian, Task, evolve
from ..task.gaussian.batches import unsampled
from ..task.gaussian.kinks import has_kinks
from ..task.method import AbstractMethod
from .kick import Kick
from .methods import Closure, ClosureFlow

_CURVES = ("train_loss", "test_loss", "overlap", "gram")


class Response(AbstractResult):
    """The derivative of each curve of an `Evolution` in the amplitude of a kick, at zero.

    Attributes:
        train_loss: With its standard error over the solves, like `test_loss`, `overlap` and
            `gram`. Entry `t` is after `t` steps.
        status: That of the training which was differentiated.
    """

    train_loss: Estimate
    test_loss: Estimate
    overlap: Estimate
    gram: Estimate
    status: Status
    evidence: Evidence = eqx.field(static=True)


def macroscopic_response(
    task: Task,
    optimizer: optax.GradientTransformation,
    kick: Kick,
    steps: int,
    *,
    key: PRNGKeyArray,
    method: AbstractMethod | None = None,
    size: float | None = None,
    mesh: Mesh | None = None,
    max_bytes: float | None = None,
) -> Response:
    """The derivative of the curves of `hf.evolve` in the amplitude of `kick`, at zero.

    The kick changes the gradient's Gram matrix, so under Muon the response passes through the
    Frechet derivative of the matrix power. It is found by differentiating the whole solve, at
    about three times its cost. The arguments not listed here are those of `hf.evolve`.

    Args:
        kick: The direction of the perturbation, and its step.
        method: By default `Closure()`. `hf.Simulate()` measures the response in real training.
        size: If given, take the central difference between the amplitudes `+size` and `-size` on
            the same samples. A loss with kinks needs this, since a derivative would miss them.
    """
    method = Closure() if method is None else method
    _check_kick(task, kick, steps, method)
    if Stepper(optimizer).traits(task.parameters).averages:
        raise ValueError(
            "This optimizer keeps two sets of weights, as lookahead and schedule-free ones do, so "
            "a kick to its update has no single meaning."
        )

    def curves(amplitude: Array) -> tuple[dict[str, Array], Status]:
        matrices, step = eqx.partition(kick, eqx.is_inexact_array)
        scaled = eqx.combine(optax.tree.scale(amplitude, matrices), step)
        options: dict = {"key": key, "mesh": mesh, "max_bytes": max_bytes}
        if isinstance(method, Closure):
            found = evolve(task, optimizer, steps, method=method.kicked(scaled), **options)
        else:
            chained = optax.chain(optimizer, _kick_as_optimizer(task, scaled))
            found = evolve(task, chained, steps, method=method, **options)
        return {name: found.runs[name] for name in _CURVES}, found.status

    if size is None:
        if has_kinks(unsampled(task)):
            raise ValueError(
                "The gradient of this loss jumps, as it does for a ReLU, and a derivative would "
                "miss the jumps. Pass size=, such as 0.05, for a central difference."
            )
        zero = jnp.zeros((), task.dtype)
        _, slopes, status = jax.jvp(curves, (zero,), (zero + 1,), has_aux=True)
    else:
        # The two runs of equal index share their samples, whose noise cancels.
        check_positive("size", size)
        (plus, status), (minus, other) = (curves(jnp.array(x, task.dtype)) for x in (size, -size))
        slopes = {name: (plus[name] - minus[name]) / (2 * size) for name in _CURVES}
        status = status.then(other)
    estimates = {name: Estimate.of(slopes[name]) for name in _CURVES}
    return Response(**estimates, status=status, evidence=method.evidence)


def _kick_as_optimizer(task: Task, kick: Kick) -> optax.GradientTransformation:
    """The kick as the last link of a chain, for methods that hold the columns of `W`."""

    def init(parameters: PyTree) -> Array:
        return jnp.zeros((), jnp.int32)

    def update(updates: PyTree, step: Array, params: PyTree = None) -> tuple[PyTree, Array]:
        change, of_head = task.data.reader.split(updates)
        weights = task.data.reader.split(params)[0]
        change += kick.update(weights, task.teacher.frame(task.dimension), step)
        return task.data.reader.join(change, of_head), step + 1

    return optax.GradientTransformation(init, update)


def _check_kick(task: Task, kick: Kick, steps: int, method: AbstractMethod) -> None:
    if not isinstance(task, Task) or not isinstance(kick, Kick):
        raise TypeError(
            "macroscopic_response takes a hf.Task, an Optax optimizer, a hf.dmft.Kick and the "
            "number of steps."
        )
    if not isinstance(task.data, Gaussian):
        raise ValueError("macroscopic_response needs a task on hf.Gaussian data.")
    if not method.records_moments(task):
        raise ValueError("The response includes overlap and gram: give the method moments=True.")
    m = task.data.require_first_layer("macroscopic_response").width
    for name, shape in {"mixing": (m, m), "teacher": (m, task.data.k)}.items():
        given = getattr(kick, name)
        if given is not None and given.shape != shape:
            raise ValueError(f"The kick's {name} must have shape {shape}, not {given.shape}.")
    if kick.step >= steps:
        raise ValueError(f"The kick comes at step {kick.step}, after the last of {steps} updates.")
    if isinstance(method, ClosureFlow):
        raise ValueError("A kick belongs to one step, and a flow has none. Use hf.dmft.Closure.")
    if task.data.random_frame and kick.teacher is not None and not isinstance(method, Closure):
        raise ValueError(
            "With random_frame=True, only hf.dmft.Closure can kick along the teacher. Give the "
            "teacher a basis instead."
        )
