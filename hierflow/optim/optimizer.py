"""Muon: momentum, the spectral map, weight decay and a clock for each block."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from .._core.checks import check_positive
from .._core.patterns import best_match, check_patterns
from .._core.results import Status
from .._core.stepping import OnSchedule
from .descent import AbstractMatrixOptimizer
from .layout import Layout
from .leaves import flatten
from .plan import Leaf, check_shapes
from .routes import Method
from .settings import Moment, Scheduled, Setting, check_blocks, check_decay, evaluate
from .spectral import working_dtype
from .transform import Scaling, SpectralScaling, SpectralState, Transformation


class MuonState(NamedTuple):
    """The step count, the first failure, the momentum buffers and the vector optimizer's state."""

    count: Int[Array, ""]  # type: ignore[assignment]  # Optax's name hides `tuple.count`.
    status: Status
    velocity: PyTree
    vectors: optax.OptState
    schedule: OnSchedule | None = None


class Muon(AbstractMatrixOptimizer):
    """The module behind `muon`, which documents its fields."""

    spectral: SpectralScaling
    clocks: dict[str, Setting]
    momentum: Scheduled | None
    nesterov: bool = eqx.field(static=True)

    def __check_init__(self) -> None:
        for label, clock in self.clocks.items():
            if not callable(clock):
                check_positive(f"clocks[{label!r}]", clock, allow_zero=True)
        if self.momentum is not None:
            check_decay("momentum", self.momentum)
        elif self.nesterov:
            raise ValueError("nesterov=True needs a momentum, such as momentum=0.95.")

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
        velocity = None if self.momentum is None else self._zero_buffers(plan, params)
        vectors = self._init_vectors(plan, params)
        return MuonState(*self.spectral.init(params), velocity, vectors, self._schedule_mark)

    def update(
        self, updates: PyTree, state: MuonState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, MuonState]:
        """One step. The result has the structure and the dtypes of `updates`."""
        plan, moment = self.plan(updates), Moment(state.count, updates, params)
        check_shapes(plan, state.velocity, params)
        stepped = {i: leaf.value for i, leaf in enumerate(plan) if self._is_own(leaf)}
        own = {i: jnp.asarray(gradient, working_dtype(gradient)) for i, gradient in stepped.items()}

        # Optax's `trace` runs leaf by leaf, so that the momentum takes each leaf's dtype.
        # Its state is kept in ours, under the name that stored checkpoints use.
        velocity, structure = state.velocity, flatten(updates)[2]
        if self.momentum is not None:
            buffers = structure.flatten_up_to(velocity)
            for i in stepped:
                decay = evaluate("momentum", self.momentum, moment, buffers[i].dtype)
                trace, gradient = optax.trace(decay, self.nesterov), own[i].astype(decay.dtype)
                own[i], (buffers[i],) = trace.update(gradient, optax.TraceState(buffers[i]))
            velocity = structure.unflatten(buffers)
        progress = SpectralState(state.count, state.status)
        mapped, progress = self.spectral.apply(plan, own, progress, moment)
        steps, vectors = self._descend(plan, own | mapped, moment, state.vectors, extra_args)
        return steps, MuonState(*progress, velocity, vectors, state.schedule)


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
    blocks = check_blocks("powers", powers)
    spectral = SpectralScaling(power, blocks, layout, labels, exclude, method, scaling, tolerance)
    fields = learning_rate, weight_decay, vector_optimizer, spectral, check_blocks("clocks", clocks)
    return Transformation.of(Muon(*fields, momentum, nesterov))
