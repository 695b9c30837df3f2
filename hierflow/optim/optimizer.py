"""Muon: momentum, the spectral map, weight decay and a clock for each block."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from .._core.checks import check_positive, is_traced
from .._core.patterns import best_match, check_patterns
from .._core.results import Status
from .layout import Layout
from .leaves import flatten
from .plan import (
    Leaf,
    check_shapes,
    check_vector_optimizer,
    keep,
    no_update,
    step_vectors,
    vectors_of,
)
from .routes import Method
from .settings import Moment, Scheduled, Setting, check_blocks, check_setting, evaluate
from .spectral import working_dtype
from .transform import (
    Scaling,
    SpectralScaling,
    SpectralState,
    Transformation,
    scale_by_spectral_power,
)


class MuonState(NamedTuple):
    """The step count, the first failure, the momentum buffers and the vector optimizer's state."""

    count: Int[Array, ""]  # type: ignore[assignment]  # Optax's name hides `tuple.count`.
    status: Status
    velocity: PyTree
    vectors: optax.OptState


class Muon(eqx.Module):
    """The module behind `muon`, which documents its fields."""

    learning_rate: Scheduled
    spectral: SpectralScaling
    clocks: dict[str, Setting]
    momentum: Scheduled | None
    weight_decay: Scheduled | None
    vector_optimizer: optax.GradientTransformation | None
    nesterov: bool = eqx.field(static=True)

    def __check_init__(self) -> None:
        options = {"momentum": self.momentum, "weight_decay": self.weight_decay}
        given = {name: value for name, value in options.items() if value is not None}
        given["learning_rate"] = self.learning_rate
        for name, value in given.items():
            check_setting(name, value)
        given |= {f"clocks[{label!r}]": clock for label, clock in self.clocks.items()}
        for name, value in given.items():
            if not callable(value):
                check_positive(name, value, allow_zero=True)
        if _is_known(self.momentum) and float(self.momentum) >= 1:  # type: ignore[arg-type]
            raise ValueError(f"momentum must be below 1, but it is {self.momentum}.")
        if self.nesterov and self.momentum is None:
            raise ValueError("nesterov=True needs a momentum, such as momentum=0.95.")
        check_vector_optimizer(self.vector_optimizer)

    def plan(self, tree: PyTree) -> list[Leaf]:
        """The treatment of each leaf."""
        plan = self.spectral.plan(tree)
        if plan:
            check_patterns("clocks", self.clocks, [leaf.label for leaf in plan], "label")
        return plan

    def clock_of(self, leaf: Leaf) -> tuple[str, Setting]:
        """The option that sets a leaf's clock, by name and value."""
        label = best_match(self.clocks, leaf.label)
        return ("clocks", 1.0) if label is None else (f"clocks[{label!r}]", self.clocks[label])

    def init(self, params: PyTree) -> MuonState:
        """Check the options against `params`, and start at rest."""
        plan = self.plan(params)
        velocity = vectors = None
        if self.momentum is not None:
            stepped = keep(params, [leaf.is_own(self.vector_optimizer) for leaf in plan])
            velocity = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, working_dtype(leaf)), stepped)
        if self.vector_optimizer is not None:
            vectors = self.vector_optimizer.init(vectors_of(plan, params))
        return MuonState(*self.spectral.init(params), velocity, vectors)

    def update(
        self, updates: PyTree, state: MuonState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, MuonState]:
        """One step. The result has the structure and the dtypes of `updates`."""
        plan, (_, gradients, structure) = self.plan(updates), flatten(updates)
        check_shapes(updates, state.velocity, params)
        moment = Moment(state.count, updates, params)

        def now(name: str, like: Array) -> Array:
            return evaluate(name, getattr(self, name), moment, like.dtype)

        stepped = [index for index, leaf in enumerate(plan) if leaf.is_own(self.vector_optimizer)]
        own = {i: jnp.asarray(gradients[i], working_dtype(gradients[i])) for i in stepped}

        # Optax's transformations run leaf by leaf, so that each number takes its leaf's dtype.
        # Their states are kept in ours, under the names that stored checkpoints use.
        velocity = state.velocity
        if self.momentum is not None:
            buffers = structure.flatten_up_to(velocity)
            for i in stepped:
                trace = optax.trace(now("momentum", buffers[i]), self.nesterov)
                gradient = own[i].astype(buffers[i].dtype)
                own[i], (buffers[i],) = trace.update(gradient, optax.TraceState(buffers[i]))
            velocity = structure.unflatten(buffers)
        progress = SpectralState(state.count, state.status)
        mapped, progress = self.spectral.apply(plan, own, progress, moment)
        if self._decays(params):
            weights = structure.flatten_up_to(params)
            for i, matrix in mapped.items():
                decay = optax.add_decayed_weights(now("weight_decay", matrix))
                weight = jnp.asarray(weights[i], matrix.dtype)
                mapped[i] = decay.update(matrix, optax.EmptyState(), weight)[0]
        steps = {i: -now("learning_rate", x) * x for i, x in (own | mapped).items()}

        vectors = None
        if self.vector_optimizer is not None:
            of_vectors, vectors = step_vectors(
                self.vector_optimizer, plan, updates, state.vectors, params, extra_args
            )
            steps = dict(enumerate(structure.flatten_up_to(of_vectors))) | steps

        def finish(index: int, gradient: Array) -> Array:
            if not plan[index].trained:
                return no_update(gradient)
            clock = evaluate(*self.clock_of(plan[index]), moment, working_dtype(gradient), gradient)
            step = clock * jnp.asarray(steps[index], clock.dtype)
            return step.astype(jnp.result_type(gradient))

        finished = structure.unflatten(finish(*pair) for pair in enumerate(gradients))
        return finished, MuonState(*progress, velocity, vectors)

    def _decays(self, params: PyTree) -> bool:
        """Whether weight decay applies. Only a decay of zero can do without the parameters."""
        if self.weight_decay is None or params is not None:
            return self.weight_decay is not None
        if _is_known(self.weight_decay) and self.weight_decay == 0:
            return False
        raise ValueError("weight_decay needs the parameters: call update(gradient, state, params).")


def _is_known(setting: Scheduled | None) -> bool:
    return not (setting is None or callable(setting) or is_traced(setting))


def muon(
    learning_rate: Scheduled,
    power: Scheduled = 0.0,
    *,
    powers: Mapping[str, Setting] | None = None,
    clocks: Mapping[str, Setting] | None = None,
    momentum: Scheduled | None = None,
    nesterov: bool = False,
    weight_decay: Scheduled | None = None,
    vector_optimizer: optax.GradientTransformation | None = None,
    layout: Layout = None,
    labels: PyTree[str] | Callable[[PyTree], PyTree[str]] = None,
    exclude: Sequence[str] | PyTree[bool] = (),
    method: Method = "accurate",
    scaling: Scaling = "unit_rms",
    tolerance: float | None = None,
) -> Transformation:
    """Muon with any spectral power, as an Optax optimizer on any pytree.

    A matrix `W` with gradient `G` moves by
    `-learning_rate * clock * (spectral_power(G, power) + weight_decay * W)`. Every other leaf
    takes a plain gradient step, times its clock. Each number may be traced or be a schedule.
    A step costs one factorisation for each matrix.

    Args:
        learning_rate: With the default scaling, the root mean square of a matrix's step.
        power: 0 gives the polar factor, and 1 gives normalised gradient descent.
        powers: Powers by label. A value is a number, a schedule `f(step)`, or a rule
            `f(gradient, params)` on the whole trees, which may also name the keywords `step` and
            `leaf` (this leaf's gradient). Any function of one argument is a schedule. A key may be
            a parent path or hold shell wildcards; the exact label wins, then the longest key.
        clocks: Multipliers on the rate by label, for matrices and vectors, given like `powers`.
        momentum: Replaces `G` by the buffer `B <- momentum * B + G`, before the spectral map.
            As in PyTorch, and unlike in Optax, its bias is not corrected.
        nesterov: Uses `G + momentum * B` in place of `B`.
        weight_decay: Decoupled decay of the matrices.
        vector_optimizer: Takes over the leaves that are not matrices, with its own learning rate,
            momentum and decay. Clocks still apply.
        layout: Which axes form matrices: `"equinox"`, `"flax"`, an `Axes`, or a dict from leaf
            paths to those or to `"vector"`. Without it, 2-D leaves are matrices and higher ranks
            are refused.
        labels: A tree of strings shaped like the parameters or a prefix of them, or a function
            that returns one. By default a leaf's label is its path, such as `layers.0.weight`.
        exclude: Labels or paths to treat as vectors, such as embeddings and heads, or a tree of
            booleans.
        method: The route of `spectral_power`.
        scaling: `"unit_rms"`, or a multiple of the polar factor: `"orthogonal"` for 1, `"width"`
            for `sqrt(max(1, out / in))` (the default of Optax and PyTorch), `"spectral"` for
            `sqrt(out / in)`, `"adamw"` for `0.2 sqrt(max(in, out))`. Other powers get the same
            Frobenius norm.
        tolerance: The rank tolerance of `spectral_power`.

    Returns:
        An Optax transformation. Its `rule` is the Equinox module that holds the options. Its
        state's `status` gives the first step at which a matrix could not be mapped.
    """
    spectral = scale_by_spectral_power(
        power,
        powers=powers,
        layout=layout,
        labels=labels,
        exclude=exclude,
        method=method,
        scaling=scaling,
        tolerance=tolerance,
    )
    blocks = check_blocks("clocks", clocks)
    module = Muon(
        learning_rate, spectral.rule, blocks, momentum, weight_decay, vector_optimizer, nesterov
    )
    return Transformation.of(module)
