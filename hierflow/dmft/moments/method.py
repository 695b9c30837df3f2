"""`Moments`, and its process."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from ..._core.checks import is_traced
from ..._core.results import Evidence, Status
from ..._core.stepping import Stepper
from ..._core.tracing import jit_anew
from ...dynamics.engine.process import AbstractProcess, Cost
from ...task import RandomFeatures, Task
from ...task.method import AbstractMethod, FinalState, Request
from .problem import Regression
from .recursion import Recursion
from .rule import LinearRule, refusal


class Moments(AbstractMethod):
    """The mean loss of a linear model under a linear optimizer, computed and not sampled.

    It takes `w . x + b` with the squared error, on fresh `Gaussian` batches with a linear teacher
    or on `RandomFeatures`, whose spectrum is taken at a large size. Momenta, weight decay,
    averaging and schedules are linear. The cost grows with the logarithm of the steps, so use
    `stride="log"`. The error is zero unless the task draws its start.
    """

    is_mean: ClassVar[bool] = True
    runs: ClassVar[int] = 2  # Each averages half of the drawn starts, and their gap is the error.

    def evidence_on(self, task: Task) -> Evidence:
        # The spectrum of random features is that of random matrix theory at a large size.
        return Evidence.THEOREM if isinstance(task.data, RandomFeatures) else Evidence.EXACT

    def prepare(self, request: Request) -> AbstractProcess:
        if request.observables:
            raise ValueError("Moments has no single model, so it takes no observables.")
        task, problem = request.task, Regression.of(request.task)
        stepper = Stepper(request.optimizer)

        def tried(stepper: Stepper) -> tuple[Array, Array]:
            rule = LinearRule(stepper, task.parameters)
            rule.check_linear()
            return rule.acts_alike(request.steps), rule.keeps_pace(request.steps)

        holds, skips = jit_anew(_in_float64)(jax.tree_util.Partial(tried, stepper))
        if not is_traced(holds) and not holds:
            raise refusal("mixes coordinates, adds a constant, or depends on their place or number")
        return _MeanLoss(lambda: task, problem, stepper, holds, skips)


class _MeanLoss(AbstractProcess):
    """Its state is a `Progress` that is `_split`. Under `jit`, `holds` stands in for a refusal."""

    task: Callable[[], Task]  # With its arrays out of the step, all sizes share one program.
    problem: Regression
    stepper: Stepper
    holds: Bool[Array, ""]
    skips: Bool[Array, ""]
    jumps: ClassVar[bool] = True
    cost: ClassVar[Cost] = Cost(1e7, 0)  # Some ten strides. It keeps the runs out of one `vmap`.

    def begin(self, parameters: PyTree, instance: PyTree, key: PRNGKeyArray) -> PyTree:
        start, dtype = self.problem.start(self.task(), key), jnp.result_type(float)
        return _in_float64(lambda: _split(self._recursion().begin(start), dtype))

    def step(self, state: PyTree, step: Array, until: Array) -> tuple[PyTree, Callable]:
        def goes_on(carry: tuple) -> Array:
            return (carry[1] < until) & jnp.isfinite(carry[0].second).all()

        def advanced() -> tuple[PyTree, Array]:
            own, now = self._recursion(), jax.tree.map(lambda x: x.astype(float).sum(0), state)
            error = own.errors(now.second, own.rule.coefficients(now.clock))[1]
            first, loss = (now, step.astype(float)), self.problem.scale * abs(error) / 2
            after = jax.lax.while_loop(goes_on, lambda x: own.stride(*x, until), first)[0]
            return _split(after, state[0].dtype), loss.astype(self.task().dtype)

        after, loss = _in_float64(advanced)
        loss = jnp.where(self.holds & jnp.isfinite(loss), loss, jnp.nan)
        return after, lambda: {"train_loss": loss, "test_loss": loss}

    def end(self, state: PyTree) -> FinalState:
        nothing = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), self.task().parameters)
        return FinalState(nothing, Status.of("no_closure", where=~self.holds))

    def _recursion(self) -> Recursion:
        return Recursion(self.problem, LinearRule(self.stepper, self.task().parameters), self.skips)


def _in_float64(function: Callable[[], PyTree]) -> PyTree:
    """Float32 would lose a momentum of `1 - 1 / t`. The `jit` keeps the types for the engine."""
    with jax.enable_x64(True):
        return jax.jit(lambda: function())()


def _split(tree: PyTree, dtype: jnp.dtype) -> PyTree:
    """Each array as a rounded part and the rest, since the engine may carry only float32."""
    bits = jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant
    rounded = jax.tree.map(lambda x: jax.lax.reduce_precision(x, *bits), tree)
    return jax.tree.map(lambda x, most: jnp.stack([most, x - most]).astype(dtype), tree, rounded)
