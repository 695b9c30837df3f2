"""Shampoo and SOAP as Optax optimizers on any pytree. `kronecker` has their formulas."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Int, PyTree

from .._core.checks import check_count, check_positive
from .._core.stepping import OnSchedule
from .._core.trees import nodes_of
from .descent import AbstractMatrixOptimizer
from .kronecker import AbstractKroneckerRule, MatrixState, ShampooRule, SoapRule, Step
from .layout import Layout, check_layout
from .leaves import flatten
from .plan import Leaf, check_shapes, plan_leaves
from .settings import Moment, Scheduled, check_decay, check_scalar
from .spectral import working_dtype
from .transform import Transformation

_MAX_SIDE = 4096
"""A factor of this side holds 64 MiB in float32, and takes seconds to decompose on a CPU."""


class PreconditionedState(NamedTuple):
    """The step count, the moving averages, and the state of the vector optimizer if there is one.

    The two moments are shaped like the parameters, which is how `optax.tree_map_params` finds them.
    Factors, roots and bases are not: they are stacks in a dict, by their leaf's path.
    """

    count: Int[Array, ""]  # type: ignore[assignment]  # Optax's name hides `tuple.count`.
    matrices: MatrixState
    vectors: optax.OptState
    schedule: OnSchedule | None = None


def refuse_earlier_state(state: optax.OptState) -> None:
    """It has no second moments for vectors, and to go on would mix two algorithms in one run."""
    if any(isinstance(part.matrices, dict) for part in nodes_of(state, PreconditionedState)):
        raise ValueError(
            "This state is from hierflow 0.2, whose Shampoo and SOAP were other algorithms, so its "
            "run cannot be continued. Start the optimizer anew from the stored weights, or finish "
            "the run with hierflow 0.2. To resume a study, first delete this loop's checkpoint."
        )


class Preconditioned(AbstractMatrixOptimizer):
    """The module behind `shampoo` and `soap`, which document its fields."""

    matrix_rule: AbstractKroneckerRule
    layout: Layout
    exclude: PyTree
    refresh_every: int = eqx.field(static=True)
    max_side: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        for name in ("momentum", "b2"):
            check_scalar(name, getattr(self.matrix_rule, name))
            check_decay(name, getattr(self.matrix_rule, name))
        check_positive("eps", self.matrix_rule.eps)
        check_count("refresh_every", self.refresh_every)
        check_count("max_side", self.max_side)
        check_layout(self.layout)

    def plan(self, tree: PyTree) -> list[Leaf]:
        """The treatment of each leaf."""
        return plan_leaves(tree, self.layout, None, self.exclude)

    def init(self, params: PyTree) -> PreconditionedState:
        """Check the options against `params`, and start at rest."""
        plan = self.plan(params)

        def factors() -> PyTree:
            by_path = {leaf.path: self._zero_sides(leaf) for leaf in plan if self._is_own(leaf)}
            # `tree_map_params` calls `init` on an empty tree. An empty dict would not match the
            # real one, but a leaf matches anything.
            return by_path or jnp.zeros(0)

        # Separate arrays, since a driver may donate each of them.
        momentum, squares = (self._zero_buffers(plan, params) for _ in range(2))
        matrices = MatrixState(momentum, squares, factors(), factors())
        vectors = self._init_vectors(plan, params)
        return PreconditionedState(jnp.int32(0), matrices, vectors, self._schedule_mark)

    def update(
        self, updates: PyTree, state: PreconditionedState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PreconditionedState]:
        """One step. The result has the structure and the dtypes of `updates`."""
        refuse_earlier_state(state)
        plan, structure = self.plan(updates), flatten(updates)[2]
        check_shapes(plan, state.matrices.momentum, params)
        momenta, squares = map(structure.flatten_up_to, state.matrices[:2])
        factors, held = map(copy.copy, state.matrices[2:])
        directions = {}
        for i, leaf in enumerate(plan):
            if self._is_own(leaf):
                before = MatrixState(momenta[i], squares[i], factors[leaf.path], held[leaf.path])
                directions[i], after = self._direction(leaf, before, state.count)
                momenta[i], squares[i], factors[leaf.path], held[leaf.path] = after
        moment = Moment(state.count, updates, params)
        steps, vectors = self._descend(plan, directions, moment, state.vectors, extra)
        momenta, squares = structure.unflatten(momenta), structure.unflatten(squares)
        matrices = MatrixState(momenta, squares, factors, held)
        count = jnp.asarray(optax.safe_increment(state.count))
        return steps, PreconditionedState(count, matrices, vectors, state.schedule)

    def _zero_sides(self, leaf: Leaf) -> tuple[Array | None, ...]:
        if (view := leaf.view) is None:
            return None, None
        zeros = functools.partial(jnp.zeros, dtype=working_dtype(leaf.value))
        return tuple(zeros((view.count, n, n)) if n <= self.max_side else None for n in view.sides)

    def _direction(self, leaf: Leaf, before: MatrixState, count: Array) -> Step:
        view, gradient = leaf.view, leaf.value
        # The user may keep the moments in a narrower dtype, and gets them back in it.
        dtype = jnp.promote_types(working_dtype(gradient), before.momentum.dtype)
        gradient, state = jax.tree.map(lambda x: jnp.asarray(x, dtype), (gradient, before))
        if view is None:
            step, state = self.matrix_rule.adam(state, gradient, count + 1)
            return step, optax.tree.cast_like(state, before)
        is_due = count % self.refresh_every == 0
        direction = functools.partial(self.matrix_rule.direction, steps=count + 1, is_due=is_due)
        step, state = jax.vmap(direction)(_reshaped(view.to_stack, state), view.to_stack(gradient))
        state = _reshaped(view.from_stack, state)
        return view.from_stack(step), optax.tree.cast_like(state, before)


def _reshaped(reshape: Callable[[Array], Array], state: MatrixState) -> MatrixState:
    return state._replace(momentum=reshape(state.momentum), squares=reshape(state.squares))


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
            rounding if that is larger: 9.5e-7 in float32.
        graft: Whether the step takes Adam's length. Otherwise it keeps its own.
        refresh_every: The roots are computed at this interval, and at a matrix's first gradient
            that is not zero.
        max_side: A longer side of a matrix has no factor, and the other side takes the power -1/2.
        weight_decay: Decoupled decay of the matrices.
        vector_optimizer: Takes over the leaves that are not matrices. They otherwise take Adam's
            steps, with this rate, `momentum`, `b2` and `eps`.
        layout: As in `muon`, like `exclude`.
    """
    check_positive("damping", damping, allow_zero=True)
    rule = ShampooRule(momentum, b2, eps, damping, bool(graft))
    fields = learning_rate, weight_decay, vector_optimizer, rule, layout, exclude
    return Transformation.of(Preconditioned(*fields, refresh_every, max_side))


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

    The first bases are the eigenvectors of the first gradient that is not zero. After every
    `refresh_every` steps they take one step of the power method, and Adam's second moments follow
    them if their order changes. A side longer than `max_side` keeps the coordinate basis. The
    arguments are those of `shampoo`, and Adam's rates suit it too.
    """
    rule = SoapRule(momentum, b2, eps)
    fields = learning_rate, weight_decay, vector_optimizer, rule, layout, exclude
    return Transformation.of(Preconditioned(*fields, refresh_every, max_side))
