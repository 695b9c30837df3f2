"""Shampoo and SOAP as Optax optimizers on any pytree. `kronecker` has their formulas."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from equinox.internal import unvmap_any
from jaxtyping import Array, ArrayLike, Int, PyTree

from .._core.checks import check_count, check_positive, is_traced
from .._core.trees import select
from .kronecker import AbstractKroneckerRule, MatrixState, ShampooRule, Sides, SoapRule
from .layout import Layout, MatrixView, check_layout
from .leaves import flatten
from .plan import (
    Leaf,
    check_shapes,
    check_vector_optimizer,
    no_update,
    plan_leaves,
    step_vectors,
    vectors_of,
)
from .settings import Moment, Scheduled, check_scalar, check_setting, evaluate
from .spectral import working_dtype
from .transform import Transformation

_MAX_SIDE = 4096
"""A factor of this side holds 64 MiB in float32, and takes seconds to decompose on a CPU."""


class PreconditionedState(NamedTuple):
    """The step count, the state of each matrix leaf by its path, and the vector optimizer's."""

    count: Int[Array, ""]  # type: ignore[assignment]  # Optax's name hides `tuple.count`.
    matrices: dict[str, MatrixState]
    vectors: optax.OptState


class Preconditioned(eqx.Module):
    """The module behind `shampoo` and `soap`, which document its fields."""

    learning_rate: Scheduled
    matrix_rule: AbstractKroneckerRule
    weight_decay: Scheduled | None
    vector_optimizer: optax.GradientTransformation | None
    layout: Layout
    exclude: PyTree
    refresh_every: int = eqx.field(static=True)
    max_side: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        for name in ("learning_rate", "weight_decay"):
            setting = getattr(self, name)
            if setting is not None or name == "learning_rate":
                check_setting(name, setting)
            if setting is not None and not callable(setting):
                check_positive(name, setting, allow_zero=True)
        for name in ("momentum", "b2"):
            decay = getattr(self.matrix_rule, name)
            check_scalar(name, decay)
            if not is_traced(decay) and not 0 <= decay < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, but it is {decay}.")
        check_positive("eps", self.matrix_rule.eps)
        check_count("refresh_every", self.refresh_every)
        check_count("max_side", self.max_side)
        check_layout(self.layout)
        check_vector_optimizer(self.vector_optimizer)

    def plan(self, tree: PyTree) -> list[Leaf]:
        """The treatment of each leaf."""
        return plan_leaves(tree, self.layout, None, self.exclude)

    def init(self, params: PyTree) -> PreconditionedState:
        """Check the options against `params`, and start at rest."""
        plan = self.plan(params)
        matrices = {
            leaf.path: self._at_rest(leaf.view, weights)
            for leaf, weights in zip(plan, flatten(params)[1])
            if leaf.view
        }
        vectors = self._for_vectors().init(vectors_of(plan, params))
        return PreconditionedState(jnp.zeros((), jnp.int32), matrices, vectors)

    def update(
        self, updates: PyTree, state: PreconditionedState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PreconditionedState]:
        """One step. The result has the structure and the dtypes of `updates`."""
        plan, (_, gradients, structure) = self.plan(updates), flatten(updates)
        check_shapes(updates, params)
        if self.weight_decay is not None and params is None:
            raise ValueError(
                "weight_decay needs the parameters: call update(gradient, state, params)."
            )
        of_vectors, vectors = step_vectors(
            self._for_vectors(), plan, updates, state.vectors, params, extra
        )
        steps, matrices = structure.flatten_up_to(of_vectors), {}
        moment = Moment(state.count, updates, params)
        for index, (leaf, gradient) in enumerate(zip(plan, gradients)):
            if not leaf.trained:
                steps[index] = no_update(gradient)
                continue
            if leaf.view:
                own = state.matrices[leaf.path]
                step, matrices[leaf.path] = self._direction(leaf.view, gradient, own, state.count)
                if self.weight_decay is not None:
                    decay = evaluate("weight_decay", self.weight_decay, moment, step.dtype)
                    step += decay * structure.flatten_up_to(params)[index]
                rate = evaluate("learning_rate", self.learning_rate, moment, step.dtype)
                steps[index] = -rate * step
            steps[index] = jnp.asarray(steps[index], jnp.result_type(gradient))
        count = jnp.asarray(optax.safe_increment(state.count))
        return structure.unflatten(steps), PreconditionedState(count, matrices, vectors)

    def _for_vectors(self) -> optax.GradientTransformation:
        """As in Muon, the default is a gradient step with the matrices' rate and momentum."""
        if self.vector_optimizer is not None:
            return self.vector_optimizer
        descent = optax.sgd(self.learning_rate, self.matrix_rule.momentum)  # type: ignore[arg-type]

        def init(vectors: PyTree) -> optax.OptState:
            wide = jax.tree.map(
                lambda x: jnp.asarray(x, working_dtype(jnp.result_type(x))), vectors
            )
            return descent.init(wide)

        def update(gradient: PyTree, state: PyTree, params: PyTree = None) -> tuple:
            steps, after = descent.update(gradient, state)
            return steps, optax.tree.cast_like(after, state)

        return optax.GradientTransformation(init, update)

    def _at_rest(self, view: MatrixView, weights: Array) -> MatrixState:
        dtype = working_dtype(weights.dtype)
        zeros = functools.partial(jnp.zeros, dtype=dtype)
        # Separate arrays, since a driver may donate each of them.
        factors, held = (
            tuple(zeros((view.count, n, n)) if n <= self.max_side else None for n in view.sides)
            for _ in range(2)
        )
        shape = view.count, *view.sides
        return MatrixState(zeros(shape), zeros(shape), factors, held)  # type: ignore[arg-type]

    def _direction(
        self, view: MatrixView, gradient: Array, state: MatrixState, count: Array
    ) -> tuple[Array, MatrixState]:
        """The step of one leaf per unit of rate, and its next state."""
        rule, stored, steps = self.matrix_rule, gradient.dtype, count + 1
        stack = view.to_stack(jnp.asarray(gradient, state.momentum.dtype))
        state = jax.vmap(rule.absorb)(state, stack)
        due = count % self.refresh_every == 0

        def refresh() -> Sides:
            held = jax.vmap(lambda factors: rule.decompose(factors, steps, stored))(state.factors)
            return select(due, held, state.held)

        # Under `vmap` a branch on each run's own count would compute both sides at every step.
        # "Some run is due" is one value for the batch, so this branch is really skipped.
        state = state._replace(held=jax.lax.cond(unvmap_any(due), refresh, lambda: state.held))
        direction = functools.partial(rule.direction, steps=steps, stored=stored)
        step, state = jax.vmap(direction)(state, stack)
        return view.from_stack(step), state


def shampoo(
    learning_rate: Scheduled,
    *,
    momentum: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    eps: ArrayLike = 1e-8,
    damping: ArrayLike = 1e-6,
    graft: bool = True,
    refresh_every: int = 10,
    max_side: int = _MAX_SIDE,
    weight_decay: Scheduled | None = None,
    vector_optimizer: optax.GradientTransformation | None = None,
    layout: Layout = None,
    exclude: Sequence[str] | PyTree[bool] = (),
) -> Transformation:
    """Shampoo, as an Optax optimizer on any pytree.

    A matrix moves along `L^(-1/4) M R^(-1/4)`, where `M`, `L` and `R` are bias-corrected moving
    averages of `G`, `G G^T` and `G^T G` (Gupta, Koren and Singer, arXiv 1802.09568). The step has
    the Frobenius norm of Adam's, so Adam's rates suit it (Shi et al., arXiv 2309.06497).

    Args:
        learning_rate: A number, which may be traced, or a schedule.
        momentum: The decay of `M`.
        b2: The decay of the factors, and of Adam's second moment.
        eps: Adam's.
        damping: Eigenvalues of a factor are raised to this share of its largest, or to their own
            rounding if that is larger: 9.5e-7 in float32, and 6.1e-5 for bfloat16 gradients.
        graft: Whether the step takes Adam's length. Otherwise it keeps its own.
        refresh_every: The roots are computed at the first step, and then at this interval.
        max_side: A longer side of a matrix has no factor, and the other side takes the power -1/2.
        weight_decay: Decoupled decay of the matrices.
        vector_optimizer: Takes over the leaves that are not matrices. As in `muon`, they otherwise
            take gradient steps with this rate and momentum.
        layout: As in `muon`, like `exclude`.
    """
    check_positive("damping", damping, allow_zero=True)
    rule = ShampooRule(momentum, b2, eps, damping, bool(graft))
    shared = weight_decay, vector_optimizer, layout, exclude, refresh_every, max_side
    return Transformation.of(Preconditioned(learning_rate, rule, *shared))


def soap(
    learning_rate: Scheduled,
    *,
    momentum: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    refresh_every: int = 10,
    max_side: int = _MAX_SIDE,
    weight_decay: Scheduled | None = None,
    vector_optimizer: optax.GradientTransformation | None = None,
    layout: Layout = None,
    exclude: Sequence[str] | PyTree[bool] = (),
) -> Transformation:
    """SOAP: Adam in the eigenbases of Shampoo's factors (Vyas et al., arXiv 2409.11321).

    The bases come from a full eigendecomposition of factors that include the present gradient, so
    the first step already moves. A side longer than `max_side` keeps the coordinate basis. The
    arguments are those of `shampoo`, and Adam's rates suit it too.
    """
    rule = SoapRule(momentum, b2, eps)
    shared = weight_decay, vector_optimizer, layout, exclude, refresh_every, max_side
    return Transformation.of(Preconditioned(learning_rate, rule, *shared))
